//! ISO 20022 camt.053, in any version. A row is a detail of an entry, or the entry if it has none to tell apart.

use std::io::BufRead;

use super::{
    Entry, Movement, check,
    xml::{self, Element},
};
use crate::{
    Column, Decimal, Part, Sink, Type,
    error::{Result, invalid, quoted},
    limits,
    source::{Style, file::Reading},
};

pub(crate) fn read(reading: Reading<'_>, bytes: &mut dyn BufRead, sink: &mut dyn Sink) -> Result<()> {
    let own = [
        "account",
        "statement",
        "status",
        "value_date",
        "code",
        "counterparty",
        "counterparty_account",
        "description",
    ];
    let columns = Entry::columns(Type::Date).into_iter().chain(own.map(|name| Column::new(name, None)));
    sink.begin(Part::new(reading.name, columns).styled(Style::Cells { commas_likely: false }))?;

    let (mut statement, mut booking, mut statements) = (Statement::default(), Booking::default(), 0);
    xml::walk(reading, bytes, "Ccy", |element| {
        let Some((_, path)) = element.path.split_once("/BkToCstmrStmt/Stmt") else { return Ok(()) };
        let fault = |error: crate::Error| error.on_line(reading.name, element.line);
        match (path, path.strip_prefix("/Ntry/")) {
            ("", _) => {
                statements += 1;
                std::mem::take(&mut statement).check().map_err(fault)
            }
            ("/Ntry", _) => {
                let mut booking = std::mem::take(&mut booking);
                booking.settle(element.line, &mut statement).map_err(fault)?;
                booking
                    .details
                    .iter()
                    .try_for_each(|detail| sink.row(detail.line, &booking.row(detail, &statement)))
            }
            (_, Some(path)) => booking.take(path, &element).map_err(fault),
            (path, None) => statement.take(path, &element).map_err(fault),
        }
    })?;
    if statements > 0 {
        Ok(())
    } else {
        Err(invalid!("{} holds no camt.053 statement; check `preset`", reading.name))
    }
}

/// An amount, which is written unsigned, with its direction in another element.
#[derive(Clone, Default)]
struct Money {
    size: Option<Decimal>,
    currency: String,
    debit: Option<bool>,
}

impl Money {
    fn take(&mut self, name: &str, element: &Element<'_>) -> Result<()> {
        match (name, element.text) {
            ("Amt", text) => (self.size, self.currency) = (Some(text.parse()?), element.attribute.to_owned()),
            ("CdtDbtInd", "CRDT" | "DBIT") => self.debit = Some(element.text == "DBIT"),
            ("CdtDbtInd", other) => return Err(invalid!("{} is neither CRDT nor DBIT", quoted(other))),
            _ => {}
        }
        Ok(())
    }

    fn signed(&self) -> Result<Decimal> {
        let (size, debit) =
            self.size.as_ref().zip(self.debit).ok_or_else(|| invalid!("it lacks Amt or CdtDbtInd"))?;
        Ok(if debit { -size } else { size.clone() })
    }
}

#[derive(Default)]
struct Statement {
    id: String,
    account: String,
    /// The balance that is being read, and its type.
    balance: (Money, String),
    opening: Option<Money>,
    closing: Option<Money>,
    booked: Decimal,
    entries: i64,
    stated_entries: Option<Decimal>,
}

impl Statement {
    fn take(&mut self, path: &str, element: &Element<'_>) -> Result<()> {
        match path {
            "/Id" => self.id = element.text.to_owned(),
            "/Acct/Id/IBAN" | "/Acct/Id/Othr/Id" => self.account = element.text.to_owned(),
            "/TxsSummry/TtlNtries/NbOfNtries" => self.stated_entries = Some(element.text.parse()?),
            "/Bal/Tp/CdOrPrtry/Cd" => self.balance.1 = element.text.to_owned(),
            "/Bal/Amt" | "/Bal/CdtDbtInd" => self.balance.0.take(&path["/Bal/".len()..], element)?,
            "/Bal" => {
                // The pages of a long statement begin and end with interim balances.
                let (money, ty) = std::mem::take(&mut self.balance);
                match ty.as_str() {
                    "OPBD" => self.opening = Some(money),
                    "PRCD" | "ITBD" if self.opening.is_none() => self.opening = Some(money),
                    "CLBD" => self.closing = Some(money),
                    "ITBD" if self.closing.is_none() => self.closing = Some(money),
                    _ => {}
                }
            }
            _ => {}
        }
        Ok(())
    }

