//! Every test that needs a server or the binary, in one program, so that there is one link step.

/// Runs each test on every database, given as a `Db`.
macro_rules! on_every_database {
    ($($test:ident),* $(,)?) => {$(
        mod $test {
            on_every_database!(@ $test: postgres Postgres, mysql MySql, mariadb MariaDb, sqlite Sqlite);
        }
    )*};
    (@ $test:ident: $($name:ident $server:ident),*) => {$(
        #[tokio::test(flavor = "multi_thread", worker_threads = 2)]
        async fn $name() {
            super::$test(evenkeel_tests::Db::new(evenkeel_tests::Server::$server).await).await;
        }
    )*};
}

/// Runs each test on every database with both publishers, given as a `Rig`.
macro_rules! on_every_rig {
    ($($test:ident),* $(,)?) => {$(
        mod $test {
            on_every_rig!(@ $test:
                postgres_kafka Postgres Kafka, mysql_kafka MySql Kafka, mariadb_kafka MariaDb Kafka, sqlite_kafka Sqlite Kafka,
                postgres_local Postgres Local, mysql_local MySql Local, mariadb_local MariaDb Local, sqlite_local Sqlite Local
            );
        }
    )*};
    (@ $test:ident: $($name:ident $server:ident $broker:ident),*) => {$(
        #[tokio::test(flavor = "multi_thread", worker_threads = 2)]
        async fn $name() {
            super::$test(crate::rig::Rig::new(evenkeel_tests::Server::$server, crate::rig::Broker::$broker).await).await;
        }
    )*};
}

mod broker_defaults;
mod chaos;
mod commands;
mod compare;
mod connections;
mod consumer_names;
mod coordinate;
mod dashboard;
mod dead_letters;
mod debezium;
mod delivery;
mod durability;
mod enqueue;
mod failures;
mod guards;
mod handlers;
mod kafka;
mod large_rows;
mod log_order;
mod offsets;
mod outages;
mod pauses;
mod payload_text;
mod processes;
mod promotion;
mod reconcile;
mod request_path;
mod restore;
mod retention;
mod rig;
mod schema;
mod security;
mod server_settings;
mod shards;
mod trace_context;
mod upgrade;
mod user_transactions;
