//! Admission: thread growth, queue order and capacity.

mod common;

use std::sync::{Arc, Barrier};

use common::*;
use offramp::*;
use tokio_test::{assert_pending, assert_ready_ok, task};

/// Submits blocking tasks one at a time, and returns `(threads, queued)` after each.
fn fill_pool(builder: Builder, tasks: usize) -> Vec<(usize, usize)> {
    let (pool, latch) = (builder.build().unwrap(), Latch::new());
    let submit = |submitted| {
        pool.try_submit(latch.make_task()).unwrap().detach();
        wait_until_eq(|| latch.waiter_count() + pool.stats().queued, submitted);
        (pool.stats().threads, pool.stats().queued)
    };
    (1..=tasks).map(submit).collect()
}

#[test]
fn task_runs_without_polling_its_handle() {
    let (pool, run_count) = (build_fixed_pool(1), Counter::default());
    let _retained = (pool.submit(run_count.make_task()), pool.execute(run_count.make_task()));
    wait_until_eq(|| run_count.get(), 2);
}

#[test]
fn queue_first_fills_core_then_queue_then_overflow() {
    assert_eq!(
        fill_pool(bounded_builder(2, 2).max_threads(4), 6),
        [(1, 0), (2, 0), (2, 1), (2, 2), (3, 2), (4, 2)]
    );
}

#[test]
fn threads_first_fills_threads_then_queue() {
    let builder = bounded_builder(1, 2).max_threads(3).growth(Growth::ThreadsFirst);
    assert_eq!(fill_pool(builder, 5), [(1, 0), (2, 0), (3, 0), (3, 1), (3, 2)]);
}

#[test]
fn unbounded_queue_grows_threads_unless_growth_is_queue_first() {
    let builder = || ThreadPool::builder().core_threads(1).max_threads(2);
    assert_eq!(fill_pool(builder(), 3), [(1, 0), (2, 0), (2, 1)]);
    assert_eq!(fill_pool(builder().growth(Growth::QueueFirst), 3), [(1, 0), (1, 1), (1, 2)]);
}

#[test]
fn core_zero_starts_one_thread_for_its_queue() {
    assert_eq!(
        fill_pool(bounded_builder(0, 2).max_threads(3), 4),
        [(1, 0), (1, 1), (1, 2), (2, 2)]
    );
}

#[test]
fn below_core_only_queue_first_starts_a_thread_while_others_idle() {
    let collect_names = |growth| {
        let pool = bounded_builder(3, 1).name("p").growth(growth).build().unwrap();
        [(); 3].map(|()| block_on(pool.submit(get_thread_name)).unwrap())
    };
    assert_eq!(collect_names(Growth::QueueFirst), ["p-1", "p-2", "p-3"]);
    assert_eq!(collect_names(Growth::ThreadsFirst), ["p-1"; 3]);
}

#[test]
fn overflow_thread_runs_the_new_task_before_the_queue() {
    let (pool, latch, order) =
        (bounded_builder(1, 1).max_threads(2).build().unwrap(), Latch::new(), EventLog::new());
    pool.submit(latch.make_task()).detach();
    join_all([pool.submit(order.make_task("queued")), pool.submit(order.make_task("overflow"))]);
    assert_eq!(order.get(), ["overflow", "queued"]);
}

#[test]
fn capacity_is_exact_under_concurrent_submission() {
    for growth in [Growth::QueueFirst, Growth::ThreadsFirst] {
        let (pool, latch, admitted) = (
            bounded_builder(1, 40).max_threads(4).growth(growth).build().unwrap(),
            Latch::new(),
            Counter::default(),
        );
        let submit = || {
            (0..50)
                .filter_map(|_| pool.try_submit(latch.make_task()).ok())
                .for_each(|_| _ = admitted.increment())
        };
        std::thread::scope(|scope| (0..4).for_each(|_| _ = scope.spawn(submit)));
        assert_eq!(admitted.get(), 44);
        latch.wait_for_waiters(4);
    }
}

#[test]
fn slot_is_released_before_the_handle_resolves() {
    for queue in [Queue::Handoff, Queue::Bounded(0)] {
        let pool = ThreadPool::builder().threads(1).queue(queue).build().unwrap();
        for n in 1..=3000 {
            block_on(pool.submit(|| ())).unwrap();
            assert_eq!(assert_quiescent(&pool).completed, n);
        }
    }
}

