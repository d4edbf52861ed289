//! One concurrency limit: its in-flight count, its pending waiters, and the threads that join them.

use std::collections::HashSet;
use std::mem;
use std::sync::Arc;

use super::pending::PendingSet;
use super::waiter::Waiter;
use crate::stats::LimitStats;
use crate::task::{QueueState, TaskRef};
use crate::util::parker::Parker;

/// Sequential. Nothing is pending unless `in_flight_count` equals `max_concurrency`.
pub(crate) struct ConcurrencyLimit {
    max_concurrency: usize,
    /// Tasks and permits.
    in_flight_count: usize,
    /// The in-flight tasks, and some finished ones. Only `plan_join` reads it.
    in_flight_tasks: Vec<TaskRef>,
    pending: PendingSet,
    joiners: Vec<Joiner>,
}

/// A thread that is parked until `target` is no longer pending.
struct Joiner {
    target: TaskRef,
    blocked_tasks: Vec<TaskRef>,
    parker: Arc<Parker>,
}

/// What a thread that joins a pending task must do next.
pub(crate) enum JoinAction {
    RunPredecessor(TaskRef),
    /// Park, until the limit changes.
    Park(Arc<Parker>),
    Retry,
    Deadlock,
}

impl ConcurrencyLimit {
    pub(crate) fn new(max_concurrency: usize) -> Self {
        let (in_flight_tasks, joiners) = Default::default();
        Self {
            max_concurrency,
            in_flight_count: 0,
            in_flight_tasks,
            pending: PendingSet::new(),
            joiners,
        }
    }

    pub(crate) fn get_stats(&self) -> LimitStats {
        LimitStats { in_flight: self.in_flight_count, pending: self.pending.len() }
    }

    pub(crate) fn try_acquire(&mut self) -> bool {
        let is_available = self.in_flight_count < self.max_concurrency;
        self.in_flight_count += usize::from(is_available);
        is_available
    }

    /// Records the task that an acquired unit belongs to.
    pub(crate) fn record_in_flight(&mut self, task: &TaskRef) {
        if self.in_flight_tasks.len() >= 2 * self.in_flight_count {
            self.in_flight_tasks.retain(|task| !task.is_finished());
        }
        self.in_flight_tasks.push(task.clone());
    }

    pub(crate) fn pending_mut(&mut self) -> &mut PendingSet {
        &mut self.pending
    }

    /// Passes a unit to the first pending waiter for which `promote` returns `true`, or else frees it.
    pub(crate) fn release(&mut self, promote: impl FnMut(&Waiter) -> bool) -> Option<Waiter> {
        let promoted = self.pending.pop(promote);
        match &promoted {
            Some(Waiter::Task(task)) => self.record_in_flight(task),
            Some(Waiter::Reservation(_)) => {}
            None => self.in_flight_count -= 1,
        }
        if self.in_flight_count == 0 {
            self.in_flight_tasks = Vec::new();
        }
        promoted
    }

    /// Returns the threads that must call `plan_join` again.
    pub(crate) fn take_joiners(&mut self) -> impl Iterator<Item = Arc<Parker>> + use<> {
        mem::take(&mut self.joiners).into_iter().map(|joiner| joiner.parker)
    }

    /// Plans a join of `target` by a thread that is running `blocked_tasks`.
    pub(crate) fn plan_join(
        &mut self,
        target: &TaskRef,
        blocked_tasks: Vec<TaskRef>,
        can_run: impl Fn(&TaskRef) -> bool,
    ) -> JoinAction {
        let is_pending = |task: &TaskRef| task.queue_state() == Some(QueueState::Pending);
        if !is_pending(target) {
            return JoinAction::Retry;
        }
        if let Some(predecessor) = self.in_flight_tasks.iter().find(|task| can_run(task)) {
            return JoinAction::RunPredecessor(predecessor.clone());
        }
        let other_joiners = self.joiners.iter().filter(|joiner| is_pending(&joiner.target));
        let blocked = other_joiners.flat_map(|joiner| &joiner.blocked_tasks).chain(&blocked_tasks);
        let blocked_ids: HashSet<_> = blocked.map(|task| task.id()).collect();
        let is_blocked = |task: &&TaskRef| blocked_ids.contains(&task.id());
        if self.in_flight_tasks.iter().filter(is_blocked).count() >= self.max_concurrency {
            return JoinAction::Deadlock;
        }
        let parker = Arc::new(Parker::default());
        self.joiners.push(Joiner { target: target.clone(), blocked_tasks, parker: parker.clone() });
        JoinAction::Park(parker)
    }
}

#[cfg(test)]
mod tests {
    use super::super::test_support::{create_task, get_number};
    use super::*;
    use crate::info::Priority;

    fn push_pending(limit: &mut ConcurrencyLimit, number: usize, priority: Priority) -> TaskRef {
        let task = create_task(number, priority, QueueState::Pending);
        limit.pending_mut().push(Waiter::Task(task.clone()));
        task
    }

    #[test]
    fn a_released_unit_passes_on_in_submission_order() {
        let mut limit = ConcurrencyLimit::new(1);
        assert_eq!([limit.try_acquire(), limit.try_acquire()], [true, false]);
        push_pending(&mut limit, 0, Priority::Low);
        push_pending(&mut limit, 1, Priority::High);
        assert_eq!(limit.get_stats(), LimitStats { in_flight: 1, pending: 2 });
        let order = [(); 3].map(|()| limit.release(|_| true)?.as_task().map(get_number));
        assert_eq!((order, limit.get_stats()), ([Some(0), Some(1), None], LimitStats::default()));
    }

    #[test]
    fn a_join_deadlocks_only_if_every_in_flight_task_joins() {
        let mut limit = ConcurrencyLimit::new(2);
        let in_flight =
            [0, 1].map(|number| create_task(number, Priority::Normal, QueueState::Queued));
        for task in &in_flight {
            assert!(limit.try_acquire());
            limit.record_in_flight(task);
        }
        let target = push_pending(&mut limit, 2, Priority::Normal);
        let actions = in_flight.map(|task| limit.plan_join(&target, vec![task], |_| false));
        assert!(matches!(actions, [JoinAction::Park(_), JoinAction::Deadlock]));
    }
}
