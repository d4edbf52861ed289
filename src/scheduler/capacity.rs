//! Slots, and the only admission rule: a free slot goes to the next waiter, or else to a new submission.
//!
//! Submitters decrement `available` and workers increment `returned`, on separate cache lines and
//! without the lock. `available` is 0 while anything waits, or the pool is closed. A submitter that
//! finds it 0 locks and collects `returned`, so "full" is exact. `returned` also holds the flag that
//! tells workers to lock, so no slot is returned unnoticed by an urgent waiter.
//!
//! The admission of other waiters is deferred until they could be next to start, or until anything
//! reads the counts. So a backlog costs workers one lock each time that the run queue empties.

use std::task::Waker;
use std::time::Duration;

use crossbeam_utils::CachePadded;
use smallvec::SmallVec;

use super::fifo::Entry;
use super::limits::Limits;
use super::wait_queue::WaitQueue;
use super::waiter::{Waiter, is_deferrable};
use crate::task::{QueueState, TaskKind, TaskRef};
use crate::util::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release};
use crate::util::sync::atomic::{AtomicBool, AtomicI64, AtomicU64, AtomicUsize};
use crate::util::sync::{Mutex, MutexGuard};
use crate::util::time::Timestamp;

/// In `returned`: there is an urgent waiter, or the pool is closed. In `permit_count`: the pool is closed.
const FLAG: u64 = 1 << 63;

pub(crate) struct Capacity {
    available: CachePadded<AtomicI64>,
    returned: CachePadded<AtomicU64>,
    /// The slots held by permits and granted reservations. Closing revokes them.
    permit_count: CachePadded<AtomicU64>,
    /// These two are written under the lock.
    has_waiters: AtomicBool,
    slot_count: AtomicI64,
    inner: CachePadded<Mutex<Inner>>,
    /// Copies of `Inner`'s state for gauges, which may be stale.
    counts_hint: CachePadded<[AtomicUsize; 2]>,
}

struct Inner {
    /// Free slots that are in neither `available` nor `returned`. Negative after a shrink.
    free_count: i64,
    limits: Limits,
    is_closed: bool,
    is_flag_set: bool,
    wait_queue: WaitQueue,
}

/// What the caller of [`Capacity::update`] must do after it.
#[must_use]
pub(crate) struct Grants {
    /// The tasks that entered the run queue.
    pub(crate) task_count: usize,
    pub(crate) wakers: SmallVec<Waker, 2>,
    pub(crate) lease_deadline: Timestamp,
}

