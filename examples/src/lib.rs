//! Examples. The tests run each against a real PostgreSQL that has `CREATE TABLE orders (id bigint)`.

pub mod flash_sale;
pub mod held_message;
pub mod trip;
pub mod two_banks;
pub mod with_sea_orm;
pub mod with_tokio_postgres;
