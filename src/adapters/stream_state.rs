//! What a `BlockingStream` shares with its task.

use std::collections::VecDeque;
use std::ops::ControlFlow::{self, Break, Continue};
use std::task::Poll;
use std::{iter, mem};

use super::driver::Protocol;
use crate::pool::AdapterSubmitter;
use crate::{Error, current};

const DEFAULT_CAPACITY: usize = 1024;

pub(super) type BoxedIterator<T> = Box<dyn Iterator<Item = T> + Send>;
/// How a stream ends.
type End = Result<(), Error>;

pub(super) struct StreamState<T> {
    items: VecDeque<T>,
    /// The length of the async side's batch when it was taken. It counts towards `capacity`.
    batch_len: usize,
    capacity: usize,
    /// The iterator will not be called again.
    is_finished: bool,
    error: Option<Error>,
}

impl<T> StreamState<T> {
    pub(super) fn new() -> Self {
        let (items, capacity) = (VecDeque::new(), DEFAULT_CAPACITY);
        Self { items, batch_len: 0, capacity, is_finished: false, error: None }
    }

    pub(super) fn set_capacity(&mut self, capacity: usize) {
        self.capacity = capacity.max(1);
    }

    /// Refills `batch`, which is empty. It stays empty at the end of the stream.
    pub(super) fn poll_batch(&mut self, batch: &mut VecDeque<T>) -> Poll<Result<(), Error>> {
        // With at most half in the batch, the task resumes while the other half is consumed.
        let max_batch_len = self.capacity.div_ceil(2);
        if self.items.len() > max_batch_len {
            batch.extend(self.items.drain(..max_batch_len));
        } else {
            mem::swap(batch, &mut self.items);
        }
        self.batch_len = batch.len();
        if !batch.is_empty() {
            Poll::Ready(Ok(()))
        } else if self.is_finished {
            Poll::Ready(self.error.take().map_or(Ok(()), Err))
        } else {
            Poll::Pending
        }
    }

    /// Returns `true` if the last batch caught up with a task that is still producing.
    pub(super) fn is_batch_small(&self) -> bool {
        !self.is_finished && (1..self.capacity / 4).contains(&self.batch_len)
    }

    #[inline]
    fn count_buffered(&self) -> usize {
        self.items.len() + self.batch_len
    }
}

impl<T: Send + 'static> Protocol for StreamState<T> {
    type Value = BoxedIterator<T>;
    type Call = ();
    type Output = ControlFlow<End, T>;

    #[inline]
    fn has_work(&self) -> bool {
        !self.is_finished && self.count_buffered() < self.capacity
    }

    fn needs_task(&self) -> bool {
        !self.is_finished && self.count_buffered() <= self.capacity / 2
    }

    #[inline]
    fn start_call(&mut self, submitter: &AdapterSubmitter) -> Option<()> {
        (self.has_work() && !submitter.is_closed()).then_some(())
    }

    #[inline]
    fn call(iterator: &mut Self::Value, (): (), submitter: &AdapterSubmitter) -> Self::Output {
        if let Some(item) = iterator.next() {
            return Continue(item);
        }
        // A cancelled iterator may stop early, which must not look like the end of the data.
        let is_truncated = current::is_cancelled();
        // As after a `for` loop, the iterator's resources are released before the end is seen.
        drop(mem::replace(iterator, Box::new(iter::empty())));
        Break(if is_truncated { Err(submitter.create_shutdown_error()) } else { Ok(()) })
    }

    #[inline]
    fn finish_call(&mut self, output: Self::Output) -> bool {
        match output {
            Continue(item) => self.items.push_back(item),
            Break(end) => (self.is_finished, self.error) = (true, end.err()),
        }
        // The async side waits only while `items` is empty.
        self.items.len() <= 1
    }

    fn fail(&mut self, error: Error) {
        (self.is_finished, self.error) = (true, Some(error));
    }

    fn handle_rejection(&mut self, error: Error) -> Option<Error> {
        if self.is_finished {
            return Some(error);
        }
        self.fail(error);
        None
    }

    fn handle_drop(&mut self) -> bool {
        self.is_finished = true;
        true
    }

    fn is_finished(&self) -> bool {
        self.is_finished
    }
}
