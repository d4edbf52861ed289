//! What a `BlockingReader` shares with its task.

use std::io::{self, Read, SeekFrom};
use std::mem;
use std::task::Poll;

use bytes::BytesMut;

use super::driver::Protocol;
use super::io_error::{self, StickyError, filter_interrupted};
use super::ring_buffer::{Chunk, INITIAL_LEN, RingBuffer};
use super::seek::{SeekRequest, SeekState};
use crate::pool::AdapterSubmitter;
use crate::{Error, current};

/// The end of file (`Ok`) or the error that follows the buffered bytes.
type End = Option<io::Result<()>>;

pub(super) struct ReadState<R> {
    buffer: RingBuffer,
    end: End,
    panic: Option<StickyError>,
    seek: SeekState<R>,
    /// Set by a read on the async side; cleared by an `end`, a seek or a drop.
    is_reading_ahead: bool,
    /// Doubles with each full read and restarts at a seek, so that random access reads little.
    max_read_len: usize,
}

impl<R> ReadState<R> {
    pub(super) fn new() -> Self {
        Self {
            buffer: RingBuffer::new(),
            end: None,
            panic: None,
            seek: SeekState::Idle,
            is_reading_ahead: false,
            max_read_len: INITIAL_LEN,
        }
    }

    pub(super) fn set_capacity(&mut self, capacity: usize) {
        self.buffer.set_capacity(capacity);
    }

    /// Replaces `chunk` with the next one, which is empty at the end of file.
    pub(super) fn poll_chunk(&mut self, chunk: &mut Chunk) -> Poll<io::Result<()>> {
        self.buffer.return_filled(mem::take(chunk));
        self.is_reading_ahead = self.end.is_none() && self.panic.is_none();
        if let Some(next) = self.buffer.borrow_filled() {
            *chunk = next;
            return Poll::Ready(Ok(()));
        }
        if let Some(end) = self.end.take() {
            return Poll::Ready(end);
        }
        io_error::check(&mut self.panic)?;
        Poll::Pending
    }

    /// Takes `chunk` back, so that the buffer holds every byte that has not been consumed.
    pub(super) fn stop_reading_ahead(&mut self, chunk: &mut Chunk) {
        self.buffer.return_filled(mem::take(chunk));
        self.is_reading_ahead = false;
    }

    pub(super) fn request_seek(&mut self, position: SeekFrom) -> io::Result<SeekState<R>>
    where
        R: io::Seek,
    {
        io_error::check(&mut self.panic)?;
        self.seek.request(position)
    }

    pub(super) fn poll_seek(&mut self) -> Poll<io::Result<u64>> {
        self.seek.poll_result()
    }

    /// Returns the buffered bytes, or the error that follows them.
    pub(super) fn take_buffered(&mut self) -> io::Result<RingBuffer> {
        self.end.take().transpose()?;
        io_error::check(&mut self.panic)?;
        Ok(mem::replace(&mut self.buffer, RingBuffer::new()))
    }
}

pub(super) enum Call<R> {
    Read(BytesMut),
    Seek { request: SeekRequest<R>, buffered_len: usize, end: End },
}

pub(super) enum Output {
    /// `result` is `None` if the read was interrupted.
    Read { region: BytesMut, result: Option<io::Result<usize>> },
    /// A seek that made the buffered bytes obsolete.
    Moved { position: u64 },
    /// A seek that failed, or only asked for the position.
    Unmoved { result: io::Result<u64>, end: End },
}

