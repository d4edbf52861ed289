//! A sequential queue with one FIFO for each priority, and aging so that none starves.

use super::fifo::{Entry, Fifo};
use crate::info::Priority::{self, High, Low, Normal};
use crate::task::QueueState;

/// A non-empty priority is skipped at most this many times in succession, as `Priority` documents.
const MAX_SKIP_COUNT: u8 = 15;

pub(super) struct PriorityQueue<T> {
    /// Both are indexed by priority.
    fifos: [Fifo<T>; 3],
    skip_counts: [u8; 3],
}

impl<T: Entry> PriorityQueue<T> {
    pub(super) fn new(queue_state: QueueState) -> Self {
        Self { fifos: std::array::from_fn(|_| Fifo::new(queue_state)), skip_counts: [0; 3] }
    }

    /// Returns `true` if there is neither a live entry nor a tombstone.
    #[inline]
    pub(super) fn is_empty(&self) -> bool {
        self.fifos.iter().all(Fifo::is_empty)
    }

    #[inline]
    pub(super) fn has_only_normal(&self) -> bool {
        self.fifos[Low as usize].is_empty() && self.fifos[High as usize].is_empty()
    }

    #[inline]
    pub(super) fn get_fifo_mut(&mut self, priority: Priority) -> &mut Fifo<T> {
        &mut self.fifos[priority as usize]
    }

    #[inline]
    pub(super) fn push(&mut self, entry: T) {
        self.get_fifo_mut(entry.priority()).push_back(entry);
    }

    /// Pops entries until `take` changes the state of one, and so returns `Some`.
    #[inline]
    pub(super) fn pop<R>(&mut self, mut take: impl FnMut(T) -> Option<R>) -> Option<R> {
        if self.has_only_normal() {
            self.skip_counts = [0; 3];
            return self.get_fifo_mut(Normal).pop(take);
        }
        loop {
            let priority = self.select_priority()?;
            if let Some(taken) = self.get_fifo_mut(priority).pop(&mut take) {
                for (fifo, skip_count) in self.fifos.iter().zip(&mut self.skip_counts) {
                    *skip_count =
                        if fifo.has_live_entry() { skip_count.saturating_add(1) } else { 0 };
                }
                self.skip_counts[priority as usize] = 0;
                return Some(taken);
            }
            self.skip_counts[priority as usize] = 0;
        }
    }

    #[inline]
    fn select_priority(&self) -> Option<Priority> {
        match self.skip_counts {
            [low, _, _] if low >= MAX_SKIP_COUNT => Some(Low),
            [_, normal, _] if normal >= MAX_SKIP_COUNT => Some(Normal),
            // Both would be due at the next pop, so one goes now.
            [low, normal, _] if [low, normal] == [MAX_SKIP_COUNT - 1; 2] => Some(Normal),
            _ => [High, Normal, Low].into_iter().find(|&p| !self.fifos[p as usize].is_empty()),
        }
    }

    /// See [`Fifo::remove_first`]. It does not age the other priorities.
    pub(super) fn remove_first<R>(
        &mut self,
        priority: Priority,
        take: impl FnMut(&T) -> Option<R>,
    ) -> Option<R> {
        let taken = self.get_fifo_mut(priority).remove_first(take);
        self.reset_skip_count_if_empty(priority);
        taken
    }

    pub(super) fn record_removal(&mut self, priority: Priority) {
        self.get_fifo_mut(priority).record_removal();
        self.reset_skip_count_if_empty(priority);
    }

    fn reset_skip_count_if_empty(&mut self, priority: Priority) {
        if self.get_fifo_mut(priority).is_empty() {
            self.skip_counts[priority as usize] = 0;
        }
    }

    /// Iterates over the live entries by descending priority, then in order.
    pub(super) fn iter(&self) -> impl Iterator<Item = &T> {
        self.fifos.iter().rev().flat_map(Fifo::iter)
    }
}

#[cfg(test)]
mod tests {
    use super::super::test_support::{claim_task, create_task};
    use super::*;

    #[test]
    fn a_priority_with_only_tombstones_does_not_age() {
        let mut queue = PriorityQueue::new(QueueState::Queued);
        let create = |priority| create_task(0, priority, QueueState::Queued);
        let removed = create(Low);
        [create(Low), removed.clone()].into_iter().for_each(|task| queue.push(task));
        claim_task(&removed);
        queue.record_removal(Low);
        let mut push_and_pop = |priorities: &[Priority]| {
            priorities.iter().for_each(|&priority| queue.push(create(priority)));
            queue.pop(|task| task.queue_state().map(|_| task.priority()))
        };
        assert_eq!(push_and_pop(&[]), Some(Low));
        (0..MAX_SKIP_COUNT).for_each(|_| assert_eq!(push_and_pop(&[High]), Some(High)));
        assert_eq!(push_and_pop(&[Low, High]), Some(High));
    }

    #[test]
    fn every_priority_is_popped_once_in_sixteen_and_high_otherwise() {
        let mut queue = PriorityQueue::new(QueueState::Queued);
        for priority in [[Low; 99], [Normal; 99], [High; 99]].concat() {
            queue.push(create_task(0, priority, QueueState::Queued));
        }
        let order: Vec<_> = (0..99).flat_map(|_| queue.pop(|task| Some(task.priority()))).collect();
        assert_eq!((order[0], queue.iter().count()), (High, 198));
        for window in order.windows(16) {
            let count = |priority| window.iter().filter(|&&popped| popped == priority).count();
            assert_eq!([Low, Normal, High].map(count), [1, 1, 14]);
        }
    }
}
