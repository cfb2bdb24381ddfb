//! A failed load.

use std::{error::Error, sync::Arc};

pub(crate) type Boxed = Box<dyn Error + Send + Sync>;

/// A load failed, panicked or timed out, and nothing was stored. Everyone who waited for it gets this.
#[derive(Clone, Debug, thiserror::Error)]
#[error("the cache `{cache}` could not load a value: {cause}")]
pub struct LoadError {
    cache: Arc<str>,
    cause: Arc<dyn Error + Send + Sync>,
}

impl LoadError {
    pub(crate) fn new(cache: &Arc<str>, cause: impl Into<Boxed>) -> Self {
        Self { cache: cache.clone(), cause: cause.into().into() }
    }

    /// The loader's own error, if it has this type.
    pub fn downcast_ref<E: Error + 'static>(&self) -> Option<&E> {
        self.cause.downcast_ref()
    }
}
