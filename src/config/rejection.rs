//! What happens to a task when the pool is full.

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use crate::info::TaskInfo;
use crate::stats::Stats;
use crate::task::Job;

/// What happens to a new task when the pool is full. After shutdown every policy returns `ShutDown`.
///
/// ```
/// # #[tokio::main] async fn main() -> Result<(), Box<dyn std::error::Error>> {
/// use offramp::{ErrorKind, Queue, Rejection, ThreadPool};
///
/// let builder = ThreadPool::builder().threads(1).queue(Queue::Handoff);
/// let pool = builder.rejection(Rejection::Discard).build()?;
/// let _only_slot = pool.reserve().await?;
/// assert_eq!(pool.submit(|| ()).await.unwrap_err().kind(), ErrorKind::Discarded);
/// # Ok(()) }
/// ```
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Rejection {
    /// The task is dropped, and its handle returns `Full`.
    #[default]
    Abort,
    /// The task is dropped, and its handle returns `Discarded`. `execute` returns `Ok`.
    Discard,
    /// The task replaces the oldest queued task of the lowest priority not above its own, whose
    /// handle returns `Discarded`. With no such task, as `Discard`.
    DiscardOldest,
    /// The task runs inside `submit`, without task hooks. This blocks an async caller's thread, and
    /// tokio's blocking calls panic there.
    CallerRuns,
    /// The task joins the wait queue, and blocks no thread. Past `max_waiting`, as `Abort`.
    Wait,
    /// As `Wait`, but the handle returns `Full` if the task has no slot within this timeout.
    WaitFor(Duration),
    /// A handler decides: see [`Rejection::custom`].
    Custom(CustomRejection),
}

impl Rejection {
    /// Returns a policy that decides for each task. If `handler` picks no action, or panics first,
    /// the action is `Abort`.
    ///
    /// It runs inside `submit`, possibly on an async thread, so it must not block.
    ///
    /// ```
    /// use offramp::{Executor, Rejection, ThreadPool};
    ///
    /// let overflow_pool = ThreadPool::io();
    /// let policy = Rejection::custom(move |full| match full.info().name() {
    ///     Some("optional") => full.discard(),
    ///     _ => overflow_pool.execute_job(full.into_job()),
    /// });
    /// ```
    pub fn custom(handler: impl Fn(Saturated<'_>) + Send + Sync + 'static) -> Rejection {
        Self::Custom(CustomRejection(Arc::new(handler)))
    }

    /// Returns the action of a built-in policy, or else the custom handler.
    #[inline]
    pub(crate) fn get_action(&self) -> Result<RejectionAction, &CustomRejection> {
        Ok(match self {
            Self::Abort => RejectionAction::Abort,
            Self::Discard => RejectionAction::Discard,
            Self::DiscardOldest => RejectionAction::DiscardOldest,
            Self::CallerRuns => RejectionAction::CallerRuns,
            Self::Wait => RejectionAction::WaitFor(Duration::MAX),
            Self::WaitFor(timeout) => RejectionAction::WaitFor(*timeout),
            Self::Custom(handler) => return Err(handler),
        })
    }

    #[inline]
    pub(crate) fn get_wait_timeout(&self) -> Option<Duration> {
        let Ok(RejectionAction::WaitFor(timeout)) = self.get_action() else { return None };
        Some(timeout)
    }
}

/// The handler inside [`Rejection::Custom`]. It equals only its own clones.
#[derive(Clone)]
pub struct CustomRejection(Arc<dyn Fn(Saturated<'_>) + Send + Sync>);

impl CustomRejection {
    /// Calls the handler, which calls `apply` at most once.
    pub(crate) fn call_handler(
        &self,
        task: &TaskInfo,
        stats: Stats,
        apply: &mut dyn FnMut(RejectionAction) -> Option<Job>,
    ) {
        (self.0)(Saturated { task, stats, apply });
    }
}

impl PartialEq for CustomRejection {
    fn eq(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.0, &other.0)
    }
}

impl Eq for CustomRejection {}

impl fmt::Debug for CustomRejection {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("..")
    }
}

/// The decision of a built-in or custom policy.
#[derive(Clone, Copy, Debug)]
pub(crate) enum RejectionAction {
    Abort,
    Discard,
    DiscardOldest,
    CallerRuns,
    WaitFor(Duration),
    IntoJob,
}

/// A task that found the pool full: the argument of a [custom policy](Rejection::custom).
pub struct Saturated<'a> {
    task: &'a TaskInfo,
    stats: Stats,
    apply: &'a mut dyn FnMut(RejectionAction) -> Option<Job>,
}

impl Saturated<'_> {
    /// Returns the pool's statistics just after it was found full.
    pub fn stats(&self) -> Stats {
        self.stats
    }

    /// Returns the task's id, name and call site.
    pub fn info(&self) -> TaskInfo {
        self.task.clone()
    }

    /// As [`Rejection::Abort`].
    pub fn abort(self) {
        (self.apply)(RejectionAction::Abort);
    }

    /// As [`Rejection::Discard`].
    pub fn discard(self) {
        (self.apply)(RejectionAction::Discard);
    }

    /// As [`Rejection::DiscardOldest`].
    pub fn discard_oldest(self) {
        (self.apply)(RejectionAction::DiscardOldest);
    }

    /// As [`Rejection::CallerRuns`].
    pub fn caller_runs(self) {
        (self.apply)(RejectionAction::CallerRuns);
    }

    /// As [`Rejection::Wait`].
    pub fn wait(self) {
        self.wait_for(Duration::MAX);
    }

    /// As [`Rejection::WaitFor`].
    pub fn wait_for(self, time: Duration) {
        (self.apply)(RejectionAction::WaitFor(time));
    }

    /// Takes the task out of the pool, to run it or pass it on, now or later. The pool counts it as
    /// discarded. It stays within its concurrency limit, if any, until it has run or been dropped.
    pub fn into_job(self) -> Job {
        (self.apply)(RejectionAction::IntoJob).expect("`IntoJob` always returns the job")
    }
}

impl fmt::Debug for Saturated<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Saturated").field("task", self.task).field("stats", &self.stats).finish()
    }
}
