//! loom's or shuttle's primitives, and a simulated clock, since neither checker models time.
//!
//! The clock advances only in `spin_loop` and when a timed wait elapses.

use std::cell::Cell;
use std::ops::{Deref, DerefMut};
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::{LockResult, PoisonError};
use std::time::Duration;

#[cfg(offramp_loom)]
use loom as checker;
#[cfg(offramp_shuttle)]
use shuttle as checker;

pub(crate) use checker::sync::atomic;
pub(crate) use checker::{thread, thread_local as const_thread_local};

/// A wait of at least this never elapses, so a lost wake-up is a deadlock.
const MIN_INFINITE_TIMEOUT: Duration = Duration::from_secs(1);
/// Each spin reaches its timeout in a few iterations.
const SPIN_LOOP_NANOS: u64 = 10_000;

std::thread_local! {
    /// A model's threads are coroutines on one OS thread, so they share this. It is not reset between
    /// executions, and starts late enough that no subtraction saturates only in the first.
    static CLOCK_NANOS: Cell<u64> = const { Cell::new(1 << 40) };
}

pub(crate) fn get_cpu_count() -> usize {
    2
}

pub(crate) type ClockReading = u64;

pub(crate) fn read_clock() -> ClockReading {
    CLOCK_NANOS.get()
}

pub(crate) fn convert_to_nanos(reading: ClockReading) -> u64 {
    reading
}

pub(crate) fn spin_loop() {
    CLOCK_NANOS.set(read_clock() + SPIN_LOOP_NANOS);
}

/// Takes as long as if another thread ran: always under loom, and at random under shuttle.
pub(crate) fn yield_cpu() {
    #[cfg(offramp_loom)]
    let is_cpu_shared = true;
    #[cfg(offramp_shuttle)]
    let is_cpu_shared = shuttle::rand::Rng::gen_bool(&mut shuttle::rand::thread_rng(), 0.5);
    CLOCK_NANOS.set(read_clock() + u64::from(is_cpu_shared) * 3 * SPIN_LOOP_NANOS);
    thread::yield_now();
}

#[derive(Debug, Default)]
pub(super) struct RawMutex<T>(checker::sync::Mutex<T>);

/// Keeps its mutex, so that a timed wait can unlock and lock it.
pub(crate) struct MutexGuard<'a, T> {
    guard: checker::sync::MutexGuard<'a, T>,
    mutex: &'a RawMutex<T>,
}

impl<T> RawMutex<T> {
    pub(super) fn new(value: T) -> Self {
        Self(checker::sync::Mutex::new(value))
    }

    pub(super) fn lock(&self) -> LockResult<MutexGuard<'_, T>> {
        Ok(MutexGuard { guard: self.0.lock().unwrap_or_else(PoisonError::into_inner), mutex: self })
    }
}

impl<T> Deref for MutexGuard<'_, T> {
    type Target = T;

    fn deref(&self) -> &T {
        &self.guard
    }
}

impl<T> DerefMut for MutexGuard<'_, T> {
    fn deref_mut(&mut self) -> &mut T {
        &mut self.guard
    }
}

#[derive(Debug, Default)]
pub(super) struct RawCondvar {
    condvar: checker::sync::Condvar,
    /// A std atomic: it is not a scheduling point.
    notify_count: AtomicUsize,
}

impl RawCondvar {
    pub(super) fn wait<'a, T>(&self, guard: MutexGuard<'a, T>) -> LockResult<MutexGuard<'a, T>> {
        let MutexGuard { guard, mutex } = guard;
        let guard = self.condvar.wait(guard).unwrap_or_else(PoisonError::into_inner);
        Ok(MutexGuard { guard, mutex })
    }

    pub(super) fn wait_timeout<'a, T>(
        &self,
        guard: MutexGuard<'a, T>,
        timeout: Duration,
    ) -> LockResult<(MutexGuard<'a, T>, ())> {
        let guard = if timeout >= MIN_INFINITE_TIMEOUT {
            self.wait(guard)
        } else {
            let deadline = read_clock() + timeout.as_nanos() as u64;
            let (mutex, notify_count) = (guard.mutex, self.notify_count.load(Relaxed));
            let is_notified = || self.notify_count.load(Relaxed) != notify_count;
            drop(guard);
            // loom needs no delay: it tries a preemption at the `lock` below.
            #[cfg(offramp_shuttle)]
            delay_randomly(|| is_notified() || read_clock() >= deadline);
            let guard = mutex.lock();
            if !is_notified() {
                CLOCK_NANOS.set(deadline.max(read_clock()));
            }
            guard
        };
        Ok((guard.unwrap_or_else(PoisonError::into_inner), ()))
    }

    pub(super) fn notify_all(&self) {
        self.notify_count.fetch_add(1, Relaxed);
        self.condvar.notify_all();
    }
}

/// Lets other threads run for 0 to 127 steps, or until `is_done`.
#[cfg(offramp_shuttle)]
fn delay_randomly(is_done: impl Fn() -> bool) {
    use shuttle::rand::{Rng, thread_rng};

    let step_count = (1 << thread_rng().gen_range(0..8)) - 1;
    (0..step_count).take_while(|_| !is_done()).for_each(|_| thread::yield_now());
}
