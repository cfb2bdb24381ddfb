//! Calls to users' endpoints. No redirect is followed, and no message repeats a URL or a header, which hold secrets.

use std::{
    collections::BTreeMap,
    fmt,
    str::FromStr,
    sync::{Arc, OnceLock},
    time::Duration,
};

use evenkeel_store::{Error, Result};
use reqwest::{
    Client, RequestBuilder, Url,
    header::{CONTENT_TYPE, HeaderMap, HeaderName, HeaderValue},
    redirect::Policy,
};
use serde::{Deserialize, Deserializer};
use serde_json::Value as Json;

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
                Error::Invalid(format!("the header {name:?} has a character that HTTP forbids"))
            })?;
            value.set_sensitive(true);
            Ok((name, value))
        };
        headers.into_iter().map(header).collect::<Result<_>>().map(Self)
    }
}

/// The process's client, which trusts the system's certificates.
pub fn client() -> Result<&'static Client> {
    static CLIENT: OnceLock<Result<Client, String>> = OnceLock::new();
    let build = || -> Result<Client, Box<dyn std::error::Error>> {
        let mut roots = rustls::RootCertStore::empty();
        roots.add_parsable_certificates(rustls_native_certs::load_native_certs().certs);
        #[allow(
            deprecated,
            reason = "sqlx uses ring, and a second cryptography library would double the build"
        )]
        let provider = Arc::new(rustls::crypto::ring::default_provider());
        let tls =
            rustls::ClientConfig::builder_with_provider(provider).with_safe_default_protocol_versions()?;
        let client = Client::builder()
            .tls_backend_preconfigured(tls.with_root_certificates(roots).with_no_client_auth())
            .redirect(Policy::none())
            .user_agent(concat!("evenkeel/", env!("CARGO_PKG_VERSION")));
        Ok(client.build()?)
    };
    let client = CLIENT.get_or_init(|| build().map_err(|error| error.to_string())).as_ref();
    client.map_err(|error| Error::Setup(format!("cannot set up HTTP: {error}")))
}

/// Gives a request a JSON body.
pub fn with_json(request: RequestBuilder, body: &Json) -> RequestBuilder {
    request.header(CONTENT_TYPE, "application/json").body(body.to_string())
}

/// Sends a request. An answer that will not change is an [`Error::Invalid`], and any other failure an [`Error::Later`].
pub async fn send(request: RequestBuilder, deadline: Duration) -> Result<()> {
    let status =
        request.timeout(deadline).send().await.map_err(|error| Error::Later(failure(error)))?.status();
    match status.as_u16() {
        200..=299 => Ok(()),
        300..=399 => {
            Err(Error::Invalid(format!("the server answered {status}, and redirects are not followed")))
        }
        408 | 409 | 425 | 429 | 500.. => Err(Error::Later(format!("the server answered {status}"))),
        _ => Err(Error::Invalid(format!("the server answered {status}"))),
    }
}

/// Why a call got no answer.
pub fn failure(error: reqwest::Error) -> String {
    let error = error.without_url();
    let causes = std::iter::successors(Some(&error as &dyn std::error::Error), |error| error.source());
    format!("the call failed: {}", causes.last().unwrap_or(&error))
}

/// A template with each of its strings replaced. What is filled in stays a value, whatever characters it has.
pub fn fill(template: &Json, replace: &mut impl FnMut(&str) -> Result<Json>) -> Result<Json> {
    Ok(match template {
        Json::String(text) => replace(text)?,
        Json::Array(items) => items.iter().map(|item| fill(item, replace)).collect::<Result<_>>()?,
        Json::Object(members) => members
            .iter()
            .map(|(name, value)| Ok((name.clone(), fill(value, replace)?)))
            .collect::<Result<_>>()?,
        other => other.clone(),
    })
}

/// Reads a template that is given as a table, or as JSON in a string.
pub fn json_template<'de, D: Deserializer<'de>>(from: D) -> Result<Option<Json>, D::Error> {
    match Json::deserialize(from)? {
        Json::String(text) => serde_json::from_str(&text).map_err(|error| {
            serde::de::Error::custom(format!("it is not JSON ({error}); a placeholder goes inside a string"))
        }),
        table => Ok(Some(table)),
    }
}
