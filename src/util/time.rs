//! Real time, in one word.

use std::time::Duration;

use super::sync::atomic::{AtomicU64, Ordering::Relaxed};
use super::sync::{ClockReading, convert_to_nanos, read_clock};

/// Nanoseconds on the monotonic clock. [`Timestamp::MAX`] means "never".
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Timestamp(u64);

impl Timestamp {
    pub(crate) const MIN: Self = Self(0);
    pub(crate) const MAX: Self = Self(u64::MAX);

    #[inline]
    pub(crate) fn now() -> Self {
        LazyTimestamp::now().to_timestamp()
    }

    pub(crate) fn from_nanos(nanos: u64) -> Self {
        Self(nanos)
    }

    pub(crate) fn as_nanos(self) -> u64 {
        self.0
    }

    #[inline]
    pub(crate) fn saturating_add(self, duration: Duration) -> Self {
        Self(self.0.saturating_add(saturate_to_nanos(duration)))
    }

    #[inline]
    pub(crate) fn duration_since(self, earlier: Self) -> Duration {
        Duration::from_nanos(self.0.saturating_sub(earlier.0))
    }
}

/// A time that is seldom read. The conversion to a [`Timestamp`] costs as much as reading the clock.
#[derive(Clone, Copy)]
pub(crate) struct LazyTimestamp(ClockReading);

impl LazyTimestamp {
    #[inline]
    pub(crate) fn now() -> Self {
        Self(read_clock())
    }

    #[inline]
    pub(crate) fn to_timestamp(self) -> Timestamp {
        Timestamp(convert_to_nanos(self.0))
    }
}

#[inline]
fn saturate_to_nanos(duration: Duration) -> u64 {
    u64::try_from(duration.as_nanos()).unwrap_or(u64::MAX)
}

/// An optional timeout that is read without a lock. One too long to elapse reads as `None`.
pub(crate) struct AtomicTimeout(AtomicU64);

impl AtomicTimeout {
    pub(crate) fn new(timeout: Option<Duration>) -> Self {
        Self(AtomicU64::new(timeout.map_or(u64::MAX, saturate_to_nanos)))
    }

    #[inline]
    pub(crate) fn load(&self) -> Option<Duration> {
        let nanos = self.0.load(Relaxed);
        (nanos != u64::MAX).then(|| Duration::from_nanos(nanos))
    }

    pub(crate) fn store(&self, timeout: Option<Duration>) {
        self.0.store(timeout.map_or(u64::MAX, saturate_to_nanos), Relaxed);
    }
}
