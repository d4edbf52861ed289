//! A tour of the pool: `cargo run --example quickstart`.

use std::thread;
use std::time::Duration;

use offramp::{Queue, Rejection, ThreadPool};

fn compute_square(n: u32) -> u32 {
    thread::sleep(Duration::from_millis(400));
    println!("   {} squared {n}", thread::current().name().unwrap_or("?"));
    n * n
}

#[tokio::main]
async fn main() -> Result<(), Box<dyn std::error::Error>> {
    let pool = ThreadPool::builder()
        .name("demo")
        .core_threads(2)
        .max_threads(4)
        .queue(Queue::Bounded(2))
        .rejection(Rejection::Wait)
        .build()?;

    println!("1. Submit a task and await it.");
    println!("   got {}", pool.submit(|| compute_square(7)).await?);

    println!("2. Six at once: two core threads, two in the queue, two overflow threads.");
    let handles: Vec<_> = (1..=6).map(|n| pool.submit(move || compute_square(n))).collect();
    let stats = pool.stats();
    println!("   {} threads, {} queued", stats.threads, stats.queued);

    println!("3. The pool is full. `try_submit` fails, and `execute` waits for a slot.");
    if let Err(rejected) = pool.try_submit(|| compute_square(0)) {
        println!("   {rejected}");
    }
    pool.execute(|| _ = compute_square(100)).await?;
    println!("   admitted");

    println!("4. Shut down: submitted tasks still run, until the grace period ends.");
    let report = pool.shutdown_timeout(Duration::from_secs(5)).await;
    println!("   terminated: {}, completed: {}", report.terminated, pool.stats().completed);
    // Unstarted tasks have failed with `ShutDown`, but the handle of a blocked task is still pending.
    if !report.terminated {
        return Err(format!("still running: {:?}", report.still_running).into());
    }
    println!("   results: {:?}", futures::future::try_join_all(handles).await?);
    Ok(())
}