#[test]
fn barrier_tasks_finish_after_a_burst_of_short_tasks() {
    let builders = [
        bounded_builder(24, 100),
        ThreadPool::builder().threads(24),
        Builder::from(Config::io()),
        Builder::from(Config::cached()).max_threads(24).rejection(Rejection::Wait),
    ];
    for pool in builders.map(|builder| builder.build().unwrap()) {
        for _ in 0..10 {
            block_on(pool.invoke_all((0..500).map(|_| || ())));
            let barrier = Arc::new(Barrier::new(24));
            let leaders = join_all(
                vec![barrier; 24]
                    .into_iter()
                    .map(|barrier| pool.submit(move || barrier.wait().is_leader())),
            );
            assert_eq!(leaders.iter().filter(|&&leader| leader).count(), 1);
        }
    }
}

#[test]
fn worker_blocked_in_its_start_hook_delays_no_task() {
    let (latch, starts) = (Latch::new(), Counter::default());
    let wait_on_latch = latch.make_task();
    let pool = ThreadPool::builder()
        .threads(2)
        .on_thread_start(move || {
            if starts.increment() == 0 {
                wait_on_latch()
            }
        })
        .build()
        .unwrap();
    pool.prestart_core_threads().unwrap();
    latch.wait_for_waiters(1);
    assert_eq!(join_all((0..3).map(|n| pool.submit(move || n))), [0, 1, 2]);
}

fn record_start_order(priorities: &[Priority]) -> Vec<usize> {
    let ((pool, latch), order) = (build_blocked_pool_with(5000, Rejection::Abort), EventLog::new());
    let submit = |(n, &priority)| pool.task().priority(priority).submit(order.make_task(n));
    let handles: Vec<_> = priorities.iter().enumerate().map(submit).collect();
    latch.release();
    join_all(handles);
    order.get()
}

#[test]
fn higher_priorities_start_first_and_equal_ones_in_order() {
    use Priority::*;
    assert_eq!(record_start_order(&[Low, Normal, High, Low, High, Normal]), [2, 4, 1, 5, 0, 3]);
    assert_eq!(record_start_order(&[Normal; 5000]), (0..5000).collect::<Vec<_>>());
}

#[test]
fn each_lower_priority_gets_one_start_in_every_sixteen() {
    use Priority::*;
    let priorities = [[Low; 100], [Normal; 100], [High; 100]].concat();
    let started: Vec<_> =
        record_start_order(&priorities).into_iter().map(|n| priorities[n]).collect();
    for window in started[..100].windows(16) {
        let count = |priority| window.iter().filter(|&&started| started == priority).count();
        assert!(count(Low) >= 1 && count(Normal) >= 1 && count(High) >= 12, "{window:?}");
    }
}

#[test]
fn try_submit_ignores_the_policy_and_returns_the_closure() {
    let (pool, _latch) = build_blocked_pool_with(0, Rejection::CallerRuns);
    let rejected = pool.try_submit(|| 5).unwrap_err();
    assert_eq!(
        rejected.to_string(),
        r#"pool "offramp": at capacity: max_threads + queue bound = 1"#
    );
    assert_eq!((rejected.kind(), rejected.into_inner()()), (ErrorKind::Full, 5));
    pool.close();
    assert_eq!(Error::from(pool.try_submit(|| 5).unwrap_err()).kind(), ErrorKind::ShutDown);
    assert_eq!(pool.stats().rejected, 2);
}

#[test]
fn execute_is_ready_at_admission_before_completion() {
    let ((pool, first), second) = (build_blocked_pool_with(1, Rejection::Wait), Latch::new());
    assert_ready_ok!(task::spawn(pool.execute(second.make_task())).poll());
    let mut waiting = task::spawn(pool.execute(|| ()));
    assert_pending!(waiting.poll());
    first.release();
    wait_until(|| waiting.is_woken());
    assert_ready_ok!(waiting.poll());
    assert_eq!(pool.stats().completed, 1);
}

#[test]
fn execute_is_ready_for_a_slot_released_just_before_the_workers_blocked() {
    for is_migrated in [false, true] {
        let ((pool, first), second) = (build_blocked_pool_with(2, Rejection::Wait), Latch::new());
        let _queued = (pool.submit(second.make_task()), pool.submit(|| ()));
        first.release();
        second.wait_for_waiters(1);
        let destination = pool.clone();
        let (full_pool, _other_latch) = build_blocked_pool_with(
            0,
            Rejection::custom(move |full| destination.execute_job(full.into_job())),
        );
        let target_pool = if is_migrated { &full_pool } else { &pool };
        assert_ready_ok!(task::spawn(target_pool.execute(|| ())).poll());
        assert_pending!(task::spawn(target_pool.execute(|| ())).poll());
    }
}

#[test]
fn loop_that_awaits_execute_stays_within_capacity() {
    let (pool, completed_count) =
        (bounded_builder(2, 3).rejection(Rejection::Wait).build().unwrap(), Counter::default());
    for admitted in 1..=3000 {
        block_on(pool.execute(completed_count.make_task())).unwrap();
        assert!(admitted - completed_count.get() <= 5);
    }
}
