//! A concurrency limit that shares a pool's threads.

use std::fmt;
use std::sync::Arc;

use super::join_handle::JoinHandle;
use super::task_builder::TaskBuilder;
use super::thread_pool::ThreadPool;
use crate::engine::{Limit, SubmitOptions};
use crate::stats::LimitStats;
use crate::task::Job;

impl ThreadPool {
    /// Returns a view of this pool that has at most `max_concurrency` tasks in flight. 0 means 1.
    pub fn limited(&self, max_concurrency: usize) -> LimitedPool {
        let limit = Limit::new(self.shared().clone(), max_concurrency.max(1), None);
        LimitedPool { pool: self.clone(), limit, max_pending: usize::MAX }
    }
}

/// A concurrency limit on a pool, from [`ThreadPool::limited`]. Clones share the limit, and keep the
/// pool open.
///
/// A task within the limit is submitted as usual. The others are *pending*: they hold no thread and no
/// slot, and proceed in submission order, whatever their priority. They then wait for a slot under
/// every rejection policy. So a limit of 1 is a serial executor, and each of its tasks sees the writes
/// of the one before.
///
/// Aborts, queue timeouts, shutdown and dropping a polled [`JoinHandle`] treat a pending task as a
/// waiting one. The pool's `max_waiting` also bounds the pending tasks of all its limits together.
///
/// ```
/// # #[tokio::main] async fn main() -> Result<(), offramp::Error> {
/// let log_writer = offramp::ThreadPool::io().limited(1).max_pending(1000);
/// let first = log_writer.submit(|| println!("first"));
/// log_writer.submit(|| println!("second")).await?;
/// first.await?;
/// # Ok(()) }
/// ```
#[derive(Clone)]
pub struct LimitedPool {
    pool: ThreadPool,
    limit: Arc<Limit>,
    max_pending: usize,
}

impl LimitedPool {
    /// Makes a submission through this value, or its later clones, fail with `Full` when `count` tasks
    /// are pending. Batch items and reservations are exempt. Default: no maximum, so one limit can
    /// fill the pool's `max_waiting`, and the pending tasks of its other limits are then rejected.
    #[must_use]
    pub fn max_pending(mut self, count: usize) -> Self {
        self.max_pending = count;
        self
    }

    /// As [`ThreadPool::submit`], under the limit.
    #[inline(always)]
    #[track_caller]
    pub fn submit<F, T>(&self, task: F) -> JoinHandle<T>
    where
        F: FnOnce() -> T + Send + 'static,
        T: Send + 'static,
    {
        self.task().submit(task)
    }

    /// As [`ThreadPool::task`], under the limit.
    pub fn task(&self) -> TaskBuilder<'_> {
        TaskBuilder::new(self.pool.shared(), Some((self.limit.clone(), self.max_pending)))
    }

    /// Returns the in-flight and pending counts.
    pub fn stats(&self) -> LimitStats {
        self.limit.get_stats()
    }

    pub(crate) fn submit_job(&self, job: Job) {
        let limit = Some((self.limit.clone(), self.max_pending));
        self.pool.shared().submit_job(job, SubmitOptions { limit, ..SubmitOptions::DEFAULT });
    }

    pub(crate) fn get_parallelism(&self) -> usize {
        self.limit.max_concurrency().min(self.pool.shared().get_limits().max_threads)
    }

    pub(crate) fn pool(&self) -> &ThreadPool {
        &self.pool
    }
}

impl fmt::Debug for LimitedPool {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("LimitedPool")
            .field("pool", &self.pool)
            .field("max_concurrency", &self.limit.max_concurrency())
            .field("stats", &self.stats())
            .finish_non_exhaustive()
    }
}
