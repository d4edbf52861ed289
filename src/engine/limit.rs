//! A concurrency limit on a pool: entering it, and promoting its next waiter to the wait queue.

use std::any::Any;
use std::sync::Arc;
use std::task::{Poll, Waker};

use super::metrics::Event;
use super::shared::{Pending, Shared};
use crate::error::Cause;
use crate::info::Priority;
use crate::scheduler::{
    ConcurrencyLimit, Grants, JoinAction, Reservation, ReservationState, Waiter,
};
use crate::stats::LimitStats;
use crate::task::{Claimed, QueueState, TaskLimit, TaskRef, get_running_tasks};
use crate::util::panic::catch_panic;
use crate::util::sync::Mutex;
use crate::util::sync::atomic::Ordering::Relaxed;

pub(crate) struct Limit {
    shared: Arc<Shared>,
    max_concurrency: usize,
    state: Mutex<ConcurrencyLimit>,
    /// For the limit of a key: removes that key when the last task drops the limit.
    _key_guard: Option<Box<dyn Any + Send + Sync>>,
}

impl Shared {
    fn update_pending<R>(&self, update: impl FnOnce(&mut Pending) -> R) -> R {
        let mut pending = self.pending.lock();
        let output = update(&mut pending);
        if cfg!(feature = "metrics") {
            self.pending_count_hint.store(pending.waiters.len(), Relaxed);
        }
        output
    }
}

impl Limit {
    pub(crate) fn new(
        shared: Arc<Shared>,
        max_concurrency: usize,
        key_guard: Option<Box<dyn Any + Send + Sync>>,
    ) -> Arc<Self> {
        let state = Mutex::new(ConcurrencyLimit::new(max_concurrency));
        Arc::new(Self { shared, max_concurrency, state, _key_guard: key_guard })
    }

    pub(super) fn downcast(limit: Arc<dyn TaskLimit>) -> Arc<Self> {
        (limit as Arc<dyn Any + Send + Sync>).downcast().expect("`Limit` is the only `TaskLimit`")
    }

    pub(crate) fn max_concurrency(&self) -> usize {
        self.max_concurrency
    }

    pub(crate) fn get_stats(&self) -> LimitStats {
        self.state.lock().get_stats()
    }

    pub(super) fn is_held_by(&self, task: &Claimed) -> bool {
        task.limits().iter().any(|limit| std::ptr::addr_eq(Arc::as_ptr(limit), self))
    }

    /// Returns the task if it is within the limit, or `None` if it is now pending.
    pub(super) fn enter(
        self: &Arc<Self>,
        mut task: Claimed,
        must_not_wait: bool,
        max_pending: usize,
    ) -> Result<Option<Claimed>, Box<(Claimed, Cause)>> {
        task.trailer_mut().limits.push(self.clone());
        let mut state = self.state.lock();
        if state.try_acquire() {
            state.record_in_flight(task.task());
            return Ok(Some(task));
        }
        let (is_bounded, max_concurrency) =
            (!task.task().kind().has_flow_control(), self.max_concurrency);
        self.shared.update_pending(|pool| {
            let cause = if pool.permits.is_none() {
                Cause::ShutDown
            } else if must_not_wait {
                Cause::MaxConcurrency(max_concurrency)
            } else if is_bounded && state.pending_mut().bounded_count() >= max_pending {
                Cause::MaxPending { max_concurrency, max_pending }
            } else if is_bounded && pool.waiters.bounded_count() >= pool.max_waiting {
                Cause::MaxWaitingPending(pool.max_waiting)
            } else {
                let waiter = Waiter::Task(task.unclaim(QueueState::Pending));
                pool.waiters.push(waiter.clone());
                state.pending_mut().push(waiter);
                return Ok(None);
            };
            task.trailer_mut().limits.pop();
            Err(Box::new((task, cause)))
        })
    }

    /// Records that a pending task was claimed.
    #[cold]
    pub(super) fn remove_pending_task(task: &mut Claimed) {
        let limit = task.trailer_mut().limits.pop().expect("a pending task has a limit");
        Self::downcast(limit).remove_pending(&Waiter::Task(task.task().clone()));
    }

    /// Records that a pending waiter was claimed or closed.
    fn remove_pending(&self, waiter: &Waiter) {
        self.state.lock().pending_mut().record_removal(waiter);
        self.shared.update_pending(|pool| pool.waiters.record_removal(waiter));
        self.wake_joiners();
    }

    pub(super) fn plan_join(
        &self,
        target: &TaskRef,
        can_run: impl Fn(&TaskRef) -> bool,
    ) -> JoinAction {
        self.state.lock().plan_join(target, get_running_tasks(), can_run)
    }

    pub(crate) fn wake_joiners(&self) {
        let joiners = self.state.lock().take_joiners();
        joiners.for_each(|parker| parker.unpark());
    }
}

