//! Users' handlers, with their types erased, and the choice among them.

use std::sync::Arc;

use evenkeel_outbox::TraceContext;
use evenkeel_store::{Backend, Connection};
use futures_util::future::BoxFuture;

use crate::{Failure, FromReceived, Received};

/// An async function or closure of a decoded message `T` and the open transaction's connection `C`.
///
/// It is implemented for all that fit. A closure is cloned for each call, so it keeps its state in an `Arc`.
#[diagnostic::on_unimplemented(
    message = "this is not a handler",
    note = "write `async |order: Json<Order>, tx| {{ …; Ok(()) }}`, and hold nothing that is not `Send` across an await"
)]
pub trait Handler<'c, T, C: 'c>: FnOnce(T, &'c mut C) -> Self::Call + Clone + Send + Sync + 'static {
    /// Its future.
    type Call: Future<Output = Result<(), Failure>> + Send + 'c;
}

impl<'c, T, C: 'c, F, Call> Handler<'c, T, C> for F
where
    F: FnOnce(T, &'c mut C) -> Call + Clone + Send + Sync + 'static,
    Call: Future<Output = Result<(), Failure>> + Send + 'c,
{
    type Call = Call;
}

/// A failure, with the index of its message if it is known which of those in the call caused it.
pub(crate) type Called<T = ()> = Result<T, (Option<usize>, Failure)>;
type Erased = dyn for<'c> Fn(&'c [&'c Received], Connection<'c>) -> BoxFuture<'c, Called> + Send + Sync;

#[derive(Clone)]
pub(crate) struct Route {
    pub(crate) topic: String,
    pub(crate) event_type: Option<String>,
    /// Whether a call takes many messages, or exactly one.
    pub(crate) batched: bool,
    pub(crate) call: Arc<Erased>,
}

impl Route {
    pub(crate) fn new(
        topic: &str,
        event_type: Option<&str>,
        batched: bool,
        call: impl for<'c> Fn(&'c [&'c Received], Connection<'c>) -> BoxFuture<'c, Called> + Send + Sync + 'static,
    ) -> Self {
        Self { topic: topic.into(), event_type: event_type.map(Into::into), batched, call: Arc::new(call) }
    }

    /// `argument` makes the handler's first argument from the messages of a call.
    pub(crate) fn typed<DB: Backend, A: Send + 'static>(
        topic: &str,
        event_type: Option<&str>,
        batched: bool,
        argument: fn(&[&Received]) -> Called<A>,
        handler: impl for<'c> Handler<'c, A, DB::Connection>,
    ) -> Self {
        Self::new(topic, event_type, batched, move |messages, connection| {
            let handler = handler.clone();
            Box::pin(async move {
                let connection =
                    DB::typed(connection).expect("the consumer was made from a pool of this driver");
                let call = handler(argument(messages)?, connection);
                let context = |message: &&Received| {
                    TraceContext::new(message.header("traceparent")?, message.header("tracestate"))
                };
                let called = match messages.iter().filter_map(context).collect::<Vec<_>>() {
                    contexts if contexts.is_empty() => call.await,
                    contexts => {
                        TraceContext::continued(contexts, messages.len() == 1, messages[0].topic(), call)
                            .await
                    }
                };
                called.map_err(|failure| (None, failure))
            })
        })
    }
}

pub(crate) fn one<T: FromReceived>(messages: &[&Received]) -> Called<T> {
    T::from_received(messages[0]).map_err(|failure| (None, failure))
}

pub(crate) fn many<T: FromReceived>(messages: &[&Received]) -> Called<Vec<T>> {
    let decode = |(index, message)| T::from_received(message).map_err(|failure| (Some(index), failure));
    messages.iter().copied().enumerate().map(decode).collect()
}

/// The route for a message's event type, or else the one for its whole topic.
pub(crate) fn choose(routes: &[Route], message: &Received) -> Option<usize> {
    let mut of_topic = routes.iter().enumerate().filter(|(_, route)| route.topic == message.topic());
    let by_type = of_topic.clone().find(|(_, route)| {
        route.event_type.as_deref().is_some_and(|name| Some(name) == message.event_type())
    });
    by_type.or_else(|| of_topic.find(|(_, route)| route.event_type.is_none())).map(|(index, _)| index)
}
