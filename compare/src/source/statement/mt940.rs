//! SWIFT MT940: tagged fields, each of which may run over several lines.

use jiff::civil::Date;

use super::{Entry, Movement, check, cut_off};
use crate::{
    Column, Decimal, Part, Sink, Type, Value,
    error::{Result, invalid, quoted},
    limits,
    source::{
        Style,
        file::{Reading, Text},
    },
};

pub(crate) fn read(reading: Reading<'_>, text: Text<'_>, sink: &mut dyn Sink) -> Result<()> {
    let own = ["account", "statement", "value_date", "code", "details", "description"];
    let columns = Entry::columns(Type::Date).into_iter().chain(own.map(|name| Column::new(name, None)));
    sink.begin(Part::new(reading.name, columns).styled(Style::Cells { commas_likely: false }))?;

    let mut reader =
        Statements { file: reading.name, sink, statement: Statement::default(), booking: None, closed: 0 };
    let mut field: Option<Field> = None;
    text.lines(|line, text| {
        // The envelope of a SWIFT message ends in "{4:", and some banks frame theirs in control characters.
        let text = text.rsplit("{4:").next().unwrap_or(text).trim_matches(|c: char| c.is_control());
        let (tagged, ends_message) =
            (tagged(text.trim_start()), text.trim() == "-" || text.starts_with("-}"));
        if let Some(done) = field.take_if(|_| tagged.is_some() || ends_message) {
            reader.field(&done)?;
        }
        match (tagged, &mut field) {
            (Some((tag, text)), _) => {
                field = Some(Field { line, tag: tag.to_owned(), text: text.to_owned() })
            }
            (None, Some(field)) if field.text.len() > limits::RECORD_BYTES => {
                return Err(limits::record_too_long().on_line(reading.name, field.line));
            }
            (None, Some(field)) if !text.trim().is_empty() => field.text.extend(["\n", text]),
            (None, _) => {}
        }
        Ok(())
    })?;
    field.map_or(Ok(()), |field| reader.field(&field))?;
    match (reader.statement.open, reader.closed) {
        (false, _) if reader.statement.interim.is_some() => {
            Err(cut_off("the page after :62M:").at(reading.name))
        }
        (true, _) => Err(cut_off("a closing balance (:62F:)").at(reading.name)),
        (false, 0) => {
            Err(invalid!("{} holds no MT940 statement; check `preset` and `encoding`", reading.name))
        }
        (false, _) => Ok(()),
    }
}

struct Field {
    line: u64,
    tag: String,
    text: String,
}

fn tagged(line: &str) -> Option<(&str, &str)> {
    let (tag, text) = line.strip_prefix(':')?.split_once(':')?;
    let known =
        ["20", "21", "25", "25P", "28", "28C", "60F", "60M", "61", "62F", "62M", "64", "65", "86", "NS"];
    known.contains(&tag).then_some((tag, text))
}

struct Statements<'a> {
    file: &'a str,
    sink: &'a mut dyn Sink,
    statement: Statement,
    /// The last `:61:` and its line, which wait for the `:86:` that may follow.
    booking: Option<(u64, Booking)>,
    closed: u64,
}

#[derive(Default)]
struct Statement {
    open: bool,
    account: String,
    number: String,
    /// The currency, and the opening balance plus the entries so far.
    balance: Option<(String, Decimal)>,
    /// The balance with which a page has ended that is not the last.
    interim: Option<Decimal>,
}

impl Statements<'_> {
    fn field(&mut self, field: &Field) -> Result<()> {
        if let Some((line, booking)) = self.booking.take_if(|_| field.tag != "NS") {
            // The text is wrapped at a fixed width, in the middle of words.
            let description = (field.tag == "86").then(|| field.text.replace('\n', ""));
            self.sink.row(line, &booking.into_row(&self.statement, description))?;
        }
        self.apply(field).map_err(|error| error.on_line(self.file, field.line))
    }

    fn apply(&mut self, field: &Field) -> Result<()> {
        let (statement, text) = (&mut self.statement, field.text.trim());
        let malformed = || invalid!("the field :{}: cannot be read from {}", field.tag, quoted(text));
        let unopened = || invalid!("the field :{}: has no opening balance (:60F:) before it", field.tag);
        match field.tag.as_str() {
            "20" | "60F" | "60M" if statement.balance.is_some() => {
                return Err(cut_off("a closing balance (:62F:)").at("the statement before"));
            }
            "20" => statement.open = true,
            "25" | "25P" => statement.account = text.to_owned(),
            "28" | "28C" => statement.number = text.to_owned(),
            "60F" | "60M" => {
                let opened = balance(text).ok_or_else(malformed)?;
                if let Some(interim) = statement.interim.take() {
                    check("the balance carried over from the page before", &opened.1, &interim)?;
                }
                (statement.open, statement.balance) = (true, Some(opened));
            }
            "61" => {
                let booking = Booking::parse(text).ok_or_else(malformed)?;
                statement.balance.as_mut().ok_or_else(unopened)?.1 += &booking.amount;
                self.booking = Some((field.line, booking));
            }
            "62F" | "62M" => {
                let (opened, closed) =
                    (statement.balance.take().ok_or_else(unopened)?, balance(text).ok_or_else(malformed)?);
                if opened.0 != closed.0 {
                    return Err(invalid!("the balance opens in {} and closes in {}", opened.0, closed.0));
                }
                check("the closing balance", &closed.1, &opened.1)?;
                (statement.open, statement.interim) = (false, (field.tag == "62M").then_some(closed.1));
                self.closed += 1;
            }
            _ => {}
        }
        Ok(())
    }
}

