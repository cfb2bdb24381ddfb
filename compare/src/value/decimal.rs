//! Exact decimal numbers.

use std::{
    cmp::Ordering,
    fmt,
    ops::{Add, AddAssign, Mul, Neg, Sub},
    str::FromStr,
};

use bigdecimal::{BigDecimal, ToPrimitive};

use crate::{
    error::{Error, invalid, quoted},
    limits,
};

/// An exact decimal number. It remembers its places, so `1.50` prints as `1.50`, yet equals `1.5`.
///
/// Up to 38 digits it is a machine integer. Past that it grows, so no sum overflows or rounds.
#[derive(Clone)]
pub struct Decimal(Repr);

#[derive(Clone)]
enum Repr {
    Small { units: i128, places: u8 },
    Big(Box<BigDecimal>),
}

impl Decimal {
    /// Zero.
    pub const ZERO: Self = Self::new(0, 0);

    /// `units` divided by ten to the power of `places`: `new(1050, 2)` is `10.50`.
    #[inline]
    pub const fn new(units: i128, places: u8) -> Self {
        Self(Repr::Small { units, places })
    }

    /// Whether it is zero.
    pub fn is_zero(&self) -> bool {
        matches!(self.0, Repr::Small { units: 0, .. })
    }

    /// Whether it is below zero.
    pub fn is_negative(&self) -> bool {
        *self < Self::ZERO
    }

    /// The number without its sign.
    pub fn abs(&self) -> Self {
        if self.is_negative() { -self } else { self.clone() }
    }

    /// The same number with no zeros at the end of its fraction: the one spelling of its value.
    pub fn normalized(self) -> Self {
        match self.0 {
            Repr::Small { mut units, mut places } => {
                while places > 0 && units % 10 == 0 {
                    (units, places) = (units / 10, places - 1);
                }
                Self::new(units, places)
            }
            Repr::Big(big) => Self::from_big(big.normalized()),
        }
    }

    /// The units and places, unless the number is too big for them.
    #[inline]
    pub(crate) fn parts(&self) -> Option<(i128, u8)> {
        match self.0 {
            Repr::Small { units, places } => Some((units, places)),
            Repr::Big(_) => None,
        }
    }

    #[inline]
    pub(crate) fn has_places(&self) -> bool {
        match &self.0 {
            Repr::Small { places, .. } => *places > 0,
            Repr::Big(big) => big.fractional_digit_count() > 0,
        }
    }

    /// Reads the usual spelling, `-12.50`, of up to 38 digits.
    pub(crate) fn plain(text: &str) -> Option<Self> {
        let parts =
            short(text).map(|(units, places)| (units.into(), places)).or_else(|| accumulate(text, 38));
        parts.map(|(units, places)| Self::new(units, places))
    }

    /// Reads what [`Decimal::write`] wrote, however long.
    pub(crate) fn unlimited(text: &str) -> Option<Self> {
        text.parse().ok().map(Self::from_big)
    }

    pub(crate) fn times(&self, factor: &Self) -> Self {
        let small = self.parts().zip(factor.parts()).and_then(|((a, a_places), (b, b_places))| {
            Some(Self::new(a.checked_mul(b)?, a_places.checked_add(b_places)?))
        });
        small.unwrap_or_else(|| Self::from_big(self.to_big() * factor.to_big()))
    }

    pub(crate) fn write(&self, out: &mut String) {
        let Some((units, places)) = self.parts() else {
            return out.push_str(&self.to_big().to_plain_string());
        };
        let mut buffer = itoa::Buffer::new();
        let digits = match u64::try_from(units.unsigned_abs()) {
            Ok(short) => buffer.format(short),
            Err(_) => buffer.format(units.unsigned_abs()),
        };
        let (whole, fraction) = digits.split_at(digits.len().saturating_sub(places.into()));
        if units < 0 {
            out.push('-');
        }
        out.push_str(if whole.is_empty() { "0" } else { whole });
        if places > 0 {
            out.push('.');
            out.extend(std::iter::repeat_n('0', usize::from(places) - fraction.len()));
            out.push_str(fraction);
        }
    }

