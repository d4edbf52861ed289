//! Drains an axum server and its pool by one deadline: `cargo run --example graceful_shutdown`.

use std::net::SocketAddr;
use std::process::ExitCode;
use std::time::Duration;

use axum::extract::{Path, State};
use axum::http::StatusCode;
use axum::{Router, routing::get};
use clap::Parser;
use offramp::ThreadPool;
use tokio::time::{Instant, timeout_at};

#[derive(Parser)]
struct Args {
    #[arg(long, default_value = "127.0.0.1:3000")]
    listen: SocketAddr,
    /// The time from SIGTERM or Ctrl-C to the deadline.
    #[arg(long, default_value_t = 10)]
    grace_seconds: u16,
}

/// Stands for a blocking call that cannot be cancelled.
async fn handle_sleep(pool: State<ThreadPool>, Path(seconds): Path<u64>) -> StatusCode {
    let task = pool.submit(move || {
        println!("sleeping for {seconds} s");
        std::thread::sleep(Duration::from_secs(seconds));
    });
    task.abort_on_drop().await.map_or(StatusCode::SERVICE_UNAVAILABLE, |()| StatusCode::OK)
}

#[tokio::main]
async fn main() -> std::io::Result<ExitCode> {
    let args = Args::parse();
    let first_signal = offramp::shutdown_signal()?;
    let pool = ThreadPool::io();
    let router = Router::new().route("/sleep/{seconds}", get(handle_sleep));
    let listener = tokio::net::TcpListener::bind(args.listen).await?;
    println!("listening on http://{}", listener.local_addr()?);
    let (stop_sender, stop_receiver) = tokio::sync::oneshot::channel::<()>();
    let server = axum::serve(listener, router.with_state(pool.clone()))
        .with_graceful_shutdown(async { _ = stop_receiver.await });
    let server = tokio::spawn(server.into_future());

    first_signal.await;
    let deadline = Instant::now() + Duration::from_secs(args.grace_seconds.into());
    let second_signal = offramp::shutdown_signal()?;
    tokio::spawn(async {
        second_signal.await;
        std::process::exit(130);
    });
    println!("draining");

    // The server drains first, because its requests still submit tasks. It has no timeout of its own.
    drop(stop_sender);
    let is_drained = timeout_at(deadline, server).await.is_ok();
    // Call this even if no time is left: the runtime then stops waiting for blocked tasks.
    let report = pool.shutdown_timeout(deadline.duration_since(Instant::now())).await;
    if is_drained && report.terminated {
        return Ok(ExitCode::SUCCESS);
    }
    eprintln!("the deadline passed; still running: {:?}", report.still_running);
    Ok(ExitCode::FAILURE)
}
