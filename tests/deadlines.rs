//! Queue timeouts and load shedding.

mod common;

use std::time::{Duration, Instant};

use common::*;
use offramp::*;

#[test]
fn queued_and_waiting_tasks_expire_without_polling_while_workers_are_blocked() {
    let ((pool, _latch), drop_count) =
        (build_blocked_pool_with(1, Rejection::Wait), Counter::default());
    pool.reconfigure(|config| config.queue_timeout = Some(millis(30))).unwrap();
    let start = Instant::now();
    let handles = [(); 2].map(|()| pool.submit(drop_count.never_run_task()));
    wait_until_eq(|| drop_count.get(), 2);
    assert!(start.elapsed() >= millis(30));
    handles.into_iter().for_each(|handle| assert_fails(handle, ErrorKind::Expired));
    let stats = pool.stats();
    assert_eq!((stats.expired, stats.queued, stats.waiting), (2, 0, 0));
}

#[test]
fn task_queue_timeout_overrides_the_pool_queue_timeout() {
    let (pool, latch) = build_blocked_pool(bounded_builder(1, 9).queue_timeout(HOUR));
    let long_timeout_task = pool.submit(|| 1);
    assert_fails(pool.task().queue_timeout(millis(1)).submit(|| ()), ErrorKind::Expired);
    pool.reconfigure(|config| config.queue_timeout = Some(millis(1))).unwrap();
    let exempt = pool.task().queue_timeout(Duration::MAX).submit(|| 2);
    assert_fails(pool.submit(|| ()), ErrorKind::Expired);
    latch.release();
    assert_eq!(join_all([long_timeout_task, exempt]), [1, 2]);
}

#[test]
fn expiry_admits_a_waiter() {
    let (pool, _latch) = build_blocked_pool_with(1, Rejection::Wait);
    let _expiring = pool.task().queue_timeout(millis(10)).submit(|| ());
    block_on(pool.execute(|| ())).unwrap();
    assert_fails(pool.task().queue_timeout(millis(1)).execute(|| ()), ErrorKind::Expired);
}

#[test]
fn task_that_has_started_or_was_aborted_does_not_expire() {
    let (pool, latch) = (build_fixed_pool(1), Latch::new());
    let timed = pool.task().queue_timeout(LONG_TIMEOUT);
    let started = timed.clone().submit(latch.make_task());
    latch.wait_for_waiters(1);
    timed.clone().submit(|| ()).abort();
    assert_fails(timed.submit(|| ()), ErrorKind::Expired);
    latch.release();
    block_on(started).unwrap();
    let stats = assert_quiescent(&pool);
    assert_eq!((stats.completed, stats.cancelled, stats.expired), (1, 1, 1));
}

#[test]
fn deadlines_apply_while_draining_but_not_to_returned_jobs() {
    let (pool, _latch) = build_blocked_pool_with(9, Rejection::Abort);
    let [soon, later] =
        [millis(10), LONG_TIMEOUT].map(|timeout| pool.task().queue_timeout(timeout).submit(|| 1));
    pool.close();
    assert_fails(soon, ErrorKind::Expired);
    let jobs = pool.shutdown_now();
    std::thread::sleep(LONG_TIMEOUT + millis(20));
    jobs.into_iter().for_each(Job::run);
    assert_eq!(block_on(later).unwrap(), 1);
}

#[test]
fn worker_starts_no_expired_task_while_the_timer_is_blocked() {
    let (pool, latch) = build_blocked_pool_with(9, Rejection::Abort);
    let _timer_latch = block_timer(&pool);
    let expired = pool.task().queue_timeout(Duration::ZERO).submit(|| ());
    latch.release();
    assert_fails(expired, ErrorKind::Expired);
}

#[tokio::test(start_paused = true)]
async fn deadlines_are_in_real_time() {
    let (pool, _latch) = build_blocked_pool_with(9, Rejection::Abort);
    let [long, short] =
        [HOUR, millis(10)].map(|timeout| pool.task().queue_timeout(timeout).submit(|| ()));
    tokio::time::advance(2 * HOUR).await;
    assert_eq!(get_error_kind(short.await), Some(ErrorKind::Expired));
    assert!(!long.is_finished());
}

#[test]
fn deadline_added_while_the_timer_is_parked_expires() {
    let (pool, _latch) = build_blocked_pool(ThreadPool::builder().threads(1));
    let submit_with_timeout = |timeout| pool.task().queue_timeout(timeout).submit(|| ());
    let (_late_deadline, first) = (submit_with_timeout(HOUR), submit_with_timeout(millis(30)));
    std::thread::sleep(millis(5));
    let (later, sooner) = (submit_with_timeout(millis(60)), submit_with_timeout(millis(1)));
    [sooner, first, later].into_iter().for_each(|handle| assert_fails(handle, ErrorKind::Expired));
}

#[test]
fn deadline_expires_after_an_earlier_task_started_in_time() {
    let pool = build_fixed_pool(1);
    for later in [millis(1), millis(30), millis(80)] {
        let _ = block_on(pool.task().queue_timeout(millis(30)).submit(|| ()));
        let latch = Latch::new();
        let blocked = pool.submit(latch.make_task());
        assert_fails(pool.task().queue_timeout(later).submit(|| ()), ErrorKind::Expired);
        latch.release();
        block_on(blocked).unwrap();
    }
}

