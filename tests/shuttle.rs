//! The crate's public API under shuttle's random and PCT schedules, with random settings.
//!
//! shuttle reaches more threads than loom, but treats every atomic operation as `SeqCst`. A lost
//! wake-up is a deadlock. `OFFRAMP_CASES` sets the schedules per scheduler, and `OFFRAMP_SEED` the seed.

#![cfg(offramp_shuttle)]

mod model_support;

use std::future::poll_fn;
use std::io::{self, Cursor};
use std::ops::RangeInclusive;
use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed};
use std::time::{Duration, Instant};

use futures::future::BoxFuture;
use futures::{FutureExt, StreamExt};
use model_support::*;
use offramp::ErrorKind::{Cancelled, Discarded, Expired, Full, ShutDown, SpawnFailed};
use offramp::*;
use shuttle as checker;
use shuttle::rand::{Rng, thread_rng};
use shuttle::scheduler::{PctScheduler, RandomScheduler};
use shuttle::{FailurePersistence, MaxSteps, Runner, thread};
use tokio::io::{AsyncRead, ReadBuf};

const PRIORITIES: [Priority; 3] = [Priority::Low, Priority::Normal, Priority::High];

fn check(scenario: fn()) {
    let read_env = |name, default| std::env::var(name).map_or(default, |v| v.parse().unwrap());
    let (case_count, seed) = (read_env("OFFRAMP_CASES", 800), read_env("OFFRAMP_SEED", 0) as u64);
    let mut config = shuttle::Config::new();
    config.max_steps = MaxSteps::FailAfter(200_000);
    config.silence_warnings = true;
    // The seed reproduces a failure.
    config.failure_persistence = FailurePersistence::None;
    config.ungraceful_shutdown_config.immediately_return_on_panic = true;

    let start = Instant::now();
    let random = RandomScheduler::new_from_seed(seed, case_count);
    let mut schedule_count = Runner::new(random, config.clone()).run(scenario);
    for depth in [3, 20] {
        let pct = PctScheduler::new_from_seed(seed + depth as u64, depth, case_count);
        schedule_count += Runner::new(pct, config.clone()).run(scenario);
    }
    println!("{schedule_count} schedules in {:.2?}", start.elapsed());
}

fn pick_number(range: RangeInclusive<usize>) -> usize {
    thread_rng().gen_range(range)
}

fn pick<T: Clone>(options: &[T]) -> T {
    options[pick_number(0..=options.len() - 1)].clone()
}

fn pick_bool() -> bool {
    pick(&[false, true])
}

/// Lets other threads run for up to about `max_steps` steps.
fn delay(max_steps: usize) {
    (0..pick_number(0..=max_steps)).for_each(|_| thread::sleep(Duration::ZERO));
}

/// Returns random settings with which `max_threads` tasks can run at once.
fn pick_builder(max_threads: usize) -> Builder {
    let builder = ThreadPool::builder().threads(max_threads).spin(pick_bool());
    let builder = builder.keep_alive(pick(&[SHORT_TIMEOUT, LONG_TIMEOUT]));
    if pick_bool() {
        builder.growth(Growth::QueueFirst).allow_core_timeout(pick_bool())
    } else {
        builder.growth(Growth::ThreadsFirst).core_threads(pick_number(0..=max_threads))
    }
}

/// Adds a random queue, and the `Wait` policy.
fn pick_waiting_builder(max_threads: usize) -> Builder {
    let queue = pick(&[Queue::Handoff, Queue::Bounded(1), Queue::Bounded(4), Queue::Unbounded]);
    pick_builder(max_threads).queue(queue).rejection(Rejection::Wait)
}

/// Calls `client` on `thread_count` threads with each one's index, and returns their results.
fn run_clients<T: Send>(thread_count: usize, client: impl Fn(usize) -> T + Sync) -> Vec<T> {
    thread::scope(|scope| {
        let client = &client;
        let threads: Vec<_> = (0..thread_count).map(|i| scope.spawn(move || client(i))).collect();
        threads.into_iter().map(|thread| thread.join().unwrap()).collect()
    })
}

/// Calls `client` as `run_clients` does, and `interfere` on one more thread after a random delay.
fn run_clients_with(thread_count: usize, client: impl Fn() + Sync, interfere: impl Fn() + Sync) {
    run_clients(thread_count + 1, |index| {
        if index < thread_count {
            return client();
        }
        delay(150);
        interfere();
    });
}

