use std::cmp::Reverse;
use evenkeel_consumer::{Consumer, Json};
use evenkeel_outbox::{Kafka, Message, Outbox};
use evenkeel_shard::{Merge, Read, Router, Shards};
let (router, customer, kafka): (Router<Postgres>, i64, Kafka) = given();
