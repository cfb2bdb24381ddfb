use evenkeel_consumer::*;
use evenkeel_outbox::{Kafka, Message, Outbox, Relay};
let (pool, outbox, order, kafka, shutdown): (PgPool, Outbox, Order, Kafka, Pending<()>) = given();
