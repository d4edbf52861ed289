//! The tower service, under tower's own middleware.

#![cfg(feature = "tower")]

mod common;

use std::task::{Context, Waker};

use common::*;
use offramp::*;
use tokio::task::coop;
use tokio_test::{assert_pending, assert_ready, assert_ready_ok, task};
use tower::{Service, ServiceBuilder, ServiceExt};

fn double(n: u32) -> u32 {
    n * 2
}

#[test]
fn service_is_ready_when_it_holds_a_slot_and_a_clone_holds_none() {
    let pool = bounded_builder(1, 0).build().unwrap();
    let mut first = task::spawn(pool.service(double));
    assert_ready_ok!(first.enter(|cx, mut service| service.poll_ready(cx)));
    let (_idle, mut second) = (first.clone(), task::spawn(first.clone()));
    assert_pending!(second.enter(|cx, mut service| service.poll_ready(cx)));
    assert_eq!(block_on(first.call(2)).unwrap(), 4);
    wait_until(|| second.is_woken());
    assert_ready_ok!(second.enter(|cx, mut service| service.poll_ready(cx)));
    assert_fails(pool.submit(|| ()), ErrorKind::Full);

    assert_pending!(first.enter(|cx, mut service| service.poll_ready(cx)));
    pool.close();
    assert_eq!(
        get_error_kind(assert_ready!(first.enter(|cx, mut service| service.poll_ready(cx)))),
        Some(ErrorKind::ShutDown)
    );
    assert_fails(second.call(1), ErrorKind::ShutDown);
}

#[test]
fn service_that_shed_a_request_withholds_no_slot_from_other_callers() {
    for has_waiter in [false, true] {
        let pool = bounded_builder(1, 0).rejection(Rejection::Wait).build().unwrap();
        let (permit, mut shedding) = (
            block_on(pool.reserve()).unwrap(),
            ServiceBuilder::new().load_shed().service(pool.service(double)),
        );
        let shed = block_on(block_on(shedding.ready()).unwrap().call(1));
        assert!(shed.unwrap_err().is::<tower::load_shed::error::Overloaded>());
        let waiter = has_waiter.then(|| pool.submit(|| ()));
        drop(permit);
        block_on(waiter.unwrap_or_else(|| pool.try_submit(|| ()).unwrap())).unwrap();
        assert_eq!(block_on(shedding.oneshot(4)).unwrap(), 8);
    }
}

#[tokio::test]
async fn timeout_aborts_the_task() {
    let pool = bounded_builder(1, 0).build().unwrap();
    let service = ServiceBuilder::new().timeout(millis(20)).service(pool.service(current::sleep));
    assert!(service.oneshot(HOUR).await.unwrap_err().is::<tower::timeout::error::Elapsed>());
    assert!(pool.shutdown_timeout(TEST_TIMEOUT).await.terminated);
}

#[tokio::test(flavor = "multi_thread")]
async fn no_wake_up_is_lost_among_many_clones_and_a_buffer() {
    let pool = bounded_builder(2, 1).build().unwrap();
    let buffered = ServiceBuilder::new().buffer(4).service(pool.service(double));
    let mut callers = tokio::task::JoinSet::new();
    for n in 0..2000 {
        let (direct, buffered) = (pool.service(double), buffered.clone());
        callers.spawn(async move {
            direct.oneshot(n).await.unwrap() + buffered.oneshot(n).await.unwrap()
        });
    }
    let sums = tokio::time::timeout(TEST_TIMEOUT, callers.join_all()).await.unwrap();
    assert_eq!(
        (sums.iter().sum::<u32>(), assert_quiescent(&pool).completed),
        (4 * 1999 * 1000, 4000)
    );
}

fn is_ready(service: &mut impl Service<u32, Error = Error>, waker: &Waker) -> bool {
    service.poll_ready(&mut Context::from_waker(waker)).map(Result::unwrap).is_ready()
}

#[tokio::test]
async fn idle_pool_is_ready_with_no_cooperative_budget() {
    let mut service = bounded_builder(1, 0).build().unwrap().service(double);
    while coop::has_budget_remaining() {
        coop::consume_budget().await;
    }
    assert!(is_ready(&mut service, Waker::noop()));
}

#[tokio::test]
async fn load_shed_sheds_no_sequential_request() {
    let service = ServiceBuilder::new().load_shed().service(ThreadPool::io().service(double));
    for n in 0..3000 {
        assert_eq!(service.clone().oneshot(n).await.unwrap(), 2 * n);
    }
}

#[test]
fn idle_pool_is_ready_despite_clones_that_waited_and_were_not_polled_again() {
    let pool = bounded_builder(2, 2).build().unwrap();
    let permits = [(); 4].map(|()| block_on(pool.reserve()).unwrap());
    let mut clones = vec![pool.service(double); 500];
    assert!(clones.iter_mut().all(|clone| !is_ready(clone, Waker::noop())));
    drop(permits);
    clones.push(pool.service(double));
    for (index, clone) in clones.iter_mut().enumerate().rev() {
        assert!(is_ready(clone, Waker::noop()), "clone {index}");
        assert_eq!(block_on(clone.call(1)).unwrap(), 2);
    }
}

#[test]
fn waiter_polled_30_ms_after_each_wake_up_becomes_ready_on_a_full_pool() {
    /// Each task submits its successor before it ends, so the wait queue is never empty.
    fn submit_recurring_task(pool: &ThreadPool) {
        let inner = pool.clone();
        drop(pool.submit(move || {
            submit_recurring_task(&inner);
            std::thread::sleep(millis(1));
        }));
    }
    let (pool, latch) = build_blocked_pool_with(2, Rejection::Wait);
    (0..8).for_each(|_| submit_recurring_task(&pool));
    let (mut service, wake_count) = (pool.service(double), Counter::default());
    let (waker, mut handled_count) = (wake_count.make_waker(), 0);
    assert!(!is_ready(&mut service, &waker));
    latch.release();
    let became_ready = (0..60).any(|_| {
        wait_until(|| wake_count.get() > handled_count);
        std::thread::sleep(millis(30));
        handled_count = wake_count.get();
        is_ready(&mut service, &waker)
    });
    pool.close();
    assert!(became_ready, "still pending after 60 wake-ups");
}
