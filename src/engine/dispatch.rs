//! Getting an admitted task to a thread.

use std::sync::Arc;

use super::shared::Shared;
use super::spawn::{SpawnFailure, WorkerRole};
use crate::error::Cause;
use crate::scheduler::{Grants, LockedCapacity, Notified, SpawnReason, WorkerEntry};
use crate::task::{Claimed, QueueState, TaskRef};
use crate::util::panic::catch_panic;

impl Shared {
    /// Queues a task that has a slot, or makes it the first task of a new thread. Returns `true` if no
    /// thread had to be woken or spawned.
    #[inline(always)]
    pub(super) fn dispatch_task(self: &Arc<Self>, task: Claimed) -> Result<bool, SpawnFailure> {
        if self.is_above_first_task_threshold()
            && let Some(entry) = self.try_add_worker_for_task()
        {
            entry.set_first_task(task.unclaim(QueueState::Assigned));
            return self.spawn_worker(entry, WorkerRole::Pooled).map(|()| false);
        }
        self.run_queue.push(task.unclaim(QueueState::Queued));
        self.try_notify_worker()
    }

    #[inline]
    fn is_above_first_task_threshold(&self) -> bool {
        let threshold = self.workers.get_first_task_threshold();
        threshold != usize::MAX && self.capacity.get_admitted_upper_bound() > threshold
    }

    #[cold]
    fn try_add_worker_for_task(self: &Arc<Self>) -> Option<Arc<WorkerEntry>> {
        // The last thread has just exited. A one-thread pool must still start tasks in order.
        if self.workers.get_thread_count() == 0 && !self.run_queue.is_empty() {
            return None;
        }
        self.workers.try_add(SpawnReason::Admission(self.get_capacity_counts().0))
    }

    /// Unparks or spawns a worker unless enough are searching. Returns `true` if it did neither.
    #[inline]
    fn try_notify_worker(self: &Arc<Self>) -> Result<bool, SpawnFailure> {
        match self.idle.notify_one() {
            Notified::NoIdleWorker
                if self.workers.can_spawn_on_demand() || self.is_above_first_task_threshold() =>
            {
                self.try_spawn_for_queue().map(|is_spawned| !is_spawned)
            }
            notified => Ok(notified != Notified::Unparked),
        }
    }

    #[cold]
    fn try_spawn_for_queue(self: &Arc<Self>) -> Result<bool, SpawnFailure> {
        let admitted_count = self.get_capacity_counts().0;
        if !self.workers.can_spawn_on_demand() && !self.is_queue_above_bound(admitted_count) {
            return Ok(false);
        }
        self.try_spawn_worker(SpawnReason::NoIdleWorker(admitted_count))
    }

    /// `admitted_count` also includes a task that is about to get an overflow thread of its own. A
    /// thread that was spawned instead of that one would run the queue first.
    fn is_queue_above_bound(&self, admitted_count: usize) -> bool {
        let threshold = self.workers.get_first_task_threshold();
        admitted_count > threshold
            && threshold
                .checked_sub(self.workers.get_thread_count())
                .is_none_or(|bound| self.run_queue.has_more_tasks_than(bound))
    }

    #[inline]
    pub(super) fn notify_worker(self: &Arc<Self>) {
        if let Err(failure) = self.try_notify_worker() {
            self.handle_spawn_failure(failure);
        }
    }

    /// For a worker that will not check the queue itself. Its caller has executed a `SeqCst` fence.
    #[inline]
    pub(super) fn notify_worker_if_queued(self: &Arc<Self>) {
        if !self.run_queue.is_empty() {
            self.notify_worker();
        }
    }

    fn try_spawn_worker(self: &Arc<Self>, reason: SpawnReason) -> Result<bool, SpawnFailure> {
        let entry = self.workers.try_add(reason);
        entry.map_or(Ok(false), |entry| self.spawn_worker(entry, WorkerRole::Pooled).map(|()| true))
    }

    /// Spawns up to `count` workers, for as long as `reason` justifies them.
    pub(super) fn spawn_workers(self: &Arc<Self>, count: usize, reason: fn(usize) -> SpawnReason) {
        for _ in 0..count {
            match self.try_spawn_worker(reason(self.get_capacity_counts().0)) {
                Ok(true) => {}
                Ok(false) => break,
                Err(failure) => return self.handle_spawn_failure(failure),
            }
        }
    }

    /// Fails a task that was queued after `shutdown_now` drained the queue. The caller has executed a
    /// `SeqCst` fence since the push.
    pub(super) fn claim_if_stopped(&self, task: &TaskRef) -> Option<(Claimed, Cause)> {
        if !self.lifecycle.is_stopped() {
            return None;
        }
        let task = Claimed::claim_in_pool(task.clone(), self.info(), QueueState::has_slot)?;
        Some((task, Cause::ShutDown))
    }

    #[inline]
    pub(super) fn release_slot(self: &Arc<Self>) {
        if self.capacity.release() || self.capacity.has_waiters() {
            self.serve_waiters();
        }
    }

    /// The caller must then pop a task, or call `admit_all_waiters`. Its pop orders its read of
    /// `has_waiters` before that of every later pop, so the last of those admits the waiters.
    #[inline]
    pub(super) fn release_slot_deferred(self: &Arc<Self>) {
        if self.capacity.release() {
            self.serve_waiters();
        } else {
            self.admit_deferred_waiters();
        }
    }

    /// Waiting tasks are admitted in batches, when they could be next to start. Whoever takes a task
    /// from the run queue calls this.
    #[inline]
    pub(super) fn admit_deferred_waiters(self: &Arc<Self>) {
        if self.capacity.has_waiters() && !self.run_queue.has_only_normal_tasks() {
            self.serve_waiters();
        }
    }

    /// Makes every admission that was deferred.
    #[inline]
    pub(super) fn admit_all_waiters(self: &Arc<Self>) {
        if self.capacity.has_waiters() {
            self.serve_waiters();
        }
    }

    #[inline(never)]
    pub(super) fn serve_waiters(self: &Arc<Self>) {
        self.update_capacity(|_| ());
    }

    /// Returns the admitted and waiting counts.
    pub(super) fn get_capacity_counts(self: &Arc<Self>) -> (usize, usize) {
        self.update_capacity(|capacity| {
            (capacity.get_admitted_count(), capacity.get_waiting_count())
        })
    }

    /// Calls `operation` under the capacity's lock, and then acts on the slots that were granted.
    #[inline]
    pub(super) fn update_capacity<R>(
        self: &Arc<Self>,
        operation: impl FnOnce(&mut LockedCapacity<'_>) -> R,
    ) -> R {
        let mut grants = Grants::new();
        let output = self.lock_capacity(&mut grants, operation);
        self.apply_grants(grants);
        output
    }

    /// For a caller that holds another lock, and calls `apply_grants` after releasing it.
    #[inline]
    pub(super) fn lock_capacity<R>(
        &self,
        grants: &mut Grants,
        operation: impl FnOnce(&mut LockedCapacity<'_>) -> R,
    ) -> R {
        self.capacity.update(&|task| self.run_queue.push(task), grants, operation)
    }

    pub(super) fn apply_grants(self: &Arc<Self>, grants: Grants) {
        if grants.task_count > 0 {
            if self.is_above_first_task_threshold() {
                self.spawn_workers(grants.task_count, SpawnReason::Admission);
            }
            self.notify_worker();
        }
        self.arm_timer(grants.lease_deadline);
        for waker in grants.wakers {
            catch_panic(|| waker.wake());
        }
    }
}
