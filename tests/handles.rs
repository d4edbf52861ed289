//! Results, panics, detaching, aborting and joining.

mod common;

use std::io;
use std::pin::Pin;
use std::sync::mpsc;
use std::task::{Context, Poll, Waker};

use common::*;
use futures::FutureExt;
use offramp::*;
use tokio_test::{assert_pending, assert_ready_ok, task};

#[test]
fn handle_wakes_the_last_task_that_polled_it() {
    let (pool, latch) = (build_fixed_pool(1), Latch::new());
    let mut handle = pool.submit(latch.make_task());
    let (mut first, mut second) = (task::spawn(()), task::spawn(()));
    assert_pending!(first.enter(|cx, _| handle.poll_unpin(cx)));
    assert_pending!(second.enter(|cx, _| handle.poll_unpin(cx)));
    latch.release();
    wait_until(|| second.is_woken());
    assert!(!first.is_woken() && handle.is_finished());
    assert_ready_ok!(second.enter(|cx, _| handle.poll_unpin(cx)));
}

#[test]
fn dropped_handle_detaches_its_task_and_the_result_is_dropped_once() {
    let ((pool, latch), drop_count) =
        (build_blocked_pool_with(1, Rejection::Wait), Counter::default());
    let produce = || {
        let drop_count = drop_count.clone();
        move || drop_count.track_drop()
    };
    drop((pool.submit(produce()), pool.submit(produce()), pool.execute(drop_count.make_task())));
    pool.submit(produce()).abort_on_drop().detach();
    let unread = pool.submit(produce());
    latch.release();
    block_on(pool.shutdown());
    assert_eq!(drop_count.get(), 4);
    let _outlives_the_handle = unread.abort_handle();
    drop(unread);
    assert_eq!(drop_count.get(), 5);
}

#[test]
fn large_and_overaligned_values_round_trip() {
    #[repr(align(256))]
    struct Aligned([u8; 5000]);
    let pool = build_fixed_pool(1);
    for builder in [pool.task(), pool.task().name(String::from("named"))] {
        let value = Aligned([7; 5000]);
        assert_eq!(block_on(builder.submit(move || value)).unwrap().0, [7; 5000]);
    }
}

#[test]
fn abort_before_start_drops_the_closure_and_releases_the_slot_immediately() {
    let ((pool, _latch), drop_count) =
        (build_blocked_pool_with(1, Rejection::Wait), Counter::default());
    let [queued, waiting, dropped] = [(); 3].map(|()| pool.submit(drop_count.never_run_task()));
    drop(dropped.abort_on_drop());
    waiting.abort_handle().abort();
    queued.abort();
    queued.abort();
    assert_eq!((drop_count.get(), pool.stats().cancelled), (3, 3));
    assert!(
        [queued, waiting].into_iter().all(|handle| handle
            .now_or_never()
            .unwrap()
            .unwrap_err()
            .is_cancelled())
    );
    pool.try_submit(|| ()).unwrap().detach();
}

#[test]
fn task_can_be_aborted_while_its_thread_is_starting() {
    let latch = Latch::new();
    let pool = bounded_builder(1, 0).on_thread_start(latch.make_task()).build().unwrap();
    let first = pool.submit(|| ());
    first.abort();
    assert_fails(first, ErrorKind::Cancelled);
    let second = pool.submit(|| 2);
    latch.release();
    assert_eq!(block_on(second).unwrap(), 2);
}

/// Submits `task`, and returns once it is running.
fn submit_and_wait_for_start<T: Send + 'static>(
    pool: &ThreadPool,
    task: impl FnOnce() -> T + Send + 'static,
) -> JoinHandle<T> {
    let handle = pool.submit(task);
    wait_until_eq(|| pool.stats().active, 1);
    handle
}

#[test]
fn abort_while_running_sets_the_cancel_flag_of_that_task_only() {
    let pool = build_fixed_pool(1);
    let handle = submit_and_wait_for_start(&pool, || {
        (current::sleep(std::time::Duration::MAX), current::is_cancelled())
    });
    let next = pool.submit(|| (current::sleep(millis(1)), current::is_cancelled()));
    handle.abort();
    assert_eq!(join_all([handle, next]), [(Err(Cancelled), true), (Ok(()), false)]);
    assert_eq!((current::sleep(millis(1)), current::is_cancelled()), (Ok(()), false));
    assert_eq!(assert_quiescent(&pool).completed, 2);
}

