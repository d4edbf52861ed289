//! The result of one sample.

use std::time::Instant;

use cpu_time::ProcessTime;
use hdrhistogram::Histogram;
use serde::{Deserialize, Serialize};

/// With fewer latencies, a sample has no percentiles.
const MIN_LATENCY_COUNT: u64 = 500;

#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Metric {
    Throughput,
    P99,
    Cpu,
}

impl Metric {
    pub const ALL: [Self; 3] = [Self::Throughput, Self::P99, Self::Cpu];

    /// Returns how many times better `value` is than `reference`.
    pub fn compute_ratio(self, value: f64, reference: f64) -> f64 {
        match self {
            Self::Throughput => value / reference,
            Self::P99 | Self::Cpu => reference / value,
        }
    }
}

#[derive(Clone, Copy, Default, Serialize, Deserialize)]
pub struct Measurement {
    /// Operations per second. `None` where the arrival rate determines it.
    pub throughput: Option<f64>,
    /// The CPU time of the whole process for one operation.
    pub cpu_nanos: Option<f64>,
    pub p50_nanos: Option<f64>,
    pub p99_nanos: Option<f64>,
    pub latency_count: u64,
    /// Under overload, the arrival rate as a fraction of the pool's capacity.
    pub offered_load: Option<f64>,
    /// Under overload, the fraction of the pool's capacity whose results reached a caller in time.
    pub goodput: Option<f64>,
}

impl Measurement {
    pub fn get_metric(&self, metric: Metric) -> Option<f64> {
        match metric {
            Metric::Throughput => self.throughput,
            Metric::P99 => self.p99_nanos,
            Metric::Cpu => self.cpu_nanos,
        }
    }

    /// Adds the percentiles of `latencies`, which are in nanoseconds.
    pub fn with_latencies(self, latencies: impl IntoIterator<Item = u64>) -> Self {
        self.with_percentiles(latencies, MIN_LATENCY_COUNT)
    }

    /// Adds the percentiles of `latencies` if there are at least `min_count`.
    pub fn with_percentiles(
        self,
        latencies: impl IntoIterator<Item = u64>,
        min_count: u64,
    ) -> Self {
        let mut histogram = Histogram::<u64>::new(3).unwrap();
        for latency in latencies {
            histogram.record(latency).unwrap();
        }
        let latency_count = histogram.len();
        let [p50_nanos, p99_nanos] = [0.5, 0.99].map(|quantile| {
            (latency_count >= min_count).then(|| histogram.value_at_quantile(quantile) as f64)
        });
        Self { p50_nanos, p99_nanos, latency_count, ..self }
    }
}

/// Measures wall time and the CPU time of the process.
pub struct Stopwatch {
    wall_start: Instant,
    cpu_start: ProcessTime,
}

impl Stopwatch {
    pub fn start() -> Self {
        Self { cpu_start: ProcessTime::now(), wall_start: Instant::now() }
    }

    pub fn stop(self, operation_count: u64) -> Measurement {
        let operation_count = operation_count as f64;
        Measurement {
            throughput: Some(operation_count / self.wall_start.elapsed().as_secs_f64()),
            cpu_nanos: Some(self.cpu_start.elapsed().as_nanos() as f64 / operation_count),
            ..Measurement::default()
        }
    }
}

/// Returns the nanoseconds since `start`, less the task's own run time.
pub fn compute_latency(start: Instant, run_nanos: u64) -> u64 {
    (start.elapsed().as_nanos() as u64).saturating_sub(run_nanos)
}

pub fn compute_median(values: impl IntoIterator<Item = f64>) -> Option<f64> {
    let mut values: Vec<f64> = values.into_iter().collect();
    values.sort_by(f64::total_cmp);
    let upper = *values.get(values.len() / 2)?;
    Some(upper.midpoint(values[(values.len() - 1) / 2]))
}
