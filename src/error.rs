//! Why a task has no result.

use std::any::Any;
use std::sync::{Arc, Mutex, PoisonError};
use std::time::Duration;
use std::{fmt, io};

use crate::info::{PoolInfo, TaskId, TaskInfo};
use crate::util::panic::{Payload, get_panic_message};

/// The category of an [`Error`].
///
/// With any kind but `Panicked` and `TimedOut`, the closure never started and never will.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum ErrorKind {
    /// The pool, or a concurrency limit, was at capacity.
    Full,
    /// A rejection policy dropped the task.
    Discarded,
    /// The pool was shut down.
    ShutDown,
    /// The task needed a new thread, which could not be spawned.
    SpawnFailed,
    /// The task was aborted before it started.
    Cancelled,
    /// The task did not start within its timeout, or was shed during an overload.
    Expired,
    /// The task panicked.
    Panicked,
    /// The task was still running when its batch timed out.
    TimedOut,
}

/// The cause of an [`Error`], with the setting that it names.
#[derive(Clone, Debug)]
pub(crate) enum Cause {
    AtCapacity { capacity: usize },
    MaxWaiting(usize),
    WaitTimeout(Duration),
    MaxConcurrency(usize),
    MaxPending { max_concurrency: usize, max_pending: usize },
    MaxWaitingPending(usize),
    Discarded,
    ShutDown,
    AdapterShutDown,
    JobDropped,
    SpawnFailed(Arc<io::Error>),
    Cancelled,
    QueueTimeout(Duration),
    Shed { target: Duration },
    BatchTimeoutUnstarted(Duration),
    BatchTimeoutRunning(Duration),
    Panicked(Option<String>),
}

impl Cause {
    pub(crate) fn kind(&self) -> ErrorKind {
        match self {
            Self::AtCapacity { .. }
            | Self::MaxWaiting(_)
            | Self::WaitTimeout(_)
            | Self::MaxConcurrency(_)
            | Self::MaxPending { .. }
            | Self::MaxWaitingPending(_) => ErrorKind::Full,
            Self::Discarded => ErrorKind::Discarded,
            Self::ShutDown | Self::AdapterShutDown | Self::JobDropped => ErrorKind::ShutDown,
            Self::SpawnFailed(_) => ErrorKind::SpawnFailed,
            Self::Cancelled => ErrorKind::Cancelled,
            Self::QueueTimeout(_) | Self::Shed { .. } | Self::BatchTimeoutUnstarted(_) => {
                ErrorKind::Expired
            }
            Self::BatchTimeoutRunning(_) => ErrorKind::TimedOut,
            Self::Panicked(_) => ErrorKind::Panicked,
        }
    }
}

impl fmt::Display for Cause {
    #[rustfmt::skip]
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::AtCapacity { capacity } => write!(f, "at capacity: max_threads + queue bound = {capacity}"),
            Self::MaxWaiting(max) => write!(f, "at capacity, and the wait queue reached max_waiting = {max}"),
            Self::WaitTimeout(timeout) => write!(f, "at capacity: no slot within the wait timeout of {timeout:?}"),
            Self::MaxConcurrency(max) => write!(f, "at the concurrency limit: max_concurrency = {max}"),
            Self::MaxPending { max_concurrency, max_pending } => write!(
                f, "at the concurrency limit (max_concurrency = {max_concurrency}), and its pending tasks reached max_pending = {max_pending}"
            ),
            Self::MaxWaitingPending(max) => write!(f, "at a concurrency limit, and the pool's pending tasks reached max_waiting = {max}"),
            Self::Discarded => f.write_str("at capacity, and the rejection policy discarded the task"),
            Self::ShutDown => f.write_str("shut down before the task started"),
            Self::AdapterShutDown => f.write_str("shut down before the stream, reader or writer finished"),
            Self::JobDropped => f.write_str("the Job was dropped before it ran"),
            Self::SpawnFailed(_) => f.write_str("failed to spawn a worker thread"),
            Self::Cancelled => f.write_str("the task was cancelled before it started"),
            Self::QueueTimeout(timeout) => write!(f, "task expired: not started within queue_timeout = {timeout:?}"),
            Self::Shed { target } => write!(f, "task shed: overloaded, and not started within twice target_queue_delay = {target:?}"),
            Self::BatchTimeoutUnstarted(timeout) => write!(f, "batch timeout of {timeout:?} elapsed before the task started"),
            Self::BatchTimeoutRunning(timeout) => write!(f, "batch timeout of {timeout:?} elapsed while the task was running"),
            Self::Panicked(Some(message)) => write!(f, "the task panicked: {message}"),
            Self::Panicked(None) => f.write_str("the task panicked"),
        }
    }
}

/// Why a task has no result. The message names the pool, the cause and the setting involved.
///
/// ```
/// # #[tokio::main] async fn main() {
/// let pool = offramp::ThreadPool::cpu();
/// let error = pool.submit(|| panic!("oh no")).await.unwrap_err();
/// assert_eq!(error.to_string(), r#"pool "offramp-cpu": the task panicked: oh no"#);
/// # }
/// ```
pub struct Error(Box<Inner>);

struct Inner {
    pool: Arc<PoolInfo>,
    cause: Cause,
    task_id: Option<TaskId>,
    /// The mutex is never locked: it makes the error `Sync`.
    payload: Option<Mutex<Payload>>,
}