/// Asserts that `thread_count` tasks can run at once.
fn assert_parallelism(pool: &ThreadPool, thread_count: usize) {
    let barrier = Latch::new(thread_count);
    let submit = |_| pool.task().rejection(Rejection::Wait).submit(barrier.create_barrier_task());
    join_all((0..thread_count).map(submit).collect::<Vec<_>>());
}

/// Occupies `thread_count` workers until the latch is counted down.
fn block_workers(pool: &ThreadPool, thread_count: usize) -> Latch {
    let (started, latch) = (Latch::new(thread_count), Latch::new(1));
    for _ in 0..thread_count {
        let (started, latch) = (started.clone(), latch.clone());
        let task = move || {
            started.count_down();
            latch.wait();
        };
        pool.task().queue_timeout(Duration::MAX).submit(task).detach();
    }
    started.wait();
    latch
}

/// A task's result, whichever way it was submitted. `execute` does not report why a task was dropped.
struct TrackedTask(RunCounter, BoxFuture<'static, Result<(), Option<ErrorKind>>>);

impl TrackedTask {
    /// Submits `body` through a random entry point: one of `builder`'s, or of `pool`'s if it is given.
    fn submit(
        builder: TaskBuilder<'_>,
        pool: Option<&ThreadPool>,
        body: impl FnOnce() + Send + 'static,
    ) -> Self {
        let counter = RunCounter::default();
        let task = counter.wrap(body);
        let handle = match (pick_number(0..=5), pool) {
            (0, _) => {
                let (sender, receiver) = futures::channel::oneshot::channel();
                let task = move || {
                    task();
                    _ = sender.send(());
                };
                let result = block_on(builder.execute(task)).map_err(|error| Some(error.kind()));
                let result = async move { result.and(receiver.await.map_err(|_| None)) };
                return Self(counter, result.boxed());
            }
            (1, _) => match builder.clone().try_submit(task) {
                Ok(handle) => Ok(handle),
                Err(rejected) => Ok(builder.submit(rejected.into_inner())),
            },
            (2, _) => block_on(builder.reserve()).map(|permit| permit.submit(task)),
            (3, Some(pool)) => call_service(&mut create_service(pool), task),
            (4, _) => {
                drop(builder.clone().reserve().now_or_never());
                Ok(builder.submit(task))
            }
            _ => Ok(builder.submit(task)),
        };
        Self(counter, async { handle?.await }.map(|r| r.map_err(|e| Some(e.kind()))).boxed())
    }

    fn verify(self, allowed_errors: &[ErrorKind]) {
        let result = block_on(self.1);
        match result {
            Ok(()) => self.0.assert_run_count(true),
            Err(None) => assert!(!allowed_errors.is_empty(), "an executed task was dropped"),
            Err(Some(kind)) => {
                assert!(allowed_errors.contains(&kind), "unexpected error: {kind:?}");
                self.0.assert_run_count(false);
            }
        }
    }
}

/// Submits three tasks, and waits for each one either at once or at the end.
fn submit_and_verify(mut submit: impl FnMut() -> TrackedTask, allowed_errors: &[ErrorKind]) {
    let mut tasks = Vec::new();
    for _ in 0..3 {
        tasks.push(submit());
        tasks.pop_if(|_| pick_bool()).into_iter().for_each(|task| task.verify(allowed_errors));
    }
    tasks.into_iter().for_each(|task| task.verify(allowed_errors));
}

fn run_mixed_client(pool: &ThreadPool, allowed_errors: &[ErrorKind]) {
    let submit = || {
        let priority = if pick_bool() { Priority::Normal } else { pick(&PRIORITIES) };
        TrackedTask::submit(pool.task().priority(priority), Some(pool), || delay(4))
    };
    submit_and_verify(submit, allowed_errors);
}

/// Creates tasks that panic if more than `max_concurrency` of them run at once.
#[derive(Clone)]
struct ConcurrencyChecker {
    running_count: Arc<AtomicUsize>,
    max_concurrency: usize,
}

impl ConcurrencyChecker {
    fn new(max_concurrency: usize) -> Self {
        Self { running_count: Arc::default(), max_concurrency }
    }

    fn create_task(&self) -> impl FnOnce() + Send + use<> {
        let Self { running_count, max_concurrency } = self.clone();
        move || {
            assert!(running_count.fetch_add(1, Relaxed) < max_concurrency, "limit exceeded");
            thread::yield_now();
            delay(20);
            running_count.fetch_sub(1, Relaxed);
        }
    }
}

#[test]
fn every_entry_point_runs_each_task_once() {
    check(|| {
        let (max_threads, client_count) = (pick(&[1, 2, 3, 8]), pick(&[1, 2, 3, 6]));
        let pool = pick_waiting_builder(max_threads).build().unwrap();
        run_clients(client_count, |_| run_mixed_client(&pool, &[]));
        let stats = shut_down(&pool);
        assert_eq!(stats.completed, 3 * client_count as u64);
        assert!(stats.largest_threads <= max_threads);
    });
}

#[test]
fn tasks_at_a_barrier_all_get_a_thread() {
    check(|| {
        let (client_count, task_count) = (pick_number(1..=3), pick(&[1, 2, 4]));
        let max_threads = client_count * task_count;
        let mut builder = pick_waiting_builder(max_threads);
        if pick_bool() {
            builder = builder.growth(Growth::QueueFirst).core_threads(0).queue(Queue::Handoff);
        }
        let pool = builder.build().unwrap();
        for _ in 0..2 {
            let barrier = Latch::new(max_threads);
            run_clients(client_count, |_| {
                (0..pick_number(0..=1)).for_each(|_| pool.submit(|| ()).detach());
                let submit = |_| pool.submit(barrier.create_barrier_task());
                join_all((0..task_count).map(submit).collect::<Vec<_>>());
            });
        }
        shut_down(&pool);
    });
}

#[test]
fn deferred_admission_leaves_no_thread_idle() {
    check(|| {
        let (max_threads, bound) = (pick_number(2..=4), pick_number(1..=3));
        let builder = pick_builder(max_threads).queue(Queue::Bounded(bound));
        let pool = builder.rejection(Rejection::Wait).build().unwrap();
        let permits: Vec<_> = (0..pick_number(0..=bound)).map(|_| pool.try_reserve()).collect();
        let barrier = Latch::new(max_threads);
        run_clients(max_threads, |_| {
            let earlier = [(); 2].map(|()| pool.submit(|| delay(10)));
            let handle = pool.submit(barrier.create_barrier_task());
            pick_bool().then(|| earlier[1].abort());
            join_all([handle]);
        });
        drop(permits);
        shut_down(&pool);
    });
}

#[test]
fn one_thread_starts_each_priority_in_submission_order() {
    check(|| {
        let pool = pick_waiting_builder(1).build().unwrap();
        run_clients(pick_number(1..=3), |index| {
            let priority = if index == 0 { Priority::Normal } else { pick(&PRIORITIES) };
            let (log, builder) = (EventLog::default(), pool.task().priority(priority));
            let submit = |number| {
                delay(pick(&[0, 0, 60]));
                (number, builder.clone().submit(log.create_task(number)))
            };
            let mut tasks: Vec<_> = (0..6).map(submit).collect();
            let victim = pick_number(0..=11);
            tasks.retain(|(number, handle)| *number != victim || !handle.try_cancel());
            let (expected, handles): (Vec<_>, Vec<_>) = tasks.into_iter().unzip();
            join_all(handles);
            assert_eq!(log.to_vec(), expected);
        });
        shut_down(&pool);
    });
}

#[test]
fn higher_priorities_start_first() {
    check(|| {
        let (pool, log) = (pick_builder(1).build().unwrap(), EventLog::default());
        let latch = block_workers(&pool, 1);
        let handles = run_clients(3, |_| {
            [(); 3].map(|()| {
                let rank = pick_number(0..=2);
                pool.task().priority(PRIORITIES[rank]).submit(log.create_task(rank))
            })
        });
        assert_eq!(pool.queued_tasks().len(), 9);
        latch.count_down();
        join_all(handles.into_iter().flatten());
        assert!(log.to_vec().iter().rev().is_sorted(), "{:?}", log.to_vec());
        shut_down(&pool);
    });
}

#[test]
fn capacity_is_exact() {
    check(|| {
        let (max_threads, bound) = (pick_number(1..=3), pick_number(0..=3));
        let pool = pick_builder(max_threads).queue(Queue::Bounded(bound)).build().unwrap();
        let (capacity, latch) = (max_threads + bound, Latch::new(1));
        // With one client for each slot, none is ever rejected.
        run_clients(capacity, |_| (0..2).for_each(|_| block_on(pool.submit(|| ())).unwrap()));
        let acquire = |_| {
            if pick_bool() {
                pool.try_reserve().ok().map(Ok)
            } else {
                pool.try_submit(latch.create_waiting_task()).ok().map(Err)
            }
        };
        let slots = run_clients(capacity + 2, acquire);
        assert_eq!(slots.iter().flatten().count(), capacity);
        latch.count_down();
        join_all(slots.into_iter().flatten().filter_map(Result::err));
        shut_down(&pool);
    });
}

#[test]
fn cancellation_resolves_each_handle_and_releases_its_slot() {
    check(|| {
        let max_threads = pick_number(1..=3);
        let pool = pick_waiting_builder(max_threads).build().unwrap();
        run_clients(pick_number(1..=4), |_| {
            for _ in 0..2 {
                let (counter, action) = (RunCounter::default(), pick_number(0..=2));
                let task = counter.wrap(move || {
                    if action == 0 {
                        current::sleep(LONG_TIMEOUT).unwrap_err();
                    }
                });
                let mut handle = pool.submit(task);
                delay(60);
                match action {
                    0 => {
                        run_clients(pick_number(1..=2), |_| handle.abort());
                        counter.verify(handle, &[Cancelled]);
                    }
                    1 if handle.try_cancel() => {
                        assert_fails(handle, Cancelled);
                        counter.assert_run_count(false);
                    }
                    1 => counter.verify(handle, &[]),
                    _ => drop((&mut handle).now_or_never()),
                }
            }
        });
        assert_parallelism(&pool, max_threads);
        shut_down(&pool);
    });
}

#[test]
fn discard_oldest_keeps_the_queue_at_its_bound() {
    check(|| {
        let (max_threads, bound) = (pick_number(1..=2), pick_number(1..=4));
        let builder = pick_builder(max_threads).queue(Queue::Bounded(bound));
        let pool = builder.rejection(Rejection::DiscardOldest).build().unwrap();
        let latch = block_workers(&pool, max_threads);
        let mut handles = run_clients(4, |_| [(); 2].map(|()| pool.submit(|| ())));
        let stats = pool.stats();
        assert_eq!((stats.queued, stats.discarded), (bound, 8 - bound as u64));
        let newest = pool.submit(|| ());
        latch.count_down();
        block_on(newest).unwrap();
        let results = handles.drain(..).flatten().map(block_on);
        assert_eq!(results.filter(Result::is_ok).count(), bound - 1);
        shut_down(&pool);
    });
}

#[test]
fn rejection_policies_race_with_workers() {
    check(|| {
        let max_threads = pick_number(1..=2);
        let builder = pick_builder(max_threads).queue(Queue::Bounded(pick_number(0..=3)));
        let pool = builder.build().unwrap();
        let other_pool = pool.clone();
        let resubmit = move |full: Saturated<'_>| {
            let job = full.into_job();
            other_pool.limited(1).execute_job(job);
        };
        let policies = [
            (Rejection::Abort, &[Full][..]),
            (Rejection::Discard, &[Discarded]),
            (Rejection::DiscardOldest, &[Discarded]),
            (Rejection::CallerRuns, &[]),
            (Rejection::WaitFor(SHORT_TIMEOUT), &[Full]),
            (Rejection::custom(resubmit), &[Full]),
        ];
        let (policy, allowed_errors) = pick(&policies);
        run_clients(pick_number(2..=5), |_| {
            let builder = pool.task().rejection(policy.clone()).priority(pick(&PRIORITIES));
            let submit = || TrackedTask::submit(builder.clone(), None, || delay(10));
            submit_and_verify(submit, allowed_errors);
        });
        assert_parallelism(&pool, max_threads);
        shut_down(&pool);
    });
}

