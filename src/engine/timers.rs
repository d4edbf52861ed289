//! What happens when time passes: expiry, load shedding, the end of a lease, a slow task.
//!
//! The timer thread acts even if every worker is blocked. A worker also checks each task that it
//! starts, because that thread may be late.

use std::sync::Arc;
use std::time::Duration;

use super::metrics::Event;
use super::shared::{DeadlineKind, Shared};
use crate::error::Cause;
use crate::info::Priority;
use crate::task::{Claimed, QueueState, TaskRef, Timing};
use crate::util::panic::catch_and_log_panic;
use crate::util::sync::atomic::Ordering::Release;
use crate::util::time::{LazyTimestamp, Timestamp};

impl Shared {
    #[inline]
    pub(super) fn arm_timer(self: &Arc<Self>, deadline: Timestamp) {
        let run = |shared: &Arc<Self>| shared.timer.run(|now| shared.run_timer_tick(now));
        if self.timer.arm(deadline) && !self.spawn_helper("offramp-timer", run) {
            self.timer.record_spawn_failure();
        }
    }

    pub(super) fn add_deadline(
        self: &Arc<Self>,
        deadline: Timestamp,
        task: &TaskRef,
        kind: DeadlineKind,
    ) {
        self.deadlines.insert(deadline, task.clone(), kind);
        self.arm_timer(deadline);
    }

    /// Starts the queue delay of a waiting or queued task, if the pool sheds load and may shed it.
    #[inline]
    pub(super) fn track_queue_delay(self: &Arc<Self>, task: &TaskRef) {
        if let Some(target) = self.shedder.get_target() {
            self.start_queue_delay(task, target);
        }
    }

    fn start_queue_delay(self: &Arc<Self>, task: &TaskRef, target: Duration) {
        if task.priority() == Priority::High || task.kind().has_flow_control() {
            return;
        }
        let now = Timestamp::now();
        let is_tracked = task.update_trailer(|trailer| {
            let timing = &mut trailer.timing;
            let is_new =
                timing.delay_start.is_none() && task.queue_state() != Some(QueueState::Pending);
            (is_new && !timing.is_exempt_from_shedding).then(|| timing.delay_start = Some(now))
        });
        if is_tracked.flatten().is_some() {
            self.shedder.tasks().insert(now, task.clone(), ());
            self.arm_timer(now.saturating_add(target));
        }
    }

    pub(super) fn remove_deadlines(&self, timing: &Timing) {
        if timing.has_deadline {
            self.deadlines.record_removal();
        }
        if timing.delay_start.is_some() {
            self.shedder.tasks().record_removal();
        }
    }

    /// Returns why `task` must not start at `now`.
    #[inline]
    pub(super) fn check_expiry(&self, task: &Claimed, now: LazyTimestamp) -> Option<Cause> {
        let (timing, now) = (task.timing()?, now.to_timestamp());
        let expired = timing.expiry.filter(|&(deadline, _)| deadline <= now);
        let check_delay =
            || Some(Cause::Shed { target: self.shedder.check_delay(timing.delay_start?, now)? });
        expired.map(|(_, timeout)| Cause::QueueTimeout(timeout)).or_else(check_delay)
    }

    /// Returns the time of the next tick.
    fn run_timer_tick(self: &Arc<Self>, now: Timestamp) -> Timestamp {
        let expire = |task, filter: fn(QueueState) -> bool, cause: Cause| {
            Claimed::claim_in_pool(task, self.info(), filter)
                .into_iter()
                .for_each(|task| self.remove_and_fail(task, cause.clone()));
        };
        let lease_deadline = self.update_capacity(|capacity| capacity.expire_leases(now));
        let task_deadline = loop {
            match self.deadlines.pop_until(now) {
                Ok((task, DeadlineKind::Start(timeout))) => {
                    expire(task, QueueState::is_in_pool, Cause::QueueTimeout(timeout))
                }
                Ok((task, DeadlineKind::Admission(timeout))) => {
                    expire(task, |state| state == QueueState::Waiting, Cause::WaitTimeout(timeout));
                }
                Err(next_deadline) => break next_deadline,
            }
        };
        let sample_time = self.shedder.sample(now);
        while let Some((task, target)) = self.shedder.pop_shed_task(now) {
            expire(task, QueueState::is_in_pool, Cause::Shed { target });
        }
        self.record_metrics(Event::Changed);
        lease_deadline.min(task_deadline).min(sample_time)
    }

    /// The callback has its own thread, so that it cannot delay an expiry.
    #[inline]
    pub(super) fn watch_for_slow_task(self: &Arc<Self>, start_time: LazyTimestamp) {
        let run =
            |shared: &Arc<Self>| shared.slow_task_timer.run(|now| shared.report_slow_tasks(now));
        if let Some((threshold, _)) = self.hooks.on_slow_task
            && self.slow_task_timer.arm(start_time.to_timestamp().saturating_add(threshold))
            && !self.spawn_helper("offramp-monitor", run)
        {
            self.slow_task_timer.record_spawn_failure();
        }
    }

    /// Returns when the next task becomes slow.
    fn report_slow_tasks(&self, now: Timestamp) -> Timestamp {
        let Some((threshold, callback)) = &self.hooks.on_slow_task else { return Timestamp::MAX };
        let (entries, mut slow_tasks) = (self.workers.list_entries(), Vec::new());
        let next = entries
            .iter()
            .map(|entry| entry.collect_slow_tasks(now, *threshold, &mut slow_tasks))
            .min();
        for (task, run_time) in slow_tasks {
            self.counters.slow.fetch_add(1, Release);
            self.record_metrics(Event::Slow);
            catch_and_log_panic(self.name(), "on_slow_task", || callback(&task, run_time));
        }
        next.unwrap_or(Timestamp::MAX)
    }
}
