//! Migrations, roles and schemas.

use evenkeel_consumer::Local;
use evenkeel_outbox::Relay;
use evenkeel_store::{Database, sql};
use evenkeel_tests::{Db, Server};
use futures_util::future::join_all;

use crate::rig::{Broker, Rig};

const ALL: [Server; 4] = [Server::Postgres, Server::MySql, Server::MariaDb, Server::Sqlite];

on_every_database!(a_newer_schema_is_accepted_unless_it_is_marked_incompatible);

#[tokio::test(flavor = "multi_thread")]
async fn of_many_migrations_at_once_one_applies_and_all_succeed() {
    for server in ALL {
        let db = Db::empty(server).await;
        let migrate = async |()| {
            Database::create(&db.admin_url.parse().unwrap()).unwrap().migrate(db.role()).await.unwrap()
        };
        let applied = join_all([(); 6].map(migrate)).await;
        assert_eq!(applied.iter().filter(|steps| **steps > 0).count(), 1, "{server:?}");
        db.app.check().await.unwrap();
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn the_printed_script_sets_up_a_database_that_nothing_migrates_implicitly() {
    for server in ALL {
        let db = Db::empty(server).await;
        db.run("CREATE TABLE unrelated (n BIGINT)").await;
        let as_owner = format!("[database]\nurl = '{}'", db.admin_url);
        for command in ["relay --brokers 127.0.0.1:1", "messages list"] {
            assert!(db.refusal(command, &as_owner).await.contains("run `evenkeel migrate`"));
        }
        let line =
            db.role().map_or("migrate --print".into(), |role| format!("migrate --print --grant {role}"));
        db.run(str::from_utf8(&db.command(&line, "").output().await.unwrap().stdout).unwrap()).await;
        db.create_effects().await;
        let mut rig = Rig::over(db, Broker::Local).await;
        rig.enqueue_numbers(0..5, 2).await;
        rig.start();
        rig.db.expect_effects(0..5).await;
    }
}

async fn a_newer_schema_is_accepted_unless_it_is_marked_incompatible(db: Db) {
    db.run("INSERT INTO evenkeel_migrations VALUES (900, 1)").await;
    db.json("status").await;
    db.run("INSERT INTO evenkeel_migrations VALUES (901, 901)").await;
    for command in ["status", "relay --brokers 127.0.0.1:1"] {
        assert!(db.refusal(command, "").await.contains("incompatible with this release"));
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn the_tables_can_live_in_a_schema_of_their_own() {
    for server in &ALL[..3] {
        let mut db = Db::empty(*server).await;
        let schema = format!("{}-Events", db.name);
        let as_owner = format!("[database]\nurl = '{}'\nschema = '{schema}'", db.admin_url);
        assert!(
            db.command(&format!("migrate --grant {}", db.name), &as_owner)
                .output()
                .await
                .unwrap()
                .status
                .success()
        );
        db.create_effects().await;
        assert!(db.app.check().await.is_err());
        db.app = db.app.clone().in_schema(&schema).unwrap();

        let mut rig = Rig::over(db, Broker::Local).await;
        rig.db.enqueue([rig.message("k", 1, "fail twice"), rig.message("k", 2, "")]).await;
        let brief = std::time::Duration::from_millis(300);
        rig.start_with(rig.relay().retention(brief), rig.consumer().in_schema(&schema).unwrap());
        rig.db.expect_effects(1..=2).await;
        let quoted = rig.db.dialect().quote(&schema);
        evenkeel_tests::until("the log is empty", async || {
            rig.db.count(&format!("{quoted}.evenkeel_outbox")).await == 0
        })
        .await;
        rig.stop().await;
        rig.db.run(&format!("DROP SCHEMA {quoted} {}", rig.db.dialect().pick("CASCADE", "", ""))).await;
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn the_granted_role_can_change_no_schema_and_a_role_without_it_is_told_what_to_do() {
    for server in &ALL[..3] {
        let db = Db::new(*server).await;
        for statement in [
            "DROP TABLE evenkeel_inbox",
            "DELETE FROM evenkeel_migrations",
            "DELETE FROM evenkeel_subscriptions",
        ] {
            sql(statement).script(&mut db.app.session().await.unwrap()).await.unwrap_err();
        }
        let refusal = Db::empty(*server).await.refusal("migrate", "").await;
        assert_eq!(refusal.matches("denied").count(), 1, "{refusal}");
        assert!(!refusal.contains("at line"), "{refusal}");
        assert!(db.refusal("migrate", "").await.contains("migrate as a role that may create tables"));
        db.run(&format!("REVOKE SELECT ON evenkeel_leases FROM {}", db.name)).await;
        let error =
            Relay::new(&db.app).run(Local::new(), std::future::pending()).await.unwrap_err().to_string();
        assert!(error.contains("migrate --grant"), "{error}");
    }
}
