//! The closer look at two values whose bytes differ.

use jiff::Timestamp;

use super::{plan::Planned, record::Packed};
use crate::{Decimal, Precision, Tolerance, Value};

pub(crate) enum Agreement {
    /// One value, spelled in two ways.
    Equal,
    /// Within the field's tolerance or its columns' precision.
    Tolerated,
    Different,
}

/// `time_digits` is the digits of a second that each side keeps.
#[inline(always)]
pub(crate) fn closely(
    field: &Planned,
    time_digits: [u8; 2],
    left: Packed<'_>,
    right: Packed<'_>,
) -> Agreement {
    let tolerated = match (left.number(), right.number()) {
        (Some(left), Some(right)) if left == right => return Agreement::Equal,
        (Some(left), Some(right)) => {
            matches!(&field.tolerance, Some(Tolerance::Amount(most)) if (&left - &right).abs() <= *most)
                || field.precisions != [None; 2] && same_float(field.precisions, &left, &right)
        }
        _ => left.text().is_none() && near_in_time(field, time_digits, left.unpack(), right.unpack()),
    };
    if tolerated { Agreement::Tolerated } else { Agreement::Different }
}

fn near_in_time(field: &Planned, digits: [u8; 2], left: Value<'_>, right: Value<'_>) -> bool {
    let within = |gap| matches!(field.tolerance, Some(Tolerance::Time(most)) if gap <= most);
    match (left, right) {
        (Value::Instant(left), Value::Instant(right)) => {
            within(left.duration_since(right).abs()) || same_moment(digits, left, right)
        }
        (Value::Date(left), Value::Date(right)) => within(left.duration_since(right).abs()),
        _ => false,
    }
}

/// Where a column holds floats, two numbers are equal if they round to the same float of the coarser kind.
fn same_float(precisions: [Option<Precision>; 2], left: &Decimal, right: &Decimal) -> bool {
    fn same<F: std::str::FromStr + PartialEq>(left: &Decimal, right: &Decimal) -> bool {
        left.to_string().parse::<F>().ok() == right.to_string().parse::<F>().ok()
    }
    if precisions.contains(&Some(Precision::Single)) {
        same::<f32>(left, right)
    } else {
        precisions.contains(&Some(Precision::Double)) && same::<f64>(left, right)
    }
}

/// Whether the coarser time is the finer one, cut or rounded. Engines do either when they store a time.
fn same_moment(digits: [u8; 2], left: Timestamp, right: Timestamp) -> bool {
    let (coarse, fine) = if digits[0] < digits[1] { (left, right) } else { (right, left) };
    let step = 10_i128.pow(9_u32.saturating_sub(digits[0].min(digits[1]).into()));
    let cut = |nanoseconds: i128| nanoseconds.div_euclid(step) * step;
    let (coarse, fine) = (coarse.as_nanosecond(), fine.as_nanosecond());
    coarse == cut(fine) || coarse == cut(fine + step / 2)
}
