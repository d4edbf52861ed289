//! The typed part of a task: first its closure, then its output.

use std::any::Any;
use std::mem;

use crate::error::Error;
use crate::util::panic::{Payload, catch_unwind, drop_user_value};

pub(super) enum Stage<F, T> {
    Closure(F),
    Output(Result<T, Error>),
    Empty,
}

impl<F, T> Stage<F, T> {
    #[inline]
    pub(super) fn take_closure(&mut self) -> Option<F> {
        let Self::Closure(closure) = mem::replace(self, Self::Empty) else { return None };
        Some(closure)
    }

    #[inline]
    pub(super) fn take_output(&mut self) -> Option<Result<T, Error>> {
        let Self::Output(output) = mem::replace(self, Self::Empty) else { return None };
        Some(output)
    }
}

/// A [`Stage`] with its types erased. No method unwinds.
pub(super) trait ErasedStage: Any + Send {
    /// Calls the closure and stores its value.
    fn run(&mut self) -> Result<(), Payload>;

    /// Drops the closure or value, and stores `error`.
    fn store_error(&mut self, error: Error);

    /// Drops the value, or returns the error.
    fn discard_output(&mut self) -> Option<Error>;
}

impl<F, T> ErasedStage for Stage<F, T>
where
    F: FnOnce() -> T + Send + 'static,
    T: Send + 'static,
{
    fn run(&mut self) -> Result<(), Payload> {
        catch_unwind(|| {
            if let Self::Closure(closure) = mem::replace(self, Self::Empty) {
                *self = Self::Output(Ok(closure()));
            }
        })
    }

    fn store_error(&mut self, error: Error) {
        drop_user_value(mem::replace(self, Self::Output(Err(error))));
    }

    fn discard_output(&mut self) -> Option<Error> {
        self.take_output()?.map(drop_user_value).err()
    }
}
