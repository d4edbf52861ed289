//! What any holder of a reference to a task may do with it.
//!
//! A finished task holds no user value except an output that its handle still owns. So a queue can
//! drop its reference under a lock.

use std::mem;
use std::sync::Arc;

use super::cancel::CancelCallback;
use super::context::SubmitContext;
use super::options::TaskKind;
use super::raw::TaskRef;
use super::state::QueueState;
use super::trailer::Trailer;
use crate::error::Error;
use crate::info::{PoolInfo, Priority, TaskId, TaskInfo};
use crate::util::panic::drop_user_value;

impl TaskRef {
    #[inline]
    pub(crate) fn queue_state(&self) -> Option<QueueState> {
        self.state().load().queue_state()
    }

    #[inline]
    pub(crate) fn is_finished(&self) -> bool {
        self.state().load().is_finished()
    }

    #[inline]
    pub(crate) fn priority(&self) -> Priority {
        self.header().priority
    }

    #[inline]
    pub(crate) fn kind(&self) -> TaskKind {
        self.header().kind
    }

    #[inline]
    pub(crate) fn id(&self) -> TaskId {
        self.header().id
    }

    pub(crate) fn get_info(&self) -> TaskInfo {
        TaskInfo::new(self.id(), self.get_name(), self.header().location)
    }

    /// Returns the context of an unclaimed task.
    pub(crate) fn get_context(&self) -> Option<Arc<SubmitContext>> {
        self.with_parts(|parts| parts.context.clone())?
    }

    /// Returns the queue state of an unclaimed task, unless it has moved from `pool`.
    pub(crate) fn get_queue_state_in_pool(&self, pool: &Arc<PoolInfo>) -> Option<QueueState> {
        self.while_in_pool(pool, || self.queue_state())
    }

    /// As [`State::transfer`](super::state::State::transfer), unless the task has moved from `pool`.
    pub(crate) fn transfer_in_pool(
        &self,
        pool: &Arc<PoolInfo>,
        from: QueueState,
        to: QueueState,
    ) -> bool {
        self.while_in_pool(pool, || Some(self.state().transfer(from, to))) == Some(true)
    }

    /// Calls `update` under the task's lock, if the task is unclaimed.
    pub(crate) fn update_trailer<R>(&self, update: impl FnOnce(&mut Trailer) -> R) -> Option<R> {
        self.with_parts(|parts| update(parts.trailer.get_or_insert_default()))
    }

    /// Logs and drops an error that no handle will return. An adapter reports its own errors.
    #[cold]
    pub(crate) fn discard_error(&self, error: Error) {
        if self.kind() != TaskKind::Adapter {
            error.log_unobserved(&self.get_info());
        }
        drop_user_value(error);
    }

    /// Sets the cancel flag, and invokes the callbacks if the task is running.
    pub(crate) fn set_cancel_flag(&self) {
        let previous = self.state().set_cancelled();
        if previous.queue_state().is_none() && !previous.has_output() {
            let callbacks = mem::take(&mut *self.lock_cancel_callbacks());
            callbacks.invoke_all();
        }
    }

    /// Returns `false` if the cancel flag is set. `set_cancel_flag` takes the lock after setting the
    /// flag, so it sees every callback that was added.
    pub(crate) fn add_cancel_callback(&self, callback: &Arc<CancelCallback>) -> bool {
        let mut callbacks = self.lock_cancel_callbacks();
        let is_cancelled = self.state().load().is_cancelled();
        if !is_cancelled {
            callbacks.add(callback);
        }
        !is_cancelled
    }

    pub(crate) fn remove_cancel_callback(&self, callback: &Arc<CancelCallback>) {
        self.lock_cancel_callbacks().remove(callback);
    }
}