#[test]
fn abandoned_tower_services_delay_no_other_caller() {
    check(|| {
        let builder = pick_builder(1).queue(Queue::Handoff).rejection(Rejection::Wait);
        let pool = builder.build().unwrap();
        let latch = block_workers(&pool, 1);
        let _abandoned = [(); 2].map(|()| create_abandoned_service(&pool));
        let uses_tower = pick_bool();
        let client = || {
            if !uses_tower {
                return run_mixed_client(&pool, &[]);
            }
            let mut service = create_service(&pool);
            (0..2).for_each(|_| join_all([call_service(&mut service, || delay(20)).unwrap()]));
        };
        run_clients_with(pick_number(1..=3), client, || latch.count_down());
        shut_down(&pool);
    });
}

#[test]
fn deadlines_expire_while_workers_are_blocked() {
    check(|| {
        let pool = pick_waiting_builder(1).build().unwrap();
        let (latch, limited) = (block_workers(&pool, 1), pool.limited(1));
        let survivor = limited.task().queue_timeout(LONG_TIMEOUT).submit(|| ());
        run_clients(pick_number(1..=4), |_| {
            for _ in 0..2 {
                let builder = if pick_bool() { pool.task() } else { limited.task() };
                let timeout = SHORT_TIMEOUT * pick(&[1, 2, 50]);
                assert_fails(builder.queue_timeout(timeout).submit(|| ()), Expired);
            }
        });
        latch.count_down();
        block_on(survivor).unwrap();
        assert_eq!(shut_down(&pool).completed, 2);
    });
}

