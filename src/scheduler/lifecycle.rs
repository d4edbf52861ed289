//! The run state, and the futures that wait for termination.

use std::mem::{self, DropGuard};
use std::task::{Context, Poll, Waker};

use slab::Slab;

use crate::stats::PoolState;
use crate::util::sync::Mutex;
use crate::util::sync::atomic::AtomicU8;
use crate::util::sync::atomic::Ordering::{AcqRel, Acquire};

const STATES: [PoolState; 5] = {
    use PoolState::*;
    [Running, Shutdown, Stop, Tidying, Terminated]
};

#[derive(Default)]
pub(crate) struct Lifecycle {
    state: AtomicU8,
    termination_waiters: Mutex<Slab<Waker>>,
}

impl Lifecycle {
    #[inline]
    pub(crate) fn get_state(&self) -> PoolState {
        STATES[usize::from(self.state.load(Acquire))]
    }

    #[inline]
    pub(crate) fn is_closed(&self) -> bool {
        self.state.load(Acquire) != PoolState::Running as u8
    }

    #[inline]
    pub(crate) fn is_stopped(&self) -> bool {
        self.state.load(Acquire) >= PoolState::Stop as u8
    }

    /// Returns the previous state, and keeps it if it is later than `state`.
    pub(crate) fn advance(&self, state: PoolState) -> PoolState {
        STATES[usize::from(self.state.fetch_max(state as u8, AcqRel))]
    }

    /// Returns the wakers to call. The state must be `Terminated`.
    pub(crate) fn take_termination_waiters(&self) -> impl Iterator<Item = Waker> + use<> {
        debug_assert_eq!(self.get_state(), PoolState::Terminated);
        mem::take(&mut *self.termination_waiters.lock()).into_iter().map(|(_, waker)| waker)
    }

    pub(crate) async fn wait_for_termination(&self) {
        let unregister = |key| {
            let waker = self.termination_waiters.lock().try_remove(key);
            drop(waker);
        };
        let mut registration = None;
        let poll = |cx: &mut Context<'_>| {
            registration = None;
            let waker = cx.waker().clone();
            let mut waiters = self.termination_waiters.lock();
            if self.get_state() == PoolState::Terminated {
                return Poll::Ready(());
            }
            registration = Some(DropGuard::new(waiters.insert(waker), unregister));
            Poll::Pending
        };
        std::future::poll_fn(poll).await;
    }
}

#[cfg(test)]
mod tests {
    use futures::FutureExt;

    use super::*;

    #[test]
    fn states_only_advance_and_a_dropped_waiter_is_unregistered() {
        let lifecycle = Lifecycle::default();
        let states = [PoolState::Stop, PoolState::Shutdown, PoolState::Stop];
        assert_eq!(
            states.map(|state| lifecycle.advance(state)),
            [PoolState::Running, PoolState::Stop, PoolState::Stop]
        );
        assert_eq!(lifecycle.wait_for_termination().now_or_never(), None);
        lifecycle.advance(PoolState::Terminated);
        assert_eq!(lifecycle.take_termination_waiters().count(), 0);
        assert_eq!(lifecycle.wait_for_termination().now_or_never(), Some(()));
    }
}
