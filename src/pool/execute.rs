//! Waiting for a task's admission rather than its result.

use std::pin::Pin;
use std::task::{Context, Poll, ready};

use tokio::task::coop;

use super::join_handle::{JoinHandle, record_result};
use crate::error::{Error, ErrorKind};
use crate::task::Snapshot;
use crate::util::panic::drop_user_value;

/// The future of [`ThreadPool::execute`](crate::ThreadPool::execute): `Ok` once the task is admitted,
/// or has been discarded or run by a rejection policy.
///
/// # Cancel safety
///
/// Dropping it does not cancel the task, even in the wait queue. To give up on a task that has not
/// been admitted, use [`reserve`](crate::ThreadPool::reserve).
#[derive(Debug)]
#[must_use = "await `Execute` to observe rejection"]
pub struct Execute {
    /// `None` once the task is known to have been admitted.
    handle: Option<JoinHandle<()>>,
    /// A task that had a slot is still rejected if no thread can be spawned for it.
    is_rejected: bool,
}

impl Execute {
    #[inline]
    pub(super) fn new(handle: Option<JoinHandle<()>>, is_rejected: bool) -> Self {
        Self { handle, is_rejected }
    }
}

impl Future for Execute {
    type Output = Result<(), Error>;

    fn poll(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Self::Output> {
        let budget = ready!(coop::poll_proceed(cx));
        let is_ready = |state: Snapshot| state.is_admitted() || state.is_finished();
        if let Some(handle) = &mut self.handle
            && !handle.spin_until(cx, is_ready)
        {
            ready!(handle.poll_state(cx, is_ready));
        }
        budget.made_progress();
        record_result();
        let Some(mut handle) = self.handle.take() else { return Poll::Ready(Ok(())) };
        if handle.get_state().is_admitted() && !self.is_rejected {
            return Poll::Ready(Ok(()));
        }
        Poll::Ready(match handle.take_output() {
            Err(error) if !matches!(error.kind(), ErrorKind::Discarded | ErrorKind::Panicked) => {
                Err(error)
            }
            output => {
                drop_user_value(output);
                Ok(())
            }
        })
    }
}
