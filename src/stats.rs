//! What a pool reports about itself.

use std::time::Duration;

use crate::error::ErrorKind;
use crate::info::TaskInfo;

/// The run state of a pool. States only advance; `Shutdown` or `Stop` may be skipped.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
#[non_exhaustive]
pub enum PoolState {
    /// Accepts new tasks.
    Running,
    /// Rejects new tasks, and finishes the earlier ones.
    Shutdown,
    /// Has returned its unstarted tasks and cancelled the running ones.
    Stop,
    /// Every worker has exited, and `on_terminated` is running.
    Tidying,
    /// `on_terminated` has returned.
    Terminated,
}

/// A pool's gauges and counters.
///
/// Every task in `submitted` ends in exactly one of the six counters from `completed` to `expired`, before its handle
/// resolves. Under load the fields are not read at one instant; they are exact while the pool is
/// idle or every worker is blocked.
///
/// ```
/// # #[tokio::main] async fn main() -> Result<(), offramp::Error> {
/// let pool = offramp::ThreadPool::io();
/// pool.submit(|| ()).await?;
/// assert_eq!((pool.stats().submitted, pool.stats().completed), (1, 1));
/// # Ok(()) }
/// ```
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[cfg_attr(feature = "serde", derive(serde::Serialize))]
#[non_exhaustive]
pub struct Stats {
    /// Worker threads.
    pub threads: usize,
    /// Worker threads that are running a task.
    pub active: usize,
    /// The largest value of `threads` so far.
    pub largest_threads: usize,
    /// Admitted tasks for which no thread is available.
    pub queued: usize,
    /// Tasks and reservations in the wait queue, or pending behind a concurrency limit.
    pub waiting: usize,
    /// The part of `waiting` that is pending behind a concurrency limit.
    pub pending: usize,
    /// Whether the pool is shedding load: see [`Config::target_queue_delay`](crate::Config).
    pub is_overloaded: bool,
    /// Tasks submitted, including rejected ones.
    pub submitted: u64,
    /// Tasks that returned.
    pub completed: u64,
    /// Tasks that panicked.
    pub panicked: u64,
    /// Tasks rejected with `Full`, `ShutDown` or `SpawnFailed`.
    pub rejected: u64,
    /// Tasks that a rejection policy dropped or took.
    pub discarded: u64,
    /// Tasks aborted before they started, or removed by `shutdown_now`.
    pub cancelled: u64,
    /// Tasks that exceeded their queue timeout, or were shed.
    pub expired: u64,
    /// The part of `expired` that was shed.
    pub shed: u64,
    /// Tasks reported to [`on_slow_task`](crate::Builder::on_slow_task).
    pub slow: u64,
}

/// The counter of [`Stats`] in which a task ends.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Outcome {
    Completed,
    Panicked,
    Rejected,
    Discarded,
    Cancelled,
    Expired,
}

impl From<ErrorKind> for Outcome {
    fn from(kind: ErrorKind) -> Self {
        match kind {
            ErrorKind::Full | ErrorKind::ShutDown | ErrorKind::SpawnFailed => Self::Rejected,
            ErrorKind::Discarded => Self::Discarded,
            ErrorKind::Cancelled => Self::Cancelled,
            ErrorKind::Expired | ErrorKind::TimedOut => Self::Expired,
            ErrorKind::Panicked => Self::Panicked,
        }
    }
}

/// The current use of one concurrency limit.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[cfg_attr(feature = "serde", derive(serde::Serialize))]
#[non_exhaustive]
pub struct LimitStats {
    /// Waiting, queued and running tasks, and permits. At most `max_concurrency`.
    pub in_flight: usize,
    /// Tasks and reservations that wait for the limit.
    pub pending: usize,
}

/// A finished task, as the [`after_task`](crate::Builder::after_task) hook sees it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct TaskReport {
    /// The time from submission to start, including any wait for a slot or a limit.
    pub queued_for: Duration,
    /// The run time of the closure.
    pub ran_for: Duration,
    /// Whether the closure panicked.
    pub panicked: bool,
}

/// One worker thread, from [`ThreadPool::workers`](crate::ThreadPool::workers).
#[derive(Clone, Debug)]
#[cfg_attr(feature = "serde", derive(serde::Serialize))]
#[non_exhaustive]
pub struct WorkerInfo {
    /// The thread's name: `<pool name>-<number>`.
    pub name: String,
    /// The thread's state.
    pub state: WorkerState,
    /// The number of tasks that it has finished, including those that panicked.
    pub completed: u64,
    /// The task that it is running.
    pub task: Option<TaskInfo>,
    /// How long that task has been running.
    pub running_for: Option<Duration>,
    /// The `max_concurrency` of that task's concurrency limit, if it has one.
    pub max_concurrency: Option<usize>,
    /// Whether [`on_slow_task`](crate::Builder::on_slow_task) has reported that task.
    pub is_slow: bool,
    /// Whether the thread runs at [`ThreadPriority::Low`](crate::ThreadPriority::Low).
    pub is_low_priority: bool,
}

/// The state of a worker thread.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[cfg_attr(feature = "serde", derive(serde::Serialize))]
#[non_exhaustive]
pub enum WorkerState {
    /// Starting.
    New,
    /// Running a task.
    Running,
    /// Idle, with no timeout.
    Waiting,
    /// Idle, and exits after the keep-alive.
    TimedWaiting,
    /// Exiting.
    Exiting,
}
