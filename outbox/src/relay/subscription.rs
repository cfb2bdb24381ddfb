//! A subscription's record of its publisher, so that a relay that has lost its broker setting swallows nothing.

use evenkeel_store::{Error, Result, Tx, sql};

use super::Relay;

/// Creates the subscription, or checks that this kind of publisher may serve it.
pub(super) async fn register(relay: &Relay, kind: &str) -> Result<()> {
    if !(1..=100).contains(&relay.subscription.len()) {
        return Err(Error::Invalid("a subscription's name must have 1 to 100 bytes".into()));
    }
    let mut session = relay.database.session().await?;
    let mut tx = session.begin().await?;
    let stored =
        sql("SELECT publisher FROM evenkeel_subscriptions WHERE name = $1").bind(&relay.subscription);
    match stored.column::<String>(&mut tx).await?.pop() {
        Some(recorded) => check(relay, &mut tx, &recorded, kind).await?,
        None => {
            let insert = sql(
                "INSERT {ignore} INTO evenkeel_subscriptions (name, publisher) VALUES ($1, $2) {if absent}",
            );
            insert.bind(&relay.subscription).bind(kind).execute(&mut tx).await?;
        }
    }
    tx.commit().await
}

/// Records the publisher, for the leader. Its position must be saved in the same transaction.
pub(super) async fn adopt(relay: &Relay, tx: &mut Tx<'_>, kind: &str) -> Result<()> {
    let stored =
        sql("SELECT publisher FROM evenkeel_subscriptions WHERE name = $1").bind(&relay.subscription);
    let recorded: String = stored.row(tx).await?.get(0)?;
    check(relay, tx, &recorded, kind).await?;
    let update = sql("UPDATE evenkeel_subscriptions SET publisher = $2 WHERE name = $1");
    update.bind(&relay.subscription).bind(kind).execute(tx).await.map(drop)
}

async fn check(relay: &Relay, tx: &mut Tx<'_>, recorded: &str, kind: &str) -> Result<()> {
    if recorded == kind {
        return Ok(());
    }
    // What consumers hold is retried only by the kind of delivery that brought it.
    let held = sql("SELECT 1 FROM evenkeel_held_keys
                    WHERE side = 'consumer' AND part NOT LIKE 'local:buffer:%'
                      AND CASE WHEN part LIKE 'local:%' THEN 'local' ELSE 'kafka' END = $1 LIMIT 1");
    // Moving up from local delivery to a broker loses nothing, so it needs no flag.
    let remedy = if recorded != "local" && !relay.switch_publisher {
        "set the brokers again (`--brokers`, EVENKEEL_BROKERS or `[kafka]`), \
         or pass `--switch-publisher` if the change is meant"
    } else if held.bind(recorded).optional(tx).await?.is_some() {
        "first settle what `evenkeel dead-letters list --all` shows, with the consumers running as before"
    } else {
        return Ok(());
    };
    Err(Error::Invalid(format!(
        "the subscription `{}` has the publisher {recorded}, and this relay's is {kind}: {remedy}",
        relay.subscription
    )))
}
