//! The dashboard's settings, and its router.

use std::{fmt, sync::Arc, time::Duration};

use axum::{Router, http::request::Parts, middleware::map_response};
use evenkeel_coordinator::Coordinator;
use evenkeel_ops::{Role, User, Users};
use evenkeel_reconciler::Reconciler;
use evenkeel_store::{Batcher, Database};

use crate::{api, mask::Mask, pages, reply};

type Login = dyn Fn(&Parts) -> Option<User> + Send + Sync;

/// The pages and the API for one database. Cheap to clone.
#[derive(Clone)]
#[must_use]
pub struct Dashboard {
    pub(crate) database: Database,
    /// Its own database, unless it has been narrowed to a shard.
    pub(crate) outbox: Database,
    pub(crate) consumers: Database,
    pub(crate) shards: Option<evenkeel_shard::Shards>,
    /// The shard that it has been narrowed to.
    pub(crate) shard: Option<String>,
    pub(crate) reconciler: Reconciler,
    pub(crate) coordinator: Coordinator,
    pub(crate) tokens: Arc<Batcher<String, Option<User>>>,
    #[cfg(feature = "kafka")]
    pub(crate) kafka: Option<evenkeel_outbox::Kafka>,
    pub(crate) mask: Mask,
    pub(crate) login: Option<Arc<Login>>,
    pub(crate) session: Duration,
    pub(crate) https: bool,
}

/// A route that needs a user.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Route {
    /// `GET` or `POST`.
    pub method: &'static str,
    /// Its path, with `{name}` for each parameter.
    pub path: String,
    /// The least role that it needs.
    pub role: Role,
}

impl Dashboard {
    /// One for the reconciler's database and jobs. A reconciler with no jobs will do.
    pub fn new(reconciler: Reconciler) -> Self {
        let users = Users::new(reconciler.database());
        Self {
            coordinator: Coordinator::new(reconciler.database(), "serve").expect("the name is usable"),
            tokens: Batcher::new(move |tokens: Vec<String>| {
                let users = users.clone();
                Box::pin(async move { Ok(users.by_tokens(&tokens).await?.into_iter().map(Ok).collect()) })
            }),
            database: reconciler.database().clone(),
            outbox: reconciler.database().clone(),
            consumers: reconciler.database().clone(),
            shards: None,
            shard: None,
            mask: Mask::new(&reconciler),
            reconciler,
            #[cfg(feature = "kafka")]
            kafka: None,
            login: None,
            session: Duration::from_secs(12 * 3600),
            https: false,
        }
    }

    /// Shows the consumers of this database, if they do not share the outbox's.
    pub fn consumers_in(self, database: impl Into<Database>) -> Self {
        Self { consumers: database.into(), ..self }
    }

    /// Starts the API's transactions with this coordinator, and shows those of its database. Without one the API
    /// starts none, since no URL is allowed.
    pub fn coordinator(self, coordinator: Coordinator) -> Self {
        Self { coordinator, ..self }
    }

    /// Asks these brokers for the consumers' lag.
    #[cfg(feature = "kafka")]
    pub fn kafka(self, kafka: evenkeel_outbox::Kafka) -> Self {
        Self { kafka: Some(kafka), ..self }
    }

    /// Hides the values of fields, headers and payload members with these names, from every role. The names that
    /// the reconciler [masks](Reconciler::mask) are hidden already, and only those are kept out of its alerts and log.
    pub fn mask<S: AsRef<str>>(self, names: impl IntoIterator<Item = S>) -> Self {
        let reconciler = self.reconciler.mask(names);
        Self { mask: Mask::new(&reconciler), reconciler, ..self }
    }

    /// Takes a page's user from your own login, in place of the sign-in page. The API still takes tokens.
    pub fn login(self, user: impl Fn(&Parts) -> Option<User> + Send + Sync + 'static) -> Self {
        Self { login: Some(Arc::new(user)), ..self }
    }

    /// How long a sign-in lasts. The default is 12 hours.
    pub fn session(self, session: Duration) -> Self {
        Self { session, ..self }
    }

    /// Marks cookies `Secure` even where no `X-Forwarded-Proto` says that the browser speaks HTTPS.
    pub fn https(self, https: bool) -> Self {
        Self { https, ..self }
    }

    /// The router. It can be nested under any path.
    pub fn router<S: Clone + Send + Sync + 'static>(&self) -> Router<S> {
        api::router().merge(pages::router(self)).layer(map_response(reply::harden)).with_state(self.clone())
    }

    /// Every route that needs a user, for a review of who may do what.
    pub fn routes() -> Vec<Route> {
        let route = |prefix: &str, it: &crate::operation::Operation| Route {
            method: it.method,
            path: format!("{prefix}{}", it.path),
            role: it.role,
        };
        let api = api::OPERATIONS.iter().map(|it| route(api::PREFIX, it));
        api.chain(pages::operations().map(|(prefix, it)| route(prefix, it))).collect()
    }

    pub(crate) fn users(&self) -> Users {
        Users::new(&self.database)
    }
}

impl fmt::Debug for Dashboard {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Dashboard").field("database", &self.database).finish_non_exhaustive()
    }
}
