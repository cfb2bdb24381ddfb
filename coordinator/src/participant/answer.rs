//! What a participant's HTTP answer means.
//!
//! DTM looks for `FAILURE` and `ONGOING` anywhere in a body, whatever the status, and participants that were written for
//! it count on that. So an answer that has one of those words is never taken for done.

use std::time::Duration;

use evenkeel_http as http;
use reqwest::{Response, StatusCode};
use serde::Deserialize;

use crate::{Failure, Outcome};

const REFUSED: &str = "FAILURE";
const NOT_YET: &str = "ONGOING";
/// How much of a body is held in memory. A connection is reused only if its answer was read to the end.
const MAX_BODY: usize = 64 << 10;

/// How DTM's SDKs write a result.
#[derive(Deserialize)]
struct DtmResult {
    dtm_result: String,
}

pub(super) async fn read(response: Response) -> Outcome {
    let status = response.status();
    if status.is_success() {
        return read_success(response).await;
    }
    match (status, explanation(response).await) {
        (StatusCode::CONFLICT, text) if text.is_empty() => Err(Failure::refused(status)),
        (StatusCode::CONFLICT, text) => Err(Failure::Refused(text)),
        (StatusCode::TOO_EARLY, _) => Err(Failure::NotYet),
        _ if status.is_redirection() => Err(format!("{status}, and redirects are not followed").into()),
        (_, text) if text.is_empty() => Err(status.to_string().into()),
        (_, text) => Err(format!("{status}: {text}").into()),
    }
}

/// Reads the whole body, since a refusal may stand anywhere in it.
async fn read_success(mut response: Response) -> Outcome {
    let status = response.status();
    let mut body = Vec::new();
    while let Some(chunk) = response.chunk().await.map_err(http::failure)? {
        if body.len() > MAX_BODY {
            if dtm_word(&body).is_some() {
                break;
            }
            // A word may lie across two chunks.
            body.drain(..body.len() - REFUSED.len().max(NOT_YET.len()));
        }
        body.extend_from_slice(&chunk);
    }
    let Some(word) = dtm_word(&body) else { return Ok(()) };
    let text = excerpt(&body);
    let result = serde_json::from_slice(&body).ok().map(|it: DtmResult| it.dtm_result);
    match result.as_deref().unwrap_or(text.trim_matches('"')) {
        REFUSED => Err(Failure::Refused(text)),
        NOT_YET => Err(Failure::NotYet),
        // The word may be a customer's text, so it is no proof of a refusal either.
        _ => Err(format!(
            "{status}, but its body has the word {word}, which to DTM means that it is not done; answer 409 to refuse, \
             425 for not yet, or leave the word out: {text}"
        )
        .into()),
    }
}

fn dtm_word(body: &[u8]) -> Option<&'static str> {
    let text = String::from_utf8_lossy(body);
    [NOT_YET, REFUSED].into_iter().find(|word| text.contains(word))
}

/// What comes of the body within a second. Here the status is the answer, so a body that stalls must not hide it.
async fn explanation(mut response: Response) -> String {
    let mut body = Vec::new();
    let read = async {
        while body.len() < MAX_BODY
            && let Ok(Some(chunk)) = response.chunk().await
        {
            body.extend_from_slice(&chunk);
        }
    };
    _ = tokio::time::timeout(Duration::from_secs(1), read).await;
    excerpt(&body)
}

fn excerpt(body: &[u8]) -> String {
    String::from_utf8_lossy(&body[..body.len().min(1000)]).trim().to_owned()
}
