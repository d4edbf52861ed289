//! Building a pool.

use std::time::Duration;
use std::{fmt, io};

use super::thread_pool::ThreadPool;
use crate::config::{Config, ConfigError, Growth, Queue, Rejection};
use crate::engine::{Hooks, Shared, ThreadPriority, WorkerThread};
use crate::info::TaskInfo;
use crate::stats::TaskReport;
use crate::util::sync::thread::JoinHandle;

impl ThreadPool {
    /// Returns a builder that starts from the default [`Config`].
    pub fn builder() -> Builder {
        Builder::default()
    }

    /// Returns a new pool for computation, from [`Config::cpu`], named `offramp-cpu`.
    pub fn cpu() -> ThreadPool {
        Builder::from(Config::cpu()).name("offramp-cpu").build().expect("the preset is valid")
    }

    /// Returns a new pool for blocking calls, from [`Config::io`], named `offramp-io`.
    pub fn io() -> ThreadPool {
        Builder::from(Config::io()).name("offramp-io").build().expect("the preset is valid")
    }
}

/// Builds a [`ThreadPool`], from the defaults or [from a `Config`](Config).
///
/// A hook that panics is logged, and changes nothing else.
///
/// ```
/// use offramp::{Queue, Rejection, ThreadPool};
///
/// let pool = ThreadPool::builder()
///     .name("thumbnails")
///     .max_threads(8)
///     .queue(Queue::Bounded(100))
///     .rejection(Rejection::Wait)
///     .build()?;
/// # Ok::<(), offramp::ConfigError>(())
/// ```
#[must_use]
pub struct Builder {
    /// The three options below override it.
    config: Config,
    is_from_config: bool,
    core_threads: Option<usize>,
    max_threads: Option<usize>,
    growth: Option<Growth>,
    name: String,
    hooks: Hooks,
}

impl Default for Builder {
    fn default() -> Self {
        Self::new(Config::single(), false)
    }
}

impl From<Config> for Builder {
    fn from(config: Config) -> Self {
        Self::new(config, true)
    }
}

impl Builder {
    fn new(config: Config, is_from_config: bool) -> Self {
        let (core_threads, max_threads, growth, hooks) = Default::default();
        Self {
            config,
            is_from_config,
            core_threads,
            max_threads,
            growth,
            name: "offramp".into(),
            hooks,
        }
    }

    /// Sets [`Config::core_threads`]. It raises `max_threads` to match, unless that is set too.
    pub fn core_threads(mut self, threads: usize) -> Self {
        self.core_threads = Some(threads);
        self
    }

    /// Sets [`Config::max_threads`]. It lowers `core_threads` to match, unless that is set too.
    ///
    /// On [`ThreadPool::builder`], setting neither `core_threads` nor `growth` beside it selects
    /// [`Growth::ThreadsFirst`], so that the threads are used before the queue.
    pub fn max_threads(mut self, threads: usize) -> Self {
        self.max_threads = Some(threads);
        self
    }

    /// Sets both `core_threads` and `max_threads`.
    pub fn threads(self, threads: usize) -> Self {
        self.core_threads(threads).max_threads(threads)
    }

    /// Sets [`Config::keep_alive`].
    pub fn keep_alive(mut self, time: Duration) -> Self {
        self.config.keep_alive = time;
        self
    }

    /// Sets [`Config::allow_core_timeout`].
    pub fn allow_core_timeout(mut self, allow: bool) -> Self {
        self.config.allow_core_timeout = allow;
        self
    }

    /// Sets [`Config::queue`].
    pub fn queue(mut self, queue: Queue) -> Self {
        self.config.queue = queue;
        self
    }

    /// Sets [`Config::growth`].
    pub fn growth(mut self, growth: Growth) -> Self {
        self.growth = Some(growth);
        self
    }

    /// Sets [`Config::rejection`].
    pub fn rejection(mut self, policy: Rejection) -> Self {
        self.config.rejection = policy;
        self
    }

    /// Sets [`Config::max_waiting`].
    pub fn max_waiting(mut self, tasks: usize) -> Self {
        self.config.max_waiting = tasks;
        self
    }

    /// Sets [`Config::queue_timeout`].
    pub fn queue_timeout(mut self, timeout: Duration) -> Self {
        self.config.queue_timeout = Some(timeout);
        self
    }