#[test]
fn on_cancel_interrupts_a_blocking_call_once_and_late_registration_fails() {
    let cancels: [fn(&ThreadPool, &AbortHandle); 2] =
        [|_, task| task.abort(), |pool, _| drop(pool.shutdown_now())];
    for cancel in cancels {
        let (pool, registered, unregistered_call_count) =
            (build_fixed_pool(1), Counter::default(), Counter::default());
        let (mark_registered, unregistered_callback) =
            (registered.make_task(), unregistered_call_count.make_task());
        let handle = pool.submit(move || {
            let (sender, receiver) = mpsc::channel();
            drop(current::on_cancel(unregistered_callback.clone()).unwrap());
            let _guard = current::on_cancel(move || sender.send(()).unwrap()).unwrap();
            mark_registered();
            (receiver.iter().count(), current::on_cancel(unregistered_callback).is_err())
        });
        wait_until_eq(|| registered.get(), 1);
        (0..2).for_each(|_| cancel(&pool, &handle.abort_handle()));
        assert_eq!((block_on(handle).unwrap(), unregistered_call_count.get()), ((1, true), 0));
    }
}

#[test]
fn dropping_a_guard_waits_for_its_running_callback() {
    let (pool, callback_latch, task_latch, order) =
        (build_fixed_pool(1), Latch::new(), Latch::new(), EventLog::new());
    let (block_callback, block_task, called) =
        (callback_latch.make_task(), task_latch.make_task(), order.make_task("callback returned"));
    let dropped = order.make_task("guard dropped");
    let handle = pool.submit(move || {
        let guard = current::on_cancel(move || _ = (block_callback(), called()));
        block_task();
        drop(guard);
        dropped();
    });
    task_latch.wait_for_waiters(1);
    let abort = handle.abort_handle();
    std::thread::spawn(move || abort.abort());
    callback_latch.wait_for_waiters(1);
    task_latch.release();
    std::thread::sleep(millis(20));
    callback_latch.release();
    block_on(handle).unwrap();
    assert_eq!(order.get(), ["callback returned", "guard dropped"]);
}

#[test]
fn callback_of_a_guard_that_outlives_its_task_is_never_invoked() {
    let (pool, drop_count) = (build_fixed_pool(1), Counter::default());
    let callback = drop_count.never_run_task();
    let mut handle = pool.submit(move || current::on_cancel(callback).unwrap());
    let guard = block_on(&mut handle).unwrap();
    handle.abort();
    drop(guard);
    assert_eq!(drop_count.get(), 1);
}

