//! `OFFRAMP_TEST_CPUS`, with which `.ci/check cpu-counts` runs the scheduler's tests.

#![cfg(target_os = "linux")]

mod common;

use std::sync::{Arc, Barrier};

use common::cpu_count::CPU_COUNT_VARIABLE;
use common::*;
use offramp::*;

#[test]
#[ignore = "requires OFFRAMP_TEST_CPUS; run by `.ci/check cpu-counts`"]
fn default_pools_have_one_thread_for_each_reported_cpu() {
    let cpu_count = read_env_u64(CPU_COUNT_VARIABLE, 0) as usize;
    assert_eq!(
        std::thread::available_parallelism().unwrap().get(),
        cpu_count,
        "{CPU_COUNT_VARIABLE} is unset, or a cgroup CPU quota is below it"
    );
    for pool in [ThreadPool::builder().build().unwrap(), ThreadPool::cpu()] {
        let barrier = Arc::new(Barrier::new(cpu_count));
        let submit_task = |barrier: Arc<Barrier>| pool.submit(move || _ = barrier.wait());
        join_all(std::iter::repeat_n(barrier, 2 * cpu_count).map(submit_task));
        assert_eq!(pool.stats().largest_threads, cpu_count);
    }
}
