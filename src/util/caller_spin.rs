//! Whether an async task spins for a result. That depends on how many others wait on its thread.

use std::mem;
use std::task::Waker;
use std::time::Duration;

use super::spin::SpinBudget;
use super::time::Timestamp;

/// More callers than this keep a thread from parking without any spin.
const MAX_CALLER_COUNT: usize = if cfg!(any(offramp_loom, offramp_shuttle)) { 2 } else { 16 };

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum WaitStrategy {
    /// The caller is probably the only one on this thread, so its spin delays no other.
    Spin,
    /// The caller wakes itself and returns `Pending`. By its next poll the other callers have run,
    /// and its task is the oldest, so its spin delays none of their results.
    YieldThenSpin,
    RegisterWaker,
}

/// The state of one thread. It identifies a caller by its waker's address.
pub(crate) struct CallerSpin {
    budget: SpinBudget,
    /// The caller that last had to wait.
    last_caller: usize,
    /// Distinct callers. A new one replaces the one at `oldest_index`.
    recent_callers: [usize; MAX_CALLER_COUNT],
    oldest_index: usize,
    /// The waits since one by a caller that was not among them.
    repeat_count: usize,
    /// A wait by another caller than the last adds one, and a wait by the same subtracts two. So one
    /// of many callers that waits twice in succession by chance does not count as alone.
    switch_score: usize,
    /// Limits a poll to one failed spin, however many futures it polls.
    has_progress: bool,
}

impl CallerSpin {
    pub(crate) const fn new() -> Self {
        Self {
            budget: SpinBudget::for_caller(),
            last_caller: 0,
            recent_callers: [0; MAX_CALLER_COUNT],
            oldest_index: 0,
            repeat_count: 0,
            switch_score: 0,
            has_progress: false,
        }
    }

    /// Records that the caller with `waker` must wait, and returns how.
    #[inline]
    pub(crate) fn select_strategy(&mut self, waker: &Waker) -> WaitStrategy {
        self.record_caller(waker.data().addr());
        if self.switch_score == 0 {
            WaitStrategy::Spin
        } else if self.repeat_count >= MAX_CALLER_COUNT
            && self.has_progress
            && self.budget.may_spin()
        {
            WaitStrategy::YieldThenSpin
        } else {
            WaitStrategy::RegisterWaker
        }
    }

    #[inline]
    fn record_caller(&mut self, address: usize) {
        self.repeat_count = self.repeat_count.saturating_add(1);
        if mem::replace(&mut self.last_caller, address) == address {
            self.switch_score = self.switch_score.saturating_sub(2);
            return;
        }
        self.switch_score = MAX_CALLER_COUNT.min(self.switch_score + 1);
        if !self.recent_callers.contains(&address) {
            self.recent_callers[self.oldest_index] = address;
            self.oldest_index = (self.oldest_index + 1) % MAX_CALLER_COUNT;
            self.repeat_count = 0;
        }
    }

    /// As [`SpinBudget::spin`]. It never yields its CPU, which other async tasks may need.
    #[inline]
    pub(crate) fn spin(&mut self, poll: impl Fn(Duration) -> bool) -> bool {
        self.has_progress = self.has_progress && self.budget.spin(false, poll, || Timestamp::MIN);
        self.has_progress
    }

    /// For a caller that cannot yield to the others.
    #[inline]
    pub(crate) fn spin_if_alone(&mut self, waker: &Waker, poll: impl Fn(Duration) -> bool) -> bool {
        self.select_strategy(waker) == WaitStrategy::Spin && self.spin(poll)
    }

    /// Records that a poll was ready, which allows the next spin.
    #[inline]
    pub(crate) fn record_progress(&mut self) {
        self.has_progress = true;
    }
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;

    use super::super::parker::Parker;
    use super::WaitStrategy::{RegisterWaker, Spin, YieldThenSpin};
    use super::*;

    fn create_wakers(count: usize) -> Vec<Waker> {
        (0..count).map(|_| Waker::from(Arc::new(Parker::default()))).collect()
    }

    /// Returns the state after each of `wakers` has waited many times, in rotation.
    fn create_after_waits(wakers: &[Waker]) -> CallerSpin {
        let mut spin = CallerSpin::new();
        spin.record_progress();
        for waker in wakers.iter().cycle().take(4 * MAX_CALLER_COUNT * wakers.len()) {
            spin.select_strategy(waker);
        }
        spin
    }

    #[test]
    fn the_strategy_depends_on_the_caller_count() {
        let strategies = [1, 2, MAX_CALLER_COUNT, MAX_CALLER_COUNT + 1].map(|caller_count| {
            let wakers = create_wakers(caller_count);
            create_after_waits(&wakers).select_strategy(&wakers[0])
        });
        assert_eq!(strategies, [Spin, YieldThenSpin, YieldThenSpin, RegisterWaker]);
    }

    #[test]
    fn one_of_many_callers_does_not_spin_after_a_few_waits_in_succession() {
        let wakers = create_wakers(4 * MAX_CALLER_COUNT);
        let mut spin = create_after_waits(&wakers);
        assert_eq!([(); 3].map(|()| spin.select_strategy(&wakers[0])), [RegisterWaker; 3]);
    }

    #[test]
    fn each_of_a_series_of_short_lived_callers_spins_from_its_second_wait() {
        let wakers = create_wakers(8 * MAX_CALLER_COUNT);
        let (concurrent, sequential) = wakers.split_at(4 * MAX_CALLER_COUNT);
        let mut spin = create_after_waits(concurrent);
        let wait_twice = |waker| [(); 2].map(|()| spin.select_strategy(waker));
        let strategies: Vec<_> = sequential.iter().map(wait_twice).collect();
        assert_eq!(strategies[MAX_CALLER_COUNT..], [[RegisterWaker, Spin]; 3 * MAX_CALLER_COUNT]);
    }

    #[test]
    fn a_new_caller_ends_the_yields_of_the_others() {
        let wakers = create_wakers(4);
        let mut spin = create_after_waits(&wakers[1..]);
        let strategies = [1, 0, 2].map(|index| spin.select_strategy(&wakers[index]));
        assert_eq!(strategies, [YieldThenSpin, RegisterWaker, RegisterWaker]);
    }

    #[test]
    fn a_failed_spin_ends_spins_and_yields_until_a_poll_is_ready() {
        let wakers = create_wakers(2);
        let mut spin = create_after_waits(&wakers);
        assert!(!spin.spin(|_| false));
        assert_eq!((spin.select_strategy(&wakers[0]), spin.spin(|_| true)), (RegisterWaker, false));
        spin.record_progress();
        assert_eq!(spin.select_strategy(&wakers[1]), YieldThenSpin);
    }
}
