//! Providers' statements. Each is given the same seven columns, and is checked against its own totals.

mod alipay;
mod bill;
pub(super) mod camt053;
pub(super) mod mt940;
mod stripe;
mod wechat;
mod xml;

pub(super) use bill::{Bill, telltale};

use crate::{
    Column, Decimal, Type, Value,
    error::{Result, invalid},
};

/// What a preset makes of a row.
struct Entry<'a> {
    /// The provider's.
    id: Value<'a>,
    /// The user's.
    reference: Value<'a>,
    /// Gross, in major units, and negative when money leaves the user.
    amount: Decimal,
    currency: String,
    /// Positive when charged.
    fee: Option<Decimal>,
    /// An ISO date or time.
    booked: Value<'a>,
    kind: Movement,
}

#[derive(Clone, Copy, PartialEq)]
enum Movement {
    Payment,
    Refund,
    Fee,
    Payout,
    Other,
}

impl<'a> Entry<'a> {
    /// `booked` is the type of that column.
    fn columns(booked: Type) -> [Column; 7] {
        [
            Column::new("id", Type::Text),
            Column::new("reference", Type::Text),
            Column::new("amount", Type::Decimal),
            Column::new("currency", Type::Text),
            Column::new("fee", Type::Decimal),
            Column::new("booked", booked),
            Column::new("kind", Type::Text),
        ]
    }

    fn into_values(self) -> [Value<'a>; 7] {
        [
            self.id,
            self.reference,
            Value::Number(self.amount),
            self.currency.to_uppercase().into(),
            self.fee.map_or(Value::Null, Value::Number),
            self.booked,
            ["payment", "refund", "fee", "payout", "other"][self.kind as usize].into(),
        ]
    }
}

/// Fails unless a figure that the statement gives is the one that its rows give.
fn check(what: &str, stated: &Decimal, found: &Decimal) -> Result<()> {
    if stated == found {
        return Ok(());
    }
    Err(invalid!(
        "its totals do not add up: {what} is given as {stated}, but its rows make {found}; rows are missing or \
         were changed, so fetch the statement again"
    ))
}

fn cut_off(missing: &str) -> crate::Error {
    invalid!("it ends without {missing}, so it is cut off; fetch the statement again")
}
