//! Reserving a slot before creating its task.

use std::fmt;
use std::panic::Location;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, Waker, ready};
use std::time::Duration;

use tokio::task::coop;

use super::join_handle::JoinHandle;
use crate::engine::{Limit, LimitPermit, Shared, SlotRequest, SubmitMode, SubmitOptions};
use crate::error::{Cause, Error};
use crate::info::Priority;
use crate::task::{Claimed, TaskKind, TaskOptions};

/// What a `TaskBuilder` adds to a reservation.
struct PermitOptions {
    task_options: TaskOptions,
    queue_timeout: Option<Duration>,
    /// Becomes `limit_permit` at the first poll.
    limit: Option<Arc<Limit>>,
    limit_permit: Option<LimitPermit>,
}

/// The future of [`ThreadPool::reserve`](crate::ThreadPool::reserve). It joins the wait queue at its
/// first poll, and returns `ShutDown` if the pool closes first.
///
/// # Cancel safety
///
/// Dropping it releases its position, or the slot if that has just been granted.
#[must_use = "futures do nothing unless polled"]
pub struct Reserve {
    /// Moves to the permit.
    shared: Option<Arc<Shared>>,
    request: SlotRequest,
    options: Option<Box<PermitOptions>>,
}

impl Reserve {
    /// With `is_lease`, the pool may take back a slot that it granted but that has not been polled for.
    pub(crate) fn new(shared: Arc<Shared>, is_lease: bool) -> Self {
        Self { shared: Some(shared), request: SlotRequest::new(is_lease), options: None }
    }

    pub(super) fn with_options(
        shared: Arc<Shared>,
        task_options: TaskOptions,
        options: SubmitOptions,
    ) -> Self {
        let (queue_timeout, limit) = (options.queue_timeout, options.limit.map(|(limit, _)| limit));
        let mut reserve = Self::new(shared, false);
        reserve.options = Some(Box::new(PermitOptions {
            task_options,
            queue_timeout,
            limit,
            limit_permit: None,
        }));
        reserve
    }

    /// Polls without using the cooperative budget.
    pub(crate) fn poll_permit(&mut self, waker: &Waker) -> Poll<Result<Permit, Error>> {
        let shared = self.shared.as_ref().expect("`Reserve` polled after completion");
        let mut priority = Priority::Normal;
        if let Some(options) = &mut self.options {
            if let Some(limit) = options.limit.take() {
                options.limit_permit = LimitPermit::request(&limit);
                if options.limit_permit.is_none() {
                    return Poll::Ready(Err(shared.create_error(Cause::ShutDown)));
                }
            }
            ready!(
                options
                    .limit_permit
                    .as_ref()
                    .map_or(Poll::Ready(()), |limit| limit.poll_granted(waker))
            );
            priority = options.task_options.priority;
        }
        ready!(self.request.poll(shared, priority, waker))
            .map_err(|cause| shared.create_error(cause))?;
        Poll::Ready(Ok(Permit { shared: self.shared.take(), options: self.options.take() }))
    }
}

impl Future for Reserve {
    type Output = Result<Permit, Error>;

    fn poll(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Self::Output> {
        let budget = ready!(coop::poll_proceed(cx));
        let result = ready!(self.poll_permit(cx.waker()));
        budget.made_progress();
        Poll::Ready(result)
    }
}

impl Drop for Reserve {
    fn drop(&mut self) {
        if let Some(shared) = &self.shared {
            self.request.cancel(shared);
        }
    }
}

impl fmt::Debug for Reserve {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Reserve")
            .field("pool", &self.shared.as_ref().map(|s| s.name()))
            .finish_non_exhaustive()
    }
}

/// A slot in a pool, from [`ThreadPool::reserve`](crate::ThreadPool::reserve). Dropping it releases
/// the slot. It does not keep the pool open: shutdown revokes it.
///
/// ```
/// # #[tokio::main] async fn main() -> Result<(), offramp::Error> {
/// # let pool = offramp::ThreadPool::cpu();
/// let permit = pool.reserve().await?;
/// let payload = vec![1u8; 1 << 20];
/// assert_eq!(permit.submit(move || payload.len()).await?, 1 << 20);
/// # Ok(()) }
/// ```
#[must_use = "dropping a `Permit` releases its slot"]
pub struct Permit {
    /// `None` once the slot has been used.
    shared: Option<Arc<Shared>>,
    options: Option<Box<PermitOptions>>,
}

impl Permit {
    pub(super) fn try_acquire(shared: &Arc<Shared>) -> Result<Self, Error> {
        shared.try_acquire_permit().map_err(|cause| shared.create_error(cause))?;
        Ok(Self { shared: Some(shared.clone()), options: None })
    }

    /// As [`ThreadPool::submit`](crate::ThreadPool::submit), but never `Full`.
    #[inline(always)]
    #[track_caller]
    pub fn submit<F, T>(self, task: F) -> JoinHandle<T>
    where
        F: FnOnce() -> T + Send + 'static,
        T: Send + 'static,
    {
        self.submit_from(Location::caller(), task)
    }

    #[inline(always)]
    pub(crate) fn submit_from<T: Send + 'static>(
        mut self,
        location: &'static Location<'static>,
        closure: impl FnOnce() -> T + Send + 'static,
    ) -> JoinHandle<T> {
        let (mut task_options, queue_timeout, limit_permit) = match self.options.take() {
            Some(options) => (options.task_options, options.queue_timeout, options.limit_permit),
            None => (TaskOptions::new(TaskKind::Submit), None, None),
        };
        task_options.location = location;
        let shared = self.shared.take().expect("a permit has its pool until it is consumed");
        let (mut task, output) =
            Claimed::allocate(closure, &task_options, shared.get_submit_context());
        let (mode, limit) = match limit_permit.map(|permit| permit.redeem(&mut task)) {
            Some(None) => (SubmitMode::RevokedPermit, None),
            limit => (SubmitMode::Permit, limit.flatten()),
        };
        let options = SubmitOptions { mode, queue_timeout, ..SubmitOptions::DEFAULT };
        let submission = shared.submit_task(task, output.task(), &options);
        limit.inspect(|limit| limit.wake_joiners());
        JoinHandle::new(output, shared.finish_submission(submission))
    }
}

impl Drop for Permit {
    fn drop(&mut self) {
        if let Some(shared) = &self.shared {
            shared.release_permit();
        }
    }
}

impl fmt::Debug for Permit {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Permit").field("pool", &self.shared.as_ref().map(|s| s.name())).finish()
    }
}