/// A direction, a date, a currency and an amount: `C160229EUR1200,00`.
fn balance(text: &str) -> Option<(String, Decimal)> {
    let (currency, (amount, _)) = (text.get(7..10)?, amount(text.get(10..)?)?);
    match text.get(..1)? {
        "C" => Some((currency.to_owned(), amount)),
        "D" => Some((currency.to_owned(), -&amount)),
        _ => None,
    }
}

/// The amount that the text begins with, and the rest.
fn amount(text: &str) -> Option<(Decimal, &str)> {
    let (digits, rest) =
        text.split_at(text.find(|c: char| !c.is_ascii_digit() && c != ',').unwrap_or(text.len()));
    Some((digits.trim_end_matches(',').replace(',', ".").parse().ok()?, rest))
}

/// A `:61:` field.
struct Booking {
    value_date: Date,
    booked: Date,
    amount: Decimal,
    reversal: bool,
    code: String,
    reference: String,
    bank_reference: Option<String>,
    details: Option<String>,
}

impl Booking {
    fn parse(field: &str) -> Option<Self> {
        let (text, details) = field.split_once('\n').map_or((field, None), |(text, rest)| (text, Some(rest)));
        let year: i16 = text.get(..2)?.parse().ok()?;
        let value_date = day(year + if year < 80 { 2000 } else { 1900 }, text.get(2..6)?)?;
        let (booked, rest) =
            match text.get(6..10).filter(|digits| digits.bytes().all(|byte| byte.is_ascii_digit())) {
                // The booking date has no year, and may be across New Year from the value date.
                Some(digits) => {
                    let candidates =
                        [0, -1, 1].into_iter().filter_map(|by| day(value_date.year() + by, digits));
                    (candidates.min_by_key(|date| date.duration_since(value_date).abs())?, &text[10..])
                }
                None => (value_date, text[6..].trim_start()),
            };
        let marks = [("RC", true), ("RD", false), ("C", false), ("D", true)];
        let (mark, outgoing) = marks.into_iter().find(|(mark, _)| rest.starts_with(mark))?;
        // The currency's third letter may follow the mark.
        let rest = &rest[mark.len()..];
        let (amount, rest) = amount(rest.strip_prefix(|c: char| c.is_ascii_alphabetic()).unwrap_or(rest))?;
        let (code, references) = rest.split_at_checked(4)?;
        let (reference, bank) =
            references.split_once("//").map_or((references, None), |(ours, bank)| (ours, Some(bank)));
        Some(Self {
            value_date,
            booked,
            amount: if outgoing { -&amount } else { amount },
            reversal: mark.len() == 2,
            code: code.to_owned(),
            reference: reference.trim().to_owned(),
            bank_reference: bank.map(|bank| bank.trim().to_owned()),
            details: details.map(str::to_owned),
        })
    }

    fn into_row(self, statement: &Statement, description: Option<String>) -> Vec<Value<'_>> {
        let entry = Entry {
            id: self.bank_reference.into(),
            reference: self.reference.into(),
            amount: self.amount,
            currency: statement.balance.as_ref().map(|(currency, _)| currency.clone()).unwrap_or_default(),
            fee: None,
            booked: Value::Date(self.booked),
            kind: match self.code.get(1..) {
                _ if self.reversal => Movement::Refund,
                Some("RTI") => Movement::Refund,
                Some("CHG" | "COM" | "BRF") => Movement::Fee,
                Some("INT" | "DIV" | "TAX") => Movement::Other,
                _ => Movement::Payment,
            },
        };
        let own = [
            statement.account.as_str().into(),
            statement.number.as_str().into(),
            Value::Date(self.value_date),
            self.code.into(),
            self.details.into(),
            description.into(),
        ];
        entry.into_values().into_iter().chain(own).collect()
    }
}

/// Banks that count every month as 30 days write 30 February, and mean its last day.
fn day(year: i16, month_and_day: &str) -> Option<Date> {
    let (month, day): (i8, i8) =
        (month_and_day.get(..2)?.parse().ok()?, month_and_day.get(2..)?.parse().ok()?);
    match (month, day) {
        (2, 29 | 30) => Date::new(year, 2, 1).ok().map(Date::last_of_month),
        _ => Date::new(year, month, day).ok(),
    }
}
