//! [`BlockingReader`]: an async reader over a blocking one.

use std::fmt;
use std::future::poll_fn;
use std::io::{self, Read, Seek, SeekFrom};
use std::pin::Pin;
use std::task::{Context, Poll, ready};

use tokio::io::{AsyncBufRead, AsyncRead, AsyncSeek, ReadBuf};

use super::driver::{Driver, poll_cooperatively};
use super::read_state::ReadState;
use super::ring_buffer::Chunk;
use crate::ThreadPool;

impl ThreadPool {
    /// Wraps a blocking `reader` in an async one, which reads ahead on this pool.
    ///
    /// ```
    /// # #[tokio::main] async fn main() -> std::io::Result<()> {
    /// # let pool = offramp::ThreadPool::io();
    /// use tokio::io::AsyncBufReadExt;
    ///
    /// let file = pool.submit(|| std::fs::File::open("Cargo.toml")).await??;
    /// let mut lines = pool.reader(file).lines();
    /// assert_eq!(lines.next_line().await?.unwrap(), "[package]");
    /// # Ok(()) }
    /// ```
    #[track_caller]
    pub fn reader<R: Read + Send + 'static>(&self, reader: R) -> BlockingReader<R> {
        let driver = Driver::new(self.create_adapter_submitter(), ReadState::new(), reader);
        BlockingReader { driver, chunk: Chunk::default(), is_seeking: false }
    }
}

/// An async reader over a blocking one, from [`ThreadPool::reader`].
///
/// From its first poll it reads ahead, up to its [`capacity`](Self::capacity). It holds no thread
/// while that buffer is full, and otherwise yields its thread between reads about every 10 ms. Its
/// tasks wait for a slot under every rejection policy and never expire. It keeps the pool open.
///
/// It implements [`AsyncSeek`] if `R` implements [`Seek`]. Positions exclude the bytes read ahead.
/// A seek waits for the running read; one that fails changes nothing.
///
/// # Errors
///
/// The bytes that precede an error are delivered first, and `Interrupted` is retried. An I/O error
/// or the end of file is delivered once; the next read calls `R` again. After a panic in `R`, or
/// once the pool is closed, every read past the buffered bytes fails, with the [`io::Error`] that
/// [`Error`](crate::Error) converts to.
///
/// # Cancel safety
///
/// A poll that returns `Pending` consumes nothing. A seek that has started takes effect even if
/// its future is dropped.
///
/// Dropping the reader sets the [cancel flag](crate::current) of the running read, which then no
/// longer delays the runtime's shutdown. `R` is dropped on a worker, or on any thread if the pool
/// is closed.
///
/// # Examples
///
/// ```
/// # #[tokio::main] async fn main() -> std::io::Result<()> {
/// # let pool = offramp::ThreadPool::io();
/// use std::io::{Cursor, SeekFrom};
/// use tokio::io::{AsyncReadExt, AsyncSeekExt};
///
/// let mut reader = pool.reader(Cursor::new([1, 2, 3, 4]));
/// assert_eq!(reader.read_u8().await?, 1);
/// assert_eq!(reader.seek(SeekFrom::Current(2)).await?, 3);
/// assert_eq!(reader.read_u8().await?, 4);
/// # Ok(()) }
/// ```
#[must_use = "a reader does nothing unless polled"]
pub struct BlockingReader<R> {
    driver: Driver<ReadState<R>, R>,
    /// Borrowed from the buffer, so that most reads take no lock.
    chunk: Chunk,
    /// A seek has started, and its result has not been taken.
    is_seeking: bool,
}

impl<R> BlockingReader<R> {
    /// Limits the bytes that are read but not consumed. The default is 512 KiB; 0 means 1.
    ///
    /// The buffer grows on demand.
    ///
    /// ```
    /// # let pool = offramp::ThreadPool::io();
    /// let reader = pool.reader(std::io::repeat(0)).capacity(64 << 10);
    /// ```
    pub fn capacity(self, bytes: usize) -> Self {
        self.driver.configure(|state| state.set_capacity(bytes));
        self
    }
}

