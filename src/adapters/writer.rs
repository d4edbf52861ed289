//! [`BlockingWriter`]: an async writer over a blocking one.

use std::fmt;
use std::future::poll_fn;
use std::io::{self, IoSlice, Seek, SeekFrom, Write};
use std::pin::Pin;
use std::task::{Context, Poll, ready};

use tokio::io::{AsyncSeek, AsyncWrite};

use super::driver::{Driver, poll_cooperatively};
use super::write_state::WriteState;
use crate::ThreadPool;

impl ThreadPool {
    /// Wraps a blocking `writer` in an async one, which buffers writes and makes them on this pool.
    ///
    /// ```
    /// # #[tokio::main] async fn main() -> std::io::Result<()> {
    /// # let pool = offramp::ThreadPool::io();
    /// use tokio::io::AsyncWriteExt;
    ///
    /// let mut writer = pool.writer(pool.submit(tempfile::tempfile).await??);
    /// writer.write_all(b"report").await?;
    /// writer.flush().await?;
    /// # Ok(()) }
    /// ```
    #[track_caller]
    pub fn writer<W: Write + Send + 'static>(&self, writer: W) -> BlockingWriter<W> {
        let driver = Driver::new(self.create_adapter_submitter(), WriteState::new(), writer);
        BlockingWriter { driver, is_seeking: false }
    }
}

/// An async writer over a blocking one, from [`ThreadPool::writer`].
///
/// A write is accepted while the buffer is below its [`capacity`](Self::capacity), and reaches `W`
/// without a flush, through `write` or `write_vectored`. The writer holds no thread while the buffer
/// is empty, and otherwise yields its thread between writes about every 10 ms. Its tasks wait for a
/// slot under every rejection policy and never expire. It keeps the pool open.
///
/// `flush` and `shutdown` both wait until every accepted byte is written and `W` is flushed.
/// Neither closes `W`: drop the writer, or use [`into_inner`](Self::into_inner).
///
/// It implements [`AsyncSeek`] if `W` implements [`Seek`]. A seek follows the accepted bytes, and
/// later writes wait for it. A seek that fails changes nothing.
///
/// # Errors
///
/// A write succeeds when it is buffered, so **only a flush confirms it**. After an error or a panic
/// in a write or flush of `W`, nothing more is written and every call fails with the same kind.
/// `Ok(0)` is `WriteZero`, and `Interrupted` is retried.
///
/// Once the pool is closed new writes fail, but the accepted bytes are still written and a flush
/// still works, on a temporary thread if necessary. [`shutdown_now`](ThreadPool::shutdown_now)
/// discards the unwritten bytes, and a flush fails if there were any.
///
/// # Cancel safety
///
/// A poll that returns `Pending` accepts nothing. A seek that has started takes effect even if its
/// future is dropped.
///
/// If the writer is dropped, a worker writes the accepted bytes, flushes and drops `W`, and logs an
/// error that no call has returned. The runtime's shutdown waits for that. If the pool is closed
/// and the buffer is empty, the flush and the drop may happen on the dropping thread.
///
/// # Examples
///
/// ```
/// # #[tokio::main] async fn main() -> std::io::Result<()> {
/// # let pool = offramp::ThreadPool::io();
/// use tokio::io::AsyncWriteExt;
///
/// let mut writer = pool.writer(std::io::Cursor::new([0; 4]));
/// writer.write_all(b"too long").await?;
/// assert_eq!(writer.flush().await.unwrap_err().kind(), std::io::ErrorKind::WriteZero);
/// # Ok(()) }
/// ```
#[must_use = "dropping a writer flushes and drops the wrapped writer"]
pub struct BlockingWriter<W> {
    driver: Driver<WriteState<W>, W>,
    /// A seek has started, and its result has not been taken.
    is_seeking: bool,
}

