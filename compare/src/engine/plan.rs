//! Decides, from the settings and both sides' columns, which fields are compared and as what.

use std::collections::{BTreeMap, HashSet};

use crate::{
    Field, Hand, Matching, Origin, Part, Precision, Settings, Tolerance, Type,
    error::{Result, invalid, listed, quoted},
    source::{Style, folded},
    value::json,
};

/// The fields of a comparison: the key's, the other compared ones, then those that are only carried.
#[derive(Debug)]
pub(crate) struct Plan {
    pub fields: Vec<Planned>,
    pub keys: usize,
    pub compared: usize,
    pub amount: Option<usize>,
    pub currency: Option<usize>,
    /// Whether each side adds up the rows of a key.
    pub summed: [bool; 2],
    pub tidy_text: bool,
    /// If the fields are the shared columns: each side's columns that the other lacks.
    pub unshared: Option<[Vec<String>; 2]>,
}

#[derive(Debug)]
pub(crate) struct Planned {
    pub name: String,
    /// The name as a JSON string.
    pub json_name: String,
    pub ty: Type,
    /// What each side reads it as, which is `ty` if it is compared.
    pub types: [Type; 2],
    pub tolerance: Option<Tolerance>,
    pub ignore_case: bool,
    pub sum: bool,
    /// Whether a side has no such column, which only a carried field allows.
    pub lacking: [bool; 2],
    pub origins: [Origin; 2],
    pub precisions: [Option<Precision>; 2],
}

/// One side as the plan sees it.
#[derive(Clone, Copy)]
pub(crate) struct Offer<'a> {
    pub settings: &'a Settings,
    pub part: &'a Part,
}

