//! The model of the run queue and of the wait queue.

use std::cmp::Reverse;

use offramp::Priority;

/// A task or a reservation.
#[derive(Clone, Copy)]
pub struct Entry {
    pub id: usize,
    pub priority: Priority,
    pub is_task: bool,
}

/// A priority queue that skips a non-empty priority at most 15 consecutive times.
#[derive(Default)]
pub struct AgingQueue {
    entries: Vec<Entry>,
    /// The number of consecutive pops that skipped a `Low` and a `Normal` entry.
    skip_counts: [usize; 2],
}

impl AgingQueue {
    /// In order of arrival.
    pub fn entries(&self) -> &[Entry] {
        &self.entries
    }

    pub fn push(&mut self, entry: Entry) {
        self.entries.push(entry);
    }

    fn find_oldest(&self, priority: Priority) -> Option<usize> {
        self.entries.iter().position(|entry| entry.priority == priority)
    }

    pub fn pop(&mut self) -> Option<Entry> {
        let index = match self.skip_counts {
            [15, _] => self.find_oldest(Priority::Low),
            [_, 15] | [14, 14] => self.find_oldest(Priority::Normal),
            _ => (0..self.entries.len()).min_by_key(|&index| Reverse(self.entries[index].priority)),
        };
        let entry = self.entries.remove(index?);
        self.update_skip_counts(
            |priority, count| if priority == entry.priority { 0 } else { count + 1 },
        );
        Some(entry)
    }

    pub fn remove(&mut self, id: usize) {
        self.entries.retain(|entry| entry.id != id);
        self.update_skip_counts(|_, count| count);
    }

    /// The count of a priority with no entries is reset.
    fn update_skip_counts(&mut self, next: impl Fn(Priority, usize) -> usize) {
        for (level, priority) in [Priority::Low, Priority::Normal].into_iter().enumerate() {
            self.skip_counts[level] =
                self.find_oldest(priority).map_or(0, |_| next(priority, self.skip_counts[level]));
        }
    }
}
