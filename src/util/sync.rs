//! Synchronization primitives: std's, a model checker's, or std's with counters.

#[cfg(not(offramp_loom))]
use std::cell::UnsafeCell as RawUnsafeCell;
use std::sync::PoisonError;
use std::time::Duration;

#[cfg(offramp_loom)]
use loom::cell::UnsafeCell as RawUnsafeCell;

pub(crate) use imp::*;

/// A mutex without poisoning: no user code can panic in a critical section and break an invariant.
#[derive(Debug, Default)]
pub(crate) struct Mutex<T>(RawMutex<T>);

impl<T> Mutex<T> {
    #[inline]
    pub(crate) fn new(value: T) -> Self {
        Self(RawMutex::new(value))
    }

    #[inline]
    pub(crate) fn lock(&self) -> MutexGuard<'_, T> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

/// A cell whose accesses loom checks for data races.
pub(crate) struct UnsafeCell<T: ?Sized>(RawUnsafeCell<T>);

impl<T> UnsafeCell<T> {
    #[inline(always)]
    pub(crate) fn new(value: T) -> Self {
        Self(RawUnsafeCell::new(value))
    }
}

#[allow(unsafe_code)]
impl<T: ?Sized> UnsafeCell<T> {
    /// # Safety
    ///
    /// Every other access happens before or after this call.
    #[inline(always)]
    pub(crate) unsafe fn with_mut<R>(&self, operation: impl FnOnce(&mut T) -> R) -> R {
        // SAFETY: the caller has exclusive access.
        let access = |pointer: *mut T| operation(unsafe { &mut *pointer });
        cfg_select! {
            offramp_loom => self.0.with_mut(access),
            _ => access(self.0.get()),
        }
    }
}

/// A condition variable for [`Mutex`]. Both waits can return spuriously.
#[derive(Debug, Default)]
pub(crate) struct Condvar(RawCondvar);

impl Condvar {
    pub(crate) fn wait<'a, T>(&self, guard: MutexGuard<'a, T>) -> MutexGuard<'a, T> {
        self.0.wait(guard).unwrap_or_else(PoisonError::into_inner)
    }

    pub(crate) fn wait_timeout<'a, T>(
        &self,
        guard: MutexGuard<'a, T>,
        timeout: Duration,
    ) -> MutexGuard<'a, T> {
        self.0.wait_timeout(guard, timeout).unwrap_or_else(PoisonError::into_inner).0
    }

    pub(crate) fn notify_all(&self) {
        self.0.notify_all();
    }
}

#[cfg(any(offramp_loom, offramp_shuttle))]
#[path = "sync_model.rs"]
mod imp;

#[cfg(offramp_counts)]
#[path = "sync_counting.rs"]
pub(crate) mod counting;

#[cfg(not(any(offramp_loom, offramp_shuttle)))]
mod imp {
    use std::sync::LazyLock;
    use std::time::Instant;

    pub(crate) use std::hint::spin_loop;
    pub(super) use std::sync::Condvar as RawCondvar;
    pub(crate) use std::sync::MutexGuard;
    #[cfg(not(offramp_counts))]
    pub(crate) use std::sync::{Mutex as RawMutex, atomic};
    pub(crate) use std::thread::{self, yield_now as yield_cpu};

    #[cfg(offramp_counts)]
    pub(crate) use super::counting::{RawMutex, atomic};

    /// Declares a thread-local with a constant initial value.
    macro_rules! const_thread_local {
        ($(#[$attribute:meta])* static $name:ident: $type:ty = $init:expr) => {
            std::thread_local!($(#[$attribute])* static $name: $type = const { $init });
        };
    }
    pub(crate) use const_thread_local;

    pub(crate) fn get_cpu_count() -> usize {
        thread::available_parallelism().map_or(1, usize::from)
    }

    static CLOCK_START: LazyLock<Instant> = LazyLock::new(Instant::now);

    pub(crate) type ClockReading = Instant;

    #[inline]
    pub(crate) fn read_clock() -> ClockReading {
        // `CLOCK_START` must precede every reading, or `convert_to_nanos` would saturate to 0.
        LazyLock::force(&CLOCK_START);
        Instant::now()
    }

    /// Returns the nanoseconds from the first reading to `reading`.
    #[inline]
    pub(crate) fn convert_to_nanos(reading: ClockReading) -> u64 {
        let elapsed = reading.duration_since(*CLOCK_START);
        elapsed.as_secs() * 1_000_000_000 + u64::from(elapsed.subsec_nanos())
    }
}
