//! std's primitives with counters, for `tests/counts.rs`.
//!
//! A write is contended if another thread made the previous write to that atomic, so that its cache
//! line must move. Reference counts and lock words are not counted.

use std::any::type_name;
use std::cell::Cell;
use std::sync::atomic::{AtomicU64, AtomicUsize, Ordering::Relaxed};
use std::sync::{LockResult, Mutex, MutexGuard};

/// The types behind the locks of one task or one worker. All others are pool-wide.
const LOCAL_LOCK_TYPES: [&str; 3] = ["CancelCallbacks", "Activity", "ParkState"];

static POOL_LOCK_COUNT: AtomicU64 = AtomicU64::new(0);
static CONTENDED_WRITE_COUNT: AtomicU64 = AtomicU64::new(0);

/// Returns and resets the counts of pool-wide lock acquisitions and of contended atomic writes.
pub fn take_operation_counts() -> [u64; 2] {
    [&POOL_LOCK_COUNT, &CONTENDED_WRITE_COUNT].map(|count| count.swap(0, Relaxed))
}

#[derive(Debug, Default)]
pub(crate) struct RawMutex<T>(Mutex<T>);

impl<T> RawMutex<T> {
    pub(crate) fn new(value: T) -> Self {
        Self(Mutex::new(value))
    }

    pub(crate) fn lock(&self) -> LockResult<MutexGuard<'_, T>> {
        if !LOCAL_LOCK_TYPES.iter().any(|name| type_name::<T>().contains(name)) {
            POOL_LOCK_COUNT.fetch_add(1, Relaxed);
        }
        self.0.lock()
    }
}

/// The thread that last wrote an atomic.
#[derive(Debug, Default)]
struct LastThread(AtomicUsize);

impl LastThread {
    /// Returns `true` if it was another thread.
    fn record_write(&self) -> bool {
        thread_local!(static MARKER: Cell<u8> = const { Cell::new(0) });
        let thread = MARKER.with(|marker| marker.as_ptr().addr());
        let previous = self.0.swap(thread, Relaxed);
        previous != 0 && previous != thread
    }
}

pub(crate) mod atomic {
    pub(crate) use std::sync::atomic::{Ordering, fence};

    use super::{CONTENDED_WRITE_COUNT, LastThread};

    macro_rules! define_atomics {
        ($($name:ident($value:ty)),*) => {$(
            #[derive(Debug, Default)]
            pub(crate) struct $name(std::sync::atomic::$name, LastThread);

            impl $name {
                #[allow(dead_code, reason = "some types are only created by `default`")]
                pub(crate) fn new(value: $value) -> Self {
                    Self(value.into(), LastThread::default())
                }

                pub(crate) fn load(&self, ordering: Ordering) -> $value {
                    self.0.load(ordering)
                }
            }

            /// Every method but `load` writes.
            impl std::ops::Deref for $name {
                type Target = std::sync::atomic::$name;

                fn deref(&self) -> &Self::Target {
                    if self.1.record_write() {
                        CONTENDED_WRITE_COUNT.fetch_add(1, Ordering::Relaxed);
                    }
                    &self.0
                }
            }
        )*};
    }

    define_atomics!(
        AtomicBool(bool),
        AtomicU8(u8),
        AtomicU16(u16),
        AtomicU64(u64),
        AtomicI64(i64),
        AtomicUsize(usize)
    );
}