#[test]
fn deadlines_race_with_workers() {
    check(|| {
        let max_threads = pick_number(1..=3);
        let builder = pick_waiting_builder(max_threads).queue_timeout(SHORT_TIMEOUT);
        let pool = builder.target_queue_delay(SHORT_TIMEOUT / 50).build().unwrap();
        run_clients(pick_number(1..=4), |_| run_mixed_client(&pool, &[Expired]));
        pool.reconfigure(|c| (c.queue_timeout, c.target_queue_delay) = (None, None)).unwrap();
        assert_parallelism(&pool, max_threads);
        shut_down(&pool);
    });
}

#[test]
fn overload_sheds_all_but_high_priority_tasks() {
    check(|| {
        let pool = pick_waiting_builder(1).build().unwrap();
        let latch = block_workers(&pool, 1);
        let survivor = pool.task().priority(Priority::High).submit(|| ());
        let client = || (0..2).for_each(|_| assert_fails(pool.submit(|| ()), Expired));
        let target = Some(SHORT_TIMEOUT / 4);
        let enable_shedding = || pool.reconfigure(|c| c.target_queue_delay = target).unwrap();
        run_clients_with(3, client, enable_shedding);
        latch.count_down();
        block_on(survivor).unwrap();
        assert_eq!(shut_down(&pool).shed, 6);
    });
}

