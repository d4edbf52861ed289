//! Acquiring a slot before there is a task for it.

use std::sync::Arc;
use std::task::{Poll, Waker};

use super::metrics::Event;
use super::shared::Shared;
use crate::error::Cause;
use crate::info::Priority;
use crate::scheduler::{AcquireError, Reservation, ReservationState, Waiter};

impl Shared {
    /// Acquires a permit without waiting.
    pub(crate) fn try_acquire_permit(self: &Arc<Self>) -> Result<(), Cause> {
        if !self.capacity.try_acquire_fast() {
            self.update_capacity(|capacity| capacity.try_acquire()).map_err(
                |error| match error {
                    AcquireError::Full => self.get_full_cause(),
                    AcquireError::Closed => Cause::ShutDown,
                },
            )?;
        }
        self.convert_slot_to_permit()
    }

    fn convert_slot_to_permit(self: &Arc<Self>) -> Result<(), Cause> {
        if self.capacity.create_permit() {
            return Ok(());
        }
        self.release_unused_slot();
        Err(Cause::ShutDown)
    }

    pub(crate) fn release_permit(self: &Arc<Self>) {
        if self.capacity.redeem_permit() {
            self.release_unused_slot();
        }
    }

    fn release_unused_slot(self: &Arc<Self>) {
        self.release_slot();
        self.record_metrics(Event::Changed);
        self.notify_closer();
    }
}

/// The state of a future that waits for a permit. Its owner calls `cancel` before dropping it.
pub(crate) struct SlotRequest {
    reservation: Option<Arc<Reservation>>,
    /// `Some` if the future may be abandoned without being dropped. See [`Reservation`].
    lease_miss_count: Option<u32>,
}

impl SlotRequest {
    pub(crate) fn new(is_lease: bool) -> Self {
        Self { reservation: None, lease_miss_count: is_lease.then_some(0) }
    }

    /// On success the caller owns a permit.
    pub(crate) fn poll(
        &mut self,
        shared: &Arc<Shared>,
        priority: Priority,
        waker: &Waker,
    ) -> Poll<Result<(), Cause>> {
        if let Some(reservation) = &self.reservation {
            if reservation.register_waker(waker) == ReservationState::Waiting {
                // The waiters ahead of a lease may all be abandoned ones.
                if self.lease_miss_count.is_none() || shared.try_acquire_permit().is_err() {
                    return Poll::Pending;
                }
                self.cancel(shared);
                return Poll::Ready(Ok(()));
            }
            let is_granted = reservation.close().0 == ReservationState::Granted;
            self.reservation = None;
            if is_granted && !shared.lifecycle.is_closed() {
                return Poll::Ready(Ok(()));
            }
            self.lease_miss_count = self.lease_miss_count.map(|count| count.saturating_add(1));
        }
        if shared.capacity.try_acquire_fast() {
            return Poll::Ready(shared.convert_slot_to_permit());
        }
        let reservation = Reservation::new(priority, self.lease_miss_count, waker);
        let result = shared.update_capacity(|capacity| {
            let result = capacity.try_acquire();
            if result == Err(AcquireError::Full) {
                capacity.push_waiter(Waiter::Reservation(reservation.clone()));
            }
            result
        });
        match result {
            Ok(()) => Poll::Ready(shared.convert_slot_to_permit()),
            Err(AcquireError::Closed) => Poll::Ready(Err(Cause::ShutDown)),
            Err(AcquireError::Full) => {
                self.reservation = Some(reservation);
                shared.record_metrics(Event::Changed);
                Poll::Pending
            }
        }
    }

    /// Leaves the wait queue, or releases a permit that was granted but not taken.
    pub(crate) fn cancel(&mut self, shared: &Arc<Shared>) {
        let Some(reservation) = self.reservation.take() else { return };
        let (state, waker) = reservation.close();
        match state {
            ReservationState::Waiting => {
                shared.update_capacity(|capacity| {
                    capacity.record_removal(&Waiter::Reservation(reservation))
                });
                shared.record_metrics(Event::Changed);
                shared.notify_closer();
            }
            ReservationState::Granted => shared.release_permit(),
            ReservationState::Closed => {}
        }
        drop(waker);
    }
}
