//! Timeouts on tokio's timer.
//!
//! A paused clock does not auto-advance while a task runs, so there they also end in real time.

use std::pin::Pin;
use std::sync::mpsc::{self, RecvTimeoutError};
use std::task::Context;
use std::time::{Duration, Instant};

use futures::FutureExt;
use futures::channel::oneshot;
use tokio::task::coop;
use tokio::time::Sleep;

use super::clock::is_clock_paused;
use crate::util::thread_priority::run_at_normal_priority;

/// A real-time timer on a thread of its own, for use under a paused clock. Dropping it cancels it.
pub(crate) struct RealTimer {
    _cancel_sender: mpsc::Sender<()>,
}

impl RealTimer {
    /// Calls `on_tick` after each `period`, until it returns `false`.
    pub(crate) fn start(
        period: Duration,
        mut on_tick: impl FnMut() -> bool + Send + 'static,
    ) -> Self {
        let (sender, receiver) = mpsc::channel();
        let run = move || {
            while receiver.recv_timeout(period) == Err(RecvTimeoutError::Timeout) && on_tick() {}
        };
        // Without the thread, only tokio's timer applies.
        _ = run_at_normal_priority(|| {
            std::thread::Builder::new().name("offramp-timeout".into()).spawn(run)
        });
        Self { _cancel_sender: sender }
    }
}

/// A timeout that starts at its first poll. `Duration::MAX` never elapses, and needs no runtime.
pub(crate) struct Timeout {
    duration: Duration,
    sleep: Option<Pin<Box<Sleep>>>,
    real_time: Option<(Instant, RealTimer, oneshot::Receiver<()>)>,
}

impl Timeout {
    pub(crate) const fn new(duration: Duration) -> Self {
        Self { duration, sleep: None, real_time: None }
    }

    pub(crate) fn duration(&self) -> Duration {
        self.duration
    }

    /// Returns `true` if the timeout has elapsed, and otherwise registers the waker.
    pub(crate) fn poll_elapsed(&mut self, cx: &mut Context<'_>) -> bool {
        if self.duration == Duration::MAX {
            return false;
        }
        let sleep = self.sleep.get_or_insert_with(|| {
            self.real_time = is_clock_paused().then(|| {
                let (start, (sender, receiver)) = (Instant::now(), oneshot::channel());
                let mut sender = Some(sender);
                let timer = RealTimer::start(self.duration, move || sender.take().is_none());
                (start, timer, receiver)
            });
            Box::pin(tokio::time::sleep(self.duration))
        });
        if let Some((_, _, receiver)) = &mut self.real_time {
            _ = receiver.poll_unpin(cx);
        }
        // A busy batch uses up the cooperative budget.
        coop::unconstrained(sleep).poll_unpin(cx).is_ready() || self.is_elapsed()
    }

    /// Reads the clock, since tokio's timer does not fire during a poll.
    #[inline]
    pub(crate) fn is_elapsed(&self) -> bool {
        self.sleep.as_ref().is_some_and(|sleep| tokio::time::Instant::now() >= sleep.deadline())
            || self.real_time.as_ref().is_some_and(|(start, ..)| start.elapsed() >= self.duration)
    }
}
