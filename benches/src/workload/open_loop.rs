//! Requests that arrive on a schedule, whether or not earlier ones have completed.

use std::os::fd::OwnedFd;
use std::time::{Duration, Instant};

use rustix::time::{
    Itimerspec, TimerfdClockId, TimerfdFlags, TimerfdTimerFlags, Timespec, timerfd_create,
    timerfd_settime,
};
use tokio::io::Interest;
use tokio::io::unix::AsyncFd;

use super::Driver;
use crate::measurement::{Measurement, Stopwatch, compute_latency};
use crate::pool::Pool;
use crate::task::TaskMix;

const PROBES_PER_SECOND: f64 = 5_000.0;
/// About the CPU time of a small HTTP request. The OS scheduler favors a thread that uses none.
const PROBE_WORK: TaskMix = TaskMix::Cpu { micros: 25 };

pub async fn measure<P: Pool>(
    driver: &'static Driver<P>,
    rate: u32,
    mix: TaskMix,
    duration: Duration,
) -> Measurement {
    let mut tasks = driver.build_tasks(mix).iter().copied().cycle();
    let stopwatch = Stopwatch::start();
    let latencies = run_requests(rate.into(), driver.seed, duration, |arrival| {
        let task = tasks.next().unwrap();
        async move { compute_latency(arrival, driver.pool.submit(move || task.run()).await) }
    })
    .await;
    let measurement = Measurement { throughput: None, ..stopwatch.stop(latencies.len() as u64) };
    measurement.with_latencies(latencies)
}

/// Returns the latencies of requests that run only on the runtime, including their `PROBE_WORK`.
pub async fn probe_runtime<P: Pool>(driver: &Driver<P>, duration: Duration) -> Vec<u64> {
    let task = driver.build_tasks(PROBE_WORK)[0];
    let handle_probe = |arrival| async move {
        task.run();
        compute_latency(arrival, 0)
    };
    run_requests(PROBES_PER_SECOND, driver.seed, duration, handle_probe).await
}

/// Spawns a request at each arrival of a Poisson process with `rate` arrivals per second.
///
/// `build_request` receives the scheduled time, so that latency includes a late generator.
pub async fn run_requests<R: Future<Output: Send> + Send + 'static>(
    rate: f64,
    seed: u64,
    duration: Duration,
    mut build_request: impl FnMut(Instant) -> R,
) -> Vec<R::Output> {
    let timer = Timer::new();
    let mut rng = fastrand::Rng::with_seed(seed);
    let mut requests = Vec::with_capacity((1.1 * rate * duration.as_secs_f64()) as usize);
    let mut arrival = Instant::now();
    let end = arrival + duration;
    while arrival < end {
        timer.sleep_until(arrival).await;
        requests.push(tokio::spawn(build_request(arrival)));
        arrival += Duration::from_secs_f64(-(1.0 - rng.f64()).ln() / rate);
    }
    // Collecting the outputs occupies an async thread, so the last requests complete first.
    timer.sleep_until(Instant::now() + Duration::from_millis(1)).await;
    let mut outputs = Vec::with_capacity(requests.len());
    for request in requests {
        outputs.push(request.await.unwrap());
    }
    outputs
}

/// Wakes the runtime through its I/O driver, as a socket does. tokio's timers have 1 ms resolution.
struct Timer(AsyncFd<OwnedFd>);

impl Timer {
    fn new() -> Self {
        let flags = TimerfdFlags::NONBLOCK | TimerfdFlags::CLOEXEC;
        let descriptor = timerfd_create(TimerfdClockId::Monotonic, flags).unwrap();
        // SAFETY: the `OwnedFd` keeps the same descriptor open until the `AsyncFd` drops it.
        Self(unsafe { AsyncFd::register_with_interest(descriptor, Interest::READABLE) }.unwrap())
    }

    async fn sleep_until(&self, deadline: Instant) {
        loop {
            let remaining = deadline.saturating_duration_since(Instant::now());
            if remaining.is_zero() {
                return;
            }
            // Arming resets the expiration count, so the descriptor needs no read.
            let it_value = remaining.try_into().unwrap();
            let setting = Itimerspec { it_value, it_interval: Timespec::default() };
            timerfd_settime(self.0.get_ref(), TimerfdTimerFlags::empty(), &setting).unwrap();
            self.0.readable().await.unwrap().clear_ready();
        }
    }
}
