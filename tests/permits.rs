//! `reserve` and `Permit`.

mod common;

use common::*;
use offramp::*;
use tokio_test::{assert_pending, assert_ready, assert_ready_ok, task};

fn build_reserved_pool(policy: Rejection) -> (ThreadPool, Permit) {
    let pool = bounded_builder(1, 0).rejection(policy).build().unwrap();
    let permit = block_on(pool.reserve()).unwrap();
    (pool, permit)
}

#[test]
fn permit_holds_a_slot_until_dropped() {
    let (pool, permit) = build_reserved_pool(Rejection::Abort);
    assert_fails(pool.submit(|| ()), ErrorKind::Full);
    drop(permit);
    assert_eq!(block_on(pool.submit(|| 1)).unwrap(), 1);
    assert_eq!(assert_quiescent(&pool).submitted, 2);
}

#[test]
fn reserve_waits_under_every_policy_and_past_max_waiting() {
    for policy in [
        Rejection::Abort,
        Rejection::Discard,
        Rejection::DiscardOldest,
        Rejection::CallerRuns,
        Rejection::WaitFor(millis(0)),
    ] {
        let (pool, latch) =
            build_blocked_pool(bounded_builder(1, 0).rejection(policy).max_waiting(0));
        let mut reserve = task::spawn(pool.reserve());
        assert_pending!(reserve.poll());
        latch.release();
        wait_until(|| reserve.is_woken());
        assert_eq!(block_on(assert_ready_ok!(reserve.poll()).submit(|| 1)).unwrap(), 1);
    }
}

#[test]
fn reserve_joins_the_wait_queue_at_its_first_poll() {
    let ((pool, permit), order) = (build_reserved_pool(Rejection::Wait), EventLog::new());
    let mut reserve = task::spawn(pool.reserve());
    let before = pool.submit(order.make_task("before"));
    assert_pending!(reserve.poll());
    let after = pool.submit(order.make_task("after"));
    assert_eq!(pool.stats().waiting, 3);
    drop(permit);
    block_on(before).unwrap();
    join_all([assert_ready_ok!(reserve.poll()).submit(order.make_task("reserved")), after]);
    assert_eq!(order.get(), ["before", "reserved", "after"]);
}

#[test]
fn dropped_reserve_leaves_the_wait_queue_or_releases_its_slot() {
    let (pool, permit) = build_reserved_pool(Rejection::Abort);
    let [mut waiting, mut granted, mut last] = [(); 3].map(|()| task::spawn(pool.reserve()));
    assert!([waiting.poll(), granted.poll(), last.poll()].iter().all(std::task::Poll::is_pending));
    drop((waiting, permit));
    assert!(granted.is_woken() && !last.is_woken());
    drop(granted);
    assert!(last.is_woken());
    drop(assert_ready_ok!(last.poll()));
    assert_quiescent(&pool);
}

#[test]
fn permit_stays_valid_after_the_pool_shrinks() {
    let (pool, latch) = build_blocked_pool_with(2, Rejection::Abort);
    let permits = [(); 2].map(|()| block_on(pool.reserve()).unwrap());
    pool.reconfigure(|config| config.queue = Queue::Handoff).unwrap();
    let handles = permits.map(|permit| permit.submit(|| 1));
    latch.release();
    assert_eq!(join_all(handles), [1, 1]);
}

#[test]
fn larger_pool_and_an_abort_both_grant_a_waiting_reserve() {
    let (pool, _latch) = build_blocked_pool_with(1, Rejection::Abort);
    let queued = pool.submit(|| ());
    let [mut first, mut second] = [(); 2].map(|()| task::spawn(pool.reserve()));
    assert!(first.poll().is_pending() && second.poll().is_pending());
    queued.abort();
    let _retained = assert_ready_ok!(first.poll());
    assert_pending!(second.poll());
    pool.reconfigure(|config| config.queue = Queue::Bounded(2)).unwrap();
    drop(assert_ready_ok!(second.poll()));
}

