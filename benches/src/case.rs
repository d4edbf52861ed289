//! The parameters of a benchmark case.

use std::time::Duration;

use clap::ValueEnum;
use serde::{Deserialize, Serialize};
use tracing::level_filters::LevelFilter;

use crate::implementation::Implementation;
use crate::measurement::Metric;
use crate::task::TaskMix;

/// The queue bound of the workloads that fill the queue.
pub const SMALL_QUEUE_BOUND: usize = 16;
/// The sleep of each task in the overload workload, and offramp's `target_queue_delay` there.
pub const OVERLOAD_TASK_DURATION: Duration = Duration::from_millis(1);

#[derive(Clone)]
pub struct Case {
    pub name: String,
    pub suite: Suite,
    pub workload: Workload,
    pub api: SubmitApi,
    pub environment: Environment,
    pub topologies: Vec<Topology>,
    pub peers: PeerSet,
    /// The metric that is charted, and by which slow peers are eliminated.
    pub metric: Metric,
    pub warm_up: Duration,
    pub duration: Duration,
    pub sample_count: usize,
}

#[derive(Clone, Copy, PartialEq, ValueEnum, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Suite {
    /// Open and closed loops of tasks that compute, sleep or read.
    RealLoad,
    /// Empty tasks.
    Overhead,
    /// Load shedding, thread priority, concurrency limits and adapters.
    Capabilities,
    /// More real load: long tasks, low rates and an HTTP service.
    Secondary,
    /// Other interfaces, sizes and environments.
    Extended,
}
serde_plain::derive_display_from_serialize!(Suite);

impl Suite {
    pub fn is_primary(self) -> bool {
        !matches!(self, Self::Secondary | Self::Extended)
    }
}

/// The runtime flavor and the pool's thread limit.
#[derive(Clone, Copy, PartialEq, ValueEnum, Serialize, Deserialize)]
pub enum Topology {
    /// A `current_thread` runtime; `Config::cpu()` with 2 threads.
    #[value(name = "current/2")]
    #[serde(rename = "current/2")]
    Current2,
    /// A multi-thread runtime; `Config::cpu()` with 2 threads.
    #[value(name = "multi/2")]
    #[serde(rename = "multi/2")]
    Multi2,
    /// A multi-thread runtime; `Config::io()` with up to 64 threads.
    #[value(name = "multi/64")]
    #[serde(rename = "multi/64")]
    Multi64,
}
serde_plain::derive_display_from_serialize!(Topology);

/// The first peer of a case is its baseline, which always uses `spawn_blocking`.
#[derive(Clone, Copy)]
pub enum PeerSet {
    All,
    /// `spawn_blocking`, and other peers on request.
    Baseline,
    /// No other peer can run the workload.
    Only(&'static [Implementation]),
}

#[derive(Clone, Copy)]
pub enum Workload {
    /// Poisson arrivals at `rate` per second, each handled by a new async task.
    OpenLoop { rate: u32, mix: TaskMix },
    /// Each caller awaits one task after another.
    ClosedLoop { caller_count: usize, mix: TaskMix },
    /// A closed loop of empty tasks on a small queue. Peers use a semaphore.
    Backpressure { caller_count: usize },
    /// The latency of async requests that do not use the pool, beside a closed loop that does.
    AsyncLatency { caller_count: usize, mix: TaskMix },
    /// One caller repeats a batch of `task_count` tasks.
    Batch { operation: BatchOperation, task_count: u64 },
    /// Each OS thread repeats a small burst of empty tasks.
    SubmittingThreads { thread_count: usize },
    /// Submissions to a full pool. Peers use `Semaphore::try_acquire`.
    Rejection,
    /// A closed loop of empty tasks under a concurrency limit.
    Limited { caller_count: usize, limit: Limit },
    /// An open loop at `offered_load` times the pool's capacity, with callers that time out.
    Overload { offered_load: f64 },
    /// Reads each of `file_count` cached files through a new adapter.
    Read { file_count: u64, file_size: usize, call_size: usize },
    /// Overwrites a cached file through a new adapter, and flushes it.
    Write { file_size: usize, call_size: usize },
    /// Sums an iterator of integers through a new adapter.
    Stream { item_count: u64 },
    /// axum answers each request of `wrk` with a SQLite query.
    Service,
    /// Builds a pool and awaits one task.
    FirstTask,
    /// Joins `thread_count` idle threads.
    Shutdown { thread_count: usize },
}

#[derive(Clone, Copy)]
pub enum Limit {
    /// One task at a time. Peers use a semaphore, or have one thread.
    Serial,
    /// A limit for each key. Peers use a map of semaphores.
    Keyed { key_count: usize, max_concurrency: usize },
}

#[derive(Clone, Copy)]
pub enum BatchOperation {
    /// Submits every task, then awaits every task.
    Burst(TaskMix),
    /// A burst of closures that each own 64 KiB.
    LargeCaptureBurst,
    /// Submits tasks without a result to a small queue.
    Execute,
    /// The default `window` is twice the thread limit, as in offramp.
    Map {
        window: Option<usize>,
        is_ordered: bool,
    },
    InvokeAll,
    /// Only the last task succeeds.
    InvokeAny,
    /// Submits every task, then aborts every task.
    Abort,
}

/// The offramp interface that submits tasks.
#[derive(Clone, Copy, PartialEq)]
pub enum SubmitApi {
    Submit,
    TrySubmit,
    Reserve,
    Tower,
    HighPriority,
    /// Cycles through the three priorities.
    MixedPriorities,
    /// Peers check a deadline at the start of the task.
    QueueTimeout(Duration),
    Named,
    WorkerLocal,
    Hooks,
    /// Propagates a task-local value. Peers capture it in the closure.
    PropagateContext,
    /// `submit` on a pool with `ThreadPriority::Low`.
    LowThreadPriority,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Environment {
    Default,
    /// Inside a span, under a subscriber with this maximum level.
    InSpan(LevelFilter),
    /// The process is restricted to this many CPUs.
    CpuLimit(usize),
    /// The parent process keeps one CPU busy.
    BackgroundLoad,
}

impl Case {
    pub fn get_thread_limit(&self, topology: Topology) -> usize {
        match (self.workload, topology) {
            (Workload::Shutdown { thread_count }, _) => thread_count,
            (_, Topology::Current2 | Topology::Multi2) => 2,
            (_, Topology::Multi64) => 64,
        }
    }

    pub fn has_small_queue(&self) -> bool {
        matches!(
            self.workload,
            Workload::Backpressure { .. }
                | Workload::Rejection
                | Workload::Batch { operation: BatchOperation::Execute, .. }
        )
    }

    /// Returns every peer that can run this case.
    pub fn get_supported_peers(&self) -> &'static [Implementation] {
        match self.peers {
            PeerSet::All | PeerSet::Baseline => Implementation::PEERS,
            PeerSet::Only(peers) => peers,
        }
    }
}
