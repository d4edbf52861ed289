//! Run states and the shutdown methods.

mod common;

use std::cell::RefCell;
use std::sync::{Arc, OnceLock};

use common::*;
use offramp::*;
use tokio_test::{assert_pending, assert_ready, task};

#[test]
fn close_rejects_new_tasks_and_runs_queued_and_waiting_tasks() {
    let (pool, latch) = build_blocked_pool_with(1, Rejection::Wait);
    let earlier = [1, 2, 3].map(|n| pool.submit(move || n));
    pool.close();
    assert_eq!(pool.state(), PoolState::Shutdown);
    assert_fails(pool.submit(|| ()), ErrorKind::ShutDown);
    latch.release();
    block_on(pool.terminated());
    assert_eq!((join_all(earlier), pool.state()), (vec![1, 2, 3], PoolState::Terminated));
    assert_eq!(assert_quiescent(&pool).threads, 0);
}

#[test]
fn idle_threads_exit_while_a_busy_one_drains() {
    let (pool, latch) = (build_fixed_pool(9), Latch::new());
    pool.prestart_core_threads().unwrap();
    pool.submit(latch.make_task()).detach();
    pool.close();
    wait_until_eq(|| pool.workers().len(), 1);
}

#[tokio::test]
async fn async_shutdown_is_lazy_and_termination_waits_do_not_close() {
    let pool = build_fixed_pool(1);
    drop((pool.shutdown(), pool.shutdown_timeout(HOUR)));
    assert_pending!(task::spawn(pool.terminated()).poll());
    assert!(!pool.await_termination(millis(1)).await);
    assert_eq!(pool.state(), PoolState::Running);
    pool.close();
    assert!(pool.await_termination(TEST_TIMEOUT).await);
}

#[test]
fn shutdown_hooks_run_once_in_order_on_another_thread_under_concurrent_calls() {
    for used in [false, true] {
        let (event_log, pool) = (EventLog::new(), Arc::new(OnceLock::<ThreadPool>::new()));
        let hook = |name| {
            let (event_log, pool) = (event_log.clone(), Arc::downgrade(&pool));
            move || {
                event_log.push((
                    name,
                    pool.upgrade().unwrap().get().unwrap().state() == PoolState::Tidying,
                    get_thread_name(),
                ))
            }
        };
        let builder =
            bounded_builder(2, 9).on_shutdown(hook("shutdown")).on_terminated(hook("terminated"));
        let pool = pool.get_or_init(|| builder.build().unwrap());
        used.then(|| pool.prestart_core_threads());
        std::thread::scope(|scope| {
            for _ in 0..2 {
                scope.spawn(|| (pool.close(), block_on(pool.shutdown())));
                scope.spawn(|| (pool.shutdown_now(), block_on(pool.terminated())));
            }
        });
        pool.shutdown_now();
        assert_eq!(pool.state(), PoolState::Terminated);
        assert_eq!(
            event_log.get(),
            [
                ("shutdown", false, "offramp-close".into()),
                ("terminated", true, "offramp-close".into())
            ]
        );
    }
}

#[test]
fn shutdown_now_returns_unstarted_tasks_in_starting_order() {
    let (pool, latch) = build_blocked_pool_with(2, Rejection::Wait);
    let submit = |(name, priority)| pool.task().name(name).priority(priority).submit(move || name);
    let [low, normal, late, high] = [
        ("low", Priority::Low),
        ("normal", Priority::Normal),
        ("late", Priority::Normal),
        ("high", Priority::High),
    ]
    .map(submit);
    let mut jobs = pool.shutdown_now();
    let names: Vec<_> = jobs.iter().map(|job| job.info().name().unwrap().to_owned()).collect();
    assert_eq!(names, ["high", "normal", "late", "low"]);
    assert_eq!(
        (pool.state(), pool.stats().cancelled, pool.shutdown_now().len()),
        (PoolState::Stop, 4, 0)
    );

    jobs.remove(0).run();
    build_fixed_pool(1).execute_job(jobs.remove(0));
    late.abort();
    drop(jobs);
    assert_eq!(join_all([high, normal]), ["high", "normal"]);
    assert_fails(late, ErrorKind::Cancelled);
    assert_fails(low, ErrorKind::ShutDown);
    latch.release();
    block_on(pool.terminated());
    assert_quiescent(&pool);
}

#[tokio::test]
async fn shutdown_timeout_drains_within_the_grace_period() {
    let pool = build_fixed_pool(1);
    let task = pool.submit(|| current::sleep(millis(20)));
    let report = pool.shutdown_timeout(TEST_TIMEOUT).await;
    assert!(report.terminated && report.unstarted.is_empty() && report.still_running.is_empty());
    assert_eq!(task.await.unwrap(), Ok(()));
}