    /// Sets [`Config::target_queue_delay`], which enables load shedding.
    ///
    /// ```
    /// use offramp::{Builder, Config};
    /// use std::time::Duration;
    ///
    /// // For tasks of about 20 ms.
    /// let pool = Builder::from(Config::cpu()).target_queue_delay(Duration::from_millis(20)).build()?;
    /// # Ok::<(), offramp::ConfigError>(())
    /// ```
    pub fn target_queue_delay(mut self, target: Duration) -> Self {
        self.config.target_queue_delay = Some(target);
        self
    }

    /// Names the pool in errors, logs and metrics. Each thread is named `<name>-<n>`, with the lowest
    /// unused `n` from 1. Default: `offramp`. Pools with one name overwrite each other's gauges.
    pub fn name(mut self, name: impl Into<String>) -> Self {
        self.name = name.into();
        self
    }

    /// Sets the stack size of each worker, in bytes. Default: std's.
    pub fn stack_size(mut self, bytes: usize) -> Self {
        self.hooks.stack_size = Some(bytes);
        self
    }

    /// With `true`, unfinished tasks do not delay the runtime that they came from: returning from
    /// `main` ends them, and a paused clock auto-advances. Default: `false`.
    pub fn daemon(mut self, daemon: bool) -> Self {
        self.hooks.is_daemon = daemon;
        self
    }

    /// With `false`, no worker or handle ever spins. Default: `true`, which spins for some microseconds,
    /// only while that uses less CPU time than a wake-up, and never on one CPU. A handle may wake itself
    /// once before it spins, so that other async tasks run first.
    pub fn spin(mut self, spin: bool) -> Self {
        self.hooks.is_spin_disabled = !spin;
        self
    }

    /// Sets the OS priority of the workers. With `Low`, a saturated CPU pool barely delays the async
    /// threads. It needs no privileges; a failure is logged once. Only Linux is tested.
    ///
    /// Threads that a task spawns itself, including through tokio's `spawn_blocking`, inherit the low
    /// priority. Those that offramp spawns do not. A low-priority task that holds a lock can be
    /// preempted for a long time, so it should share none with async code.
    ///
    /// ```
    /// use offramp::{Builder, Config, ThreadPriority};
    ///
    /// let pool = Builder::from(Config::cpu()).thread_priority(ThreadPriority::Low).build()?;
    /// # Ok::<(), offramp::ConfigError>(())
    /// ```
    pub fn thread_priority(mut self, priority: ThreadPriority) -> Self {
        self.hooks.thread_priority = priority;
        self
    }

    /// Sets the function that spawns each worker's thread, which must call [`WorkerThread::run`].
    ///
    /// It runs on the thread that needs a worker, which may be an async one, so it must not block. If
    /// it fails or panics, the task queues for a live worker, or with none fails with `SpawnFailed`.
    ///
    /// ```
    /// let pool = offramp::ThreadPool::builder()
    ///     .thread_factory(|worker| {
    ///         std::thread::Builder::new().name(worker.name().into()).spawn(|| worker.run())
    ///     })
    ///     .build()?;
    /// # Ok::<(), offramp::ConfigError>(())
    /// ```
    pub fn thread_factory(
        mut self,
        factory: impl Fn(WorkerThread) -> io::Result<JoinHandle<()>> + Send + Sync + 'static,
    ) -> Self {
        self.hooks.factory = Some(Box::new(factory));
        self
    }

    /// Runs `hook` on each worker before its first task, outside any runtime context. The task that
    /// the worker was spawned for may wait for it.
    pub fn on_thread_start(mut self, hook: impl Fn() + Send + Sync + 'static) -> Self {
        self.hooks.on_thread_start = Some(Box::new(hook));
        self
    }

    /// Runs `hook` on each worker as it exits.
    pub fn on_thread_stop(mut self, hook: impl Fn() + Send + Sync + 'static) -> Self {
        self.hooks.on_thread_stop = Some(Box::new(hook));
        self
    }

    /// Runs `hook` on the worker before each task, in the task's span and runtime context.
    pub fn before_task(mut self, hook: impl Fn(&TaskInfo) + Send + Sync + 'static) -> Self {
        self.hooks.before_task = Some(Box::new(hook));
        self
    }

    /// Runs `hook` on the worker after each task, before its handle resolves.
    ///
    /// ```
    /// let pool = offramp::ThreadPool::builder()
    ///     .after_task(|task, report| println!("{task} ran for {:?}", report.ran_for))
    ///     .build()?;
    /// # Ok::<(), offramp::ConfigError>(())
    /// ```
    pub fn after_task(
        mut self,
        hook: impl Fn(&TaskInfo, &TaskReport) + Send + Sync + 'static,
    ) -> Self {
        self.hooks.after_task = Some(Box::new(hook));
        self
    }

