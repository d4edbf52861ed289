//! `/health`, `/stats` and `/metrics`.

use std::time::Duration;

use axum::http::StatusCode;
use axum::routing::get;
use axum::{Json, Router};
use metrics_exporter_prometheus::{BuildError, PrometheusBuilder};
use offramp::{Priority, Rejection, ThreadPool};
use serde_json::{Value, json};

use crate::app::AppState;
use crate::error::HttpError;

/// Runs a task on each pool. A `High` task overtakes the queue, and is never shed.
///
/// It still waits for a running task, which at a low thread priority can take seconds on a busy
/// host. So the timeout is long, and a prober that disconnects earlier cancels the task.
pub async fn check_health(app: AppState) -> Result<&'static str, HttpError> {
    for pool in [&app.cpu, &app.io] {
        let task = pool.task().name("health").priority(Priority::High).rejection(Rejection::Wait);
        task.queue_timeout(app.client_timeout).submit(|| ()).abort_on_drop().await?;
    }
    Ok("ok")
}

pub async fn get_stats(app: AppState) -> Json<Value> {
    Json(json!({
        "cpu": describe_pool(&app.cpu),
        "io": describe_pool(&app.io),
        "tenants": { "cpu": app.cpu_by_tenant.key_count(), "io": app.io_by_tenant.key_count() },
        "transfers": app.count_transfers(),
    }))
}

/// With the `serde` feature, `json!` accepts `config()`, `stats()` and `workers()` directly.
fn describe_pool(pool: &ThreadPool) -> Value {
    let stats = pool.stats();
    let workers = pool.workers().into_iter().map(|worker| {
        json!({
            "name": worker.name,
            "state": format!("{:?}", worker.state),
            "completed": worker.completed,
            "task": worker.task.map(|task| task.to_string()),
            "running_ms": worker.running_for.map(|time| time.as_millis()),
            "max_concurrency": worker.max_concurrency,
            "is_slow": worker.is_slow,
            "is_low_priority": worker.is_low_priority,
        })
    });
    json!({
        "config": format!("{:?}", pool.config()),
        "stats": {
            "threads": stats.threads, "largest_threads": stats.largest_threads,
            "active": stats.active, "queued": stats.queued, "waiting": stats.waiting,
            "pending": stats.pending, "is_overloaded": stats.is_overloaded,
            "submitted": stats.submitted, "completed": stats.completed, "panicked": stats.panicked,
            "rejected": stats.rejected, "discarded": stats.discarded, "cancelled": stats.cancelled,
            "expired": stats.expired, "shed": stats.shed, "slow": stats.slow,
        },
        "workers": workers.collect::<Vec<_>>(),
    })
}

/// Installs the Prometheus recorder, and returns the route that renders it.
pub fn install_metrics() -> Result<Router, BuildError> {
    if !cfg!(feature = "metrics") {
        let response = (StatusCode::NOT_FOUND, "run with `--features metrics`");
        return Ok(Router::new().route("/metrics", get(response)));
    }
    let buckets = [1e-5, 1e-4, 1e-3, 0.01, 0.1, 1.0, 10.0];
    let exporter = PrometheusBuilder::new().set_buckets(&buckets)?.install_recorder()?;
    // The exporter keeps every histogram sample until its upkeep runs.
    let upkeep_handle = exporter.clone();
    tokio::spawn(async move {
        loop {
            tokio::time::sleep(Duration::from_secs(5)).await;
            upkeep_handle.run_upkeep();
        }
    });
    Ok(Router::new().route("/metrics", get(async move || exporter.render())))
}
