//! The `service` example, as a real process with real requests and signals.

#![cfg(all(unix, feature = "signal"))]

mod common;

use std::fs;
use std::io::{self, Read, Write};
use std::net::TcpStream;
use std::path::PathBuf;
use std::process::Command;
use std::time::{Duration, Instant};

use common::process::{Response, Server, build_example, read_response};
use common::*;
use serde_json::{Value, json};

/// The id of the last row that `insert_large_rows` adds.
const LAST_ID: usize = 1500;

struct Service {
    server: Server,
    directory: tempfile::TempDir,
}

impl Service {
    fn start(args: &[&str]) -> Self {
        let directory = tempfile::tempdir().unwrap();
        let config = include_str!("../examples/service/pools.toml");
        fs::write(directory.path().join("pools.toml"), config).unwrap();
        let mut command = Command::new(build_example("service"));
        command.current_dir(&directory).args(["--files=.", "--uploads=uploads"]).args(args);
        Self { server: Server::start(&mut command), directory }
    }

    fn resolve_path(&self, name: &str) -> PathBuf {
        self.directory.path().join(name)
    }

    fn get_stats(&self) -> Value {
        serde_json::from_str(&self.server.get("/stats").1).unwrap()
    }

    fn get_counter(&self, pool: &str, name: &str) -> u64 {
        self.get_stats()[pool]["stats"][name].as_u64().unwrap()
    }

    fn send_body(&self, method_and_path: &str, body: &[u8]) -> Response {
        let mut stream = self.server.send_head(method_and_path, "test", body.len());
        // The server may respond and close before it has read the body.
        let _ = stream.write_all(body);
        read_response(stream)
    }

    /// Sends hash requests until the CPU pool's `counter` is positive. All are submitted on return.
    fn flood_until(&self, counter: &str, get_tenant: impl Fn(usize) -> String) -> Vec<TcpStream> {
        let mut streams = Vec::new();
        wait_until(|| {
            // Keeping the run queue below its bound limits the open sockets.
            let stats = self.get_stats()["cpu"]["stats"].take();
            if stats["queued"].as_u64() <= stats["threads"].as_u64().map(|count| 24 * count) {
                for _ in 0..10 {
                    streams.push(self.server.send_head(
                        "POST /hash",
                        &get_tenant(streams.len()),
                        0,
                    ));
                }
            }
            wait_until_eq(|| self.get_counter("cpu", "submitted"), streams.len() as u64);
            self.get_counter("cpu", counter) > 0
        });
        streams
    }

    fn execute_sql(&self, sql: &str) {
        let connection = rusqlite::Connection::open(self.resolve_path("service.sqlite")).unwrap();
        connection.execute_batch(sql).unwrap();
    }

    /// Adds rows whose export exceeds the socket buffers.
    fn insert_large_rows(&self) {
        self.execute_sql(&format!(
            "WITH RECURSIVE n(i) AS (SELECT 1001 UNION ALL SELECT i + 1 FROM n WHERE i < {LAST_ID})
             INSERT INTO items SELECT i, hex(randomblob(24000)) FROM n"
        ));
    }

    /// Starts an export, a download and an upload whose clients neither read nor finish.
    fn start_stalled_clients(&self) -> [TcpStream; 3] {
        self.insert_large_rows();
        fs::File::create(self.resolve_path("sparse")).unwrap().set_len(1 << 32).unwrap();
        let [export, download] =
            ["GET /export", "GET /files/sparse"].map(|request| self.server.send_request(request));
        let mut upload = self.server.send_head("PUT /uploads/stalled", "test", 1000);
        upload.write_all(b"partial").unwrap();
        export.peek(&mut [0]).unwrap();
        download.peek(&mut [0]).unwrap();
        [export, download, upload]
    }

    fn list_uploads(&self) -> Vec<String> {
        let entries = fs::read_dir(self.resolve_path("uploads")).into_iter().flatten();
        entries.map(|entry| entry.unwrap().file_name().into_string().unwrap()).collect()
    }
}

fn decompress_body(response: &Response) -> io::Result<String> {
    let mut text = String::new();
    flate2::read::GzDecoder::new(&response.body[..]).read_to_string(&mut text)?;
    Ok(text)
}

