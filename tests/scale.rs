//! Memory use at large sizes. Each test runs in its own process, with a capped heap.
//!
//! `OFFRAMP_SCALE` is the percentage of full size: 4,096 threads, a million waiters and ten million
//! tasks. Quadratic time would exceed `TEST_TIMEOUT`.

mod common;

use std::alloc::{GlobalAlloc, Layout, System};
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, Barrier};
use std::time::Instant;

use common::process::run_in_subprocess;
use common::*;
use futures::{StreamExt, stream};
use offramp::*;

/// A million keys that each have a task are the largest case.
const MAX_HEAP_BYTES: usize = 1 << 30;
/// The heap memory that an idle pool may retain.
const MAX_RETAINED_BYTES: usize = 64 << 10;

static LIVE_BYTES: AtomicUsize = AtomicUsize::new(0);
static PEAK_BYTES: AtomicUsize = AtomicUsize::new(0);
static ALLOCATIONS: AtomicUsize = AtomicUsize::new(0);

struct CountingAllocator;

#[global_allocator]
static ALLOCATOR: CountingAllocator = CountingAllocator;

#[allow(unsafe_code)]
// SAFETY: it delegates to `System`, or returns null.
unsafe impl GlobalAlloc for CountingAllocator {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        let live = LIVE_BYTES.fetch_add(layout.size(), Relaxed) + layout.size();
        PEAK_BYTES.fetch_max(live, Relaxed);
        ALLOCATIONS.fetch_add(1, Relaxed);
        // SAFETY: the caller upholds the same contract.
        if live > MAX_HEAP_BYTES { std::ptr::null_mut() } else { unsafe { System.alloc(layout) } }
    }

    unsafe fn dealloc(&self, pointer: *mut u8, layout: Layout) {
        LIVE_BYTES.fetch_sub(layout.size(), Relaxed);
        // SAFETY: the caller upholds the same contract.
        unsafe { System.dealloc(pointer, layout) }
    }
}

fn scale_count(full: usize) -> usize {
    full * read_env_u64("OFFRAMP_SCALE", 10) as usize / 100
}

/// Runs `work`, asserts that its memory is freed, and returns the peak heap growth in bytes.
fn assert_releases_memory(label: &str, work: impl FnOnce()) -> usize {
    let (before, start) = (LIVE_BYTES.load(Relaxed), Instant::now());
    PEAK_BYTES.store(before, Relaxed);
    work();
    let (time, peak) = (start.elapsed(), PEAK_BYTES.load(Relaxed) - before);
    wait_until_eq(|| LIVE_BYTES.load(Relaxed).saturating_sub(before + MAX_RETAINED_BYTES), 0);
    println!("{label}: {time:.2?}, peak heap {} KiB", peak >> 10);
    peak
}

#[test]
fn task_is_one_small_allocation() {
    run_in_subprocess(|| {
        const TASKS: usize = 1 << 14;
        let (runtime, (pool, _latch)) =
            (tokio::runtime::Runtime::new().unwrap(), build_blocked_pool(ThreadPool::builder()));
        let _context = runtime.enter();
        let mut handles = Vec::with_capacity(2 * TASKS);
        for builder in [pool.task(), pool.task().name("named")] {
            let (allocations, bytes) = (ALLOCATIONS.load(Relaxed), LIVE_BYTES.load(Relaxed));
            handles.extend((0..TASKS).map(|n| builder.clone().submit(move || [n; 2])));
            assert_eq!((ALLOCATIONS.load(Relaxed) - allocations) * 100 / TASKS, 100);
            let overhead = (LIVE_BYTES.load(Relaxed) - bytes) / TASKS - size_of::<[usize; 2]>();
            println!("{overhead} bytes a task, with its queue entry");
            assert!(overhead <= 128 + size_of::<usize>());
        }
    });
}

#[test]
fn round_trip_allocates_only_its_task() {
    run_in_subprocess(|| {
        let (runtime, pool) =
            (tokio::runtime::Builder::new_current_thread().build().unwrap(), ThreadPool::cpu());
        runtime.block_on(async {
            pool.submit(|| ()).await.unwrap();
            let before = ALLOCATIONS.load(Relaxed);
            for _ in 0..20_000 {
                pool.submit(|| ()).await.unwrap();
            }
            assert_eq!((ALLOCATIONS.load(Relaxed) - before) / 2_000, 10);
        });
    });
}

#[test]
fn thousands_of_threads_pass_a_barrier_and_exit() {
    run_in_subprocess(|| {
        let threads = scale_count(4096);
        let pool = Builder::from(Config::cached())
            .stack_size(256 << 10)
            .keep_alive(millis(10))
            .build()
            .unwrap();
        assert_releases_memory(&format!("{threads} threads"), || {
            let barrier = Arc::new(Barrier::new(threads));
            join_all(
                vec![barrier; threads]
                    .into_iter()
                    .map(|barrier| pool.submit(move || barrier.wait())),
            );
        });
        assert_eq!(pool.stats().largest_threads, threads);
    });
}

