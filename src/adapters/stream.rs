//! [`BlockingStream`]: a stream over a blocking iterator.

use std::collections::VecDeque;
use std::fmt;
use std::pin::Pin;
use std::task::{Context, Poll, ready};

use futures::stream::{FusedStream, Stream};

use super::driver::{Driver, poll_cooperatively};
use super::stream_state::{BoxedIterator, StreamState};
use crate::{Error, ThreadPool};

/// The items that cost one unit of tokio's cooperative budget. Each batch also costs one.
const ITEMS_PER_BUDGET_UNIT: usize = 16;

impl ThreadPool {
    /// Turns a blocking iterator into a stream, which produces items ahead on this pool.
    ///
    /// `into_iter` is called on this thread, and `next` on a worker.
    ///
    /// ```
    /// # #[tokio::main] async fn main() -> std::io::Result<()> {
    /// # let pool = offramp::ThreadPool::io();
    /// use futures::TryStreamExt;
    ///
    /// let mut entries = pool.stream(pool.submit(|| std::fs::read_dir("src")).await??);
    /// while let Some(entry) = entries.try_next().await? {
    ///     println!("{}", entry?.path().display());
    /// }
    /// # Ok(()) }
    /// ```
    #[track_caller]
    pub fn stream<I>(&self, items: I) -> BlockingStream<I::Item>
    where
        I: IntoIterator<IntoIter: Send + 'static, Item: Send + 'static>,
    {
        let iterator: BoxedIterator<_> = Box::new(items.into_iter());
        let driver = Driver::new(self.create_adapter_submitter(), StreamState::new(), iterator);
        BlockingStream {
            driver,
            batch: VecDeque::new(),
            small_batch_count: 0,
            is_terminated: false,
        }
    }
}

/// A stream over a blocking iterator, from [`ThreadPool::stream`].
///
/// From its first poll it produces items ahead, up to its [`capacity`](Self::capacity), and each is
/// available at once. It holds no thread while that buffer is full, and otherwise yields its thread
/// between items about every 10 ms. Its tasks wait for a slot under every rejection policy and
/// never expire. It keeps the pool open.
///
/// # Errors
///
/// If the iterator panics, or the pool is closed before the iterator ends, the stream yields the
/// buffered items, then one [`Error`], and then ends. An end with no error means that the data is
/// complete.
///
/// # Cancel safety
///
/// A poll that returns `Pending` consumes no item.
///
/// Dropping the stream sets the [cancel flag](crate::current) of the running `next`, which then no
/// longer delays the runtime's shutdown. The iterator is dropped on a worker, or on any thread if
/// the pool is closed.
///
/// # Examples
///
/// ```
/// # #[tokio::main] async fn main() {
/// # let pool = offramp::ThreadPool::io();
/// use futures::StreamExt;
///
/// let mut quotients = pool.stream([2, 0, 1].into_iter().map(|divisor| 10 / divisor));
/// assert_eq!(quotients.next().await.unwrap().unwrap(), 5);
/// assert!(quotients.next().await.unwrap().unwrap_err().is_panic());
/// assert!(quotients.next().await.is_none());
/// # }
/// ```
#[must_use = "a stream does nothing unless polled"]
pub struct BlockingStream<T> {
    driver: Driver<StreamState<T>, BoxedIterator<T>>,
    /// Taken from the shared buffer, so that most items take no lock.
    batch: VecDeque<T>,
    /// Consecutive small batches that were ready without waiting.
    small_batch_count: usize,
    is_terminated: bool,
}

impl<T> BlockingStream<T> {
    /// Limits the items that are produced but not consumed. The default is 1,024; 0 means 1.
    ///
    /// Lower it if the items are large. The buffer grows on demand.
    ///
    /// ```
    /// # let pool = offramp::ThreadPool::io();
    /// let pages = pool.stream((0..100).map(|_| vec![0_u8; 1 << 20])).capacity(4);
    /// ```
    pub fn capacity(self, items: usize) -> Self {
        self.driver.configure(|state| state.set_capacity(items));
        self
    }
}

impl<T: Send + 'static> BlockingStream<T> {
    fn poll_fill_batch(&mut self, cx: &mut Context<'_>) -> Poll<Result<(), Error>> {
        if !self.batch.is_empty() {
            return Poll::Ready(Ok(()));
        }
        // Taking items one by one as a fast iterator produces them is four times slower.
        if self.small_batch_count > 1 {
            self.driver.back_off(cx);
        }
        let result = ready!(self.driver.poll(cx, |state| {
            let poll = state.poll_batch(&mut self.batch);
            self.small_batch_count =
                if state.is_batch_small() { self.small_batch_count + 1 } else { 0 };
            poll
        }));
        self.is_terminated = self.batch.is_empty();
        Poll::Ready(result)
    }
}

impl<T: Send + 'static> Stream for BlockingStream<T> {
    type Item = Result<T, Error>;

    #[inline]
    fn poll_next(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Option<Self::Item>> {
        let this = self.get_mut();
        if this.batch.len().is_multiple_of(ITEMS_PER_BUDGET_UNIT) {
            ready!(poll_cooperatively(cx, |cx| this.poll_fill_batch(cx)))?;
        }
        Poll::Ready(this.batch.pop_front().map(Ok))
    }
}

impl<T: Send + 'static> FusedStream for BlockingStream<T> {
    fn is_terminated(&self) -> bool {
        self.is_terminated
    }
}

/// No item is ever pinned.
impl<T> Unpin for BlockingStream<T> {}

impl<T> fmt::Debug for BlockingStream<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.driver.format("BlockingStream", f)
    }
}
