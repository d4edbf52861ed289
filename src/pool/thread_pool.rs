//! [`ThreadPool`]: submitting to it, observing it and reconfiguring it.

use std::sync::Arc;
use std::{fmt, io};

use super::execute::Execute;
use super::join_handle::JoinHandle;
use super::permit::{Permit, Reserve};
use super::submit::{execute_closure, submit_closure, try_submit_closure};
use super::task_builder::TaskBuilder;
use crate::config::{Config, ConfigError};
use crate::engine::{Shared, SubmitMode, SubmitOptions};
use crate::error::{Error, Rejected};
use crate::info::TaskInfo;
use crate::stats::{PoolState, Stats, WorkerInfo};
use crate::task::{TaskKind, TaskOptions};

/// A pool of threads for blocking work.
///
/// Clones share one pool. Dropping the last clone [closes](Self::close) it, and its tasks still run
/// unless the process exits first. A tokio runtime waits for the tasks that were submitted from it; a
/// program without one calls [`blocking_shutdown`](Self::blocking_shutdown).
///
/// ```
/// # #[tokio::main] async fn main() -> std::io::Result<()> {
/// let pool = offramp::ThreadPool::io();
/// let manifest = pool.submit(|| std::fs::read_to_string("Cargo.toml")).await??;
/// assert!(manifest.contains("offramp"));
/// # Ok(()) }
/// ```
#[derive(Clone)]
pub struct ThreadPool(Arc<CloseOnDrop>);

struct CloseOnDrop(Arc<Shared>);

impl Drop for CloseOnDrop {
    fn drop(&mut self) {
        self.0.close();
    }
}

impl ThreadPool {
    pub(super) fn new(shared: Arc<Shared>) -> Self {
        Self(Arc::new(CloseOnDrop(shared)))
    }

    #[inline]
    pub(crate) fn shared(&self) -> &Arc<Shared> {
        &self.0.0
    }

    /// Submits `task` and returns a handle to its result.
    ///
    /// If the pool is full, its [`Rejection`](crate::Rejection) policy applies. This never blocks,
    /// unless that policy is `CallerRuns`. A rejected task is dropped on this thread.
    ///
    /// The task runs in the caller's `tracing` span and tokio runtime context.
    ///
    /// ```
    /// # #[tokio::main] async fn main() -> Result<(), offramp::Error> {
    /// # let pool = offramp::ThreadPool::cpu();
    /// assert_eq!(pool.submit(|| (1..=10).sum::<u32>()).await?, 55);
    /// # Ok(()) }
    /// ```
    #[inline(always)]
    #[track_caller]
    pub fn submit<F, T>(&self, task: F) -> JoinHandle<T>
    where
        F: FnOnce() -> T + Send + 'static,
        T: Send + 'static,
    {
        submit_closure(
            self.shared(),
            &TaskOptions::new(TaskKind::Submit),
            &SubmitOptions::DEFAULT,
            task,
        )
    }

    /// As [`submit`](Self::submit), but ignores the rejection policy and returns a rejected closure.
    ///
    /// ```
    /// # #[tokio::main] async fn main() -> std::io::Result<()> {
    /// # let pool = offramp::ThreadPool::cpu();
    /// assert_eq!(pool.try_submit(|| 1)?.await?, 1);
    /// # Ok(()) }
    /// ```
    ///
    /// # Errors
    ///
    /// `Full`, `ShutDown` or `SpawnFailed`.
    #[inline(always)]
    #[track_caller]
    pub fn try_submit<F, T>(&self, task: F) -> Result<JoinHandle<T>, Rejected<F>>
    where
        F: FnOnce() -> T + Send + 'static,
        T: Send + 'static,
    {
        let options = &const {
            SubmitOptions {
                mode: SubmitMode::Try,
                rejection: None,
                queue_timeout: None,
                limit: None,
            }
        };
        try_submit_closure(self.shared(), &TaskOptions::new(TaskKind::Submit), options, task)
    }

    /// Submits a detached `task`. The future is ready once the task is admitted, so a loop that awaits
    /// it runs no faster than the pool. Dropping the future does not cancel the task.
    ///
    /// ```
    /// # #[tokio::main] async fn main() -> Result<(), offramp::Error> {
    /// # let pool = offramp::ThreadPool::cpu();
    /// for line_number in 0..1000 {
    ///     pool.execute(move || drop(line_number.to_string())).await?;
    /// }
    /// pool.shutdown().await;
    /// # Ok(()) }
    /// ```
    #[inline(always)]
    #[track_caller]
    pub fn execute(&self, task: impl FnOnce() + Send + 'static) -> Execute {
        execute_closure(
            self.shared(),
            &TaskOptions::new(TaskKind::Execute),
            &SubmitOptions::DEFAULT,
            task,
        )
    }

