//! A thread pool for blocking work in tokio services: Java's `ThreadPoolExecutor` behind an async
//! API, with concurrency limits, load shedding, cancellation and I/O adapters. Start with the [guide].
//!
//! ```
//! use std::time::Duration;
//!
//! # #[tokio::main] async fn main() -> Result<(), Box<dyn std::error::Error>> {
//! let pool = offramp::ThreadPool::io();
//! let text = pool.submit(|| std::fs::read_to_string("Cargo.toml")).await??;
//! pool.shutdown_timeout(Duration::from_secs(10)).await;
//! # Ok(()) }
//! ```
//!
//! | To | Use |
//! |---|---|
//! | Replace tokio's `spawn_blocking` | [`spawn_blocking`], [`set_global`], [migrating](guide::migrating) |
//! | Build a pool | [`ThreadPool::cpu`], [`ThreadPool::io`], [`Builder`], [`Config`] |
//! | Run a task | [`submit`](ThreadPool::submit), [`execute`](ThreadPool::execute), [`task`](ThreadPool::task) |
//! | Run a batch | [`map`](ThreadPool::map), [`invoke_all`](ThreadPool::invoke_all), [`invoke_any`](ThreadPool::invoke_any) |
//! | Wrap an iterator, `Read` or `Write` | [`stream`](ThreadPool::stream), [`reader`](ThreadPool::reader), [`writer`](ThreadPool::writer) |
//! | Handle [overload](guide#overload) | [`Config::target_queue_delay`], [`Rejection`], [`reserve`](ThreadPool::reserve), [`Builder::thread_priority`] |
//! | Limit concurrency | [`limited`](ThreadPool::limited), [`keyed`](ThreadPool::keyed) |
//! | Cancel | [`JoinHandle::abort`], [`current`] |
//! | Keep a connection on each thread | [`WorkerLocal`] |
//! | Pass a request's context to its tasks | [`Builder::propagate_context`] |
//! | Monitor | [`stats`](ThreadPool::stats), [`workers`](ThreadPool::workers), [`Builder::on_slow_task`] |
//! | Shut down | [`shutdown_timeout`](ThreadPool::shutdown_timeout), [`blocking_shutdown`](ThreadPool::blocking_shutdown), [`shutdown_now`](ThreadPool::shutdown_now) |
//!
//! # Features
//!
//! | Feature | Adds |
//! |---|---|
//! | `signal` (default) | `shutdown_signal`, for SIGTERM and Ctrl-C |
//! | `tower` | `ThreadPool::service`, a [`Service`](guide::integrations#tower) that is ready when the pool has a free slot |
//! | `metrics` | [Gauges, counters and histograms](guide::integrations#metrics) through the `metrics` crate |
//! | `serde` | [`Config`] and `ConfigUpdate` from [files](guide::configuration); `Serialize` for [`Stats`] and [`WorkerInfo`] |

mod adapters;
mod batch;
mod config;
pub mod current;
mod engine;
mod error;
mod info;
mod integrations;
mod pool;
mod runtime;
mod scheduler;
mod stats;
mod task;
mod util;
mod worker_local;

pub use adapters::{BlockingReader, BlockingStream, BlockingWriter};
pub use batch::{AllFailed, Executor, ExecutorExt, Failure, InvokeAll, InvokeAny, Map};
#[cfg(feature = "serde")]
pub use config::ConfigUpdate;
pub use config::{Config, ConfigError, CustomRejection, Growth, Queue, Rejection, Saturated};
pub use current::{CancelGuard, Cancelled};
pub use engine::{ThreadPriority, WorkerThread};
pub use error::{Error, ErrorKind, Rejected};
pub use info::{Priority, TaskId, TaskInfo};
#[cfg(feature = "signal")]
pub use integrations::signal::shutdown_signal;
#[cfg(feature = "tower")]
pub use integrations::tower::PoolService;
pub use pool::{
    AbortHandle, Builder, Execute, JoinHandle, KeyedPool, LimitedPool, Permit, Reserve,
    ShutdownReport, TaskBuilder, ThreadPool, global, set_global, spawn_blocking,
};
pub use stats::{LimitStats, PoolState, Stats, TaskReport, WorkerInfo, WorkerState};
pub use task::Job;
#[cfg(offramp_counts)]
pub use util::sync::counting::take_operation_counts;
pub use worker_local::WorkerLocal;

// A link's first definition wins, so those below replace the pages' relative paths in rustdoc.
// A page's snippets are tested only with the features that they need.

/// [migrating]: guide::migrating
/// [configuration]: guide::configuration
/// [integrations]: guide::integrations
#[doc = include_str!("../docs/guide.md")]
#[cfg(all(doc, any(not(doctest), feature = "signal")))]
pub mod guide {
    /// [guide]: crate::guide
    #[doc = include_str!("../docs/migrating.md")]
    pub mod migrating {}

    #[doc = include_str!("../docs/configuration.md")]
    #[cfg(any(not(doctest), feature = "serde"))]
    pub mod configuration {}

    /// [guide]: crate::guide
    #[doc = include_str!("../docs/integrations.md")]
    #[cfg(any(not(doctest), all(feature = "tower", feature = "metrics")))]
    pub mod integrations {}
}

#[doc = include_str!("../README.md")]
#[cfg(doctest)]
struct Readme;
