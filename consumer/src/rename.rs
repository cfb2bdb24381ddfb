//! Giving a consumer's inbox, offsets and held messages to a new name.

use evenkeel_store::{
    Error, Pause, Result, RetryPolicy, Tx,
    held::{HeldKeys, Side},
    sql,
};

use crate::{Progress, consumer::check_name, registration::register};

impl Progress {
    /// Renames a consumer in one transaction. Instances that still run under the old name commit nothing more, and end.
    ///
    /// # Errors
    ///
    /// [`Error::Missing`] if no consumer has run as `old`, and [`Error::Conflict`] if one has run as `new`.
    pub async fn rename(&self, old: &str, new: &str) -> Result<()> {
        check_name(new)?;
        let mut session = self.database.session().await?;
        let mut tx = session.begin().await?;
        let parts_of = |name| {
            sql("SELECT part FROM evenkeel_offsets WHERE consumer = $1 ORDER BY part {for update}")
                .bind(name)
                .patient()
        };
        // This waits for the running handlers, and keeps further ones from committing.
        let parts: Vec<String> = parts_of(old).column(&mut tx).await?;
        if parts.is_empty() {
            return Err(Error::Missing(format!("no consumer named {old:?} has run on {}", self.database)));
        }
        if !parts_of(new).rows(&mut tx).await?.is_empty() {
            return Err(Error::Conflict(format!(
                "a consumer named {new:?} has already run on {}",
                self.database
            )));
        }
        rehash_held_keys(&mut tx, old, new, &parts).await?;
        sql("DELETE FROM evenkeel_registrations WHERE consumer = $1").bind(new).execute(&mut tx).await?;
        for statement in [
            "UPDATE evenkeel_offsets SET consumer = $2 WHERE consumer = $1",
            "UPDATE evenkeel_losses SET consumer = $2 WHERE consumer = $1",
            "UPDATE evenkeel_registrations SET consumer = $2 WHERE consumer = $1",
            "UPDATE evenkeel_consumers SET name = $2 WHERE name = $1",
            "UPDATE evenkeel_inbox SET consumer = $2 WHERE consumer = $1",
            "UPDATE evenkeel_held SET owner = $2 WHERE side = 'consumer' AND owner = $1",
            "UPDATE evenkeel_held_keys SET owner = $2 WHERE side = 'consumer' AND owner = $1",
        ] {
            sql(statement).bind(old).bind(new).patient().execute(&mut tx).await?;
        }
        register(&mut tx, old).await?;
        let retire = sql("UPDATE evenkeel_registrations SET renamed_to = $2 WHERE consumer = $1");
        retire.bind(old).bind(new).execute(&mut tx).await?;
        let service = format!("consumer:{old}");
        if let Some(pause) = Pause::all(&mut tx).await?.iter().find(|pause| pause.service == service) {
            Pause::set(&mut tx, &format!("consumer:{new}"), Some(&pause.by)).await?;
            Pause::set(&mut tx, &service, None).await?;
        }
        tx.commit().await
    }
}

/// A key's hash depends on its consumer's name, and on a scope that is not stored: none, or one of the partitions.
async fn rehash_held_keys(tx: &mut Tx<'_>, old: &str, new: &str, parts: &[String]) -> Result<()> {
    let [before, after] =
        [old, new].map(|name| HeldKeys::new(Side::Consumer, name, Vec::new(), RetryPolicy::default()));
    let mut last = 0;
    loop {
        // The first message of each key.
        let page = sql("SELECT place, topic, message_key, id FROM evenkeel_held h
                        WHERE side = 'consumer' AND owner = $1 AND place > $2
                          AND NOT EXISTS (SELECT 1 FROM evenkeel_held e WHERE e.key_hash = h.key_hash AND e.place < h.place)
                        ORDER BY place LIMIT 1000");
        let page = page.bind(old).bind(last).patient().rows(tx).await?;
        if page.is_empty() {
            return Ok(());
        }
        for row in &page {
            last = row.get::<i64>(0)?;
            let topic: String = row.get(1)?;
            let key: Option<&[u8]> = row.get(2)?;
            let id: String = row.get(3)?;
            for scope in parts.iter().map(String::as_str).chain([""]) {
                let [from, to] = [&before, &after].map(|keys| keys.key(scope, &topic, key, &id));
                let messages = sql("UPDATE evenkeel_held SET key_hash = $2 WHERE key_hash = $1");
                if messages.bind(from).bind(to).execute(tx).await? > 0 {
                    let held_key = sql("UPDATE evenkeel_held_keys SET key_hash = $2 WHERE key_hash = $1");
                    held_key.bind(from).bind(to).execute(tx).await?;
                }
            }
        }
    }
}
