//! Rejection policies on a full pool.

mod common;

use std::sync::mpsc;
use std::time::Duration;

use common::*;
use offramp::*;
use tokio_test::{assert_pending, task};

/// Returns `policy` and a custom policy that selects the same action.
fn with_custom_equivalent(policy: Rejection) -> [Rejection; 2] {
    let built_in = policy.clone();
    let custom = Rejection::custom(move |full| match built_in {
        Rejection::Abort => full.abort(),
        Rejection::Discard => full.discard(),
        Rejection::DiscardOldest => full.discard_oldest(),
        Rejection::CallerRuns => full.caller_runs(),
        Rejection::Wait => full.wait(),
        Rejection::WaitFor(timeout) => full.wait_for(timeout),
        _ => unreachable!(),
    });
    [policy, custom]
}

#[test]
fn policies_that_drop_the_task_report_it() {
    for (policy, from_handle, from_execute) in [
        (Rejection::Abort, ErrorKind::Full, Some(ErrorKind::Full)),
        (Rejection::Discard, ErrorKind::Discarded, None),
        (Rejection::DiscardOldest, ErrorKind::Discarded, None),
        (Rejection::WaitFor(Duration::ZERO), ErrorKind::Full, Some(ErrorKind::Full)),
        (Rejection::WaitFor(millis(5)), ErrorKind::Full, Some(ErrorKind::Full)),
    ] {
        for policy in with_custom_equivalent(policy) {
            let ((pool, _latch), drop_count) =
                (build_blocked_pool_with(0, policy), Counter::default());
            assert_fails(pool.submit(drop_count.never_run_task()), from_handle);
            assert_eq!(
                get_error_kind(block_on(pool.execute(drop_count.never_run_task()))),
                from_execute
            );
            let stats = pool.stats();
            let counted = if from_execute.is_some() { stats.rejected } else { stats.discarded };
            assert_eq!((drop_count.get(), counted, stats.waiting), (2, 2, 0));
        }
    }
}

#[test]
fn discard_oldest_replaces_the_oldest_of_the_lowest_priority_not_above_its_own() {
    for policy in with_custom_equivalent(Rejection::DiscardOldest) {
        let (pool, latch) = build_blocked_pool_with(3, policy);
        let submit = |priority| pool.task().priority(priority).submit(|| ());
        let [high, old, newer] = [Priority::High, Priority::Normal, Priority::Normal].map(submit);
        assert_fails(submit(Priority::Low), ErrorKind::Discarded);
        let newest = submit(Priority::High);
        assert_fails(old, ErrorKind::Discarded);
        latch.release();
        join_all([high, newer, newest]);
        assert_eq!(assert_quiescent(&pool).discarded, 2);
    }
}

#[test]
fn discard_oldest_skips_a_task_assigned_to_an_idle_worker() {
    for _ in 0..50 {
        let (pool, latch) = (
            bounded_builder(1, 1).rejection(Rejection::DiscardOldest).build().unwrap(),
            Latch::new(),
        );
        pool.prestart_core_threads().unwrap();
        let [first, second, third] = [(); 3].map(|()| pool.submit(latch.make_task()));
        assert_fails(second, ErrorKind::Discarded);
        latch.release();
        join_all([first, third]);
    }
}

#[test]
fn caller_runs_inside_submit_without_hooks_and_catches_a_panic() {
    for policy in with_custom_equivalent(Rejection::CallerRuns) {
        let hooks = Counter::default();
        let count = hooks.make_task();
        let (pool, _latch) = build_blocked_pool(
            bounded_builder(1, 0).rejection(policy).before_task(move |_| count()),
        );
        let handle = pool.submit(get_thread_name);
        assert!(handle.is_finished());
        assert_eq!(block_on(handle).unwrap(), get_thread_name());
        assert_fails(pool.submit(|| panic!()), ErrorKind::Panicked);
        block_on(pool.execute(|| panic!())).unwrap();
        assert_eq!((hooks.get(), pool.stats().completed, pool.stats().panicked), (1, 1, 2));
    }
}