#[test]
fn service_serves_hashes_files_and_rows() {
    use argon2::PasswordVerifier;
    let service = Service::start(&[]);
    let server = &service.server;
    let hash = String::from_utf8(service.send_body("POST /hash", b"secret").body).unwrap();
    argon2::Argon2::default().verify_password(b"secret", hash.as_str()).unwrap();
    assert_eq!(service.send_body("POST /hash", &[b'x'; 1025]).status, 413);
    assert_eq!(read_response(server.send_head("POST /hash", &"x".repeat(65), 0)).status, 400);

    fs::write(service.resolve_path("hello.txt"), "hello").unwrap();
    fs::create_dir(service.resolve_path("directory")).unwrap();
    for (path, body) in [("/files/hello.txt", "hello"), ("/items/7", "item 7"), ("/count/50", "50")]
    {
        assert_eq!(server.get(path), (200, body.into()));
    }
    for path in ["/files/missing", "/files/directory", "/items/0"] {
        assert_eq!(server.get(path).0, 404, "{path}");
    }
    assert_eq!(server.get("/files/..%2Fhello.txt").0, 400);

    let stats = service.get_stats();
    let is_low_priority = |pool: &str| stats[pool]["workers"][0]["is_low_priority"].as_bool();
    assert_eq!([is_low_priority("cpu"), is_low_priority("io")], [Some(true), Some(false)]);
}

#[test]
fn request_id_reaches_the_log_line_of_a_task() {
    let service = Service::start(&[]);
    for id in [1, 2] {
        let response = read_response(service.server.send_request(&format!("GET /items/{id}00")));
        assert_contains(response.head, &[&format!("x-request-id: {id}")]);
        service.server.wait_for_line(&[" io-", &format!("request_id={id} id={id}00")]);
    }
}

#[test]
fn request_that_times_out_interrupts_its_query() {
    let service = Service::start(&[]);
    wait_until(|| {
        assert_eq!(service.server.get(&format!("/count/{}", i64::MAX)).0, 504);
        service.get_counter("io", "slow") > 0
    });
    service.server.wait_for_line(&["slow task", "\"count\""]);
    wait_until_eq(|| service.get_counter("io", "active"), 0);
    assert_eq!(service.server.get("/count/3"), (200, "3".into()));
}

#[test]
fn light_tenant_is_served_during_a_flood() {
    let service = Service::start(&[]);
    let mut flood = service.flood_until("rejected", |_| "heavy".into());
    assert_eq!(read_response(service.server.send_head("POST /hash", "light", 0)).status, 200);
    assert!(service.get_counter("cpu", "pending") > 0, "the light tenant waited for the flood");

    // Rejections are immediate, so only responses that have arrived are read.
    flood.retain(|stream| {
        stream.set_nonblocking(true).unwrap();
        stream.peek(&mut [0]).is_ok() && stream.set_nonblocking(false).is_ok()
    });
    // On a busy machine, the pool also sheds some of the flood.
    let is_limit_rejection = |stream| {
        let response = read_response(stream);
        response.status == 503 && String::from_utf8(response.body).unwrap().contains("max_pending")
    };
    assert!(flood.into_iter().any(is_limit_rejection));
    wait_until_eq(|| service.get_stats()["tenants"]["cpu"].take(), json!(0));
}

#[test]
fn overloaded_service_sheds_stays_healthy_and_drains_on_sigterm() {
    let mut service = Service::start(&["--grace-seconds=60"]);
    let requests = service.flood_until("shed", |index| index.to_string());
    assert_eq!(service.server.get("/health"), (200, "ok".into()));

    service.server.process.send_signal("TERM");
    let mut shed_count = 0;
    for response in requests.into_iter().map(read_response) {
        let is_shed = String::from_utf8(response.body).unwrap().contains("target_queue_delay");
        assert!(response.status == 503 || (response.status == 200 && !is_shed));
        shed_count += usize::from(is_shed);
    }
    assert!(shed_count > 0);
    assert_eq!(service.server.process.wait_for_exit().code(), Some(0));
    service.server.wait_for_line(&["drained"]);
}

#[test]
fn export_contains_every_row_in_order() {
    let service = Service::start(&[]);
    service.execute_sql("UPDATE items SET name = printf('%0500d', id)");
    let response = read_response(service.server.send_request("GET /export"));
    assert!(response.status == 200 && response.is_complete);
    let text = decompress_body(&response).unwrap();
    let rows = text.lines().map(|line| serde_json::from_str::<Value>(line).unwrap());
    assert!(rows.eq((1..=1000).map(|id| json!({ "id": id, "name": format!("{id:0500}") }))));
}

#[test]
fn failure_during_an_export_is_not_a_clean_end() {
    let service = Service::start(&[]);
    service.insert_large_rows();
    // A blob cannot be read as a string.
    service.execute_sql(&format!("UPDATE items SET name = x'ff' WHERE id = {LAST_ID}"));
    let response = read_response(service.server.send_request("GET /export"));
    assert_eq!((response.status, response.is_complete), (200, false));
    assert!(!response.body.is_empty() && decompress_body(&response).is_err());
    service.server.wait_for_line(&["response aborted", "request_id=1"]);
    wait_until_eq(|| service.get_stats()["transfers"].take(), json!(0));
}

