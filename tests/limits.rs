//! Concurrency limits: `LimitedPool` and `KeyedPool`.

mod common;

use std::sync::mpsc;
use std::task::Waker;

use common::*;
use offramp::*;

/// Returns `(in_flight, pending)`.
fn get_counts(limited: &LimitedPool) -> (usize, usize) {
    let stats = limited.stats();
    (stats.in_flight, stats.pending)
}

/// Returns a limit of 1 whose in-flight task is blocked on the returned latch.
fn build_blocked_limit(pool: &ThreadPool) -> (LimitedPool, Latch) {
    let (limited, latch) = (pool.limited(1), Latch::new());
    limited.submit(latch.make_task()).detach();
    latch.wait_for_waiters(1);
    (limited, latch)
}

#[test]
fn clones_share_a_limit_and_pending_tasks_hold_no_slot() {
    for (max_concurrency, expected) in [(0, 1), (1, 1), (3, 3)] {
        let (pool, latch) = (bounded_builder(4, 0).build().unwrap(), Latch::new());
        let limited = pool.limited(max_concurrency);
        let handles = [(); 10].map(|()| limited.clone().submit(latch.make_task()));
        latch.wait_for_waiters(expected);
        assert_eq!(get_counts(&limited), (expected, 10 - expected));
        assert_eq!((pool.stats().threads, pool.stats().waiting), (expected, 10 - expected));
        block_on(pool.limited(1).submit(|| ())).unwrap();
        latch.release();
        join_all(handles);
        assert_eq!((get_counts(&limited), assert_quiescent(&pool).completed), ((0, 0), 11));
    }
}

#[test]
fn limit_of_one_runs_tasks_serially_in_submission_order_at_any_priority() {
    let (limited, events) = (build_fixed_pool(4).limited(1), EventLog::new());
    let submit = |index: usize| {
        let (start, end) = (events.make_task(2 * index), events.make_task(2 * index + 1));
        let priority = [Priority::Low, Priority::Normal, Priority::High][index % 3];
        limited.task().priority(priority).submit(move || (start(), end()))
    };
    join_all((0..2000).map(submit));
    assert_eq!(events.get(), (0..4000).collect::<Vec<_>>());
}

#[test]
fn task_within_its_limit_meets_the_rejection_policy() {
    for (policy, expected) in [
        (Rejection::Abort, Some(ErrorKind::Full)),
        (Rejection::Discard, Some(ErrorKind::Discarded)),
        (Rejection::WaitFor(millis(1)), Some(ErrorKind::Full)),
        (Rejection::CallerRuns, None),
    ] {
        let (pool, _latch) = build_blocked_pool_with(0, policy);
        let limited = pool.limited(1);
        assert_eq!(get_error_kind(block_on(limited.submit(|| ()))), expected);
        assert_eq!(get_counts(&limited), (0, 0));
    }
}

#[test]
fn pending_task_becomes_the_newest_waiter_under_every_policy() {
    use Rejection::*;
    for policy in [Abort, Discard, DiscardOldest, CallerRuns, Wait] {
        let pool = bounded_builder(1, 0).rejection(policy).build().unwrap();
        let (limited, latch) = build_blocked_limit(&pool);
        let (pending, mut reserve) = (limited.submit(|| 1), pool.reserve());
        assert_pending_with(&mut reserve, Waker::noop());
        latch.release();
        let permit = block_on(reserve).unwrap();
        wait_until_eq(|| get_counts(&limited), (1, 0));
        assert!(!pending.is_finished());
        drop(permit);
        assert_eq!(block_on(pending).unwrap(), 1);
    }
}

#[test]
fn busy_keys_alternate() {
    let ((pool, latch), order) = (build_blocked_pool_with(0, Rejection::Wait), EventLog::new());
    let keyed = pool.keyed(1);
    let handles = ['a', 'a', 'a', 'b', 'b', 'b'].map(|key| keyed.submit(key, order.make_task(key)));
    assert_eq!(
        (keyed.key_count(), keyed.stats(&'a').pending, keyed.stats(&'c').in_flight),
        (2, 2, 0)
    );
    latch.release();
    join_all(handles);
    assert_eq!(String::from_iter(order.get()), "ababab");
    wait_until_eq(|| keyed.key_count(), 0);
}

