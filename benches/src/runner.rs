//! Takes interleaved samples of every implementation, each in a new process.

use std::num::NonZeroUsize;
use std::process::{Command, Stdio};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::{Duration, Instant};

use anyhow::{Result, bail, ensure};
use clap::Args;
use wait_timeout::ChildExt;

use crate::case::{Case, Environment, PeerSet, Topology, Workload};
use crate::implementation::Implementation;
use crate::measurement::Measurement;
use crate::record::{Record, Series};
use crate::task::Task;

const SAMPLE_TIMEOUT: Duration = Duration::from_secs(20);
/// An implementation is not sampled again in a case after this many failures.
const MAX_FAILURE_COUNT: usize = 2;
/// forte can hang, so its timeout is this multiple of the longest other sample of the case.
const FORTE_TIMEOUT_FACTOR: u32 = 4;
/// After one sample, and after more, a peer is eliminated if the best peer's median is this many
/// times better than each of its samples.
const ELIMINATION_RATIOS: [f64; 2] = [2.5, 1.2];

#[derive(Args)]
pub struct Runner {
    /// Compares with these peers only, and with the baseline.
    #[arg(long, value_delimiter = ',')]
    peer: Vec<Implementation>,
    /// Compares with every peer, in the cases that default to `spawn_blocking` too.
    #[arg(long, conflicts_with = "peer")]
    all_peers: bool,
    /// Keeps sampling the peers that are far behind the best one.
    #[arg(long)]
    keep_slow_peers: bool,
    /// Samples of each implementation [default: 3 to 9, by case]
    #[arg(long)]
    samples: Option<NonZeroUsize>,
}

impl Runner {
    pub fn run_case(
        &self,
        case: &Case,
        topology: Topology,
        steps_per_microsecond: u32,
    ) -> Result<Record> {
        let executable = std::env::current_exe()?;
        let build_command = |implementation: Implementation, seed: usize| {
            let mut command = Command::new(&executable);
            command.arg("sample").arg(&case.name).args([
                format!("--topology={topology}"),
                format!("--implementation={implementation}"),
                format!("--seed={seed}"),
                format!("--steps-per-microsecond={steps_per_microsecond}"),
            ]);
            command
        };
        let mut record = Record {
            case: case.name.clone(),
            suite: case.suite,
            topology,
            metric: case.metric,
            offramp: Series::new(Implementation::Offramp),
            peers: self.select_peers(case).into_iter().map(Series::new).collect(),
        };
        let sample_count = self.samples.map_or(case.sample_count, NonZeroUsize::get);
        let has_background_load = AtomicBool::new(case.environment == Environment::BackgroundLoad);
        std::thread::scope(|scope| {
            scope.spawn(|| {
                while has_background_load.load(Relaxed) {
                    Task::Cpu { step_count: 10_000 }.run();
                }
            });
            self.collect_samples(&mut record, sample_count, build_command);
            has_background_load.store(false, Relaxed);
        });
        Ok(record)
    }

    fn select_peers(&self, case: &Case) -> Vec<Implementation> {
        let is_selected = |peer: &Implementation| match case.peers {
            _ if !self.peer.is_empty() => self.peer.contains(peer),
            PeerSet::Baseline => self.all_peers,
            PeerSet::All | PeerSet::Only(_) => true,
        };
        let (&baseline, others) = case.get_supported_peers().split_first().unwrap();
        let inline = matches!(case.workload, Workload::Service).then_some(Implementation::Inline);
        let others = others.iter().copied().chain(inline).filter(is_selected);
        std::iter::once(baseline).chain(others).collect()
    }

    fn collect_samples(
        &self,
        record: &mut Record,
        sample_count: usize,
        build_command: impl Fn(Implementation, usize) -> Command,
    ) {
        let mut eliminated = Vec::new();
        let mut max_sample_duration = Duration::ZERO;
        for sample_index in 0..sample_count {
            for series in std::iter::once(&mut record.offramp).chain(&mut record.peers) {
                if series.failures.len() >= MAX_FAILURE_COUNT
                    || eliminated.contains(&series.implementation)
                {
                    continue;
                }
                let timeout = match series.implementation {
                    Implementation::Forte => max_sample_duration * FORTE_TIMEOUT_FACTOR,
                    _ => SAMPLE_TIMEOUT,
                };
                let start = Instant::now();
                match run_subprocess(build_command(series.implementation, sample_index), timeout) {
                    Ok(measurement) => {
                        series.samples.push(measurement);
                        max_sample_duration = max_sample_duration.max(start.elapsed());
                    }
                    Err(error) => series.failures.push(error.to_string()),
                }
            }
            if !self.keep_slow_peers {
                eliminated = find_slow_peers(record, ELIMINATION_RATIOS[sample_index.min(1)]);
            }
        }
    }
}

/// Never returns the baseline.
fn find_slow_peers(record: &Record, ratio: f64) -> Vec<Implementation> {
    let metric = record.metric;
    let Some((_, best)) = record.find_best_peer(metric) else { return Vec::new() };
    let is_slow = |series: &&Series| {
        let mut values = series.samples.iter().filter_map(|sample| sample.get_metric(metric));
        !series.samples.is_empty() && values.all(|value| metric.compute_ratio(best, value) > ratio)
    };
    record.peers[1..].iter().filter(is_slow).map(|series| series.implementation).collect()
}

fn run_subprocess(mut command: Command, timeout: Duration) -> Result<Measurement> {
    // The output is one short line, so the child cannot block on the pipe.
    let mut child = command.stdout(Stdio::piped()).spawn()?;
    if child.wait_timeout(timeout)?.is_none() {
        child.kill()?;
        child.wait()?;
        bail!("sample timed out after {timeout:.1?}");
    }
    let output = child.wait_with_output()?;
    ensure!(output.status.success(), "sample failed with {}", output.status);
    Ok(serde_json::from_slice(&output.stdout)?)
}
