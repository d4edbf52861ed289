//! The crate's public API under every interleaving and weak-memory reordering that loom reaches.
//!
//! A lost wake-up is a deadlock. `LOOM_MAX_PREEMPTIONS` replaces each model's own bound on
//! preemptions. loom allows five threads in total, including the timer and the shutdown thread.

#![cfg(offramp_loom)]

mod model_support;

use std::future::poll_fn;
use std::io;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::task::{Context, Poll, Wake, Waker};
use std::time::Instant;

use futures::{FutureExt, StreamExt};
use loom as checker;
use loom::thread;
use model_support::*;
use offramp::ErrorKind::{Cancelled, Discarded, Expired, Full, ShutDown, SpawnFailed};
use offramp::*;

/// Explores `scenario` on a new pool, then shuts that down in one interleaving only.
fn check(max_preemptions: usize, create_builder: fn() -> Builder, scenario: fn(&ThreadPool)) {
    let mut model = loom::model::Builder::new();
    model.max_branches = 10_000;
    model.checkpoint_interval = 1_000;
    model.preemption_bound.get_or_insert(max_preemptions);

    let (start, execution_count) = (Instant::now(), Arc::new(AtomicUsize::new(0)));
    let counter = execution_count.clone();
    model.check(move || {
        counter.fetch_add(1, Relaxed);
        let pool = create_builder().build().unwrap();
        scenario(&pool);
        loom::stop_exploring();
        shut_down(&pool);
    });
    let elapsed = start.elapsed();
    let is_truncated = model.max_duration.is_some_and(|limit| elapsed >= limit);
    let suffix = if is_truncated { ", stopped at LOOM_MAX_DURATION" } else { "" };
    println!("{} interleavings in {elapsed:.2?}{suffix}", execution_count.load(Relaxed));
}

/// Calls `setup` in one interleaving only, and lets the workers park.
fn run_unexplored<T>(setup: impl FnOnce() -> T) -> T {
    loom::stop_exploring();
    let output = setup();
    (0..2).for_each(|_| thread::yield_now());
    loom::explore();
    output
}

fn one_thread() -> Builder {
    ThreadPool::builder().threads(1).spin(false)
}

fn two_threads() -> Builder {
    one_thread().threads(2)
}

fn one_slot() -> Builder {
    one_thread().queue(Queue::Handoff).rejection(Rejection::Wait)
}

fn start_workers(pool: &ThreadPool) {
    run_unexplored(|| pool.prestart_core_threads().unwrap());
}

/// Occupies one worker until the latch is counted down.
fn block_worker(pool: &ThreadPool) -> Latch {
    let latch = Latch::new(1);
    run_unexplored(|| pool.submit(latch.create_waiting_task()).detach());
    latch
}

fn run_empty_task(pool: &ThreadPool) {
    join_all([pool.submit(|| ())]);
}

/// Returns a waker with an address of its own, which wakes this thread's `block_on`.
fn create_forwarding_waker() -> Waker {
    struct Forwarder(Waker);

    impl Wake for Forwarder {
        fn wake(self: Arc<Self>) {
            self.0.wake_by_ref();
        }
    }

    Arc::new(Forwarder(block_on(poll_fn(|cx| Poll::Ready(cx.waker().clone()))))).into()
}

/// Submits two tasks that finish only if they run at once.
fn submit_barrier_tasks(pool: &ThreadPool) -> [JoinHandle<()>; 2] {
    let barrier = Latch::new(2);
    [(); 2].map(|()| pool.submit(barrier.create_barrier_task()))
}

/// Calls `first` on this thread and `second` on a new one.
fn race(pool: &ThreadPool, first: impl FnOnce(), second: impl FnOnce(&ThreadPool) + 'static) {
    let pool = pool.clone();
    let other = thread::spawn(move || second(&pool));
    first();
    other.join().unwrap();
}

/// Submits an empty task, which may fail only with `allowed_errors`, and waits for it.
fn verify_submission(builder: TaskBuilder<'_>, allowed_errors: &[ErrorKind]) {
    let counter = RunCounter::default();
    counter.verify(builder.submit(counter.wrap(|| ())), allowed_errors);
}

/// Polls `future` once, and asserts that it is pending.
fn start_waiting<F: Future + Unpin>(mut future: F) -> F {
    assert!((&mut future).now_or_never().is_none());
    future
}