impl Grants {
    #[inline]
    pub(crate) fn new() -> Self {
        Self { task_count: 0, wakers: SmallVec::new(), lease_deadline: Timestamp::MAX }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum AcquireError {
    Full,
    Closed,
}

fn clamp_slot_count(limits: &Limits) -> i64 {
    (limits.get_slot_count() as u64).min(1 << 60) as i64
}

impl Capacity {
    pub(crate) fn new(limits: Limits) -> Self {
        let slot_count = clamp_slot_count(&limits);
        let wait_queue = WaitQueue::new();
        let inner =
            Inner { free_count: 0, limits, is_closed: false, is_flag_set: false, wait_queue };
        Self {
            available: AtomicI64::new(slot_count).into(),
            returned: AtomicU64::new(0).into(),
            permit_count: AtomicU64::new(0).into(),
            has_waiters: AtomicBool::new(false),
            slot_count: AtomicI64::new(slot_count),
            inner: Mutex::new(inner).into(),
            counts_hint: [AtomicUsize::new(0), AtomicUsize::new(0)].into(),
        }
    }

    /// Acquires a slot without the lock. `false` does not mean that the pool is full.
    #[inline]
    pub(crate) fn try_acquire_fast(&self) -> bool {
        self.available.try_update(Acquire, Relaxed, |count| (count > 0).then(|| count - 1)).is_ok()
    }

    /// Returns `true` if a free slot may not have been granted to a waiter yet.
    #[inline]
    pub(crate) fn has_waiters(&self) -> bool {
        self.has_waiters.load(Acquire)
    }

    /// Locks the wait queue if `task` can join it without checking the free slots: its admission is
    /// deferrable, it would wait indefinitely, and others already wait.
    #[inline]
    pub(crate) fn lock_to_wait(&self, task: &TaskRef) -> Option<WaitQueueTail<'_>> {
        let inner = (self.has_waiters() && is_deferrable(task)).then(|| self.inner.lock())?;
        let Inner { limits, wait_queue, is_closed, .. } = &*inner;
        let is_allowed = task.kind().has_flow_control()
            || limits.wait_timeout == Some(Duration::MAX)
                && wait_queue.bounded_count() < limits.max_waiting;
        (is_allowed && !is_closed && wait_queue.has_non_lease_waiter())
            .then(|| WaitQueueTail(self, inner))
    }

    #[inline]
    fn store_counts_hint(&self, inner: &Inner) {
        if cfg!(feature = "metrics") {
            self.counts_hint[0].store(-inner.free_count as usize, Relaxed);
            self.counts_hint[1].store(inner.wait_queue.len(), Relaxed);
        }
    }

    /// Releases a slot. Returns `true` if the caller must then call [`update`](Self::update).
    #[inline]
    #[must_use]
    pub(crate) fn release(&self) -> bool {
        self.returned.fetch_add(1, AcqRel) & FLAG != 0
    }

    /// Turns the caller's slot into a permit. Returns `false` if the pool is closed.
    #[inline]
    pub(crate) fn create_permit(&self) -> bool {
        self.permit_count.try_update(AcqRel, Acquire, |n| (n & FLAG == 0).then(|| n + 1)).is_ok()
    }

    /// Turns the caller's permit into a slot. Returns `false` if closing has revoked it.
    #[inline]
    pub(crate) fn redeem_permit(&self) -> bool {
        self.permit_count.try_update(AcqRel, Acquire, |n| (n & FLAG == 0).then(|| n - 1)).is_ok()
    }

    pub(crate) fn get_slot_count(&self) -> usize {
        self.slot_count.load(Relaxed) as usize
    }

    /// Returns at least the number of admitted tasks, without the lock.
    #[inline]
    pub(crate) fn get_admitted_upper_bound(&self) -> usize {
        let available = self.available.load(Relaxed);
        let bound = usize::try_from(self.slot_count.load(Relaxed) - available).ok();
        bound.filter(|_| available > 0).unwrap_or(usize::MAX)
    }

    /// Returns the admitted and waiting counts without the lock. They are exact between updates.
    pub(crate) fn get_counts_hint(&self) -> (usize, usize) {
        let [unavailable_count, waiting_count] =
            self.counts_hint.each_ref().map(|n| n.load(Relaxed));
        let free_count = self.available.load(Relaxed) as u64
            + (self.returned.load(Relaxed) & !FLAG)
            + (self.permit_count.load(Relaxed) & !FLAG);
        let unlocked_count = self.slot_count.load(Relaxed) + unavailable_count as isize as i64;
        let admitted_count = (unlocked_count - free_count as i64).max(0) as usize;
        let deferred_count = ((self.returned.load(Relaxed) & !FLAG) as usize)
            .saturating_sub(unavailable_count)
            .min(waiting_count);
        (admitted_count + deferred_count, waiting_count - deferred_count)
    }

    /// Calls `operation` with exact counts, and serves waiters before and after it. Admitted tasks go
    /// to `enqueue` under the lock, so that no later task overtakes them.
    #[inline]
    pub(crate) fn update<R>(
        &self,
        enqueue: &dyn Fn(TaskRef),
        grants: &mut Grants,
        operation: impl FnOnce(&mut LockedCapacity<'_>) -> R,
    ) -> R {
        let inner = &mut *self.inner.lock();
        let mut locked = LockedCapacity { capacity: self, inner, enqueue, grants };
        locked.begin_update();
        let output = operation(&mut locked);
        locked.finish_update();
        output
    }
}

pub(crate) struct WaitQueueTail<'a>(&'a Capacity, MutexGuard<'a, Inner>);

impl WaitQueueTail<'_> {
    #[inline]
    pub(crate) fn push(mut self, task: TaskRef) {
        self.1.wait_queue.push(Waiter::Task(task));
        self.0.store_counts_hint(&self.1);
    }
}

pub(crate) struct LockedCapacity<'a> {
    capacity: &'a Capacity,
    inner: &'a mut Inner,
    enqueue: &'a dyn Fn(TaskRef),
    grants: &'a mut Grants,
}

/// Returns `false` for a tombstone.
#[inline]
fn try_grant(capacity: &Capacity, waiter: &Waiter, grants: &mut Grants) -> bool {
    match waiter {
        Waiter::Task(task) => {
            let Some(state) = task.state().admit() else { return false };
            if state.has_waker() && task.kind() == TaskKind::Execute {
                grants.wakers.extend(task.take_waker());
            }
            true
        }
        Waiter::Reservation(reservation) => {
            // The permit comes first: the reservation's owner may redeem it right after the grant.
            capacity.create_permit();
            let is_granted = reservation.grant().map(|waker| grants.wakers.push(waker)).is_some();
            if !is_granted {
                capacity.redeem_permit();
            }
            is_granted
        }
    }
}

