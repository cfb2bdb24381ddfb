//! Gathers what many tasks ask at once, so that they share one connection and one round trip.

use std::sync::Arc;

use futures_util::future::BoxFuture;
use parking_lot::Mutex;
use tokio::sync::oneshot;

use crate::{Cause, Error, Result};

const MAX_BATCH: usize = 500;

type Serve<Q, A> = dyn Fn(Vec<Q>) -> BoxFuture<'static, Result<Vec<Result<A>>>> + Send + Sync;

/// Serves questions in batches. Nobody waits for one to fill: it is whatever came while the one before was being
/// served. So an answer is never older than its question.
pub struct Batcher<Q, A> {
    waiting: Mutex<Vec<(Q, oneshot::Sender<Result<A>>)>>,
    serve: tokio::sync::Mutex<Box<Serve<Q, A>>>,
}

impl<Q: Send + 'static, A: Send + 'static> Batcher<Q, A> {
    /// `serve` gives one answer for each question, in order.
    pub fn new(
        serve: impl Fn(Vec<Q>) -> BoxFuture<'static, Result<Vec<Result<A>>>> + Send + Sync + 'static,
    ) -> Arc<Self> {
        Arc::new(Self { waiting: Mutex::default(), serve: tokio::sync::Mutex::new(Box::new(serve)) })
    }

    /// Asks at once. The question is served even if the future is dropped.
    pub fn ask(self: &Arc<Self>, question: Q) -> impl Future<Output = Result<A>> + use<Q, A> {
        let (reply, answer) = oneshot::channel();
        let mut waiting = self.waiting.lock();
        waiting.push((question, reply));
        if waiting.len() == 1 {
            tokio::spawn(self.clone().drain());
        }
        async { answer.await.map_err(|_| Error::Unavailable("the process is stopping".into()))? }
    }

    async fn drain(self: Arc<Self>) {
        let serve = self.serve.lock().await;
        let mut waiting = std::mem::take(&mut *self.waiting.lock()).into_iter();
        while waiting.len() > 0 {
            let (questions, replies): (Vec<_>, Vec<_>) = waiting.by_ref().take(MAX_BATCH).unzip();
            match serve(questions).await {
                Ok(answers) => replies.into_iter().zip(answers).for_each(|(to, answer)| _ = to.send(answer)),
                Err(error) => {
                    let kind =
                        if error.cause() == Cause::Transient { Error::Setup } else { Error::Unavailable };
                    replies.into_iter().for_each(|to| _ = to.send(Err(kind(error.to_string()))));
                }
            }
        }
    }
}