mod idle {
    use super::*;

    #[test]
    fn submit_races_with_park() {
        check(2, one_thread, |pool| (0..2).for_each(|_| run_empty_task(pool)));
    }

    #[test]
    fn submit_races_with_spinning() {
        check(
            1,
            || one_thread().spin(true),
            |pool| {
                // A spin budget skips its first spin.
                run_unexplored(|| run_empty_task(pool));
                (0..3).for_each(|_| run_empty_task(pool));
            },
        );
    }

    #[test]
    fn completion_races_with_a_self_wake() {
        check(
            1,
            || one_thread().spin(true),
            |pool| {
                let wakers = [(); 2].map(|()| create_forwarding_waker());
                let run_task = |waker| {
                    let mut handle = pool.submit(|| ());
                    block_on(poll_fn(|_| handle.poll_unpin(&mut Context::from_waker(waker))))
                        .unwrap();
                };
                run_unexplored(|| wakers.iter().cycle().take(6).for_each(run_task));
                wakers.iter().for_each(run_task);
            },
        );
    }

    #[test]
    fn last_searching_worker_wakes_another() {
        check(2, two_threads, |pool| {
            start_workers(pool);
            join_all(submit_barrier_tasks(pool));
        });
    }

    #[test]
    fn spinning_worker_wakes_another() {
        check(
            1,
            || two_threads().spin(true),
            |pool| {
                start_workers(pool);
                // After the second task a worker spins, and yields to this thread.
                loom::stop_exploring();
                (0..2).for_each(|_| run_empty_task(pool));
                loom::explore();
                join_all(submit_barrier_tasks(pool));
            },
        );
    }
}

mod run_queue {
    use super::*;

    #[test]
    fn unfinished_push_hides_no_later_task() {
        check(1, one_thread, |pool| {
            start_workers(pool);
            race(pool, || run_empty_task(pool), run_empty_task);
        });
    }

    #[test]
    fn overflow_to_the_backlog_keeps_the_order() {
        check(2, one_thread, |pool| {
            let (latch, log) = (block_worker(pool), EventLog::default());
            let submit = |number| pool.submit(log.create_task(number));
            // The ring has two cells in this build.
            let _earlier = run_unexplored(|| [0, 1, 2, 3].map(submit));
            latch.count_down();
            join_all([submit(4)]);
            assert_eq!(log.to_vec(), [0, 1, 2, 3, 4]);
        });
    }

    #[test]
    fn priority_push_races_with_push_and_pop() {
        check(1, one_thread, |pool| {
            start_workers(pool);
            let submit_high = |pool: &ThreadPool| {
                pool.task().priority(Priority::High).submit(|| ()).detach();
            };
            race(pool, || run_empty_task(pool), submit_high);
        });
    }

    #[test]
    fn listing_races_with_pop() {
        check(2, one_thread, |pool| {
            let latch = block_worker(pool);
            let handle = pool.submit(|| ());
            latch.count_down();
            assert!(pool.queued_tasks().len() <= 1);
            join_all([handle]);
        });
    }

    #[test]
    fn eviction_races_with_start() {
        check(
            2,
            || one_thread().queue(Queue::Bounded(1)).rejection(Rejection::DiscardOldest),
            |pool| {
                let (latch, counter) = (block_worker(pool), RunCounter::default());
                let oldest = run_unexplored(|| pool.submit(counter.wrap(|| ())));
                latch.count_down();
                verify_submission(pool.task(), &[Discarded]);
                counter.verify(oldest, &[Discarded]);
                let permits = run_unexplored(|| [(); 3].map(|()| pool.try_reserve()));
                assert_eq!(permits.iter().flatten().count(), 2);
            },
        );
    }
}

mod capacity {
    use super::*;

    #[test]
    fn slot_is_released_before_the_handle_resolves() {
        check(
            2,
            || one_slot().rejection(Rejection::Abort),
            |pool| (0..2).for_each(|_| run_empty_task(pool)),
        );
    }

    #[test]
    fn release_races_with_a_new_waiter() {
        check(2, one_slot, |pool| {
            let (latch, log) = (block_worker(pool), EventLog::default());
            latch.count_down();
            join_all([0, 1].map(|number| pool.submit(log.create_task(number))));
            assert_eq!(log.to_vec(), [0, 1]);
        });
    }

