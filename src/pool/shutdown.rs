//! Closing a pool, and waiting for its termination.

use std::pin::pin;
use std::sync::Arc;
use std::task::Poll;
use std::time::Duration;

use super::thread_pool::ThreadPool;
use crate::engine::Shared;
use crate::error::Cause;
use crate::info::TaskInfo;
use crate::runtime::{Timeout, assert_blocking_allowed, block_on, block_on_until};
use crate::task::Job;
use crate::util::time::Timestamp;

/// The result of [`ThreadPool::shutdown_timeout`].
#[derive(Debug)]
#[non_exhaustive]
pub struct ShutdownReport {
    /// Whether the pool terminated.
    pub terminated: bool,
    /// Tasks that had not started by the deadline. Their handles have resolved with `ShutDown`.
    pub unstarted: Vec<TaskInfo>,
    /// Tasks that ignored their cancel flag.
    pub still_running: Vec<TaskInfo>,
}

/// Each of these can be called repeatedly and concurrently, from any thread. The async ones do nothing
/// until they are polled, and do not keep the pool open.
impl ThreadPool {
    /// Rejects new tasks, and lets all earlier ones run, including waiting ones. It does not wait.
    pub fn close(&self) {
        self.shared().close();
    }

    /// [`close`](Self::close), then [`terminated`](Self::terminated).
    ///
    /// ```
    /// # #[tokio::main] async fn main() -> Result<(), Box<dyn std::error::Error>> {
    /// # let pool = offramp::ThreadPool::io();
    /// let earlier = pool.submit(|| 1);
    /// pool.shutdown().await;
    /// assert_eq!(earlier.await?, 1);
    /// assert_eq!(pool.submit(|| 2).await.unwrap_err().kind(), offramp::ErrorKind::ShutDown);
    /// # Ok(()) }
    /// ```
    pub fn shutdown(&self) -> impl Future<Output = ()> + Send + 'static + use<> {
        let shared = self.shared().clone();
        async move {
            shared.close();
            shared.wait_for_termination().await;
        }
    }

    /// [`shutdown`](Self::shutdown) with a deadline, even if a task is blocked.
    ///
    /// After `grace` it calls [`shutdown_now`](Self::shutdown_now), drops the unstarted tasks, and
    /// waits a tenth of `grace`, at most a second, for the cancelled ones to return.
    ///
    /// ```
    /// # #[tokio::main] async fn main() {
    /// # let pool = offramp::ThreadPool::io();
    /// let report = pool.shutdown_timeout(std::time::Duration::from_secs(10)).await;
    /// assert!(report.terminated, "still running: {:?}", report.still_running);
    /// # }
    /// ```
    ///
    /// # Panics
    ///
    /// If it has to wait outside a tokio runtime with timers.
    ///
    /// # Cancel safety
    ///
    /// Dropped before the deadline, it leaves the pool draining.
    pub fn shutdown_timeout(
        &self,
        grace: Duration,
    ) -> impl Future<Output = ShutdownReport> + Send + 'static + use<> {
        let shared = self.shared().clone();
        async move { drain_pool(&shared, grace, |timeout| wait_with_timeout(&shared, timeout)).await }
    }

    /// [`shutdown_timeout`](Self::shutdown_timeout) for code with no runtime, where returning from
    /// `main` would end the unfinished tasks.
    ///
    /// ```
    /// let pool = offramp::ThreadPool::io();
    /// pool.submit(|| println!("saved")).detach();
    /// assert!(pool.blocking_shutdown(std::time::Duration::from_secs(10)).terminated);
    /// ```
    ///
    /// # Panics
    ///
    /// In async code.
    #[track_caller]
    pub fn blocking_shutdown(&self, grace: Duration) -> ShutdownReport {
        assert_blocking_allowed("blocking_shutdown");
        let wait = |timeout| {
            let deadline = Timestamp::now().saturating_add(timeout);
            std::future::ready(
                block_on_until(self.shared().wait_for_termination(), deadline).is_some(),
            )
        };
        block_on(drain_pool(self.shared(), grace, wait))
    }

    /// Closes the pool, sets the cancel flag of every running task, and returns the unstarted tasks in
    /// the order in which they would have started. It does not wait.
    ///
    /// A returned task's handle resolves when its [`Job`] is run or dropped.
    ///
    /// ```
    /// # let pool = offramp::ThreadPool::io();
    /// for job in pool.shutdown_now() {
    ///     eprintln!("{} never started", job.info());
    /// }
    /// ```
    pub fn shutdown_now(&self) -> Vec<Job> {
        self.shared().stop(Cause::JobDropped)
    }

    /// Waits up to `timeout` for the pool to terminate, and returns `true` if it did. It does not
    /// close the pool.
    ///
    /// # Panics
    ///
    /// If it has to wait outside a tokio runtime with timers.
    pub fn await_termination(
        &self,
        timeout: Duration,
    ) -> impl Future<Output = bool> + Send + 'static + use<> {
        let shared = self.shared().clone();
        async move { wait_with_timeout(&shared, timeout).await }
    }

    /// Waits until `on_terminated` has run and every worker thread has exited, including its
    /// thread-local destructors. It does not close the pool.
    pub fn terminated(&self) -> impl Future<Output = ()> + Send + 'static + use<> {
        let shared = self.shared().clone();
        async move { shared.wait_for_termination().await }
    }
}

/// `wait` returns `true` if the pool terminates within its argument.
async fn drain_pool<W: Future<Output = bool>>(
    shared: &Arc<Shared>,
    grace: Duration,
    wait: impl Fn(Duration) -> W,
) -> ShutdownReport {
    shared.close();
    let (mut terminated, mut unstarted) = (wait(grace).await, Vec::new());
    if !terminated {
        unstarted = shared.stop(Cause::ShutDown).into_iter().map(|job| job.info()).collect();
        terminated = wait((grace / 10).min(Duration::from_secs(1))).await;
    }
    let still_running = shared.list_running_tasks().iter().map(|task| task.get_info()).collect();
    ShutdownReport { terminated, unstarted, still_running }
}

async fn wait_with_timeout(shared: &Arc<Shared>, timeout: Duration) -> bool {
    let (mut termination, mut timeout) =
        (pin!(shared.wait_for_termination()), Timeout::new(timeout));
    let poll = |cx: &mut std::task::Context<'_>| match termination.as_mut().poll(cx) {
        Poll::Pending if timeout.poll_elapsed(cx) => Poll::Ready(false),
        poll => poll.map(|()| true),
    };
    std::future::poll_fn(poll).await
}
