//! An axum server that runs its blocking work on two pools, limits each tenant, sheds load, streams
//! large bodies and drains on SIGTERM.
//!
//! `cargo run --release --example service`; add `--all-features` for `/metrics` and a config file.
//! `docs/examples.md` lists the routes and limits.

mod app;
mod database;
mod error;
mod export;
mod listener;
mod monitoring;
mod request_id;
mod routes;
mod settings;
mod tenant;
mod transfers;

use std::error::Error;
use std::io::{self, IsTerminal};
use std::process::ExitCode;
use std::sync::Arc;
use std::time::Duration;

use clap::Parser;
use tokio::time::{Instant, timeout_at};

use app::App;
use listener::WriteTimeoutListener;
use settings::Args;

#[tokio::main]
async fn main() -> ExitCode {
    let logger = tracing_subscriber::fmt().with_writer(io::stderr).with_thread_names(true);
    logger.with_ansi(io::stderr().is_terminal()).init();
    let Err(error) = run_service(Args::parse()).await else { return ExitCode::SUCCESS };
    eprintln!("service: {error}");
    ExitCode::FAILURE
}

async fn run_service(args: Args) -> Result<(), Box<dyn Error>> {
    let first_signal = offramp::shutdown_signal()?;
    // The recorder comes first: a pool registers its metrics when it is built.
    let metrics_router = monitoring::install_metrics()?;
    let app = Arc::new(App::new(&args)?);
    #[cfg(unix)]
    settings::reload_on_sighup(args.config.clone(), app.cpu.clone(), app.io.clone())?;

    let listener = tokio::net::TcpListener::bind(args.listen)
        .await
        .map_err(|error| format!("{}: {error}", args.listen))?;
    println!("listening on http://{}", listener.local_addr()?);
    let listener = WriteTimeoutListener::new(listener, app.client_timeout);
    let (stop_sender, stop_receiver) = tokio::sync::oneshot::channel::<()>();
    let server = axum::serve(listener, routes::create_router(app.clone()).merge(metrics_router))
        .with_graceful_shutdown(async { _ = stop_receiver.await });
    let server = tokio::spawn(server.into_future());

    // The `graceful_shutdown` example explains these steps.
    first_signal.await;
    let grace = Duration::from_secs(args.grace_seconds.into());
    let (deadline, second_signal) = (Instant::now() + grace, offramp::shutdown_signal()?);
    tokio::spawn(async {
        second_signal.await;
        std::process::exit(130);
    });
    drop(stop_sender);
    let is_drained = timeout_at(deadline, server).await.is_ok();
    let remaining = deadline.duration_since(Instant::now());
    let (cpu, io) =
        tokio::join!(app.cpu.shutdown_timeout(remaining), app.io.shutdown_timeout(remaining));
    if !(is_drained && cpu.terminated && io.terminated) {
        let tasks = [cpu.still_running, io.still_running].concat();
        return Err(format!("not drained within {grace:?}; still running: {tasks:?}").into());
    }
    println!("drained");
    Ok(())
}