    #[test]
    fn dropped_permit_races_with_the_last_pop() {
        check(
            1,
            || one_slot().threads(2).queue(Queue::Bounded(1)),
            |pool| {
                start_workers(pool);
                let [first, _second] = [(); 2].map(|()| pool.try_reserve().unwrap());
                let handles = submit_barrier_tasks(pool);
                drop(first);
                join_all(handles);
            },
        );
    }

    #[test]
    fn deferred_admission_races_with_the_last_pop() {
        check(
            1,
            || one_slot().threads(2).queue(Queue::Handoff),
            |pool| {
                start_workers(pool);
                let latch = block_worker(pool);
                let handles = submit_barrier_tasks(pool);
                latch.count_down();
                join_all(handles);
            },
        );
    }

    #[test]
    fn deferred_admission_keeps_the_order() {
        check(
            2,
            || one_slot().queue(Queue::Bounded(2)),
            |pool| {
                let (latch, log) = (block_worker(pool), EventLog::default());
                let submit = |number| pool.submit(log.create_task(number));
                let _earlier = run_unexplored(|| [0, 1, 2].map(submit));
                latch.count_down();
                join_all([submit(3)]);
                assert_eq!(log.to_vec(), [0, 1, 2, 3]);
            },
        );
    }

    #[test]
    fn caller_runs_races_with_release() {
        check(
            2,
            || one_slot().rejection(Rejection::CallerRuns),
            |pool| {
                block_worker(pool).count_down();
                verify_submission(pool.task(), &[]);
            },
        );
    }

    #[test]
    fn execute_is_ready_at_admission() {
        check(2, one_slot, |pool| {
            block_worker(pool).count_down();
            let latch = Latch::new(1);
            block_on(pool.execute(latch.create_waiting_task())).unwrap();
            latch.count_down();
        });
    }

    #[test]
    fn dropped_reservation_races_with_its_grant() {
        check(2, one_slot, |pool| {
            let (permit, reserve) = (pool.try_reserve().unwrap(), start_waiting(pool.reserve()));
            race(pool, || drop(permit), |_| drop(reserve));
            let _permit = pool.try_reserve().unwrap();
            assert_eq!(pool.try_reserve().unwrap_err().kind(), Full);
        });
    }

    #[test]
    fn reservation_races_with_release() {
        check(2, one_slot, |pool| {
            block_worker(pool).count_down();
            let mut reserve = pool.reserve();
            let permit = (&mut reserve).now_or_never().unwrap_or_else(|| block_on(reserve));
            join_all([permit.unwrap().submit(|| ())]);
        });
    }

    #[test]
    fn permit_races_with_close() {
        check(2, one_slot, |pool| {
            start_workers(pool);
            let use_permit = || {
                let (Ok(permit), counter) = (pool.try_reserve(), RunCounter::default()) else {
                    return;
                };
                counter.verify(permit.submit(counter.wrap(|| ())), &[ShutDown]);
            };
            race(pool, use_permit, ThreadPool::close);
        });
    }

    #[test]
    fn waiting_reservation_races_with_close() {
        check(2, one_slot, |pool| {
            let _permit = pool.try_reserve().unwrap();
            let reserve = || assert_eq!(block_on(pool.reserve()).unwrap_err().kind(), ShutDown);
            race(pool, reserve, ThreadPool::close);
        });
    }
}

mod tower {
    use super::*;

    #[test]
    fn poll_ready_races_with_release() {
        check(2, one_slot, |pool| {
            block_worker(pool).count_down();
            join_all([call_service(&mut create_service(pool), || ()).unwrap()]);
        });
    }

    #[test]
    fn abandoned_lease_passes_to_the_next_service() {
        check(2, one_slot, |pool| {
            let permit = pool.try_reserve().unwrap();
            let (_abandoned, mut service) = (create_abandoned_service(pool), create_service(pool));
            race(pool, || drop(call_service(&mut service, || ()).unwrap()), |_| drop(permit));
        });
    }