#[test]
fn each_slow_task_is_reported_once() {
    check(|| {
        let latches = [(); 4].map(|()| Latch::new(1));
        let reported = latches.clone();
        let report = move |task: &TaskInfo, _| {
            reported[task.name().unwrap().parse::<usize>().unwrap()].count_down();
        };
        let builder = pick_builder(pick_number(1..=4)).on_slow_task(SHORT_TIMEOUT, report);
        let pool = builder.build().unwrap();
        run_clients(4, |index| {
            let task = latches[index].create_waiting_task();
            join_all([pool.task().name(index.to_string()).submit(task)]);
        });
        assert_eq!(shut_down(&pool).slow, 4);
    });
}

#[test]
fn spawn_failures_strand_no_task() {
    check(|| {
        let (max_threads, may_fail) = (pick_number(1..=4), Arc::new(AtomicBool::new(true)));
        let factory_may_fail = may_fail.clone();
        let factory = move |worker: WorkerThread| match pick_number(0..=3) {
            0 if factory_may_fail.load(Relaxed) => Err(io::Error::other("injected failure")),
            1 if factory_may_fail.load(Relaxed) => Ok(thread::spawn(|| drop(worker))),
            2 if factory_may_fail.load(Relaxed) && pick_bool() => {
                thread::spawn(|| worker.run());
                Err(io::Error::other("injected failure after the spawn"))
            }
            _ => Ok(thread::spawn(|| worker.run())),
        };
        let pool = pick_waiting_builder(max_threads).thread_factory(factory).build().unwrap();
        let limited = pool.limited(1);
        let should_stop = pick_number(0..=3) == 0;
        let errors: &'static [_] =
            if should_stop { &[SpawnFailed, ShutDown] } else { &[SpawnFailed] };
        let join_on_temporary_thread = || {
            let (pool, local) = (pool.clone(), WorkerLocal::<(), ()>::new(|| Ok(())));
            let join_child = move |_: &mut ()| {
                let result = pool.submit(|| ()).blocking_join();
                assert!(result.err().is_none_or(|error| errors.contains(&error.kind())));
            };
            move || local.with(join_child).unwrap()
        };
        let client = || match pick_number(0..=2) {
            0 => run_mixed_client(&pool, errors),
            1 => submit_and_verify(|| TrackedTask::submit(limited.task(), None, || ()), errors),
            _ => TrackedTask::submit(pool.task(), None, join_on_temporary_thread()).verify(errors),
        };
        let stop = || drop(should_stop.then(|| pool.shutdown_now()));
        run_clients_with(pick_number(1..=4), client, stop);
        may_fail.store(false, Relaxed);
        // A worker that was dropped earlier may still report its failure.
        while !should_stop && block_on(pool.submit(|| ())).is_err() {
            thread::yield_now();
        }
        shut_down(&pool);
    });
}

