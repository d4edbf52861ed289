//! [`Config`] and its validation.

use std::fmt;
use std::time::Duration;

use super::rejection::Rejection;
use crate::util::sync::get_cpu_count;

const MAX_THREADS: usize = 1 << 20;

/// The bound of the run queue, which holds admitted tasks until a thread starts them.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Queue {
    /// No queue: a task is admitted only if a thread is available for it.
    Handoff,
    /// At most this many tasks. Nothing is preallocated, and `Bounded(0)` is `Handoff`.
    Bounded(usize),
    /// No bound: the pool is never full.
    #[default]
    Unbounded,
}

/// Whether the pool queues a task or spawns a thread when its core threads are busy.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Growth {
    /// `QueueFirst`, but `ThreadsFirst` on an unbounded queue, where `max_threads` would otherwise
    /// have no effect.
    #[default]
    Auto,
    /// Java's order: core threads, then the queue, then overflow threads.
    QueueFirst,
    /// An idle thread, then a new one, then the queue.
    ThreadsFirst,
}

/// The settings of a pool that can change while it runs.
///
/// The pool's capacity is `max_threads` plus the queue bound; it is full when that many admitted
/// tasks are unfinished. `Duration::MAX` means "never" in every field.
///
/// ```
/// use offramp::{Builder, Config, Queue};
///
/// let mut config = Config::io();
/// config.queue = Queue::Bounded(100);
/// let pool = Builder::from(config).name("files").build()?;
/// # Ok::<(), offramp::ConfigError>(())
/// ```
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Config {
    /// The number of threads that stay alive while idle. Default: the number of CPUs.
    pub core_threads: usize,
    /// The maximum number of threads, from 1 to 2^20. Default: `core_threads`.
    ///
    /// Whether they are spawned before the queue is full depends on [`growth`](Self::growth).
    pub max_threads: usize,
    /// The idle time after which a thread above `core_threads` exits. Default: 60 s.
    pub keep_alive: Duration,
    /// Whether core threads also exit after `keep_alive`. Default: `false`.
    pub allow_core_timeout: bool,
    /// The run queue's bound. Default: `Unbounded`.
    pub queue: Queue,
    /// When threads above `core_threads` are spawned. Default: `Auto`, but `ThreadsFirst` where
    /// [`ThreadPool::builder`](crate::ThreadPool::builder) or a configuration file sets
    /// `max_threads` without `core_threads`.
    pub growth: Growth,
    /// The policy for a task that is submitted while the pool is full. Default: `Abort`.
    pub rejection: Rejection,
    /// The maximum number of tasks in the wait queue (`Wait` and `WaitFor`), and separately of tasks
    /// pending behind concurrency limits. Each holds its closure. Default: 1,000,000.
    pub max_waiting: usize,
    /// A task that has not started this long after its submission fails with `Expired`. Must not be
    /// zero. Default: `None`.
    pub queue_timeout: Option<Duration>,
    /// Enables load shedding, which bounds queue delay under sustained overload and tolerates
    /// bursts. Choose about the duration of one task. Must not be zero. Default: `None`.
    ///
    /// A task is *late* while it is unstarted and older than this target, counted from its
    /// submission or, behind a concurrency limit, from when the limit admits it. The pool becomes
    /// *overloaded* once it has had a late task throughout an interval of 20 targets, and recovers
    /// after an interval that was free of late tasks for more than half of the time. While it is
    /// overloaded, unstarted tasks older than twice the target fail with `Expired`, even if every
    /// worker is blocked. A burst that begins outside an overload and drains within one interval
    /// loses no task.
    ///
    /// These are neither shed nor counted as late: `High` priority tasks, tasks pending behind a
    /// concurrency limit, batch items, the tasks of stream and I/O adapters, and tasks with their
    /// own `queue_timeout(Duration::MAX)`.
    pub target_queue_delay: Option<Duration>,
}

impl Default for Config {
    fn default() -> Self {
        Self::fixed(get_cpu_count())
    }
}

impl Config {
    /// Exactly `threads` threads and an unbounded queue.
    pub fn fixed(threads: usize) -> Config {
        Self {
            core_threads: threads,
            max_threads: threads,
            keep_alive: Duration::from_mins(1),
            allow_core_timeout: false,
            queue: Queue::Unbounded,
            growth: Growth::Auto,
            rejection: Rejection::Abort,
            max_waiting: 1_000_000,
            queue_timeout: None,
            target_queue_delay: None,
        }
    }

