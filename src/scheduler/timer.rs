//! The wake-up time of a thread that acts on deadlines.
//!
//! The thread disarms the timer and then reads the deadlines. A producer stores a deadline and then
//! arms the timer. Both lock the structure with the deadlines in between, so none is missed.

use std::time::Duration;

use crate::util::parker::Parker;
use crate::util::sync::atomic::Ordering::{AcqRel, Acquire, Release};
use crate::util::sync::atomic::{AtomicBool, AtomicU64};
use crate::util::time::Timestamp;

/// The least time between two ticks, so that one wake-up serves many deadlines.
const TIMER_SLACK: Duration = Duration::from_millis(1);

pub(crate) struct Timer {
    armed_deadline: AtomicU64,
    has_thread: AtomicBool,
    is_stopped: AtomicBool,
    parker: Parker,
}

impl Timer {
    pub(crate) fn new() -> Self {
        Self {
            armed_deadline: AtomicU64::new(u64::MAX),
            has_thread: AtomicBool::new(false),
            is_stopped: AtomicBool::new(false),
            parker: Parker::default(),
        }
    }

    /// Requests a tick by `deadline`. Returns `true` if the caller must spawn a thread that calls `run`.
    #[inline]
    #[must_use]
    pub(crate) fn arm(&self, deadline: Timestamp) -> bool {
        if self.armed_deadline.load(Acquire) <= deadline.as_nanos() {
            return false;
        }
        self.armed_deadline.fetch_min(deadline.as_nanos(), AcqRel);
        self.parker.unpark();
        !self.has_thread.swap(true, AcqRel)
    }

    /// Makes the next `arm` request a thread again.
    pub(crate) fn record_spawn_failure(&self) {
        self.has_thread.store(false, Release);
        self.armed_deadline.store(u64::MAX, Release);
    }

    /// Calls `tick` at each deadline, until `stop`. `tick` returns the next deadline.
    pub(crate) fn run(&self, mut tick: impl FnMut(Timestamp) -> Timestamp) {
        let mut earliest_tick = Timestamp::MIN;
        while !self.is_stopped.load(Acquire) {
            let deadline = Timestamp::from_nanos(self.armed_deadline.load(Acquire));
            if !self.parker.park_until(deadline.max(earliest_tick)) {
                self.armed_deadline.swap(u64::MAX, AcqRel);
                let now = Timestamp::now();
                self.armed_deadline.fetch_min(tick(now).as_nanos(), AcqRel);
                earliest_tick = now.saturating_add(TIMER_SLACK);
            }
        }
    }

    pub(crate) fn stop(&self) {
        self.is_stopped.store(true, Release);
        self.parker.unpark();
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn one_thread_is_requested_and_it_ticks_until_stopped() {
        let (timer, mut tick_count) = (Timer::new(), 0);
        assert!(!timer.arm(Timestamp::MAX) && timer.arm(Timestamp::from_nanos(2)));
        timer.record_spawn_failure();
        assert!(timer.arm(Timestamp::from_nanos(2)) && !timer.arm(Timestamp::from_nanos(1)));
        timer.run(|now| {
            tick_count += 1;
            (tick_count == 3).then(|| timer.stop());
            now
        });
        assert_eq!(tick_count, 3);
    }
}