impl LockedCapacity<'_> {
    fn begin_update(&mut self) {
        if self.capacity.available.load(Relaxed) > 0 {
            self.inner.free_count += self.capacity.available.swap(0, AcqRel);
        }
        self.collect_returned(self.inner.is_flag_set);
    }

    fn finish_update(&mut self) {
        self.serve_waiters();
        loop {
            let Inner { is_closed, is_flag_set, ref wait_queue, .. } = *self.inner;
            let (has_waiters, needs_flag) =
                (!wait_queue.is_empty(), is_closed || wait_queue.has_urgent_waiter());
            if (has_waiters, needs_flag) == (self.capacity.has_waiters(), is_flag_set) {
                break;
            }
            // A worker that returns a slot after the swap sees both flags.
            self.capacity.has_waiters.store(has_waiters, Release);
            self.collect_returned(needs_flag);
        }
        let inner = &mut *self.inner;
        if !inner.is_closed && inner.free_count > 0 {
            self.capacity.available.store(std::mem::take(&mut inner.free_count), Release);
        }
        self.capacity.store_counts_hint(inner);
    }

    fn collect_returned(&mut self, is_flag_set: bool) {
        let returned = self.capacity.returned.swap(if is_flag_set { FLAG } else { 0 }, AcqRel);
        self.inner.is_flag_set = is_flag_set;
        self.inner.free_count += (returned & !FLAG) as i64;
        self.serve_waiters();
    }

    fn serve_waiters(&mut self) {
        while !self.inner.wait_queue.is_empty() {
            if self.inner.free_count > 0 {
                self.grant_free_slots();
            // A lease that may be abandoned must not delay a waiter that is certain.
            } else if !(self.inner.wait_queue.has_non_lease_waiter() && self.revoke_lease(false)) {
                return;
            }
        }
    }

    fn grant_free_slots(&mut self) {
        let Self { capacity, inner, grants, .. } = self;
        while inner.free_count > 0
            && let Some(waiter) = inner.wait_queue.pop(|waiter| try_grant(capacity, waiter, grants))
        {
            inner.free_count -= 1;
            match waiter {
                Waiter::Task(task) => {
                    grants.task_count += 1;
                    (self.enqueue)(task);
                }
                Waiter::Reservation(reservation) => {
                    let deadline = inner.wait_queue.start_lease(reservation);
                    grants.lease_deadline =
                        grants.lease_deadline.min(deadline.unwrap_or(Timestamp::MAX));
                }
            }
        }
    }

    fn revoke_lease(&mut self, may_revoke_retry: bool) -> bool {
        let is_revoked = self.inner.wait_queue.revoke_lease(may_revoke_retry);
        self.inner.free_count += i64::from(is_revoked && self.capacity.redeem_permit());
        is_revoked
    }

    /// Acquires a free slot, or else one that is only leased, unless that would overtake a certain
    /// waiter. A retried lease is safe from this while every worker has a task.
    #[inline]
    pub(crate) fn try_acquire(&mut self) -> Result<(), AcquireError> {
        if self.inner.is_closed {
            return Err(AcquireError::Closed);
        }
        if self.inner.free_count == 0 && !self.inner.wait_queue.has_non_lease_waiter() {
            self.revoke_lease(self.get_admitted_count() < self.inner.limits.max_threads);
        }
        if self.inner.free_count <= 0 {
            return Err(AcquireError::Full);
        }
        self.inner.free_count -= 1;
        Ok(())
    }

    pub(crate) fn limits(&self) -> &Limits {
        &self.inner.limits
    }

    /// Returns the number of slots that tasks hold.
    pub(crate) fn get_admitted_count(&self) -> usize {
        let permit_count = (self.capacity.permit_count.load(Acquire) & !FLAG) as i64;
        (self.capacity.slot_count.load(Relaxed) - self.inner.free_count - permit_count).max(0)
            as usize
    }

    pub(crate) fn get_waiting_count(&self) -> usize {
        self.inner.wait_queue.len()
    }

    #[inline]
    pub(crate) fn is_at_max_waiting(&self) -> bool {
        self.inner.wait_queue.bounded_count() >= self.inner.limits.max_waiting
    }

    #[inline]
    pub(crate) fn push_waiter(&mut self, waiter: Waiter) {
        self.inner.wait_queue.push(waiter);
    }

    /// Records that a waiter was claimed or closed while it was in the wait queue.
    pub(crate) fn record_removal(&mut self, waiter: &Waiter) {
        self.inner.wait_queue.record_removal(waiter);
    }

    pub(crate) fn list_tasks(&self) -> Vec<TaskRef> {
        self.inner.wait_queue.iter().filter_map(Waiter::as_task).cloned().collect()
    }

    /// Returns the next deadline of a lease.
    pub(crate) fn expire_leases(&mut self, now: Timestamp) -> Timestamp {
        let (revoked_count, next_deadline) = self.inner.wait_queue.expire_leases(now);
        for _ in 0..revoked_count {
            self.inner.free_count += i64::from(self.capacity.redeem_permit());
        }
        next_deadline
    }

    pub(crate) fn set_limits(&mut self, limits: Limits) {
        let slot_count = clamp_slot_count(&limits);
        self.inner.free_count += slot_count - self.capacity.slot_count.swap(slot_count, Relaxed);
        self.inner.limits = limits;
    }

    /// Rejects later submissions, revokes permits and closes waiting reservations.
    pub(crate) fn close(&mut self) {
        self.inner.is_closed = true;
        self.inner.free_count += (self.capacity.permit_count.swap(FLAG, AcqRel) & !FLAG) as i64;
        let reservations = self.inner.wait_queue.iter().filter(|waiter| waiter.as_task().is_none());
        for waiter in reservations.cloned().collect::<Vec<_>>() {
            if let Waiter::Reservation(reservation) = &waiter
                && let (_, Some(waker)) = reservation.close()
            {
                self.grants.wakers.push(waker);
                self.record_removal(&waiter);
            }
        }
    }

    /// Removes the waiting tasks in admission order, and grants each a slot beyond the capacity. The
    /// caller must pass them to the run queue.
    pub(crate) fn drain_tasks(&mut self) -> Vec<TaskRef> {
        let try_take = |waiter: &Waiter| match waiter.as_task() {
            Some(task) => task.state().transfer(QueueState::Waiting, QueueState::Queued),
            None => waiter.is_live(QueueState::Waiting),
        };
        let waiters: Vec<_> = std::iter::from_fn(|| self.inner.wait_queue.pop(try_take)).collect();
        let mut tasks = Vec::new();
        for waiter in waiters {
            match waiter {
                Waiter::Task(task) => tasks.push(task),
                reservation => self.push_waiter(reservation),
            }
        }
        self.inner.free_count -= tasks.len() as i64;
        tasks
    }
}