    fn check(&self) -> Result<()> {
        let name = quoted(&self.id);
        if let Some(stated) = &self.stated_entries {
            check(&format!("the count of entries of statement {name}"), stated, &self.entries.into())?;
        }
        let Some((opening, closing)) = self.opening.as_ref().zip(self.closing.as_ref()) else {
            return Ok(());
        };
        check(
            &format!("the closing balance of statement {name}"),
            &closing.signed()?,
            &(&opening.signed()? + &self.booked),
        )?;
        if opening.currency != closing.currency {
            return Err(invalid!(
                "the balance of {name} opens in {} and closes in {}",
                quoted(&opening.currency),
                quoted(&closing.currency)
            ));
        }
        Ok(())
    }
}

/// An `Ntry`.
#[derive(Default)]
struct Booking {
    money: Money,
    reversal: bool,
    status: String,
    booked: String,
    value_date: String,
    id: String,
    code: String,
    description: String,
    charges: Option<Decimal>,
    details: Vec<Detail>,
    /// How many payments its batches say that they have.
    batched: usize,
    /// The detail that is being read.
    detail: Detail,
}

/// A `TxDtls`.
#[derive(Default)]
struct Detail {
    line: u64,
    money: Money,
    /// The amount of the transaction, which is all that version 2 gives.
    transacted: Money,
    amount: Decimal,
    charges: Option<Decimal>,
    returned: bool,
    id: String,
    reference: String,
    /// The name and the account of the debtor, then of the creditor.
    parties: [[String; 2]; 2],
    description: String,
}

impl Booking {
    fn take(&mut self, path: &str, element: &Element<'_>) -> Result<()> {
        let text = || element.text.to_owned();
        match path {
            "RvslInd" => self.reversal = matches!(element.text, "true" | "1"),
            "Sts" | "Sts/Cd" | "Sts/Prtry" if !element.text.is_empty() => self.status = text(),
            "BookgDt/Dt" | "BookgDt/DtTm" => self.booked = text(),
            "ValDt/Dt" | "ValDt/DtTm" => self.value_date = text(),
            "AcctSvcrRef" => self.id = text(),
            "BkTxCd/Domn/Cd" | "BkTxCd/Domn/Fmly/Cd" | "BkTxCd/Domn/Fmly/SubFmlyCd" | "BkTxCd/Prtry/Cd" => {
                append(&mut self.code, "/", element.text)?;
            }
            "NtryDtls/Btch/NbOfTxs" => {
                self.batched = self.batched.saturating_add(element.text.parse().unwrap_or(0))
            }
            "AddtlNtryInf" => self.description = text(),
            "Chrgs/Amt" | "Chrgs/Rcrd/Amt" => {
                *self.charges.get_or_insert_default() += &element.text.parse()?
            }
            "NtryDtls/TxDtls" if self.details.len() == limits::ENTRY_DETAILS => {
                return Err(invalid!(
                    "an entry has more than the limit of {} details",
                    limits::ENTRY_DETAILS
                ));
            }
            "NtryDtls/TxDtls" => {
                self.details.push(Detail { line: element.line, ..std::mem::take(&mut self.detail) })
            }
            _ => match path.strip_prefix("NtryDtls/TxDtls/") {
                Some(path) => self.detail.take(path, element)?,
                None => self.money.take(path, element)?,
            },
        }
        Ok(())
    }