    #[test]
    fn service_retries_after_a_waiter_revokes_its_lease() {
        check(1, one_slot, |pool| {
            let permit = pool.try_reserve().unwrap();
            let mut service = create_abandoned_service(pool);
            let reserve = start_waiting(pool.reserve());
            drop(permit);
            let permit = reserve.now_or_never().unwrap().unwrap();
            race(pool, || drop(call_service(&mut service, || ()).unwrap()), |_| drop(permit));
        });
    }

    #[test]
    fn task_revokes_an_abandoned_lease() {
        check(
            2,
            || one_slot().rejection(Rejection::Abort),
            |pool| {
                start_workers(pool);
                let permit = pool.try_reserve().unwrap();
                let _abandoned = create_abandoned_service(pool);
                drop(permit);
                run_empty_task(pool);
            },
        );
    }
}

mod task {
    use super::*;

    #[test]
    fn abort_races_with_start() {
        check(2, one_slot, |pool| {
            start_workers(pool);
            let counter = RunCounter::default();
            let handle = pool.submit(counter.wrap(|| ()));
            handle.abort();
            counter.verify(handle, &[Cancelled]);
            join_all([pool.try_submit(|| ()).unwrap()]);
        });
    }

    #[test]
    fn try_cancel_races_with_admission() {
        check(2, one_slot, |pool| {
            let (latch, counter) = (block_worker(pool), RunCounter::default());
            let handle = pool.submit(counter.wrap(|| ()));
            latch.count_down();
            let is_cancelled = handle.try_cancel();
            assert_eq!(block_on(handle).is_err(), is_cancelled);
            counter.assert_run_count(!is_cancelled);
        });
    }

    #[test]
    fn abort_races_with_on_cancel() {
        check(2, one_thread, |pool| {
            let started = Latch::new(1);
            let task_started = started.clone();
            let handle = pool.submit(move || {
                task_started.count_down();
                current::sleep(LONG_TIMEOUT).unwrap_err();
            });
            started.wait();
            handle.abort();
            join_all([handle]);
        });
    }

    #[test]
    fn abort_races_with_resubmission_of_a_job() {
        check(2, one_slot, |pool| {
            let (_permit, jobs) = (pool.try_reserve(), Arc::new(std::sync::Mutex::new(None)));
            let policy_jobs = jobs.clone();
            let take_job = Rejection::custom(move |full| {
                let job = full.into_job();
                *policy_jobs.lock().unwrap() = Some(job);
            });
            let handle = pool.task().rejection(take_job).submit(|| ());
            let (job, abort_handle) = (jobs.lock().unwrap().take().unwrap(), handle.abort_handle());
            race(pool, || pool.execute_job(job), move |_| abort_handle.abort());
            assert_fails(handle, Cancelled);
        });
    }

    #[test]
    fn abort_races_with_conversion_to_a_job() {
        check(2, one_slot, |pool| {
            let _permit = pool.try_reserve().unwrap();
            let (handle, mut jobs) = (pool.submit(|| ()), Vec::new());
            let abort_handle = handle.abort_handle();
            race(pool, || jobs = pool.shutdown_now(), move |_| abort_handle.abort());
            jobs.into_iter().for_each(Job::run);
            assert_fails(handle, Cancelled);
        });
    }

    #[test]
    fn waker_replacement_races_with_completion() {
        check(2, one_thread, |pool| {
            let mut handle = pool.submit(|| 7);
            let result = (&mut handle).now_or_never().unwrap_or_else(|| block_on(handle));
            assert_eq!(result.unwrap(), 7);
        });
    }

    #[test]
    fn detach_races_with_completion() {
        check(2, one_thread, |pool| {
            let output = Arc::new(());
            let task_output = output.clone();
            let mut handle = pool.submit(move || task_output);
            let _keeps_allocation = handle.abort_handle();
            drop((&mut handle).now_or_never());
            drop(handle);
            run_unexplored(|| run_empty_task(pool));
            assert_eq!(Arc::strong_count(&output), 1);
        });
    }
}

mod workers {
    use super::*;

    fn on_demand_threads() -> Builder {
        two_threads().core_threads(0).growth(Growth::ThreadsFirst)
    }

    #[test]
    fn submit_races_with_keep_alive_exit() {
        check(
            2,
            || on_demand_threads().max_threads(1).keep_alive(SHORT_TIMEOUT),
            |pool| (0..2).for_each(|_| run_empty_task(pool)),
        );
    }

