//! What a route does, apart from how it is reached.

use std::{sync::Arc, time::Duration};

use axum::{
    body::{Body, Bytes},
    extract::{FromRequestParts, RawPathParams},
    http::{StatusCode, request::Parts},
};
use evenkeel_ops::{Role, User};
use evenkeel_reconciler::Desk;
use evenkeel_store::{Error, Result, Seen};
use futures_util::{FutureExt, future::BoxFuture};
use serde::{Serialize, de::DeserializeOwned};
use serde_json::{Map, Value, json};

use crate::{
    Dashboard,
    export::Column,
    param::{self, Param},
    reply::Refusal,
};

const BODY_BYTES: usize = 256 << 10;
const BODY_DEADLINE: Duration = Duration::from_secs(10);

#[derive(Clone)]
pub(crate) struct Operation {
    pub method: &'static str,
    pub path: &'static str,
    pub role: Role,
    pub summary: &'static str,
    pub params: Vec<Param>,
    /// Its result's type, as in `api/schemas.rs`.
    pub returns: &'static str,
    /// For a page, or a form whose result is shown and not just announced.
    pub template: Option<&'static str>,
    /// For a download: all pages of its result, with these columns.
    pub columns: &'static [Column],
    /// What a page says after it.
    pub notice: fn(&Value) -> String,
    run: Arc<dyn Fn(Call) -> BoxFuture<'static, Result<Value>> + Send + Sync>,
}

/// One use of an operation, by a user whose role allows it and with parameters that have been checked.
#[derive(Clone)]
pub(crate) struct Call {
    pub dashboard: Dashboard,
    pub user: User,
    pub input: Map<String, Value>,
    /// The JSON as it was written, if all of the input came in it.
    pub body: Option<Bytes>,
}

impl Operation {
    /// One that only reads, which any user may.
    pub(crate) fn get<F>(path: &'static str, summary: &'static str, run: fn(Call) -> F) -> Self
    where
        F: Future<Output = Result<Value>> + Send + 'static,
    {
        let (run, notice) = (Arc::new(move |call| run(call).boxed()), |_: &Value| "Done.".into());
        Self {
            method: "GET",
            path,
            role: Role::Viewer,
            summary,
            params: Vec::new(),
            returns: "object",
            template: None,
            columns: &[],
            notice,
            run,
        }
    }

    pub(crate) fn post<F>(path: &'static str, role: Role, summary: &'static str, run: fn(Call) -> F) -> Self
    where
        F: Future<Output = Result<Value>> + Send + 'static,
    {
        Self { method: "POST", role, ..Self::get(path, summary, run) }
    }

    pub(crate) fn role(self, role: Role) -> Self {
        Self { role, ..self }
    }

    pub(crate) fn takes(mut self, params: impl IntoIterator<Item = Param>) -> Self {
        self.params.extend(params);
        self
    }

    pub(crate) fn returns(self, returns: &'static str) -> Self {
        Self { returns, ..self }
    }

    pub(crate) fn shows(self, template: &'static str) -> Self {
        Self { template: Some(template), ..self }
    }

    pub(crate) fn says(self, notice: fn(&Value) -> String) -> Self {
        Self { notice, ..self }
    }

    /// The download of all that this list has.
    pub(crate) fn exported(
        &self,
        path: &'static str,
        summary: &'static str,
        columns: &'static [Column],
    ) -> Self {
        let params =
            self.params.iter().filter(|param| !matches!(param.name, "before" | "limit")).cloned().collect();
        Self { path, summary, params, columns, ..self.clone() }
    }

    /// Checks the parameters of the path and the query, and those from a body.
    pub(crate) async fn call(
        &self,
        dashboard: &Dashboard,
        user: User,
        parts: &mut Parts,
        mut given: Vec<(String, Value)>,
    ) -> Result<Call> {
        let path = RawPathParams::from_request_parts(parts, &())
            .await
            .map_err(|refusal| Error::Invalid(refusal.body_text()))?;
        // The path under which a service has nested us may have parameters of its own.
        let ours = path.iter().filter(|(name, _)| self.path.contains(&format!("{{{name}}}")));
        given.extend(ours.map(|(name, value)| (name.into(), value.into())));
        // A search form leaves fields blank. In a change, a blank filter is a mistake that would widen it.
        let query = param::fields(parts.uri.query().unwrap_or_default().as_bytes());
        given.extend(query.filter(|(_, value)| self.method == "POST" || value != ""));
        Ok(Call { dashboard: dashboard.clone(), user, input: param::check(&self.params, given)?, body: None })
    }

