//! Takes one field out of a row: finds it, maps it, types it and scales it.

use std::{collections::BTreeMap, sync::Arc};

use foldhash::HashMap;

use super::plan::{self, Planned};
use crate::{
    Decimal, Derivation, Hand, Origin, Part, Row, Scale, Settings, Type, Value,
    error::{Error, Result, invalid, quoted},
    notation::{self, Reader},
};

/// One field, bound to the columns of one part.
pub(crate) struct Shaper {
    cells: Cells,
    /// The column, if the field is that column with no map and no scale.
    pub plain: Option<usize>,
    /// The column to name in an error.
    pub label: String,
    pub reader: Reader,
    map: HashMap<String, String>,
    scale: Option<Scale>,
}

enum Cells {
    Column(usize),
    Constant(Option<String>),
    CreditDebit { credit: Option<usize>, debit: Option<usize>, signed: Option<bool> },
    Signed { number: Option<usize>, sign: Option<usize>, positive: Vec<String>, negative: Vec<String> },
}

impl Shaper {
    pub(crate) fn new(
        field: &Planned,
        hand: Hand,
        part: &Part,
        settings: &Arc<Settings>,
        tidy_text: bool,
    ) -> Result<Self> {
        let origin = &field.origins[hand as usize];
        let locate = |column| plan::locate(part, column, &field.name);
        let cells = match origin {
            _ if field.lacking[hand as usize] => Cells::Constant(None),
            Origin::Column(column) => locate(column)?.map_or(Cells::Constant(None), Cells::Column),
            Origin::Derived(Derivation::Constant { value }) => Cells::Constant(Some(value.clone())),
            Origin::Derived(Derivation::CreditDebit { credit, debit, signed }) => {
                Cells::CreditDebit { credit: locate(credit)?, debit: locate(debit)?, signed: *signed }
            }
            Origin::Derived(Derivation::Signed { column, sign, positive, negative }) => Cells::Signed {
                number: locate(column)?,
                sign: locate(sign)?,
                positive: positive.clone(),
                negative: negative.clone(),
            },
        };
        let map = plan::entry(&settings.map, &field.name).into_iter().flatten();
        let map: HashMap<_, _> =
            map.map(|(from, to)| (notation::tidy(from).into_owned(), to.clone())).collect();
        let scale = plan::entry(&settings.scale, &field.name).cloned();
        let column = if let Cells::Column(column) = cells { Some(column) } else { None };
        let reader =
            Reader::new(if scale.is_some() { Type::Decimal } else { field.types[hand as usize] }, settings)
                .text(tidy_text, field.ignore_case)
                .declared(column.and_then(|column| part.columns[column].ty));
        Ok(Self {
            cells,
            plain: column.filter(|_| map.is_empty() && scale.is_none()),
            label: origin.columns().join(" or "),
            reader,
            map,
            scale,
        })
    }

    pub(crate) fn columns(&self) -> impl Iterator<Item = usize> + use<> {
        let columns = match self.cells {
            Cells::Column(column) => [Some(column), None],
            Cells::Constant(_) => [None, None],
            Cells::CreditDebit { credit: a, debit: b, .. } | Cells::Signed { number: a, sign: b, .. } => {
                [a, b]
            }
        };
        columns.into_iter().flatten()
    }

    pub(crate) fn needs_currency(&self) -> bool {
        self.scale.as_ref().is_some_and(|scale| scale.minor)
    }

    /// The field's value. `minor_unit` gives the worth of the row's currency's smallest coin.
    #[inline(never)]
    pub(crate) fn shape<'a>(
        &'a mut self,
        row: &'a dyn Row,
        line: u64,
        minor_unit: &mut dyn FnMut() -> Result<Decimal>,
    ) -> Result<Value<'a>> {
        let cell = |column: Option<usize>| column.map_or(Ok(Value::Null), |column| row.value(column));
        let mut read = |value: Value<'a>| {
            let text = (!self.map.is_empty()).then(|| value.borrowed().into_text().unwrap_or_default());
            let mapped = text.and_then(|text| self.map.get(&*notation::tidy(notation::trim(&text))));
            self.reader.read(mapped.map_or(value, |text| text.as_str().into()), line)
        };
        let value = match &self.cells {
            Cells::Column(column) => read(row.value(*column)?)?,
            Cells::Constant(text) => read(text.as_deref().into())?,
            Cells::CreditDebit { credit, debit, signed } => {
                net(read(cell(*credit)?)?, read(cell(*debit)?)?, *signed)?
            }
            Cells::Signed { number, sign, positive, negative } => match read(cell(*number)?)? {
                Value::Number(number) => {
                    let sign = cell(*sign)?.into_text().unwrap_or_default();
                    let among =
                        |words: &[String]| words.iter().any(|word| word.eq_ignore_ascii_case(sign.trim()));
                    match (among(positive), among(negative)) {
                        (true, false) => Value::Number(number),
                        (false, true) => Value::Number(-&number),
                        _ => {
                            return Err(invalid!(
                                "{} must be in one of `positive` and `negative`",
                                quoted(&sign)
                            ));
                        }
                    }
                }
                other => other,
            },
        };
        Ok(match (value, &self.scale) {
            (Value::Number(number), Some(Scale { factor, minor: true })) => {
                Value::Number(number.times(factor).times(&minor_unit()?))
            }
            (Value::Number(number), Some(Scale { factor, .. })) => Value::Number(number.times(factor)),
            (value, _) => value,
        })
    }
}

fn net<'a>(credit: Value<'a>, debit: Value<'a>, signed: Option<bool>) -> Result<Value<'a>> {
    let Value::Number(debit) = debit else { return Ok(credit) };
    let credit = if let Value::Number(credit) = credit { credit } else { Decimal::ZERO };
    match signed {
        None if debit.is_negative() => Err(invalid!(
            "the debit \"{debit}\" is negative, which could mean money going out or coming back; add \
             `signed = true` beside `debit` if debits carry their own minus sign, or else `signed = false`"
        )),
        Some(true) => Ok(Value::Number(&credit + &debit)),
        _ => Ok(Value::Number(&credit - &debit)),
    }
}

/// The worth of a currency's minor unit: 0.01 for a cent, 1 for a yen.
pub(crate) fn minor_unit(currency: &str, exceptions: &BTreeMap<String, u8>) -> Result<Decimal, Error> {
    let code = currency.trim().to_ascii_uppercase();
    let exception =
        exceptions.iter().find(|(name, _)| name.eq_ignore_ascii_case(&code)).map(|(_, places)| *places);
    let places = exception.or_else(|| iso_currency::Currency::from_code(&code)?.exponent()?.try_into().ok());
    places.map(|places| Decimal::new(1, places)).ok_or_else(|| {
        invalid!("the currency {} has no known minor unit", quoted(currency))
            .set("minor_units", "to its number of decimal places")
    })
}
