//! Every submission API, with aborts, resizes and shutdowns. Each task is accounted for exactly once.
//!
//! `OFFRAMP_SOAK_SECS` sets the duration and `OFFRAMP_SEED` the seed.

mod common;

use std::collections::HashSet;
use std::io::Cursor;
use std::mem::DropGuard;
use std::sync::atomic::{AtomicBool, AtomicU8, AtomicU64, AtomicUsize, Ordering::SeqCst};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use common::*;
use fastrand::Rng;
use futures::{FutureExt, StreamExt};
use offramp::*;
use tokio::io::{AsyncReadExt, AsyncWriteExt};

const MAX_CALLER_COUNT: usize = 12;
/// The `max_concurrency` of each limit: three `LimitedPool`s, then the keys of one `KeyedPool`.
const MAX_CONCURRENCY: [usize; 7] = [2, 1, 3, 1, 1, 1, 1];
/// Only joined tasks use this limit. A permit of it could wait for the slot of the joining task.
const CHILD_LIMIT_INDEX: usize = 0;
const FIRST_KEY_INDEX: usize = 3;
const SLOW_TASK_THRESHOLD: Duration = Duration::from_millis(1);

const RAN: u8 = 1;
const DROPPED: u8 = 16;

tokio::task_local!(static CALLER_INDEX: usize);

/// Adds `RAN` to its cell for each run and `DROPPED` for each drop.
struct DropTracker(Arc<AtomicU8>);

impl DropTracker {
    fn new() -> (Self, Arc<AtomicU8>) {
        let cell = Arc::new(AtomicU8::new(0));
        (Self(cell.clone()), cell)
    }
}

impl Drop for DropTracker {
    fn drop(&mut self) {
        self.0.fetch_add(DROPPED, SeqCst);
    }
}

/// What the tasks and hooks of one pool record.
#[derive(Default)]
struct Monitor {
    /// The pool catches panics, so failed checks are collected here.
    violations: Mutex<HashSet<&'static str>>,
    running_counts: [AtomicUsize; MAX_CONCURRENCY.len()],
    /// For each limit and caller, the sequence number of the last task that started.
    last_sequences: [[AtomicU64; MAX_CALLER_COUNT]; MAX_CONCURRENCY.len()],
    /// The jobs of `shutdown_now` are under no limit.
    are_jobs_running: AtomicBool,
    child_submit_count: AtomicU64,
    child_run_count: AtomicU64,
    slow_task_ids: Mutex<HashSet<TaskId>>,
}

impl Monitor {
    fn check_invariant(&self, is_met: bool, violation: &'static str) {
        if !is_met {
            self.violations.lock().unwrap().insert(violation);
        }
    }

    /// Counts a task of the limit as running until the guard is dropped.
    fn enter_limit(&self, limit_index: usize) -> impl Sized {
        let running_count = &self.running_counts[limit_index];
        let is_within_limit = running_count.fetch_add(1, SeqCst) < MAX_CONCURRENCY[limit_index];
        self.check_invariant(
            is_within_limit || self.are_jobs_running.load(SeqCst),
            "a limit exceeded max_concurrency",
        );
        DropGuard::new(running_count, |count| _ = count.fetch_sub(1, SeqCst))
    }

    fn check_serial_order(&self, limit_index: usize, caller_index: usize, sequence: u64) {
        let previous = self.last_sequences[limit_index][caller_index].swap(sequence, SeqCst);
        self.check_invariant(
            previous < sequence
                || MAX_CONCURRENCY[limit_index] > 1
                || self.are_jobs_running.load(SeqCst),
            "a limit of 1 started tasks out of submission order",
        );
    }

    fn record_slow_task(&self, task: &TaskInfo, run_time: Duration) {
        self.check_invariant(run_time >= SLOW_TASK_THRESHOLD, "on_slow_task was called early");
        let is_new = self.slow_task_ids.lock().unwrap().insert(task.id());
        self.check_invariant(is_new, "on_slow_task was called twice for one task");
    }
}

/// One pool, and what its callers share.
struct Fixture {
    pool: ThreadPool,
    limited: [LimitedPool; FIRST_KEY_INDEX],
    keyed: KeyedPool<usize>,
    monitor: Arc<Monitor>,
    propagates_context: bool,
    uses_adapters: bool,
}

