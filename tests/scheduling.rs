//! Scheduling guarantees under mixed task durations. None may depend on the next task being as
//! short as the previous ones.

mod common;

use std::sync::{Arc, Barrier};
use std::time::Duration;

use common::*;
use offramp::*;
use tokio::runtime;
use tokio::task::coop;

/// An empty task, and one that takes about as long as a thread wake-up.
const DURATIONS: [Duration; 2] = [Duration::ZERO, Duration::from_micros(8)];

fn make_spinning_task(duration: Duration) -> impl FnOnce() + Send {
    move || spin_for(duration)
}

fn submit_backlog(pool: &ThreadPool, duration: Duration, tasks: usize) -> Vec<JoinHandle<()>> {
    (0..tasks).map(|_| pool.submit(make_spinning_task(duration))).collect()
}

#[test]
fn blocking_tasks_among_short_tasks_each_get_a_thread() {
    for duration in DURATIONS {
        let pool = build_fixed_pool(8);
        for _ in 0..10 {
            let (mut handles, barrier) =
                (submit_backlog(&pool, duration, 500), Arc::new(Barrier::new(8)));
            let submit_barrier_task =
                |barrier: Arc<Barrier>| pool.submit(move || _ = barrier.wait());
            handles.extend(vec![barrier; 8].into_iter().map(submit_barrier_task));
            join_all(handles);
        }
    }
}

#[test]
fn handle_is_woken_even_if_every_worker_blocks_right_after_its_task() {
    for (threads, duration) in
        [1, 2, 4].into_iter().flat_map(|n| DURATIONS.map(|duration| (n, duration)))
    {
        let pool = build_fixed_pool(threads);
        for _ in 0..10 {
            let latch = Latch::new();
            let mut before = submit_backlog(&pool, duration, 1_000);
            (0..threads).for_each(|_| pool.submit(latch.make_task()).detach());
            let after = submit_backlog(&pool, duration, 50);
            block_on(before.pop().unwrap()).unwrap();
            latch.release();
            join_all(before.into_iter().chain(after));
        }
    }
}

#[test]
fn all_callers_finish_when_one_blocks_its_runtime_thread() {
    for mut builder in
        [runtime::Builder::new_current_thread(), runtime::Builder::new_multi_thread()]
    {
        let (runtime, pool) = (builder.build().unwrap(), build_fixed_pool(2));
        let spawn_caller = |n: usize| {
            let pool = pool.clone();
            runtime.spawn(async move {
                for round in 0..2_000 {
                    let handle = pool.submit(move || round);
                    let result = if n == 0 && round % 100 == 99 {
                        block_on(tokio::task::unconstrained(handle))
                    } else {
                        handle.await
                    };
                    assert_eq!(result.unwrap(), round);
                }
            })
        };
        runtime.block_on(futures::future::try_join_all((0..16).map(spawn_caller))).unwrap();
        assert_eq!(assert_quiescent(&pool).completed, 32_000);
    }
}

#[test]
fn consecutive_tasks_of_one_priority_keep_their_order() {
    use Priority::*;
    for groups in [[Low, High, Normal], [High, Low, Normal], [Normal, Low, High]] {
        let ((pool, latch), event_log) =
            (build_blocked_pool(ThreadPool::builder().threads(1)), EventLog::new());
        let tasks = groups.into_iter().flat_map(|priority| (0..4).map(move |n| (priority, n)));
        let handles: Vec<_> = tasks
            .map(|task| pool.task().priority(task.0).submit(event_log.make_task(task)))
            .collect();
        latch.release();
        join_all(handles);
        let expected =
            [High, Normal, Low].into_iter().flat_map(|priority| (0..4).map(move |n| (priority, n)));
        assert_eq!(event_log.get(), expected.collect::<Vec<_>>());
    }
}

#[test]
fn handle_is_woken_before_the_worker_starts_another_task() {
    let (pool, wake_count) = (build_fixed_pool(1), Counter::default());
    run_short_tasks(&pool);
    let latch = block_workers(&pool);
    let submit_polled = |_| {
        let observed_count = wake_count.clone();
        let mut handle = pool.submit(move || observed_count.get());
        assert_pending_with(&mut handle, &wake_count.make_waker());
        handle
    };
    let handles: Vec<_> = (0..2000).map(submit_polled).collect();
    let initial_count = wake_count.get();
    latch.release();
    // Polling a handle again would replace its waker.
    wait_until(|| handles.iter().all(JoinHandle::is_finished));
    for (index, observed_count) in join_all(handles).into_iter().enumerate() {
        assert_eq!(observed_count - initial_count, index);
    }
}

#[test]
fn handles_are_woken_before_the_worker_drops_an_expired_closure() {
    let (pool, wake_count, run_count) =
        (build_fixed_pool(1), Counter::default(), Counter::default());
    run_short_tasks(&pool);
    let worker_latch = block_workers(&pool);
    let (_timer_latch, drop_latch) = (block_timer(&pool), Latch::new());
    let mut handles: Vec<_> = (0..500).map(|_| pool.submit(run_count.make_task())).collect();
    let blocking_drop = run_on_drop(drop_latch.make_task());
    pool.task().queue_timeout(millis(20)).submit(move || drop(blocking_drop)).detach();
    handles.extend((0..500).map(|_| pool.submit(run_count.make_task())));
    handles.iter_mut().for_each(|handle| assert_pending_with(handle, &wake_count.make_waker()));
    let initial_count = wake_count.get();
    std::thread::sleep(millis(30));
    worker_latch.release();
    drop_latch.wait_for_waiters(1);
    assert_eq!(wake_count.get() - initial_count, run_count.get());
}

