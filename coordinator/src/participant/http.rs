//! Participants behind HTTP, and the list of those that may be called.

use evenkeel_http::{self as http, Address, Headers};
use evenkeel_store::{Error, Result, quoted};
use reqwest::header::CONTENT_TYPE;
use url::Url;

use super::answer;
use crate::{Branch, Op, Outcome};

#[derive(Clone, Default)]
pub(crate) struct Endpoints {
    allowed: Vec<Url>,
    pub headers: Headers,
}

impl Endpoints {
    pub(crate) fn allow(&mut self, prefix: &str) -> Result<()> {
        let url = prefix.parse::<Address>()?.expose().clone();
        if url.query().is_some() || has_login(&url) {
            return Err(Error::Invalid(
                "an allowed URL has no query and no login; a secret goes in `headers`".into(),
            ));
        }
        self.allowed.push(url);
        Ok(())
    }

    /// Judges the parsed URL, which is also the one that is called.
    pub(super) fn allowed(&self, target: &str) -> Result<Url> {
        let Some(url) = Url::parse(target).ok().filter(|url| matches!(url.scheme(), "http" | "https")) else {
            let shown =
                target.split(['?', '@']).next().filter(|_| !target.contains('@')).unwrap_or("a target");
            return Err(Error::Invalid(format!(
                "{} is neither an http:// or https:// URL nor a function of this coordinator",
                quoted(shown)
            )));
        };
        let is_below = |prefix: &Url| {
            let rest = url.path().strip_prefix(prefix.path());
            let whole = |rest: &str| rest.is_empty() || rest.starts_with('/') || prefix.path().ends_with('/');
            // Some servers decode these before they resolve the path, and so would leave the prefix.
            let climbs = |rest: &str| {
                let rest = rest.to_ascii_lowercase();
                prefix.path() != "/" && ["%2f", "%5c", "%2e", "%25", ".."].iter().any(|it| rest.contains(it))
            };
            (url.scheme(), url.host(), url.port()) == (prefix.scheme(), prefix.host(), prefix.port())
                && rest.is_some_and(|rest| whole(rest) && !climbs(rest))
        };
        let problem = if has_login(&url) {
            "has a login in it; a secret goes in `headers` under [coordinator]"
        } else if !self.allowed.iter().any(is_below) {
            "is not allowed: add it to `allow` under [coordinator], or with `Coordinator::allow`"
        } else if url.query_pairs().any(|(name, _)| Branch::PARAMETERS.contains(&&*name)) {
            "sets gid, trans_type, branch_id or op, which the coordinator adds itself"
        } else {
            return Ok(url);
        };
        Err(Error::Invalid(format!(
            "{:.100}{:.200} {problem}",
            url.origin().ascii_serialization(),
            url.path()
        )))
    }

    pub(super) async fn call(&self, target: &str, branch: &Branch, payload: &str) -> Outcome {
        // The list may have shrunk since the transaction started.
        let mut url = self.allowed(target)?;
        let values = [&branch.gid, branch.trans_type.name(), &branch.branch_id, branch.op.name()];
        url.query_pairs_mut().extend_pairs(Branch::PARAMETERS.into_iter().zip(values));
        let request = match branch.op {
            // As DTM asks it.
            Op::Check => http::client()?.get(url),
            _ => http::client()?.post(url).header(CONTENT_TYPE, "application/json").body(payload.to_owned()),
        };
        let response = request.headers(self.headers.expose().clone()).send().await.map_err(http::failure)?;
        answer::read(response).await
    }
}

fn has_login(url: &Url) -> bool {
    !url.username().is_empty() || url.password().is_some()
}

#[cfg(test)]
mod tests {
    use super::Endpoints;

    #[test]
    fn only_urls_below_an_allowed_one_pass() {
        let mut endpoints = Endpoints::default();
        endpoints.allow("http://127.0.0.1:9000/bank").unwrap();
        for good in ["/bank", "/bank/debit?account=7", "/x/../bank/debit"] {
            assert!(endpoints.allowed(&format!("http://127.0.0.1:9000{good}")).is_ok(), "{good}");
        }
        for bad in [
            "http://127.0.0.1:9000/banker",
            "http://127.0.0.1:9000/bank/../admin",
            "http://127.0.0.1:9000/bank/%2e%2e/admin",
            "http://127.0.0.1:9000/bank/..%2Fadmin",
            "http://127.0.0.1:9000/bank/..;/admin",
            "http://127.0.0.1:9000/bank?op=confirm",
            "http://127.0.0.1:9001/bank",
            "https://127.0.0.1:9000/bank",
            "http://app:hunter2@127.0.0.1:9000/bank",
            "ftp://app:hunter2@127.0.0.1:9000/bank",
            "http://127.0.0.1:9000/admin?token=hunter2",
            "bank",
        ] {
            assert!(!endpoints.allowed(bad).unwrap_err().to_string().contains("hunter2"), "{bad}");
        }
    }
}