    /// Both numbers in units of the finer one.
    #[inline]
    fn aligned(&self, other: &Self) -> Option<(i128, i128, u8)> {
        let ((a, a_places), (b, b_places)) = (self.parts()?, other.parts()?);
        let shift = |units: i128, by: u8| units.checked_mul(10_i128.checked_pow(by.into())?);
        match a_places.cmp(&b_places) {
            Ordering::Equal => Some((a, b, a_places)),
            Ordering::Less => Some((shift(a, b_places - a_places)?, b, b_places)),
            Ordering::Greater => Some((a, shift(b, a_places - b_places)?, a_places)),
        }
    }

    #[cold]
    fn to_big(&self) -> BigDecimal {
        match &self.0 {
            Repr::Small { units, places } => BigDecimal::new((*units).into(), (*places).into()),
            Repr::Big(big) => (**big).clone(),
        }
    }

    #[cold]
    fn from_big(big: BigDecimal) -> Self {
        let big = if big.fractional_digit_count() < 0 { big.with_scale(0) } else { big };
        let (units, places) = big.as_bigint_and_scale();
        match (units.to_i128(), u8::try_from(places)) {
            (Some(units), Ok(places)) => Self::new(units, places),
            (Some(0), Err(_)) => Self::ZERO,
            _ => Self(Repr::Big(Box::new(big))),
        }
    }
}

/// Reads the usual spelling of up to 18 digits, as units and places.
#[inline(always)]
pub(crate) fn short(text: &str) -> Option<(i64, u8)> {
    accumulate(text, 18)
}

/// A sign, then digits with at most one point between them. `longest` rules out overflow.
#[inline(always)]
fn accumulate<T>(text: &str, longest: usize) -> Option<(T, u8)>
where
    T: From<u8> + Add<Output = T> + Mul<Output = T> + Neg<Output = T>,
{
    let (negative, digits) = match text.as_bytes() {
        [b'-', digits @ ..] => (true, digits),
        digits => (false, digits),
    };
    if digits.is_empty() || digits.len() > longest {
        return None;
    }
    let (mut units, mut places) = (T::from(0), 0);
    for (at, byte) in digits.iter().enumerate() {
        match byte.wrapping_sub(b'0') {
            digit @ 0..10 => units = units * T::from(10) + T::from(digit),
            _ if *byte == b'.' && places == 0 && at > 0 && at + 1 < digits.len() => {
                places = digits.len() - at - 1
            }
            _ => return None,
        }
    }
    Some((if negative { -units } else { units }, places as u8))
}

impl FromStr for Decimal {
    type Err = Error;

    /// Reads digits with an optional sign, point and exponent.
    fn from_str(text: &str) -> Result<Self, Error> {
        if let Some(plain) = Self::plain(text) {
            return Ok(plain);
        }
        let too_long = || invalid!("{} is past the limit of {} digits", quoted(text), limits::DIGITS);
        let malformed = || invalid!("{} is not a number", quoted(text));
        let mantissa = text.split(['e', 'E']).next().unwrap_or(text);
        let unsigned = mantissa.strip_prefix(['+', '-']).unwrap_or(mantissa);
        if !unsigned.bytes().all(|byte| byte.is_ascii_digit() || byte == b'.') {
            return Err(malformed());
        }
        if text.len() as i64 > 2 * limits::DIGITS + 2 {
            return Err(too_long());
        }
        let big: BigDecimal = text.parse().map_err(|_| malformed())?;
        let places = big.fractional_digit_count();
        if places > limits::DIGITS || (big.digits() as i64).saturating_sub(places) > limits::DIGITS {
            return Err(too_long());
        }
        Ok(Self::from_big(big))
    }
}

/// As a string, which no reader turns into a float.
impl serde::Serialize for Decimal {
    fn serialize<S: serde::Serializer>(&self, to: S) -> Result<S::Ok, S::Error> {
        to.collect_str(self)
    }
}

impl<'de> serde::Deserialize<'de> for Decimal {
    fn deserialize<D: serde::Deserializer<'de>>(from: D) -> Result<Self, D::Error> {
        crate::scalar::word(from)
    }
}

