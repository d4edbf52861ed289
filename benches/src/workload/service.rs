//! An axum server on loopback that answers each request with a SQLite point query, under `wrk`.

use std::cell::OnceCell;
use std::path::Path;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use axum::{Router, routing::get};
use rusqlite::{Connection, OpenFlags};
use serde::Deserialize;

use crate::measurement::{Measurement, Stopwatch};
use crate::pool::Pool;

const ROW_COUNT: u64 = 10_000;
const WRK_SCRIPT: &str = r#"done = function(run, latency)
  local errors = run.errors
  print(string.format("\n[%d, %d, %d, %d, %d]", run.requests, run.duration,
    latency:percentile(50), latency:percentile(99),
    errors.connect + errors.read + errors.write + errors.status + errors.timeout))
end"#;

/// The last line that `WRK_SCRIPT` prints.
#[derive(Deserialize)]
struct WrkSummary {
    request_count: u64,
    duration_micros: f64,
    p50_micros: f64,
    p99_micros: f64,
    error_count: u64,
}

pub async fn measure(pool: &'static impl Pool, duration: Duration) -> Measurement {
    let directory = tempfile::tempdir().unwrap();
    let database: &Path = Box::leak(directory.path().join("scores.sqlite").into());
    create_database(database);
    let script = directory.path().join("summary.lua");
    std::fs::write(&script, WRK_SCRIPT).unwrap();

    static NEXT_ID: AtomicU64 = AtomicU64::new(0);
    let handler = async move || {
        let id = NEXT_ID.fetch_add(37, Relaxed) % ROW_COUNT;
        pool.submit(move || query_score(database, id)).await.to_string()
    };
    let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap();
    let url = format!("http://{}/", listener.local_addr().unwrap());
    tokio::spawn(axum::serve(listener, Router::new().route("/", get(handler))).into_future());

    let stopwatch = Stopwatch::start();
    let summary = run_wrk(&url, &script, duration).await;
    Measurement {
        throughput: Some(summary.request_count as f64 * 1e6 / summary.duration_micros),
        p50_nanos: Some(summary.p50_micros * 1e3),
        p99_nanos: Some(summary.p99_micros * 1e3),
        latency_count: summary.request_count,
        ..stopwatch.stop(summary.request_count)
    }
}

async fn run_wrk(url: &str, script: &Path, duration: Duration) -> WrkSummary {
    let mut wrk = tokio::process::Command::new("wrk");
    let seconds = duration.as_secs().max(1);
    wrk.args(["-t1", "-c64", &format!("-d{seconds}s"), "-s"]).arg(script).arg(url);
    let output = wrk.output().await.expect("the service case needs `wrk` on the PATH");
    assert!(output.status.success(), "wrk failed: {}", String::from_utf8_lossy(&output.stderr));
    let output = String::from_utf8(output.stdout).unwrap();
    let summary: WrkSummary = serde_json::from_str(output.lines().last().unwrap()).unwrap();
    assert!(summary.request_count > 0 && summary.error_count == 0, "requests failed: {output}");
    summary
}

fn create_database(path: &Path) {
    let statements = format!(
        "PRAGMA synchronous = OFF;
         CREATE TABLE scores (id INTEGER PRIMARY KEY, score INTEGER);
         WITH RECURSIVE n(i) AS (SELECT 0 UNION ALL SELECT i + 1 FROM n WHERE i < {ROW_COUNT})
         INSERT INTO scores SELECT i, i * i FROM n;"
    );
    Connection::open(path).unwrap().execute_batch(&statements).unwrap();
}

fn query_score(database: &Path, id: u64) -> u64 {
    thread_local!(static CONNECTION: OnceCell<Connection> = const { OnceCell::new() });
    CONNECTION.with(|connection| {
        let flags = OpenFlags::SQLITE_OPEN_READ_ONLY | OpenFlags::SQLITE_OPEN_NO_MUTEX;
        let connection =
            connection.get_or_init(|| Connection::open_with_flags(database, flags).unwrap());
        let mut select =
            connection.prepare_cached("SELECT score FROM scores WHERE id = ?").unwrap();
        select.query_row([id as i64], |row| row.get::<_, i64>(0)).unwrap() as u64
    })
}