impl TaskLimit for Limit {
    fn release(&self) {
        let (shared, mut grants) = (&self.shared, Grants::new());
        let mut state = self.state.lock();
        let promoted = state.release(|waiter| match waiter {
            Waiter::Task(task) => shared.lock_capacity(&mut grants, |capacity| {
                let is_promoted =
                    task.transfer_in_pool(shared.info(), QueueState::Pending, QueueState::Waiting);
                is_promoted.then(|| capacity.push_waiter(waiter.clone())).is_some()
            }),
            Waiter::Reservation(reservation) => {
                reservation.grant().map(|waker| grants.wakers.push(waker)).is_some()
            }
        });
        let joiners = state.take_joiners();
        drop(state);
        joiners.for_each(|parker| parker.unpark());
        if let Some(waiter) = &promoted {
            // This follows the push to the wait queue, so that the pool never looks drained.
            shared.update_pending(|pool| pool.waiters.record_removal(waiter));
            waiter.as_task().into_iter().for_each(|task| shared.track_queue_delay(task));
            shared.record_metrics(Event::Changed);
        }
        shared.apply_grants(grants);
        shared.notify_closer();
    }

    fn max_concurrency(&self) -> usize {
        self.max_concurrency
    }
}

/// A reservation of one unit of a limit. Closing the pool revokes it, so that it delays no pending task.
pub(crate) struct LimitPermit {
    limit: Arc<Limit>,
    reservation: Arc<Reservation>,
    /// Its key in `Pending::permits`. `None` once it has been redeemed.
    key: Option<usize>,
}

impl LimitPermit {
    /// Returns `None` if the pool is closed.
    pub(crate) fn request(limit: &Arc<Limit>) -> Option<Self> {
        let reservation = Reservation::new(Priority::Normal, None, Waker::noop());
        let (waiter, owner) = (Waiter::Reservation(reservation.clone()), limit.clone());
        let revoke = {
            let (reservation, waiter) = (reservation.clone(), waiter.clone());
            move || match reservation.close() {
                (ReservationState::Granted, _) => owner.release(),
                (_, waker) => {
                    owner.remove_pending(&waiter);
                    catch_panic(|| waker.map(Waker::wake));
                }
            }
        };
        let mut state = limit.state.lock();
        let key = limit.shared.update_pending(|pool| {
            let key = pool.permits.as_mut()?.insert(Box::new(revoke));
            if state.try_acquire() {
                reservation.grant();
            } else {
                pool.waiters.push(waiter.clone());
                state.pending_mut().push(waiter);
            }
            Some(key)
        })?;
        Some(Self { limit: limit.clone(), reservation, key: Some(key) })
    }

    /// Ready once the unit is granted or revoked.
    pub(crate) fn poll_granted(&self, waker: &Waker) -> Poll<()> {
        match self.reservation.register_waker(waker) {
            ReservationState::Waiting => Poll::Pending,
            _ => Poll::Ready(()),
        }
    }

    /// Passes the unit to `task`. Returns `None` if it has been revoked.
    pub(crate) fn redeem(mut self, task: &mut Claimed) -> Option<Arc<Limit>> {
        drop(self.unregister()?);
        self.limit.state.lock().record_in_flight(task.task());
        task.trailer_mut().limits.push(self.limit.clone());
        Some(self.limit.clone())
    }

    fn unregister(&mut self) -> Option<Box<dyn FnOnce() + Send>> {
        let (key, mut pool) = (self.key.take()?, self.limit.shared.pending.lock());
        let permits = pool.permits.as_mut()?;
        let revoke = permits.remove(key);
        if permits.is_empty() {
            permits.shrink_to_fit();
        }
        Some(revoke)
    }
}

impl Drop for LimitPermit {
    fn drop(&mut self) {
        if let Some(revoke) = self.unregister() {
            revoke();
            self.limit.shared.record_metrics(Event::Changed);
        }
    }
}

#[cfg(test)]
mod tests {
    use futures::FutureExt;

    use crate::{ErrorKind, ThreadPool};

    /// `close` revokes the permits of limits first, and then those of slots.
    #[test]
    fn a_permit_that_has_lost_only_its_limit_submits_nothing() {
        let pool = ThreadPool::builder().threads(1).queue(crate::Queue::Handoff).build().unwrap();
        let permit = pool.limited(1).task().reserve().now_or_never().unwrap().unwrap();
        let limit_permits = pool.shared().pending.lock().permits.take();
        limit_permits.into_iter().flatten().for_each(|(_, revoke)| revoke());
        let result = permit.submit(|| ()).blocking_join();
        assert_eq!(result.map_err(|error| error.kind()), Err(ErrorKind::ShutDown));
        assert!(pool.try_reserve().is_ok());
    }
}
