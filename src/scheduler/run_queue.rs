//! The admitted tasks that have not started: a lock-free ring in front of a locked backlog.
//!
//! The ring holds only `Normal` tasks, and all of them start before any task in the backlog. So it is
//! closed while the backlog is not empty, and drained while the backlog has another priority.

use crossbeam_utils::CachePadded;

use super::priority_queue::PriorityQueue;
use super::ring::Ring;
use crate::info::Priority;
use crate::task::{Claimed, QueueState, TaskKind, TaskRef};
use crate::util::sync::Mutex;
use crate::util::sync::atomic::AtomicBool;
use crate::util::sync::atomic::Ordering::{Acquire, Release};

/// Pushes take the backlog's lock once this many tasks are queued. It exceeds the capacity of the
/// `io()` preset, and takes 48 KiB.
const RING_CAPACITY: usize = if cfg!(any(offramp_loom, offramp_shuttle)) { 2 } else { 2048 };

type Backlog = PriorityQueue<TaskRef>;

pub(crate) struct RunQueue {
    ring: Ring<TaskRef, RING_CAPACITY>,
    /// Set before a task enters the backlog, and cleared only when the ring is empty too. So a thread
    /// that reads the ring and then this flag cannot miss a task that moves between the two.
    may_have_backlog: CachePadded<AtomicBool>,
    backlog: CachePadded<Mutex<Backlog>>,
}

#[inline(always)]
fn claim_queued(task: TaskRef) -> Option<Claimed> {
    Claimed::claim(task, |state| state == QueueState::Queued)
}

impl RunQueue {
    pub(crate) fn new() -> Self {
        Self {
            ring: Ring::new(),
            may_have_backlog: AtomicBool::new(false).into(),
            backlog: Mutex::new(PriorityQueue::new(QueueState::Queued)).into(),
        }
    }

    #[inline(always)]
    pub(crate) fn push(&self, task: TaskRef) {
        let result =
            if task.priority() == Priority::Normal { self.ring.push(task) } else { Err(task) };
        result.unwrap_or_else(|task| self.push_backlog(task));
    }

    fn push_backlog(&self, task: TaskRef) {
        if task.priority() != Priority::Normal {
            return self.with_all_tasks(|backlog| backlog.push(task));
        }
        let mut backlog = self.backlog.lock();
        self.set_backlog_flag(true);
        self.ring.close();
        backlog.push(task);
    }

    /// Claims the next task, if `may_pop` returns `true` after that task's push.
    #[inline(always)]
    pub(crate) fn pop_if(&self, may_pop: impl Fn() -> bool + Copy) -> Option<Claimed> {
        while let Some(task) = self.ring.pop_if(may_pop) {
            match claim_queued(task) {
                None => self.record_popped_tombstone(),
                claimed => return claimed,
            }
        }
        self.may_have_backlog.load(Acquire).then(|| self.pop_backlog(may_pop))?
    }

    #[cold]
    fn record_popped_tombstone(&self) {
        self.backlog.lock().get_fifo_mut(Priority::Normal).record_popped_tombstone();
    }

    fn pop_backlog(&self, may_pop: impl Fn() -> bool) -> Option<Claimed> {
        self.with_all_tasks(|backlog| {
            let task = may_pop().then(|| backlog.pop(claim_queued))??;
            if task.task().priority() == Priority::Normal && backlog.has_only_normal() {
                let fifo = backlog.get_fifo_mut(Priority::Normal);
                // Not the whole ring, because each task of another priority drains it again.
                for _ in 0..RING_CAPACITY.div_ceil(32) {
                    let Some(next) = fifo.pop_entry() else { break };
                    if let Err(next) = self.ring.push_while_closed(next) {
                        fifo.push_front(next);
                        break;
                    }
                }
            }
            Some(task)
        })
    }

    /// Returns `true` only if a task is queued and none has another priority than `Normal`.
    #[inline]
    pub(crate) fn has_only_normal_tasks(&self) -> bool {
        self.ring.can_pop()
    }

    /// Returns `true` if `pop_if` may succeed. It never locks.
    #[inline]
    pub(crate) fn may_have_task(&self) -> bool {
        self.ring.can_pop() || self.may_have_backlog.load(Acquire)
    }

    /// Returns `false` for a tombstone. A push that has not returned may hide later ones.
    #[inline]
    pub(crate) fn is_empty(&self) -> bool {
        !self.ring.can_pop()
            && (!self.may_have_backlog.load(Acquire) || self.with_all_tasks(|b| b.is_empty()))
    }

    /// Records that a queued task was claimed without `pop_if`.
    pub(crate) fn record_removal(&self, priority: Priority) {
        self.with_all_tasks(|backlog| backlog.record_removal(priority));
    }

