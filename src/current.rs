//! Cancellation, as a running task sees it.
//!
//! A thread cannot be stopped from outside, so [`abort`](crate::JoinHandle::abort) and
//! [`shutdown_now`](crate::ThreadPool::shutdown_now) set a flag that the task can act on. Outside a
//! task the flag is never set.
//!
//! ```
//! # #[tokio::main] async fn main() {
//! # let pool = offramp::ThreadPool::io();
//! use std::time::Duration;
//!
//! let poller = pool.submit(|| {
//!     while offramp::current::sleep(Duration::from_secs(1)).is_ok() {
//!         // Poll something.
//!     }
//! });
//! poller.abort();
//! # let _ = poller.await; }
//! ```

use std::sync::Arc;
use std::task::Poll;
use std::time::Duration;
use std::{fmt, io};

use futures::task::AtomicWaker;

use crate::runtime::{assert_blocking_allowed, block_on_until};
use crate::task::{CancelCallback, TaskRef, read_current_task};
use crate::util::time::Timestamp;

/// The running task's cancel flag is set.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Cancelled;

impl fmt::Display for Cancelled {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("the task was cancelled")
    }
}

impl std::error::Error for Cancelled {}

impl From<Cancelled> for io::Error {
    fn from(cancelled: Cancelled) -> Self {
        Self::other(cancelled)
    }
}

/// Returns `true` if the running task's cancel flag is set. It costs one atomic load.
///
/// ```
/// # #[tokio::main] async fn main() -> Result<(), Box<dyn std::error::Error>> {
/// # let pool = offramp::ThreadPool::io();
/// let search = pool.submit(|| {
///     let mut candidates = (1_u64..).take_while(|_| !offramp::current::is_cancelled());
///     candidates.find(|n| n * n > 1000)
/// });
/// assert_eq!(search.abort_on_drop().await?, Some(32));
/// # Ok(()) }
/// ```
#[inline]
pub fn is_cancelled() -> bool {
    read_current_task(|task| task.state().load().is_cancelled()).unwrap_or(false)
}

/// Blocks this thread for `duration`.
///
/// # Errors
///
/// Returns early with [`Cancelled`] if the running task is, or becomes, cancelled.
pub fn sleep(duration: Duration) -> Result<(), Cancelled> {
    let deadline = Timestamp::now().saturating_add(duration);
    block_until_cancelled(std::future::pending(), deadline).unwrap_or(Ok(()))
}

/// Runs `future` on this thread. Inside a task it can use the submitter's runtime.
///
/// To wait for another task of the same pool, use [`blocking_join`](crate::JoinHandle::blocking_join),
/// which cannot deadlock for lack of a thread.
///
/// ```
/// # #[tokio::main] async fn main() -> Result<(), Box<dyn std::error::Error>> {
/// # let pool = offramp::ThreadPool::io();
/// let (sender, mut receiver) = tokio::sync::mpsc::channel(1);
/// let task = pool.submit(move || offramp::current::block_on(receiver.recv()));
/// sender.send(5).await?;
/// assert_eq!(task.await??, Some(5));
/// # Ok(()) }
/// ```
///
/// # Errors
///
/// Drops `future` and returns [`Cancelled`] if the running task is, or becomes, cancelled.
///
/// # Panics
///
/// In async code.
#[track_caller]
pub fn block_on<F: Future>(future: F) -> Result<F::Output, Cancelled> {
    assert_blocking_allowed("current::block_on");
    block_until_cancelled(future, Timestamp::MAX).expect("`Timestamp::MAX` is never reached")
}

fn block_until_cancelled<F: Future>(
    future: F,
    deadline: Timestamp,
) -> Option<Result<F::Output, Cancelled>> {
    let cancellable = async {
        let waker = Arc::new(AtomicWaker::new());
        let callback_waker = waker.clone();
        let _guard = on_cancel(move || callback_waker.wake())?;
        let mut future = std::pin::pin!(future);
        let poll = |cx: &mut std::task::Context<'_>| {
            waker.register(cx.waker());
            if is_cancelled() {
                Poll::Ready(Err(Cancelled))
            } else {
                future.as_mut().poll(cx).map(Ok)
            }
        };
        std::future::poll_fn(poll).await
    };
    block_on_until(cancellable, deadline)
}

/// Calls `callback` once if the running task is cancelled while the guard exists. Use it to interrupt
/// a blocking call: shut down a socket, interrupt a query, kill a child process.
///
/// The callback runs on the cancelling thread, which may be an async one, so it must not block.
///
/// ```
/// # #[tokio::main] async fn main() {
/// # let pool = offramp::ThreadPool::io();
/// let task = pool.submit(|| {
///     let (sender, receiver) = std::sync::mpsc::channel();
///     // Without the `?`, a task that is already cancelled would enter the blocking call.
///     let _guard = offramp::current::on_cancel(move || _ = sender.send("interrupted"))?;
///     Ok::<_, offramp::Cancelled>(receiver.recv())
/// });
/// task.abort();
/// # let _ = task.await; }
/// ```
///
/// # Errors
///
/// [`Cancelled`] if the task is already cancelled. The callback is dropped without a call.
pub fn on_cancel(callback: impl FnOnce() + Send + 'static) -> Result<CancelGuard, Cancelled> {
    let callback = Arc::new(CancelCallback::new(callback));
    let guard = CancelGuard { task: read_current_task(TaskRef::clone), callback };
    let is_registered = guard.task.as_ref().is_none_or(|t| t.add_cancel_callback(&guard.callback));
    if is_registered { Ok(guard) } else { Err(Cancelled) }
}

/// Keeps an [`on_cancel`] callback registered.
///
/// Dropping it unregisters the callback, and waits for it if it is running on another thread.
#[must_use = "dropping `CancelGuard` unregisters the callback"]
pub struct CancelGuard {
    task: Option<TaskRef>,
    callback: Arc<CancelCallback>,
}

impl Drop for CancelGuard {
    fn drop(&mut self) {
        if let Some(task) = &self.task {
            task.remove_cancel_callback(&self.callback);
        }
        self.callback.disable();
    }
}

impl fmt::Debug for CancelGuard {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("CancelGuard").finish_non_exhaustive()
    }
}
