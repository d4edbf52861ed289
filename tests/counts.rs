//! Counts a task's synchronization operations, which show contention that few CPUs cannot.

#![cfg(offramp_counts)]

use std::sync::{Arc, Barrier};
use std::thread;
use std::time::Duration;

use futures::future::join_all;
use offramp::{Builder, Config, ThreadPool, take_operation_counts};
use tokio::runtime;

const TASK_COUNT: usize = 640_000;

/// Each caller submits `burst_size` empty tasks at a time, and then awaits them. Prints the counts
/// per task.
fn print_counts(thread_count: usize, callers_per_thread: usize, burst_size: usize) {
    let pool = Builder::from(Config::io()).max_threads(64).build().unwrap();
    let run_caller = |pool: ThreadPool| async move {
        for _ in 0..TASK_COUNT / thread_count / callers_per_thread / burst_size {
            for handle in (0..burst_size).map(|_| pool.submit(|| ())).collect::<Vec<_>>() {
                handle.await.unwrap();
            }
        }
    };
    let run_thread = || {
        let runtime = runtime::Builder::new_current_thread().build().unwrap();
        let callers = (0..callers_per_thread).map(|_| runtime.spawn(run_caller(pool.clone())));
        runtime.block_on(join_all(callers)).into_iter().for_each(Result::unwrap);
    };
    take_operation_counts();
    thread::scope(|scope| (0..thread_count).for_each(|_| _ = scope.spawn(run_thread)));
    let [locks, writes] = take_operation_counts().map(|count| count as f64 / TASK_COUNT as f64);
    assert_eq!(pool.stats().completed, TASK_COUNT as u64);
    println!("| {thread_count} | {callers_per_thread} | {burst_size} | {locks:.2} | {writes:.1} |");
}

/// Returns the pool-wide lock acquisitions of `task_count` tasks that find their worker busy.
fn count_locks_behind_a_task(task_count: usize) -> u64 {
    let (pool, barrier) =
        (ThreadPool::builder().threads(1).build().unwrap(), Arc::new(Barrier::new(2)));
    let task_barrier = barrier.clone();
    pool.submit(move || (task_barrier.wait(), task_barrier.wait())).detach();
    barrier.wait();
    take_operation_counts();
    let handles: Vec<_> = (0..task_count).map(|_| pool.submit(|| ())).collect();
    barrier.wait();
    handles.into_iter().for_each(|handle| handle.blocking_join().unwrap());
    let [lock_count, _] = take_operation_counts();
    pool.blocking_shutdown(Duration::MAX);
    lock_count
}

/// One test, because the counters are global.
#[test]
fn only_a_backlog_takes_a_pool_wide_lock_for_each_task() {
    assert!(count_locks_behind_a_task(2_000) < 10);
    assert!(count_locks_behind_a_task(4_000) > 1_000);
    println!("| Threads | Callers per thread | Burst | Pool-wide locks | Contended writes |");
    for (thread_count, callers_per_thread, burst_size) in
        [(1, 1, 1), (1, 64, 1), (64, 1, 1), (1, 1, 200), (1, 1, 10_000), (64, 1, 100)]
    {
        print_counts(thread_count, callers_per_thread, burst_size);
    }
}
