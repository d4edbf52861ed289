//! The pool's interface to the runtime guard.

use std::any::Any;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Mutex};

use tokio::runtime::Handle;

use super::guard::{Guard, LingeringOwner, lock};

/// Until it is released, dropping its runtime waits and a paused clock does not auto-advance.
pub(crate) struct GuardToken {
    /// `None` once released.
    guard: Mutex<Option<Arc<Guard>>>,
    was_used: Arc<AtomicBool>,
}

impl GuardToken {
    /// Returns a token that already holds `runtime`, which need not be the current one.
    ///
    /// This can call a `tracing` subscriber and tokio's `thread_name_fn`, so hold no lock.
    pub(crate) fn acquire(runtime: &Handle) -> Self {
        let guard = Guard::get_or_create(runtime);
        guard.add_token();
        Self { guard: Mutex::new(Some(guard)), was_used: Arc::new(AtomicBool::new(true)) }
    }

    /// Stops holding the runtime. Later calls do nothing.
    pub(crate) fn release(&self) {
        let guard = lock(&self.guard).take();
        if let Some(guard) = guard {
            guard.remove_token();
        }
    }

    /// Keeps `owner`, which owns this token, alive until [`mark_used`](Self::mark_used) has not been
    /// called for a whole tick, so that a low task rate does not spawn a guard task for each task.
    ///
    /// A paused clock, runtime shutdown or a full blocking pool ends this early.
    pub(crate) fn linger(&self, owner: Arc<dyn Any + Send + Sync>) {
        let guard = lock(&self.guard).clone();
        if let Some(guard) = guard {
            guard.add_lingering(LingeringOwner { _owner: owner, was_used: self.was_used.clone() });
        }
    }

    /// Extends [`linger`](Self::linger).
    #[inline]
    pub(crate) fn mark_used(&self) {
        if !self.was_used.load(Relaxed) {
            self.was_used.store(true, Relaxed);
        }
    }
}

impl Drop for GuardToken {
    fn drop(&mut self) {
        self.release();
    }
}
