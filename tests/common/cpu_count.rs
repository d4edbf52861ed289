//! Makes `available_parallelism` return `OFFRAMP_TEST_CPUS`, by overriding the C library's
//! `sched_getaffinity`. The threads still run on the real CPUs, and a cgroup CPU quota caps the count.

#![cfg(target_os = "linux")]
#![allow(unsafe_code)]

use std::sync::LazyLock;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};

use libc::{c_int, cpu_set_t, pid_t};

pub const CPU_COUNT_VARIABLE: &str = "OFFRAMP_TEST_CPUS";

/// 0 selects the real affinity mask.
static REPORTED_CPU_COUNT: LazyLock<AtomicUsize> =
    LazyLock::new(|| AtomicUsize::new(super::read_env_u64(CPU_COUNT_VARIABLE, 0) as usize));

/// Makes this process see its real affinity mask from now on.
pub fn disable_override() {
    REPORTED_CPU_COUNT.store(0, SeqCst);
}

#[unsafe(no_mangle)]
unsafe extern "C" fn sched_getaffinity(pid: pid_t, size: usize, mask: *mut cpu_set_t) -> c_int {
    let cpu_count = REPORTED_CPU_COUNT.load(SeqCst);
    assert!(cpu_count <= 8 * size, "{CPU_COUNT_VARIABLE} = {cpu_count} exceeds {}", 8 * size);
    // SAFETY: the caller passes `size` writable bytes, and every CPU's bit is within them.
    unsafe {
        mask.cast::<u8>().write_bytes(0, size);
        if cpu_count == 0 {
            // The system call returns a byte count where the C library returns 0.
            return libc::syscall(libc::SYS_sched_getaffinity, pid, size, mask).min(0) as c_int;
        }
        (0..cpu_count).for_each(|cpu| libc::CPU_SET(cpu, &mut *mask));
    }
    0
}
