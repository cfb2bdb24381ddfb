//! Several rows of one key on one side. However many they are, they take the room of a few.

use super::{
    plan::Plan,
    record::{self, Buffer, Record},
};
use crate::{Result, Value, difference::Evidence, totals::Ledger};

/// How many of a key's rows are kept to show.
const SHOWN: u64 = 10;

pub(crate) struct Group {
    count: u64,
    /// The first few records.
    shown: Vec<u8>,
    /// The rows added up, as one record, while the side sums and they agree in their other fields.
    sum: Option<Buffer>,
    pub ledger: Ledger,
}

impl Group {
    pub(crate) fn new(first: Record<'_>, summed: bool, plan: &Plan) -> Result<Self> {
        let mut ledger = Ledger::default();
        ledger.count(plan, first.body)?;
        let mut sum = summed.then(Buffer::default);
        sum.iter_mut().for_each(|sum| sum.put_record(first.body, first.key.len(), first.place()));
        Ok(Self { count: 1, shown: first.bytes.to_vec(), sum, ledger })
    }

    pub(crate) fn add(&mut self, next: Record<'_>, plan: &Plan) -> Result<()> {
        self.count += 1;
        if self.count <= SHOWN {
            self.shown.extend_from_slice(next.bytes);
        }
        self.sum = self.sum.take().and_then(|sum| added(sum, next, plan));
        self.ledger.count(plan, next.body)
    }

    pub(crate) fn evidence(&self) -> Evidence<'_> {
        match &self.sum {
            Some(sum) => Evidence::one(sum, self.count),
            None => Evidence { records: &self.shown, count: self.count, repeated: true },
        }
    }
}

fn added(mut sum: Buffer, next: Record<'_>, plan: &Plan) -> Option<Buffer> {
    let so_far = Record::first(&sum)?;
    let mut body = Buffer::default();
    body.write(so_far.body.len() + 2 * record::OVERHEAD, |cursor| cursor.copy(so_far.key));
    let pairs = record::values(so_far.body).zip(record::values(next.body));
    for (at, (field, (a, b))) in plan.fields.iter().zip(pairs).enumerate().skip(plan.keys) {
        let value = match (a.unpack(), b.unpack()) {
            (Value::Number(a), Value::Number(b)) if field.sum => Value::Number(&a + &b),
            (Value::Null, value) | (value, Value::Null) if field.sum => value,
            (a, b) if a == b => a,
            _ if at >= plan.compared => Value::Null,
            _ => return None,
        };
        body.put(&value);
    }
    let place = so_far.place();
    sum.clear();
    sum.put_record(&body, next.key.len(), place);
    Some(sum)
}
