//! The spin budget, for workers and callers alike. The pool is correct without it.
//!
//! Spinning spends the budget, and each success earns the CPU time of the wake-up that it saved.
//! So a thread spins only for as long as that uses less CPU time than parking would.

use std::mem;
use std::time::Duration;

use super::sync::{spin_loop, yield_cpu};
use super::time::Timestamp;

/// The CPU time of one park and one unpark.
const WAKE_COST: Duration = Duration::from_micros(10);
/// The budget stays within this many timeouts of zero, so that it follows a change of load.
const MAX_BALANCE_TIMEOUTS: i64 = 4;
/// The most CPU time that one poll is charged: for the rest of a longer one, another thread had the
/// CPU. A skipped spin earns as much, so that spinning is retried now and then.
const POLL_COST: Duration = if cfg!(any(offramp_loom, offramp_shuttle)) {
    Duration::from_micros(10)
} else {
    Duration::from_nanos(700)
};
/// If a poll takes this long and no other thread does its work meanwhile, it lost the CPU to a busy
/// thread for a whole time slice, which parking would have avoided.
const MIN_STALL_TIME: Duration = Duration::from_millis(2);
/// Spinning pauses for this many times the length of a stall, which bounds the time lost to stalls.
const STALL_PAUSE_FACTOR: u32 = 32;

pub(crate) struct SpinBudget {
    balance_nanos: i64,
    timeout: Duration,
    /// The spin time that is left before a yield offers this CPU to other threads.
    time_until_yield: Duration,
    /// The duration of the last poll, if it yielded.
    last_yield_time: Duration,
    /// The end of the pause after a stall.
    resume_time: Timestamp,
}

impl SpinBudget {
    /// A worker's timeout covers a caller's wake-up and its next submission.
    pub(crate) const fn for_worker() -> Self {
        Self::new(WAKE_COST.saturating_mul(3))
    }

    pub(super) const fn for_caller() -> Self {
        Self::new(WAKE_COST)
    }

    const fn new(timeout: Duration) -> Self {
        Self {
            balance_nanos: 0,
            timeout,
            time_until_yield: Duration::ZERO,
            last_yield_time: Duration::ZERO,
            resume_time: Timestamp::MIN,
        }
    }

    /// Returns `true`, once, if the last poll was a yield that outlasted a whole spin.
    pub(crate) fn take_slow_yield(&mut self) -> bool {
        mem::take(&mut self.last_yield_time) >= self.timeout
    }

    /// Returns `false`, and records a skipped spin, if the budget is spent.
    #[inline]
    pub(super) fn may_spin(&mut self) -> bool {
        let has_balance = self.balance_nanos > 0;
        if !has_balance {
            self.record_skip();
        }
        has_balance
    }

    /// Calls `poll`, with the time spent so far, until it returns `true` or the timeout is used up.
    /// Does not call it if the budget is spent. `get_progress_time` returns when another thread last
    /// did the work that this one waits to do.
    #[inline]
    pub(crate) fn spin(
        &mut self,
        may_yield: bool,
        poll: impl Fn(Duration) -> bool,
        get_progress_time: impl Fn() -> Timestamp,
    ) -> bool {
        if !self.may_spin() {
            return false;
        }
        let (mut poll_start, mut cost) = (Timestamp::now(), Duration::ZERO);
        while poll_start >= self.resume_time {
            let is_yield = may_yield && self.time_until_yield.is_zero();
            if is_yield {
                yield_cpu()
            } else {
                spin_loop()
            }
            let (is_ready, now) = (poll(cost), Timestamp::now());
            let poll_time = now.duration_since(mem::replace(&mut poll_start, now));
            self.record_poll(poll_time, is_yield);
            self.pause_after_stall(poll_time, now, &get_progress_time);
            cost += poll_time.min(POLL_COST);
            if is_ready || cost >= self.timeout {
                self.record_spin(cost, is_ready);
                return is_ready;
            }
        }
        false
    }