#[test]
fn panic_resolves_the_handle_and_the_worker_continues() {
    let pool = ThreadPool::builder().name("p").threads(1).build().unwrap();
    let error = block_on(pool.submit(|| panic!("bad {}", std::hint::black_box(1)))).unwrap_err();
    assert_eq!(
        (error.is_panic(), error.to_string().as_str()),
        (true, r#"pool "p": the task panicked: bad 1"#)
    );
    let error = block_on(pool.submit(|| std::panic::panic_any(7u8))).unwrap_err();
    assert_eq!(error.into_panic().downcast_ref(), Some(&7u8));
    assert_eq!(block_on(pool.submit(get_thread_name)).unwrap(), "p-1");
    assert_eq!(assert_quiescent(&pool).panicked, 2);
}

#[test]
fn errors_convert_to_matching_io_error_kinds() {
    let (pool, _latch) = build_blocked_pool_with(1, Rejection::Abort);
    let get_io_kind = |handle: JoinHandle<()>| {
        io::Error::from(block_on(handle).unwrap_err().try_into_panic().unwrap_err()).kind()
    };
    assert_eq!(
        get_io_kind(pool.task().queue_timeout(millis(1)).submit(|| ())),
        io::ErrorKind::TimedOut
    );
    pool.submit(|| ()).detach();
    assert_eq!(get_io_kind(pool.submit(|| ())), io::ErrorKind::ResourceBusy);
    pool.close();
    assert_eq!(get_io_kind(pool.submit(|| ())), io::ErrorKind::BrokenPipe);
}

#[tokio::test]
async fn ready_handles_yield_when_the_cooperative_budget_runs_out() {
    let pool = build_fixed_pool(1);
    let handles: Vec<_> = (0..1000).map(|_| pool.submit(|| ())).collect();
    wait_until(|| handles[999].is_finished());
    let other = tokio::spawn(async {});
    for handle in handles {
        handle.await.unwrap();
    }
    assert!(other.is_finished());
}

#[test]
fn blocking_join_on_a_worker_runs_the_child_with_hooks_and_its_own_cancel_flag() {
    for bound in [0, 5] {
        let (hooks, latch) = (Counter::default(), Latch::new());
        let (count, wait_on_latch) = (hooks.make_task(), latch.make_task());
        let pool = bounded_builder(1, bound)
            .rejection(Rejection::Wait)
            .after_task(move |_, _| count())
            .build()
            .unwrap();
        let inner = pool.clone();
        let parent = submit_and_wait_for_start(&pool, move || {
            wait_on_latch();
            let child = inner.submit(current::is_cancelled).blocking_join().unwrap();
            (child, current::is_cancelled())
        });
        parent.abort();
        latch.release();
        assert_eq!(parent.blocking_join().unwrap(), (false, true));
        assert_eq!((hooks.get(), assert_quiescent(&pool).completed), (2, 2));
    }
}

#[test]
fn nested_joins_never_run_out_of_threads() {
    fn compute_fibonacci(pool: ThreadPool, n: u32) -> u32 {
        let child = |n| {
            let inner = pool.clone();
            pool.submit(move || compute_fibonacci(inner, n))
        };
        if n < 2 {
            n
        } else {
            [child(n - 1), child(n - 2)].map(|child| child.blocking_join().unwrap()).iter().sum()
        }
    }
    assert_eq!(
        compute_fibonacci(bounded_builder(3, 2).rejection(Rejection::Wait).build().unwrap(), 14),
        377
    );
}

#[test]
fn shutdown_now_cancels_a_child_started_by_blocking_join() {
    let (pool, start_count) = (build_fixed_pool(1), Counter::default());
    let (inner, count_start) = (pool.clone(), start_count.make_task());
    let child = move || (count_start(), current::sleep(HOUR)).1;
    let parent =
        pool.submit(move || inner.task().name("child").submit(child).blocking_join().unwrap());
    wait_until_eq(|| start_count.get(), 1);
    assert!(
        pool.workers()
            .into_iter()
            .filter_map(|worker| worker.task)
            .any(|task| task.name() == Some("child"))
    );
    assert!(pool.shutdown_now().is_empty());
    assert_eq!(block_on(parent).unwrap(), Err(Cancelled));
}

#[test]
fn blocking_join_panics_once_in_async_code() {
    process::run_in_subprocess(|| {
        let (pool, runtime) = (build_fixed_pool(1), tokio::runtime::Runtime::new().unwrap());
        let messages = EventLog::new();
        let hook_messages = messages.clone();
        std::panic::set_hook(Box::new(move |info| hook_messages.push(info.to_string())));
        let result = block_on(runtime.spawn(async move { pool.submit(|| ()).blocking_join() }));
        drop(std::panic::take_hook());
        assert!(result.unwrap_err().is_panic());
        assert_eq!(messages.get().len(), 1, "{:?}", messages.get());
        assert_contains(&messages.get()[0], &["`blocking_join`", "async"]);
    });
}

#[test]
fn try_submit_returns_a_large_closure_intact() {
    let ((pool, _latch), capture) = (build_blocked_pool_with(0, Rejection::Abort), [7u8; 64 << 10]);
    let rejected = pool.try_submit(move || capture.iter().filter(|byte| **byte == 7).count());
    assert_eq!(rejected.unwrap_err().into_inner()(), 64 << 10);
}

#[test]
fn dropping_a_polled_handle_cancels_its_task_only_while_it_is_waiting() {
    let (pool, latch) = build_blocked_pool_with(1, Rejection::Wait);
    let (run_count, drop_count) = (Counter::default(), Counter::default());
    let [mut queued, mut admitted_later] = [(); 2].map(|()| pool.submit(run_count.make_task()));
    let mut waiting = pool.submit(drop_count.never_run_task());
    let mut execute = pool.execute(run_count.make_task());
    for handle in [&mut queued, &mut admitted_later, &mut waiting] {
        assert_pending_with(handle, Waker::noop());
    }
    assert_pending_with(&mut execute, Waker::noop());
    drop((queued, waiting, execute, pool.submit(run_count.make_task())));
    assert_eq!((drop_count.get(), pool.stats().cancelled, pool.stats().waiting), (1, 1, 3));
    pool.reconfigure(|config| config.queue = Queue::Bounded(2)).unwrap();
    drop(admitted_later);
    latch.release();
    block_on(pool.shutdown());
    assert_eq!((run_count.get(), assert_quiescent(&pool).cancelled), (4, 1));
}

#[test]
fn last_drop_mode_of_a_polled_handle_applies() {
    type DropHandle = fn(JoinHandle<()>);
    let cases: [(DropHandle, u64); 5] = [
        (|handle| handle.detach(), 0),
        (|handle| drop(handle.detach_on_drop()), 0),
        (|handle| drop(handle.abort_on_drop().detach_on_drop()), 0),
        (|handle| drop(handle.detach_on_drop().abort_on_drop()), 1),
        (|handle| handle.abort_on_drop().detach(), 0),
    ];
    for (index, (drop_handle, cancelled)) in cases.into_iter().enumerate() {
        let (pool, _latch) = build_blocked_pool_with(0, Rejection::Wait);
        let mut handle = pool.submit(|| ());
        assert_pending_with(&mut handle, Waker::noop());
        drop_handle(handle);
        let stats = pool.stats();
        assert_eq!(
            (stats.cancelled, stats.waiting as u64),
            (cancelled, 1 - cancelled),
            "case {index}"
        );
    }
}

#[tokio::test]
async fn callers_that_time_out_leave_nothing_in_the_wait_queue() {
    let ((pool, _latch), drop_count) =
        (build_blocked_pool_with(4, Rejection::Wait), Counter::default());
    let send_request =
        |_| tokio::time::timeout(millis(1), pool.submit(drop_count.never_run_task()));
    assert!(futures::future::join_all((0..100).map(send_request)).await.iter().all(Result::is_err));
    assert_eq!((pool.stats().queued, pool.stats().waiting, drop_count.get()), (4, 0, 96));
}

#[test]
fn runtime_shutdown_cancels_the_waiting_tasks_that_it_awaited() {
    let ((pool, _latch), drop_count) =
        (build_blocked_pool_with(0, Rejection::Wait), Counter::default());
    let runtime = tokio::runtime::Runtime::new().unwrap();
    let (inner, task) = (pool.clone(), drop_count.never_run_task());
    runtime.spawn(async move { inner.submit(task).await });
    wait_until_eq(|| pool.stats().waiting, 1);
    run_with_timeout(move || drop(runtime));
    assert_eq!((drop_count.get(), pool.stats().cancelled), (1, 1));
}

#[test]
fn try_cancel_cancels_only_an_unstarted_task() {
    let pool = bounded_builder(1, 1).rejection(Rejection::Wait).build().unwrap();
    let (latch, drop_count) = (Latch::new(), Counter::default());
    let wait_on_latch = latch.make_task();
    let running =
        submit_and_wait_for_start(&pool, move || (wait_on_latch(), current::is_cancelled()).1);
    let [queued, waiting] = [(); 2].map(|()| pool.submit(drop_count.never_run_task()));
    assert_eq!(
        [running.try_cancel(), waiting.try_cancel(), queued.try_cancel()],
        [false, true, true]
    );
    assert!(queued.is_finished() && waiting.is_finished() && !queued.try_cancel());
    assert_eq!((drop_count.get(), pool.stats().cancelled, pool.stats().queued), (2, 2, 0));
    assert_fails(queued, ErrorKind::Cancelled);
    latch.release();
    wait_until(|| running.is_finished());
    assert!(!running.try_cancel());
    assert!(!block_on(running).unwrap(), "try_cancel set the cancel flag");
}

#[test]
fn deeply_nested_joins_do_not_overflow_the_stack() {
    fn join_nested(pool: ThreadPool, depth: usize, frame_size: usize) -> usize {
        let inner = pool.clone();
        let child = move || if depth == 1 { 0 } else { join_nested(inner, depth - 1, frame_size) };
        call_with_stack_used(frame_size, || pool.submit(child).blocking_join().unwrap() + 1)
    }
    process::run_in_subprocess(|| {
        for pool in [build_fixed_pool(1), ThreadPool::io()] {
            for (depth, frame_size) in [(2000, 0), (200, 16 << 10)] {
                assert_eq!(join_nested(pool.clone(), depth, frame_size), depth);
            }
        }
    });
}

#[test]
fn joined_child_starts_with_half_of_the_stack_free() {
    const STACK_SIZE: usize = 4 << 20;
    process::run_in_subprocess(|| {
        let pool = ThreadPool::builder().threads(1).stack_size(STACK_SIZE).build().unwrap();
        for used_sixteenths in [0, 7, 10, 14] {
            let (inner, child) = (pool.clone(), || call_with_stack_used(STACK_SIZE / 16 * 7, || 1));
            let join_child = move || inner.submit(child).blocking_join().unwrap();
            let parent = pool.submit(move || {
                call_with_stack_used(STACK_SIZE / 16 * used_sixteenths, join_child)
            });
            assert_eq!(block_on(parent).unwrap(), 1);
        }
    });
}

#[test]
fn closure_with_a_768_kib_capture_fits_the_default_stacks() {
    process::run_in_subprocess(|| {
        let submit = || {
            let capture = [1u8; 768 << 10];
            block_on(build_fixed_pool(1).submit(move || std::hint::black_box(&capture).len()))
        };
        // The size of a main thread's stack on Linux.
        let caller = std::thread::Builder::new().stack_size(8 << 20).spawn(submit).unwrap();
        assert_eq!(caller.join().unwrap().unwrap(), 768 << 10);
    });
}

#[test]
fn handle_is_a_future_without_a_static_bound() {
    struct Wrapper<T>(JoinHandle<T>);
    impl<T> Future for Wrapper<T> {
        type Output = T;
        fn poll(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<T> {
            self.0.poll_unpin(cx).map(Result::unwrap)
        }
    }
    assert_eq!(block_on(Wrapper(build_fixed_pool(1).submit(|| 1))), 1);
}

#[test]
fn handle_coerced_to_a_supertype_returns_its_result() {
    let handle: JoinHandle<for<'a> fn(&'a str) -> usize> =
        build_fixed_pool(1).submit(|| str::len as fn(&str) -> usize);
    let coerced: JoinHandle<fn(&'static str) -> usize> = handle;
    assert_eq!(block_on(coerced).unwrap()("abc"), 3);
}

#[test]
fn rejected_converts_to_an_io_error() {
    let (pool, _latch) = build_blocked_pool_with(0, Rejection::Abort);
    let try_submit = || -> io::Result<_> { Ok(pool.try_submit(|| ())?) };
    assert_eq!(try_submit().unwrap_err().kind(), io::ErrorKind::ResourceBusy);
    pool.close();
    assert_eq!(try_submit().unwrap_err().kind(), io::ErrorKind::BrokenPipe);
}

#[test]
fn error_has_the_id_of_its_task() {
    let (pool, latch) = build_blocked_pool_with(2, Rejection::Abort);
    let (panicked, aborted) = (pool.submit(|| panic!()), pool.submit(|| ()));
    let rejected = pool.submit(|| ());
    aborted.abort();
    latch.release();
    for handle in [panicked, aborted, rejected] {
        let id = handle.id();
        assert_eq!(block_on(handle).unwrap_err().task_id(), Some(id));
    }
    pool.close();
    assert_eq!(block_on(pool.reserve()).unwrap_err().task_id(), None);
}

#[test]
fn timeout_errors_name_the_timeout_and_its_value() {
    let (pool, _latch) = build_blocked_pool_with(0, Rejection::Wait);
    let expired = pool.task().queue_timeout(millis(7)).submit(|| ());
    assert_contains(block_on(expired).unwrap_err(), &["queue_timeout", "7ms"]);
    let rejected = pool.task().rejection(Rejection::WaitFor(millis(9))).submit(|| ());
    assert_contains(block_on(rejected).unwrap_err(), &["wait timeout", "9ms"]);
}

#[test]
#[should_panic(expected = "`JoinHandle` polled after completion")]
fn polling_a_handle_after_completion_panics() {
    let mut handle = build_fixed_pool(1).submit(|| ());
    block_on(&mut handle).unwrap();
    let _ = block_on(handle);
}

#[test]
fn current_block_on_returns_the_output_inside_and_outside_a_task() {
    let (pool, (sender, receiver)) = (build_fixed_pool(1), futures::channel::oneshot::channel());
    let handle = submit_and_wait_for_start(&pool, || current::block_on(receiver));
    sender.send(1).unwrap();
    assert_eq!(run_with_timeout(|| current::block_on(handle)).unwrap().unwrap(), Ok(Ok(1)));
}

#[test]
fn cancellation_interrupts_current_block_on_and_drops_the_future() {
    let cancels: [fn(&ThreadPool, &AbortHandle); 2] =
        [|_, task| task.abort(), |pool, _| drop(pool.shutdown_now())];
    for cancel in cancels {
        let (pool, poll_count, drop_count) =
            (build_fixed_pool(1), Counter::default(), Counter::default());
        let (count_poll, tracker) = (poll_count.make_task(), drop_count.track_drop());
        let future = async move {
            let _tracker = tracker;
            count_poll();
            std::future::pending::<()>().await
        };
        let handle = pool.submit(move || {
            (
                current::block_on(future),
                drop_count.get(),
                current::block_on(std::future::pending::<()>()),
            )
        });
        wait_until_eq(|| poll_count.get(), 1);
        cancel(&pool, &handle.abort_handle());
        assert_eq!(block_on(handle).unwrap(), (Err(Cancelled), 1, Err(Cancelled)));
    }
}

#[tokio::test]
#[should_panic(expected = "block_on")]
async fn current_block_on_panics_in_async_code() {
    let _ = current::block_on(async {});
}
