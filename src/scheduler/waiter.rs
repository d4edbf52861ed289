//! What waits for a slot or for a concurrency limit: a task, or a reservation.

use std::mem;
use std::sync::Arc;
use std::task::Waker;
use std::time::Duration;

use super::fifo::Entry;
use crate::info::Priority;
use crate::task::{QueueState, TaskKind, TaskRef};
use crate::util::sync::Mutex;

/// How long a slot stays leased to a tower service that has not missed a lease before.
const INITIAL_LEASE_DURATION: Duration = Duration::from_millis(2);

/// Returns `true` if nothing observes the admission of `task` while other `Normal` tasks are queued.
#[inline]
pub(super) fn is_deferrable(task: &TaskRef) -> bool {
    task.priority() == Priority::Normal && task.kind() != TaskKind::Execute
}

#[derive(Clone)]
pub(crate) enum Waiter {
    Task(TaskRef),
    Reservation(Arc<Reservation>),
}

impl Waiter {
    #[inline]
    pub(crate) fn as_task(&self) -> Option<&TaskRef> {
        match self {
            Self::Task(task) => Some(task),
            Self::Reservation(_) => None,
        }
    }

    /// Returns `true` if it counts towards `max_waiting` and `max_pending`.
    #[inline]
    pub(crate) fn is_bounded(&self) -> bool {
        self.as_task().is_some_and(|task| !task.kind().has_flow_control())
    }
}

impl Entry for Waiter {
    fn is_live(&self, queue_state: QueueState) -> bool {
        match self {
            Self::Task(task) => task.is_live(queue_state),
            Self::Reservation(reservation) => reservation.get_state() == ReservationState::Waiting,
        }
    }

    #[inline]
    fn priority(&self) -> Priority {
        match self {
            Self::Task(task) => task.priority(),
            Self::Reservation(reservation) => reservation.priority,
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum ReservationState {
    Waiting,
    /// It owns a unit of capacity, which the thread that closes it must use or release.
    Granted,
    Closed,
}

/// A future's position in a queue.
pub(crate) struct Reservation {
    priority: Priority,
    /// `Some` for a lease: the future may never be polled again, so the grant can be revoked. Holds
    /// the number of grants that it has lost in succession.
    lease_miss_count: Option<u32>,
    state: Mutex<(ReservationState, Option<Waker>)>,
}

impl Reservation {
    pub(crate) fn new(
        priority: Priority,
        lease_miss_count: Option<u32>,
        waker: &Waker,
    ) -> Arc<Self> {
        let state = Mutex::new((ReservationState::Waiting, Some(waker.clone())));
        Arc::new(Self { priority, lease_miss_count, state })
    }

    pub(super) fn lease_miss_count(&self) -> Option<u32> {
        self.lease_miss_count
    }

    /// The duration doubles with each miss, up to about half a second.
    pub(super) fn get_lease_duration(&self) -> Option<Duration> {
        Some(INITIAL_LEASE_DURATION * (1 << self.lease_miss_count?.min(8)))
    }

    pub(crate) fn get_state(&self) -> ReservationState {
        self.state.lock().0
    }

    /// Stores `waker` if the reservation is waiting, and returns its state.
    pub(crate) fn register_waker(&self, waker: &Waker) -> ReservationState {
        let mut waker = Some(waker.clone());
        let mut state = self.state.lock();
        if state.0 == ReservationState::Waiting {
            mem::swap(&mut state.1, &mut waker);
        }
        state.0
    }

    /// Returns the waker if the reservation was waiting.
    pub(crate) fn grant(&self) -> Option<Waker> {
        let mut state = self.state.lock();
        let waker = state.1.take()?;
        state.0 = ReservationState::Granted;
        Some(waker)
    }

    /// Returns the previous state, and the waker if that was `Waiting`.
    pub(crate) fn close(&self) -> (ReservationState, Option<Waker>) {
        mem::replace(&mut *self.state.lock(), (ReservationState::Closed, None))
    }
}