#[test]
fn stalled_clients_hold_no_thread_and_sigterm_exits_at_the_deadline() {
    let mut service = Service::start(&["--grace-seconds=1"]);
    let [export, download, _upload] = service.start_stalled_clients();
    let get_usage = || {
        let stats = service.get_stats();
        json!([stats["transfers"], stats["io"]["stats"]["active"], stats["tenants"]["io"]])
    };
    wait_until_eq(get_usage, json!([3, 0, 0]));
    // This would fail if the export held a read lock.
    service.execute_sql("DELETE FROM items WHERE id = 1");

    let signal_time = Instant::now();
    service.server.process.send_signal("TERM");
    assert_eq!(service.server.process.wait_for_exit().code(), Some(1));
    assert!(signal_time.elapsed() >= Duration::from_secs(1));
    assert!(!read_response(export).is_complete && !read_response(download).is_complete);
    assert!(!service.resolve_path("uploads/stalled").exists());
}

#[test]
fn stalled_clients_time_out() {
    let service = Service::start(&["--client-timeout-seconds=1"]);
    let [export, download, upload] = service.start_stalled_clients();
    assert_eq!(read_response(upload).status, 408);
    wait_until_eq(|| service.get_stats()["transfers"].take(), json!(0));
    assert!(!read_response(export).is_complete && !read_response(download).is_complete);
    wait_until(|| service.list_uploads().is_empty());
}

#[test]
fn transfers_past_the_limit_are_rejected() {
    let service = Service::start(&[]);
    let uploads: Vec<_> =
        (0..32).map(|_| service.server.send_head("PUT /uploads/name", "test", 1)).collect();
    wait_until_eq(|| service.list_uploads().len(), 32);
    assert_eq!(service.server.get("/export").0, 503);
    drop(uploads);
    wait_until_eq(|| service.get_stats()["transfers"].take(), json!(0));
    wait_until(|| service.list_uploads().is_empty());
}

#[test]
fn upload_is_stored_only_if_its_name_and_size_are_valid() {
    let service = Service::start(&[]);
    let mut content = vec![0; 16 << 20];
    fastrand::Rng::with_seed(1).fill(&mut content);
    assert_eq!(service.send_body("PUT /uploads/data.bin", &content).status, 201);
    assert_eq!(service.send_body("PUT /uploads/data.bin", &vec![0; content.len() + 1]).status, 413);
    assert!(fs::read(service.resolve_path("uploads/data.bin")).unwrap() == content);
    for name in ["..%2Fescaped", "..", "a%2Fb", "a%5Cb", "a%00", ".hidden", &"x".repeat(101)] {
        assert_eq!(service.send_body(&format!("PUT /uploads/{name}"), b"").status, 400, "{name}");
    }
    wait_until_eq(|| service.list_uploads(), vec!["data.bin".into()]);

    for index in 2..100 {
        fs::write(service.resolve_path(&format!("uploads/{index}")), "").unwrap();
    }
    assert_eq!(service.send_body("PUT /uploads/100", b"").status, 201);
    assert_eq!(service.send_body("PUT /uploads/101", b"").status, 507);
}

#[test]
fn sighup_without_a_config_file_is_ignored() {
    let service = Service::start(&[]);
    service.server.process.send_signal("HUP");
    service.server.wait_for_line(&["kept the old settings: no config file"]);
    assert_eq!(service.server.get("/items/1").0, 200);
}

#[test]
#[cfg(feature = "serde")]
fn sighup_changes_only_the_named_fields_and_ignores_an_invalid_file() {
    let service = Service::start(&["pools.toml"]);
    let get_configs = || ["cpu", "io"].map(|pool| service.get_stats()[pool]["config"].to_string());
    let [cpu, io] = get_configs();
    assert_contains(&io, &["Bounded(1000)", "queue_timeout: Some(2s)"]);
    let expected = [
        cpu.replace("max_threads: 2,", "max_threads: 5,"),
        io.replace("max_threads: 64,", "max_threads: 8,"),
    ];
    for (config, message) in [
        ("[cpu]\nmax_threads = 5\n[io]\nmax_threads = 8", "applied"),
        ("[cpu]\nmax_thraeds = 6", "unknown field `max_thraeds`"),
        ("[cpu]\nmax_threads = 7\n[io]\nmax_threads = 0", r#"pool "io": max_threads is 0"#),
    ] {
        fs::write(service.resolve_path("pools.toml"), config).unwrap();
        service.server.process.send_signal("HUP");
        service.server.wait_for_line(&[message]);
        assert_eq!(get_configs(), expected);
    }
}

#[test]
#[cfg(feature = "metrics")]
fn service_exposes_prometheus_metrics() {
    let service = Service::start(&[]);
    service.server.get("/items/1");
    let expected = [
        r#"offramp_tasks_total{pool="io",outcome="completed"} 1"#,
        "# TYPE offramp_task_wait_seconds histogram",
    ];
    assert_contains(service.server.get("/metrics").1, &expected);
}
