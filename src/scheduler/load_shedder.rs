//! Detects an overload from queue delay, in the manner of CoDel.
//!
//! A task is late once it is unstarted and older than the target. The pool becomes overloaded when some
//! task has been late throughout an interval. It recovers after an interval in which one was late for
//! less than half of the time. Recovering when the queue empties would oscillate, and recovering after
//! an interval without shedding might never happen.

use std::time::Duration;

use super::deadlines::Deadlines;
use crate::task::TaskRef;
use crate::util::sync::Mutex;
use crate::util::sync::atomic::{AtomicBool, Ordering::Relaxed};
use crate::util::time::{AtomicTimeout, Timestamp};

/// The length of an interval, in targets, as `Config::target_queue_delay` documents.
const INTERVAL_TARGETS: u32 = 20;

pub(crate) struct LoadShedder {
    target: AtomicTimeout,
    is_overloaded: AtomicBool,
    /// Keyed by the start of each task's queue delay.
    tasks: Deadlines<()>,
    phase: Mutex<Phase>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Phase {
    OnTime,
    Late { since: Timestamp },
    Overloaded { interval_start: Timestamp, last_sample: Timestamp, late_time: Duration },
}

impl Phase {
    /// `late_since` is when the oldest task became, or will become, late.
    fn advance(self, now: Timestamp, late_since: Timestamp, target: Duration) -> Self {
        let interval = target.saturating_mul(INTERVAL_TARGETS);
        let new_interval =
            Self::Overloaded { interval_start: now, last_sample: now, late_time: Duration::ZERO };
        match self {
            Self::Overloaded { interval_start, last_sample, mut late_time } => {
                if late_since <= now {
                    late_time += now.duration_since(last_sample);
                }
                let elapsed = now.duration_since(interval_start);
                if elapsed < interval {
                    Self::Overloaded { interval_start, last_sample: now, late_time }
                } else if late_time < elapsed / 2 {
                    Self::OnTime
                } else {
                    new_interval
                }
            }
            _ if late_since > now => Self::OnTime,
            Self::OnTime => Self::Late { since: now },
            Self::Late { since } if now.duration_since(since) >= interval => new_interval,
            late => late,
        }
    }
}

impl LoadShedder {
    pub(crate) fn new(target: Option<Duration>) -> Self {
        Self {
            target: AtomicTimeout::new(target),
            is_overloaded: AtomicBool::new(false),
            tasks: Deadlines::new(),
            phase: Mutex::new(Phase::OnTime),
        }
    }

    #[inline]
    pub(crate) fn get_target(&self) -> Option<Duration> {
        self.target.load()
    }

    /// Returns `true` if the target changed, which also ends an overload.
    pub(crate) fn set_target(&self, target: Option<Duration>) -> bool {
        let mut phase = self.phase.lock();
        let is_changed = self.get_target() != AtomicTimeout::new(target).load();
        if is_changed {
            *phase = Phase::OnTime;
            self.target.store(target);
            self.is_overloaded.store(false, Relaxed);
        }
        is_changed
    }

    pub(crate) fn tasks(&self) -> &Deadlines<()> {
        &self.tasks
    }

    pub(crate) fn is_overloaded(&self) -> bool {
        self.is_overloaded.load(Relaxed)
    }

    /// Returns the target and the latest delay start of a task that is shed at `now`, if overloaded.
    fn get_cutoff(&self, now: Timestamp) -> Option<(Duration, Timestamp)> {
        let target = self.get_target().filter(|_| self.is_overloaded())?;
        let cutoff = now.as_nanos().checked_sub(u64::try_from(2 * target.as_nanos()).ok()?)?;
        Some((target, Timestamp::from_nanos(cutoff)))
    }

    /// Returns the target if a task whose delay started at `delay_start` must be shed.
    pub(crate) fn check_delay(&self, delay_start: Timestamp, now: Timestamp) -> Option<Duration> {
        self.get_cutoff(now).filter(|&(_, cutoff)| delay_start <= cutoff).map(|(target, _)| target)
    }

    /// Pops a task that must be shed, with the target.
    pub(crate) fn pop_shed_task(&self, now: Timestamp) -> Option<(TaskRef, Duration)> {
        let (target, cutoff) = self.get_cutoff(now)?;
        Some((self.tasks.pop_until(cutoff).ok()?.0, target))
    }

    /// Samples the oldest task's delay, and returns when to sample again.
    pub(crate) fn sample(&self, now: Timestamp) -> Timestamp {
        let mut phase = self.phase.lock();
        let Some(target) = self.get_target() else { return Timestamp::MAX };
        let late_since = self.tasks.get_earliest_time().saturating_add(target);
        *phase = phase.advance(now, late_since, target);
        self.is_overloaded.store(matches!(*phase, Phase::Overloaded { .. }), Relaxed);
        if *phase == Phase::OnTime { late_since } else { now.saturating_add(target / 2) }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Samples once a target, and returns whether the pool is overloaded after each sample.
    fn run_samples(is_late: impl Fn(u64) -> bool, sample_count: u64) -> Vec<bool> {
        let mut phase = Phase::OnTime;
        let sample = |time| {
            let late_since = if is_late(time) { Timestamp::MIN } else { Timestamp::MAX };
            phase = phase.advance(Timestamp::from_nanos(time), late_since, Duration::from_nanos(1));
            matches!(phase, Phase::Overloaded { .. })
        };
        (0..sample_count).map(sample).collect()
    }

    #[test]
    fn an_overload_needs_a_late_task_throughout_an_interval() {
        assert_eq!(run_samples(|_| true, 99).iter().position(|&overloaded| overloaded), Some(20));
        assert!(!run_samples(|time| time % 20 != 0, 999).contains(&true));
    }

    #[test]
    fn an_overload_ends_after_an_interval_that_is_mostly_on_time() {
        assert!(!run_samples(|time| time <= 20 || time % 4 != 0, 999)[20..].contains(&false));
        let samples = run_samples(|time| time <= 20 || time % 4 == 0, 99);
        assert_eq!(samples.iter().rposition(|&overloaded| overloaded), Some(39));
    }
}