#[tokio::test]
async fn ready_handle_costs_one_unit_of_cooperative_budget() {
    async fn count_steps_in_budget(mut step: impl AsyncFnMut()) -> usize {
        tokio::task::yield_now().await;
        let mut step_count = 0;
        while coop::has_budget_remaining() {
            step().await;
            step_count += 1;
        }
        step_count
    }
    let pool = build_fixed_pool(1);
    let mut handles: Vec<_> = (0..1000).map(|_| pool.submit(|| ())).collect();
    wait_until(|| handles.iter().all(JoinHandle::is_finished));
    let expected = count_steps_in_budget(coop::consume_budget).await;
    assert_eq!(
        count_steps_in_budget(async || handles.pop().unwrap().await.unwrap()).await,
        expected
    );
}

/// Polls handles of blocked tasks as `caller_count` callers in rotation, and again after a self-wake.
/// Returns the number of self-wakes, after asserting that every handle then registers its waker.
fn count_self_wakes(builder: Builder, caller_count: usize) -> usize {
    const HANDLE_COUNT: usize = 500;
    let (pool, latch) = (builder.threads(1).build().unwrap(), Latch::new());
    pool.submit(latch.make_task()).detach();
    latch.wait_for_waiters(1);
    let wake_count = Counter::default();
    let wakers: Vec<_> = (0..caller_count).map(|_| wake_count.make_waker()).collect();
    let submit_and_poll = |waker| {
        // A thread spins only if it has had a result since its last failed spin.
        let cancelled = pool.submit(|| ());
        cancelled.abort();
        assert!(block_on(cancelled).unwrap_err().is_cancelled());
        let (mut handle, initial_count) = (pool.submit(|| ()), wake_count.get());
        assert_pending_with(&mut handle, waker);
        if wake_count.get() > initial_count {
            assert_pending_with(&mut handle, waker);
            assert_eq!(wake_count.get(), initial_count + 1, "expected at most one self-wake");
        }
        handle
    };
    let _handles: Vec<_> = wakers.iter().cycle().take(HANDLE_COUNT).map(submit_and_poll).collect();
    let self_wake_count = wake_count.get();
    latch.release();
    wait_until_eq(|| wake_count.get(), self_wake_count + HANDLE_COUNT);
    self_wake_count
}

#[test]
fn handle_wakes_itself_only_among_a_few_callers_and_then_registers_its_waker() {
    let counts = [(true, 3), (true, 1), (true, 64), (false, 3)].map(|(spin, caller_count)| {
        // Each thread has its own spin budget and recent callers.
        run_with_timeout(move || count_self_wakes(ThreadPool::builder().spin(spin), caller_count))
    });
    let may_spin = std::thread::available_parallelism().unwrap().get() > 1;
    assert_eq!(counts.map(|count| count > 0), [may_spin, false, false, false]);
}

/// The nested executor never yields to tokio, so the budget is not refilled between round trips.
#[tokio::test]
async fn spinning_consumes_no_cooperative_budget() {
    for duration in DURATIONS {
        let pool = build_fixed_pool(1);
        for _ in 0..2000 {
            pool.submit(make_spinning_task(duration)).await.unwrap();
        }
        tokio::task::yield_now().await;
        for _ in 0..64 {
            block_on(pool.submit(make_spinning_task(duration))).unwrap();
        }
    }
}

#[test]
fn counters_are_monotonic_and_outcomes_never_exceed_submitted_under_load() {
    let pool = bounded_builder(3, 8).build().unwrap();
    let submit_tasks = || {
        for index in 0..10_000 {
            let task =
                move || _ = (index % 50 == 0).then(|| std::panic::resume_unwind(Box::new(())));
            match index % 7 {
                0 => pool.submit(task).abort(),
                1 => pool.task().rejection(Rejection::DiscardOldest).submit(task).detach(),
                2 => pool.task().queue_timeout(Duration::from_micros(5)).submit(task).detach(),
                3 => drop(block_on(pool.task().rejection(Rejection::Wait).submit(task))),
                _ => pool.submit(task).detach(),
            }
        }
    };
    std::thread::scope(|scope| {
        let (submitters, mut previous) = ([(); 2].map(|()| scope.spawn(submit_tasks)), [0; 7]);
        while !submitters.iter().all(|submitter| submitter.is_finished()) {
            let Stats {
                submitted,
                completed,
                panicked,
                rejected,
                discarded,
                cancelled,
                expired,
                ..
            } = pool.stats();
            let counts = [submitted, completed, panicked, rejected, discarded, cancelled, expired];
            assert!(counts[1..].iter().sum::<u64>() <= submitted, "{counts:?}");
            assert!(
                previous.iter().zip(&counts).all(|(old, new)| old <= new),
                "{previous:?}, then {counts:?}"
            );
            previous = counts;
        }
    });
    block_on(pool.shutdown());
    assert_eq!(assert_quiescent(&pool).submitted, 20_000);
}

#[test]
fn stats_are_exact_while_every_worker_is_blocked() {
    let pool = bounded_builder(3, 700).rejection(Rejection::Wait).build().unwrap();
    run_short_tasks(&pool);
    let (completed, _latch) = (pool.stats().completed, block_workers(&pool));
    let handles = submit_backlog(&pool, Duration::ZERO, 1000);
    handles.iter().step_by(10).for_each(JoinHandle::abort);
    let stats = pool.stats();
    assert_eq!((stats.threads, stats.active, stats.queued, stats.waiting), (3, 3, 700, 200));
    assert_eq!(
        (stats.submitted, stats.completed, stats.cancelled),
        (completed + 1003, completed, 100)
    );
}