    #[test]
    fn admitted_waiter_gets_an_overflow_thread() {
        check(
            1,
            || one_slot().max_threads(2).queue(Queue::Bounded(1)).growth(Growth::QueueFirst),
            |pool| {
                let (latch, permit) = (block_worker(pool), pool.try_reserve().unwrap());
                let (_queued, mut handle) = (pool.submit(|| ()), None);
                let submit = || handle = Some(pool.submit(move || latch.count_down()));
                race(pool, submit, |_| drop(permit));
                run_unexplored(|| join_all(handle));
            },
        );
    }

    #[test]
    fn concurrent_reconfigurations_lose_no_change() {
        check(2, one_thread, |pool| {
            let grow = |pool: &ThreadPool| pool.reconfigure(|c| c.max_threads += 1).unwrap();
            race(pool, || grow(pool), grow);
            assert_eq!(pool.config().max_threads, 3);
        });
    }

    #[test]
    fn starting_worker_spawns_another() {
        check(1, on_demand_threads, |pool| join_all(submit_barrier_tasks(pool)));
    }

    #[test]
    fn submit_races_with_a_prestarting_worker() {
        check(
            1,
            || on_demand_threads().core_threads(1),
            |pool| {
                pool.prestart_core_threads().unwrap();
                join_all(submit_barrier_tasks(pool));
            },
        );
    }

    #[test]
    fn full_queue_spawns_overflow_threads() {
        check(
            1,
            || on_demand_threads().growth(Growth::QueueFirst).queue(Queue::Handoff),
            |pool| join_all(submit_barrier_tasks(pool)),
        );
    }

    #[test]
    fn overflow_thread_runs_its_task_first_while_another_thread_starts() {
        check(
            2,
            || one_thread().max_threads(2).queue(Queue::Bounded(1)),
            |pool| {
                let (latch, order) = (Latch::new(1), EventLog::default());
                pool.submit(latch.create_waiting_task()).detach();
                join_all(["queued", "overflow"].map(|name| pool.submit(order.create_task(name))));
                latch.count_down();
                assert_eq!(order.to_vec(), ["overflow", "queued"]);
            },
        );
    }

    #[test]
    fn submit_races_with_a_spawn_failure() {
        check(
            1,
            || one_thread().thread_factory(|_| Err(io::Error::other("injected failure"))),
            |pool| {
                let submit = |pool: &ThreadPool| assert_fails(pool.submit(|| ()), SpawnFailed);
                race(pool, || submit(pool), submit);
            },
        );
    }

    #[test]
    fn factory_return_races_with_a_dropped_worker() {
        check(
            2,
            || one_thread().thread_factory(|worker| Ok(thread::spawn(|| drop(worker)))),
            |pool| assert_fails(pool.submit(|| ()), SpawnFailed),
        );
    }

    fn assert_lower_max_applies_to_next_tasks(pool: &ThreadPool) {
        pool.reconfigure(|config| (config.core_threads, config.max_threads) = (1, 1)).unwrap();
        let is_running = Arc::new(loom::sync::atomic::AtomicBool::new(false));
        let task = move || {
            assert!(!is_running.swap(true, Relaxed), "two tasks ran with max_threads = 1");
            thread::yield_now();
            is_running.store(false, Relaxed);
        };
        join_all([pool.submit(task.clone()), pool.submit(task)]);
    }

    #[test]
    fn submit_races_with_a_lower_max() {
        check(1, two_threads, |pool| {
            start_workers(pool);
            assert_lower_max_applies_to_next_tasks(pool);
        });
    }

    #[test]
    fn a_lower_max_applies_to_workers_that_saw_an_earlier_task() {
        check(2, two_threads, |pool| {
            start_workers(pool);
            let handles = [(); 2].map(|()| pool.submit(|| ()));
            thread::yield_now();
            if handles.iter().all(JoinHandle::try_cancel) {
                run_unexplored(|| assert_lower_max_applies_to_next_tasks(pool));
            }
        });
    }

    #[test]
    fn submit_races_with_a_higher_max() {
        check(
            1,
            || on_demand_threads().max_threads(1),
            |pool| {
                let latch = block_worker(pool);
                let grow = |pool: &ThreadPool| pool.reconfigure(|c| c.max_threads = 2).unwrap();
                let mut handle = None;
                race(pool, || handle = Some(pool.submit(move || latch.count_down())), grow);
                run_unexplored(|| join_all(handle));
            },
        );
    }
}

