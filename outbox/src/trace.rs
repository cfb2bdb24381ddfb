//! W3C trace context, on its way from an enqueue to a handler and on to what that enqueues.

use std::collections::BTreeMap;

use tracing::{Instrument, Span};

const PARENT: &str = "traceparent";
const STATE: &str = "tracestate";

tokio::task_local! {
    static CURRENT: TraceContext;
}

/// The headers `traceparent` and `tracestate`.
///
/// A message without a `traceparent` of its own gets that of the [`scope`](Self::scope) in which it is enqueued.
/// With the cargo feature `opentelemetry`, it gets that of the current `tracing` span, if that has one.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct TraceContext {
    parent: String,
    state: Option<String>,
}

impl TraceContext {
    /// From the two headers' values. A malformed one is dropped, as the standard asks.
    pub fn new(traceparent: &str, tracestate: Option<&str>) -> Option<Self> {
        let is_hex = |part: &str| part.bytes().all(|byte| matches!(byte, b'0'..=b'9' | b'a'..=b'f'));
        let sound =
            traceparent.split('-').map(str::len).eq([2, 32, 16, 2]) && traceparent.split('-').all(is_hex);
        let state =
            tracestate.filter(|state| (1..=512).contains(&state.len()) && !state.contains(char::is_control));
        sound.then(|| Self { parent: traceparent.into(), state: state.map(Into::into) })
    }

    /// The one that a message would get now.
    pub fn current() -> Option<Self> {
        #[cfg(feature = "opentelemetry")]
        if let Some(context) = otel::of(&Span::current()) {
            return Some(context);
        }
        CURRENT.try_with(Clone::clone).ok()
    }

    /// The value of `traceparent`.
    pub fn traceparent(&self) -> &str {
        &self.parent
    }

    /// The id that all spans of the trace share.
    pub fn trace_id(&self) -> &str {
        &self.parent[3..35]
    }

    /// Runs a future as a part of this trace.
    pub async fn scope<T>(self, future: impl Future<Output = T>) -> T {
        CURRENT.scope(self, future).await
    }

    /// Runs a handler in a span that continues the trace of its one message, or is linked to those of its several.
    #[doc(hidden)]
    pub async fn continued<T>(
        mut contexts: Vec<Self>,
        alone: bool,
        topic: &str,
        handler: impl Future<Output = T>,
    ) -> T {
        let parent = contexts.pop_if(|_| alone);
        let trace_id = parent.as_ref().map(Self::trace_id);
        let span: Span = tracing::info_span!(parent: None, "handle", topic, trace_id, otel.kind = "consumer");
        #[cfg(feature = "opentelemetry")]
        otel::attach(&span, parent.as_ref(), &contexts);
        match parent {
            Some(parent) => parent.scope(handler.instrument(span)).await,
            None => handler.instrument(span).await,
        }
    }

    pub(crate) fn add_to(headers: &mut BTreeMap<String, String>) {
        if let Some(Self { parent, state }) = Self::current().filter(|_| !headers.contains_key(PARENT)) {
            headers.insert(PARENT.into(), parent);
            headers.extend(state.map(|state| (STATE.into(), state)));
        }
    }
}

#[cfg(feature = "opentelemetry")]
mod otel {
    use opentelemetry::{
        Context,
        trace::{SpanContext, SpanId, TraceContextExt, TraceFlags, TraceId},
    };
    use tracing::Span;
    use tracing_opentelemetry::OpenTelemetrySpanExt;

    use super::TraceContext;

    pub(super) fn of(span: &Span) -> Option<TraceContext> {
        let context = span.context();
        let ids = Some(context.span().span_context().clone()).filter(SpanContext::is_valid)?;
        let parent = format!("00-{}-{}-{:02x}", ids.trace_id(), ids.span_id(), ids.trace_flags().to_u8());
        TraceContext::new(&parent, Some(&ids.trace_state().header()))
    }

    pub(super) fn attach(span: &Span, parent: Option<&TraceContext>, links: &[TraceContext]) {
        if let Some(parent) = parent.and_then(remote) {
            // It fails if nothing records the span, and then there is nothing to continue.
            _ = span.set_parent(Context::new().with_remote_span_context(parent));
        }
        links.iter().filter_map(remote).for_each(|link| span.add_link(link));
    }

    fn remote(context: &TraceContext) -> Option<SpanContext> {
        let (trace, span) =
            (TraceId::from_hex(context.trace_id()).ok()?, SpanId::from_hex(&context.parent[36..52]).ok()?);
        let flags = TraceFlags::new(u8::from_str_radix(&context.parent[53..], 16).ok()?);
        Some(SpanContext::new(
            trace,
            span,
            flags,
            true,
            context.state.as_deref().and_then(|state| state.parse().ok()).unwrap_or_default(),
        ))
    }
}
