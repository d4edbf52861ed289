//! The metrics, as the Prometheus exporter renders them.

#![cfg(feature = "metrics")]

mod common;

use std::sync::Arc;

use common::*;
use metrics::{Gauge, GaugeFn, Histogram, Key, KeyName, Metadata, Recorder, SharedString, Unit};
use metrics_exporter_prometheus::{PrometheusBuilder, PrometheusHandle};
use metrics_util::MetricKindMask;
use offramp::*;

fn build_with_exporter<T>(build: impl FnOnce() -> T) -> (T, PrometheusHandle) {
    let recorder = PrometheusBuilder::new().build_recorder();
    (metrics::with_local_recorder(&recorder, build), recorder.handle())
}

fn read_series(exporter: &PrometheusHandle, series: &str) -> f64 {
    let text = exporter.render();
    text.lines()
        .find_map(|line| line.strip_prefix(series)?.trim().parse().ok())
        .unwrap_or_else(|| panic!("{series}\n{text}"))
}

fn read_gauges(exporter: &PrometheusHandle) -> [f64; 4] {
    ["threads", "active_threads", "queued_tasks", "waiting_tasks"]
        .map(|name| read_series(exporter, &format!(r#"offramp_{name}{{pool="p"}}"#)))
}

#[test]
fn gauges_and_counters_are_current_while_workers_are_blocked() {
    let ((pool, latch), exporter) = build_with_exporter(|| {
        build_blocked_pool(bounded_builder(1, 2).name("p").rejection(Rejection::Wait))
    });
    let handles = [(); 5].map(|()| pool.submit(|| ()));
    assert_eq!(read_gauges(&exporter), [1.0, 1.0, 2.0, 3.0]);
    handles[4].abort();
    assert!(pool.try_submit(|| ()).is_err());
    assert_fails(pool.task().rejection(Rejection::Discard).submit(|| ()), ErrorKind::Discarded);
    assert_fails(pool.task().queue_timeout(millis(1)).submit(|| ()), ErrorKind::Expired);
    latch.release();
    assert_fails(pool.submit(|| panic!()), ErrorKind::Panicked);

    let outcomes = ["completed", "panicked", "rejected", "discarded", "cancelled", "expired"];
    let counts = outcomes.map(|outcome| {
        read_series(&exporter, &format!(r#"offramp_tasks_total{{pool="p",outcome="{outcome}"}}"#))
    });
    assert_eq!(counts, [5.0, 1.0, 1.0, 1.0, 1.0, 1.0]);
    for (series, count) in [
        ("tasks_submitted_total", 10.0),
        ("task_wait_seconds_count", 6.0),
        ("task_run_seconds_count", 6.0),
    ] {
        assert_eq!(read_series(&exporter, &format!(r#"offramp_{series}{{pool="p"}}"#)), count);
    }
    block_on(pool.shutdown());
    assert_eq!(read_gauges(&exporter), [0.0; 4]);
}

#[test]
fn task_that_takes_a_released_slot_counts_as_queued() {
    let ((pool, first), exporter) = build_with_exporter(|| {
        build_blocked_pool(bounded_builder(1, 2).name("p").rejection(Rejection::Wait))
    });
    let second = Latch::new();
    let _queued = [pool.submit(second.make_task()), pool.submit(second.make_task())];
    first.release();
    second.wait_for_waiters(1);
    pool.submit(|| ()).detach();
    wait_until_eq(|| read_gauges(&exporter), [1.0, 1.0, 2.0, 0.0]);
}

#[test]
fn pool_name_is_escaped_in_labels() {
    let (_pool, exporter) =
        build_with_exporter(|| ThreadPool::builder().name("a\"} 9\nb").build().unwrap());
    assert_eq!(read_series(&exporter, r#"offramp_threads{pool="a\"} 9\nb"}"#), 0.0);
}

#[test]
fn preset_pools_have_separate_series() {
    let ((cpu, _io), exporter) = build_with_exporter(|| (ThreadPool::cpu(), ThreadPool::io()));
    block_on(cpu.submit(|| ())).unwrap();
    let read_submitted = |name| {
        read_series(&exporter, &format!(r#"offramp_tasks_submitted_total{{pool="{name}"}}"#))
    };
    assert_eq!(["offramp-cpu", "offramp-io"].map(read_submitted), [1.0, 0.0]);
}

#[test]
fn series_reappear_after_the_exporters_idle_timeout() {
    process::run_in_subprocess(|| {
        let builder =
            PrometheusBuilder::new().idle_timeout(MetricKindMask::ALL, Some(LONG_TIMEOUT));
        let exporter = builder.install_recorder().unwrap();
        let pool = bounded_builder(1, 0).name("p").build().unwrap();
        block_on(pool.submit(|| ())).unwrap();
        wait_until(|| !exporter.render().contains(r#"pool="p""#));
        block_on(pool.submit(|| ())).unwrap();
        for series in [
            r#"offramp_threads{pool="p"} 1"#,
            r#"offramp_tasks_submitted_total{pool="p"}"#,
            r#"offramp_tasks_total{pool="p",outcome="completed"}"#,
            r#"offramp_task_run_seconds_count{pool="p"} 1"#,
        ] {
            wait_until_eq(|| (series, exporter.render().contains(series)), (series, true));
        }
    });
}

/// Ignores relative gauge updates, as statsd recorders do.
struct SetOnlyRecorder(EventLog<(String, f64)>);
struct SetOnlyGauge(EventLog<(String, f64)>, String);

impl GaugeFn for SetOnlyGauge {
    fn increment(&self, _: f64) {}
    fn decrement(&self, _: f64) {}
    fn set(&self, value: f64) {
        self.0.push((self.1.clone(), value));
    }
}

impl Recorder for SetOnlyRecorder {
    fn describe_counter(&self, _: KeyName, _: Option<Unit>, _: SharedString) {}
    fn describe_gauge(&self, _: KeyName, _: Option<Unit>, _: SharedString) {}
    fn describe_histogram(&self, _: KeyName, _: Option<Unit>, _: SharedString) {}
    fn register_counter(&self, _: &Key, _: &Metadata<'_>) -> metrics::Counter {
        metrics::Counter::noop()
    }
    fn register_gauge(&self, key: &Key, _: &Metadata<'_>) -> Gauge {
        Gauge::from_arc(Arc::new(SetOnlyGauge(self.0.clone(), key.name().into())))
    }
    fn register_histogram(&self, _: &Key, _: &Metadata<'_>) -> Histogram {
        Histogram::noop()
    }
}

#[test]
fn gauges_reach_a_recorder_that_supports_only_set() {
    process::run_in_subprocess(|| {
        let updates = EventLog::new();
        assert!(metrics::set_global_recorder(SetOnlyRecorder(updates.clone())).is_ok());
        let read_last_values = || {
            ["threads", "active_threads", "queued_tasks", "waiting_tasks"].map(|name| {
                let last_update =
                    updates.get().into_iter().rfind(|(key, _)| *key == format!("offramp_{name}"));
                last_update.map(|(_, value)| value)
            })
        };
        let (pool, latch) = build_blocked_pool_with(2, Rejection::Wait);
        (0..5).for_each(|_| pool.submit(|| ()).detach());
        wait_until_eq(read_last_values, [1.0, 1.0, 2.0, 3.0].map(Some));
        latch.release();
        wait_until_eq(read_last_values, [1.0, 0.0, 0.0, 0.0].map(Some));
    });
}
