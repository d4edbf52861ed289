//! The numbers that the scheduler takes from a `Config`, and the decision to spawn a thread.

use std::time::Duration;

use crate::config::Config;

#[derive(Clone, Copy, Debug)]
pub(crate) struct Limits {
    pub(crate) core_threads: usize,
    pub(crate) max_threads: usize,
    /// Idle threads above this count exit after `keep_alive`.
    pub(crate) min_threads: usize,
    pub(crate) keep_alive: Duration,
    pub(crate) queue_bound: usize,
    pub(crate) is_threads_first: bool,
    pub(crate) max_waiting: usize,
    /// `Some` if the pool's rejection policy is to wait.
    pub(crate) wait_timeout: Option<Duration>,
}

impl Limits {
    pub(crate) fn new(config: &Config) -> Self {
        Self {
            core_threads: config.core_threads,
            max_threads: config.max_threads,
            min_threads: if config.allow_core_timeout { 0 } else { config.core_threads },
            keep_alive: config.keep_alive,
            queue_bound: config.get_queue_bound(),
            is_threads_first: config.grows_threads_first(),
            max_waiting: config.max_waiting,
            wait_timeout: config.rejection.get_wait_timeout(),
        }
    }

    pub(crate) fn get_slot_count(&self) -> usize {
        self.max_threads.saturating_add(self.queue_bound)
    }

    /// Returns the thread count up to which a thread is spawned for a queue that no idle thread serves.
    pub(super) fn get_on_demand_threads(&self) -> usize {
        if self.is_threads_first { self.max_threads } else { self.core_threads.max(1) }
    }

    /// Returns the admitted task count above which a newly admitted task gets its own thread, even if
    /// others are idle. Only queue-first growth does that: below core, and when the queue is full.
    pub(super) fn get_first_task_threshold(&self, thread_count: usize) -> usize {
        if self.is_threads_first || thread_count >= self.max_threads {
            usize::MAX
        } else if thread_count < self.core_threads {
            0
        } else {
            thread_count.saturating_add(self.queue_bound)
        }
    }

    /// Returns `true` if some admitted task has no thread, and growth allows one.
    pub(super) fn needs_thread(&self, thread_count: usize, admitted_count: usize) -> bool {
        admitted_count > thread_count
            && (thread_count < self.get_on_demand_threads()
                || admitted_count > self.get_first_task_threshold(thread_count))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::config::{Growth, Queue};

    fn create_limits(core_threads: usize, growth: Growth) -> Limits {
        let (max_threads, queue) = (4, Queue::Bounded(10));
        Limits::new(&Config { core_threads, max_threads, growth, queue, ..Config::single() })
    }

    #[test]
    fn queue_first_spawns_below_core_and_for_a_full_queue() {
        let limits = create_limits(2, Growth::QueueFirst);
        let thresholds = [0, 1, 2, 3, 4].map(|count| limits.get_first_task_threshold(count));
        assert_eq!(thresholds, [0, 0, 12, 13, usize::MAX]);
        assert!(!limits.needs_thread(2, 5));
        assert!(create_limits(0, Growth::QueueFirst).needs_thread(0, 1));
    }

    #[test]
    fn threads_first_spawns_only_for_a_task_without_a_thread() {
        let limits = create_limits(2, Growth::ThreadsFirst);
        assert_eq!(limits.get_first_task_threshold(0), usize::MAX);
        let needs_thread = [(1, 1), (3, 4), (4, 9)].map(|(t, a)| limits.needs_thread(t, a));
        assert_eq!(needs_thread, [false, true, false]);
    }
}