impl Plan {
    pub(crate) fn new(matching: &Matching, sides: [Offer<'_>; 2]) -> Result<Self> {
        let mut names = matching.key.clone();
        let unshared = match matching.compares_all_shared() {
            true => Some(add_shared(&mut names, matching, sides)?),
            false => None,
        };
        let named = matching.fields.keys().chain(&matching.amount).chain(&matching.currency);
        for name in named {
            if position(&names, name).is_none() {
                names.push(name.clone());
            }
        }
        let keys = matching.key.len();
        let mut fields =
            names.iter().map(|name| Planned::new(name, matching, sides)).collect::<Result<Vec<_>>>()?;
        fields[keys..].sort_by_cached_key(|field| {
            field.origins[0].columns().first().map(|column| sides[0].part.find(column).ok())
        });

        let compared = fields.len();
        for (name, ty) in matching.carried.iter().filter(|(name, _)| position(&names, name).is_none()) {
            fields.push(Planned::carried(name, *ty, matching, sides)?);
        }

        let names: Vec<_> = fields.iter().map(|field| field.name.clone()).collect();
        let amount = position(&names, matching.amount.as_deref().unwrap_or("amount"));
        let plan = Self {
            keys,
            compared,
            amount: amount.filter(|at| fields[*at].ty.is_number()),
            currency: position(&names, matching.currency.as_deref().unwrap_or("currency")),
            summed: sides.map(|side| !side.settings.sum_by.is_empty()),
            tidy_text: !matching.exact_text
                && sides.iter().any(|side| matches!(side.part.style, Style::Cells { .. })),
            fields,
            unshared,
        };
        if let (Some(name), None) = (&matching.amount, plan.amount) {
            return Err(invalid!("the amount, {}, must be a decimal or an integer field", quoted(name)));
        }
        if let Some(field) = plan.fields[..keys].iter().find(|field| field.tolerance.is_some()) {
            return Err(invalid!("{} is part of the key, which can have no tolerance", quoted(&field.name)));
        }
        for hand in Hand::BOTH {
            plan.check(&names, sides[hand as usize].settings).map_err(|error| error.on(hand))?;
        }
        Ok(plan)
    }

    /// Refuses settings that would do nothing, since their author expects them to do something.
    fn check(&self, names: &[String], settings: &Settings) -> Result<()> {
        let mapped = settings.map.keys().map(|name| ("map", name));
        let scaled = settings.scale.keys().map(|name| ("scale", name));
        if let Some((setting, name)) = mapped.chain(scaled).find(|(_, name)| position(names, name).is_none())
        {
            return Err(invalid!("`{setting}` names {}, but the fields are {}", quoted(name), listed(names)));
        }
        if settings.scale.values().any(|scale| scale.minor) && self.currency.is_none() {
            return Err(invalid!(
                "a scale of `minor` needs each row's currency; compare a field called currency, or name one as \
                 `currency`"
            ));
        }
        if !settings.sum_by.is_empty() && !self.fields[self.keys..].iter().any(|field| field.sum) {
            return Err(invalid!("`sum_by` has nothing to add up; give a field the type decimal or integer"));
        }
        Ok(())
    }

    /// What the user should know about columns that are left out.
    pub(crate) fn notes(&self) -> Vec<String> {
        let unshared = self.unshared.iter().flatten().zip(Hand::BOTH).filter(|(names, _)| !names.is_empty());
        let mut notes: Vec<_> = unshared
            .map(|(names, hand)| format!("not compared, being only on the {hand}: {}", listed(names)))
            .collect();
        if self.compared == self.keys {
            notes.push("only the keys are compared".to_owned());
        }
        notes
    }
}

impl Planned {
    fn new(name: &str, matching: &Matching, sides: [Offer<'_>; 2]) -> Result<Self> {
        let Field { ty, tolerance, ignore_case, sum } =
            entry(&matching.fields, name).cloned().unwrap_or_default();
        let origins = sides.map(|side| origin(name, &matching.key, side.settings));
        let (mut types, mut precisions) = ([None; 2], [None; 2]);
        for (hand, (side, origin)) in Hand::BOTH.into_iter().zip(sides.iter().zip(&origins)) {
            (types[hand as usize], precisions[hand as usize]) =
                side.describe(name, origin).map_err(|error| error.on(hand))?;
        }
        let is_amount = matching.amount.as_deref().is_some_and(|amount| folded(amount) == folded(name));
        let ty = match (ty, common(types), &tolerance) {
            (Some(ty), ..) => ty,
            (_, Ok(Type::Text), Some(Tolerance::Time(_))) => Type::Timestamp,
            (_, Ok(Type::Text), _) if is_amount || tolerance.is_some() => Type::Decimal,
            (_, Ok(ty), _) => ty,
            (_, Err([left, right]), _) => {
                let name = quoted(name);
                return Err(invalid!(
                    "{name} is {left} on the left and {right} on the right; give its field a type"
                ));
            }
        };
        let scaled = sides
            .iter()
            .zip(&origins)
            .any(|(side, origin)| entry(&side.settings.scale, name).is_some() || origin.columns().len() == 2);
        match (&tolerance, ty) {
            _ if scaled && !ty.is_number() => {
                Err(invalid!("{} is {ty}, which cannot be scaled or signed", quoted(name)))
            }
            (None, _)
            | (Some(Tolerance::Amount(_)), Type::Integer | Type::Decimal)
            | (Some(Tolerance::Time(_)), Type::Date | Type::Timestamp) => Ok(()),
            _ => Err(invalid!(
                "{} is {ty}, which its tolerance does not suit: a number takes one like 0.01, a time one like 5s",
                quoted(name)
            )),
        }?;
        let json_name = json::spelled(name);
        let is_currency = folded(matching.currency.as_deref().unwrap_or("currency")) == folded(name);
        let sum = ty.is_number() && sum != Some(false) && !is_currency;
        Ok(Self {
            name: name.to_owned(),
            json_name,
            ty,
            types: [ty; 2],
            tolerance,
            ignore_case,
            sum,
            lacking: [false; 2],
            origins,
            precisions,
        })
    }

    fn carried(name: &str, ty: Option<Type>, matching: &Matching, sides: [Offer<'_>; 2]) -> Result<Self> {
        let origins = sides.map(|side| origin(name, &matching.key, side.settings));
        let [left, right] = [0, 1].map(|at| sides[at].describe(name, &origins[at]));
        if let (Err(_), Err(lacking)) = (&left, &right) {
            return Err(invalid!("neither side has {}: {lacking}", quoted(name)));
        }
        Ok(Self {
            name: name.to_owned(),
            json_name: json::spelled(name),
            ty: Type::Text,
            types: [&left, &right]
                .map(|side| ty.or(side.as_ref().ok().and_then(|side| side.0)).unwrap_or(Type::Text)),
            tolerance: None,
            ignore_case: false,
            sum: false,
            lacking: [left.is_err(), right.is_err()],
            origins,
            precisions: [None; 2],
        })
    }
}

impl Offer<'_> {
    /// The type and precision that this side would give a field.
    fn describe(&self, name: &str, origin: &Origin) -> Result<(Option<Type>, Option<Precision>)> {
        let columns = origin.columns().into_iter().map(|column| locate(self.part, column, name));
        let columns = columns.collect::<Result<Vec<_>>>()?;
        Ok(match columns[..] {
            [_, _] => (Some(Type::Decimal), None),
            _ if entry(&self.settings.scale, name).is_some() => (Some(Type::Decimal), None),
            [Some(at)] if entry(&self.settings.map, name).is_none() => {
                (self.part.columns[at].ty, self.part.columns[at].precision)
            }
            _ => (None, None),
        })
    }

    /// The names under which this side offers fields: its columns, with those that `columns` renames renamed.
    fn names(&self, key: &[String]) -> Vec<String> {
        let taken = columns_of(key.iter().chain(self.settings.columns.keys()), key, self.settings);
        let taken: HashSet<_> = taken.iter().map(|column| folded(column)).collect();
        let own = self
            .part
            .columns
            .iter()
            .filter(|column| !column.name.is_empty() && !taken.contains(&column.folded));
        let own = own.map(|column| &column.name).filter(|name| entry(&self.settings.columns, name).is_none());
        own.chain(self.settings.columns.keys()).cloned().collect()
    }
}

/// Adds the names that both sides offer, and returns those that only one does.
fn add_shared(
    names: &mut Vec<String>,
    matching: &Matching,
    sides: [Offer<'_>; 2],
) -> Result<[Vec<String>; 2]> {
    let mut offered = sides.map(|side| side.names(&matching.key));
    let everything = offered.concat();
    if let Some(name) = matching.ignore.iter().find(|name| position(&everything, name).is_none()) {
        return Err(invalid!("`ignore` names {}, which is not a column of either side", quoted(name)));
    }
    let excluded: HashSet<_> = matching.key.iter().chain(&matching.ignore).map(|name| folded(name)).collect();
    offered.iter_mut().for_each(|names| names.retain(|name| !excluded.contains(&folded(name))));

    let known = offered.each_ref().map(|names| names.iter().map(|name| folded(name)).collect::<HashSet<_>>());
    let [left, right] = [0, 1].map(|at| -> (Vec<_>, Vec<_>) {
        offered[at]
            .iter()
            .cloned()
            .partition(|name| sides[1 - at].part.is_blank() || known[1 - at].contains(&folded(name)))
    });
    // A table's spelling of a name outlasts a file's.
    let right_names = sides[0].part.is_blank()
        || sides[0].part.style != Style::Table && sides[1].part.style == Style::Table;
    names.extend(if right_names { right.0 } else { left.0 });
    Ok([left.1, right.1])
}

/// Where one side finds a field.
fn origin(name: &str, key: &[String], settings: &Settings) -> Origin {
    // `sum_by` may name this side's own column for a field of the key.
    let grouping = position(key, name).and_then(|at| settings.sum_by.get(at));
    let name = grouping.filter(|column| position(key, column).is_none()).map_or(name, String::as_str);
    entry(&settings.columns, name).cloned().unwrap_or_else(|| Origin::Column(name.to_owned()))
}

/// The columns in which a side finds these fields.
pub(crate) fn columns_of<'a>(
    fields: impl IntoIterator<Item = &'a String>,
    key: &[String],
    settings: &Settings,
) -> Vec<String> {
    let origins: Vec<_> = fields.into_iter().map(|name| origin(name, key, settings)).collect();
    origins.iter().flat_map(Origin::columns).map(str::to_owned).collect()
}

/// The position of a field's column. Among JSON objects it may be absent, and is then NULL.
pub(crate) fn locate(part: &Part, column: &str, field: &str) -> Result<Option<usize>> {
    match part.find(column)? {
        None if part.style != Style::Objects => {
            Err(part.lacks(column).set("columns", &format!("to say which holds {}", quoted(field))))
        }
        found => Ok(found),
    }
}

/// The type in which values of both types can be compared. Text gives way, since it can be parsed.
fn common(types: [Option<Type>; 2]) -> Result<Type, [Type; 2]> {
    use Type::*;
    match types.map(|ty| ty.unwrap_or(Text)) {
        [ty, Text] | [Text, ty] => Ok(ty),
        [left, right] if left == right => Ok(left),
        [Integer | Boolean, Decimal] | [Decimal, Integer | Boolean] => Ok(Decimal),
        [Boolean, Integer] | [Integer, Boolean] => Ok(Integer),
        [Date, Timestamp] | [Timestamp, Date] => Ok(Date),
        different => Err(different),
    }
}

fn position(names: &[String], name: &str) -> Option<usize> {
    let wanted = folded(name);
    names
        .iter()
        .position(|other| other == name)
        .or_else(|| names.iter().position(|other| folded(other) == wanted))
}

/// The setting for a field, whose name the user may have written in another case.
pub(crate) fn entry<'a, T>(table: &'a BTreeMap<String, T>, name: &str) -> Option<&'a T> {
    table
        .get(name)
        .or_else(|| table.iter().find(|(other, _)| folded(other) == folded(name)).map(|(_, value)| value))
}