    /// Claims the oldest task of the lowest priority up to `max_priority`. Only the last
    /// `eligible_count` tasks are considered: a thread is available for each of the others.
    pub(crate) fn evict(&self, max_priority: Priority, eligible_count: usize) -> Option<Claimed> {
        self.with_all_tasks(|backlog| {
            let mut eligible_count = eligible_count;
            let priorities = [Priority::Low, Priority::Normal, Priority::High];
            for priority in priorities.into_iter().filter(|&priority| priority <= max_priority) {
                let task_count = backlog.get_fifo_mut(priority).len();
                let mut skip_count = task_count.saturating_sub(eligible_count);
                let victim = backlog.remove_first(priority, |task| {
                    let is_eligible = skip_count == 0 && task.kind() != TaskKind::Adapter;
                    skip_count = skip_count.saturating_sub(1);
                    is_eligible.then(|| claim_queued(task.clone()))?
                });
                if victim.is_some() {
                    return victim;
                }
                eligible_count = eligible_count.saturating_sub(task_count);
            }
            None
        })
    }

    /// Claims all tasks in starting order. One of `waiters` is queued before each start.
    pub(crate) fn drain(&self, waiters: Vec<TaskRef>) -> Vec<Claimed> {
        self.with_all_tasks(|backlog| {
            let mut tasks = Vec::new();
            for waiter in waiters {
                backlog.push(waiter);
                tasks.extend(backlog.pop(claim_queued));
            }
            tasks.extend(std::iter::from_fn(|| backlog.pop(claim_queued)));
            tasks
        })
    }

    /// Visits at most `count + 1` tasks, however many are queued.
    pub(crate) fn has_more_tasks_than(&self, count: usize) -> bool {
        self.with_all_tasks(|backlog| backlog.iter().nth(count).is_some())
    }

    /// Returns the tasks by descending priority, then in order.
    pub(crate) fn list_tasks(&self) -> Vec<TaskRef> {
        self.with_all_tasks(|backlog| backlog.iter().cloned().collect())
    }

    /// Moves the ring to the front of the backlog, and calls `operation` on the whole queue.
    fn with_all_tasks<R>(&self, operation: impl FnOnce(&mut Backlog) -> R) -> R {
        let mut backlog = self.backlog.lock();
        self.set_backlog_flag(true);
        let fifo = backlog.get_fifo_mut(Priority::Normal);
        self.ring.drain().for_each(|task| fifo.push_front(task));
        let output = operation(&mut backlog);
        if backlog.is_empty() {
            self.set_backlog_flag(self.ring.can_pop());
            self.ring.open();
        }
        output
    }

    /// Idle workers read the flag, so it is written only to change it. The caller holds the lock.
    #[inline]
    fn set_backlog_flag(&self, value: bool) {
        if self.may_have_backlog.load(Acquire) != value {
            self.may_have_backlog.store(value, Release);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::super::test_support::{claim_task, create_task, get_number};
    use super::*;

    fn push_task(queue: &RunQueue, number: usize, priority: Priority) -> TaskRef {
        let task = create_task(number, priority, QueueState::Queued);
        queue.push(task.clone());
        task
    }

    fn pop_numbers(queue: &RunQueue, count: usize) -> Vec<usize> {
        (0..count)
            .map_while(|_| queue.pop_if(|| true))
            .map(|task| get_number(task.task()))
            .collect()
    }

    #[test]
    fn order_is_kept_while_tasks_move_between_ring_and_backlog() {
        let (queue, mut popped) = (RunQueue::new(), Vec::new());
        for number in 0..8 * RING_CAPACITY {
            push_task(&queue, number, Priority::Normal);
            popped.extend(pop_numbers(&queue, number % 2));
        }
        popped.extend(pop_numbers(&queue, usize::MAX));
        assert!(popped.into_iter().eq(0..8 * RING_CAPACITY) && queue.is_empty());
    }

    #[test]
    fn a_high_task_overtakes_the_ring_and_a_removed_task_is_skipped() {
        let queue = RunQueue::new();
        let tasks = [0, 1, 2].map(|number| push_task(&queue, number, Priority::Normal));
        push_task(&queue, 3, Priority::High);
        claim_task(&tasks[1]);
        queue.record_removal(Priority::Normal);
        assert_eq!([2, 3].map(|count| queue.has_more_tasks_than(count)), [true, false]);
        assert!(queue.pop_if(|| false).is_none());
        assert_eq!(pop_numbers(&queue, 9), [3, 0, 2]);
    }

    #[test]
    fn evict_skips_higher_priorities_and_tasks_with_an_available_thread() {
        let queue = RunQueue::new();
        (0..3).for_each(|number| _ = push_task(&queue, number, Priority::Normal));
        let evict = |priority, count| queue.evict(priority, count).map(|t| get_number(t.task()));
        assert_eq!([evict(Priority::Low, 3), evict(Priority::High, 0)], [None, None]);
        assert_eq!(evict(Priority::Normal, 2), Some(1));
    }
}
