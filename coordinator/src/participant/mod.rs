//! Whom a coordinator can call: functions, HTTP endpoints and databases.

mod answer;
mod http;

use std::{collections::BTreeMap, panic::AssertUnwindSafe, sync::Arc};

use evenkeel_store::{Error, Result, quoted};
use futures_util::{FutureExt, future::BoxFuture};
use serde::de::DeserializeOwned;

use crate::{Branch, Mode, Outcome, Plan, xa};

type Function = dyn Fn(Branch, &str) -> Result<BoxFuture<'static, Outcome>> + Send + Sync;

#[derive(Clone, Default)]
pub(crate) struct Participants {
    pub http: http::Endpoints,
    pub databases: BTreeMap<String, xa::Resource>,
    functions: BTreeMap<String, Arc<Function>>,
}

impl Participants {
    pub(crate) fn add_function<T: DeserializeOwned, Call: Future<Output = Outcome> + Send + 'static>(
        &mut self,
        name: &str,
        function: impl FnOnce(Branch, T) -> Call + Clone + Send + Sync + 'static,
    ) {
        let erased = move |branch, payload: &str| {
            let unfit = |error| Error::Invalid(format!("the payload does not fit the function: {error}"));
            Ok(function.clone()(branch, serde_json::from_str(payload).map_err(unfit)?).boxed())
        };
        self.functions.insert(name.into(), Arc::new(erased));
    }

    /// Fails unless everyone in the plan can be called.
    pub(crate) fn check(&self, plan: &Plan) -> Result<()> {
        if plan.mode == Mode::Xa {
            xa::check_id(&plan.id)?;
            return plan.targets().try_for_each(|name| self.database(name).map(drop));
        }
        let mut urls = plan.targets().filter(|target| !self.functions.contains_key(*target));
        urls.try_for_each(|url| self.http.allowed(url).map(drop))
    }

    pub(crate) fn database(&self, name: &str) -> Result<&xa::Resource> {
        self.databases.get(name).ok_or_else(|| {
            Error::Invalid(format!(
                "the coordinator has no database {}: add it under [coordinator.databases], or with \
                 `Coordinator::database`",
                quoted(name)
            ))
        })
    }

    pub(crate) async fn call(&self, target: &str, branch: Branch, payload: &str) -> Outcome {
        let Some(function) = self.functions.get(target) else {
            return self.http.call(target, &branch, payload).await;
        };
        let call = AssertUnwindSafe(async { function(branch, payload)?.await });
        call.catch_unwind().await.unwrap_or_else(|_| Err(format!("the function {target} panicked").into()))
    }
}
