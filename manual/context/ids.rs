use evenkeel_idgen::{Counter, Layout, Parts, Space, ulid};
let pool: PgPool = given();