#[test]
fn nested_joins_need_no_free_thread() {
    fn count_leaves(pool: &ThreadPool, local: &WorkerLocal<(), ()>, depth: usize) -> usize {
        let submit_child = |()| {
            let (child_pool, local) = (pool.clone(), local.clone());
            pool.submit(move || count_leaves(&child_pool, &local, depth - 1))
        };
        let join_children =
            || [(); 2].map(submit_child).into_iter().map(|h| h.blocking_join().unwrap()).sum();
        match depth {
            0 => local.with(|_| 1).unwrap(),
            // A parent that uses a `WorkerLocal` runs its children on temporary threads.
            _ if pick_bool() => local.with(|_| join_children()).unwrap(),
            _ => join_children(),
        }
    }
    check(|| {
        let pool = pick_waiting_builder(pick_number(1..=3)).build().unwrap();
        let (root_pool, local) = (pool.clone(), WorkerLocal::new(|| Ok(())));
        let root = pool.submit(move || count_leaves(&root_pool, &local, 2));
        assert_eq!(block_on(root).unwrap(), 4);
        assert_eq!(shut_down(&pool).completed, 7);
    });
}

#[test]
fn nested_joins_run_the_predecessors_in_a_limit() {
    check(|| {
        let pool = pick_waiting_builder(pick_number(1..=2)).build().unwrap();
        let max_concurrency = pick_number(1..=2);
        let (limited, checker) =
            (pool.limited(max_concurrency), ConcurrencyChecker::new(max_concurrency));
        run_clients(3, |index| {
            let (limited, checker) = (limited.clone(), checker.clone());
            let join_children = move || {
                let [first, second] = [(); 2].map(|()| limited.submit(checker.create_task()));
                [second, first].into_iter().for_each(|child| child.blocking_join().unwrap());
            };
            if index == 0 { join_children() } else { join_all([pool.submit(join_children)]) }
        });
        shut_down(&pool);
    });
}

#[test]
fn limit_is_never_exceeded() {
    check(|| {
        let pool = pick_waiting_builder(pick_number(1..=4)).build().unwrap();
        let max_concurrency = pick_number(1..=2);
        let (limited, checker) =
            (pool.limited(max_concurrency), ConcurrencyChecker::new(max_concurrency));
        run_clients(pick_number(2..=5), |_| {
            let submit = || {
                if pick_number(0..=2) == 0 {
                    let victim = limited.submit(checker.create_task());
                    delay(30);
                    victim.abort();
                }
                TrackedTask::submit(limited.task(), None, checker.create_task())
            };
            submit_and_verify(submit, &[]);
        });
        assert_eq!(shut_down(&pool).panicked, 0);
        assert_eq!(limited.stats(), LimitStats::default());
    });
}

