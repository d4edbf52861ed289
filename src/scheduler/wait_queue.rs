//! The waiters that have no slot, and the leases that have one but may never use it. Sequential.

use std::collections::VecDeque;
use std::sync::Arc;

use super::fifo::Entry;
use super::priority_queue::PriorityQueue;
use super::waiter::{Reservation, ReservationState, Waiter, is_deferrable};
use crate::task::QueueState;
use crate::util::time::Timestamp;

#[derive(Default)]
struct WaiterCounts {
    /// The waiters that count towards `max_waiting`.
    bounded: usize,
    leases: usize,
    /// The waiters whose admission cannot be deferred.
    urgent: usize,
    total: usize,
}

impl WaiterCounts {
    #[inline(always)]
    fn add(&mut self, waiter: &Waiter, change: isize) {
        let add = |count: &mut usize| *count = count.wrapping_add_signed(change);
        add(&mut self.total);
        if waiter.is_bounded() {
            add(&mut self.bounded);
        }
        if !waiter.as_task().is_some_and(is_deferrable) {
            add(&mut self.urgent);
            if get_miss_count(waiter).is_some() {
                add(&mut self.leases);
            }
        }
    }
}

pub(super) struct WaitQueue {
    waiters: PriorityQueue<Waiter>,
    counts: WaiterCounts,
    /// Granted leases and their deadlines, oldest first: first attempts, then retries.
    leases: [VecDeque<(Timestamp, Arc<Reservation>)>; 2],
}

#[inline]
fn get_miss_count(waiter: &Waiter) -> Option<u32> {
    match waiter {
        Waiter::Reservation(reservation) => reservation.lease_miss_count(),
        Waiter::Task(_) => None,
    }
}

/// Returns `true` if the lease still had its slot, which the caller now owns.
fn revoke(lease: &Reservation) -> bool {
    lease.close().0 == ReservationState::Granted
}

impl WaitQueue {
    pub(super) fn new() -> Self {
        let waiters = PriorityQueue::new(QueueState::Waiting);
        Self { waiters, counts: WaiterCounts::default(), leases: Default::default() }
    }

    #[inline]
    pub(super) fn len(&self) -> usize {
        self.counts.total
    }

    #[inline]
    pub(super) fn is_empty(&self) -> bool {
        self.waiters.is_empty()
    }

    #[inline]
    pub(super) fn bounded_count(&self) -> usize {
        self.counts.bounded
    }

    /// Returns `true` if some waiter is certain to use a slot.
    #[inline]
    pub(super) fn has_non_lease_waiter(&self) -> bool {
        self.len() > self.counts.leases
    }

    #[inline]
    pub(super) fn has_urgent_waiter(&self) -> bool {
        self.counts.urgent > 0
    }

    /// A lease that retries returns to the front, where it was when it was granted.
    #[inline(always)]
    pub(super) fn push(&mut self, waiter: Waiter) {
        self.counts.add(&waiter, 1);
        if get_miss_count(&waiter) > Some(0) {
            self.waiters.get_fifo_mut(waiter.priority()).push_front(waiter);
        } else {
            self.waiters.push(waiter);
        }
    }

    /// Pops waiters until `take` changes the state of one, and so returns `true`.
    #[inline(always)]
    pub(super) fn pop(&mut self, mut take: impl FnMut(&Waiter) -> bool) -> Option<Waiter> {
        let waiter = self.waiters.pop(|waiter| take(&waiter).then_some(waiter))?;
        self.counts.add(&waiter, -1);
        Some(waiter)
    }

    /// Records that a waiter was claimed or closed without `pop`.
    pub(super) fn record_removal(&mut self, waiter: &Waiter) {
        self.waiters.record_removal(waiter.priority());
        self.counts.add(waiter, -1);
    }

    pub(super) fn iter(&self) -> impl Iterator<Item = &Waiter> {
        self.waiters.iter()
    }

    /// Starts the lease of a granted reservation, if it is one, and returns its deadline.
    pub(super) fn start_lease(&mut self, reservation: Arc<Reservation>) -> Option<Timestamp> {
        let duration = reservation.get_lease_duration()?;
        let deadline = Timestamp::now().saturating_add(duration);
        let leases = &mut self.leases[usize::from(reservation.lease_miss_count() > Some(0))];
        while leases
            .pop_front_if(|(_, lease)| lease.get_state() == ReservationState::Closed)
            .is_some()
        {}
        leases.push_back((deadline, reservation));
        Some(deadline)
    }

    /// Revokes the newest first attempt, or else, if `may_revoke_retry`, the newest retry.
    #[inline]
    pub(super) fn revoke_lease(&mut self, may_revoke_retry: bool) -> bool {
        let leases = &mut self.leases[..=usize::from(may_revoke_retry)];
        leases
            .iter_mut()
            .any(|leases| std::iter::from_fn(|| leases.pop_back()).any(|(_, lease)| revoke(&lease)))
    }

    /// Revokes the leases that are due. Returns their count and the next deadline.
    pub(super) fn expire_leases(&mut self, now: Timestamp) -> (usize, Timestamp) {
        let (mut revoked_count, mut next_deadline) = (0, Timestamp::MAX);
        for leases in &mut self.leases {
            leases.retain(|&(deadline, ref lease)| {
                if deadline <= now {
                    revoked_count += usize::from(revoke(lease));
                } else {
                    next_deadline = next_deadline.min(deadline);
                }
                deadline > now
            });
            leases.shrink_to_fit();
        }
        (revoked_count, next_deadline)
    }
}

#[cfg(test)]
mod tests {
    use std::task::Waker;

    use super::*;
    use crate::info::Priority;

    fn start_lease(queue: &mut WaitQueue, miss_count: u32) -> (Arc<Reservation>, Timestamp) {
        let lease = Reservation::new(Priority::Normal, Some(miss_count), Waker::noop());
        lease.grant().unwrap();
        (lease.clone(), queue.start_lease(lease).unwrap())
    }

    #[test]
    fn a_retry_is_protected_from_revocation_and_lasts_longer() {
        let mut queue = WaitQueue::new();
        let [(_, first_deadline), (retry, retry_deadline)] =
            [0, 5].map(|n| start_lease(&mut queue, n));
        assert_eq!([queue.revoke_lease(false), queue.revoke_lease(false)], [true, false]);
        assert_eq!(queue.expire_leases(first_deadline), (0, retry_deadline));
        assert_eq!(queue.expire_leases(retry_deadline), (1, Timestamp::MAX));
        assert_eq!(retry.get_state(), ReservationState::Closed);
    }

    #[test]
    fn a_lease_that_its_owner_took_is_not_revoked() {
        let mut queue = WaitQueue::new();
        start_lease(&mut queue, 0).0.close();
        assert!(!queue.revoke_lease(true));
    }
}