mod shutdown {
    use super::*;

    #[test]
    fn submit_races_with_close() {
        check(1, one_thread, |pool| {
            race(pool, || verify_submission(pool.task(), &[ShutDown]), ThreadPool::close);
        });
    }

    #[test]
    fn submit_races_with_shutdown_now() {
        check(2, one_thread, |pool| {
            let latch = block_worker(pool);
            let stop = |pool: &ThreadPool| drop(pool.shutdown_now());
            race(pool, || assert_fails(pool.submit(|| ()), ShutDown), stop);
            run_unexplored(|| latch.count_down());
        });
    }

    #[test]
    fn start_races_with_shutdown_now() {
        check(2, one_thread, |pool| {
            let counter = RunCounter::default();
            let task = counter.wrap(|| _ = current::sleep(LONG_TIMEOUT).unwrap_err());
            let handle = pool.submit(task);
            drop(pool.shutdown_now());
            counter.verify(handle, &[ShutDown]);
        });
    }

    #[test]
    fn termination_races_with_the_last_task() {
        check(2, one_thread, |pool| {
            let handle = pool.submit(|| ());
            block_on(pool.shutdown());
            handle.now_or_never().unwrap().unwrap();
        });
    }

    #[test]
    fn termination_races_with_the_last_cancellation() {
        check(2, one_slot, |pool| {
            let permit = pool.try_reserve().unwrap();
            let reserve = start_waiting(pool.reserve());
            race(pool, || block_on(pool.shutdown()), |_| drop((reserve, permit)));
        });
    }
}

mod nested_join {
    use super::*;

    #[test]
    fn parent_races_with_an_idle_worker() {
        check(1, two_threads, |pool| {
            start_workers(pool);
            let parent_pool = pool.clone();
            join_all([pool.submit(move || parent_pool.submit(|| ()).blocking_join().unwrap())]);
        });
    }

    #[test]
    fn temporary_thread_runs_a_waiting_child() {
        check(2, one_slot, |pool| {
            let (parent_pool, local) = (pool.clone(), WorkerLocal::<(), ()>::new(|| Ok(())));
            let join_child = move |_: &mut ()| parent_pool.submit(|| ()).blocking_join().unwrap();
            join_all([pool.submit(move || local.with(join_child).unwrap())]);
        });
    }

    #[test]
    fn dropped_temporary_worker_races_with_termination() {
        loom::lazy_static! {
            static ref DROP_LATCH: Latch = Latch::new(1);
        }
        check(
            1,
            || {
                one_thread().thread_factory(|worker| match worker.name() {
                    "offramp-1" => Ok(thread::spawn(|| worker.run())),
                    _ => Ok(thread::spawn(|| {
                        DROP_LATCH.wait();
                        drop(worker);
                    })),
                })
            },
            |pool| {
                let (parent_pool, local) = (pool.clone(), WorkerLocal::<(), ()>::new(|| Ok(())));
                let join_child =
                    move |_: &mut ()| parent_pool.submit(|| ()).blocking_join().is_ok();
                run_unexplored(|| {
                    let parent = pool.submit(move || local.with(join_child).unwrap());
                    thread::yield_now();
                    drop(pool.shutdown_now());
                    assert!(!block_on(parent).unwrap());
                });
                DROP_LATCH.count_down();
                block_on(pool.terminated());
            },
        );
    }

    #[test]
    fn parent_runs_the_predecessor_of_a_pending_child() {
        check(2, one_thread, |pool| {
            start_workers(pool);
            let limited = pool.limited(1);
            let parent_limited = limited.clone();
            let parent = pool.submit(move || parent_limited.submit(|| ()).blocking_join().unwrap());
            join_all([parent, limited.submit(|| ())]);
        });
    }
}

mod limit {
    use super::*;

    #[test]
    fn each_task_sees_the_writes_of_its_predecessor() {
        check(1, two_threads, |pool| {
            start_workers(pool);
            let limited = pool.limited(1);
            let value = Arc::new(loom::sync::atomic::AtomicUsize::new(0));
            join_all([0, 1].map(|expected| {
                let value = value.clone();
                limited.submit(move || {
                    assert_eq!(value.load(Relaxed), expected);
                    value.store(expected + 1, Relaxed);
                })
            }));
            assert_eq!(limited.stats(), LimitStats::default());
        });
    }

