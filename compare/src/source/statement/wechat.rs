//! WeChat Pay's trade bill, in its ALL, SUCCESS and REFUND forms, old and new.

use std::borrow::Cow;

use super::{
    Entry, Movement,
    bill::{CHINA, Header, Layout, Line},
    check, cut_off,
};
use crate::{
    Decimal,
    error::{Result, invalid},
};

const COUNT: &str = "总交易单数";

/// Each total's names, and the names of the column that it adds up.
const TOTALS: [(&[&str], &[&str]); 6] = [
    (&["应结订单总金额", "总交易额"], &["应结订单金额", "总金额"]),
    (&["退款总金额", "总退款金额"], &["退款金额"]),
    (
        &["充值券退款总金额", "总代金券或立减优惠退款金额", "总企业红包退款金额"],
        &["充值券退款金额", "代金券或立减优惠退款金额", "企业红包退款金额"],
    ),
    (&["手续费总金额"], &["手续费"]),
    (&["订单总金额"], &["订单金额"]),
    (&["申请退款总金额"], &["申请退款金额"]),
];

pub(super) struct Wechat {
    id: usize,
    reference: usize,
    state: usize,
    paid: usize,
    refund_id: Option<usize>,
    refund_reference: Option<usize>,
    refunded: Option<usize>,
    currency: Option<usize>,
    fee: Option<usize>,
    time: Option<usize>,
    rows: i64,
    /// For each of [`TOTALS`], its column and the sum so far.
    sums: [(Option<usize>, Decimal); 6],
    /// The summary's known totals and their columns, then their figures.
    summary_names: Option<Vec<(usize, String)>>,
    summary: Option<Vec<Decimal>>,
}

impl Wechat {
    pub(super) fn new(header: &Header<'_>) -> Result<Self> {
        Ok(Self {
            id: header.required(&["微信订单号"])?,
            reference: header.required(&["商户订单号"])?,
            state: header.required(&["交易状态"])?,
            paid: header.required(&["订单金额", "总金额", "应结订单金额"])?,
            refund_id: header.optional(&["微信退款单号"]),
            refund_reference: header.optional(&["商户退款单号"]),
            refunded: header.optional(&["申请退款金额", "退款金额"]),
            currency: header.optional(&["货币种类"]),
            fee: header.optional(&["手续费"]),
            time: header.optional(&["交易时间"]),
            rows: 0,
            sums: TOTALS.map(|(_, columns)| (header.optional(columns), Decimal::ZERO)),
            summary_names: None,
            summary: None,
        })
    }
}

impl Layout for Wechat {
    /// Every cell begins with a backtick and none is quoted, so one without is the rest of a name with a comma.
    fn clean(&self, cells: &mut Vec<Cow<'_, str>>, width: usize) {
        if cells.len() > width && cells.iter().filter(|cell| cell.starts_with('`')).count() == width {
            while cells.pop_if(|cell| cell.is_empty()).is_some() {}
            cells
                .dedup_by(|rest, cell| !rest.starts_with('`') && (cell.to_mut().extend([",", rest]), true).1);
        }
        for cell in cells.iter_mut().filter(|cell| cell.starts_with('`')) {
            match cell {
                Cow::Borrowed(text) => *text = text[1..].trim_start(),
                Cow::Owned(text) => _ = text.remove(0),
            }
        }
    }

    fn totals(&mut self, row: &mut Line<'_, '_>) -> Result<bool> {
        let known = |name: &str| name == COUNT || TOTALS.iter().any(|(names, _)| names.contains(&name));
        match (&self.summary_names, &self.summary) {
            (None, _) if !row.cells.iter().any(|cell| cell == COUNT) => return Ok(false),
            (None, _) => {
                let names = row.cells.iter().map(|name| name.to_string()).enumerate();
                self.summary_names = Some(names.filter(|(_, name)| known(name)).collect());
            }
            (Some(names), None) if names.iter().any(|(at, _)| row.text(*at).is_empty()) => {
                return Err(cut_off("the rest of its summary"));
            }
            (Some(names), None) => {
                self.summary =
                    Some(names.iter().map(|(at, _)| row.figure(row.text(*at))).collect::<Result<_>>()?);
            }
            (Some(_), Some(_)) => {
                return Err(invalid!("a row follows the summary; give each bill as a file of its own"));
            }
        }
        Ok(true)
    }

    fn entry<'a>(&mut self, row: &mut Line<'a, '_>) -> Result<Entry<'a>> {
        self.rows += 1;
        for (column, sum) in &mut self.sums {
            *sum += &row.optional_amount(*column)?.unwrap_or_default();
        }
        let (kind, amount, id, reference) = match (row.text(self.state), self.refunded) {
            ("REFUND" | "REVOKED", Some(refunded)) => {
                // A payment that was revoked may have no refund numbers of its own.
                let own = |column: Option<usize>| column.filter(|at| !matches!(row.text(*at), "" | "0"));
                let (id, reference) = (own(self.refund_id), own(self.refund_reference));
                (Movement::Refund, -&row.amount(refunded)?.abs(), id, reference)
            }
            ("REFUND" | "REVOKED", None) => {
                return Err(invalid!("it is a refund, but the bill has no 退款金额 column"));
            }
            ("SUCCESS", _) => (Movement::Payment, row.amount(self.paid)?, None, None),
            _ => (Movement::Other, row.amount(self.paid)?, None, None),
        };
        Ok(Entry {
            id: row.value(id.unwrap_or(self.id)),
            reference: row.value(reference.unwrap_or(self.reference)),
            amount,
            currency: Some(row.text(self.currency))
                .filter(|code| !code.is_empty())
                .unwrap_or("CNY")
                .to_owned(),
            fee: row.optional_amount(self.fee)?,
            booked: row.time(self.time, Some(CHINA))?,
            kind,
        })
    }

    fn finish(&self) -> Result<()> {
        let (names, figures) =
            self.summary_names.as_ref().zip(self.summary.as_ref()).ok_or_else(|| cut_off("its summary"))?;
        for ((_, name), stated) in names.iter().zip(figures) {
            if name == COUNT {
                check(COUNT, stated, &self.rows.into())?;
            }
            let total = TOTALS.iter().zip(&self.sums).find(|((names, _), _)| names.contains(&name.as_str()));
            if let Some((_, (Some(_), sum))) = total {
                // Fees have five places in the rows and two in the summary.
                let rounded = name == "手续费总金额" && (stated - sum).abs() <= Decimal::new(5, 3);
                check(name, stated, if rounded { stated } else { sum })?;
            }
        }
        Ok(())
    }
}
