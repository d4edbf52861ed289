//! Pending waiters in submission order: those of one limit, or those of all the limits of a pool.

use super::fifo::Fifo;
use super::waiter::Waiter;
use crate::task::{QueueState, TaskRef};

pub(crate) struct PendingSet {
    waiters: Fifo<Waiter>,
    /// The waiters that count towards `max_pending` or `max_waiting`.
    bounded_count: usize,
}

impl PendingSet {
    pub(crate) fn new() -> Self {
        Self { waiters: Fifo::new(QueueState::Pending), bounded_count: 0 }
    }

    pub(crate) fn len(&self) -> usize {
        self.waiters.len()
    }

    pub(crate) fn bounded_count(&self) -> usize {
        self.bounded_count
    }

    pub(crate) fn push(&mut self, waiter: Waiter) {
        self.bounded_count += usize::from(waiter.is_bounded());
        self.waiters.push_back(waiter);
    }

    /// Pops waiters until `promote` changes the state of one, and so returns `true`.
    pub(super) fn pop(&mut self, mut promote: impl FnMut(&Waiter) -> bool) -> Option<Waiter> {
        let waiter = self.waiters.pop(|waiter| promote(&waiter).then_some(waiter))?;
        self.bounded_count -= usize::from(waiter.is_bounded());
        Some(waiter)
    }

    /// Records that a waiter stopped being pending without `pop`.
    pub(crate) fn record_removal(&mut self, waiter: &Waiter) {
        self.bounded_count -= usize::from(waiter.is_bounded());
        self.waiters.record_removal();
        self.waiters.pop_leading_tombstones();
    }

    pub(crate) fn list_tasks(&self) -> Vec<TaskRef> {
        self.waiters.iter().filter_map(Waiter::as_task).cloned().collect()
    }
}
