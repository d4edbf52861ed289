//! Spinning, sleeping and dependence on timers, observed as call counts instead of durations.
//!
//! This binary overrides the C library's `clock_gettime`, `sched_yield` and `clock_nanosleep`.

#![cfg(all(target_os = "linux", target_pointer_width = "64"))]
#![allow(unsafe_code)]

mod common;

use std::cell::Cell;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst};
use std::task::Waker;
use std::time::{Duration, Instant};
use std::{fs, thread};

use common::process::run_in_subprocess;
use common::*;
use futures::stream::{FuturesUnordered, StreamExt};
use libc::{c_int, clockid_t, timespec};
use offramp::*;
use tokio::runtime;

thread_local! {
    static CLOCK_READ_COUNT: Cell<usize> = const { Cell::new(0) };
    /// Calls of `thread::yield_now` and `thread::sleep`.
    static YIELD_COUNT: Cell<usize> = const { Cell::new(0) };
    static IS_TEST_THREAD: Cell<bool> = const { Cell::new(false) };
}

/// Calls of `thread::sleep` on threads without `IS_TEST_THREAD`.
static BACKGROUND_SLEEP_COUNT: AtomicUsize = AtomicUsize::new(0);
static ARE_TIMEOUTS_DISABLED: AtomicBool = AtomicBool::new(false);

#[unsafe(no_mangle)]
unsafe extern "C" fn clock_gettime(clock: clockid_t, time: *mut timespec) -> c_int {
    CLOCK_READ_COUNT.set(CLOCK_READ_COUNT.get() + 1);
    // SAFETY: the caller passes a writable `timespec`.
    unsafe {
        let result = libc::syscall(libc::SYS_clock_gettime, clock, time);
        // std passes absolute deadlines to the kernel, whose clock is then a day behind them.
        if result == 0 && ARE_TIMEOUTS_DISABLED.load(SeqCst) {
            (*time).tv_sec += 86_400;
        }
        result as c_int
    }
}

