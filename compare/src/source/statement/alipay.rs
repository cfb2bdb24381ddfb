//! Alipay's merchant bill: the 业务明细 file, whose totals are sentences below the rows.

use super::{
    Entry, Movement,
    bill::{CHINA, Header, Layout, Line},
    check, cut_off,
};
use crate::{Decimal, error::Result};

/// How the sentences about payments and about refunds begin.
const SENTENCES: [&str; 2] = ["交易合计", "退款合计"];

pub(super) struct Alipay {
    id: usize,
    reference: usize,
    business: usize,
    amount: usize,
    request: Option<usize>,
    received: Option<usize>,
    fee: Option<usize>,
    time: Option<usize>,
    /// The count and the sum received, of payments and of refunds.
    found: [(i64, Decimal); 2],
    stated: [Option<(Decimal, Decimal)>; 2],
}

impl Alipay {
    pub(super) fn new(header: &Header<'_>) -> Result<Self> {
        Ok(Self {
            id: header.required(&["支付宝交易号"])?,
            reference: header.required(&["商户订单号"])?,
            business: header.required(&["业务类型"])?,
            amount: header.required(&["订单金额（元）", "订单金额(元)"])?,
            request: header.optional(&["退款批次号/请求号", "退款批次号"]),
            received: header.optional(&["商家实收（元）", "商家实收(元)"]),
            fee: header.optional(&["服务费（元）", "服务费(元)"]),
            time: header.optional(&["完成时间", "创建时间"]),
            found: Default::default(),
            stated: Default::default(),
        })
    }
}

impl Layout for Alipay {
    fn totals(&mut self, row: &mut Line<'_, '_>) -> Result<bool> {
        if !row.text(0).starts_with('#') {
            return Ok(false);
        }
        // As in "#交易合计：6笔，商家实收共0.06元，商家优惠共0.00元".
        let sentence = row.cells.join(",");
        for (opening, stated) in SENTENCES.iter().zip(&mut self.stated) {
            let Some((_, rest)) = sentence.split_once(opening) else { continue };
            let figures = rest.trim_start_matches([':', '：']).split_once('笔');
            let figures =
                figures.and_then(|(count, rest)| Some((count, rest.split_once('共')?.1.split_once('元')?.0)));
            let (count, sum) = figures.ok_or_else(|| cut_off("the rest of its totals"))?;
            *stated = Some((row.figure(count)?, row.figure(sum)?));
        }
        Ok(true)
    }

    fn entry<'a>(&mut self, row: &mut Line<'a, '_>) -> Result<Entry<'a>> {
        let kind = match row.text(self.business) {
            "交易" => Movement::Payment,
            "退款" => Movement::Refund,
            _ => Movement::Other,
        };
        let is_refund = kind == Movement::Refund;
        let (count, sum) = &mut self.found[usize::from(is_refund)];
        *count += 1;
        *sum += &row.optional_amount(self.received)?.unwrap_or_default();

        let request = self.request.filter(|at| is_refund && !row.text(*at).is_empty());
        let (amount, fee) = (row.amount(self.amount)?, row.optional_amount(self.fee)?);
        Ok(Entry {
            id: request
                .map_or(row.value(self.id), |at| format!("{}:{}", row.text(self.id), row.text(at)).into()),
            reference: row.value(request.unwrap_or(self.reference)),
            amount: if is_refund { -&amount.abs() } else { amount },
            currency: "CNY".to_owned(),
            // A payment is charged its fee, and a refund gets it back.
            fee: fee.map(|fee| if is_refund { -&fee.abs() } else { fee.abs() }),
            booked: row.time(self.time, Some(CHINA))?,
            kind,
        })
    }

    fn finish(&self) -> Result<()> {
        for ((name, stated), (count, sum)) in SENTENCES.iter().zip(&self.stated).zip(&self.found) {
            let (stated_count, stated_sum) =
                stated.as_ref().ok_or_else(|| cut_off(&format!("its {name} line")))?;
            check(&format!("the count in {name}"), stated_count, &(*count).into())?;
            if self.received.is_some() {
                check(&format!("the sum in {name}"), &stated_sum.abs(), &sum.abs())?;
            }
        }
        Ok(())
    }
}
