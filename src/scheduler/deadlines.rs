//! Unstarted tasks, ordered by a timestamp. The entry of a claimed task is a tombstone.

use std::cmp::Ordering;
use std::collections::BinaryHeap;

use super::fifo::RETAINED_CAPACITY;
use crate::task::{QueueState, TaskRef};
use crate::util::sync::Mutex;
use crate::util::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use crate::util::time::Timestamp;

struct Entry<V> {
    time: Timestamp,
    task: TaskRef,
    value: V,
}

impl<V> Entry<V> {
    fn is_live(&self) -> bool {
        self.task.queue_state().is_some_and(QueueState::is_in_pool)
    }
}

impl<V> Ord for Entry<V> {
    fn cmp(&self, other: &Self) -> Ordering {
        other.time.cmp(&self.time)
    }
}

impl<V> PartialOrd for Entry<V> {
    fn partial_cmp(&self, other: &Self) -> Option<Ordering> {
        Some(self.cmp(other))
    }
}

impl<V> PartialEq for Entry<V> {
    fn eq(&self, other: &Self) -> bool {
        self.time == other.time
    }
}

impl<V> Eq for Entry<V> {}

pub(crate) struct Deadlines<V> {
    heap: crossbeam_utils::CachePadded<Mutex<BinaryHeap<Entry<V>>>>,
    /// The removals since the last compaction, and the count at which to consider the next.
    removal_count: AtomicUsize,
    check_threshold: AtomicUsize,
}

impl<V> Deadlines<V> {
    pub(crate) fn new() -> Self {
        Self {
            heap: Mutex::new(BinaryHeap::new()).into(),
            removal_count: AtomicUsize::new(0),
            check_threshold: AtomicUsize::new(0),
        }
    }

    pub(crate) fn insert(&self, time: Timestamp, task: TaskRef, value: V) {
        self.heap.lock().push(Entry { time, task, value });
    }

    /// Records that a task was claimed. It locks only when tombstones may be the majority. A task can
    /// have two entries, hence a quarter of the length.
    pub(crate) fn record_removal(&self) {
        let removal_count = self.removal_count.fetch_add(1, Relaxed) + 1;
        if removal_count <= self.check_threshold.load(Relaxed).max(RETAINED_CAPACITY / 2) {
            return;
        }
        let mut heap = self.heap.lock();
        if removal_count > heap.len() / 4 {
            self.removal_count.store(0, Relaxed);
            heap.retain(Entry::is_live);
        }
        self.finish_removal(&mut heap);
    }

    /// Pops the earliest live entry if its time is at most `cutoff`. Otherwise returns its time.
    pub(crate) fn pop_until(&self, cutoff: Timestamp) -> Result<(TaskRef, V), Timestamp> {
        let mut heap = self.heap.lock();
        let time = self.pop_leading_tombstones(&mut heap);
        (time <= cutoff).then(|| heap.pop()).flatten().map(|e| (e.task, e.value)).ok_or(time)
    }

    pub(super) fn get_earliest_time(&self) -> Timestamp {
        self.pop_leading_tombstones(&mut self.heap.lock())
    }

    /// Returns the time of the first live entry.
    fn pop_leading_tombstones(&self, heap: &mut BinaryHeap<Entry<V>>) -> Timestamp {
        while heap.peek().is_some_and(|entry| !entry.is_live()) {
            heap.pop();
        }
        self.finish_removal(heap);
        heap.peek().map_or(Timestamp::MAX, |entry| entry.time)
    }

    pub(crate) fn clear(&self) {
        *self.heap.lock() = BinaryHeap::new();
    }

    fn finish_removal(&self, heap: &mut BinaryHeap<Entry<V>>) {
        self.check_threshold.store(heap.len() / 4, Relaxed);
        let required_capacity = 2 * heap.len().max(RETAINED_CAPACITY);
        if heap.capacity() > 2 * required_capacity {
            heap.shrink_to(required_capacity);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::super::test_support::{claim_task, create_task};
    use super::*;
    use crate::info::Priority;

    fn insert_task(deadlines: &Deadlines<u64>, nanos: u64) -> TaskRef {
        let task = create_task(0, Priority::Normal, QueueState::Queued);
        deadlines.insert(Timestamp::from_nanos(nanos), task.clone(), nanos);
        task
    }

    #[test]
    fn only_due_entries_of_unclaimed_tasks_are_popped() {
        let deadlines = Deadlines::new();
        claim_task(&[30, 20, 10].map(|nanos| insert_task(&deadlines, nanos))[2]);
        let pop = || deadlines.pop_until(Timestamp::from_nanos(20)).map(|(_, value)| value);
        assert_eq!([pop(), pop()], [Ok(20), Err(Timestamp::from_nanos(30))]);
    }

    #[test]
    fn tombstones_are_compacted_behind_a_live_entry() {
        let deadlines = Deadlines::new();
        let tasks: Vec<_> = (0..10_000).map(|nanos| insert_task(&deadlines, nanos)).collect();
        for task in &tasks[1..] {
            claim_task(task);
            deadlines.record_removal();
        }
        assert!((1..RETAINED_CAPACITY).contains(&deadlines.heap.lock().len()));
    }
}
