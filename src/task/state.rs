//! A task's state word.
//!
//! Starting, aborting, expiring and evicting a task all begin with [`State::claim`]. One caller
//! succeeds, owns the closure, and must finish the task, so a handle resolves exactly once.

use crate::util::sync::atomic::AtomicU16;
use crate::util::sync::atomic::Ordering::{AcqRel, Acquire};

/// Where an unclaimed task is.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
// A whole word, because copying a padded `Claimed` stalls on store forwarding.
#[repr(usize)]
pub(crate) enum QueueState {
    /// In a `Job`, or not yet submitted.
    Unowned = 1,
    /// Behind a concurrency limit.
    Pending,
    /// In the wait queue.
    Waiting,
    /// In the run queue, with a slot.
    Queued,
    /// The first task of a starting thread, with a slot.
    Assigned,
}

impl QueueState {
    #[inline]
    pub(crate) fn has_slot(self) -> bool {
        matches!(self, Self::Queued | Self::Assigned)
    }

    pub(crate) fn is_in_pool(self) -> bool {
        self != Self::Unowned
    }
}

/// Holds a [`QueueState`], or 0 if the task is claimed.
const QUEUE_STATE_MASK: u16 = 0b111;
/// The task has had a slot.
const ADMITTED: u16 = 1 << 3;
/// The cancel flag.
const CANCELLED: u16 = 1 << 4;
/// The output is stored. Whoever sets the second of this and `DETACHED` drops it.
const OUTPUT_STORED: u16 = 1 << 5;
const DETACHED: u16 = 1 << 6;
/// The handle may take the output.
const FINISHED: u16 = 1 << 7;
/// The handle has stored a waker.
const HAS_WAKER: u16 = 1 << 8;
/// Some thread has used the task's mutex to access its parts or its waker.
const WAS_LOCKED: u16 = 1 << 9;

/// A value of the state word.
#[derive(Clone, Copy)]
pub(crate) struct Snapshot(u16);

impl Snapshot {
    /// Returns `None` if the task is claimed.
    #[inline]
    pub(crate) fn queue_state(self) -> Option<QueueState> {
        match self.0 & QUEUE_STATE_MASK {
            1 => Some(QueueState::Unowned),
            2 => Some(QueueState::Pending),
            3 => Some(QueueState::Waiting),
            4 => Some(QueueState::Queued),
            5 => Some(QueueState::Assigned),
            _ => None,
        }
    }

    #[inline]
    pub(crate) fn is_admitted(self) -> bool {
        self.0 & ADMITTED != 0
    }

    #[inline]
    pub(crate) fn is_cancelled(self) -> bool {
        self.0 & CANCELLED != 0
    }

    #[inline]
    pub(super) fn has_output(self) -> bool {
        self.0 & OUTPUT_STORED != 0
    }

    #[inline]
    pub(super) fn is_detached(self) -> bool {
        self.0 & DETACHED != 0
    }

    #[inline]
    pub(crate) fn is_finished(self) -> bool {
        self.0 & FINISHED != 0
    }

    #[inline]
    pub(crate) fn has_waker(self) -> bool {
        self.0 & HAS_WAKER != 0
    }

    #[inline]
    pub(super) fn was_locked(self) -> bool {
        self.0 & WAS_LOCKED != 0
    }
}

/// Every transition is one `AcqRel` operation, and returns the previous state.
pub(crate) struct State(AtomicU16);

impl State {
    /// A new task is claimed by its submitter.
    #[inline]
    pub(super) fn new() -> Self {
        Self(AtomicU16::new(0))
    }

    #[inline]
    pub(crate) fn load(&self) -> Snapshot {
        Snapshot(self.0.load(Acquire))
    }

    /// Claims the task if it is unclaimed and `filter` accepts its queue state.
    #[inline]
    pub(super) fn claim(&self, filter: impl Fn(QueueState) -> bool) -> Option<Snapshot> {
        self.replace_queue_state(filter, 0)
    }

    /// Reverts a claim.
    #[inline]
    pub(super) fn unclaim(&self, queue_state: QueueState) {
        let admitted = if queue_state.has_slot() { ADMITTED } else { 0 };
        let previous = self.set_bits(queue_state as u16 | admitted);
        debug_assert_eq!(previous.queue_state(), None);
    }

    /// Moves an unclaimed task. Returns `false` if it is not in `from`.
    pub(crate) fn transfer(&self, from: QueueState, to: QueueState) -> bool {
        self.replace_queue_state(|state| state == from, to as u16).is_some()
    }

    /// Moves a waiting task to the run queue.
    #[inline]
    pub(crate) fn admit(&self) -> Option<Snapshot> {
        let bits = QueueState::Queued as u16 | ADMITTED;
        self.replace_queue_state(|state| state == QueueState::Waiting, bits)
    }

    pub(super) fn set_cancelled(&self) -> Snapshot {
        self.set_bits(CANCELLED)
    }

    #[inline]
    pub(super) fn set_output_stored(&self) -> Snapshot {
        self.set_bits(OUTPUT_STORED)
    }

    #[inline]
    pub(super) fn set_detached(&self) -> Snapshot {
        self.set_bits(DETACHED)
    }

    #[inline]
    pub(super) fn set_finished(&self) -> Snapshot {
        self.set_bits(FINISHED)
    }

    #[inline]
    pub(super) fn set_has_waker(&self) -> Snapshot {
        self.set_bits(HAS_WAKER)
    }

    #[inline]
    pub(super) fn set_was_locked(&self) -> Snapshot {
        self.set_bits(WAS_LOCKED)
    }

    #[inline]
    fn set_bits(&self, bits: u16) -> Snapshot {
        Snapshot(self.0.fetch_or(bits, AcqRel))
    }

    #[inline]
    fn replace_queue_state(
        &self,
        filter: impl Fn(QueueState) -> bool,
        bits: u16,
    ) -> Option<Snapshot> {
        let replace = |word| {
            let is_match = Snapshot(word).queue_state().is_some_and(&filter);
            is_match.then_some(word & !QUEUE_STATE_MASK | bits)
        };
        self.0.try_update(AcqRel, Acquire, replace).ok().map(Snapshot)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn claim(state: &State, filter: fn(QueueState) -> bool) -> Option<QueueState> {
        state.claim(filter)?.queue_state()
    }

    #[test]
    fn only_the_first_matching_claim_succeeds() {
        let state = State::new();
        assert_eq!(claim(&state, |_| true), None);
        state.unclaim(QueueState::Waiting);
        assert_eq!(claim(&state, QueueState::has_slot), None);
        assert_eq!(claim(&state, |_| true), Some(QueueState::Waiting));
        assert_eq!(claim(&state, |_| true), None);
        assert!(state.admit().is_none() && !state.load().is_admitted());
    }

    #[test]
    fn flags_survive_transitions() {
        let state = State::new();
        state.unclaim(QueueState::Pending);
        state.set_has_waker();
        assert!(state.transfer(QueueState::Pending, QueueState::Waiting));
        assert!(state.admit().unwrap().has_waker());
        assert_eq!(claim(&state, |_| true), Some(QueueState::Queued));
        assert!(state.load().is_admitted() && state.load().has_waker());
    }
}