impl<R: Read + Send + 'static> BlockingReader<R> {
    /// Waits for the running read or seek, then returns the wrapped reader and the bytes that were
    /// read ahead but not consumed.
    ///
    /// ```
    /// # #[tokio::main] async fn main() -> std::io::Result<()> {
    /// # let pool = offramp::ThreadPool::io();
    /// use std::io::{Cursor, Read};
    /// use tokio::io::AsyncReadExt;
    ///
    /// let mut reader = pool.reader(Cursor::new("#body"));
    /// assert_eq!(reader.read_u8().await?, b'#');
    /// let (inner, buffered) = reader.into_parts().await?;
    /// let rest = Read::chain(buffered.as_slice(), inner);
    /// assert_eq!(std::io::read_to_string(rest)?, "body");
    /// # Ok(()) }
    /// ```
    ///
    /// # Errors
    ///
    /// If the wrapped reader panicked, or returned an error that has not been delivered.
    ///
    /// # Cancel safety
    ///
    /// Dropping the future drops the reader.
    pub async fn into_parts(mut self) -> io::Result<(R, Vec<u8>)> {
        self.driver.configure(|state| state.stop_reading_ahead(&mut self.chunk));
        poll_fn(|cx| self.poll_seek(cx)).await?;
        let (reader, buffered) =
            poll_fn(|cx| self.driver.poll_take_value(cx, ReadState::take_buffered)).await?;
        Ok((reader, buffered.to_vec()))
    }

    fn poll_seek(&mut self, cx: &mut Context<'_>) -> Poll<io::Result<u64>> {
        let result = ready!(self.driver.poll(cx, ReadState::poll_seek));
        self.is_seeking = false;
        Poll::Ready(result)
    }

    #[inline]
    fn poll_fill_chunk(&mut self, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        if !self.chunk.unconsumed().is_empty() {
            return Poll::Ready(Ok(()));
        }
        if self.is_seeking {
            let _abandoned_result = ready!(self.poll_seek(cx));
        }
        self.driver.poll(cx, |state| state.poll_chunk(&mut self.chunk))
    }
}

impl<R: Read + Send + 'static> AsyncBufRead for BlockingReader<R> {
    #[inline]
    fn poll_fill_buf(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<&[u8]>> {
        let this = self.get_mut();
        ready!(poll_cooperatively(cx, |cx| this.poll_fill_chunk(cx)))?;
        Poll::Ready(Ok(this.chunk.unconsumed()))
    }

    #[inline]
    fn consume(self: Pin<&mut Self>, amount: usize) {
        self.get_mut().chunk.consume(amount);
    }
}

impl<R: Read + Send + 'static> AsyncRead for BlockingReader<R> {
    #[inline]
    fn poll_read(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        // An empty read could not be told from the end of file, which it would consume.
        if buffer.remaining() > 0 {
            let available = ready!(self.as_mut().poll_fill_buf(cx))?;
            let len = available.len().min(buffer.remaining());
            buffer.put_slice(&available[..len]);
            self.consume(len);
        }
        Poll::Ready(Ok(()))
    }
}

impl<R: Read + Seek + Send + 'static> AsyncSeek for BlockingReader<R> {
    fn start_seek(self: Pin<&mut Self>, position: SeekFrom) -> io::Result<()> {
        let this = self.get_mut();
        this.driver.update(|state| {
            state.stop_reading_ahead(&mut this.chunk);
            state.request_seek(position)
        })?;
        this.is_seeking = true;
        Ok(())
    }

    fn poll_complete(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<u64>> {
        poll_cooperatively(cx, |cx| self.get_mut().poll_seek(cx))
    }
}

impl<R> fmt::Debug for BlockingReader<R> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.driver.format("BlockingReader", f)
    }
}
