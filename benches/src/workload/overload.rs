//! An open loop near or above the pool's capacity, with callers that time out.

use std::time::{Duration, Instant};

use super::Driver;
use super::open_loop::run_requests;
use crate::case::OVERLOAD_TASK_DURATION;
use crate::measurement::{Measurement, compute_latency, compute_median};
use crate::pool::Pool;
use crate::task::Task;

const CALLER_TIMEOUT: Duration = Duration::from_millis(50);
/// At 1.2 times capacity, the delay of a FIFO queue reaches `CALLER_TIMEOUT` after 250 ms.
const WARM_UP: Duration = Duration::from_millis(350);
const CALIBRATION_TASK_COUNT: usize = 25;

struct Success {
    latency_nanos: u64,
    run_nanos: u64,
}

pub async fn measure<P: Pool>(
    driver: &'static Driver<P>,
    offered_load: f64,
    duration: Duration,
) -> Measurement {
    let task = Task::Sleep { micros: OVERLOAD_TASK_DURATION.as_micros() as u32 };
    let thread_count = driver.thread_limit as f64;
    // A sleep takes longer than requested, so capacity is measured.
    let task_nanos = compute_median((0..CALIBRATION_TASK_COUNT).map(|_| task.run() as f64));
    let rate = offered_load * thread_count * 1e9 / task_nanos.unwrap();

    // Arrivals continue after the window, so that a draining queue serves no measured request.
    let window_start = Instant::now() + WARM_UP;
    let window = window_start..window_start + duration;
    let total_duration = WARM_UP + duration + CALLER_TIMEOUT;
    let outcomes = run_requests(rate, driver.seed, total_duration, |arrival| {
        let is_measured = window.contains(&arrival);
        async move { run_request(&driver.pool, task, arrival).await.filter(|_| is_measured) }
    })
    .await;

    let successes: Vec<Success> = outcomes.into_iter().flatten().collect();
    let run_nanos: u64 = successes.iter().map(|success| success.run_nanos).sum();
    let measurement = Measurement {
        throughput: Some(successes.len() as f64 / duration.as_secs_f64()),
        offered_load: Some(offered_load),
        goodput: Some(run_nanos as f64 / (thread_count * duration.as_nanos() as f64)),
        ..Measurement::default()
    };
    // An overloaded peer has few successes, and they all take nearly `CALLER_TIMEOUT`.
    measurement.with_percentiles(successes.iter().map(|success| success.latency_nanos), 1)
}

async fn run_request(pool: &impl Pool, task: Task, arrival: Instant) -> Option<Success> {
    let deadline = arrival + CALLER_TIMEOUT;
    let result = tokio::time::timeout_at(deadline.into(), pool.run_limited(0, move || task.run()));
    let run_nanos = result.await.ok()??;
    Some(Success { latency_nanos: compute_latency(arrival, run_nanos), run_nanos })
}