#[tokio::test(start_paused = true)]
async fn shutdown_timeout_cancels_at_the_deadline_and_reports_unfinished_tasks() {
    let (pool, latch) = (build_fixed_pool(2), Latch::new());
    let (blocked, cooperative) =
        (pool.submit(latch.make_task()), pool.submit(|| current::sleep(HOUR)));
    let unstarted = pool.submit(|| ());
    wait_until_eq(|| pool.stats().active, 2);
    let mut shutdown = task::spawn(pool.shutdown_timeout(millis(1000)));
    for (step, state) in [
        (0, PoolState::Shutdown),
        (990, PoolState::Shutdown),
        (20, PoolState::Stop),
        (90, PoolState::Stop),
    ] {
        tokio::time::advance(millis(step)).await;
        assert_pending!(shutdown.poll());
        assert_eq!(pool.state(), state);
    }
    assert!(unstarted.is_finished());
    assert_eq!(block_on(cooperative).unwrap(), Err(Cancelled));
    tokio::time::advance(millis(20)).await;
    let report = assert_ready!(shutdown.poll());
    assert!(!report.terminated);
    assert_eq!(report.still_running.iter().map(TaskInfo::id).collect::<Vec<_>>(), [blocked.id()]);
    assert_eq!(report.unstarted.iter().map(TaskInfo::id).collect::<Vec<_>>(), [unstarted.id()]);
    assert_fails(unstarted, ErrorKind::ShutDown);
}

#[tokio::test]
async fn shutdown_timeout_dropped_early_leaves_the_pool_draining() {
    let (pool, latch) = build_blocked_pool_with(1, Rejection::Abort);
    let queued = pool.submit(|| 1);
    assert_pending!(task::spawn(pool.shutdown_timeout(millis(5))).poll());
    tokio::time::sleep(millis(20)).await;
    assert_eq!(pool.state(), PoolState::Shutdown);
    latch.release();
    assert_eq!(queued.await.unwrap(), 1);
}

#[test]
fn termination_waits_for_thread_local_destructors_even_of_threads_that_retired() {
    thread_local!(static SLOT: RefCell<Option<OnDrop>> = const { RefCell::new(None) });
    for keep_alive in [HOUR, millis(1)] {
        let (pool, latch) = (
            bounded_builder(0, 9).keep_alive(keep_alive).max_threads(1).build().unwrap(),
            Latch::new(),
        );
        let blocking_drop = run_on_drop(latch.make_task());
        block_on(pool.submit(|| SLOT.set(Some(blocking_drop)))).unwrap();
        if keep_alive < HOUR {
            latch.wait_for_waiters(1);
        }
        pool.close();
        latch.wait_for_waiters(1);
        std::thread::sleep(millis(20));
        assert_eq!(pool.state(), PoolState::Shutdown);
        latch.release();
        block_on(pool.terminated());
    }
}

#[test]
fn dropping_the_last_clone_closes_even_on_a_worker() {
    let (latch, drop_count) = (Latch::new(), Counter::default());
    let (wait_on_latch, drop_tracker) =
        (latch.make_task(), std::sync::Mutex::new(drop_count.track_drop()));
    let pool =
        bounded_builder(1, 9).on_thread_stop(move || drop(drop_tracker.lock())).build().unwrap();
    let (permit, terminated) = (block_on(pool.reserve()).unwrap(), pool.terminated());
    let last = pool.clone();
    let mut handles = [pool.submit(move || drop((wait_on_latch(), last))), pool.submit(|| ())];
    drop(pool);
    latch.release();
    block_on(terminated);
    handles.iter_mut().for_each(|handle| block_on(handle).unwrap());
    assert_fails(permit.submit(|| ()), ErrorKind::ShutDown);
    wait_until_eq(|| drop_count.get(), 1);
}

#[test]
#[cfg(all(unix, feature = "signal"))]
fn shutdown_signal_listens_from_the_call() {
    process::run_in_subprocess(|| {
        assert!(shutdown_signal().is_err());
        let runtime = tokio::runtime::Runtime::new().unwrap();
        let _context = runtime.enter();
        for name in ["TERM", "INT"] {
            let signal = shutdown_signal().unwrap();
            let kill = format!("kill -{name} {}", std::process::id());
            std::process::Command::new("sh").args(["-c", &kill]).status().unwrap();
            block_on(signal);
        }
    });
}

#[test]
fn shutdown_now_resolves_every_task_despite_millions_of_abort_handles() {
    let pool = build_fixed_pool(1);
    let (running, queued) = (pool.submit(|| current::sleep(HOUR)), pool.submit(|| ()));
    wait_until_eq(|| pool.stats().active, 1);
    // A reference count limit may panic here, but not in `shutdown_now`.
    let try_create_handle = |_| std::panic::catch_unwind(|| running.abort_handle()).ok();
    let _abort_handles: Vec<_> = (0..2_200_000).map_while(try_create_handle).collect();
    assert_eq!(pool.shutdown_now().len(), 1);
    assert_fails(queued, ErrorKind::ShutDown);
    assert_eq!(block_on(running).unwrap(), Err(Cancelled));
}