    #[test]
    fn pending_reservation_races_with_its_grant() {
        check(2, one_thread, |pool| {
            let limited = pool.limited(1);
            let permit = block_on(limited.task().reserve()).unwrap();
            let dropped = start_waiting(limited.task().reserve());
            let last = start_waiting(limited.task().reserve());
            race(pool, || drop(permit), |_| drop(dropped));
            drop(block_on(last).unwrap());
            assert_eq!(limited.stats(), LimitStats::default());
        });
    }

    #[test]
    fn abort_races_with_promotion() {
        check(1, one_thread, |pool| {
            let (limited, latch, counter) = (pool.limited(1), Latch::new(1), RunCounter::default());
            let (_first, aborted, last) = run_unexplored(|| {
                let first = limited.submit(latch.create_waiting_task());
                (first, limited.submit(counter.wrap(|| ())), limited.submit(|| ()))
            });
            latch.count_down();
            aborted.abort();
            counter.verify(aborted, &[Cancelled]);
            join_all([last]);
        });
    }

    #[test]
    fn permit_races_with_close() {
        check(1, one_thread, |pool| {
            start_workers(pool);
            let limited = pool.limited(1);
            let permit = block_on(limited.task().reserve()).unwrap();
            let pending = limited.submit(|| ());
            race(pool, || permit.submit(|| ()).detach(), ThreadPool::close);
            join_all([pending]);
        });
    }
}

mod timer {
    use super::*;

    #[test]
    fn expiry_races_with_start() {
        check(2, one_thread, |pool| {
            start_workers(pool);
            verify_submission(pool.task().queue_timeout(SHORT_TIMEOUT), &[Expired]);
        });
    }

    #[test]
    fn worker_starts_no_expired_task() {
        check(1, one_thread, |pool| {
            let latch = block_worker(pool);
            let handle = pool.task().queue_timeout(SHORT_TIMEOUT).submit(|| ());
            current::sleep(SHORT_TIMEOUT).unwrap();
            latch.count_down();
            assert_fails(handle, Expired);
        });
    }

    #[test]
    fn arming_races_with_a_tick() {
        check(1, one_slot, |pool| {
            let _permit = pool.try_reserve().unwrap();
            let submit = |timeout| pool.task().rejection(Rejection::WaitFor(timeout)).submit(|| ());
            let distant = submit(LONG_TIMEOUT);
            (0..2).for_each(|_| assert_fails(submit(SHORT_TIMEOUT), Full));
            distant.abort();
        });
    }

    #[test]
    fn submit_restarts_the_load_shedder() {
        check(
            1,
            || one_slot().target_queue_delay(SHORT_TIMEOUT / 8),
            |pool| {
                let _permit = pool.try_reserve().unwrap();
                run_unexplored(|| assert_fails(pool.submit(|| ()), Expired));
                assert_fails(pool.submit(|| ()), Expired);
            },
        );
    }

    #[test]
    fn slow_task_report_races_with_start() {
        loom::lazy_static! {
            static ref REPORTED: Latch = Latch::new(1);
        }
        check(
            1,
            || one_thread().on_slow_task(SHORT_TIMEOUT, |_, _| REPORTED.count_down()),
            |pool| join_all([pool.submit(|| ()), pool.submit(REPORTED.create_waiting_task())]),
        );
    }
}

mod adapter {
    use super::*;

    #[test]
    fn stream_poll_races_with_its_task() {
        check(1, one_thread, |pool| {
            start_workers(pool);
            let items = pool.stream(0..2).capacity(1).map(Result::unwrap);
            assert_eq!(block_on(items.collect::<Vec<_>>()), [0, 1]);
        });
    }

    #[test]
    fn write_races_with_the_end_of_its_task() {
        check(1, one_thread, |pool| {
            start_workers(pool);
            let output = EventLog::default();
            let mut writer = pool.writer(output.clone()).capacity(1);
            [b"a", b"b"].into_iter().for_each(|byte| _ = write_bytes(&mut writer, byte).unwrap());
            flush_writer(&mut writer).unwrap();
            assert_eq!(output.to_vec(), b"ab");
        });
    }
}