    /// Returns a builder for a task with its own name, priority, queue timeout or rejection policy.
    #[inline]
    pub fn task(&self) -> TaskBuilder<'_> {
        TaskBuilder::new(self.shared(), None)
    }

    /// Waits for a slot, under any rejection policy, so that a task's input need not exist until there
    /// is capacity for it. See [`Permit`] for an example.
    pub fn reserve(&self) -> Reserve {
        Reserve::new(self.shared().clone(), false)
    }

    /// Reserves a slot if one is free now. It overtakes no waiter, and changes no counter.
    ///
    /// ```
    /// let pool = offramp::ThreadPool::builder().threads(1).queue(offramp::Queue::Handoff).build()?;
    /// let _permit = pool.try_reserve()?;
    /// assert!(pool.try_reserve().is_err());
    /// # Ok::<(), Box<dyn std::error::Error>>(())
    /// ```
    ///
    /// # Errors
    ///
    /// `Full` or `ShutDown`.
    pub fn try_reserve(&self) -> Result<Permit, Error> {
        Permit::try_acquire(self.shared())
    }

    /// Returns the name that appears in the pool's thread names, errors, logs and metrics.
    pub fn name(&self) -> &str {
        self.shared().name()
    }

    /// Returns the current settings.
    pub fn config(&self) -> Config {
        self.shared().get_config().0
    }

    /// Changes the settings atomically. `change` is called again after a concurrent change.
    ///
    /// Waiters are admitted and threads spawned at once. A lower `max_threads` retires idle threads
    /// now, and busy ones after their task. A smaller queue drops nothing. A new `queue_timeout` or
    /// `rejection` applies to later tasks.
    ///
    /// ```
    /// let pool = offramp::ThreadPool::io();
    /// pool.reconfigure(|config| config.max_threads = 64)?;
    /// # Ok::<(), offramp::ConfigError>(())
    /// ```
    ///
    /// # Errors
    ///
    /// If the new settings are invalid. Nothing has changed then.
    pub fn reconfigure(&self, mut change: impl FnMut(&mut Config)) -> Result<(), ConfigError> {
        loop {
            let (mut config, version) = self.shared().get_config();
            change(&mut config);
            config.validate(self.name())?;
            if self.shared().try_set_config(config, version) {
                return Ok(());
            }
        }
    }

    /// Spawns one core thread. Returns `false` if none is missing or the pool is closed.
    ///
    /// # Errors
    ///
    /// If the thread cannot be spawned.
    pub fn prestart_core_thread(&self) -> io::Result<bool> {
        Ok(self.shared().prestart_worker().map_err(|cause| self.shared().create_error(cause))?)
    }

    /// Spawns the missing core threads, and returns their count.
    ///
    /// # Errors
    ///
    /// If a thread cannot be spawned. Those spawned before it stay.
    pub fn prestart_core_threads(&self) -> io::Result<usize> {
        let (core_threads, mut spawn_count) = (self.shared().get_limits().core_threads, 0);
        while spawn_count < core_threads && self.prestart_core_thread()? {
            spawn_count += 1;
        }
        Ok(spawn_count)
    }

    /// Returns the run state.
    pub fn state(&self) -> PoolState {
        self.shared().get_state()
    }

    /// Returns the gauges and counters. It takes time in proportion to the thread count.
    pub fn stats(&self) -> Stats {
        self.shared().get_stats()
    }

    /// Returns what each thread is doing, oldest thread first. It never waits for a task.
    ///
    /// ```
    /// # let pool = offramp::ThreadPool::io();
    /// for worker in pool.workers() {
    ///     println!("{}: {:?} for {:?}", worker.name, worker.task, worker.running_for);
    /// }
    /// ```
    pub fn workers(&self) -> Vec<WorkerInfo> {
        self.shared().describe_workers()
    }

    /// Returns the unstarted tasks: the queued ones, then the waiting, then the pending, each by
    /// priority and then in submission order. Submissions may wait while it copies the queues.
    ///
    /// ```
    /// # let pool = offramp::ThreadPool::io();
    /// for task in pool.queued_tasks() {
    ///     println!("{:?} from {}", task.name(), task.location());
    /// }
    /// ```
    pub fn queued_tasks(&self) -> Vec<TaskInfo> {
        self.shared().describe_unstarted_tasks()
    }
}

impl fmt::Debug for ThreadPool {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("ThreadPool")
            .field("name", &self.name())
            .field("state", &self.state())
            .finish_non_exhaustive()
    }
}

impl std::panic::UnwindSafe for ThreadPool {}
impl std::panic::RefUnwindSafe for ThreadPool {}
