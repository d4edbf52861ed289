//! Waiting for a task's result, and aborting the task.

use std::cell::RefCell;
use std::fmt;
use std::future::poll_fn;
use std::panic::{RefUnwindSafe, UnwindSafe};
use std::pin::Pin;
use std::task::{Context, Poll, ready};

use tokio::task::coop;

use crate::engine::{abort_task, cancel_unstarted, help_joined_task, is_waiting_for_capacity};
use crate::error::Error;
use crate::info::TaskId;
use crate::runtime::{assert_blocking_allowed, block_on};
use crate::task::{OutputRef, QueueState, Snapshot, TaskRef};
use crate::util::caller_spin::{CallerSpin, WaitStrategy};
use crate::util::panic::drop_user_value;
use crate::util::sync::const_thread_local;

/// A future of a task's result.
///
/// The task is submitted whether or not the handle is polled, and dropping the handle detaches it.
/// There is one exception. If the handle has been polled and the task still waits for capacity or for
/// a concurrency limit, dropping it cancels the task, as dropping a semaphore's `acquire` does. So a
/// caller that times out leaves nothing behind. [`detach_on_drop`](Self::detach_on_drop) opts out.
///
/// ```
/// # #[tokio::main] async fn main() -> Result<(), Box<dyn std::error::Error>> {
/// # let pool = offramp::ThreadPool::io();
/// let handle = pool.submit(|| 6 * 7);
/// let result = tokio::time::timeout(std::time::Duration::from_secs(60), handle).await?;
/// assert_eq!(result?, 42);
/// # Ok(()) }
/// ```
///
/// # Cancel safety
///
/// Awaiting `&mut handle` is cancel safe: no result is lost if another `select!` branch completes.
#[must_use = "only the handle reports a rejection; call `detach` to run the task without one"]
pub struct JoinHandle<T> {
    output: OutputRef<T>,
    drop_action: DropAction,
    /// `None` until it is selected, at the first wait.
    wait_strategy: Option<WaitStrategy>,
}

#[derive(Clone, Copy, PartialEq)]
enum DropAction {
    /// Detaches. The first poll changes it to `CancelIfWaiting`.
    Default,
    CancelIfWaiting,
    Detach,
    Abort,
}

const_thread_local!(static CALLER_SPIN: RefCell<CallerSpin> = RefCell::new(CallerSpin::new()));

impl<T> JoinHandle<T> {
    #[inline]
    pub(crate) fn new(output: OutputRef<T>, may_spin: bool) -> Self {
        let wait_strategy = (!may_spin).then_some(WaitStrategy::RegisterWaker);
        Self { output, drop_action: DropAction::Default, wait_strategy }
    }

    /// Cancels the task.
    ///
    /// If it has not started, its closure is dropped on this thread, its slot is released, and the
    /// handle returns `Cancelled`. If it is running, its [cancel flag](crate::current) is set, and the
    /// handle returns whatever the closure returns.
    ///
    /// ```
    /// # #[tokio::main] async fn main() -> Result<(), Box<dyn std::error::Error>> {
    /// # let pool = offramp::ThreadPool::io();
    /// let handle = pool.submit(|| offramp::current::sleep(std::time::Duration::MAX));
    /// handle.abort();
    /// match handle.await {
    ///     Ok(output) => assert_eq!(output, Err(offramp::Cancelled)), // It had started.
    ///     Err(error) => assert!(error.is_cancelled()),
    /// }
    /// # Ok(()) }
    /// ```
    pub fn abort(&self) {
        abort_task(self.output.task());
    }

    /// Cancels the task as [`abort`](Self::abort) does if it has not started, and returns `true`.
    /// Otherwise returns `false` and does not set the cancel flag.
    ///
    /// ```
    /// # #[tokio::main] async fn main() -> Result<(), Box<dyn std::error::Error>> {
    /// # let pool = offramp::ThreadPool::io();
    /// let handle = pool.submit(|| "sent");
    /// if !handle.try_cancel() {
    ///     assert_eq!(handle.await?, "sent");
    /// }
    /// # Ok(()) }
    /// ```
    pub fn try_cancel(&self) -> bool {
        cancel_unstarted(self.output.task(), |_| true).is_some()
    }

    /// Returns a handle that can only abort the task, and can be cloned.
    pub fn abort_handle(&self) -> AbortHandle {
        AbortHandle(self.output.task().clone())
    }

    /// Returns `true` if the task has finished, or can no longer start.
    #[inline]
    pub fn is_finished(&self) -> bool {
        self.output.task().is_finished()
    }

