//! Callers that each await one task after another.

use std::time::{Duration, Instant};

use futures::FutureExt;
use tracing::Instrument;

use super::Driver;
use crate::case::Limit;
use crate::measurement::{Measurement, Stopwatch, compute_latency};
use crate::pool::Pool;
use crate::task::{Task, TaskMix};

/// Two clock reads are a large part of the cost of a short task, so one call in this many is timed.
const SHORT_TASK_TIMING_INTERVAL: u64 = 5;

pub async fn measure<P: Pool>(
    driver: &'static Driver<P>,
    caller_count: usize,
    mix: TaskMix,
    duration: Duration,
) -> Measurement {
    let call = |task: Task, _| driver.pool.submit(move || task.run());
    run_callers(driver, caller_count, mix, duration, call).await
}

pub async fn measure_backpressure<P: Pool>(
    driver: &'static Driver<P>,
    caller_count: usize,
    duration: Duration,
) -> Measurement {
    let call = |task: Task, _| driver.pool.run_with_backpressure(move || task.run());
    run_callers(driver, caller_count, TaskMix::Empty, duration, call).await
}

pub async fn measure_limited<P: Pool>(
    driver: &'static Driver<P>,
    caller_count: usize,
    limit: Limit,
    duration: Duration,
) -> Measurement {
    let key_count = match limit {
        Limit::Serial => 1,
        Limit::Keyed { key_count, .. } => key_count,
    };
    let call = move |task: Task, caller_index| {
        driver.pool.run_limited(caller_index % key_count, move || task.run()).map(Option::unwrap)
    };
    run_callers(driver, caller_count, TaskMix::Empty, duration, call).await
}

/// `call` receives a task and the caller's index.
async fn run_callers<P: Pool, R: Future<Output = u64> + Send>(
    driver: &Driver<P>,
    caller_count: usize,
    mix: TaskMix,
    duration: Duration,
    call: impl Fn(Task, usize) -> R + Copy + Send + 'static,
) -> Measurement {
    let tasks = driver.build_tasks(mix);
    let timing_interval = if mix == TaskMix::Empty { SHORT_TASK_TIMING_INTERVAL } else { 1 };
    let stopwatch = Stopwatch::start();
    let deadline = Instant::now() + duration;
    let spawn_caller = |caller_index: usize| {
        // Evenly spaced offsets keep the proportions of the mix in a short sample.
        let offset = caller_index * tasks.len() / caller_count;
        let mut tasks = tasks.iter().copied().cycle().skip(offset);
        let caller = async move {
            let mut latencies = Vec::new();
            loop {
                for _ in 1..timing_interval {
                    call(tasks.next().unwrap(), caller_index).await;
                }
                let start = Instant::now();
                let run_nanos = call(tasks.next().unwrap(), caller_index).await;
                let latency = compute_latency(start, run_nanos);
                latencies.push(latency);
                if start + Duration::from_nanos(latency + run_nanos) >= deadline {
                    return latencies;
                }
            }
        };
        tokio::spawn(caller.in_current_span())
    };
    let mut latencies = Vec::new();
    for caller in (0..caller_count).map(spawn_caller).collect::<Vec<_>>() {
        latencies.push(caller.await.unwrap());
    }
    let timed_count: usize = latencies.iter().map(Vec::len).sum();
    stopwatch.stop(timed_count as u64 * timing_interval).with_latencies(latencies.concat())
}
