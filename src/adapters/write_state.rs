//! What a `BlockingWriter` shares with its task.

use std::io::{self, IoSlice, SeekFrom, Write};
use std::task::Poll;

use super::driver::Protocol;
use super::io_error::{self, StickyError, filter_interrupted};
use super::ring_buffer::{Chunks, RingBuffer};
use super::seek::{SeekRequest, SeekState};
use crate::pool::AdapterSubmitter;
use crate::{Error, ErrorKind, current};

pub(super) struct WriteState<W> {
    buffer: RingBuffer,
    seek: SeekState<W>,
    /// Every accepted byte has been written and flushed. False at first: `W` may have a buffer.
    is_flushed: bool,
    is_flush_requested: bool,
    /// Once it is set, the buffer is empty and nothing is requested.
    error: Option<StickyError>,
}

impl<W> WriteState<W> {
    pub(super) fn new() -> Self {
        let (buffer, seek) = (RingBuffer::new(), SeekState::Idle);
        Self { buffer, seek, is_flushed: false, is_flush_requested: false, error: None }
    }

    pub(super) fn set_capacity(&mut self, capacity: usize) {
        self.buffer.set_capacity(capacity);
    }

    #[inline]
    pub(super) fn check_error(&mut self) -> io::Result<()> {
        io_error::check(&mut self.error)
    }

    /// Accepts as much of `slices` as fits.
    #[inline]
    pub(super) fn poll_write(&mut self, slices: &[IoSlice<'_>]) -> Poll<io::Result<usize>> {
        self.check_error()?;
        if self.buffer.is_full() && slices.iter().any(|slice| !slice.is_empty()) {
            return Poll::Pending;
        }
        let accepted_len = slices.iter().map(|slice| self.buffer.write(slice)).sum();
        self.is_flushed &= accepted_len == 0;
        Poll::Ready(Ok(accepted_len))
    }

    pub(super) fn poll_flush(&mut self) -> Poll<io::Result<()>> {
        self.check_error()?;
        self.is_flush_requested = !self.is_flushed;
        if self.is_flushed { Poll::Ready(Ok(())) } else { Poll::Pending }
    }

    pub(super) fn request_seek(&mut self, position: SeekFrom) -> io::Result<SeekState<W>>
    where
        W: io::Seek,
    {
        self.check_error()?;
        self.seek.request(position)
    }

    pub(super) fn poll_seek(&mut self) -> Poll<io::Result<u64>> {
        self.seek.poll_result()
    }

    fn has_write_or_seek(&self) -> bool {
        self.buffer.len() > 0 || self.seek.is_requested()
    }

    fn set_error(&mut self, error: StickyError) {
        self.buffer.clear();
        self.is_flush_requested = false;
        if self.seek.is_in_progress() {
            self.seek = SeekState::Idle;
        }
        self.error = Some(error);
    }
}

pub(super) enum Call<W> {
    Write(Chunks),
    Seek(SeekRequest<W>),
    Flush,
}

pub(super) enum Output {
    Written(Chunks),
    Sought(io::Result<u64>),
    Flushed,
    FlushInterrupted,
    Failed(StickyError),
}

impl<W: Write + Send + 'static> Protocol for WriteState<W> {
    type Value = W;
    type Call = Call<W>;
    type Output = Output;

    #[inline]
    fn has_work(&self) -> bool {
        self.has_write_or_seek() || self.is_flush_requested
    }

    fn start_call(&mut self, submitter: &AdapterSubmitter) -> Option<Call<W>> {
        if self.has_write_or_seek() && current::is_cancelled() {
            self.fail(submitter.create_shutdown_error());
        }
        // No byte is accepted during a seek, so the whole buffer precedes it.
        (self.buffer.borrow_filled_chunks().map(Call::Write))
            .or_else(|| self.seek.start().map(Call::Seek))
            .or_else(|| self.is_flush_requested.then_some(Call::Flush))
    }

    fn call(writer: &mut W, call: Call<W>, submitter: &AdapterSubmitter) -> Output {
        let result = match call {
            Call::Write(mut chunks) => {
                filter_interrupted(write(writer, &chunks), submitter).transpose().map(|len| {
                    chunks.consume(len.unwrap_or(0));
                    Output::Written(chunks)
                })
            }
            Call::Seek(request) => Ok(Output::Sought(request.run(writer, submitter))),
            Call::Flush => filter_interrupted(writer.flush(), submitter)
                .map_or(Ok(Output::FlushInterrupted), |result| result.map(|()| Output::Flushed)),
        };
        result.unwrap_or_else(|error| Output::Failed(StickyError::new(error)))
    }

    fn finish_call(&mut self, output: Output) -> bool {
        match output {
            Output::Written(chunks) => {
                let was_full = self.buffer.is_full();
                self.buffer.return_filled_chunks(chunks);
                return was_full;
            }
            Output::Sought(result) => self.seek = SeekState::Finished(result),
            // Bytes that were accepted during the flush need another.
            Output::Flushed if self.buffer.len() > 0 => return false,
            Output::Flushed => (self.is_flushed, self.is_flush_requested) = (true, false),
            Output::FlushInterrupted => return false,
            Output::Failed(error) => self.set_error(error),
        }
        true
    }

    fn fail(&mut self, error: Error) {
        self.set_error(StickyError::new(error.into()));
    }

    fn handle_rejection(&mut self, error: Error) -> Option<Error> {
        // An idle writer has no task when the pool closes, but its last flush must still happen.
        let can_flush = error.kind() == ErrorKind::ShutDown && !self.has_write_or_seek();
        if can_flush || !self.has_work() {
            return Some(error);
        }
        self.fail(error);
        None
    }

    fn handle_drop(&mut self) -> bool {
        self.buffer.drop_free_regions();
        self.is_flush_requested = !self.is_flushed && self.error.is_none();
        false
    }

    fn take_unreported_error(&mut self) -> Option<io::Error> {
        self.error.as_mut()?.take_unreported()
    }
}

fn write(writer: &mut impl Write, chunks: &Chunks) -> io::Result<usize> {
    let slices = chunks.to_io_slices();
    let offered_len: usize = slices.iter().map(|slice| slice.len()).sum();
    let len = match &slices[..] {
        [slice] => writer.write(slice)?,
        slices => writer.write_vectored(slices)?,
    };
    assert!(len <= offered_len, "write returned {len} for a {offered_len}-byte buffer");
    if len == 0 {
        let message = format!("write returned 0 for a {offered_len}-byte buffer");
        return Err(io::Error::new(io::ErrorKind::WriteZero, message));
    }
    Ok(len)
}
