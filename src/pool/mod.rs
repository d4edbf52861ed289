//! The public API of a pool.

mod adapter_submitter;
mod builder;
mod execute;
mod global;
mod join_handle;
mod keyed;
mod limited;
mod permit;
mod shutdown;
mod submit;
mod task_builder;
mod thread_pool;

pub(crate) use adapter_submitter::{AdapterSubmitter, RunningTask};
pub use builder::Builder;
pub use execute::Execute;
pub use global::{global, set_global, spawn_blocking};
pub use join_handle::{AbortHandle, JoinHandle};
pub use keyed::KeyedPool;
pub use limited::LimitedPool;
pub use permit::{Permit, Reserve};
pub use shutdown::ShutdownReport;
pub(crate) use submit::submit_closure;
pub use task_builder::TaskBuilder;
pub use thread_pool::ThreadPool;