impl Fixture {
    fn new(rng: &mut Rng, config: Config) -> Self {
        let (monitor, propagates_context) = (Arc::new(Monitor::default()), rng.u8(..4) == 0);
        let mut builder = Builder::from(config).spin(rng.bool());
        if propagates_context {
            builder = builder.propagate_context(
                || CALLER_INDEX.try_get().ok(),
                |index, run| match index {
                    Some(index) => CALLER_INDEX.sync_scope(index, run),
                    None => run(),
                },
            );
        }
        if rng.bool() {
            let monitor = monitor.clone();
            builder = builder.on_slow_task(SLOW_TASK_THRESHOLD, move |task, run_time| {
                monitor.record_slow_task(task, run_time);
            });
        }
        let (pool, max_pending) = (builder.build().unwrap(), rng.choice([4, usize::MAX]).unwrap());
        Self {
            limited: std::array::from_fn(|index| {
                pool.limited(MAX_CONCURRENCY[index]).max_pending(max_pending)
            }),
            keyed: pool.keyed(MAX_CONCURRENCY[FIRST_KEY_INDEX]).max_pending(max_pending),
            pool,
            monitor,
            propagates_context,
            uses_adapters: rng.u8(..3) == 0,
        }
    }

    fn create_task_builder(&self, limit_index: Option<usize>) -> TaskBuilder<'_> {
        let Some(index) = limit_index else { return self.pool.task() };
        self.limited.get(index).map_or_else(|| self.keyed.task(index), LimitedPool::task)
    }

    /// Joins a chain of `depth` tasks, whose last may be under a limit.
    fn join_children(self: &Arc<Self>, depth: u8, is_limited: bool) {
        let Some(remaining_depth) = depth.checked_sub(1) else { return };
        let limit_index = (is_limited && remaining_depth == 0).then_some(CHILD_LIMIT_INDEX);
        let (fixture, (tracker, cell)) = (self.clone(), DropTracker::new());
        let child = move || {
            let _guard = limit_index.map(|index| fixture.monitor.enter_limit(index));
            let tracker = tracker;
            tracker.0.fetch_add(RAN, SeqCst);
            fixture.monitor.child_run_count.fetch_add(1, SeqCst);
            fixture.join_children(remaining_depth, is_limited);
        };
        self.monitor.child_submit_count.fetch_add(1, SeqCst);
        let builder = self.create_task_builder(limit_index).rejection(Rejection::Wait);
        let has_run = builder.submit(child).blocking_join().is_ok();
        self.monitor.check_invariant(
            cell.load(SeqCst) == get_expected_cell(has_run),
            "the result of blocking_join disagrees with what its task did",
        );
    }
}

fn get_expected_cell(has_run: bool) -> u8 {
    if has_run { RAN + DROPPED } else { DROPPED }
}

fn generate_config(rng: &mut Rng, fallback: &ThreadPool) -> Config {
    let (mut config, fallback) = (Config::fixed(rng.usize(1..12)), fallback.clone());
    config.core_threads = rng.usize(..=config.max_threads);
    config.keep_alive = rng.choice([Duration::from_micros(50), millis(2), HOUR]).unwrap();
    config.allow_core_timeout = rng.bool();
    config.queue = rng
        .choice([Queue::Handoff, Queue::Bounded(4), Queue::Bounded(500), Queue::Unbounded])
        .unwrap();
    config.growth = rng.choice([Growth::QueueFirst, Growth::ThreadsFirst]).unwrap();
    config.queue_timeout = (rng.u8(..8) == 0).then_some(millis(1));
    config.target_queue_delay = (rng.u8(..8) == 0).then_some(Duration::from_micros(100));
    config.rejection = match rng.u8(..12) {
        0 => Rejection::Abort,
        1 => Rejection::Discard,
        2 => Rejection::DiscardOldest,
        3 => Rejection::CallerRuns,
        4 => Rejection::WaitFor(millis(1)),
        5 => Rejection::custom(move |full| fallback.execute_job(full.into_job())),
        _ => Rejection::Wait,
    };
    config
}