    /// Refuses a form that does not say what its page showed, though it could. Naming messages one by one says it too.
    pub(crate) fn check_form(&self, call: &Call) -> Result<()> {
        let takes = |name| self.params.iter().any(|param| param.name == name);
        let names_each = takes("ids") && !call.input.contains_key("all");
        if !takes("seen") || call.input.contains_key("seen") || names_each {
            return Ok(());
        }
        Err(Error::Invalid("this form is out of date; try again on this page".into()))
    }

    /// Runs it to its end, even if the caller goes away, and masks its result.
    pub(crate) async fn run(&self, mut call: Call) -> Result<Value> {
        let mask = call.dashboard.mask.clone();
        if let Some(shard) = call.text("shard") {
            call.dashboard = call.dashboard.on_shard(shard).await?;
        }
        let run = self.run.clone();
        let work = crate::masked_call::run(self.path, call, move |call| run(call));
        let mut result = tokio::spawn(work).await.map_err(|error| Error::Setup(error.to_string()))??;
        mask.apply(&mut result);
        Ok(result)
    }
}

pub(crate) async fn read_body(body: Body) -> Result<Bytes, Refusal> {
    match tokio::time::timeout(BODY_DEADLINE, axum::body::to_bytes(body, BODY_BYTES)).await {
        Ok(Ok(bytes)) => Ok(bytes),
        Ok(Err(_)) => Err(Refusal::new(
            StatusCode::PAYLOAD_TOO_LARGE,
            format!("a request may have {} KB", BODY_BYTES >> 10),
        )),
        Err(_) => Err(Refusal::new(StatusCode::REQUEST_TIMEOUT, "the request took too long to arrive")),
    }
}

impl Call {
    /// A parameter. One that may be left out is read as an `Option`.
    pub(crate) fn get<T: DeserializeOwned>(&self, name: &str) -> Result<T> {
        T::deserialize(self.input.get(name).unwrap_or(&Value::Null))
            .map_err(|error| Error::Invalid(format!("`{name}`: {error}")))
    }

    pub(crate) fn text(&self, name: &str) -> Option<&str> {
        self.input.get(name)?.as_str()
    }

    /// What the caller saw of the subject, if they said.
    pub(crate) fn seen(&self) -> Result<Option<Seen>> {
        self.text("seen").map(str::parse).transpose()
    }

    /// The parameters, as a filter with fields of their names.
    pub(crate) fn filter<T: DeserializeOwned>(&self) -> Result<T> {
        T::deserialize(&self.input).map_err(|error| Error::Invalid(error.to_string()))
    }

    /// The same user's call of another operation.
    pub(crate) fn with(&self, input: Value) -> Self {
        Self { input: input.as_object().cloned().unwrap_or_default(), ..self.clone() }
    }

    pub(crate) fn desk(&self) -> Desk {
        self.dashboard.reconciler.desk()
    }

    /// The cursor, and how many items to fetch: one more than a page, to learn whether another follows.
    pub(crate) fn window(&self) -> Result<(Option<i64>, usize)> {
        Ok((self.get("before")?, self.get::<Option<usize>>("limit")?.unwrap_or(50).clamp(1, param::MOST) + 1))
    }

    /// What was fetched for the [`window`](Self::window), as a page.
    pub(crate) fn page<T: Serialize>(&self, mut items: Vec<T>, cursor: fn(&T) -> i64) -> Result<Value> {
        let more = items.len() >= self.window()?.1 && items.pop().is_some();
        Ok(json!({ "next": items.last().filter(|_| more).map(cursor), "items": items }))
    }
}
