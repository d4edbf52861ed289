//! A task with its own name, priority, timeout or rejection policy.

use std::borrow::Cow;
use std::fmt;
use std::panic::Location;
use std::sync::Arc;
use std::time::Duration;

use super::execute::Execute;
use super::join_handle::JoinHandle;
use super::permit::Reserve;
use super::submit::{execute_closure, submit_closure, try_submit_closure};
use crate::config::Rejection;
use crate::engine::{Limit, Shared, SubmitMode, SubmitOptions};
use crate::error::Rejected;
use crate::info::Priority;
use crate::task::{TaskKind, TaskOptions};

/// The options of one task, from [`ThreadPool::task`](crate::ThreadPool::task).
///
/// ```
/// # #[tokio::main] async fn main() -> Result<(), offramp::Error> {
/// # let pool = offramp::ThreadPool::io();
/// use offramp::Priority;
/// use std::time::Duration;
///
/// let check = pool.task().name("health").priority(Priority::High);
/// check.queue_timeout(Duration::from_secs(1)).submit(|| "ok").await?;
/// # Ok(()) }
/// ```
#[derive(Clone)]
#[must_use]
pub struct TaskBuilder<'a> {
    shared: &'a Arc<Shared>,
    task_options: TaskOptions,
    options: SubmitOptions,
}

impl<'a> TaskBuilder<'a> {
    #[inline]
    pub(super) fn new(shared: &'a Arc<Shared>, limit: Option<(Arc<Limit>, usize)>) -> Self {
        let options = SubmitOptions { limit, ..SubmitOptions::DEFAULT };
        Self { shared, task_options: TaskOptions::new(TaskKind::Submit), options }
    }

    /// Names the task for hooks, [`workers`](crate::ThreadPool::workers), logs and tokio-console.
    #[inline]
    pub fn name(mut self, name: impl Into<Cow<'static, str>>) -> Self {
        self.task_options.name = name.into().into();
        self
    }

    /// Orders the task in the run queue and in the wait queue.
    #[inline]
    pub fn priority(mut self, priority: Priority) -> Self {
        self.task_options.priority = priority;
        self
    }

    /// Makes the task fail with `Expired` unless it starts within `timeout`. `Duration::MAX` exempts
    /// it from the pool's queue timeout and from load shedding.
    #[inline]
    pub fn queue_timeout(mut self, timeout: Duration) -> Self {
        self.options.queue_timeout = Some(timeout);
        self
    }

    /// Replaces the pool's rejection policy for this task.
    #[inline]
    pub fn rejection(mut self, policy: Rejection) -> Self {
        self.options.rejection = Some(policy);
        self
    }

    /// As [`ThreadPool::submit`](crate::ThreadPool::submit).
    #[inline(always)]
    #[track_caller]
    pub fn submit<F, T>(mut self, task: F) -> JoinHandle<T>
    where
        F: FnOnce() -> T + Send + 'static,
        T: Send + 'static,
    {
        self.task_options.location = Location::caller();
        submit_closure(self.shared, &self.task_options, &self.options, task)
    }

    /// As [`ThreadPool::try_submit`](crate::ThreadPool::try_submit).
    ///
    /// # Errors
    ///
    /// `Full`, `ShutDown` or `SpawnFailed`. At a concurrency limit it is `Full` instead of pending.
    #[inline(always)]
    #[track_caller]
    pub fn try_submit<F, T>(mut self, task: F) -> Result<JoinHandle<T>, Rejected<F>>
    where
        F: FnOnce() -> T + Send + 'static,
        T: Send + 'static,
    {
        (self.task_options.location, self.options.mode) = (Location::caller(), SubmitMode::Try);
        try_submit_closure(self.shared, &self.task_options, &self.options, task)
    }

    /// As [`ThreadPool::execute`](crate::ThreadPool::execute).
    #[inline(always)]
    #[track_caller]
    pub fn execute(mut self, task: impl FnOnce() + Send + 'static) -> Execute {
        (self.task_options.location, self.task_options.kind) =
            (Location::caller(), TaskKind::Execute);
        execute_closure(self.shared, &self.task_options, &self.options, task)
    }

    /// As [`ThreadPool::reserve`](crate::ThreadPool::reserve), at this builder's priority.
    ///
    /// The permit's task has the builder's name, priority and queue timeout, which counts from
    /// [`Permit::submit`](crate::Permit::submit). Under a concurrency limit the permit holds one unit
    /// of the limit as well as a slot.
    ///
    /// ```
    /// # #[tokio::main] async fn main() -> Result<(), Box<dyn std::error::Error>> {
    /// # let pool = offramp::ThreadPool::io();
    /// let permit = pool.task().name("upload").priority(offramp::Priority::Low).reserve().await?;
    /// assert_eq!(permit.submit(|| 42).await?, 42);
    /// # Ok(()) }
    /// ```
    pub fn reserve(self) -> Reserve {
        Reserve::with_options(self.shared.clone(), self.task_options, self.options)
    }
}

impl fmt::Debug for TaskBuilder<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("TaskBuilder")
            .field("name", &self.task_options.name.as_str())
            .field("priority", &self.task_options.priority)
            .field("queue_timeout", &self.options.queue_timeout)
            .field("rejection", &self.options.rejection)
            .finish()
    }
}