#[cfg(test)]
mod tests {
    use std::cell::RefCell;

    use super::super::test_support::{create_task, get_number};
    use super::*;
    use crate::config::{Config, Queue};
    use crate::info::Priority;

    fn create_limits(slot_count: usize) -> Limits {
        Limits::new(&Config { queue: Queue::Handoff, ..Config::fixed(slot_count) })
    }

    /// Returns the output of `operation`, and the tasks that the update admitted.
    fn run_update<R>(
        capacity: &Capacity,
        operation: impl FnOnce(&mut LockedCapacity<'_>) -> R,
    ) -> (R, Vec<usize>) {
        let admitted = RefCell::new(Vec::new());
        let enqueue = |task| admitted.borrow_mut().push(get_number(&task));
        (capacity.update(&enqueue, &mut Grants::new(), operation), admitted.take())
    }

    #[test]
    fn the_locked_path_collects_returned_slots() {
        let capacity = Capacity::new(create_limits(1));
        assert_eq!([capacity.try_acquire_fast(), capacity.try_acquire_fast()], [true, false]);
        assert_eq!(run_update(&capacity, |c| c.try_acquire()).0, Err(AcquireError::Full));
        assert!(!capacity.release());
        assert_eq!(run_update(&capacity, |c| c.try_acquire()).0, Ok(()));
    }

    #[test]
    fn a_returned_slot_goes_to_the_waiter_before_a_new_submission() {
        let capacity = Capacity::new(create_limits(1));
        assert!(capacity.try_acquire_fast());
        let waiter = Waiter::Task(create_task(7, Priority::Normal, QueueState::Waiting));
        run_update(&capacity, |c| c.push_waiter(waiter));
        assert!(!capacity.release() && capacity.has_waiters() && !capacity.try_acquire_fast());
        assert_eq!(run_update(&capacity, |c| c.try_acquire()), (Err(AcquireError::Full), vec![7]));
        assert!(!capacity.has_waiters());
    }

    #[test]
    fn after_a_shrink_excess_slots_are_not_reused() {
        let capacity = Capacity::new(create_limits(2));
        assert!(capacity.try_acquire_fast() && capacity.try_acquire_fast());
        run_update(&capacity, |c| c.set_limits(create_limits(1)));
        for expected in [Err(AcquireError::Full), Ok(())] {
            assert!(!capacity.release());
            assert_eq!(run_update(&capacity, |c| c.try_acquire()).0, expected);
        }
    }

    #[test]
    fn closing_revokes_permits() {
        let capacity = Capacity::new(create_limits(2));
        assert!(capacity.try_acquire_fast() && capacity.create_permit());
        run_update(&capacity, |c| c.close());
        assert!(!capacity.redeem_permit() && !capacity.try_acquire_fast());
        let (counts, _) = run_update(&capacity, |c| (c.get_admitted_count(), c.try_acquire()));
        assert_eq!(counts, (0, Err(AcquireError::Closed)));
    }
}
