//! One task: its allocation, its state, its handles, and what it carries from its submitter.

mod cancel;
mod claimed;
mod context;
mod header;
mod job;
mod options;
mod raw;
mod running;
mod span;
mod stage;
mod state;
mod task_ref;
mod trailer;

pub(crate) use cancel::CancelCallback;
pub(crate) use claimed::{Claimed, Published};
pub(crate) use context::SubmitContext;
pub use job::Job;
pub(crate) use options::{TaskKind, TaskOptions};
pub(crate) use raw::{OutputRef, TaskRef};
pub(crate) use running::{get_running_tasks, read_current_task, with_running_tasks};
pub(crate) use state::{QueueState, Snapshot};
pub(crate) use trailer::{Scope, TaskLimit, Timing};