impl<W> BlockingWriter<W> {
    /// Limits the bytes that are accepted but not written. The default is 512 KiB; 0 means 1.
    ///
    /// The buffer grows on demand.
    ///
    /// ```
    /// # let pool = offramp::ThreadPool::io();
    /// let writer = pool.writer(std::io::sink()).capacity(64 << 10);
    /// ```
    pub fn capacity(self, bytes: usize) -> Self {
        self.driver.configure(|state| state.set_capacity(bytes));
        self
    }
}

impl<W: Write + Send + 'static> BlockingWriter<W> {
    /// Flushes, then returns the wrapped writer.
    ///
    /// ```
    /// # #[tokio::main] async fn main() -> std::io::Result<()> {
    /// # let pool = offramp::ThreadPool::io();
    /// use tokio::io::AsyncWriteExt;
    ///
    /// let mut writer = pool.writer(Vec::new());
    /// writer.write_all(b"report").await?;
    /// assert_eq!(writer.into_inner().await?, b"report");
    /// # Ok(()) }
    /// ```
    ///
    /// # Errors
    ///
    /// If the flush fails, or a seek whose future was dropped has failed since the last write.
    ///
    /// # Cancel safety
    ///
    /// Dropping the future drops the writer, so the accepted bytes are still written.
    pub async fn into_inner(mut self) -> io::Result<W> {
        poll_fn(|cx| self.poll_seek(cx)).await?;
        poll_fn(|cx| Pin::new(&mut self).poll_flush(cx)).await?;
        Ok(poll_fn(|cx| self.driver.poll_take_value(cx, WriteState::check_error)).await?.0)
    }

    fn poll_seek(&mut self, cx: &mut Context<'_>) -> Poll<io::Result<u64>> {
        let result = ready!(self.driver.poll(cx, WriteState::poll_seek));
        self.is_seeking = false;
        Poll::Ready(result)
    }

    #[inline]
    fn poll_accept(
        &mut self,
        cx: &mut Context<'_>,
        slices: &[IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        if self.is_seeking {
            let _abandoned_result = ready!(self.poll_seek(cx));
        }
        let submitter = self.driver.submitter();
        if submitter.is_closed() {
            self.driver.update(WriteState::check_error)?;
            return Poll::Ready(Err(submitter.create_shutdown_error().into()));
        }
        let len = ready!(self.driver.poll(cx, |state| state.poll_write(slices)))?;
        // If the pool closed meanwhile, it may have rejected the task for these bytes.
        if submitter.is_closed() {
            self.driver.update(WriteState::check_error)?;
        }
        Poll::Ready(Ok(len))
    }
}

impl<W: Write + Send + 'static> AsyncWrite for BlockingWriter<W> {
    #[inline]
    fn poll_write(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        self.poll_write_vectored(cx, &[IoSlice::new(bytes)])
    }

    #[inline]
    fn poll_write_vectored(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        slices: &[IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        poll_cooperatively(cx, |cx| self.get_mut().poll_accept(cx, slices))
    }

    fn is_write_vectored(&self) -> bool {
        true
    }

    fn poll_flush(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        poll_cooperatively(cx, |cx| self.driver.poll(cx, WriteState::poll_flush))
    }

    fn poll_shutdown(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        self.poll_flush(cx)
    }
}

impl<W: Write + Seek + Send + 'static> AsyncSeek for BlockingWriter<W> {
    fn start_seek(mut self: Pin<&mut Self>, position: SeekFrom) -> io::Result<()> {
        self.driver.update(|state| state.request_seek(position))?;
        self.is_seeking = true;
        Ok(())
    }

    fn poll_complete(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<u64>> {
        let this = self.get_mut();
        let result = ready!(poll_cooperatively(cx, |cx| this.poll_seek(cx)));
        Poll::Ready(this.driver.update(WriteState::check_error).and(result))
    }
}

impl<W> fmt::Debug for BlockingWriter<W> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.driver.format("BlockingWriter", f)
    }
}
