//! Finishing a task: running it on a worker or failing it, and releasing what it held.
//!
//! In both cases the task is counted and its slot and limits are released before its handle resolves.

use std::sync::Arc;

use super::limit::Limit;
use super::metrics::Event;
use super::shared::Shared;
use crate::error::{Cause, ErrorKind};
use crate::scheduler::{LockedCapacity, Waiter, WorkerEntry};
use crate::stats::{Outcome, TaskReport};
use crate::task::{
    CancelCallback, Claimed, Published, QueueState, SubmitContext, TaskKind, TaskRef,
};
use crate::util::panic::{catch_and_log_panic, drop_user_value, log};
use crate::util::sync::atomic::Ordering::Release;
use crate::util::time::{LazyTimestamp, Timestamp};

/// Cancels the task if it has not started, and otherwise sets its cancel flag.
pub(crate) fn abort_task(task: &TaskRef) {
    // The flag comes first: whoever has a temporary claim, to move a job, checks it afterwards.
    task.set_cancel_flag();
    cancel_unstarted(task, |_| true);
}

/// Cancels the task if it is unclaimed and `filter` accepts its queue state. Returns its context then.
pub(crate) fn cancel_unstarted(
    task: &TaskRef,
    filter: impl Fn(QueueState) -> bool,
) -> Option<Arc<SubmitContext>> {
    let task = Claimed::claim(task.clone(), filter)?;
    let context = task.context().clone();
    match context.get_owner::<Shared>() {
        Some(shared) => shared.remove_and_fail(task, Cause::Cancelled),
        None => task.fail_unowned(Cause::Cancelled),
    }
    Some(context)
}

/// Returns `true` if the task is pending, or waiting although every deferred admission has been made.
pub(crate) fn is_waiting_for_capacity(task: &TaskRef) -> bool {
    if task.queue_state() == Some(QueueState::Waiting) {
        task.get_context()
            .and_then(|context| context.get_owner::<Shared>())
            .inspect(|shared| shared.serve_waiters());
    }
    matches!(task.queue_state(), Some(QueueState::Waiting | QueueState::Pending))
}

impl Shared {
    /// Runs a task on the worker `entry`, unless it has expired. `after_closure` is called once no user
    /// code is left but the handle's waker.
    #[inline]
    pub(super) fn run_task(
        self: &Arc<Self>,
        entry: &WorkerEntry,
        mut task: Claimed,
        after_closure: impl FnOnce(),
    ) -> Option<Published> {
        let start_time = LazyTimestamp::now();
        if let Some(cause) = self.check_expiry(&task, start_time) {
            self.fail_task(task, cause);
            return None;
        }
        let is_outermost = entry.start_task(&task, start_time);
        // `shutdown_now` sets the state and then locks each entry, so one of the two sets the flag.
        if self.lifecycle.is_stopped() {
            task.task().set_cancel_flag();
        }
        self.watch_for_slow_task(start_time);
        self.record_metrics(Event::Started(is_outermost));
        let adapter_guard =
            (task.task().kind() == TaskKind::Adapter).then(|| release_guard_on_cancel(&mut task));

        let mut report = None;
        let outcome = task.run_with(|task| self.call_with_hooks(task, start_time, &mut report));
        after_closure();

        if task.take_slot() {
            self.release_slot_deferred();
        }
        self.release_task(&mut task);
        entry.finish_task(outcome);
        self.record_metrics(Event::Finished(is_outermost, outcome, report));
        let published = task.publish();
        adapter_guard.into_iter().for_each(|release| release());
        Some(published)
    }

    #[inline(always)]
    fn call_with_hooks(
        &self,
        task: &mut Claimed,
        mut start_time: LazyTimestamp,
        report: &mut Option<TaskReport>,
    ) -> Outcome {
        if let Some(hook) = &self.hooks.before_task {
            catch_and_log_panic(self.name(), "before_task", || hook(&task.task().get_info()));
            start_time = LazyTimestamp::now();
        }
        let outcome = task.call_closure();
        if self.times_tasks() {
            let start_time = start_time.to_timestamp();
            let report = report.insert(TaskReport {
                queued_for: start_time.duration_since(task.get_submit_time()),
                ran_for: Timestamp::now().duration_since(start_time),
                panicked: outcome == Outcome::Panicked,
            });
            if let Some(hook) = &self.hooks.after_task {
                catch_and_log_panic(self.name(), "after_task", || {
                    hook(&task.task().get_info(), report)
                });
            }
        }
        outcome
    }

