//! The process-wide pool, which lets a library offload work and its application choose the pool.

use std::sync::OnceLock;

use super::builder::Builder;
use super::join_handle::JoinHandle;
use super::thread_pool::ThreadPool;
use crate::config::{Config, Queue};

static GLOBAL_POOL: OnceLock<ThreadPool> = OnceLock::new();

/// Returns the global pool, which is never dropped.
///
/// It is the pool given to [`set_global`], or else [`Config::io`] with an unbounded queue, named
/// `offramp-global`.
///
/// ```
/// offramp::spawn_blocking(|| println!("saved")).detach();
/// // At the end of a `main` that has no runtime:
/// offramp::global().blocking_shutdown(std::time::Duration::from_secs(10));
/// ```
pub fn global() -> &'static ThreadPool {
    // It is built outside the `OnceLock`, since a metrics recorder or a subscriber may call this.
    GLOBAL_POOL.get().unwrap_or_else(|| {
        let builder = Builder::from(Config::io()).queue(Queue::Unbounded).name("offramp-global");
        _ = set_global(builder.build().expect("the preset is valid"));
        global()
    })
}

/// Makes `pool` the [global] pool. Call it early in `main`.
///
/// ```
/// let pool = offramp::Builder::from(offramp::Config::io()).name("app").max_threads(64).build()?;
/// offramp::set_global(pool).expect("the global pool has not been used");
/// assert_eq!(offramp::global().name(), "app");
/// # Ok::<(), offramp::ConfigError>(())
/// ```
///
/// # Errors
///
/// Returns `pool` if the global pool has already been set or used.
pub fn set_global(pool: ThreadPool) -> Result<(), ThreadPool> {
    GLOBAL_POOL.set(pool)
}

/// Submits `task` to the [global] pool. It replaces tokio's function of the same name.
///
/// ```
/// # #[tokio::main] async fn main() -> std::io::Result<()> {
/// let manifest = offramp::spawn_blocking(|| std::fs::read("Cargo.toml")).await??;
/// # Ok(()) }
/// ```
#[inline(always)]
#[track_caller]
pub fn spawn_blocking<F, T>(task: F) -> JoinHandle<T>
where
    F: FnOnce() -> T + Send + 'static,
    T: Send + 'static,
{
    global().submit(task)
}