    /// Calls `hook` once for each task that is still running after `threshold`, with its run time so
    /// far. It runs on a thread of its own, so a blocked call delays only other reports.
    ///
    /// ```
    /// let pool = offramp::ThreadPool::builder()
    ///     .on_slow_task(std::time::Duration::from_secs(5), |task, time| eprintln!("{task}: {time:?}"))
    ///     .build()?;
    /// # Ok::<(), offramp::ConfigError>(())
    /// ```
    pub fn on_slow_task(
        mut self,
        threshold: Duration,
        hook: impl Fn(&TaskInfo, Duration) + Send + Sync + 'static,
    ) -> Self {
        self.hooks.on_slow_task = Some((threshold, Box::new(hook)));
        self
    }

    /// Runs `hook` once when the pool closes, on a thread of its own.
    pub fn on_shutdown(mut self, hook: impl Fn() + Send + Sync + 'static) -> Self {
        self.hooks.on_shutdown = Some(Box::new(hook));
        self
    }

    /// Runs `hook` once after `on_shutdown`, on the same thread, when every worker has exited.
    pub fn on_terminated(mut self, hook: impl Fn() + Send + Sync + 'static) -> Self {
        self.hooks.on_terminated = Some(Box::new(hook));
        self
    }

    /// Carries a task-local, thread-local or OpenTelemetry context from each submitter into its task.
    ///
    /// `capture` runs on the submitting thread. `scope` runs on the task's thread, and must call its
    /// second argument, which runs the closure and never unwinds. If either panics, or `scope` does not
    /// make that call, the task ends as `Panicked`. Several contexts nest, the first outermost.
    ///
    /// ```
    /// tokio::task_local!(static REQUEST_ID: u64);
    ///
    /// # #[tokio::main] async fn main() -> Result<(), Box<dyn std::error::Error>> {
    /// let pool = offramp::ThreadPool::builder()
    ///     .propagate_context(
    ///         || REQUEST_ID.try_get().ok(),
    ///         |id, run| match id {
    ///             Some(id) => REQUEST_ID.sync_scope(id, run),
    ///             None => run(),
    ///         },
    ///     )
    ///     .build()?;
    /// let handler = async { pool.submit(|| REQUEST_ID.get()).await };
    /// assert_eq!(REQUEST_ID.scope(7, handler).await?, 7);
    /// # Ok(()) }
    /// ```
    pub fn propagate_context<C: Send + 'static>(
        mut self,
        capture: impl Fn() -> C + Send + Sync + 'static,
        scope: impl Fn(C, &mut dyn FnMut()) + Send + Sync + 'static,
    ) -> Self {
        let scope = std::sync::Arc::new(scope);
        self.hooks.context_captures.push(Box::new(move || {
            let (context, scope) = (capture(), scope.clone());
            Box::new(move |run| scope(context, run))
        }));
        self
    }

    /// Builds the pool. This spawns no thread and needs no runtime.
    ///
    /// # Errors
    ///
    /// If `max_threads` is 0, below `core_threads` or above 2^20; if `keep_alive` is zero with
    /// `allow_core_timeout`; if `queue_timeout` or `target_queue_delay` is zero; or if the name
    /// contains a NUL.
    pub fn build(self) -> Result<ThreadPool, ConfigError> {
        let config = self.resolve_config();
        config.validate(&self.name)?;
        Ok(ThreadPool::new(Shared::new(&self.name, config, self.hooks)))
    }

    fn resolve_config(&self) -> Config {
        let (mut config, core, max) = (self.config.clone(), self.core_threads, self.max_threads);
        if self.is_from_config {
            let Config { core_threads: base_core, max_threads: base_max, .. } = config;
            config.core_threads = core.unwrap_or(base_core.min(max.unwrap_or(usize::MAX)));
            config.max_threads = max.unwrap_or(base_max.max(core.unwrap_or(0)));
        } else {
            config.set_thread_counts(core, max);
        }
        config.growth = self.growth.unwrap_or(config.growth);
        config
    }
}

impl fmt::Debug for Builder {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Builder")
            .field("name", &self.name)
            .field("config", &self.resolve_config())
            .finish_non_exhaustive()
    }
}