impl<R: Read + Send + 'static> Protocol for ReadState<R> {
    type Value = R;
    type Call = Call<R>;
    type Output = Output;

    fn has_work(&self) -> bool {
        self.seek.is_requested() || self.is_reading_ahead && !self.buffer.is_full()
    }

    fn needs_task(&self) -> bool {
        self.seek.is_requested() || self.is_reading_ahead && self.buffer.is_at_most_half_full()
    }

    fn start_call(&mut self, submitter: &AdapterSubmitter) -> Option<Call<R>> {
        if let Some(request) = self.seek.start() {
            let (buffered_len, end) = (self.buffer.len(), self.end.take());
            return Some(Call::Seek { request, buffered_len, end });
        }
        if !self.is_reading_ahead || submitter.is_closed() {
            return None;
        }
        self.buffer.borrow_free(self.max_read_len).map(Call::Read)
    }

    fn call(reader: &mut R, call: Call<R>, submitter: &AdapterSubmitter) -> Output {
        match call {
            Call::Read(mut region) => {
                let result = read(reader, &mut region, submitter);
                Output::Read { region, result }
            }
            Call::Seek { request, buffered_len, end } => {
                let is_query = request.position == SeekFrom::Current(0);
                match seek(reader, request, buffered_len as u64, submitter) {
                    Ok(position) if !is_query => Output::Moved { position },
                    result => Output::Unmoved { result, end },
                }
            }
        }
    }

    fn finish_call(&mut self, output: Output) -> bool {
        match output {
            Output::Read { region, result: Some(Ok(len @ 1..)) } => {
                self.max_read_len = self.max_read_len.max(2 * len);
                self.buffer.return_free(region, len);
            }
            Output::Read { region, result } => {
                self.buffer.return_free(region, 0);
                let Some(end) = result else { return false };
                (self.end, self.is_reading_ahead) = (Some(end.map(drop)), false);
            }
            Output::Moved { position } => {
                self.buffer.clear();
                (self.seek, self.max_read_len) = (SeekState::Finished(Ok(position)), INITIAL_LEN);
            }
            Output::Unmoved { result, end } => {
                (self.seek, self.end) = (SeekState::Finished(result), end);
            }
        }
        true
    }

    fn fail(&mut self, error: Error) {
        self.is_reading_ahead = false;
        let panic = self.panic.insert(StickyError::new(error.into()));
        if self.seek.is_in_progress() {
            self.seek = SeekState::Finished(Err(panic.report()));
        }
    }

    fn handle_rejection(&mut self, error: Error) -> Option<Error> {
        let is_read_waiting = mem::take(&mut self.is_reading_ahead) && self.buffer.len() == 0;
        if self.seek.is_requested() {
            self.seek = SeekState::Finished(Err(error.into()));
        } else if is_read_waiting {
            self.end = Some(Err(error.into()));
        } else {
            // The read that empties the buffer submits again, and gets its own error.
            return Some(error);
        }
        None
    }

    fn handle_drop(&mut self) -> bool {
        self.buffer.drop_free_regions();
        self.is_reading_ahead = false;
        true
    }
}

fn read(
    reader: &mut impl Read,
    buffer: &mut [u8],
    submitter: &AdapterSubmitter,
) -> Option<io::Result<usize>> {
    let result = reader.read(buffer).and_then(|len| {
        assert!(len <= buffer.len(), "read returned {len} for a {}-byte buffer", buffer.len());
        // A cancelled reader may stop early, which must not look like the end of file.
        let is_truncated = len == 0 && current::is_cancelled();
        if is_truncated { Err(submitter.create_shutdown_error().into()) } else { Ok(len) }
    });
    filter_interrupted(result, submitter)
}

/// Seeks `reader`, which is `buffered_len` bytes ahead of the async side's position.
fn seek<R>(
    reader: &mut R,
    mut request: SeekRequest<R>,
    buffered_len: u64,
    submitter: &AdapterSubmitter,
) -> io::Result<u64> {
    let create_error = || {
        let message = format!("position is negative after {buffered_len} bytes of read-ahead");
        io::Error::new(io::ErrorKind::InvalidInput, message)
    };
    if let SeekFrom::Current(offset) = &mut request.position {
        if *offset == 0 {
            let position = request.run(reader, submitter)?;
            return position.checked_sub(buffered_len).ok_or_else(create_error);
        }
        *offset = offset.checked_sub_unsigned(buffered_len).ok_or_else(create_error)?;
    }
    request.run(reader, submitter)
}