impl From<i64> for Decimal {
    #[inline]
    fn from(number: i64) -> Self {
        Self::new(number.into(), 0)
    }
}

impl Default for Decimal {
    fn default() -> Self {
        Self::ZERO
    }
}

impl Add for &Decimal {
    type Output = Decimal;

    #[inline]
    fn add(self, other: Self) -> Decimal {
        let small =
            self.aligned(other).and_then(|(a, b, places)| Some(Decimal::new(a.checked_add(b)?, places)));
        small.unwrap_or_else(|| Decimal::from_big(self.to_big() + other.to_big()))
    }
}

impl AddAssign<&Decimal> for Decimal {
    #[inline(always)]
    fn add_assign(&mut self, other: &Self) {
        if let (Repr::Small { units, places }, Some((more, same))) = (&mut self.0, other.parts())
            && let Some(sum) = units.checked_add(more).filter(|_| *places == same)
        {
            *units = sum;
        } else {
            *self = &*self + other;
        }
    }
}

impl Neg for &Decimal {
    type Output = Decimal;

    fn neg(self) -> Decimal {
        let small = self.parts().and_then(|(units, places)| Some(Decimal::new(units.checked_neg()?, places)));
        small.unwrap_or_else(|| Decimal::from_big(-self.to_big()))
    }
}

impl Sub for &Decimal {
    type Output = Decimal;

    fn sub(self, other: Self) -> Decimal {
        self + &-other
    }
}

impl Ord for Decimal {
    #[inline]
    fn cmp(&self, other: &Self) -> Ordering {
        self.aligned(other).map_or_else(|| self.to_big().cmp(&other.to_big()), |(a, b, _)| a.cmp(&b))
    }
}

impl PartialOrd for Decimal {
    fn partial_cmp(&self, other: &Self) -> Option<Ordering> {
        Some(self.cmp(other))
    }
}

impl PartialEq for Decimal {
    #[inline]
    fn eq(&self, other: &Self) -> bool {
        self.cmp(other).is_eq()
    }
}

impl Eq for Decimal {}

impl fmt::Display for Decimal {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut text = String::new();
        self.write(&mut text);
        f.pad(&text)
    }
}

impl fmt::Debug for Decimal {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn arithmetic_agrees_with_big_decimals_on_both_sides_of_the_machine_limit() {
        let mut random = fastrand::Rng::with_seed(1);
        let mut number = || {
            let mut digits = |most| (0..random.usize(1..most)).map(|_| random.digit(10)).collect::<String>();
            let (whole, fraction) = (digits(42), digits(22));
            let sign = if random.bool() { "-" } else { "" };
            if random.bool() { format!("{sign}{whole}") } else { format!("{sign}{whole}.{fraction}") }
        };
        for _ in 0..5_000 {
            let (a, b) = (number(), number());
            let (x, y): (Decimal, Decimal) = (a.parse().unwrap(), b.parse().unwrap());
            let (p, q): (BigDecimal, BigDecimal) = (a.parse().unwrap(), b.parse().unwrap());
            let big = |number: Decimal| number.to_string().parse::<BigDecimal>().unwrap();
            assert_eq!(x.to_string(), p.to_plain_string());
            assert_eq!(big(&x + &y), &p + &q, "{a} + {b}");
            assert_eq!(big(&x - &y), &p - &q, "{a} - {b}");
            assert_eq!(big(x.times(&y)), &p * &q, "{a} * {b}");
            assert_eq!(x.cmp(&y), p.cmp(&q), "{a} against {b}");
            let padded = &(&x + &y) - &y;
            assert_eq!(padded.normalized().parts(), x.normalized().parts(), "{a} padded by {b}");
        }
    }

    #[test]
    fn malformed_and_enormous_numbers_are_refused() {
        for text in ["", "-", ".", "1.2.3", "1_000", "--1", ".-1", "1e", "e5", "1e999999999", "1e-999999999"]
        {
            assert!(text.parse::<Decimal>().is_err(), "{text}");
        }
    }
}