#[test]
fn task_expires_if_its_deadline_passed_during_the_previous_short_task() {
    const QUEUE_TIMEOUT: Duration = Duration::from_micros(20);
    let (pool, latch) = build_blocked_pool(ThreadPool::builder().threads(1));
    let _timer_latch = block_timer(&pool);
    let submit = |index| {
        let inner = pool.clone();
        pool.submit(move || {
            (index % 100 == 99).then(|| {
                let task = inner.task().priority(Priority::High).queue_timeout(QUEUE_TIMEOUT);
                let handle = task.submit(|| ());
                spin_for(2 * QUEUE_TIMEOUT);
                handle
            })
        })
    };
    let handles: Vec<_> = (0..10_000).map(submit).collect();
    latch.release();
    for handle in join_all(handles).into_iter().flatten() {
        assert_fails(handle, ErrorKind::Expired);
    }
}

/// The unfinished task keeps the paused clock from advancing.
#[test]
fn batch_and_shutdown_timeouts_elapse_in_real_time_under_a_paused_clock() {
    const TIMEOUT: Duration = Duration::from_millis(20);
    let check_timeouts = async {
        let (pool, latch, start) = (build_fixed_pool(1), Latch::new(), Instant::now());
        pool.submit(latch.make_task()).detach();
        latch.wait_for_waiters(1);
        let mut results = pool.invoke_all([|| ()]).timeout(TIMEOUT).await;
        assert_eq!(get_error_kind(results.remove(0)), Some(ErrorKind::Expired));
        assert!(pool.invoke_any([|| Ok::<(), ()>(())]).timeout(TIMEOUT).await.is_err());
        assert!(!pool.await_termination(TIMEOUT).await);
        assert_eq!(pool.shutdown_timeout(TIMEOUT).await.still_running.len(), 1);
        assert!(start.elapsed() >= 4 * TIMEOUT);
    };
    let runtime = tokio::runtime::Builder::new_current_thread()
        .enable_time()
        .start_paused(true)
        .build()
        .unwrap();
    run_with_timeout(move || runtime.block_on(check_timeouts));
}

const TARGET: Duration = Duration::from_millis(5);
const INTERVAL: Duration = TARGET.saturating_mul(20);

/// Asserts that a new task is shed, but only after a whole interval: the pool was not overloaded.
#[track_caller]
fn assert_sheds_after_an_interval(pool: &ThreadPool) {
    let start = Instant::now();
    let error = block_on(pool.submit(|| ())).unwrap_err();
    assert!(start.elapsed() >= INTERVAL, "shed after {:?}", start.elapsed());
    assert_eq!(error.kind(), ErrorKind::Expired);
    assert_contains(error, &["target_queue_delay", "5ms"]);
}

#[test]
fn queued_and_waiting_tasks_are_shed_and_the_pool_then_recovers() {
    for bound in [0, 9] {
        let (pool, _latch) = build_blocked_pool_with(bound, Rejection::Wait);
        pool.reconfigure(|config| config.target_queue_delay = Some(TARGET)).unwrap();
        assert_sheds_after_an_interval(&pool);
        std::thread::sleep(5 * INTERVAL);
        assert_sheds_after_an_interval(&pool);
        assert_eq!(pool.stats().expired, 2);
    }
}

#[test]
fn overload_outlasts_an_empty_queue() {
    let target = LONG_TIMEOUT / 20;
    let (pool, _latch) = build_blocked_pool_with(9, Rejection::Abort);
    pool.reconfigure(|config| config.target_queue_delay = Some(target)).unwrap();
    assert_fails(pool.submit(|| ()), ErrorKind::Expired);
    // Outside an overload, its own timeout would elapse first.
    let start = Instant::now();
    let error = block_on(pool.task().queue_timeout(19 * target).submit(|| ())).unwrap_err();
    assert_contains(error, &["target_queue_delay"]);
    assert!(start.elapsed() >= 2 * target);
}

#[test]
fn burst_that_drains_within_the_interval_loses_nothing() {
    let target = LONG_TIMEOUT / 20;
    let (pool, latch) = build_blocked_pool(bounded_builder(1, 100).target_queue_delay(target));
    let handles: Vec<_> = (0..100).map(|_| pool.submit(|| ())).collect();
    std::thread::sleep(3 * target);
    latch.release();
    assert_eq!(join_all(handles).len(), 100);
}

#[test]
fn exempt_tasks_are_neither_late_nor_shed() {
    let (pool, latch) = build_blocked_pool_with(9, Rejection::Abort);
    pool.reconfigure(|config| config.target_queue_delay = Some(TARGET)).unwrap();
    let limited = pool.limited(1);
    let handles = [
        limited.task().priority(Priority::High).submit(|| 1),
        limited.submit(|| 2),
        pool.task().queue_timeout(Duration::MAX).submit(|| 3),
    ];
    let mut batch = pool.invoke_all([|| 4]);
    assert_pending_with(&mut batch, std::task::Waker::noop());
    std::thread::sleep(3 * INTERVAL);
    assert_sheds_after_an_interval(&pool);
    assert_eq!(pool.stats().expired, 1);
    pool.reconfigure(|config| config.target_queue_delay = None).unwrap();
    latch.release();
    assert_eq!((join_all(handles), block_on(batch).remove(0).unwrap()), (vec![1, 2, 3], 4));
}
