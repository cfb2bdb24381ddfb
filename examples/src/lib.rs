//! Examples. The tests run each against real databases; those that enqueue need `CREATE TABLE orders (id bigint)`.

pub mod flash_sale;
pub mod held_message;
pub mod trip;
pub mod two_banks;
pub mod with_sea_orm;
pub mod with_tokio_postgres;
