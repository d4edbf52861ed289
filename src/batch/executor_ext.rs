//! The methods that every [`Executor`] gets.

use super::executor::{Executor, submit_as_job};
use super::invoke_all::InvokeAll;
use super::invoke_any::InvokeAny;
use super::window::Target;
use crate::pool::JoinHandle;
use crate::task::{TaskKind, TaskOptions};

/// [`ThreadPool`](crate::ThreadPool)'s `submit`, `invoke_all` and `invoke_any`, for every [`Executor`].
///
/// ```
/// # #[tokio::main] async fn main() -> Result<(), Box<dyn std::error::Error>> {
/// # let pool = offramp::ThreadPool::io();
/// use offramp::ExecutorExt;
///
/// let two_at_a_time = pool.limited(2);
/// let results = two_at_a_time.invoke_all((1..=3).map(|n| move || n)).await;
/// assert_eq!(results.into_iter().sum::<Result<u32, _>>()?, 6);
/// # Ok(()) }
/// ```
pub trait ExecutorExt: Executor {
    /// As [`ThreadPool::submit`](crate::ThreadPool::submit).
    #[track_caller]
    fn submit<F, T>(&self, task: F) -> JoinHandle<T>
    where
        F: FnOnce() -> T + Send + 'static,
        T: Send + 'static,
    {
        submit_as_job(&self, &TaskOptions::new(TaskKind::Submit), task)
    }

    /// As [`ThreadPool::invoke_all`](crate::ThreadPool::invoke_all).
    #[track_caller]
    fn invoke_all<I, T>(&self, tasks: I) -> InvokeAll<'_, I::IntoIter, T>
    where
        I: IntoIterator<Item: FnOnce() -> T + Send + 'static>,
        T: Send + 'static,
    {
        InvokeAll::new(Target::Other(Box::new(self)), tasks.into_iter())
    }

    /// As [`ThreadPool::invoke_any`](crate::ThreadPool::invoke_any).
    #[track_caller]
    fn invoke_any<I, T, E>(&self, tasks: I) -> InvokeAny<'_, I::IntoIter, T, E>
    where
        I: IntoIterator<Item: FnOnce() -> Result<T, E> + Send + 'static>,
        T: Send + 'static,
        E: Send + 'static,
    {
        InvokeAny::new(Target::Other(Box::new(self)), tasks.into_iter())
    }
}

impl<E: Executor + ?Sized> ExecutorExt for E {}