#[unsafe(no_mangle)]
extern "C" fn sched_yield() -> c_int {
    YIELD_COUNT.set(YIELD_COUNT.get() + 1);
    // SAFETY: it has no arguments.
    unsafe { libc::syscall(libc::SYS_sched_yield) as c_int }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn clock_nanosleep(
    clock: clockid_t,
    flags: c_int,
    duration: *const timespec,
    remaining: *mut timespec,
) -> c_int {
    YIELD_COUNT.set(YIELD_COUNT.get() + 1);
    BACKGROUND_SLEEP_COUNT.fetch_add(usize::from(!IS_TEST_THREAD.get()), SeqCst);
    // SAFETY: the caller upholds the same contract.
    match unsafe { libc::syscall(libc::SYS_clock_nanosleep, clock, flags, duration, remaining) } {
        0 => 0,
        _ => std::io::Error::last_os_error().raw_os_error().unwrap(),
    }
}

/// Runs `body` in a process where condition variables and `park_timeout` never time out, and
/// asserts that no thread of the pool or the runtime polls with `thread::sleep` instead.
fn run_without_timeouts(body: fn()) {
    run_in_subprocess(|| {
        IS_TEST_THREAD.set(true);
        ARE_TIMEOUTS_DISABLED.store(true, SeqCst);
        run_with_timeout(move || {
            IS_TEST_THREAD.set(true);
            body();
        });
        assert_eq!(BACKGROUND_SLEEP_COUNT.load(SeqCst), 0, "calls of thread::sleep");
    });
}

fn wait_until_other_threads_block() {
    let is_running = |task: &fs::DirEntry| {
        fs::read_to_string(task.path().join("status"))
            .is_ok_and(|status| !status.contains("(sleeping)"))
    };
    wait_until_eq(
        || fs::read_dir("/proc/self/task").unwrap().flatten().filter(is_running).count(),
        1,
    );
}

#[test]
fn overrides_intercept_the_standard_library() {
    run_without_timeouts(|| {
        let _ = (Instant::now(), thread::yield_now(), thread::sleep(millis(1)));
        assert!(CLOCK_READ_COUNT.get() > 0);
        assert_eq!(YIELD_COUNT.get(), 2);
        let (_sender, receiver) = std::sync::mpsc::channel::<()>();
        let waiter = thread::spawn(move || receiver.recv_timeout(millis(5)));
        thread::sleep(millis(100));
        assert!(!waiter.is_finished());
    });
}

#[test]
fn blocking_tasks_among_short_tasks_get_threads_without_a_timer() {
    run_without_timeouts(|| {
        for pool in [ThreadPool::io(), build_fixed_pool(100)] {
            for _ in 0..3 {
                run_short_tasks(&pool);
                let latch = Latch::new();
                let submit = |index| {
                    if index % 10 == 9 {
                        pool.submit(latch.make_task())
                    } else {
                        pool.submit(|| ())
                    }
                };
                let handles: Vec<_> = (0..1000).map(submit).collect();
                latch.wait_for_waiters(100);
                latch.release();
                join_all(handles);
            }
        }
    });
}

#[test]
fn runtime_drop_after_the_last_task_needs_no_timer() {
    run_without_timeouts(|| {
        for mut builder in
            [runtime::Builder::new_current_thread(), runtime::Builder::new_multi_thread()]
        {
            let (runtime, pool) = (builder.build().unwrap(), build_fixed_pool(1));
            runtime.block_on(async { pool.submit(|| ()).await }).unwrap();
            wait_until_other_threads_block();
            drop(runtime);
        }
    });
}

#[test]
fn paused_clock_advances_after_the_last_task_without_a_timer() {
    run_without_timeouts(|| {
        let mut builder = runtime::Builder::new_current_thread();
        builder.enable_time().start_paused(true).build().unwrap().block_on(async {
            let pool = build_fixed_pool(1);
            for _ in 0..20 {
                pool.submit(|| ()).await.unwrap();
                tokio::time::sleep(HOUR).await;
            }
        });
    });
}

#[tokio::test]
async fn poll_never_yields_or_sleeps() {
    let (pool, mut yield_count) = (ThreadPool::io(), 0);
    for micros in [0, 4, 8, 16, 0] {
        for _ in 0..2000 {
            let mut handle = pool.submit(move || spin_for(Duration::from_micros(micros)));
            let poll_handle = std::future::poll_fn(|cx| {
                let initial_count = YIELD_COUNT.get();
                let result = futures::FutureExt::poll_unpin(&mut handle, cx);
                yield_count += YIELD_COUNT.get() - initial_count;
                result
            });
            poll_handle.await.unwrap();
        }
    }
    assert_eq!(yield_count, 0);
}

/// After a yield, Linux lets each wake-up of an async thread preempt the worker.
#[test]
fn worker_that_wakes_several_callers_does_not_yield() {
    let (pool, mut yield_counts) = (build_fixed_pool(1), Vec::new());
    let wakers = [(); 2].map(|()| Counter::default().make_waker());
    for _ in 0..200 {
        let latch = Latch::new();
        pool.submit(latch.make_task()).detach();
        let mut handles = [(); 2].map(|()| pool.submit(|| YIELD_COUNT.get()));
        for (handle, waker) in handles.iter_mut().zip(&wakers) {
            // The first poll may wake itself instead of registering `waker`.
            (0..2).for_each(|_| assert_pending_with(handle, waker));
        }
        latch.release();
        wait_until(|| handles[1].is_finished());
        yield_counts.extend(handles.map(|handle| block_on(handle).unwrap()));
    }
    assert_eq!(yield_counts.first(), yield_counts.last());
}

/// A spin loop reads the clock until its deadline, so the number of reads bounds its duration.
#[tokio::test]
async fn one_poll_does_not_spin_for_each_pending_handle() {
    const HANDLE_COUNT: usize = 5000;
    let pool = build_fixed_pool(2);
    for _ in 0..2000 {
        pool.submit(|| ()).await.unwrap();
    }
    pool.invoke_all((0..20_000).map(|_| || ())).await;
    tokio::task::yield_now().await;
    let latch = Latch::new();
    let mut handles: FuturesUnordered<_> =
        (0..HANDLE_COUNT).map(|_| pool.submit(latch.make_task())).collect();
    let initial_count = CLOCK_READ_COUNT.get();
    assert!(futures::poll!(handles.next()).is_pending());
    let read_count = CLOCK_READ_COUNT.get() - initial_count;
    assert!(read_count <= 2 * HANDLE_COUNT + 2000, "{read_count} clock reads in one poll");
}

/// Asserts that neither a caller nor a worker reads the clock or yields in a loop while it waits.
fn assert_nothing_spins(builder: Builder) {
    const ROUND_COUNT: usize = 1000;
    let count_calls = || CLOCK_READ_COUNT.get() + YIELD_COUNT.get();
    let pool = builder.threads(1).build().unwrap();
    let (mut caller_call_count, mut worker_call_count) = (0, 0);
    for _ in 0..ROUND_COUNT {
        let latch = Latch::new();
        let wait_on_latch = latch.make_task();
        let mut handle = pool.submit(move || (wait_on_latch(), count_calls()).1);
        let initial_count = count_calls();
        assert_pending_with(&mut handle, Waker::noop());
        caller_call_count += count_calls() - initial_count;
        latch.release();
        worker_call_count = block_on(handle).unwrap();
        // An idle gap that is short enough for a worker's spin to succeed.
        spin_for(Duration::from_micros(5));
    }
    assert!(caller_call_count <= ROUND_COUNT, "{caller_call_count} calls in `poll`");
    assert!(worker_call_count <= 10 * ROUND_COUNT, "{worker_call_count} calls on the worker");
}

#[test]
fn nothing_spins_with_spin_disabled() {
    assert_nothing_spins(ThreadPool::builder().spin(false));
}

#[test]
fn nothing_spins_on_one_cpu() {
    run_in_subprocess(|| {
        process::pin_to_one_cpu();
        assert_nothing_spins(ThreadPool::builder());
    });
}
