//! The scheduler's components. Each owns its state and its synchronization, calls no user code and
//! spawns no thread. An operation returns what the caller must wake, fail or spawn after unlocking.
//! `engine` composes them.

mod capacity;
mod concurrency_limit;
mod deadlines;
mod fifo;
mod idle;
mod lifecycle;
mod limits;
mod load_shedder;
mod pending;
mod priority_queue;
mod ring;
mod run_queue;
#[cfg(test)]
mod test_support;
mod timer;
mod wait_queue;
mod waiter;
mod worker_entry;
mod worker_set;

pub(crate) use capacity::{AcquireError, Capacity, Grants, LockedCapacity};
pub(crate) use concurrency_limit::{ConcurrencyLimit, JoinAction};
pub(crate) use deadlines::Deadlines;
pub(crate) use fifo::RETAINED_CAPACITY;
pub(crate) use idle::{Idle, Notified};
pub(crate) use lifecycle::Lifecycle;
pub(crate) use limits::Limits;
pub(crate) use load_shedder::LoadShedder;
pub(crate) use pending::PendingSet;
pub(crate) use run_queue::RunQueue;
pub(crate) use timer::Timer;
pub(crate) use waiter::{Reservation, ReservationState, Waiter};
pub(crate) use worker_entry::WorkerEntry;
pub(crate) use worker_set::{ExitReason, SpawnReason, WorkerSet};
