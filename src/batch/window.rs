//! The loop under every batch: keep a window of tasks unfinished, and return their results.

use std::collections::VecDeque;
use std::pin::Pin;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use futures::stream::{FuturesUnordered, StreamExt};
use tokio::task::coop;

use super::executor::{Executor, get_executor_info, submit_as_job};
use crate::engine::SubmitOptions;
use crate::error::{Cause, Error};
use crate::pool::{JoinHandle, ThreadPool, submit_closure};
use crate::runtime::Timeout;
use crate::task::{Snapshot, TaskKind, TaskOptions};

pub(super) enum Target<'a> {
    Pool(ThreadPool),
    Other(Box<dyn Executor + 'a>),
}

/// A task and its index in the input. Dropping it aborts the task.
struct Item<T> {
    index: usize,
    handle: JoinHandle<T>,
}

pub(super) type Indexed<T> = (usize, Result<T, Error>);

impl<T> Future for Item<T> {
    type Output = Indexed<T>;

    fn poll(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Indexed<T>> {
        ready!(self.handle.poll_state(cx, Snapshot::is_finished));
        Poll::Ready((self.index, self.handle.take_output()))
    }
}

pub(super) struct Window<'a, T> {
    target: Target<'a>,
    options: TaskOptions,
    /// The most tasks whose results have not been returned.
    size: usize,
    is_ordered: bool,
    timeout: Timeout,
    submitted_count: usize,
    is_input_ended: bool,
    /// In input order. Tasks mostly finish in that order, so only the first is checked.
    unregistered: VecDeque<Item<T>>,
    /// The tasks that an unordered batch had to wait for, each with its own waker.
    registered: Option<FuturesUnordered<Item<T>>>,
}

impl<'a, T> Window<'a, T> {
    /// Returns an unordered window of the target's default size.
    #[track_caller]
    pub(super) fn new(target: Target<'a>) -> Self {
        let size = match &target {
            Target::Pool(pool) => pool.batch_window(),
            Target::Other(executor) => executor.batch_window(),
        };
        Self {
            target,
            options: TaskOptions::new(TaskKind::Batch),
            size: size.max(1),
            is_ordered: false,
            timeout: Timeout::new(Duration::MAX),
            submitted_count: 0,
            is_input_ended: false,
            unregistered: VecDeque::new(),
            registered: None,
        }
    }

    pub(super) fn size(&self) -> usize {
        self.size
    }

    pub(super) fn set_size(&mut self, size: usize) {
        self.size = size.max(1);
    }

    pub(super) fn is_ordered(&self) -> bool {
        self.is_ordered
    }

    pub(super) fn set_ordered(&mut self, is_ordered: bool) {
        self.is_ordered = is_ordered;
    }

    pub(super) fn set_timeout(&mut self, timeout: Duration) {
        self.timeout = Timeout::new(timeout);
    }

    pub(super) fn poll_timeout(&mut self, cx: &mut Context<'_>) -> bool {
        self.timeout.poll_elapsed(cx)
    }

    pub(super) fn end_input(&mut self) {
        self.is_input_ended = true;
    }

    pub(super) fn is_input_ended(&self) -> bool {
        self.is_input_ended
    }

