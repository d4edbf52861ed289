//! Composes the scheduler's components, spawns the threads, and calls user code with no lock held.
//!
//! Locks nest in this order: the config, a concurrency limit, the pending set, `Capacity`,
//! `RunQueue`, a task or reservation. `WorkerSet` follows `Capacity`, and nests only a `WorkerEntry`.

mod contexts;
mod dispatch;
mod finish;
mod hooks;
mod join;
mod limit;
mod metrics;
mod reconfigure;
mod reserve;
mod shared;
mod shutdown;
mod spawn;
mod submit;
mod timers;
mod worker;

pub(crate) use finish::{abort_task, cancel_unstarted, is_waiting_for_capacity};
pub(crate) use hooks::Hooks;
pub use hooks::{ThreadPriority, WorkerThread};
pub(crate) use join::help_joined_task;
pub(crate) use limit::{Limit, LimitPermit};
pub(crate) use reserve::SlotRequest;
pub(crate) use shared::Shared;
pub(crate) use submit::{Submission, SubmitMode, SubmitOptions};