#[test]
fn wait_queue_at_max_waiting_rejects_and_then_drains() {
    run_in_subprocess(|| {
        let waiters = scale_count(1_000_000);
        let (pool, latch) = build_blocked_pool(
            bounded_builder(2, 0).rejection(Rejection::Wait).max_waiting(waiters),
        );
        assert_releases_memory(&format!("{waiters} waiters"), || {
            let handles: Vec<_> = (0..waiters).map(|_| pool.submit(|| ())).collect();
            assert!(pool.submit(|| ()).is_finished());
            assert_eq!((pool.stats().waiting, pool.stats().rejected), (waiters, 1));
            latch.release();
            join_all(handles);
        });
    });
}

#[test]
fn millions_of_tasks_run_in_constant_memory() {
    run_in_subprocess(|| {
        let (tasks, pool) = (scale_count(10_000_000), ThreadPool::cpu());
        let peak = assert_releases_memory(&format!("{tasks} tasks"), || {
            let sum = pool
                .map(stream::iter(0..tasks), |n| n)
                .window(1000)
                .fold(0, async |sum, n| sum + n.unwrap());
            assert_eq!(block_on(sum), tasks * (tasks - 1) / 2);
        });
        assert!(peak < 1 << 20);
    });
}

#[test]
fn tombstones_do_not_accumulate_behind_a_queued_task() {
    run_in_subprocess(|| {
        let (tasks, (pool, _latch)) = (
            scale_count(1_000_000),
            build_blocked_pool(bounded_builder(1, 1000).rejection(Rejection::Wait)),
        );
        let _live = pool.task().queue_timeout(HOUR).submit(|| ());
        assert_releases_memory(&format!("{tasks} aborts"), || {
            let mut handles: Vec<_> =
                (0..tasks).map(|_| pool.task().queue_timeout(HOUR).submit(|| ())).collect();
            fastrand::Rng::with_seed(1).shuffle(&mut handles);
            handles.iter().for_each(JoinHandle::abort);
        });
        assert_releases_memory(&format!("{tasks} expiries"), || {
            let handles: Vec<_> =
                (0..tasks).map(|_| pool.task().queue_timeout(millis(100)).submit(|| ())).collect();
            handles.into_iter().for_each(|handle| assert_fails(handle, ErrorKind::Expired));
        });
        let stats = pool.stats();
        assert_eq!((stats.cancelled, stats.expired, stats.queued), (tasks as u64, tasks as u64, 1));
    });
}

#[test]
fn idle_keys_retain_no_memory() {
    run_in_subprocess(|| {
        let (key_count, (pool, latch)) =
            (scale_count(1_000_000), build_blocked_pool(ThreadPool::builder().threads(2)));
        let keyed = pool.keyed(1);
        assert_releases_memory(&format!("{key_count} keys"), || {
            let handles: Vec<_> = (0..key_count).map(|key| keyed.submit(key, || ())).collect();
            assert_eq!(keyed.key_count(), key_count);
            latch.release();
            join_all(handles);
        });
        wait_until_eq(|| keyed.key_count(), 0);
    });
}

#[test]
fn limit_at_max_pending_rejects_and_its_tasks_abort_and_drain_in_linear_time() {
    run_in_subprocess(|| {
        let (task_count, pool, latch) = (scale_count(1_000_000), build_fixed_pool(2), Latch::new());
        let limited = pool.limited(1).max_pending(task_count);
        limited.submit(latch.make_task()).detach();
        let fill_limit = || {
            let handles: Vec<_> = (0..task_count).map(|_| limited.submit(|| ())).collect();
            assert!(limited.submit(|| ()).is_finished());
            assert_eq!(limited.stats().pending, task_count);
            handles
        };
        assert_releases_memory(&format!("{task_count} pending aborts"), || {
            let mut handles = fill_limit();
            fastrand::Rng::with_seed(1).shuffle(&mut handles);
            run_with_timeout(move || handles.iter().for_each(JoinHandle::abort));
        });
        assert_releases_memory(&format!("{task_count} pending tasks"), || {
            let handles = fill_limit();
            latch.release();
            join_all(handles);
        });
        let stats = assert_quiescent(&pool);
        assert_eq!((stats.cancelled, stats.rejected), (task_count as u64, 2));
    });
}

#[test]
fn discard_oldest_does_not_scan_the_queue() {
    const TASK_COUNT: usize = 100_000;
    let submit_to_full_queue = |priority| {
        let (pool, _latch) = build_blocked_pool_with(TASK_COUNT, Rejection::DiscardOldest);
        // An adapter's task is never evicted, so it stays at the front.
        let mut items = pool.stream(0..1);
        assert_pending_with(&mut items.next(), std::task::Waker::noop());
        (1..TASK_COUNT).for_each(|_| pool.submit(|| ()).detach());
        (0..TASK_COUNT).for_each(|_| pool.task().priority(priority).submit(|| ()).detach());
        let stats = pool.stats();
        assert_eq!((stats.queued, stats.discarded), (TASK_COUNT, TASK_COUNT as u64));
    };
    run_in_subprocess(|| {
        run_with_timeout(move || submit_to_full_queue(Priority::Low));
        run_with_timeout(move || submit_to_full_queue(Priority::Normal));
    });
}