/// An async task that submits in bursts until the pool closes, and checks each outcome.
struct Caller {
    fixture: Arc<Fixture>,
    index: usize,
    rng: Rng,
    /// Each unusual action has a probability of a few in this number.
    fault_period: u32,
    submit_count: u64,
    run_count: u64,
    /// The cells of the tasks and wrapped values that have no handle.
    detached_cells: Vec<Arc<AtomicU8>>,
}

impl Caller {
    fn should_inject(&mut self, weight: u32) -> bool {
        self.rng.u32(..self.fault_period) < weight
    }

    fn create_task(
        &mut self,
        tracker: DropTracker,
        limit_index: Option<usize>,
    ) -> impl FnOnce() + Send + use<> {
        let (caller_index, sequence) = (self.index, self.submit_count + 1);
        let behavior_selector = self.rng.u32(..200 * self.fault_period);
        // Most tasks do not share the fixture, whose reference count would limit their rate.
        let fixture =
            (limit_index.is_some() || self.should_inject(10)).then(|| self.fixture.clone());
        move || {
            let tracker = tracker;
            tracker.0.fetch_add(RAN, SeqCst);
            let _guard = fixture.as_ref().and_then(|fixture| {
                fixture.monitor.check_invariant(
                    !fixture.propagates_context || CALLER_INDEX.try_get() == Ok(caller_index),
                    "a task ran outside its submitter's context",
                );
                fixture.monitor.check_serial_order(limit_index?, caller_index, sequence);
                Some(fixture.monitor.enter_limit(limit_index?))
            });
            if limit_index.is_some() && behavior_selector.is_multiple_of(4) {
                // Lets another task of the limit overlap this one, if the pool allows that.
                std::thread::yield_now();
            }
            match behavior_selector {
                0 => _ = current::sleep(2 * SLOW_TASK_THRESHOLD),
                1..5 => _ = current::sleep(Duration::from_micros(200)),
                5..10 => std::panic::resume_unwind(Box::new(())),
                10..50 => spin_for(Duration::from_micros(20)),
                50..1000 => spin_for(Duration::from_micros(2)),
                _ => {}
            }
        }
    }

    /// Returns `Err` if no task was submitted, and `Ok(None)` if the task has no handle.
    async fn submit_task(&mut self, tracker: DropTracker) -> Result<Option<JoinHandle<()>>, Error> {
        let limit_index = self
            .should_inject(10)
            .then(|| self.rng.usize(CHILD_LIMIT_INDEX + 1..MAX_CONCURRENCY.len()));
        if limit_index.is_none() && self.should_inject(3) {
            return self.submit_unlimited_task(tracker).await;
        }
        let task = self.create_task(tracker, limit_index);
        let mut builder = self.fixture.create_task_builder(limit_index);
        if self.rng.u32(..self.fault_period) < 2 {
            builder = builder.priority(self.rng.choice([Priority::Low, Priority::High]).unwrap());
        }
        Ok(match self.rng.u32(..self.fault_period) {
            0 => {
                Some(builder.queue_timeout(Duration::from_micros(self.rng.u64(..300))).submit(task))
            }
            1 => builder.try_submit(task).ok(),
            2 => (builder.execute(task).await, None).1,
            3 => Some(builder.reserve().await?.submit(task)),
            _ => Some(builder.submit(task)),
        })
    }

    /// Uses an API that has no limit. Returns as `submit_task`.
    async fn submit_unlimited_task(
        &mut self,
        tracker: DropTracker,
    ) -> Result<Option<JoinHandle<()>>, Error> {
        let (task, fixture) = (self.create_task(tracker, None), self.fixture.clone());
        Ok(Some(match self.rng.u8(..3) {
            0 => fixture.pool.try_reserve()?.submit(task),
            #[cfg(feature = "tower")]
            1 => {
                use tower::{Service, ServiceExt};
                let mut service = fixture.pool.service(|task: Box<dyn FnOnce() + Send>| task());
                let mut abandoned = service.clone();
                let is_ready = abandoned.ready().now_or_never().is_some();
                let _abandoned_waiter = (!is_ready).then_some(abandoned);
                service.ready().await?.call(Box::new(task))
            }
            _ => {
                let (depth, is_limited) = (self.rng.u8(1..4), self.rng.bool());
                // Another policy could run the parent in async code or in the fallback pool.
                let builder = self.fixture.pool.task().rejection(Rejection::Wait);
                builder.submit(move || (fixture.join_children(depth, is_limited), task()).1)
            }
        }))
    }

