//! The results of all of many tasks.

use std::pin::Pin;
use std::task::{Context, Poll};
use std::time::Duration;
use std::{fmt, mem};

use super::window::{Indexed, Target, Window};
use crate::error::Error;
use crate::pool::ThreadPool;

impl ThreadPool {
    /// Runs every task, and returns their results in input order. One failure cancels nothing.
    ///
    /// The batch starts at its first poll, and waits for capacity under every policy. It takes input
    /// only to refill its [window](InvokeAll::window): by default `max_threads` plus half the queue
    /// bound, up to 512. The pool's `queue_timeout` does not apply. Dropping it aborts its tasks.
    ///
    /// ```
    /// # #[tokio::main] async fn main() -> Result<(), offramp::Error> {
    /// # let pool = offramp::ThreadPool::cpu();
    /// let squares = pool.invoke_all((1..=3).map(|n| move || n * n)).await;
    /// assert_eq!(squares.into_iter().collect::<Result<Vec<_>, _>>()?, [1, 4, 9]);
    /// # Ok(()) }
    /// ```
    #[track_caller]
    pub fn invoke_all<I, T>(&self, tasks: I) -> InvokeAll<'static, I::IntoIter, T>
    where
        I: IntoIterator<Item: FnOnce() -> T + Send + 'static>,
        T: Send + 'static,
    {
        InvokeAll::new(Target::Pool(self.clone()), tasks.into_iter())
    }
}

/// The future of [`ThreadPool::invoke_all`].
#[must_use = "a batch starts at its first poll"]
pub struct InvokeAll<'a, I, T> {
    tasks: I,
    window: Window<'a, T>,
    results: Vec<Option<Result<T, Error>>>,
}

impl<'a, I, T: Send + 'static> InvokeAll<'a, I, T> {
    #[track_caller]
    pub(super) fn new(target: Target<'a>, tasks: I) -> Self {
        Self { tasks, window: Window::new(target), results: Vec::new() }
    }

    /// Ends `timeout` after the first poll, on tokio's timer, and aborts the unfinished tasks.
    /// Those that never started fail with `Expired`, and those still running with `TimedOut`.
    pub fn timeout(mut self, timeout: Duration) -> Self {
        self.window.set_timeout(timeout);
        self
    }

    /// Sets the most tasks that are unfinished or unread. 0 means 1.
    pub fn window(mut self, tasks: usize) -> Self {
        self.window.set_size(tasks);
        self
    }

    #[inline]
    fn store_result(&mut self, (index, result): Indexed<T>) {
        while self.results.len() < index {
            self.results.push(None);
        }
        match self.results.get_mut(index) {
            Some(stored) => *stored = Some(result),
            None => self.results.push(Some(result)),
        }
    }
}

impl<I, T> Unpin for InvokeAll<'_, I, T> {}

impl<I, T> Future for InvokeAll<'_, I, T>
where
    I: Iterator<Item: FnOnce() -> T + Send + 'static>,
    T: Send + 'static,
{
    type Output = Vec<Result<T, Error>>;

    fn poll(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Self::Output> {
        let this = self.get_mut();
        if this.window.poll_timeout(cx) {
            this.window.time_out().into_iter().for_each(|result| this.store_result(result));
        } else {
            while let Some(result) =
                std::task::ready!(this.window.poll_next(cx, |_| Poll::Ready(this.tasks.next())))
            {
                this.store_result(result);
            }
        }
        let stored = mem::take(&mut this.results).into_iter();
        let mut results: Vec<_> =
            stored.map(|result| result.expect("every submitted task has a result")).collect();
        if !this.window.is_input_ended() {
            results.extend(this.tasks.by_ref().map(|_| Err(this.window.create_expired_error())));
        }
        Poll::Ready(results)
    }
}

impl<I, T> fmt::Debug for InvokeAll<'_, I, T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("InvokeAll").finish_non_exhaustive()
    }
}
