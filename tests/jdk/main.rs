//! Seeded scenarios, run step by step on offramp and on the JDK's `ThreadPoolExecutor`.
//!
//! They avoid the deliberate differences: `DiscardOldest` with no queue, and a max below the number
//! of busy threads, which offramp counts against its capacity.

#[path = "../common/mod.rs"]
mod common;

use std::collections::BTreeMap;
use std::io::{BufRead, BufReader, Write};
use std::process::{Command, Stdio};

use common::process::ChildGuard;
use common::*;
use fastrand::Rng;
use offramp::*;

struct PoolDriver {
    pool: ThreadPool,
    unfinished: BTreeMap<usize, Latch>,
    caller_run_count: Counter,
}

impl PoolDriver {
    fn new(rng: &mut Rng) -> (Self, String) {
        let (max, bound) = (rng.usize(1..5), rng.isize(-1..4));
        let core = rng.usize(..=max);
        let policies =
            [Rejection::Abort, Rejection::Discard, Rejection::CallerRuns, Rejection::DiscardOldest];
        let policy = policies[rng.usize(..if bound == 0 { 3 } else { 4 })].clone();
        let step = format!("new {core} {max} {bound} {policy:?}");
        let queue = usize::try_from(bound).map_or(Queue::Unbounded, Queue::Bounded);
        let builder =
            ThreadPool::builder().core_threads(core).max_threads(max).keep_alive(HOUR).queue(queue);
        let pool = builder.growth(Growth::QueueFirst).rejection(policy).build().unwrap();
        (Self { pool, unfinished: BTreeMap::new(), caller_run_count: Counter::default() }, step)
    }

    fn list_running(&self) -> Vec<usize> {
        self.unfinished
            .iter()
            .filter(|(_, latch)| latch.waiter_count() > 0)
            .map(|(id, _)| *id)
            .collect()
    }

    /// Runs a random step. Returns its command for the oracle, and its result.
    fn run_step(&mut self, rng: &mut Rng, id: usize) -> (String, String) {
        let (pool, config, running) = (&self.pool, self.pool.config(), self.list_running());
        let step = match (rng.u8(..100), rng.choice(&running)) {
            (0..30, Some(id)) => {
                self.unfinished.remove(id);
                format!("finish {id}")
            }
            (30..35, _) => {
                let core = rng.usize(..=config.max_threads);
                pool.reconfigure(|config| config.core_threads = core).unwrap();
                format!("core {core}")
            }
            (35..40, _) => {
                let max = rng.usize(config.core_threads.max(running.len()).max(1)..6);
                pool.reconfigure(|config| config.max_threads = max).unwrap();
                format!("max {max}")
            }
            (40..43, _) => {
                return ("prestart".into(), pool.prestart_core_threads().unwrap().to_string());
            }
            (43, _) => {
                pool.close();
                "shutdown".into()
            }
            (44, _) => {
                let ids: Vec<_> = pool
                    .shutdown_now()
                    .iter()
                    .map(|job| job.info().name().unwrap().to_owned())
                    .collect();
                return ("shutdown_now".into(), format!("[{}]", ids.join(", ")));
            }
            _ => {
                let (wait_on_latch, count) = (
                    self.unfinished.entry(id).or_insert(Latch::new()).make_task(),
                    self.caller_run_count.make_task(),
                );
                let task = move || {
                    if get_thread_name().starts_with("offramp") { wait_on_latch() } else { count() }
                };
                pool.task().name(id.to_string()).submit(task).detach();
                format!("submit {id}")
            }
        };
        (step, String::new())
    }

    fn state(&self) -> String {
        let Stats { threads, largest_threads, queued, rejected, discarded, .. } = self.pool.stats();
        let state = match self.pool.state() {
            PoolState::Running => "open",
            PoolState::Terminated => "terminated",
            _ => "closed",
        };
        let (running, saturated_count) =
            (self.list_running(), rejected + discarded + self.caller_run_count.get() as u64);
        format!(
            "{state}, {threads} threads, largest {largest_threads}, running {running:?}, {queued} queued, {saturated_count} saturated"
        )
    }

    /// A task still counts as active briefly after its latch is released.
    fn is_quiescent(&self) -> bool {
        self.pool.stats().active == self.list_running().len()
    }
}

#[test]
#[ignore = "needs `java`, version 17 or later"]
fn pool_matches_thread_pool_executor() {
    let mut java = Command::new("java");
    java.arg("tests/jdk/Oracle.java").stdin(Stdio::piped()).stdout(Stdio::piped());
    let mut java = ChildGuard(java.spawn().expect("`java` is on the PATH"));
    let (mut input, mut output) =
        (java.0.stdin.take().unwrap(), BufReader::new(java.0.stdout.take().unwrap()).lines());
    let first = read_env_u64("OFFRAMP_SEED", 0);
    for seed in first..first + read_env_u64("OFFRAMP_CASES", 300) {
        let (mut rng, mut steps) = (Rng::with_seed(seed), Vec::new());
        let (mut driver, mut step) = PoolDriver::new(&mut rng);
        let mut returned = String::new();
        for id in 0..40 {
            writeln!(input, "{step}").unwrap();
            steps.push(step);
            let expected = output.next().expect("the oracle is running").unwrap();
            let observe =
                || (seed, &steps, format!("{returned}; {}", driver.state()), driver.is_quiescent());
            wait_until_eq(observe, (seed, &steps, expected, true));
            (step, returned) = driver.run_step(&mut rng, id);
        }
    }
}