    /// Gives each detail its amount, checks those against the entry's, and counts the entry in the statement.
    fn settle(&mut self, line: u64, statement: &mut Statement) -> Result<()> {
        let total = self.money.signed()?;
        statement.entries += 1;
        if matches!(self.status.as_str(), "BOOK" | "") {
            statement.booked += &total;
        }
        // The one detail that some banks list of a batch is not all of it.
        if self.details.len() == 1 && self.batched > 1 {
            self.details.clear();
        }
        let own = |detail: &Detail| {
            let money = [&detail.money, &detail.transacted]
                .into_iter()
                .find(|money| money.currency == self.money.currency)?;
            Money { debit: detail.money.debit.or(self.money.debit), ..money.clone() }.signed().ok()
        };
        let amounts = self.details.iter().map(own).collect::<Option<Vec<_>>>().filter(|all| !all.is_empty());
        let Some(amounts) = amounts else {
            if self.details.len() != 1 {
                self.details = vec![Detail { line, ..Detail::default() }];
            }
            self.details[0].amount = total;
            return Ok(());
        };
        let (mut gross, mut charges) = (Decimal::ZERO, None::<Decimal>);
        for (detail, amount) in self.details.iter_mut().zip(amounts) {
            gross += &amount;
            detail.charges.iter().for_each(|own| *charges.get_or_insert_default() += own);
            detail.amount = amount;
        }
        // One payment may be booked net of charges that the statement does not list.
        let net = &gross - &charges.or(self.charges.clone()).unwrap_or_default();
        if self.details.len() == 1 || net == total {
            Ok(())
        } else {
            check("the amount of the entry", &total, &gross)
        }
    }

    fn row<'a>(&'a self, detail: &'a Detail, statement: &'a Statement) -> Vec<crate::Value<'a>> {
        let either = |first: &'a String, second: &'a String| if first.is_empty() { second } else { first };
        let has = |codes: &[&str]| self.code.split('/').any(|code| codes.contains(&code));
        let entry = Entry {
            id: either(&detail.id, &self.id).as_str().into(),
            reference: detail.reference.as_str().into(),
            amount: detail.amount.clone(),
            currency: self.money.currency.clone(),
            fee: detail.charges.clone().or(self.charges.clone().filter(|_| self.details.len() == 1)),
            booked: self.booked.as_str().into(),
            kind: match () {
                () if self.reversal || detail.returned || has(&["RRTN", "UPDD"]) => Movement::Refund,
                () if has(&["CHRG", "FEES", "COMM"]) => Movement::Fee,
                () if has(&["INTR", "TAXE"]) => Movement::Other,
                () => Movement::Payment,
            },
        };
        let [name, account] = &detail.parties[usize::from(detail.amount.is_negative())];
        let description = either(&detail.description, &self.description);
        let own = [
            &statement.account,
            &statement.id,
            &self.status,
            &self.value_date,
            &self.code,
            name,
            account,
            description,
        ];
        entry.into_values().into_iter().chain(own.map(|text| text.as_str().into())).collect()
    }
}

impl Detail {
    fn take(&mut self, path: &str, element: &Element<'_>) -> Result<()> {
        let text = || element.text.to_owned();
        let party = &mut self.parties[usize::from(path.starts_with("RltdPties/Cdtr"))];
        match path {
            "Refs/AcctSvcrRef" => self.id = text(),
            "Refs/EndToEndId" => self.reference = text(),
            "AmtDtls/TxAmt/Amt" => self.transacted.take("Amt", element)?,
            "AmtDtls/InstdAmt/Amt" if self.transacted.size.is_none() => {
                self.transacted.take("Amt", element)?
            }
            "Chrgs/Amt" | "Chrgs/Rcrd/Amt" => {
                *self.charges.get_or_insert_default() += &element.text.parse()?
            }
            "RtrInf" => self.returned = true,
            "RltdPties/Dbtr/Nm" | "RltdPties/Dbtr/Pty/Nm" | "RltdPties/Cdtr/Nm" | "RltdPties/Cdtr/Pty/Nm" => {
                party[0] = text()
            }
            "RltdPties/DbtrAcct/Id/IBAN" | "RltdPties/CdtrAcct/Id/IBAN" => party[1] = text(),
            "RmtInf/Ustrd" | "RmtInf/Strd/CdtrRefInf/Ref" => {
                append(&mut self.description, " ", element.text)?
            }
            _ => self.money.take(path, element)?,
        }
        Ok(())
    }
}

fn append(text: &mut String, separator: &str, more: &str) -> Result<()> {
    text.extend([if text.is_empty() { "" } else { separator }, more]);
    if text.len() > limits::RECORD_BYTES { Err(limits::record_too_long()) } else { Ok(()) }
}
