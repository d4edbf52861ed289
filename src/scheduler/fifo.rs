//! A sequential FIFO with removal in amortized constant time.
//!
//! An entry is removed by changing its own state, for example by claiming its task, and then calling
//! `record_removal`. It stays as a tombstone until it is popped or tombstones are the majority.

use std::collections::VecDeque;

use crate::info::Priority;
use crate::task::{QueueState, TaskRef};

/// The entries that a drained buffer keeps memory for.
pub(crate) const RETAINED_CAPACITY: usize = 64;

pub(crate) trait Entry {
    /// Returns `false` if the entry is a tombstone in a queue of tasks in `queue_state`.
    fn is_live(&self, queue_state: QueueState) -> bool;

    fn priority(&self) -> Priority;
}

impl Entry for TaskRef {
    #[inline]
    fn is_live(&self, queue_state: QueueState) -> bool {
        self.queue_state() == Some(queue_state)
    }

    #[inline]
    fn priority(&self) -> Priority {
        self.priority()
    }
}

pub(super) struct Fifo<T> {
    entries: VecDeque<T>,
    /// Negative if a tombstone was popped before its removal was recorded.
    tombstone_count: isize,
    queue_state: QueueState,
}

impl<T: Entry> Fifo<T> {
    pub(super) fn new(queue_state: QueueState) -> Self {
        Self { entries: VecDeque::new(), tombstone_count: 0, queue_state }
    }

    /// Returns the number of entries whose removal has not been recorded.
    #[inline]
    pub(super) fn len(&self) -> usize {
        self.entries.len().saturating_add_signed(-self.tombstone_count)
    }

    #[inline]
    pub(super) fn has_live_entry(&self) -> bool {
        self.entries.len() as isize > self.tombstone_count
    }

    /// Returns `true` if there is neither a live entry nor a tombstone.
    #[inline]
    pub(super) fn is_empty(&self) -> bool {
        self.entries.is_empty()
    }

    #[inline]
    pub(super) fn push_back(&mut self, entry: T) {
        self.entries.push_back(entry);
    }

    pub(super) fn push_front(&mut self, entry: T) {
        self.entries.push_front(entry);
    }

    /// Pops a live entry or a tombstone. For a tombstone, the caller calls `record_popped_tombstone`.
    #[inline]
    pub(super) fn pop_entry(&mut self) -> Option<T> {
        if self.entries.len() == 1 {
            self.shrink_buffer();
        }
        self.entries.pop_front()
    }

    pub(super) fn record_popped_tombstone(&mut self) {
        self.tombstone_count -= 1;
    }

    /// Pops entries until `take` changes the state of one, and so returns `Some`.
    #[inline]
    pub(super) fn pop<R>(&mut self, mut take: impl FnMut(T) -> Option<R>) -> Option<R> {
        loop {
            match take(self.pop_entry()?) {
                None => self.record_popped_tombstone(),
                taken => return taken,
            }
        }
    }

    /// Removes the first live entry whose state `take` changes, and the tombstones before it, so that
    /// no call scans those again.
    pub(super) fn remove_first<R>(&mut self, mut take: impl FnMut(&T) -> Option<R>) -> Option<R> {
        let (mut skipped, mut taken) = (Vec::new(), None);
        while taken.is_none()
            && let Some(entry) = self.pop_entry()
        {
            if entry.is_live(self.queue_state) {
                taken = take(&entry);
                skipped.extend(taken.is_none().then_some(entry));
            } else {
                self.record_popped_tombstone();
            }
        }
        skipped.into_iter().rev().for_each(|entry| self.push_front(entry));
        self.pop_leading_tombstones();
        taken
    }

    #[inline]
    pub(super) fn pop_leading_tombstones(&mut self) {
        while self.tombstone_count > 0
            && self.entries.pop_front_if(|entry| !entry.is_live(self.queue_state)).is_some()
        {
            self.record_popped_tombstone();
        }
    }

    pub(super) fn record_removal(&mut self) {
        self.tombstone_count += 1;
        let entry_count = self.entries.len();
        if 2 * self.tombstone_count > entry_count as isize {
            self.entries.retain(|entry| entry.is_live(self.queue_state));
            self.tombstone_count -= (entry_count - self.entries.len()) as isize;
            self.shrink_buffer();
        }
    }

    pub(super) fn iter(&self) -> impl Iterator<Item = &T> {
        self.entries.iter().filter(|entry| entry.is_live(self.queue_state))
    }

    #[inline]
    fn shrink_buffer(&mut self) {
        let required_capacity = self.entries.len().max(RETAINED_CAPACITY);
        if self.entries.capacity() > 8 * required_capacity {
            self.entries.shrink_to(2 * required_capacity);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::super::test_support::{claim_task, create_task, get_number};
    use super::*;

    #[test]
    fn tombstones_are_compacted_behind_a_live_entry() {
        let mut fifo = Fifo::new(QueueState::Queued);
        let create = |number| create_task(number, Priority::Normal, QueueState::Queued);
        let tasks: Vec<_> = (0..10_000).map(create).collect();
        tasks.iter().for_each(|task| fifo.push_back(task.clone()));
        for task in &tasks[1..] {
            claim_task(task);
            fifo.record_removal();
            assert!(fifo.entries.len() <= 2 * fifo.len());
        }
        assert_eq!(fifo.iter().map(get_number).collect::<Vec<_>>(), [0]);
        assert!(fifo.entries.capacity() <= 8 * RETAINED_CAPACITY);
    }

    #[test]
    fn a_removal_may_be_recorded_after_its_tombstone_was_popped() {
        let mut fifo = Fifo::new(QueueState::Queued);
        fifo.push_back(create_task(0, Priority::Normal, QueueState::Queued));
        assert_eq!((fifo.pop(|_| None::<()>), fifo.len()), (None, 1));
        fifo.record_removal();
        assert_eq!((fifo.len(), fifo.tombstone_count), (0, 0));
    }
}