#[test]
fn shutdown_revokes_permits_fails_reservations_and_runs_waiting_tasks() {
    let (pool, permit) = build_reserved_pool(Rejection::Wait);
    let mut reserve = task::spawn(pool.reserve());
    assert_pending!(reserve.poll());
    let waiter = pool.submit(|| 1);
    block_on(pool.shutdown());
    assert!(reserve.is_woken());
    assert_eq!(get_error_kind(assert_ready!(reserve.poll())), Some(ErrorKind::ShutDown));
    assert_fails(permit.submit(|| ()), ErrorKind::ShutDown);
    assert_fails(pool.reserve(), ErrorKind::ShutDown);
    assert_eq!(block_on(waiter).unwrap(), 1);
    assert_quiescent(&pool);
}

#[test]
fn permits_start_the_threads_their_tasks_need() {
    let (pool, latch) =
        (Builder::from(Config::cached()).max_threads(4).build().unwrap(), Latch::new());
    let permits = [(); 4].map(|()| block_on(pool.reserve()).unwrap());
    let _handles = permits.map(|permit| permit.submit(latch.make_task()));
    latch.wait_for_waiters(4);
}

#[test]
fn waiter_admitted_below_core_gets_a_new_thread_like_any_other_task() {
    let (pool, latch) =
        (bounded_builder(2, 0).rejection(Rejection::Wait).build().unwrap(), Latch::new());
    let _permit = block_on(pool.reserve()).unwrap();
    let handles = [pool.submit(latch.make_task()), pool.submit(latch.make_task())];
    assert_eq!((pool.stats().threads, pool.stats().waiting), (1, 1));
    latch.release();
    join_all(handles);
    assert_eq!(pool.stats().threads, 2);
}

#[test]
fn try_reserve_overtakes_no_waiter_and_changes_no_counter() {
    let pool = bounded_builder(1, 0).rejection(Rejection::Wait).build().unwrap();
    let permit = pool.try_reserve().unwrap();
    assert_eq!(get_error_kind(pool.try_reserve()), Some(ErrorKind::Full));
    let mut waiter = task::spawn(pool.reserve());
    assert_pending!(waiter.poll());
    drop(permit);
    assert_eq!(get_error_kind(pool.try_reserve()), Some(ErrorKind::Full));
    drop(waiter);
    assert_eq!(block_on(pool.try_reserve().unwrap().submit(|| 1)).unwrap(), 1);
    pool.close();
    assert_eq!(get_error_kind(pool.try_reserve()), Some(ErrorKind::ShutDown));
    assert_eq!(assert_quiescent(&pool).submitted, 1);
}

#[test]
fn task_builder_reservation_waits_at_its_priority() {
    let (pool, permit) = build_reserved_pool(Rejection::Abort);
    let reserve = |priority| task::spawn(pool.task().priority(priority).reserve());
    let mut reservations = [Priority::Low, Priority::Normal, Priority::High].map(reserve);
    assert!(reservations.iter_mut().all(|reservation| reservation.poll().is_pending()));
    drop(permit);
    for mut reservation in reservations.into_iter().rev() {
        drop(assert_ready_ok!(reservation.poll()));
    }
}

#[test]
fn permit_task_has_the_builders_options_and_its_timeout_counts_from_submit() {
    let (pool, _latch) = build_blocked_pool_with(3, Rejection::Abort);
    let normal = pool.submit(|| ());
    let high = block_on(pool.task().name("high").priority(Priority::High).reserve())
        .unwrap()
        .submit(|| ());
    let tasks = pool.queued_tasks();
    assert_eq!(
        (tasks[0].id(), tasks[0].name(), tasks[1].id()),
        (high.id(), Some("high"), normal.id())
    );

    let permit = block_on(pool.task().queue_timeout(millis(30)).reserve()).unwrap();
    std::thread::sleep(millis(50));
    let start = std::time::Instant::now();
    assert_fails(permit.submit(|| ()), ErrorKind::Expired);
    assert!(start.elapsed() >= millis(30));
}