#[test]
fn waiters_are_admitted_by_priority_then_in_order_without_polling() {
    for policy in with_custom_equivalent(Rejection::Wait)
        .into_iter()
        .chain(with_custom_equivalent(Rejection::WaitFor(HOUR)))
    {
        let ((pool, latch), order) = (build_blocked_pool_with(0, policy), EventLog::new());
        let priorities = [Priority::Low, Priority::Normal, Priority::High, Priority::Normal];
        let _unpolled: Vec<_> = (0..4)
            .map(|n| pool.task().priority(priorities[n]).submit(order.make_task(n)))
            .collect();
        assert_eq!(pool.stats().waiting, 4);
        assert_eq!(pool.try_submit(|| ()).unwrap_err().kind(), ErrorKind::Full);
        latch.release();
        wait_until_eq(|| order.get(), vec![2, 1, 3, 0]);
    }
}

#[test]
fn normal_waiter_is_admitted_before_an_older_low_waiter() {
    let ((pool, latch), order) = (build_blocked_pool_with(0, Rejection::Wait), EventLog::new());
    let handles = [
        pool.task().priority(Priority::Low).submit(order.make_task("low")),
        pool.submit(order.make_task("normal")),
    ];
    latch.release();
    join_all(handles);
    assert_eq!(order.get(), ["normal", "low"]);
}

#[test]
fn each_lower_priority_gets_one_admission_in_every_sixteen() {
    use Priority::*;
    let ((pool, latch), order) = (build_blocked_pool_with(0, Rejection::Wait), EventLog::new());
    let submit = |priority| pool.task().priority(priority).submit(order.make_task(priority));
    let handles: Vec<_> =
        [[Low; 100], [Normal; 100], [High; 100]].concat().into_iter().map(submit).collect();
    latch.release();
    join_all(handles);
    for window in order.get()[..100].windows(16) {
        let counts = [Low, Normal, High]
            .map(|priority| window.iter().filter(|&&admitted| admitted == priority).count());
        assert!(counts[0] >= 1 && counts[1] >= 1 && counts[2] >= 12, "{window:?}");
    }
}

#[test]
fn low_task_starts_while_normal_tasks_keep_the_pool_full() {
    let ((pool, latch), run_count) =
        (build_blocked_pool_with(32, Rejection::Wait), Counter::default());
    let submit_normal =
        |count| (0..count).for_each(|_| pool.submit(run_count.make_task()).detach());
    submit_normal(32);
    let observed_count = run_count.clone();
    let low = pool.task().priority(Priority::Low).submit(move || observed_count.get());
    submit_normal(1000);
    latch.release();
    // It can be skipped 15 times in the wait queue, and 15 times in the run queue.
    let earlier_count = block_on(low).unwrap();
    assert!(earlier_count <= 32, "{earlier_count} Normal tasks started first");
}

#[test]
fn rejection_past_max_waiting_is_immediate() {
    let (pool, latch) =
        build_blocked_pool(bounded_builder(1, 0).rejection(Rejection::Wait).max_waiting(3));
    let waiters = [(); 3].map(|()| pool.submit(|| ()));
    let rejected = pool.submit(|| ());
    assert!(rejected.is_finished());
    assert!(block_on(rejected).unwrap_err().to_string().contains("max_waiting = 3"));
    latch.release();
    join_all(waiters);
}

#[test]
fn wait_for_limits_the_wait_for_a_slot_not_for_a_thread() {
    let (pool, latch) = build_blocked_pool_with(1, Rejection::Abort);
    let (queued, wait_for) =
        (pool.submit(|| ()), pool.task().rejection(Rejection::WaitFor(LONG_TIMEOUT)));
    let admitted = wait_for.clone().submit(|| 1);
    queued.abort();
    assert_fails(wait_for.submit(|| ()), ErrorKind::Full);
    latch.release();
    assert_eq!(block_on(admitted).unwrap(), 1);
}

#[test]
fn custom_policy_sees_the_task_and_stats_and_defaults_to_abort() {
    let seen = EventLog::new();
    let event_log = seen.clone();
    let inspect = move |full: Saturated<'_>| {
        event_log.push((full.info().name().map(String::from), full.stats().active))
    };
    let (pool, _latch) = build_blocked_pool_with(0, Rejection::custom(inspect));
    assert_fails(pool.task().name("late").submit(|| ()), ErrorKind::Full);
    assert_eq!(seen.get(), [(Some("late".into()), 1)]);
}

