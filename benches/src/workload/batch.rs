//! Workloads that repeat a batch of operations, and have no latency for one operation.

use std::hint::black_box;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use futures::future::join_all;
use tokio::runtime::Handle;
use tokio::sync::{Notify, oneshot};

use super::Driver;
use crate::case::{BatchOperation, SMALL_QUEUE_BOUND};
use crate::measurement::{Measurement, Stopwatch};
use crate::pool::{Pool, TaskFn};

/// The burst size of each submitting thread.
const THREAD_BURST_SIZE: u64 = 16;
const REJECTION_BATCH_SIZE: u64 = 1_000;

pub async fn measure<P: Pool>(
    driver: &Driver<P>,
    operation: BatchOperation,
    task_count: u64,
    duration: Duration,
) -> Measurement {
    let pool = &driver.pool;
    let expected_sum = task_count * (task_count - 1) / 2;
    let tasks = match operation {
        BatchOperation::Burst(mix) => driver.build_tasks(mix),
        _ => &[],
    };
    let run_batch = || async move {
        match operation {
            BatchOperation::Burst(_) => {
                let mut tasks = tasks.iter().copied().cycle();
                let build_task = || {
                    let task = tasks.next().unwrap();
                    move || task.run()
                };
                run_burst(pool, task_count, build_task).await;
            }
            BatchOperation::LargeCaptureBurst => {
                let build_task = || {
                    let capture = [1u8; 64 << 10];
                    move || u64::from(black_box(&capture)[0])
                };
                run_burst(pool, task_count, build_task).await;
            }
            BatchOperation::Execute => execute_tasks(pool, task_count).await,
            BatchOperation::Map { window, is_ordered } => {
                let window = window.unwrap_or(2 * driver.thread_limit);
                assert_eq!(pool.map(task_count, window, is_ordered).await, expected_sum);
            }
            BatchOperation::InvokeAll => {
                assert_eq!(pool.invoke_all(task_count).await, expected_sum);
            }
            BatchOperation::InvokeAny => {
                assert_eq!(pool.invoke_any(task_count).await, task_count - 1);
            }
            BatchOperation::Abort => {
                pool.submit_and_abort(task_count);
                // This task is queued behind the ones that a pool could not remove.
                pool.submit(|| 0).await;
            }
        }
    };
    measure_batches(task_count, duration, run_batch).await
}

pub async fn measure_threads(
    pool: &'static impl Pool,
    thread_count: usize,
    duration: Duration,
) -> Measurement {
    // The threads wait for the deadline, so that spawning them is not measured.
    let deadline = Arc::new(OnceLock::new());
    let spawn_thread = |_| {
        let (runtime, deadline) = (Handle::current(), deadline.clone());
        let (sender, receiver) = oneshot::channel();
        std::thread::spawn(move || {
            let run_batch = || run_burst(pool, THREAD_BURST_SIZE, || || 0);
            _ = sender.send(runtime.block_on(repeat_until(*deadline.wait(), run_batch)));
        });
        receiver
    };
    let receivers: Vec<_> = (0..thread_count).map(spawn_thread).collect();
    let stopwatch = Stopwatch::start();
    deadline.set(Instant::now() + duration).unwrap();
    let batch_count: u64 = join_all(receivers).await.into_iter().map(Result::unwrap).sum();
    stopwatch.stop(batch_count * THREAD_BURST_SIZE)
}

pub async fn measure_rejection<P: Pool>(driver: &Driver<P>, duration: Duration) -> Measurement {
    let latch = Arc::new(OnceLock::new());
    let mut blocked_tasks = Vec::new();
    for _ in 0..driver.thread_limit + SMALL_QUEUE_BOUND {
        let latch = latch.clone();
        let mut task = Box::pin(driver.pool.run_or_reject(move || *latch.wait()));
        assert!(futures::poll!(&mut task).is_pending(), "expected the pool to have capacity");
        blocked_tasks.push(task);
    }
    let run_batch = || async move {
        for _ in 0..REJECTION_BATCH_SIZE {
            assert_eq!(driver.pool.run_or_reject(|| 0).await, None);
        }
    };
    let measurement = measure_batches(REJECTION_BATCH_SIZE, duration, run_batch).await;
    latch.set(0).unwrap();
    join_all(blocked_tasks).await;
    measurement
}

/// Repeats a batch of `batch_size` operations for at least `duration`.
pub async fn measure_batches<R: Future<Output = ()>>(
    batch_size: u64,
    duration: Duration,
    run_batch: impl FnMut() -> R,
) -> Measurement {
    let stopwatch = Stopwatch::start();
    let batch_count = repeat_until(Instant::now() + duration, run_batch).await;
    stopwatch.stop(batch_count * batch_size)
}

/// Returns the number of batches.
async fn repeat_until<R: Future<Output = ()>>(
    deadline: Instant,
    mut run_batch: impl FnMut() -> R,
) -> u64 {
    let mut batch_count = 0;
    while Instant::now() < deadline {
        run_batch().await;
        batch_count += 1;
    }
    batch_count
}

async fn run_burst<F: TaskFn>(pool: &impl Pool, count: u64, mut build_task: impl FnMut() -> F) {
    for handle in (0..count).map(|_| pool.submit(build_task())).collect::<Vec<_>>() {
        handle.await;
    }
}

async fn execute_tasks(pool: &impl Pool, task_count: u64) {
    let latch = Arc::new((AtomicU64::new(task_count), Notify::new()));
    for _ in 0..task_count {
        let latch = latch.clone();
        let count_down = move || {
            if latch.0.fetch_sub(1, Relaxed) == 1 {
                latch.1.notify_one();
            }
            0
        };
        pool.execute(count_down).await;
    }
    latch.1.notified().await;
}