#[test]
fn limit_is_released_before_the_handle_resolves() {
    let keyed = build_fixed_pool(2).keyed(1).max_pending(0);
    (0..3000).for_each(|_| block_on(keyed.submit("key", || ())).unwrap());
}

#[test]
fn max_pending_applies_to_that_value_and_its_later_clones() {
    let (unbounded, _latch) = build_blocked_limit(&build_fixed_pool(2));
    let bounded = unbounded.clone().max_pending(2);
    let _pending = [(); 2].map(|()| bounded.submit(|| ()));
    let rejected = bounded.clone().submit(|| ());
    assert!(rejected.is_finished());
    let error = block_on(rejected).unwrap_err();
    assert_eq!(error.kind(), ErrorKind::Full);
    assert_contains(error, &["max_pending", "2"]);
    unbounded.submit(|| ()).detach();
    assert_eq!(get_counts(&bounded), (1, 3));
}

#[test]
fn max_waiting_bounds_all_pending_tasks_separately_from_the_wait_queue() {
    let (pool, _latch) =
        build_blocked_pool(bounded_builder(1, 2).rejection(Rejection::Wait).max_waiting(3));
    let keyed = pool.keyed(1).max_pending(2);
    let _handles = [0, 0, 0, 1, 1].map(|key| keyed.submit(key, || ()));
    assert_contains(block_on(keyed.submit(1, || ())).unwrap_err(), &["max_waiting", "3"]);
    let _waiting = [(); 3].map(|()| pool.submit(|| ()));
    assert_eq!((pool.stats().waiting, pool.stats().rejected), (6, 1));
}

#[test]
fn batch_items_are_exempt_from_max_pending_and_max_waiting() {
    let pool = bounded_builder(2, 0).max_waiting(0).build().unwrap();
    let (limited, latch) = build_blocked_limit(&pool);
    let limited = limited.max_pending(0);
    let mut batch = limited.invoke_all((0..50).map(|n| move || n)).window(10);
    assert_pending_with(&mut batch, Waker::noop());
    latch.release();
    assert!(block_on(batch).into_iter().map(Result::unwrap).eq(0..50));
}

#[test]
fn pending_task_can_be_aborted_dropped_or_expire() {
    let (pool, drop_count) = (build_fixed_pool(2), Counter::default());
    let (limited, latch) = build_blocked_limit(&pool);
    let [aborted, mut dropped] = [(); 2].map(|()| limited.submit(drop_count.never_run_task()));
    let expired = limited.task().queue_timeout(millis(5)).submit(drop_count.never_run_task());
    let last = limited.submit(|| 1);
    aborted.abort();
    assert_pending_with(&mut dropped, Waker::noop());
    drop(dropped);
    assert_fails(aborted, ErrorKind::Cancelled);
    assert_fails(expired, ErrorKind::Expired);
    assert_eq!((drop_count.get(), get_counts(&limited), pool.stats().waiting), (3, (1, 1), 1));
    latch.release();
    assert_eq!((block_on(last).unwrap(), assert_quiescent(&pool).cancelled), (1, 2));
}

#[test]
fn close_runs_pending_tasks_and_shutdown_now_returns_them() {
    for use_shutdown_now in [false, true] {
        let pool = build_fixed_pool(2);
        let (limited, latch) = build_blocked_limit(&pool);
        let pending = [1, 2, 3].map(|n| limited.submit(move || n));
        pool.close();
        assert_fails(limited.submit(|| ()), ErrorKind::ShutDown);
        if use_shutdown_now {
            let jobs = pool.shutdown_now();
            assert!(jobs.iter().map(|job| job.info().id()).eq(pending.iter().map(JoinHandle::id)));
            jobs.into_iter().for_each(Job::run);
        }
        latch.release();
        block_on(pool.terminated());
        assert_eq!((join_all(pending), assert_quiescent(&pool).submitted), (vec![1, 2, 3], 5));
    }
}

#[test]
fn runtime_drop_waits_for_a_pending_task() {
    let (limited, latch) = build_blocked_limit(&build_fixed_pool(2));
    let runtime = tokio::runtime::Runtime::new().unwrap();
    runtime.block_on(async { limited.submit(|| ()).detach() });
    let dropping_thread = std::thread::spawn(move || drop(runtime));
    std::thread::sleep(millis(100));
    assert!(!dropping_thread.is_finished());
    latch.release();
    wait_until(|| dropping_thread.is_finished());
}