    #[inline]
    fn record_poll(&mut self, poll_time: Duration, is_yield: bool) {
        self.last_yield_time = if is_yield { poll_time } else { Duration::ZERO };
        self.time_until_yield = match is_yield {
            // Another thread ran. It may be the one that this thread waits for.
            true if poll_time > 2 * POLL_COST => Duration::ZERO,
            true => WAKE_COST / 4,
            false => self.time_until_yield.saturating_sub(poll_time),
        };
    }

    #[inline]
    fn pause_after_stall(
        &mut self,
        poll_time: Duration,
        now: Timestamp,
        get_progress_time: impl Fn() -> Timestamp,
    ) {
        if poll_time >= MIN_STALL_TIME && now.duration_since(get_progress_time()) >= MIN_STALL_TIME
        {
            self.resume_time = now.saturating_add(poll_time * STALL_PAUSE_FACTOR);
        }
    }

    fn record_skip(&mut self) {
        self.balance_nanos += to_nanos(POLL_COST);
        if self.balance_nanos > 0 {
            self.balance_nanos = self.get_max_balance() / 2;
        }
    }

    fn record_spin(&mut self, cost: Duration, is_success: bool) {
        let saved = if is_success { to_nanos(WAKE_COST) } else { 0 };
        let balance = self.balance_nanos + saved - to_nanos(cost);
        let max_balance = self.get_max_balance();
        self.balance_nanos = if balance > 0 { balance.min(max_balance) } else { -max_balance };
    }

    fn get_max_balance(&self) -> i64 {
        MAX_BALANCE_TIMEOUTS * to_nanos(self.timeout)
    }
}

fn to_nanos(duration: Duration) -> i64 {
    duration.as_nanos() as i64
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Returns how many of 10,000 waits spin, if each spin has this result.
    fn count_spins(cost: Duration, is_success: bool) -> usize {
        let mut budget = SpinBudget::for_worker();
        let mut wait = || {
            let is_spinning = budget.may_spin();
            if is_spinning {
                budget.record_spin(cost, is_success);
            }
            is_spinning
        };
        (0..10_000).filter(|_| wait()).count()
    }

    #[test]
    fn spinning_continues_while_it_is_cheaper_than_a_wake_up() {
        assert_eq!(count_spins(WAKE_COST / 2, true), 9_999);
    }

    #[test]
    fn spinning_that_fails_or_is_slower_than_a_wake_up_is_only_probed() {
        assert!((50..150).contains(&count_spins(WAKE_COST * 3, false)));
        assert!((50..400).contains(&count_spins(WAKE_COST * 2, true)));
    }

    #[test]
    fn a_long_poll_pauses_spinning_only_if_no_other_thread_made_progress() {
        let (mut budget, now) =
            (SpinBudget::for_worker(), Timestamp::now().saturating_add(MIN_STALL_TIME));
        budget.balance_nanos = budget.get_max_balance();
        budget.pause_after_stall(Duration::from_secs(60), now, || now);
        assert!(budget.spin(false, |_| true, Timestamp::now));
        budget.pause_after_stall(Duration::from_secs(60), now, || Timestamp::MIN);
        assert!(!budget.spin(false, |_| true, Timestamp::now));
    }

    #[test]
    fn a_worker_yields_at_each_poll_only_on_a_shared_cpu() {
        let mut budget = SpinBudget::for_worker();
        let mut is_yielding_after = |poll_time| {
            budget.record_poll(poll_time, budget.time_until_yield.is_zero());
            budget.time_until_yield.is_zero()
        };
        let poll_times = [POLL_COST * 3, POLL_COST, WAKE_COST / 8, WAKE_COST / 8];
        assert_eq!(poll_times.map(&mut is_yielding_after), [true, false, false, true]);
    }

    #[test]
    fn only_a_yield_as_long_as_the_timeout_is_slow_and_it_is_reported_once() {
        let mut budget = SpinBudget::for_worker();
        let polls = [(WAKE_COST, true), (budget.timeout, false), (budget.timeout, true)];
        let results = polls.map(|(poll_time, is_yield)| {
            budget.record_poll(poll_time, is_yield);
            budget.take_slow_yield()
        });
        assert_eq!((results, budget.take_slow_yield()), ([false, false, true], false));
    }
}
