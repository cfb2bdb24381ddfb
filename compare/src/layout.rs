//! How a comparison read its fields, so that a few rows can later be read and judged in the same way.

use serde::{Deserialize, Serialize};

use crate::{
    Column, Comparison, Field, Hand, Matching, Part, Precision, Request, Result, Settings, Side, Sink,
    Source, Type, Value,
    engine::{Context, plan},
    source::Style,
};

/// What a comparison settled from its settings and both sides' columns.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Layout {
    /// The key's fields.
    pub key: Vec<Slot>,
    /// The other compared fields.
    pub fields: Vec<Slot>,
    /// The fields that only came along.
    pub carried: Vec<Slot>,
    /// The field that totals count.
    pub amount: Option<String>,
    /// The field with each row's currency.
    pub currency: Option<String>,
    /// Whether padding was dropped from text.
    pub tidy_text: bool,
    /// Whether the left and the right add up the rows of a key.
    pub summed: [bool; 2],
}

/// A field of a [`Layout`].
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Slot {
    /// Its name.
    pub name: String,
    /// Its type on the left and on the right. They differ only if it is carried.
    pub types: [Type; 2],
    precisions: [Option<Precision>; 2],
}

impl Layout {
    pub(crate) fn of(Context { plan, time_digits, .. }: &Context) -> Self {
        let mut slots = plan.fields.iter().zip(time_digits).map(|(field, digits)| Slot {
            name: field.name.clone(),
            types: field.types,
            precisions: match field.ty {
                Type::Timestamp => digits.map(|digits| Some(Precision::Digits(digits))),
                _ => field.precisions,
            },
        });
        Self {
            key: slots.by_ref().take(plan.keys).collect(),
            fields: slots.by_ref().take(plan.compared - plan.keys).collect(),
            carried: slots.collect(),
            amount: plan.amount.map(|at| plan.fields[at].name.clone()),
            currency: plan.currency.map(|at| plan.fields[at].name.clone()),
            tidy_text: plan.tidy_text,
            summed: plan.summed,
        }
    }

    /// The field of this name, in any letter case.
    pub fn slot(&self, name: &str) -> Option<&Slot> {
        let slots = || self.key.iter().chain(&self.fields).chain(&self.carried);
        let alike = || slots().find(|slot| crate::source::folded(&slot.name) == crate::source::folded(name));
        slots().find(|slot| slot.name == name).or_else(alike)
    }

    /// Reads one side as before, against nothing: each of its keys is reported.
    pub fn read(&self, matching: &Matching, hand: Hand, side: Side) -> Result<Comparison> {
        let mut matching = self.pin(matching);
        matching
            .carried
            .extend(self.carried.iter().map(|slot| (slot.name.clone(), Some(slot.types[hand as usize]))));
        let nothing = self.remembered(hand.other(), Vec::new())?;
        Ok(match hand {
            Hand::Left => Comparison::new(side, nothing, matching),
            Hand::Right => Comparison::new(nothing, side, matching),
        })
    }

    /// Compares rows that a comparison reported. Each has the key's values, then the other fields', the carried ones last.
    pub fn judge(
        &self,
        matching: &Matching,
        [left, right]: [Vec<Vec<Option<String>>>; 2],
    ) -> Result<Comparison> {
        let sides = (self.remembered(Hand::Left, left)?, self.remembered(Hand::Right, right)?);
        Ok(Comparison::new(sides.0, sides.1, self.pin(matching)))
    }

    /// Keeps a matching's tolerances, and leaves nothing else to be inferred.
    fn pin(&self, matching: &Matching) -> Matching {
        let field = |slot: &Slot| Field {
            ty: Some(slot.types[0]),
            ..plan::entry(&matching.fields, &slot.name).cloned().unwrap_or_default()
        };
        Matching {
            key: self.key.iter().map(|slot| slot.name.clone()).collect(),
            fields: self
                .key
                .iter()
                .chain(&self.fields)
                .map(|slot| (slot.name.clone(), field(slot)))
                .collect(),
            carried: self.carried.iter().map(|slot| (slot.name.clone(), Some(Type::Text))).collect(),
            exact_text: !self.tidy_text,
            currency: self.currency.clone().filter(|name| self.carried.iter().all(|slot| slot.name != *name)),
            ..Matching::default()
        }
    }

    fn remembered(&self, hand: Hand, rows: Vec<Vec<Option<String>>>) -> Result<Side> {
        let slots = self.key.iter().chain(&self.fields).chain(&self.carried);
        let columns = slots.map(|slot| {
            Column::new(&slot.name, slot.types[hand as usize]).rounded_to(slot.precisions[hand as usize])
        });
        let part = Part::new("the stored rows", columns).styled(Style::Cells { commas_likely: false });
        let sum_by =
            self.key.iter().filter(|_| self.summed[hand as usize]).map(|slot| slot.name.clone()).collect();
        Side::custom(Remembered { part, rows }, Settings { sum_by, ..Settings::standard() })
    }
}

struct Remembered {
    part: Part,
    rows: Vec<Vec<Option<String>>>,
}

impl Source for Remembered {
    fn read(&self, _: &Request, sink: &mut dyn Sink) -> Result<()> {
        sink.begin(self.part.clone())?;
        self.rows.iter().try_for_each(|row| {
            sink.row(0, &row.iter().map(|text| Value::from(text.as_deref())).collect::<Vec<_>>())
        })
    }
}