#[test]
fn next_task_proceeds_after_any_outcome() {
    use ErrorKind::*;
    for expected in [Panicked, Cancelled, Expired, Discarded] {
        let (pool, latch) = build_blocked_pool_with(1, Rejection::DiscardOldest);
        let (limited, timeout) =
            (pool.limited(1), if expected == Expired { millis(50) } else { HOUR });
        let first = limited.task().queue_timeout(timeout).submit(|| panic!());
        let next = limited.submit(|| 1);
        match expected {
            Panicked => latch.release(),
            Cancelled => first.abort(),
            Discarded => pool.submit(|| ()).detach(),
            _ => {}
        }
        assert_fails(first, expected);
        latch.release();
        assert_eq!(block_on(next).unwrap(), 1);
    }
}

#[test]
fn job_taken_by_a_policy_stays_in_flight_until_it_is_run_or_dropped() {
    for finish_job in [Job::run, drop] {
        let (sender, jobs) = mpsc::channel();
        let policy = Rejection::custom(move |full| sender.send(full.into_job()).unwrap());
        let (pool, latch) = build_blocked_pool_with(0, policy);
        let limited = pool.limited(1);
        let [_taken, next] = [1, 2].map(|n| limited.submit(move || n));
        latch.release();
        wait_until_eq(|| pool.stats().completed, 1);
        assert_eq!(get_counts(&limited), (1, 1));
        finish_job(jobs.try_recv().unwrap());
        assert_eq!(block_on(next).unwrap(), 2);
    }
}

#[test]
fn joining_worker_runs_a_job_that_enters_the_pool_later() {
    // The worker joins either the job's own handle, or that of the task behind it.
    for joined_index in [0, 1] {
        let (job_sender, jobs) = mpsc::channel();
        let policy = Rejection::custom(move |full| job_sender.send(full.into_job()).unwrap());
        let pool = bounded_builder(1, 0).rejection(policy).build().unwrap();
        let (limited, submitted) = (pool.limited(1), Counter::default());
        let record_submitted = submitted.make_task();
        let parent = pool.submit(move || {
            let mut handles = Vec::from([0, 1].map(|index| limited.submit(move || index)));
            record_submitted();
            handles.remove(joined_index).blocking_join().unwrap()
        });
        wait_until_eq(|| submitted.get(), 1);
        // The worker must have parked for this to test anything.
        std::thread::sleep(millis(20));
        pool.reconfigure(|config| config.rejection = Rejection::Wait).unwrap();
        pool.execute_job(jobs.recv().unwrap());
        assert_eq!(block_on(parent).unwrap(), joined_index);
    }
}

#[test]
fn try_submit_never_becomes_pending_and_execute_is_ready_at_admission() {
    let pool = build_fixed_pool(3);
    let ((limited, first), second) = (build_blocked_limit(&pool), Latch::new());
    let rejected = limited.task().try_submit(|| 5).unwrap_err();
    assert_eq!((rejected.kind(), rejected.into_inner()()), (ErrorKind::Full, 5));
    let mut execute = limited.task().execute(second.make_task());
    assert_pending_with(&mut execute, Waker::noop());
    first.release();
    block_on(execute).unwrap();
    assert_eq!([2, 9].map(|limit| pool.limited(limit).parallelism()), [2, 3]);
}

#[test]
fn limited_and_keyed_pools_keep_their_pool_open() {
    let pool = build_fixed_pool(1);
    let (limited, keyed, terminated) = (pool.limited(1), pool.keyed(1), pool.terminated());
    drop(pool);
    block_on(limited.submit(|| ())).unwrap();
    drop(limited);
    block_on(keyed.submit(0, || ())).unwrap();
    drop(keyed);
    block_on(terminated);
}

#[test]
fn blocking_join_on_the_only_worker_runs_the_predecessors_first() {
    let (pool, order) = (build_fixed_pool(1), EventLog::new());
    let (limited, tasks) = (pool.limited(1), [0, 1, 2].map(|n| order.make_task(n)));
    let parent = pool.submit(move || {
        let [_first, _second, last] = tasks.map(|task| limited.submit(task));
        last.blocking_join().unwrap();
    });
    block_on(parent).unwrap();
    assert_eq!(order.get(), [0, 1, 2]);
}

