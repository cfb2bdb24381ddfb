//! Stripe's itemised balance and payout reports. They have no totals, and the user chooses their columns.

use jiff::tz::Offset;

use super::{
    Entry, Movement,
    bill::{Header, Layout, Line},
};
use crate::error::{Result, invalid, quoted};

pub(super) struct Stripe {
    id: usize,
    gross: usize,
    currency: usize,
    source: Option<usize>,
    fee: Option<usize>,
    category: Option<usize>,
    created_utc: Option<usize>,
    /// In the zone that the report was asked for, which the file does not name.
    created: Option<usize>,
}

impl Stripe {
    pub(super) fn new(header: &Header<'_>) -> Result<Self> {
        Ok(Self {
            id: header.required(&["balance_transaction_id"])?,
            gross: header.required(&["gross"])?,
            currency: header.required(&["currency"])?,
            source: header.optional(&["source_id"]),
            fee: header.optional(&["fee"]),
            category: header.optional(&["reporting_category"]),
            created_utc: header.optional(&["created_utc"]),
            created: header.optional(&["created"]),
        })
    }
}

impl Layout for Stripe {
    fn entry<'a>(&mut self, row: &mut Line<'a, '_>) -> Result<Entry<'a>> {
        let currency = row.text(self.currency);
        if currency.is_empty() || !currency.bytes().all(|byte| byte.is_ascii_alphabetic()) {
            let error = invalid!("{} is not a currency, so the row is not Stripe's", quoted(currency));
            return Err(error.set("footer_rows", "if it is a total that was added"));
        }
        Ok(Entry {
            id: row.value(self.id),
            reference: row.value(self.source),
            amount: row.amount(self.gross)?,
            currency: currency.to_owned(),
            fee: row.optional_amount(self.fee)?,
            booked: row.time(self.created_utc.or(self.created), self.created_utc.map(|_| Offset::UTC))?,
            kind: match row.text(self.category) {
                "charge" => Movement::Payment,
                "refund" | "partial_capture_reversal" => Movement::Refund,
                "fee" | "network_cost" => Movement::Fee,
                "payout" => Movement::Payout,
                _ => Movement::Other,
            },
        })
    }
}