#[test]
fn each_key_runs_its_tasks_serially_and_in_order() {
    check(|| {
        let pool = pick_waiting_builder(pick_number(1..=4)).build().unwrap();
        let (keyed, checkers) = (pool.keyed(1), [1; 2].map(ConcurrencyChecker::new));
        run_clients(pick_number(2..=5), |index| {
            let (key, log) = (index % 2, EventLog::default());
            let submit = |number| {
                let (record, check) = (log.create_task(number), checkers[key].create_task());
                delay(pick(&[0, 100]));
                keyed.task(key).priority(pick(&PRIORITIES)).submit(|| (record(), check()))
            };
            join_all([0, 1, 2].map(submit));
            assert_eq!(log.to_vec(), [0, 1, 2]);
        });
        shut_down(&pool);
        assert_eq!(keyed.key_count(), 0);
    });
}

#[test]
fn reconfigure_races_with_submissions() {
    check(|| {
        let pool = pick_waiting_builder(pick_number(1..=4)).build().unwrap();
        let resize = |max_threads| {
            let (core_threads, bound) = (pick_number(0..=max_threads), pick_number(0..=3));
            let change = |config: &mut Config| {
                (config.core_threads, config.max_threads) = (core_threads, max_threads);
                (config.queue, config.growth) = (Queue::Bounded(bound), Growth::ThreadsFirst);
            };
            pool.reconfigure(change).unwrap();
        };
        let resize_twice = || (0..2).for_each(|_| resize(pick_number(1..=4)));
        run_clients_with(3, || run_mixed_client(&pool, &[]), resize_twice);

        // A higher max reaches the tasks that are already queued or waiting.
        let barrier = Latch::new(5);
        let client = || join_all([pool.submit(barrier.create_barrier_task())]);
        run_clients_with(5, client, || resize(5));

        // A lower max applies to the next task, even if a worker is already popping.
        resize(2);
        let checker = ConcurrencyChecker::new(2);
        join_all([(); 4].map(|()| pool.submit(checker.create_task())));
        shut_down(&pool);
    });
}

#[test]
fn keep_alive_retires_threads_down_to_core() {
    check(|| {
        let (core_threads, extra_threads) = (pick_number(0..=2), pick(&[1, 2, 8]));
        let (max_threads, exits) = (core_threads + extra_threads, Latch::new(extra_threads));
        let builder =
            pick_builder(max_threads).allow_core_timeout(false).core_threads(core_threads);
        let hook_exits = exits.clone();
        let builder = builder.growth(Growth::ThreadsFirst).keep_alive(LONG_TIMEOUT);
        let pool = builder.on_thread_stop(move || hook_exits.count_down()).build().unwrap();
        assert_parallelism(&pool, max_threads);
        pool.reconfigure(|config| config.keep_alive = SHORT_TIMEOUT).unwrap();
        exits.wait();
        assert_eq!(pool.stats().threads, core_threads);
        run_clients(2, |_| {
            for _ in 0..3 {
                join_all([pool.submit(|| ())]);
                delay(60);
            }
        });
        assert!(pool.stats().threads >= core_threads);
        shut_down(&pool);
    });
}

/// Returns a pool, and a log with `false` for each task that ran and `true` for `on_terminated`.
fn build_logging_pool() -> (ThreadPool, EventLog<bool>) {
    let log = EventLog::default();
    let (task_log, hook_log) = (log.clone(), log.clone());
    let builder = pick_waiting_builder(pick(&[1, 2, 6]))
        .after_task(move |_, _| task_log.create_task(false)())
        .on_terminated(move || hook_log.create_task(true)());
    (builder.build().unwrap(), log)
}

fn assert_terminates_after_last_task(pool: &ThreadPool, log: &EventLog<bool>) {
    let mut expected = vec![false; shut_down(pool).completed as usize];
    expected.push(true);
    assert_eq!(log.to_vec(), expected);
}

#[test]
fn close_runs_every_earlier_task() {
    check(|| {
        let (pool, log) = build_logging_pool();
        let limited = pool.limited(1);
        let earlier = [pool.submit(|| delay(40)), limited.submit(|| ()), limited.submit(|| ())];
        let client = || {
            if pick_bool() {
                return run_mixed_client(&pool, &[ShutDown]);
            }
            submit_and_verify(|| TrackedTask::submit(limited.task(), None, || ()), &[ShutDown]);
        };
        let close = || {
            run_clients(2, |_| {
                pool.close();
                assert_fails(pool.submit(|| ()), ShutDown);
            });
        };
        run_clients_with(pick_number(1..=4), client, close);
        join_all(earlier);
        assert_terminates_after_last_task(&pool, &log);
    });
}

