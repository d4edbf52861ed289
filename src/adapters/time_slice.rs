//! The time for which an adapter's task keeps its thread.

use std::time::Duration;

use crate::util::time::Timestamp;

const DURATION: Duration = Duration::from_millis(10);
/// Reading the clock costs more than a trivial call, so it is read less often while consecutive
/// readings are at most this far apart.
const FAST_INTERVAL: Duration = Duration::from_micros(2);
/// The most calls per clock reading, and so the overrun if fast calls suddenly become slow.
const MAX_STRIDE: u32 = 16;

pub(super) struct TimeSlice {
    deadline: Timestamp,
    last_reading: Timestamp,
    stride: u32,
    calls_since_reading: u32,
}

impl TimeSlice {
    pub(super) fn start() -> Self {
        let now = Timestamp::now();
        let deadline = now.saturating_add(DURATION);
        Self { deadline, last_reading: now, stride: 1, calls_since_reading: 0 }
    }

    /// Counts one call, and returns `true` if the slice has elapsed.
    #[inline]
    pub(super) fn record_call(&mut self) -> bool {
        self.calls_since_reading += 1;
        if self.calls_since_reading < self.stride {
            return false;
        }
        let now = Timestamp::now();
        let is_fast = now.duration_since(self.last_reading) <= FAST_INTERVAL;
        self.stride = if is_fast { MAX_STRIDE.min(2 * self.stride) } else { 1 };
        (self.last_reading, self.calls_since_reading) = (now, 0);
        now >= self.deadline
    }
}