    async fn run_burst(&mut self) {
        let mut burst = Vec::new();
        for _ in 0..self.rng.choice([1, 1, 8, 300]).unwrap() {
            let (tracker, cell) = DropTracker::new();
            let Ok(handle) = self.submit_task(tracker).await else { continue };
            self.submit_count += 1;
            match handle.filter(|_| !self.should_inject(1)) {
                Some(handle) => burst.push((handle, cell)),
                None => self.detached_cells.push(cell),
            }
        }
        for (handle, cell) in &burst {
            match self.rng.u32(..self.fault_period) {
                0 | 1 => handle.abort(),
                2 if handle.try_cancel() => assert_eq!(cell.load(SeqCst), DROPPED),
                _ => {}
            }
        }
        for (handle, cell) in burst {
            let result = match self.rng.u32(..self.fault_period) {
                0 => handle.now_or_never(),
                1 => tokio::time::timeout(Duration::ZERO, handle).await.ok(),
                _ => Some(handle.await),
            };
            let Some(result) = result else {
                self.detached_cells.push(cell);
                continue;
            };
            let has_run = matches!(get_error_kind(result), None | Some(ErrorKind::Panicked));
            assert_eq!(cell.load(SeqCst), get_expected_cell(has_run));
            self.run_count += u64::from(has_run);
        }
    }

    /// Passes random bytes through an adapter. They must all arrive in order, unless the pool closes.
    async fn run_adapter(&mut self) {
        let expected: Vec<_> = (0..self.rng.usize(..100)).map(|_| self.rng.u8(..)).collect();
        let (pool, capacity, mut actual) = (&self.fixture.pool, self.rng.usize(..64), Vec::new());
        let is_complete = match self.rng.u8(..3) {
            0 => {
                let (tracker, cell) = DropTracker::new();
                self.detached_cells.push(cell);
                let items = expected.clone().into_iter().inspect(move |_| _ = &tracker);
                let read_count = if self.rng.bool() { expected.len() } else { usize::MAX };
                let results: Vec<_> =
                    pool.stream(items).capacity(capacity).take(read_count).collect().await;
                actual.extend(results.iter().flatten());
                results.iter().all(Result::is_ok)
            }
            1 => {
                let mut reader = pool.reader(Cursor::new(expected.clone())).capacity(capacity);
                reader.read_to_end(&mut actual).await.is_ok()
            }
            _ => {
                let mut writer = pool.writer(Vec::new()).capacity(capacity);
                writer.write_all(&expected).await.is_ok()
                    && writer.into_inner().await.map(|written| actual = written).is_ok()
            }
        };
        if is_complete {
            assert_eq!(actual, expected);
        } else {
            assert!(expected.starts_with(&actual) && pool.state() != PoolState::Running);
        }
    }

    /// Returns the numbers of tasks that were submitted and that ran.
    async fn run_until_closed(mut self) -> (u64, u64) {
        while self.fixture.pool.state() == PoolState::Running {
            self.run_burst().await;
            if self.fixture.uses_adapters && self.should_inject(20) {
                self.run_adapter().await;
            }
            tokio::task::yield_now().await;
        }
        for cell in self.detached_cells {
            while cell.load(SeqCst) < DROPPED {
                tokio::time::sleep(millis(1)).await;
            }
            let has_run = cell.load(SeqCst) != DROPPED;
            assert_eq!(cell.load(SeqCst), get_expected_cell(has_run));
            self.run_count += u64::from(has_run);
        }
        (self.submit_count, self.run_count)
    }
}

/// Starts a shutdown, and disposes of its jobs. Returns how many it ran outside a pool.
async fn shut_down_pool(rng: &mut Rng, fixture: &Fixture, fallback: &ThreadPool) -> u64 {
    let jobs = match rng.u8(..3) {
        0 => (fixture.pool.close(), Vec::new()).1,
        1 => fixture.pool.shutdown_now(),
        _ => (fixture.pool.shutdown_timeout(Duration::ZERO).await, Vec::new()).1,
    };
    fixture.monitor.are_jobs_running.store(!jobs.is_empty(), SeqCst);
    let mut direct_jobs = Vec::new();
    for job in jobs {
        match rng.u8(..3) {
            0 => direct_jobs.push(job),
            1 => fallback.execute_job(job),
            _ => drop(job),
        }
    }
    let direct_count = direct_jobs.len() as u64;
    tokio::task::spawn_blocking(|| direct_jobs.into_iter().for_each(Job::run)).await.unwrap();
    direct_count
}

