//! The pool that a task was submitted to, and the runtime that it was submitted from.

use std::any::Any;
use std::sync::{Arc, Weak};

use tokio::runtime::{self, Handle};

use crate::info::PoolInfo;
use crate::runtime::GuardToken;

/// Shared by the unfinished tasks that one thread submits to one pool from one runtime. So its
/// reference count is not contended, and the guard token is released with the last such task.
/// Aligned so that workers read it without sharing a cache line with that count.
#[repr(align(128))]
pub(crate) struct SubmitContext {
    pool: Arc<PoolInfo>,
    /// The pool's shared state, whose type is defined in a higher layer. `None` in a `Job`.
    owner: Option<Weak<dyn Any + Send + Sync>>,
    runtime: Option<(runtime::Id, Handle)>,
    guard_token: Option<GuardToken>,
}

impl SubmitContext {
    pub(crate) fn new(
        pool: Arc<PoolInfo>,
        owner: Option<Weak<dyn Any + Send + Sync>>,
        runtime: Option<Handle>,
        guard_token: Option<GuardToken>,
    ) -> Arc<Self> {
        let runtime = runtime.map(|handle| (handle.id(), handle));
        Arc::new(Self { pool, owner, runtime, guard_token })
    }

    /// Returns a copy that has no owner and does not delay its runtime's shutdown.
    pub(crate) fn create_unowned(&self) -> Arc<Self> {
        Self::new(self.pool.clone(), None, self.runtime().cloned(), None)
    }

    pub(crate) fn pool(&self) -> &Arc<PoolInfo> {
        &self.pool
    }

    pub(crate) fn get_owner<T: Any + Send + Sync>(&self) -> Option<Arc<T>> {
        self.owner.as_ref()?.upgrade()?.downcast().ok()
    }

    pub(crate) fn runtime(&self) -> Option<&Handle> {
        self.runtime.as_ref().map(|(_, handle)| handle)
    }

    #[inline]
    pub(crate) fn runtime_id(&self) -> Option<runtime::Id> {
        self.runtime.as_ref().map(|(id, _)| *id)
    }

    #[inline]
    pub(crate) fn guard_token(&self) -> Option<&GuardToken> {
        self.guard_token.as_ref()
    }
}
