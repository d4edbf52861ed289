//! From `close` to termination.
//!
//! The shutdown thread runs the hooks and joins the workers. It cannot be the caller, which must not
//! block, or a worker, which cannot join itself.

use std::mem;
use std::sync::Arc;
use std::time::Duration;

use tokio::runtime::Handle;

use super::metrics::Event;
use super::shared::Shared;
use crate::error::Cause;
use crate::runtime::{GuardToken, RealTimer, is_clock_paused};
use crate::scheduler::LockedCapacity;
use crate::stats::{Outcome, PoolState};
use crate::task::{Claimed, Job};
use crate::util::panic::{catch_panic, drop_panic_payload, log};
use crate::util::sync::atomic::{Ordering::SeqCst, fence};
use crate::util::sync::thread;

/// How long a paused clock waits for the threads and hooks of a drained pool, which may be blocked.
const PAUSED_CLOCK_EXIT_TIMEOUT: Duration = Duration::from_secs(2);

impl Shared {
    fn log_state_change(&self, previous: PoolState, state: PoolState) {
        if previous < state {
            log!(debug, pool = self.name(), ?state, "state changed");
        }
    }

    pub(crate) fn close(self: &Arc<Self>) {
        drop(self.leave_running_state(PoolState::Shutdown));
    }

    /// Advances to `Shutdown` or `Stop`. For `Stop` it claims the unstarted tasks in the same step, so
    /// that none starts in the slot of a revoked permit.
    fn leave_running_state(self: &Arc<Self>, state: PoolState) -> Vec<Claimed> {
        let limit_permits = self.pending.lock().permits.take();
        let mut previous = state;
        let mut close = |capacity: &mut LockedCapacity<'_>| {
            capacity.close();
            previous = self.lifecycle.advance(state);
            // Pairs with the fence before `claim_if_stopped`.
            fence(SeqCst);
        };
        let mut unstarted = Vec::new();
        match state {
            PoolState::Stop => unstarted = self.claim_all_unstarted(close),
            _ => self.update_capacity(&mut close),
        }
        limit_permits.into_iter().flatten().for_each(|(_, revoke)| revoke());
        self.log_state_change(previous, state);
        if previous == PoolState::Running {
            self.idle.notify_many(1);
            self.record_metrics(Event::Changed);
            let has_hooks = self.hooks.on_shutdown.is_some() || self.hooks.on_terminated.is_some();
            if !has_hooks && self.is_drained() && self.workers.try_seal_unused() {
                self.run_closer();
            } else if !self.spawn_closer() {
                *self.is_closer_missing.lock() = true;
            }
        }
        self.notify_closer();
        unstarted
    }

    /// Closes the pool, cancels its running tasks, and returns the unstarted ones.
    pub(crate) fn stop(self: &Arc<Self>, drop_cause: Cause) -> Vec<Job> {
        let unstarted = self.leave_running_state(PoolState::Stop);
        self.deadlines.clear();
        self.shedder.tasks().clear();
        let convert_to_job = |mut task: Claimed| {
            self.counters.record_outcome(Outcome::Cancelled);
            self.release_task(&mut task);
            self.record_metrics(Event::Finished(false, Outcome::Cancelled, None));
            Job::new(task, drop_cause.clone())
        };
        let jobs = unstarted.into_iter().map(convert_to_job).collect();
        self.list_running_tasks().iter().for_each(|task| task.set_cancel_flag());
        self.contexts.release_guards();
        jobs
    }

    /// Tasks move from pending to waiting to admitted, and are counted in the same order.
    fn is_drained(self: &Arc<Self>) -> bool {
        let pending_count = self.pending.lock().waiters.len();
        pending_count == 0 && self.get_capacity_counts() == (0, 0)
    }

    /// Called after each event that may leave a closed pool with no task and no thread.
    #[inline]
    pub(super) fn notify_closer(self: &Arc<Self>) {
        if self.lifecycle.is_closed() && self.workers.get_thread_count() == 0 {
            self.closer.unpark();
            self.replace_missing_closer();
        }
    }

    /// If there is still no thread for the closer, this one runs it: the alternative is never to terminate.
    #[cold]
    fn replace_missing_closer(self: &Arc<Self>) {
        let is_missing = *self.is_closer_missing.lock();
        if is_missing && self.is_drained() && self.workers.is_empty() {
            let is_elected = mem::take(&mut *self.is_closer_missing.lock());
            if is_elected && !self.spawn_closer() {
                self.run_closer();
            }
        }
    }

    fn spawn_closer(self: &Arc<Self>) -> bool {
        self.spawn_helper("offramp-close", Self::run_closer)
    }

    fn run_closer(self: &Arc<Self>) {
        self.call_hook("on_shutdown", &self.hooks.on_shutdown);
        let threads = loop {
            match self.is_drained().then(|| self.workers.try_seal()).flatten() {
                Some(threads) => break threads,
                None => self.closer.park(),
            }
        };
        for other in
            threads.into_iter().filter(|other| other.thread().id() != thread::current().id())
        {
            other.join().unwrap_or_else(drop_panic_payload);
        }
        self.timer.stop();
        self.slow_task_timer.stop();
        self.log_state_change(self.lifecycle.advance(PoolState::Tidying), PoolState::Tidying);
        self.call_hook("on_terminated", &self.hooks.on_terminated);
        self.log_state_change(self.lifecycle.advance(PoolState::Terminated), PoolState::Terminated);
        self.lifecycle
            .take_termination_waiters()
            .for_each(|waker| _ = catch_panic(|| waker.wake()));
    }

    pub(crate) async fn wait_for_termination(self: &Arc<Self>) {
        let _timer = self.hold_paused_clock();
        self.lifecycle.wait_for_termination().await;
    }

    /// Keeps a paused clock from jumping to a timeout while a closed pool's threads exit.
    fn hold_paused_clock(self: &Arc<Self>) -> Option<RealTimer> {
        let is_closing = self.lifecycle.is_closed() && self.get_state() != PoolState::Terminated;
        if !is_closing || self.hooks.is_daemon || !is_clock_paused() {
            return None;
        }
        let (shared, token) = (self.clone(), GuardToken::acquire(&Handle::try_current().ok()?));
        Some(RealTimer::start(PAUSED_CLOCK_EXIT_TIMEOUT, move || {
            let _token = &token;
            !shared.lifecycle.is_stopped() && !shared.is_drained()
        }))
    }
}
