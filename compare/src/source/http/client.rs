//! GET, with a deadline and retries.

use std::{io::Read, sync::Arc, time::Duration};

use evenkeel_store::RetryPolicy;
use ureq::{
    Agent,
    http::{HeaderMap, HeaderName, HeaderValue, StatusCode},
    tls::{Certificate, RootCerts, TlsConfig},
};
use url::Url;

use crate::{
    Request, Settings,
    error::{Error, Result, invalid, quoted},
    limits,
};

pub(super) struct Client {
    agent: Agent,
    headers: HeaderMap,
    /// A `Retry-After` past its longest delay is left to a later run.
    retries: RetryPolicy,
}

pub(super) struct Response {
    pub body: String,
    pub links: Vec<String>,
}

enum Attempt {
    Done(Option<Response>),
    Failed { cause: String, wait: Option<Duration> },
}

impl Client {
    pub(super) fn new(settings: &Settings) -> Result<Self> {
        let mut headers = HeaderMap::new();
        for (name, value) in &settings.headers {
            let header = name.parse::<HeaderName>().ok().zip(HeaderValue::from_str(value.0.trim()).ok());
            let (name, mut value) = header
                .ok_or_else(|| invalid!("the header {} has a character that HTTP forbids", quoted(name)))?;
            value.set_sensitive(true);
            headers.insert(name, value);
        }
        let roots = rustls_native_certs::load_native_certs().certs;
        #[allow(
            deprecated,
            reason = "sqlx uses ring, and a second cryptography library would double the build"
        )]
        let provider = rustls::crypto::ring::default_provider();
        let tls = TlsConfig::builder()
            .unversioned_rustls_crypto_provider(Arc::new(provider))
            .root_certs(RootCerts::from(roots.iter().map(|root| Certificate::from_der(root).to_owned())));
        let agent = Agent::config_builder()
            .tls_config(tls.build())
            .timeout_global(Some(
                settings.timeout.map_or(Duration::from_secs(30), |time| time.unsigned_abs()),
            ))
            .http_status_as_error(false)
            // A redirect could carry the credentials to another server.
            .max_redirects(0)
            .accept("application/json")
            .user_agent(concat!("evenkeel/", env!("CARGO_PKG_VERSION")));
        let retries = RetryPolicy {
            max_attempts: settings.retries.unwrap_or(5).saturating_add(1),
            ..RetryPolicy::default()
        };
        Ok(Self { agent: agent.build().into(), headers, retries })
    }

    /// The response, or `None` for 404.
    pub(super) fn get(&self, url: &Url, request: &Request) -> Result<Option<Response>> {
        let mut failures = 0;
        loop {
            request.check()?;
            let (cause, wait) = match self.attempt(url)? {
                Attempt::Done(response) => return Ok(response),
                Attempt::Failed { cause, wait } => (cause, wait),
            };
            failures += 1;
            match (self.retries.delay(failures), wait.unwrap_or_default()) {
                (None, _) => {
                    return Err(Error::unavailable(format!(
                        "{cause} on try {failures}, the last; try again later"
                    )));
                }
                (_, wait) if wait > self.retries.max_delay => {
                    return Err(Error::unavailable(format!(
                        "{cause}; try again in {} s, as it asks",
                        wait.as_secs()
                    )));
                }
                (Some(delay), wait) => request.sleep(wait.max(delay))?,
            }
        }
    }

    fn attempt(&self, url: &Url) -> Result<Attempt> {
        let failed = |cause| Ok(Attempt::Failed { cause, wait: None });
        let call = self
            .headers
            .iter()
            .fold(self.agent.get(url.as_str()), |call, (name, value)| call.header(name, value));
        let mut response = match call.call() {
            Ok(response) => response,
            // These messages may repeat the URL, and a token with it.
            Err(ureq::Error::BadUri(_) | ureq::Error::Http(_)) => {
                return Err(invalid!("the URL is malformed"));
            }
            Err(ureq::Error::Io(error))
                if error
                    .get_ref()
                    .and_then(|cause| cause.downcast_ref())
                    .is_some_and(|cause| matches!(cause, rustls::Error::InvalidCertificate(_))) =>
            {
                return Err(invalid!(
                    "{error}; if a private authority signed it, name that one's certificate in SSL_CERT_FILE"
                ));
            }
            Err(error) => return failed(format!("the request failed ({error})")),
        };
        let (status, headers) = (response.status(), response.headers());
        let texts = |name| headers.get_all(name).into_iter().filter_map(|value| value.to_str().ok());
        let answered = format!("the server answered {status}");
        match status.as_u16() {
            _ if status == StatusCode::NOT_FOUND => return Ok(Attempt::Done(None)),
            204 => return Ok(Attempt::Done(Some(Response { body: "[]".to_owned(), links: Vec::new() }))),
            200..=299 => {}
            300..=399 => {
                return Err(invalid!("{answered}, and redirects are not followed; give the final URL"));
            }
            401 | 403 => return Err(invalid!("{answered}").set("headers", "to credentials that it accepts")),
            408 | 425 | 429 | 500.. => {
                return Ok(Attempt::Failed {
                    cause: answered,
                    wait: texts("retry-after").find_map(retry_after),
                });
            }
            _ => return Err(invalid!("{answered}; check the URL and its parameters")),
        }

        let (links, mut body) = (texts("link").map(str::to_owned).collect(), Vec::new());
        if let Err(error) =
            response.body_mut().as_reader().take(limits::RESPONSE_BYTES + 1).read_to_end(&mut body)
        {
            return failed(format!("the response broke off ({error})"));
        }
        if body.len() as u64 > limits::RESPONSE_BYTES {
            return Err(invalid!(
                "the response is past the limit of {} MiB; ask for smaller pages",
                limits::RESPONSE_BYTES >> 20
            ));
        }
        let body =
            String::from_utf8(body).map_err(|_| invalid!("the response is not UTF-8, as JSON must be"))?;
        Ok(Attempt::Done(Some(Response { body, links })))
    }
}

/// Seconds, or the time at which to come back.
fn retry_after(header: &str) -> Option<Duration> {
    header.trim().parse().ok().map(Duration::from_secs).or_else(|| {
        let time = jiff::fmt::rfc2822::parse(header).ok()?.timestamp();
        time.duration_since(jiff::Timestamp::now()).try_into().ok()
    })
}
