//! The progress of one seek, for readers and writers.

use std::io::{self, Seek, SeekFrom};
use std::mem;
use std::task::Poll;

use super::io_error::filter_interrupted;
use crate::pool::AdapterSubmitter;

/// A seek, and the function that performs it: the task does not know that `V: Seek`.
pub(super) struct SeekRequest<V> {
    pub(super) position: SeekFrom,
    seek: fn(&mut V, SeekFrom) -> io::Result<u64>,
}

impl<V> SeekRequest<V> {
    pub(super) fn run(&self, value: &mut V, submitter: &AdapterSubmitter) -> io::Result<u64> {
        loop {
            if let Some(result) = filter_interrupted((self.seek)(value, self.position), submitter) {
                return result;
            }
        }
    }
}

pub(super) enum SeekState<V> {
    Idle,
    Requested(SeekRequest<V>),
    Running,
    Finished(io::Result<u64>),
}

impl<V> SeekState<V> {
    /// Returns the previous state, whose error must be dropped outside the driver's mutex.
    pub(super) fn request(&mut self, position: SeekFrom) -> io::Result<Self>
    where
        V: Seek,
    {
        if self.is_in_progress() {
            return Err(io::Error::other("a seek is in progress: call poll_complete first"));
        }
        Ok(mem::replace(self, Self::Requested(SeekRequest { position, seek: V::seek })))
    }

    pub(super) fn is_requested(&self) -> bool {
        matches!(self, Self::Requested(_))
    }

    #[inline]
    pub(super) fn is_in_progress(&self) -> bool {
        matches!(self, Self::Requested(_) | Self::Running)
    }

    pub(super) fn start(&mut self) -> Option<SeekRequest<V>> {
        match mem::replace(self, Self::Running) {
            Self::Requested(request) => return Some(request),
            other => *self = other,
        }
        None
    }

    /// Takes the result once the seek has finished. With no seek, `AsyncSeek` allows any position.
    pub(super) fn poll_result(&mut self) -> Poll<io::Result<u64>> {
        if self.is_in_progress() {
            return Poll::Pending;
        }
        match mem::replace(self, Self::Idle) {
            Self::Finished(result) => Poll::Ready(result),
            _ => Poll::Ready(Ok(0)),
        }
    }
}