impl Error {
    pub(crate) fn new(pool: &Arc<PoolInfo>, cause: Cause, task_id: Option<TaskId>) -> Self {
        Self(Box::new(Inner { pool: pool.clone(), cause, task_id, payload: None }))
    }

    pub(crate) fn from_panic(
        pool: &Arc<PoolInfo>,
        payload: Payload,
        task_id: Option<TaskId>,
    ) -> Self {
        let cause = Cause::Panicked(get_panic_message(&payload).map(Into::into));
        let mut error = Self::new(pool, cause, task_id);
        error.0.payload = Some(Mutex::new(payload));
        error
    }

    /// Logs the error of a task that has no handle to return it, unless the user chose that outcome.
    pub(crate) fn log_unobserved(&self, task: &TaskInfo) {
        let message = match self.kind() {
            ErrorKind::Discarded | ErrorKind::Cancelled => return,
            ErrorKind::Panicked => "detached task panicked",
            _ => "detached task dropped before it started",
        };
        self.0.pool.log_task_warning(task, self, message);
    }

    /// Returns the category of the error.
    pub fn kind(&self) -> ErrorKind {
        self.0.cause.kind()
    }

    /// Returns the id of the task that failed. It is `None` if there was no task, as for `reserve`.
    pub fn task_id(&self) -> Option<TaskId> {
        self.0.task_id
    }

    /// Returns `true` if the task panicked.
    pub fn is_panic(&self) -> bool {
        self.kind() == ErrorKind::Panicked
    }

    /// Returns `true` if the task was aborted before it started. An error can be neither this nor a
    /// panic: see [`ErrorKind`].
    pub fn is_cancelled(&self) -> bool {
        self.kind() == ErrorKind::Cancelled
    }

    /// Returns the panic's payload, for [`std::panic::resume_unwind`].
    ///
    /// # Panics
    ///
    /// If the task did not panic.
    #[track_caller]
    pub fn into_panic(self) -> Box<dyn Any + Send> {
        self.try_into_panic().expect("`into_panic` called on an error that is not a panic")
    }

    /// Returns the panic's payload.
    ///
    /// # Errors
    ///
    /// Returns `self` if the task did not panic.
    pub fn try_into_panic(mut self) -> Result<Box<dyn Any + Send>, Error> {
        let payload = self.0.payload.take().ok_or(self)?;
        Ok(payload.into_inner().unwrap_or_else(PoisonError::into_inner))
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "pool {:?}: {}", self.0.pool.name(), self.0.cause)
    }
}

impl fmt::Debug for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match std::error::Error::source(self) {
            Some(source) => write!(f, "{:?}({self}: {source})", self.kind()),
            None => write!(f, "{:?}({self})", self.kind()),
        }
    }
}

impl std::error::Error for Error {
    fn source(&self) -> Option<&(dyn std::error::Error + 'static)> {
        match &self.0.cause {
            Cause::SpawnFailed(error) => Some(&**error),
            _ => None,
        }
    }
}

/// `Full` becomes `ResourceBusy`, `ShutDown` becomes `BrokenPipe`, and both timeouts become
/// `TimedOut`. Nothing becomes `Interrupted`, which I/O loops would retry.
impl From<Error> for io::Error {
    fn from(error: Error) -> Self {
        let kind = match (&error.0.cause, error.kind()) {
            (Cause::SpawnFailed(cause), _) if cause.kind() != io::ErrorKind::Interrupted => {
                cause.kind()
            }
            (_, ErrorKind::Full | ErrorKind::Discarded) => io::ErrorKind::ResourceBusy,
            (_, ErrorKind::ShutDown) => io::ErrorKind::BrokenPipe,
            (_, ErrorKind::Expired | ErrorKind::TimedOut) => io::ErrorKind::TimedOut,
            _ => io::ErrorKind::Other,
        };
        Self::new(kind, error)
    }
}

/// The error of `try_submit`, which contains the rejected closure.
///
/// ```
/// let pool = offramp::ThreadPool::io();
/// pool.close();
/// let rejected = pool.try_submit(|| 5).unwrap_err();
/// assert_eq!(rejected.kind(), offramp::ErrorKind::ShutDown);
/// assert_eq!(rejected.into_inner()(), 5);
/// ```
pub struct Rejected<F> {
    error: Error,
    closure: F,
}

impl<F> Rejected<F> {
    pub(crate) fn new(error: Error, closure: F) -> Self {
        Self { error, closure }
    }

    /// Returns `Full`, `ShutDown` or `SpawnFailed`.
    pub fn kind(&self) -> ErrorKind {
        self.error.kind()
    }

    /// Returns the closure, which has not run.
    pub fn into_inner(self) -> F {
        self.closure
    }
}

impl<F> fmt::Debug for Rejected<F> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Rejected").field(&self.error).finish()
    }
}

impl<F> fmt::Display for Rejected<F> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.error.fmt(f)
    }
}

impl<F> std::error::Error for Rejected<F> {
    fn source(&self) -> Option<&(dyn std::error::Error + 'static)> {
        self.error.source()
    }
}

impl<F> From<Rejected<F>> for Error {
    fn from(rejected: Rejected<F>) -> Self {
        rejected.error
    }
}

impl<F> From<Rejected<F>> for io::Error {
    fn from(rejected: Rejected<F>) -> Self {
        rejected.error.into()
    }
}
