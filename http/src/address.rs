//! Where a call goes and what it carries, neither of which prints in full.

use std::{collections::BTreeMap, fmt, str::FromStr};

use evenkeel_store::{Error, Result, quoted};
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};
use reqwest::{
    Url,
    header::{HeaderMap, HeaderName, HeaderValue},
};
use serde::Deserialize;

/// A value as it can stand anywhere in a URL, and stay one value.
pub fn escape(value: &str) -> String {
    const RESERVED: &AsciiSet = &NON_ALPHANUMERIC.remove(b'-').remove(b'.').remove(b'_').remove(b'~');
    utf8_percent_encode(value, RESERVED).to_string()
}

/// A URL. It prints as its scheme, host and port.
#[derive(Clone, Deserialize)]
#[serde(try_from = "String")]
pub struct Address(Url);

impl Address {
    /// The whole of it: for a call, never for a message.
    pub fn expose(&self) -> &Url {
        &self.0
    }
}

impl FromStr for Address {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let url = Url::parse(text).ok().filter(|url| matches!(url.scheme(), "http" | "https"));
        url.map(Self).ok_or_else(|| {
            Error::Invalid("a URL must be well formed and start with http:// or https://".into())
        })
    }
}

impl TryFrom<String> for Address {
    type Error = Error;

    fn try_from(text: String) -> Result<Self> {
        text.parse()
    }
}

impl fmt::Debug for Address {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0.origin().ascii_serialization())
    }
}

/// Headers, whose values do not print.
#[derive(Clone, Debug, Default, Deserialize)]
#[serde(try_from = "BTreeMap<String, String>")]
pub struct Headers(HeaderMap);

impl Headers {
    /// The headers, for a call.
    pub fn expose(&self) -> &HeaderMap {
        &self.0
    }
}

impl TryFrom<BTreeMap<String, String>> for Headers {
    type Error = Error;

    fn try_from(headers: BTreeMap<String, String>) -> Result<Self> {
        let header = |(name, value): (String, String)| {
            let parsed = name.parse::<HeaderName>().ok().zip(HeaderValue::from_str(value.trim()).ok());
            let (name, mut value) = parsed.ok_or_else(|| {
                Error::Invalid(format!("the header {} has a character that HTTP forbids", quoted(&name)))
            })?;
            value.set_sensitive(true);
            Ok((name, value))
        };
        headers.into_iter().map(header).collect::<Result<_>>().map(Self)
    }
}