    /// One thread, which runs tasks in order.
    pub fn single() -> Config {
        Self::fixed(1)
    }

    /// Up to 4,096 threads, spawned on demand and reused until they exit after 60 s idle. No queue.
    pub fn cached() -> Config {
        Self { max_threads: 4096, queue: Queue::Handoff, ..Self::fixed(0) }
    }

    /// For computation: one thread per CPU, a queue of 32 tasks per thread, and [`Rejection::Wait`].
    pub fn cpu() -> Config {
        let cpu_count = get_cpu_count();
        Self::fixed(cpu_count).with_backpressure(32 * cpu_count)
    }

    /// For blocking calls: up to 512 threads, which exit after 10 s idle, a queue of 1,024 tasks,
    /// and [`Rejection::Wait`].
    pub fn io() -> Config {
        Self { max_threads: 512, keep_alive: Duration::from_secs(10), ..Self::fixed(0) }
            .with_backpressure(1024)
    }

    fn with_backpressure(self, queue_bound: usize) -> Self {
        Self {
            queue: Queue::Bounded(queue_bound),
            growth: Growth::ThreadsFirst,
            rejection: Rejection::Wait,
            ..self
        }
    }

    /// Sets the thread counts of a default config, deriving each that is `None`.
    pub(crate) fn set_thread_counts(&mut self, core: Option<usize>, max: Option<usize>) {
        self.core_threads = core.unwrap_or_else(|| get_cpu_count().min(max.unwrap_or(usize::MAX)));
        self.max_threads = max.unwrap_or(self.core_threads.max(1));
        // Under `Auto`, a bounded queue would have to fill before the pool grew past the CPU count.
        if max.is_some() && core.is_none() {
            self.growth = Growth::ThreadsFirst;
        }
    }

    #[inline]
    pub(crate) fn get_queue_bound(&self) -> usize {
        match self.queue {
            Queue::Handoff => 0,
            Queue::Bounded(bound) => bound,
            Queue::Unbounded => usize::MAX,
        }
    }

    #[inline]
    pub(crate) fn grows_threads_first(&self) -> bool {
        matches!(
            (self.growth, self.queue),
            (Growth::ThreadsFirst, _) | (Growth::Auto, Queue::Unbounded)
        )
    }

    pub(crate) fn validate(&self, pool_name: &str) -> Result<(), ConfigError> {
        const ZERO_TIMEOUT: &str = "is 0s, so queued tasks would expire: increase it or unset it";
        let Self { core_threads: core, max_threads: max, .. } = *self;
        let (field, problem) = if pool_name.contains('\0') {
            ("name", format!("is {pool_name:?}, but a thread name cannot contain a NUL: remove it"))
        } else if max == 0 {
            ("max_threads", "is 0, so no task could run: make it at least 1".into())
        } else if max > MAX_THREADS {
            ("max_threads", format!("is {max}: make it at most {MAX_THREADS}"))
        } else if max < core {
            let fix = "raise max_threads or lower core_threads";
            ("max_threads", format!("is {max}, below core_threads ({core}): {fix}"))
        } else if self.allow_core_timeout && self.keep_alive.is_zero() {
            let fix = "increase it, or disable allow_core_timeout";
            ("keep_alive", format!("is 0s with allow_core_timeout: {fix}"))
        } else if self.queue_timeout == Some(Duration::ZERO) {
            ("queue_timeout", ZERO_TIMEOUT.into())
        } else if self.target_queue_delay == Some(Duration::ZERO) {
            ("target_queue_delay", ZERO_TIMEOUT.into())
        } else {
            return Ok(());
        };
        Err(ConfigError { pool_name: pool_name.into(), field, problem })
    }
}

/// An invalid setting. The message names the field, its value and the fix.
///
/// ```
/// let error = offramp::ThreadPool::builder().max_threads(0).build().unwrap_err();
/// assert_eq!(error.field(), "max_threads");
/// ```
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ConfigError {
    pool_name: String,
    field: &'static str,
    problem: String,
}

impl ConfigError {
    /// Returns the name of the invalid field.
    pub fn field(&self) -> &'static str {
        self.field
    }
}

impl fmt::Display for ConfigError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "pool {:?}: {} {}", self.pool_name, self.field, self.problem)
    }
}

impl std::error::Error for ConfigError {}