#[test]
fn blocking_shutdown_runs_detached_tasks_without_a_runtime() {
    let (pool, run_count) = (build_fixed_pool(2), Counter::default());
    (0..100).for_each(|_| pool.submit(run_count.make_task()).detach());
    let report = pool.blocking_shutdown(std::time::Duration::MAX);
    assert!(report.terminated && report.unstarted.is_empty() && report.still_running.is_empty());
    assert_eq!((run_count.get(), pool.state()), (100, PoolState::Terminated));
}

#[test]
fn blocking_shutdown_cancels_at_the_deadline_and_reports_unfinished_tasks() {
    let (pool, latch) = (build_fixed_pool(2), Latch::new());
    let (blocked, cooperative) =
        (pool.submit(latch.make_task()), pool.submit(|| current::sleep(HOUR)));
    let unstarted = pool.submit(|| ());
    wait_until_eq(|| pool.stats().active, 2);
    let start = std::time::Instant::now();
    let report = run_with_timeout(move || pool.blocking_shutdown(millis(50)));
    assert!(!report.terminated && start.elapsed() >= millis(50));
    assert!(report.still_running.iter().any(|task| task.id() == blocked.id()));
    assert_eq!(report.unstarted.iter().map(TaskInfo::id).collect::<Vec<_>>(), [unstarted.id()]);
    assert_fails(unstarted, ErrorKind::ShutDown);
    assert_eq!(block_on(cooperative).unwrap(), Err(Cancelled));
}

#[tokio::test]
#[should_panic(expected = "blocking_shutdown")]
async fn blocking_shutdown_panics_in_async_code() {
    let _ = build_fixed_pool(1).blocking_shutdown(HOUR);
}

/// The thread factory runs inside `submit`, after the task has become visible to `shutdown_now`.
#[test]
fn job_that_moved_during_its_submit_is_neither_rejected_nor_expired_by_the_first_pool() {
    let (fallback, fallback_latch) = build_blocked_pool(bounded_builder(1, 1));
    let (first_pool, shutdown_latch) = (Arc::new(OnceLock::<ThreadPool>::new()), Latch::new());
    let (source, target) = (Arc::downgrade(&first_pool), fallback.clone());
    let builder = bounded_builder(1, 1).thread_factory(move |worker| {
        let jobs = source.upgrade().unwrap().get().unwrap().shutdown_now();
        jobs.into_iter().for_each(|job| target.execute_job(job));
        spawn_worker(worker)
    });
    // The blocked hook keeps the pool's timer running.
    let pool =
        first_pool.get_or_init(|| builder.on_shutdown(shutdown_latch.make_task()).build().unwrap());
    let handle = pool.task().queue_timeout(millis(1)).submit(|| 7);
    std::thread::sleep(millis(50));
    fallback_latch.release();
    assert_eq!(block_on(handle).unwrap(), 7);
    assert_eq!((assert_quiescent(pool).cancelled, assert_quiescent(&fallback).completed), (1, 2));
}

#[test]
fn starting_thread_does_not_run_a_first_task_that_moved_to_another_pool() {
    let [(pool, latch), (fallback, fallback_latch)] = ["first", "fallback"].map(|name| {
        let latch = Latch::new();
        let builder = bounded_builder(1, 1).name(name).on_thread_start(latch.make_task());
        (builder.build().unwrap(), latch)
    });
    let handle = pool.submit(get_thread_name);
    pool.shutdown_now().into_iter().for_each(|job| fallback.execute_job(job));
    latch.release();
    block_on(pool.terminated());
    fallback_latch.release();
    assert_eq!(block_on(handle).unwrap(), "fallback-1");
    assert_eq!((assert_quiescent(&pool).cancelled, assert_quiescent(&fallback).completed), (1, 1));
}

#[test]
fn idle_threads_exit_after_close_while_the_tasks_that_it_admitted_are_blocked() {
    // The workers that `close` wakes race for the tasks, so each round tries another schedule.
    for _ in 0..20 {
        let pool = bounded_builder(8, 0).rejection(Rejection::Wait).spin(false).build().unwrap();
        let (_permits, latch) = ([(); 8].map(|()| pool.try_reserve().unwrap()), Latch::new());
        pool.prestart_core_threads().unwrap();
        wait_until(|| pool.workers().iter().all(|worker| worker.state == WorkerState::Waiting));
        (0..4).for_each(|_| pool.submit(latch.make_task()).detach());
        pool.close();
        latch.wait_for_waiters(4);
        wait_until_eq(|| pool.stats().threads, 4);
    }
}