#[test]
fn shutdown_now_cancels_or_returns_every_task() {
    check(|| {
        let (pool, log) = build_logging_pool();
        let limited = pool.limited(1);
        let submit = || {
            let is_blocking = pick_bool();
            let task = move || {
                if is_blocking {
                    current::sleep(LONG_TIMEOUT).unwrap_err();
                }
            };
            match pick_bool() {
                true => TrackedTask::submit(pool.task(), Some(&pool), task),
                false => TrackedTask::submit(limited.task(), None, task),
            }
        };
        let stop = || {
            pick_bool().then(|| pool.close());
            drop(pool.shutdown_now());
        };
        run_clients_with(pick_number(1..=5), || submit_and_verify(submit, &[ShutDown]), stop);
        assert_terminates_after_last_task(&pool, &log);
    });
}

/// Runs `client` on two threads. In half of the schedules, closes or stops the pool meanwhile, and
/// passes `true`.
fn run_adapter_clients(client: fn(&ThreadPool, bool)) {
    let (pool, action) =
        (pick_waiting_builder(pick_number(1..=2)).build().unwrap(), pick_number(0..=3));
    let interfere = || match action {
        0 => pool.close(),
        1 => drop(pool.shutdown_now()),
        _ => run_mixed_client(&pool, &[]),
    };
    run_clients_with(2, || client(&pool, action < 2), interfere);
    shut_down(&pool);
}

#[test]
fn stream_delivers_a_prefix_and_then_its_end_or_an_error() {
    check(|| {
        run_adapter_clients(|pool, may_fail| {
            let items = (0..6).inspect(|_| _ = current::sleep(SHORT_TIMEOUT * pick(&[0, 0, 20])));
            let stream = pool.stream(items).capacity(pick(&[1, 2, 16]));
            let limit = pick(&[2, 9, 9]);
            let mut results: Vec<_> = block_on(stream.take(limit).collect());
            let error = results.pop_if(|result| result.is_err()).map(|r| r.unwrap_err().kind());
            let items: Vec<_> = results.into_iter().map(Result::unwrap).collect();
            let expected_len = if error.is_some() { items.len() } else { limit.min(6) };
            assert_eq!(items, Vec::from_iter(0..expected_len));
            assert!(error.is_none_or(|kind| may_fail && kind == ShutDown), "{error:?}");
        });
    });
}

#[test]
fn reader_delivers_a_prefix_and_then_its_end_or_an_error() {
    check(|| {
        run_adapter_clients(|pool, may_fail| {
            const DATA: &[u8] = b"01234567";
            let mut reader = pool.reader(Cursor::new(DATA)).capacity(pick(&[1, 2, 4]));
            let mut received = Vec::new();
            let result = loop {
                let mut bytes = [0; 3];
                let mut buffer = ReadBuf::new(&mut bytes);
                let result =
                    block_on(poll_fn(|cx| Pin::new(&mut reader).poll_read(cx, &mut buffer)));
                received.extend(buffer.filled());
                if buffer.filled().is_empty() {
                    break result;
                }
            };
            assert!(DATA.starts_with(&received), "{received:?}");
            assert!(if result.is_ok() { received == DATA } else { may_fail }, "{result:?}");
        });
    });
}

#[test]
fn writer_writes_accepted_bytes_or_fails_its_flush() {
    check(|| {
        run_adapter_clients(|pool, may_fail| {
            const DATA: &[u8] = b"01234567";
            let (output, mut accepted_len) = (EventLog::default(), 0);
            let mut writer = pool.writer(output.clone()).capacity(pick(&[1, 2, 4]));
            while accepted_len < DATA.len() {
                match write_bytes(&mut writer, &DATA[accepted_len..]) {
                    Ok(len) => accepted_len += len,
                    Err(_) if may_fail => break,
                    Err(error) => panic!("{error}"),
                }
            }
            match flush_writer(&mut writer) {
                Ok(()) => assert_eq!(output.to_vec(), DATA[..accepted_len]),
                Err(error) => assert!(may_fail && DATA.starts_with(&output.to_vec()), "{error}"),
            }
        });
    });
}
