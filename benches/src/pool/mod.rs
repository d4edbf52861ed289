//! The operations that workloads need from a pool.

mod offramp;
mod peer;
mod request_context;
mod transfer;

use std::fs::File;

use tokio::runtime::Runtime;

pub use self::offramp::OfframpPool;
pub use peer::PeerPool;

pub trait TaskFn: FnOnce() -> u64 + Send + 'static {}
impl<F: FnOnce() -> u64 + Send + 'static> TaskFn for F {}

pub trait Pool: Send + Sync + 'static {
    /// Submits `task` before the returned future is polled.
    fn submit<F: TaskFn>(&self, task: F) -> impl Future<Output = u64> + Send + use<Self, F>;

    /// Waits for capacity, then for the result of `task`.
    fn run_with_backpressure(&self, task: impl TaskFn) -> impl Future<Output = u64> + Send;

    /// Returns `None` if the pool has no capacity.
    fn run_or_reject(&self, task: impl TaskFn) -> impl Future<Output = Option<u64>> + Send;

    /// Runs `task` under the case's concurrency limit for `key`. Returns `None` if it was shed.
    fn run_limited(
        &self,
        key: usize,
        task: impl TaskFn,
    ) -> impl Future<Output = Option<u64>> + Send;

    /// Waits for capacity, then submits `task` and discards its result.
    fn execute(&self, task: impl TaskFn) -> impl Future<Output = ()> + Send;

    /// Streams `0..count` through the pool and returns the sum.
    fn map(&self, count: u64, window: usize, is_ordered: bool) -> impl Future<Output = u64> + Send;

    /// Collects `0..count` through the pool and returns the sum.
    fn invoke_all(&self, count: u64) -> impl Future<Output = u64> + Send;

    /// Searches `0..count` for its last item, with one task for each item.
    fn invoke_any(&self, count: u64) -> impl Future<Output = u64> + Send;

    /// Submits `count` tasks and aborts them all.
    fn submit_and_abort(&self, count: u64);

    /// Reads `file` to its end in calls of `buffer.len()` bytes, and returns the byte count.
    fn read_file(&self, file: File, buffer: &mut [u8]) -> impl Future<Output = usize> + Send;

    /// Writes `chunk` to `file` `chunk_count` times, then flushes.
    fn write_file(
        &self,
        file: File,
        chunk: &[u8],
        chunk_count: usize,
    ) -> impl Future<Output = ()> + Send;

    /// Iterates over `0..count` on the pool, and sums the items on the runtime.
    fn sum_stream(&self, count: u64) -> impl Future<Output = u64> + Send;

    /// Blocks until the pool's threads have exited.
    fn join_threads(&self, runtime: Runtime);
}