    /// Returns the task's id.
    pub fn id(&self) -> TaskId {
        self.output.task().id()
    }

    /// Makes dropping this handle [`abort`](Self::abort) the task.
    ///
    /// ```
    /// # #[tokio::main] async fn main() -> Result<(), Box<dyn std::error::Error>> {
    /// # let pool = offramp::ThreadPool::io();
    /// use std::time::Duration;
    ///
    /// let search = pool.submit(|| offramp::current::sleep(Duration::MAX)).abort_on_drop();
    /// assert!(tokio::time::timeout(Duration::from_millis(10), search).await.is_err());
    /// pool.shutdown().await; // The timeout has aborted the task.
    /// # Ok(()) }
    /// ```
    pub fn abort_on_drop(mut self) -> JoinHandle<T> {
        self.drop_action = DropAction::Abort;
        self
    }

    /// Makes dropping this handle always detach the task, for work that must run even if its caller
    /// times out. It overrides an earlier `abort_on_drop`.
    ///
    /// ```
    /// # #[tokio::main] async fn main() -> Result<(), Box<dyn std::error::Error>> {
    /// # let pool = offramp::ThreadPool::io();
    /// # fn write_audit_record() {}
    /// let write = pool.submit(write_audit_record).detach_on_drop();
    /// if tokio::time::timeout(std::time::Duration::from_secs(1), write).await.is_err() {
    ///     println!("the write continues in the background");
    /// }
    /// # Ok(()) }
    /// ```
    pub fn detach_on_drop(mut self) -> JoinHandle<T> {
        self.drop_action = DropAction::Detach;
        self
    }

    /// Drops the handle and lets the task run. If it is rejected, expires or panics, that is logged.
    pub fn detach(self) {
        drop(self.detach_on_drop());
    }

    /// Blocks this thread until the task finishes.
    ///
    /// On one of the pool's own workers, a task that has not started is run now, even beyond
    /// `max_threads`, so joining a child never deadlocks for lack of a thread. It runs on a temporary
    /// thread if this one's stack is in use or it is inside [`WorkerLocal::with`](crate::WorkerLocal).
    ///
    /// ```
    /// let pool = offramp::ThreadPool::builder().threads(1).build()?;
    /// let same_pool = pool.clone();
    /// let parent = pool.submit(move || same_pool.submit(|| 42).blocking_join());
    /// assert_eq!(parent.blocking_join()??, 42);
    /// # Ok::<(), Box<dyn std::error::Error>>(())
    /// ```
    ///
    /// # Errors
    ///
    /// As awaiting the handle. `SpawnFailed` if the temporary thread cannot be spawned.
    ///
    /// # Panics
    ///
    /// In async code. Also if the task is pending behind a concurrency limit whose in-flight tasks
    /// all join its pending tasks, which would deadlock.
    #[track_caller]
    pub fn blocking_join(mut self) -> Result<T, Error> {
        assert_blocking_allowed("blocking_join");
        // The waker is also called when the task, as a `Job`, enters a pool.
        let poll = |cx: &mut Context<'_>| {
            let poll = self.poll_state(cx, Snapshot::is_finished);
            if poll.is_pending() {
                help_joined_task(self.output.task())?;
            }
            poll.map(Ok::<_, usize>)
        };
        if let Err(max_concurrency) = block_on(poll_fn(poll)) {
            panic!(
                "`blocking_join` would deadlock: every in-flight task of the concurrency limit \
                 (max_concurrency = {max_concurrency}) joins a task that is pending behind that limit"
            );
        }
        self.take_output()
    }

    /// Returns `true` if `is_ready` holds, after a spin if that is likely to be cheaper than a wake-up.
    #[inline]
    pub(crate) fn spin_until(
        &mut self,
        cx: &Context<'_>,
        is_ready: impl Fn(Snapshot) -> bool,
    ) -> bool {
        is_ready(self.get_state())
            || self.take_wait_strategy(cx) == WaitStrategy::Spin && self.spin(is_ready)
    }

    /// A handle spins at most once.
    #[inline]
    fn take_wait_strategy(&mut self, cx: &Context<'_>) -> WaitStrategy {
        let select = || CALLER_SPIN.with(|spin| spin.borrow_mut().select_strategy(cx.waker()));
        self.wait_strategy.replace(WaitStrategy::RegisterWaker).unwrap_or_else(select)
    }

    #[inline]
    fn spin(&self, is_ready: impl Fn(Snapshot) -> bool) -> bool {
        CALLER_SPIN.with(|spin| spin.borrow_mut().spin(|_| is_ready(self.get_state())))
    }

    /// Ready once `is_ready` holds. It must hold for a finished task.
    #[inline]
    pub(crate) fn poll_state(
        &mut self,
        cx: &Context<'_>,
        is_ready: impl Fn(Snapshot) -> bool,
    ) -> Poll<()> {
        let is_ready =
            is_ready(self.get_state()) || is_ready(self.output.register_waker(cx.waker()));
        if is_ready { Poll::Ready(()) } else { Poll::Pending }
    }

    #[inline]
    pub(super) fn get_state(&self) -> Snapshot {
        self.output.task().state().load()
    }

    /// The task must have finished.
    #[inline]
    #[track_caller]
    pub(crate) fn take_output(&mut self) -> Result<T, Error> {
        record_result();
        self.output.take().expect("`JoinHandle` polled after completion")
    }
}

