//! The same load through `spawn_blocking` with a semaphore and through offramp with load shedding:
//! `cargo run --release --example overload`.
//!
//! Requests arrive at a fixed rate, whatever the responses, and each client has a timeout. Under
//! overload a FIFO queue grows until every task starts too late for its client. Shedding rejects
//! the excess early, so the other requests succeed.

use std::sync::Arc;
use std::time::Duration;

use clap::Parser;
use futures::future::try_join_all;
use offramp::ThreadPool;
use tokio::sync::Semaphore;
use tokio::time::{Instant, sleep_until, timeout_at};

const THREAD_COUNT: u32 = 8;
const TASK_DURATION: Duration = Duration::from_millis(10);
const CLIENT_TIMEOUT: Duration = Duration::from_millis(250);
/// In requests per second.
const CAPACITY: u32 = THREAD_COUNT * 1000 / TASK_DURATION.as_millis() as u32;

/// Compares goodput and latency under overload.
#[derive(Parser)]
struct Args {
    /// The offered loads, in percent of the capacity.
    #[arg(long, value_delimiter = ',', default_value = "80,150,400")]
    #[arg(value_parser = clap::value_parser!(u32).range(1..=1000))]
    loads: Vec<u32>,
    /// The duration of each run. Its first third is a warm-up, which is not measured.
    #[arg(long, default_value_t = 3, value_parser = clap::value_parser!(u32).range(1..=60))]
    seconds: u32,
}

/// Stands for a call to a disk or a database.
fn run_blocking_call() {
    std::thread::sleep(TASK_DURATION);
}

#[derive(Clone)]
enum Backend {
    Semaphore(Arc<Semaphore>),
    Offramp(ThreadPool),
}

impl Backend {
    /// Returns `false` if the request is rejected. Dropping the future cancels an unstarted call.
    async fn handle_request(self) -> bool {
        match self {
            Self::Semaphore(semaphore) => {
                let Ok(permit) = semaphore.acquire_owned().await else { return false };
                let task = tokio::task::spawn_blocking(move || {
                    run_blocking_call();
                    drop(permit);
                });
                task.await.is_ok()
            }
            Self::Offramp(pool) => pool.submit(run_blocking_call).abort_on_drop().await.is_ok(),
        }
    }
}

#[derive(Clone, Copy, PartialEq)]
enum Outcome {
    Succeeded { latency: Duration },
    Rejected,
    TimedOut,
}

/// Latency counts from the scheduled `arrival`, so that a late load generator hides no delay.
async fn send_request(backend: Backend, arrival: Instant) -> Outcome {
    let response = timeout_at(arrival + CLIENT_TIMEOUT, backend.handle_request()).await;
    match (response, arrival.elapsed()) {
        (Ok(true), latency) if latency <= CLIENT_TIMEOUT => Outcome::Succeeded { latency },
        (Ok(false), _) => Outcome::Rejected,
        _ => Outcome::TimedOut,
    }
}

/// Sends `rate` requests per second for `seconds`, and returns one backend's columns of the table.
async fn measure_backend(backend: Backend, rate: u32, seconds: u32) -> std::io::Result<String> {
    let (start, mut requests) = (Instant::now(), Vec::new());
    for index in 0..rate * seconds {
        let arrival = start + Duration::from_secs(index.into()) / rate;
        sleep_until(arrival).await;
        requests.push(tokio::spawn(send_request(backend.clone(), arrival)));
    }
    let outcomes = try_join_all(requests).await?;
    Ok(format_columns(&outcomes[outcomes.len() / 3..], rate))
}

fn format_columns(outcomes: &[Outcome], rate: u32) -> String {
    let get_latency = |outcome: &Outcome| match *outcome {
        Outcome::Succeeded { latency } => Some(latency),
        _ => None,
    };
    let mut latencies: Vec<_> = outcomes.iter().filter_map(get_latency).collect();
    latencies.sort();
    let [p50, p99] = [50, 99].map(|percentile| {
        let latency = latencies.get(latencies.len() * percentile / 100);
        latency.map_or("-".into(), |latency| latency.as_millis().to_string())
    });
    let to_rate = |count: usize| count * rate as usize / outcomes.len();
    let [rejected, timed_out] = [Outcome::Rejected, Outcome::TimedOut]
        .map(|expected| to_rate(outcomes.iter().filter(|&&outcome| outcome == expected).count()));
    format!("{:>7} {rejected:>8} {timed_out:>8} {p50:>4} {p99:>4}", to_rate(latencies.len()))
}

#[tokio::main]
async fn main() -> Result<(), Box<dyn std::error::Error>> {
    const COLUMN_NAMES: &str = "goodput rejected timeouts  p50  p99";
    let args = Args::parse();
    println!("{THREAD_COUNT} threads, {TASK_DURATION:?} tasks: a capacity of {CAPACITY} a second.");
    println!("Clients time out after {CLIENT_TIMEOUT:?}.");
    println!("Rates are per second. Latencies are of successes, in ms.\n");
    println!("{:12} | {:35} | offramp, target_queue_delay", "", "spawn_blocking, semaphore");
    println!("load offered | {COLUMN_NAMES} | {COLUMN_NAMES}");
    for load in args.loads {
        let rate = CAPACITY * load / 100;
        let semaphore = Arc::new(Semaphore::new(THREAD_COUNT as usize));
        let baseline = measure_backend(Backend::Semaphore(semaphore), rate, args.seconds).await?;
        let pool = ThreadPool::builder()
            .threads(THREAD_COUNT as usize)
            .target_queue_delay(TASK_DURATION)
            .build()?;
        let offramp = measure_backend(Backend::Offramp(pool), rate, args.seconds).await?;
        println!("{load:>3}% {rate:>7} | {baseline} | {offramp}");
    }
    Ok(())
}