    /// Fills the window from `input`, and returns the next result.
    #[inline]
    pub(super) fn poll_next<F>(
        &mut self,
        cx: &mut Context<'_>,
        mut input: impl FnMut(&mut Context<'_>) -> Poll<Option<F>>,
    ) -> Poll<Option<Indexed<T>>>
    where
        F: FnOnce() -> T + Send + 'static,
        T: Send + 'static,
    {
        let budget = ready!(coop::poll_proceed(cx));
        while !self.is_input_ended && self.len() < self.size {
            if self.timeout.is_elapsed() {
                cx.waker().wake_by_ref();
                return Poll::Pending;
            }
            match input(cx) {
                // An inline executor or a closed pool finishes a task at once. Its result may make the
                // rest of the input unnecessary.
                Poll::Ready(Some(task)) => {
                    if self.submit(task) && self.unregistered[0].handle.is_finished() {
                        break;
                    }
                }
                Poll::Ready(None) => self.is_input_ended = true,
                Poll::Pending => break,
            }
        }
        if self.len() == 0 {
            return if self.is_input_ended { Poll::Ready(None) } else { Poll::Pending };
        }
        let result = ready!(self.poll_result(cx));
        budget.made_progress();
        Poll::Ready(Some(result))
    }

    #[inline]
    fn len(&self) -> usize {
        self.unregistered.len() + self.registered.as_ref().map_or(0, FuturesUnordered::len)
    }

    /// Returns `true` if the task has already finished.
    #[inline]
    fn submit(&mut self, task: impl FnOnce() -> T + Send + 'static) -> bool
    where
        T: Send + 'static,
    {
        let handle = match &self.target {
            Target::Pool(pool) => {
                submit_closure(pool.shared(), &self.options, &SubmitOptions::DEFAULT, task)
            }
            Target::Other(executor) => submit_as_job(executor, &self.options, task),
        };
        let is_finished = handle.is_finished();
        self.unregistered
            .push_back(Item { index: self.submitted_count, handle: handle.abort_on_drop() });
        self.submitted_count += 1;
        is_finished
    }

    #[inline]
    fn poll_result(&mut self, cx: &mut Context<'_>) -> Poll<Indexed<T>> {
        if let Some(registered) = &mut self.registered
            && !registered.is_empty()
            && let Poll::Ready(Some(result)) = registered.poll_next_unpin(cx)
        {
            return Poll::Ready(result);
        }
        let Some(first) = self.unregistered.front_mut() else { return Poll::Pending };
        if first.handle.spin_until(cx, Snapshot::is_finished) || self.is_ordered {
            let result = ready!(Pin::new(first).poll(cx));
            self.unregistered.pop_front();
            return Poll::Ready(result);
        }
        let registered = self.registered.get_or_insert_default();
        registered.extend(self.unregistered.drain(..));
        registered.poll_next_unpin(cx).map(|result| result.expect("the set is not empty"))
    }

    /// Returns the error of an input item that was not submitted before the timeout.
    pub(super) fn create_expired_error(&self) -> Error {
        self.create_error(Cause::BatchTimeoutUnstarted(self.timeout.duration()), None)
    }

    pub(super) fn create_timed_out_error(&self) -> Error {
        self.create_error(Cause::BatchTimeoutRunning(self.timeout.duration()), None)
    }

    fn create_error(&self, cause: Cause, item: Option<&Item<T>>) -> Error {
        let pool = match &self.target {
            Target::Pool(pool) => pool.shared().info(),
            Target::Other(executor) => get_executor_info(executor),
        };
        Error::new(pool, cause, item.map(|item| item.handle.id()))
    }

    /// Aborts every task at the timeout, and returns its result. What an aborted task returns is not one.
    pub(super) fn time_out(&mut self) -> Vec<Indexed<T>> {
        let (timeout, items) = (self.timeout.duration(), self.abort_all());
        let get_result = |(mut item, was_unfinished): (Item<T>, bool)| {
            let result = match (
                was_unfinished,
                item.handle.is_finished().then(|| item.handle.take_output()),
            ) {
                (_, Some(Err(error))) if error.is_cancelled() => {
                    Err(self.create_error(Cause::BatchTimeoutUnstarted(timeout), Some(&item)))
                }
                (false, Some(result)) => result,
                (true, Some(Err(error))) if !error.is_panic() => Err(error),
                _ => Err(self.create_error(Cause::BatchTimeoutRunning(timeout), Some(&item))),
            };
            (item.index, result)
        };
        items.into_iter().map(get_result).collect()
    }

    /// Aborts the newest first, so that a worker that an abort frees starts no task that is next.
    /// Returns each task, and whether it was unfinished.
    fn abort_all(&mut self) -> Vec<(Item<T>, bool)> {
        let registered = self.registered.take().into_iter().flatten();
        let mut items: Vec<_> = self.unregistered.drain(..).chain(registered).collect();
        items.sort_unstable_by_key(|item| std::cmp::Reverse(item.index));
        let abort = |item: Item<T>| {
            let was_unfinished = !item.handle.is_finished();
            item.handle.abort();
            (item, was_unfinished)
        };
        items.into_iter().map(abort).collect()
    }

    pub(super) fn abort(&mut self) {
        self.end_input();
        self.abort_all();
    }
}

impl<T> Drop for Window<'_, T> {
    fn drop(&mut self) {
        self.abort();
    }
}
