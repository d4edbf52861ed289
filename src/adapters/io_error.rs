//! I/O errors that are retried or repeated.

use std::io;

use crate::current;
use crate::pool::AdapterSubmitter;

/// Returns `None` if the call was interrupted and must be retried. A cancelled task does not
/// retry, because the wrapped value may be reporting the cancellation.
pub(super) fn filter_interrupted<T>(
    result: io::Result<T>,
    submitter: &AdapterSubmitter,
) -> Option<io::Result<T>> {
    match result {
        Err(error) if error.kind() == io::ErrorKind::Interrupted => {
            current::is_cancelled().then(|| Err(submitter.create_shutdown_error().into()))
        }
        result => Some(result),
    }
}

/// An error that every later call repeats.
pub(super) struct StickyError {
    /// `None` once it has been reported.
    original: Option<io::Error>,
    kind: io::ErrorKind,
    message: String,
}

impl StickyError {
    /// Formats `error`, which runs user code unless the error is the pool's.
    pub(super) fn new(error: io::Error) -> Self {
        Self { kind: error.kind(), message: error.to_string(), original: Some(error) }
    }

    pub(super) fn take_unreported(&mut self) -> Option<io::Error> {
        self.original.take()
    }

    /// Returns the original error the first time, and then errors with its kind and message.
    pub(super) fn report(&mut self) -> io::Error {
        self.take_unreported().unwrap_or_else(|| io::Error::new(self.kind, self.message.clone()))
    }
}

/// Fails if there is an `error`.
#[inline]
pub(super) fn check(error: &mut Option<StickyError>) -> io::Result<()> {
    error.as_mut().map_or(Ok(()), |error| Err(error.report()))
}