#[test]
fn blocking_join_panics_if_it_would_deadlock_the_limit() {
    let pool = build_fixed_pool(4);
    let join_child = |limited: LimitedPool| {
        let inner = limited.clone();
        block_on(limited.submit(move || inner.submit(|| 1).blocking_join().unwrap()))
    };
    assert_eq!(join_child(pool.limited(2)).unwrap(), 1);
    assert_contains(join_child(pool.limited(1)).unwrap_err(), &["panicked", "limit"]);
}

#[test]
fn key_whose_hash_panics_affects_no_other_key() {
    #[derive(Clone, PartialEq, Eq)]
    struct Key(u8);
    impl std::hash::Hash for Key {
        fn hash<H: std::hash::Hasher>(&self, hasher: &mut H) {
            assert_ne!(self.0, 0);
            hasher.write_u8(self.0);
        }
    }
    let keyed = build_fixed_pool(1).keyed(1);
    let submit = std::panic::AssertUnwindSafe(|| block_on(keyed.submit(Key(0), || ())).unwrap());
    assert!(std::panic::catch_unwind(submit).is_err());
    assert_eq!(block_on(keyed.submit(Key(1), || 1)).unwrap(), 1);
    wait_until_eq(|| keyed.key_count(), 0);
}

#[test]
fn permit_holds_the_limit_and_a_slot() {
    let pool = bounded_builder(1, 0).build().unwrap();
    let limited = pool.limited(1);
    let permit = block_on(limited.task().reserve()).unwrap();
    assert_eq!(get_error_kind(pool.try_reserve()), Some(ErrorKind::Full));
    let (pending, mut reserve) = (limited.submit(|| 2), limited.task().reserve());
    assert_eq!(get_counts(&limited), (1, 1));
    assert_pending_with(&mut reserve, Waker::noop());
    assert_eq!(join_all([permit.submit(|| 1), pending]), [1, 2]);
    drop(block_on(reserve).unwrap());
    assert_eq!(get_counts(&limited), (0, 0));
}

#[test]
fn queued_tasks_lists_queued_then_waiting_then_pending_tasks_and_keeps_their_order() {
    use Priority::*;
    let (pool, order) =
        (bounded_builder(1, 3).rejection(Rejection::Wait).build().unwrap(), EventLog::new());
    let (limited, latch) = build_blocked_limit(&pool);
    let submit = |builder: TaskBuilder<'_>, name: &'static str, priority| {
        builder.name(name).priority(priority).submit(order.make_task(name))
    };
    let mut handles = vec![submit(limited.task(), "p2", Low), submit(limited.task(), "p1", High)];
    for (name, priority) in
        [("q2", Normal), ("q3", Normal), ("q1", High), ("w2", Low), ("w1", Normal)]
    {
        handles.push(submit(pool.task(), name, priority));
    }
    submit(pool.task(), "aborted", High).abort();
    let mut reserve = pool.reserve();
    assert_pending_with(&mut reserve, Waker::noop());
    let tasks = pool.queued_tasks();
    let names: Vec<_> = tasks.iter().map(|task| task.name().unwrap()).collect();
    assert_eq!(names, ["q1", "q2", "q3", "w1", "w2", "p1", "p2"]);
    drop(reserve);
    latch.release();
    join_all(handles);
    assert_eq!(order.get(), ["q1", "q2", "q3", "w1", "w2", "p2", "p1"]);
    assert!(pool.queued_tasks().is_empty());
}

#[test]
fn drop_of_a_key_may_call_its_keyed_pool() {
    #[derive(Clone, Hash, PartialEq, Eq)]
    struct Key;
    static KEYED: std::sync::OnceLock<KeyedPool<Key>> = std::sync::OnceLock::new();
    static DROP_COUNT: std::sync::LazyLock<Counter> = std::sync::LazyLock::new(Counter::default);
    impl Drop for Key {
        fn drop(&mut self) {
            KEYED.get().unwrap().key_count();
            DROP_COUNT.increment();
        }
    }
    let keyed = KEYED.get_or_init(|| build_fixed_pool(1).keyed(1));
    run_with_timeout(|| drop([keyed.task(Key), keyed.task(Key)]));
    assert_eq!((DROP_COUNT.get(), keyed.key_count()), (2, 0));
}