#[test]
fn taken_job_can_be_run_dropped_aborted_or_migrated() {
    let (sender, jobs) = mpsc::channel();
    let (pool, _latch) = build_blocked_pool_with(
        0,
        Rejection::custom(move |full| sender.send(full.into_job()).unwrap()),
    );
    let [run, dropped, aborted, migrated] = [(); 4].map(|()| pool.submit(get_thread_name));
    let fallback = ThreadPool::builder().name("fallback").build().unwrap();
    jobs.recv().unwrap().run();
    drop(jobs.recv());
    aborted.abort();
    assert_fails(aborted, ErrorKind::Cancelled);
    jobs.try_iter().for_each(|job| fallback.execute_job(job));
    assert_eq!(join_all([run, migrated]), [get_thread_name(), "fallback-1".into()]);
    assert_fails(dropped, ErrorKind::Discarded);
    assert_eq!((pool.stats().discarded, assert_quiescent(&fallback).completed), (4, 1));
}

#[test]
fn migrated_job_belongs_to_its_new_pool() {
    let (fallback, _fallback_latch) = build_blocked_pool(bounded_builder(1, 1).name("fallback"));
    let destination = fallback.clone();
    let (pool, _latch) = build_blocked_pool_with(
        0,
        Rejection::custom(move |full| destination.execute_job(full.into_job())),
    );
    let queued = pool.submit(|| ());
    assert!(
        block_on(pool.submit(|| ()))
            .unwrap_err()
            .to_string()
            .starts_with(r#"pool "fallback": at capacity"#)
    );
    queued.abort();
    assert_fails(queued, ErrorKind::Cancelled);
    let stats = fallback.stats();
    assert_eq!((stats.queued, stats.cancelled, stats.rejected), (0, 1, 1));
}

#[test]
fn migrated_job_carries_no_permit() {
    let ((pool, _latch), (full, _other_latch)) = (
        build_blocked_pool_with(1, Rejection::Abort),
        build_blocked_pool_with(0, Rejection::Abort),
    );
    let handle = block_on(pool.reserve()).unwrap().submit(|| ());
    pool.shutdown_now().into_iter().for_each(|job| full.execute_job(job));
    assert_fails(handle, ErrorKind::Full);
}

#[test]
fn execute_is_ready_once_another_pool_admits_its_job() {
    let (fallback, _other_latch) = build_blocked_pool_with(1, Rejection::Abort);
    let (pool, _latch) = build_blocked_pool_with(
        0,
        Rejection::custom(move |full| fallback.execute_job(full.into_job())),
    );
    block_on(pool.execute(|| ())).unwrap();
    assert_fails(pool.execute(|| ()), ErrorKind::Full);
}

#[test]
fn task_can_have_its_own_policy() {
    let (pool, _latch) = build_blocked_pool_with(0, Rejection::Wait);
    assert_fails(pool.task().rejection(Rejection::Discard).submit(|| ()), ErrorKind::Discarded);
    pool.reconfigure(|config| config.rejection = Rejection::Abort).unwrap();
    assert_pending!(task::spawn(pool.task().rejection(Rejection::Wait).execute(|| ())).poll());
    assert_fails(pool.submit(|| ()), ErrorKind::Full);
}

#[test]
fn every_policy_fails_with_shut_down_after_close() {
    use Rejection::*;
    for policy in [Abort, Discard, DiscardOldest, CallerRuns, Wait, WaitFor(HOUR)]
        .into_iter()
        .flat_map(with_custom_equivalent)
    {
        let (pool, _latch) = build_blocked_pool_with(0, policy);
        pool.close();
        assert_fails(pool.submit(|| ()), ErrorKind::ShutDown);
        assert_fails(pool.execute(|| ()), ErrorKind::ShutDown);
        assert_fails(ExecutorExt::submit(&pool, || ()), ErrorKind::ShutDown);
    }
}
