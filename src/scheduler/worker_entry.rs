//! One worker's running tasks and counters. Other threads lock them only to observe or cancel.

use std::time::Duration;

use crate::info::TaskInfo;
use crate::stats::{Outcome, WorkerInfo, WorkerState};
use crate::task::{Claimed, TaskRef};
use crate::util::sync::Mutex;
use crate::util::time::{LazyTimestamp, Timestamp};

/// Aligned so that workers share no cache line.
#[repr(align(128))]
pub(crate) struct WorkerEntry {
    /// Increases with each spawn.
    id: u64,
    /// The number in the thread's name.
    number: usize,
    activity: Mutex<Activity>,
}

#[derive(Default)]
struct Activity {
    is_ready: bool,
    is_low_priority: bool,
    first_task: Option<TaskRef>,
    /// Several if a task joins another on the same thread. Outermost first.
    running: Vec<RunningTask>,
    last_start_time: Option<LazyTimestamp>,
    completed_count: u64,
    panicked_count: u64,
}

struct RunningTask {
    task: TaskRef,
    start_time: LazyTimestamp,
    has_slot: bool,
    max_concurrency: Option<usize>,
    is_slow: bool,
}

pub(super) struct WorkerCounts {
    pub(super) is_active: bool,
    pub(super) slot_count: usize,
    pub(super) completed_count: u64,
    pub(super) panicked_count: u64,
}

impl WorkerEntry {
    pub(super) fn new(id: u64, number: usize) -> Self {
        Self { id, number, activity: Mutex::default() }
    }

    pub(super) fn id(&self) -> u64 {
        self.id
    }

    pub(super) fn number(&self) -> usize {
        self.number
    }

    pub(crate) fn format_name(&self, pool_name: &str) -> String {
        format!("{pool_name}-{}", self.number)
    }

    pub(crate) fn set_first_task(&self, task: TaskRef) {
        self.activity.lock().first_task = Some(task);
    }

    pub(crate) fn get_first_task(&self) -> Option<TaskRef> {
        self.activity.lock().first_task.clone()
    }

    /// Records that the start hook has returned, and takes the first task.
    pub(crate) fn mark_ready(&self, is_low_priority: bool) -> Option<TaskRef> {
        let mut activity = self.activity.lock();
        (activity.is_ready, activity.is_low_priority) = (true, is_low_priority);
        activity.first_task.take()
    }

    /// Returns `true` unless the task runs inside another.
    #[inline(always)]
    pub(crate) fn start_task(&self, task: &Claimed, start_time: LazyTimestamp) -> bool {
        let (has_slot, task_ref) = (task.source().has_slot(), task.task().clone());
        let max_concurrency = task.limits().last().map(|limit| limit.max_concurrency());
        let mut activity = self.activity.lock();
        activity.last_start_time = Some(start_time);
        activity.running.push(RunningTask {
            task: task_ref,
            start_time,
            has_slot,
            max_concurrency,
            is_slow: false,
        });
        activity.running.len() == 1
    }

    #[inline(always)]
    pub(crate) fn finish_task(&self, outcome: Outcome) {
        let mut activity = self.activity.lock();
        activity.running.pop();
        match outcome {
            Outcome::Panicked => activity.panicked_count += 1,
            _ => activity.completed_count += 1,
        }
    }

    pub(super) fn get_last_start_time(&self) -> Timestamp {
        self.activity.lock().last_start_time.map_or(Timestamp::MIN, LazyTimestamp::to_timestamp)
    }

    pub(crate) fn list_running_tasks(&self) -> Vec<TaskRef> {
        self.activity.lock().running.iter().map(|running| running.task.clone()).collect()
    }

    /// Adds each task that has newly run for `threshold` to `slow_tasks`. Returns when the next will have.
    pub(crate) fn collect_slow_tasks(
        &self,
        now: Timestamp,
        threshold: Duration,
        slow_tasks: &mut Vec<(TaskInfo, Duration)>,
    ) -> Timestamp {
        let mut next_deadline = Timestamp::MAX;
        for running in self.activity.lock().running.iter_mut().filter(|running| !running.is_slow) {
            let start_time = running.start_time.to_timestamp();
            let deadline = start_time.saturating_add(threshold);
            running.is_slow = deadline <= now;
            if running.is_slow {
                slow_tasks.push((running.task.get_info(), now.duration_since(start_time)));
            } else {
                next_deadline = next_deadline.min(deadline);
            }
        }
        next_deadline
    }

    pub(super) fn get_counts(&self) -> WorkerCounts {
        let activity = self.activity.lock();
        WorkerCounts {
            is_active: !activity.running.is_empty(),
            slot_count: activity.running.iter().filter(|running| running.has_slot).count(),
            completed_count: activity.completed_count,
            panicked_count: activity.panicked_count,
        }
    }

    /// `idle_state` is the worker's state if it is ready and has no task.
    pub(super) fn describe(&self, pool_name: &str, idle_state: WorkerState) -> WorkerInfo {
        let activity = self.activity.lock();
        let running = activity.running.last();
        WorkerInfo {
            name: self.format_name(pool_name),
            state: match running {
                Some(_) => WorkerState::Running,
                None if activity.is_ready => idle_state,
                None => WorkerState::New,
            },
            completed: activity.completed_count + activity.panicked_count,
            task: running.map(|running| running.task.get_info()),
            running_for: running
                .map(|running| Timestamp::now().duration_since(running.start_time.to_timestamp())),
            max_concurrency: running.and_then(|running| running.max_concurrency),
            is_slow: running.is_some_and(|running| running.is_slow),
            is_low_priority: activity.is_low_priority,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::super::test_support::create_claimed;
    use super::*;
    use crate::info::Priority;

    #[test]
    fn a_slow_task_is_collected_once_and_not_early() {
        let (entry, mut slow_tasks) = (WorkerEntry::new(0, 1), Vec::new());
        let start_time = LazyTimestamp::now();
        entry.start_task(&create_claimed(0, Priority::Normal), start_time);
        let add_to_start =
            |nanos| start_time.to_timestamp().saturating_add(Duration::from_nanos(nanos));
        let results = [19, 20, 99].map(add_to_start).map(|now| {
            let threshold = Duration::from_nanos(20);
            (entry.collect_slow_tasks(now, threshold, &mut slow_tasks), slow_tasks.len())
        });
        assert_eq!(results, [(add_to_start(20), 0), (Timestamp::MAX, 1), (Timestamp::MAX, 1)]);
    }
}