    /// Fails a task that is in no queue.
    pub(crate) fn fail_task(self: &Arc<Self>, task: Claimed, cause: Cause) {
        self.counters.record_outcome(cause.kind().into());
        self.finish_failed(task, cause);
    }

    /// Fails a task that was claimed in its queue. It is counted before the pool can look drained.
    pub(super) fn remove_and_fail(self: &Arc<Self>, task: Claimed, cause: Cause) {
        self.counters.record_outcome(cause.kind().into());
        self.record_removal(&task);
        self.finish_failed(task, cause);
    }

    /// Fails a task that has been counted.
    pub(super) fn finish_failed(self: &Arc<Self>, mut task: Claimed, cause: Cause) {
        let kind = cause.kind();
        if kind != ErrorKind::Cancelled {
            log!(debug, pool = self.name(), task = %task.task().get_info(), ?kind, %cause, "task rejected");
        }
        if let Cause::Shed { .. } = cause {
            self.counters.shed.fetch_add(1, Release);
            self.record_metrics(Event::Shed);
        }
        task.store_error(cause);
        self.release_task(&mut task);
        self.record_metrics(Event::Finished(false, kind.into(), None));
        drop_user_value(task.publish());
    }

    /// Tells the run queue or the wait queue that a task in it was claimed.
    pub(super) fn record_removal(self: &Arc<Self>, task: &Claimed) {
        match task.source() {
            QueueState::Queued => {
                self.run_queue.record_removal(task.task().priority());
                self.admit_deferred_waiters();
            }
            QueueState::Waiting => {
                self.update_capacity(|c| c.record_removal(&Waiter::Task(task.task().clone())))
            }
            QueueState::Unowned | QueueState::Pending | QueueState::Assigned => {}
        }
    }

    /// Releases the task's slot, deadline entries and concurrency limits.
    #[inline(always)]
    pub(super) fn release_task(self: &Arc<Self>, task: &mut Claimed) {
        if task.source() == QueueState::Pending {
            Limit::remove_pending_task(task);
        }
        if task.take_slot() {
            self.release_slot();
        }
        if let Some(&timing) = task.timing() {
            self.remove_deadlines(&timing);
            task.release_limits();
        }
        self.notify_closer();
    }

    /// Claims every unstarted task, in starting order. `prepare` runs under the same lock, just before.
    pub(super) fn claim_all_unstarted(
        self: &Arc<Self>,
        prepare: impl FnOnce(&mut LockedCapacity<'_>),
    ) -> Vec<Claimed> {
        // The last to start are taken first, so that no task starts ahead of one that was taken.
        let claim_all = |tasks: Vec<TaskRef>, state| -> Vec<_> {
            tasks
                .into_iter()
                .filter_map(|task| Claimed::claim_in_pool(task, self.info(), |s| s == state))
                .collect()
        };
        let pending = self.pending.lock().waiters.list_tasks();
        let pending = claim_all(pending, QueueState::Pending);
        let queued = self.update_capacity(|capacity| {
            prepare(capacity);
            self.run_queue.drain(capacity.drain_tasks())
        });
        let first_tasks = claim_all(self.list_first_tasks(), QueueState::Assigned);
        [first_tasks, queued, pending].into_iter().flatten().collect()
    }
}

/// Moves the task's runtime guard into a cancel callback, so that an abandoned read
/// does not delay runtime shutdown. Returns the function that releases it otherwise.
#[cold]
fn release_guard_on_cancel(task: &mut Claimed) -> impl FnOnce() + use<> {
    let context = task.replace_context(task.context().create_unowned());
    let (task, callback) =
        (task.task().clone(), Arc::new(CancelCallback::new(move || drop(context))));
    if !task.add_cancel_callback(&callback) {
        callback.disable();
    }
    move || task.remove_cancel_callback(&callback)
}
