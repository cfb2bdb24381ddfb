//! A standby takes the primary's place, and the same processes go on. The drill plays this on the whole recipe.

use std::collections::HashSet;

use evenkeel_idgen::Counter;
use evenkeel_servers::{Postgres, Proxy};
use evenkeel_tests::{Db, Process, Topic, chaos::checker::Violations, until};
use tokio::task::block_in_place;

/// A primary and its synchronous standby behind one address, as behind HAProxy.
struct Pair {
    db: Db,
    topic: Topic,
    primary: Postgres,
    standby: Postgres,
    replication: Proxy,
    front: Proxy,
}

impl Pair {
    async fn start() -> Self {
        // On the command line, so the standby's copy of the settings lacks it and it can commit alone.
        let primary = block_in_place(|| Postgres::start_with(&[("synchronous_standby_names", "*")])).unwrap();
        let [replication, front] = [(); 2].map(|()| Proxy::start(primary.port()).unwrap());
        let standby = block_in_place(|| primary.standby_through(replication.port())).unwrap();
        let db = Db::on(&primary.url().replace(&primary.port().to_string(), &front.port().to_string())).await;
        Self { db, topic: Topic::new().await, primary, standby, replication, front }
    }

    fn spawn(&self, command: &str) -> Process {
        let name = &self.topic.name;
        self.db.spawn(command, &(self.topic.section() + &self.db.consumer_section(name, name)))
    }

    /// What is still on its way to the standby never arrives.
    fn fail_over(&mut self) {
        self.primary.stop();
        self.replication.cut();
        self.replication.freeze(false);
        block_in_place(|| self.standby.promote()).unwrap();
        self.front.redirect(self.standby.port());
        self.db.app.disconnect();
        self.db.admin.disconnect();
    }

    /// Cancels every wait for the standby, as an operator with a stuck database may, and counts them.
    async fn cancel_waits(&self) -> i64 {
        let cancel =
            "SELECT count(pg_cancel_backend(pid)) FROM pg_stat_activity WHERE wait_event = 'SyncRep'";
        self.db.number(cancel).await
    }

    /// Exactly these numbers took effect and are on Kafka, each key's in order.
    async fn expect(&self, numbers: std::ops::Range<i64>, keys: i64) {
        self.db.expect_effects(numbers.clone()).await;
        let committed: HashSet<_> = numbers.map(|n| ((n % keys).to_string(), n)).collect();
        let mut violations = Violations::default();
        violations.judge(
            &committed,
            &self.topic.records().iter().map(|record| record.numbered()).collect::<Vec<_>>(),
        );
        assert_eq!(violations, Violations::default());
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn a_promoted_standby_loses_no_acknowledged_message_and_needs_no_restart() {
    let mut pair = Pair::start().await;
    let _running = ["relay", "relay", "consume", "consume"].map(|command| pair.spawn(command));
    pair.db.enqueue_numbers(&pair.topic.name, 0..2000, 20).await;
    until("it is at work", async || pair.db.count("effects").await > 0).await;
    pair.db.enqueue_numbers(&pair.topic.name, 2000..4000, 20).await;
    pair.fail_over();
    pair.db.enqueue_numbers(&pair.topic.name, 4000..4100, 20).await;
    pair.expect(0..4100, 20).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn a_cancelled_wait_for_the_standby_leaves_no_message_of_a_lost_transaction() {
    let mut pair = Pair::start().await;
    let _running = ["relay", "consume"].map(|command| pair.spawn(command));
    pair.db.enqueue_numbers(&pair.topic.name, 0..10, 1).await;
    pair.db.expect_effects(0..10).await;

    pair.replication.freeze(true);
    // A plain client, which takes the cancelled commit for a success.
    let doomed = format!(
        r#"INSERT INTO evenkeel_outbox (topic, message_key, payload) VALUES ('{}', '0', '{{"n": 666}}')"#,
        pair.topic.name
    );
    let cancelling = async {
        let mut cancelled = 0;
        until("the relay has tried several times", async || {
            cancelled += pair.cancel_waits().await;
            cancelled > 30
        })
        .await
    };
    tokio::join!(pair.db.run(&doomed), cancelling);
    assert_eq!(pair.db.count("evenkeel_outbox").await, 11);

    pair.fail_over();
    assert_eq!(pair.db.count("evenkeel_outbox").await, 10);
    pair.db.enqueue_numbers(&pair.topic.name, 10..20, 1).await;
    pair.expect(0..20, 1).await;
}

/// Unlike the binary, this process has no global `tracing` subscriber.
#[tokio::test(flavor = "multi_thread")]
async fn ids_whose_reservation_missed_the_standby_are_not_given_out() {
    let pair = Pair::start().await;
    let counter = Counter::new(&pair.db.app, "receipts");
    assert_eq!(counter.reserve(1).await.unwrap().count(), 1);
    pair.replication.freeze(true);
    let cancelling = until("a wait is cancelled", async || pair.cancel_waits().await > 0);
    let (reserved, ()) = tokio::join!(counter.reserve(1), cancelling);
    assert!(reserved.is_err_and(|error| error.to_string().contains("was cancelled")));
}
