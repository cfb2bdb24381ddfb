//! Writing messages into the outbox.

use std::borrow::Cow;

use evenkeel_store::{
    Backend, Bucket, Dialect, Error, InTransaction, Insert, Link, Record, Result, Schema, Value, quoted,
};

use crate::{INVALIDATIONS, Message, MessageId, message::Prepared, relay};

/// Enqueues messages in the caller's transaction. It holds only settings.
#[derive(Clone, Debug)]
pub struct Outbox {
    schema: Option<Schema>,
    max_size: usize,
}

impl Default for Outbox {
    fn default() -> Self {
        Self::new()
    }
}

/// An enqueue as SQL and values, for a database library other than sqlx.
#[derive(Clone, Debug)]
pub struct Statement {
    /// The id that the message will have.
    pub id: MessageId,
    /// The statement, with the dialect's placeholders.
    pub sql: String,
    /// The values to bind, in order.
    pub values: Vec<Parameter>,
}

/// A value of a [`Statement`]. `None` is NULL.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Parameter {
    /// Bind it as text.
    Text(Option<String>),
    /// Bind it as bytes.
    Bytes(Option<Vec<u8>>),
}

impl Outbox {
    /// An outbox in the connection's default schema, for messages of up to 1,000,000 bytes,
    /// which fit Kafka's default limit.
    pub const fn new() -> Self {
        Self { schema: None, max_size: 1_000_000 }
    }

    /// Uses the tables in this schema.
    pub fn in_schema(self, name: &str) -> Result<Self> {
        Ok(Self { schema: Some(name.parse()?), ..self })
    }

    /// Sets the limit on key, payload and headers together.
    #[must_use]
    pub fn max_size(self, bytes: usize) -> Self {
        Self { max_size: bytes, ..self }
    }

    /// The outbox of this database, in its schema.
    pub fn of(database: &evenkeel_store::Database) -> Self {
        Self { schema: database.schema().cloned(), ..Self::new() }
    }

    /// Adds a message to the transaction, in one round trip.
    pub async fn enqueue(&self, tx: &mut impl InTransaction, message: Message) -> Result<MessageId> {
        let message = message.prepare(self.max_size)?;
        self.write(tx, &[message.record()]).await?;
        Ok(message.id)
    }

    /// Adds messages to the transaction, in order, and many to a statement. If one is invalid, none is added.
    pub async fn enqueue_all(
        &self,
        tx: &mut impl InTransaction,
        messages: impl IntoIterator<Item = Message>,
    ) -> Result<Vec<MessageId>> {
        let messages =
            messages.into_iter().map(|message| message.prepare(self.max_size)).collect::<Result<Vec<_>>>()?;
        let records: Vec<_> = messages.iter().map(Prepared::record).collect();
        self.write(tx, &records).await?;
        Ok(messages.into_iter().map(|message| message.id).collect())
    }

    async fn write(&self, tx: &mut impl InTransaction, records: &[Record<'_>]) -> Result<()> {
        if let Some(route) = tx.route() {
            let keys =
                records.iter().filter(|record| record.topic != INVALIDATIONS).filter_map(|record| record.key);
            if let Some(key) = keys.into_iter().find(|key| Bucket::of(key) != route.bucket) {
                return Err(Error::Invalid(format!(
                    "the message's key {} is not of this transaction's bucket, so a move would break its order: \
                     give it the key that the transaction was opened for, or none",
                    quoted(&String::from_utf8_lossy(key))
                )));
            }
        }
        let connection = tx.in_transaction()?;
        let insert = append(connection.dialect(), records);
        insert.execute(&mut Link::borrowed(connection, self.schema.as_ref())).await.map(drop)
    }

    /// Commits, and wakes the relays of this process. A plain `tx.commit()` is just as safe, but after a
    /// quiet spell the relay notices it some milliseconds later.
    pub async fn commit<DB: Backend>(&self, tx: evenkeel_store::sqlx::Transaction<'_, DB>) -> Result<()> {
        tx.commit().await?;
        relay::wake();
        Ok(())
    }

    /// The statement that enqueues this message. Run it in your transaction.
    pub fn statement(&self, dialect: Dialect, message: Message) -> Result<Statement> {
        let message = message.prepare(self.max_size)?;
        let statement = append(dialect, &[message.record()]).statement(dialect, 0..1);
        let (sql, values) = statement.render(dialect, self.schema.as_ref());
        let parameter = |value: &Value<'_>| match value {
            Value::Bytes(bytes) => Parameter::Bytes(bytes.map(Vec::from)),
            text => Parameter::Text(text.as_text().map(Cow::into_owned)),
        };
        Ok(Statement { id: message.id.clone(), sql, values: values.iter().map(parameter).collect() })
    }
}

/// The insert that adds these records to the end of the log.
pub(crate) fn append<'a>(dialect: Dialect, records: &[Record<'a>]) -> Insert<'a> {
    let records = records.iter();
    let key = |record: &Record<'a>| Value::Text(record.key.map(String::from_utf8_lossy));
    let json = dialect.pick("?::text::jsonb", "?", "?");
    let instant = dialect.pick("?", "CONVERT_TZ(?, '+00:00', @@session.time_zone)", "?");
    Insert::into("evenkeel_outbox")
        .column("id", records.clone().map(|record| record.id))
        .column("topic", records.clone().map(|record| record.topic))
        .column("message_key", records.clone().map(key))
        .column("payload", records.clone().map(|record| record.payload))
        .column("event_type", records.clone().map(|record| record.event_type))
        .column("content_type", records.clone().map(|record| record.content_type))
        .converted("headers", json, records.clone().map(|record| record.headers))
        .converted("deliver_at", instant, records.map(|record| record.deliver_at))
        .without_nulls()
}
