//! A stream through the pool.

use std::collections::VecDeque;
use std::fmt;
use std::pin::Pin;
use std::task::{Context, Poll, ready};

use futures::Stream;
use pin_project::pin_project;

use super::arc_cache::{ArcCache, WithArc};
use super::executor::Executor;
use super::window::{Target, Window};
use crate::error::{Error, ErrorKind};
use crate::pool::ThreadPool;

impl ThreadPool {
    /// Calls `function` on the pool for each item, and yields the results in input order.
    ///
    /// It starts at its first poll, waits for capacity under every policy, and keeps only a
    /// [`window`](Map::window) of items, so the input may be infinite. If the pool shuts down first,
    /// the last item is one `ShutDown` error. Dropping the stream aborts its unfinished tasks.
    ///
    /// ```
    /// # #[tokio::main] async fn main() -> Result<(), offramp::Error> {
    /// # let pool = offramp::ThreadPool::cpu();
    /// use futures::{TryStreamExt, stream};
    ///
    /// let lengths = pool.map(stream::iter(["a", "bb", "ccc"]), str::len);
    /// assert_eq!(lengths.try_collect::<Vec<_>>().await?, [1, 2, 3]);
    /// # Ok(()) }
    /// ```
    #[track_caller]
    pub fn map<S, F, T>(&self, items: S, function: F) -> Map<S, F, T>
    where
        S: Stream<Item: Send + 'static>,
        F: Fn(S::Item) -> T + Send + Sync + 'static,
        T: Send + 'static,
    {
        let mut window = Window::new(Target::Pool(self.clone()));
        window.set_size(2 * self.parallelism());
        window.set_ordered(true);
        Map {
            items,
            function: ArcCache::new(function),
            window,
            shutdown_errors: VecDeque::new(),
            deferred_result: None,
        }
    }
}

/// The stream of [`ThreadPool::map`].
#[pin_project]
#[must_use = "a batch starts at its first poll"]
pub struct Map<S, F, T> {
    #[pin]
    items: S,
    function: ArcCache<F>,
    window: Window<'static, WithArc<T, F>>,
    /// `ShutDown` errors, deferred so that they can be yielded as one, last.
    shutdown_errors: VecDeque<Error>,
    /// A result that came after them. In input order, it is yielded after them.
    deferred_result: Option<Result<T, Error>>,
}

impl<S, F, T> Map<S, F, T> {
    /// Sets the most items in flight or unread. The default is twice `max_threads`, and 0 means 1.
    pub fn window(mut self, items: usize) -> Self {
        self.window.set_size(items);
        self
    }

    /// Yields results as they come, so that a slow item delays no other.
    pub fn unordered(mut self) -> Self {
        self.window.set_ordered(false);
        self
    }
}

impl<S, F, T> Stream for Map<S, F, T>
where
    S: Stream<Item: Send + 'static>,
    F: Fn(S::Item) -> T + Send + Sync + 'static,
    T: Send + 'static,
{
    type Item = Result<T, Error>;

    #[inline]
    fn poll_next(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Option<Self::Item>> {
        let mut this = self.project();
        while this.deferred_result.is_none() {
            let input = |cx: &mut Context<'_>| {
                let item = ready!(this.items.as_mut().poll_next(cx));
                Poll::Ready(
                    item.map(|item| this.function.bind_task(move |function| function(item))),
                )
            };
            let next = ready!(this.window.poll_next(cx, input));
            match next.map(|(_, result)| result.map(|value| this.function.recycle(value))) {
                Some(Err(error)) if error.kind() == ErrorKind::ShutDown => {
                    this.window.end_input();
                    this.shutdown_errors.push_back(error);
                }
                Some(result) if this.shutdown_errors.is_empty() || !this.window.is_ordered() => {
                    return Poll::Ready(Some(result));
                }
                Some(result) => *this.deferred_result = Some(result),
                None => return Poll::Ready(this.shutdown_errors.drain(..).next().map(Err)),
            }
        }
        let mut next = this.shutdown_errors.pop_front().map(Err);
        if next.is_none() {
            next = this.deferred_result.take();
        }
        Poll::Ready(next)
    }
}

impl<S, F, T> fmt::Debug for Map<S, F, T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Map")
            .field("window", &self.window.size())
            .field("ordered", &self.window.is_ordered())
            .finish_non_exhaustive()
    }
}