/// Allows this thread's next spin.
#[inline]
pub(super) fn record_result() {
    CALLER_SPIN.with(|spin| spin.borrow_mut().record_progress());
}

impl<T> Future for JoinHandle<T> {
    type Output = Result<T, Error>;

    #[inline]
    fn poll(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Self::Output> {
        if self.drop_action == DropAction::Default {
            self.drop_action = DropAction::CancelIfWaiting;
        }
        let budget = ready!(coop::poll_proceed(cx));
        if !self.is_finished() {
            match self.take_wait_strategy(cx) {
                WaitStrategy::YieldThenSpin => {
                    self.wait_strategy = Some(WaitStrategy::Spin);
                    cx.waker().wake_by_ref();
                    return Poll::Pending;
                }
                WaitStrategy::Spin if self.spin(Snapshot::is_finished) => {}
                _ => ready!(self.poll_state(cx, Snapshot::is_finished)),
            }
        }
        budget.made_progress();
        Poll::Ready(self.take_output())
    }
}

impl<T> Drop for JoinHandle<T> {
    #[inline]
    fn drop(&mut self) {
        if !self.output.is_released() {
            apply_drop_action(self.output.task(), self.drop_action);
            match self.output.detach() {
                Some(error) if self.drop_action == DropAction::Abort => drop_user_value(error),
                Some(error) => self.output.task().discard_error(error),
                None => {}
            }
        }
    }
}

fn apply_drop_action(task: &TaskRef, action: DropAction) {
    let has_no_slot = |state| matches!(state, QueueState::Waiting | QueueState::Pending);
    if action == DropAction::Abort {
        abort_task(task);
    } else if action == DropAction::CancelIfWaiting
        && is_waiting_for_capacity(task)
        && let Some(context) = cancel_unstarted(task, has_no_slot)
    {
        let reason = "its polled `JoinHandle` was dropped while it waited for capacity";
        context.pool().log_task_warning(
            &task.get_info(),
            &reason,
            "task cancelled before it started",
        );
    }
}

impl<T> fmt::Debug for JoinHandle<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("JoinHandle")
            .field("id", &self.id())
            .field("finished", &self.is_finished())
            .finish()
    }
}

impl<T> UnwindSafe for JoinHandle<T> {}
impl<T> RefUnwindSafe for JoinHandle<T> {}

/// Aborts a task without owning its result. From [`JoinHandle::abort_handle`].
///
/// ```
/// # #[tokio::main] async fn main() -> Result<(), Box<dyn std::error::Error>> {
/// # let pool = offramp::ThreadPool::io();
/// let handle = pool.submit(|| offramp::current::sleep(std::time::Duration::MAX));
/// let abort_handle = handle.abort_handle();
/// handle.detach();
/// abort_handle.abort();
/// pool.shutdown().await;
/// assert!(abort_handle.is_finished());
/// # Ok(()) }
/// ```
#[derive(Clone)]
pub struct AbortHandle(TaskRef);

impl AbortHandle {
    /// As [`JoinHandle::abort`].
    pub fn abort(&self) {
        abort_task(&self.0);
    }

    /// Returns `true` if the task has finished, or can no longer start.
    pub fn is_finished(&self) -> bool {
        self.0.is_finished()
    }

    /// Returns the task's id.
    pub fn id(&self) -> TaskId {
        self.0.id()
    }
}

impl fmt::Debug for AbortHandle {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("AbortHandle").field("id", &self.id()).finish()
    }
}

impl UnwindSafe for AbortHandle {}
impl RefUnwindSafe for AbortHandle {}
