//! Which workers are searching for a task, and which are parked.
//!
//! A searching worker checks the run queue before it runs a task, parks or exits. The protocol keeps
//! this true: if a task is queued, a worker is searching or none is parked.
//!
//! 1. A submitter pushes, then calls `notify_one`, which unparks a worker if none is searching.
//! 2. The last searching worker that takes a task repeats step 1 if more are queued, because its task
//!    may block.
//! 3. A worker that parks or exits repeats step 1 too, if the queue is not empty.
//!
//! An unparked worker counts as searching at once, but is *waking* until the OS runs it. That can take
//! tens of microseconds, so step 1 also unparks a second worker while the only searching one is waking.
//!
//! The submitter writes the queue and then reads `state`; the worker writes `state` and then reads the
//! queue. Each has a `SeqCst` fence in between, so at least one of them sees the other's write.

use std::collections::VecDeque;
use std::sync::Arc;

use crossbeam_utils::CachePadded;

use crate::util::parker::Parker;
use crate::util::sync::Mutex;
use crate::util::sync::atomic::Ordering::{AcqRel, Acquire, SeqCst};
use crate::util::sync::atomic::{AtomicU64, fence};

/// `state` holds three counts of this width. A pool has at most 2^20 threads.
const COUNT_BITS: u32 = 21;
const SEARCHING_ONE: u64 = 1;
const WAKING_ONE: u64 = 1 << COUNT_BITS;
const PARKED_ONE: u64 = 1 << (2 * COUNT_BITS);
/// Subtracting it turns a parked worker into a searching and waking one.
const UNPARK_ONE: u64 = PARKED_ONE - WAKING_ONE - SEARCHING_ONE;

/// Worker counts. The waking workers are among the searching ones.
pub(crate) struct IdleCounts {
    pub(crate) searching: usize,
    waking: usize,
    pub(crate) parked: usize,
}

impl IdleCounts {
    #[inline]
    fn unpack(state: u64) -> Self {
        let [searching, waking, parked] =
            [SEARCHING_ONE, WAKING_ONE, PARKED_ONE].map(|one| (state / one % WAKING_ONE) as usize);
        Self { searching, waking, parked }
    }

    /// Returns `Ok` if a worker must be unparked for a new task.
    #[inline]
    fn check_for_unpark(self) -> Result<(), Notified> {
        match (self.searching, self.waking, self.parked) {
            (0, _, 0) => Err(Notified::NoIdleWorker),
            (0, _, 1..) | (1, 1, 1..) => Ok(()),
            _ => Err(Notified::AlreadySearching),
        }
    }
}

#[derive(Default)]
pub(crate) struct Idle {
    /// Packed [`IdleCounts`]. The parked count changes only under the lock.
    state: CachePadded<AtomicU64>,
    /// A stack, so that a low task rate lets the other workers time out.
    parked: Mutex<VecDeque<Arc<Parker>>>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Notified {
    AlreadySearching,
    Unparked,
    NoIdleWorker,
}

impl Idle {
    #[inline]
    pub(crate) fn get_counts(&self) -> IdleCounts {
        IdleCounts::unpack(self.state.load(Acquire))
    }

    /// Unparks a worker, as a searching one, unless enough are already searching.
    #[inline]
    pub(crate) fn notify_one(&self) -> Notified {
        fence(SeqCst);
        self.get_counts().check_for_unpark().err().unwrap_or_else(|| self.unpark_newest())
    }

    fn unpark_newest(&self) -> Notified {
        let mut parked = self.parked.lock();
        if let Err(result) = self.get_counts().check_for_unpark() {
            return result;
        }
        self.state.fetch_sub(UNPARK_ONE, AcqRel);
        let parker = parked.pop_back().expect("the parked count equals the stack's length");
        drop(parked);
        parker.unpark();
        Notified::Unparked
    }

    /// Unparks up to `count` workers, as searching ones, even if others are searching.
    pub(crate) fn notify_many(&self, count: usize) {
        let mut parked = self.parked.lock();
        let remaining_count = parked.len().saturating_sub(count);
        let notified = parked.split_off(remaining_count);
        self.state.fetch_sub(UNPARK_ONE * notified.len() as u64, AcqRel);
        drop(parked);
        notified.iter().for_each(|parker| parker.unpark());
    }

    /// Records that an unparked worker is running.
    pub(crate) fn finish_waking(&self) {
        let previous = IdleCounts::unpack(self.state.fetch_sub(WAKING_ONE, AcqRel));
        debug_assert!(previous.waking > 0);
    }

    #[inline]
    pub(crate) fn start_searching(&self) {
        self.state.fetch_add(SEARCHING_ONE, AcqRel);
    }

    /// Returns `true` for the last searching worker, which must check the queue again.
    #[inline]
    pub(crate) fn stop_searching(&self) -> bool {
        let previous = IdleCounts::unpack(self.state.fetch_sub(SEARCHING_ONE, AcqRel));
        debug_assert!(previous.searching > previous.waking);
        fence(SeqCst);
        previous.searching == 1
    }

    /// The worker must check the queue again before it parks.
    pub(crate) fn transition_to_parked(&self, parker: &Arc<Parker>, is_searching: bool) {
        let mut parked = self.parked.lock();
        parked.push_back(parker.clone());
        self.state.fetch_add(PARKED_ONE - u64::from(is_searching), AcqRel);
        drop(parked);
        fence(SeqCst);
    }

    /// Makes a worker that timed out a searching one. Returns `false` if a notification has already
    /// done that: the worker must then consume it.
    pub(crate) fn cancel_park(&self, parker: &Arc<Parker>) -> bool {
        let mut parked = self.parked.lock();
        let Some(index) = parked.iter().position(|other| Arc::ptr_eq(other, parker)) else {
            return false;
        };
        parked.remove(index);
        self.state.fetch_sub(PARKED_ONE - SEARCHING_ONE, AcqRel);
        if parked.capacity() > 4 * parked.len() {
            parked.shrink_to_fit();
        }
        true
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::util::time::Timestamp;

    #[test]
    fn the_newest_parked_worker_is_notified_and_only_if_none_is_searching() {
        let (idle, parkers) = (Idle::default(), [(); 2].map(|()| Arc::new(Parker::default())));
        assert_eq!(idle.notify_one(), Notified::NoIdleWorker);
        parkers.iter().for_each(|parker| idle.transition_to_parked(parker, false));
        assert_eq!(idle.notify_one(), Notified::Unparked);
        idle.finish_waking();
        assert_eq!(idle.notify_one(), Notified::AlreadySearching);
        assert_eq!(
            parkers.each_ref().map(|parker| parker.park_until(Timestamp::MIN)),
            [false, true]
        );
        assert_eq!(parkers.each_ref().map(|parker| idle.cancel_park(parker)), [true, false]);
        assert_eq!([idle.stop_searching(), idle.stop_searching()], [false, true]);
        assert_eq!(idle.notify_one(), Notified::NoIdleWorker);
    }

    #[test]
    fn at_most_two_workers_are_unparked_before_either_runs() {
        let idle = Idle::default();
        (0..3).for_each(|_| idle.transition_to_parked(&Arc::default(), false));
        assert_eq!(
            [(); 3].map(|()| idle.notify_one()),
            [Notified::Unparked, Notified::Unparked, Notified::AlreadySearching]
        );
        let IdleCounts { searching, waking, parked } = idle.get_counts();
        assert_eq!([searching, waking, parked], [2, 2, 1]);
    }
}
