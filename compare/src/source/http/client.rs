//! GET, with a deadline and retries.

use std::{collections::BTreeMap, time::Duration};

use evenkeel_http::{Headers, failure};
use evenkeel_store::RetryPolicy;
use reqwest::{StatusCode, header::ACCEPT};
use url::Url;

use crate::{
    Request, Settings,
    error::{Error, Result, invalid},
    limits,
};

pub(super) struct Client {
    headers: Headers,
    timeout: Duration,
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
        let headers = settings.headers.iter().map(|(name, value)| (name.clone(), value.0.clone()));
        let headers = BTreeMap::from_iter(headers).try_into().map_err(|error| invalid!("{error}"))?;
        let timeout = settings.timeout.map_or(Duration::from_secs(30), |length| length.0);
        let retries = RetryPolicy {
            max_attempts: settings.retries.unwrap_or(5).saturating_add(1),
            ..RetryPolicy::default()
        };
        Ok(Self { headers, timeout, retries })
    }

    /// The response, or `None` for 404.
    pub(super) async fn get(
        &self,
        connections: &reqwest::Client,
        url: &Url,
        request: &Request,
    ) -> Result<Option<Response>> {
        let mut failures = 0;
        loop {
            request.check()?;
            let (cause, wait) = match self.attempt(connections, url).await? {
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
                (Some(delay), wait) => request.sleep(wait.max(delay)).await?,
            }
        }
    }

    async fn attempt(&self, connections: &reqwest::Client, url: &Url) -> Result<Attempt> {
        let failed = |cause| Ok(Attempt::Failed { cause, wait: None });
        let call = connections.get(url.clone()).timeout(self.timeout).header(ACCEPT, "application/json");
        let mut response = match call.headers(self.headers.expose().clone()).send().await.map_err(failure) {
            Ok(response) => response,
            Err(cause) if cause.contains("invalid peer certificate") => {
                return Err(invalid!(
                    "{cause}; if a private authority signed it, name that one's certificate in SSL_CERT_FILE"
                ));
            }
            Err(cause) => return failed(cause),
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
        while body.len() as u64 <= limits::RESPONSE_BYTES {
            match response.chunk().await {
                Ok(Some(chunk)) => body.extend_from_slice(&chunk),
                Ok(None) => break,
                Err(error) => return failed(format!("the response broke off ({})", failure(error))),
            }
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