/// Runs one pool from `build` to termination.
async fn run_pool_lifecycle(rng: &mut Rng) -> Stats {
    let fallback = bounded_builder(1, 50).build().unwrap();
    let config = generate_config(rng, &fallback);
    let fixture = Arc::new(Fixture::new(rng, config));
    let Fixture { pool, monitor, .. } = &*fixture;
    // Most pools rarely leave the fast path, so that it is stressed too.
    let fault_periods = rng.choice([[40, 4000], [4000; 2], [4000; 2]]).unwrap();
    let caller_count = rng.usize(1..=MAX_CALLER_COUNT);
    let spawn_caller = |index| {
        let caller = Caller {
            fixture: fixture.clone(),
            index,
            rng: rng.fork(),
            fault_period: rng.choice(fault_periods).unwrap(),
            submit_count: 0,
            run_count: 0,
            detached_cells: Vec::new(),
        };
        tokio::spawn(CALLER_INDEX.scope(index, caller.run_until_closed()))
    };
    let callers: Vec<_> = (0..caller_count).map(spawn_caller).collect();
    for _ in 0..rng.u8(1..8) {
        tokio::time::sleep(millis(rng.u64(..20))).await;
        let new_config = generate_config(rng, &fallback);
        pool.reconfigure(|config| config.clone_from(&new_config)).unwrap();
    }
    let direct_count = shut_down_pool(rng, &fixture, &fallback).await;
    let counts = futures::future::try_join_all(callers).await.unwrap();
    tokio::join!(pool.terminated(), fallback.shutdown());

    let (stats, fallback_stats) = (assert_quiescent(pool), assert_quiescent(&fallback));
    wait_until(|| monitor.slow_task_ids.lock().unwrap().len() as u64 == pool.stats().slow);
    assert_eq!(*monitor.violations.lock().unwrap(), HashSet::new());
    assert_eq!(fixture.limited.each_ref().map(LimitedPool::stats), [LimitStats::default(); _]);
    assert_eq!(fixture.keyed.key_count(), 0);
    let submit_count =
        monitor.child_submit_count.load(SeqCst) + counts.iter().map(|count| count.0).sum::<u64>();
    let run_count =
        monitor.child_run_count.load(SeqCst) + counts.iter().map(|count| count.1).sum::<u64>();
    // Adapters submit an unspecified number of tasks.
    let adapter_count = stats.submitted.checked_sub(submit_count).unwrap();
    assert!(fixture.uses_adapters || adapter_count == 0, "{submit_count} submissions, {stats:?}");
    let pool_run_count: u64 =
        [stats, fallback_stats].iter().map(|s| s.completed + s.panicked).sum();
    assert!(
        pool_run_count <= run_count + adapter_count && run_count <= pool_run_count + direct_count,
        "{run_count} tasks ran, and the pools counted {pool_run_count}"
    );
    stats
}

#[tokio::test(flavor = "multi_thread")]
async fn every_task_is_accounted_for_exactly_once() {
    let mut rng = Rng::with_seed(read_env_u64("OFFRAMP_SEED", 0));
    let duration = Duration::from_secs(read_env_u64("OFFRAMP_SOAK_SECS", 2));
    let (start, mut all_stats) = (Instant::now(), Vec::new());
    while start.elapsed() < duration {
        let lifecycle = tokio::time::timeout(TEST_TIMEOUT, run_pool_lifecycle(&mut rng));
        all_stats.push(lifecycle.await.expect("the pool terminates within TEST_TIMEOUT"));
    }
    let sum_field = |field: fn(&Stats) -> u64| all_stats.iter().map(field).sum::<u64>();
    println!(
        "{} tasks on {} pools in {duration:?}: {} completed, {} shed, {} slow",
        sum_field(|stats| stats.submitted),
        all_stats.len(),
        sum_field(|stats| stats.completed),
        sum_field(|stats| stats.shed),
        sum_field(|stats| stats.slow),
    );
}
