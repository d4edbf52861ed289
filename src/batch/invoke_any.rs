//! The first success of many tasks.

use std::pin::Pin;
use std::task::{Context, Poll, ready};
use std::time::Duration;
use std::{fmt, mem};

use super::arc_cache::{ArcCache, WithArc};
use super::window::{Indexed, Target, Window};
use crate::error::{Error, ErrorKind};
use crate::pool::ThreadPool;
use crate::util::sync::Mutex;

impl ThreadPool {
    /// Returns the value of the first task to return `Ok`, and aborts the rest.
    ///
    /// It takes input as [`invoke_all`](Self::invoke_all) does, so the input may be infinite. It
    /// takes at most one window more once the pool has shut down.
    ///
    /// ```
    /// # #[tokio::main] async fn main() {
    /// # let pool = offramp::ThreadPool::io();
    /// let paths = ["/no/such/file", "Cargo.toml"];
    /// let found = pool.invoke_any(paths.map(|path| move || std::fs::read(path))).await;
    /// assert!(found.is_ok());
    /// # }
    /// ```
    #[track_caller]
    pub fn invoke_any<I, T, E>(&self, tasks: I) -> InvokeAny<'static, I::IntoIter, T, E>
    where
        I: IntoIterator<Item: FnOnce() -> Result<T, E> + Send + 'static>,
        T: Send + 'static,
        E: Send + 'static,
    {
        InvokeAny::new(Target::Pool(self.clone()), tasks.into_iter())
    }
}

/// The value of the first task to succeed. The tasks decide that, because the batch may see their
/// results in another order.
struct FirstSuccess<T>(Mutex<SuccessState<T>>);

struct SuccessState<T> {
    value: Option<T>,
    is_closed: bool,
}

impl<T> FirstSuccess<T> {
    /// Ignores a value after `close`: a task that the timeout cancels may still return `Ok`.
    fn offer(&self, value: T) {
        let mut state = self.0.lock();
        if state.value.is_none() && !state.is_closed {
            state.value = Some(value);
        }
        // An unused value's destructor is user code.
        drop(state);
    }

    fn close(&self) {
        self.0.lock().is_closed = true;
    }

    fn take(&self) -> Option<T> {
        self.0.lock().value.take()
    }
}

/// What a task returns. Its value, if any, is in `FirstSuccess`.
type Attempt<T, E> = WithArc<Result<(), E>, FirstSuccess<T>>;

/// The future of [`ThreadPool::invoke_any`].
#[must_use = "a batch starts at its first poll"]
pub struct InvokeAny<'a, I, T, E> {
    tasks: I,
    window: Window<'a, Attempt<T, E>>,
    first_success: ArcCache<FirstSuccess<T>>,
    failures: Vec<(usize, Failure<E>)>,
}

impl<'a, I, T: Send + 'static, E: Send + 'static> InvokeAny<'a, I, T, E> {
    #[track_caller]
    pub(super) fn new(target: Target<'a>, tasks: I) -> Self {
        Self {
            tasks,
            window: Window::new(target),
            first_success: ArcCache::new(FirstSuccess(Mutex::new(SuccessState {
                value: None,
                is_closed: false,
            }))),
            failures: Vec::new(),
        }
    }

    /// Ends `timeout` after the first poll, on tokio's timer, and aborts the unfinished tasks.
    /// Those that never started fail with `Expired`, and those still running with `TimedOut`.
    pub fn timeout(mut self, timeout: Duration) -> Self {
        self.window.set_timeout(timeout);
        self
    }

    /// Sets the most tasks that are unfinished or unread. 0 means 1.
    pub fn window(mut self, tasks: usize) -> Self {
        self.window.set_size(tasks);
        self
    }

    /// Records a failure, or aborts the batch at a success.
    fn record_result(&mut self, (index, result): Indexed<Attempt<T, E>>) {
        let failure = match result.map(|attempt| self.first_success.recycle(attempt)) {
            Ok(Ok(())) => return self.window.abort(),
            Ok(Err(error)) => Failure::Task(error),
            Err(error) => Failure::Pool(error),
        };
        // Infinite input would fail indefinitely, so stop once a whole window has been taken.
        if matches!(&failure, Failure::Pool(error) if error.kind() == ErrorKind::ShutDown)
            && index >= self.window.size()
        {
            self.window.end_input();
        }
        self.failures.push((index, failure));
    }
}

impl<I, T, E> Unpin for InvokeAny<'_, I, T, E> {}

impl<I, T, E> Future for InvokeAny<'_, I, T, E>
where
    I: Iterator<Item: FnOnce() -> Result<T, E> + Send + 'static>,
    T: Send + 'static,
    E: Send + 'static,
{
    type Output = Result<T, AllFailed<E>>;

    fn poll(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Self::Output> {
        let this = self.get_mut();
        if this.window.poll_timeout(cx) {
            this.first_success.close();
            for (index, result) in this.window.time_out() {
                // A task that succeeded after `close` has no value.
                let result = result.map(|attempt| this.first_success.recycle(attempt));
                let failure = match result {
                    Ok(Ok(())) => Failure::Pool(this.window.create_timed_out_error()),
                    Ok(Err(error)) => Failure::Task(error),
                    Err(error) => Failure::Pool(error),
                };
                this.failures.push((index, failure));
            }
            this.window.end_input();
        }
        loop {
            let bind = |task: I::Item| {
                this.first_success.bind_task(move |first| task().map(|value| first.offer(value)))
            };
            let mut attempts = this.tasks.by_ref().map(bind);
            match ready!(this.window.poll_next(cx, |_| Poll::Ready(attempts.next()))) {
                Some(result) => this.record_result(result),
                None => break,
            }
        }
        let success = this.first_success.take();
        let mut failures = mem::take(&mut this.failures);
        Poll::Ready(success.ok_or_else(|| {
            failures.sort_by_key(|(index, _)| *index);
            AllFailed(failures.into_iter().map(|(_, failure)| failure).collect())
        }))
    }
}

impl<I, T, E> fmt::Debug for InvokeAny<'_, I, T, E> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("InvokeAny").finish_non_exhaustive()
    }
}

/// No task of an [`invoke_any`](ThreadPool::invoke_any) succeeded.
#[derive(Debug)]
pub struct AllFailed<E>(Vec<Failure<E>>);

impl<E> AllFailed<E> {
    /// Returns the failure of every task that the batch took, in input order.
    pub fn errors(&self) -> &[Failure<E>] {
        &self.0
    }

    /// As [`errors`](Self::errors), by value.
    pub fn into_errors(self) -> Vec<Failure<E>> {
        self.0
    }
}

impl<E: fmt::Display> fmt::Display for AllFailed<E> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.errors() {
            [] => f.write_str("invoke_any received no tasks"),
            [first, ..] => {
                write!(f, "no task of {} succeeded; the first failed with: {first}", self.0.len())
            }
        }
    }
}

impl<E: fmt::Debug + fmt::Display> std::error::Error for AllFailed<E> {}

/// How one task of an [`invoke_any`](ThreadPool::invoke_any) failed.
#[derive(Debug)]
#[non_exhaustive]
pub enum Failure<E> {
    /// It returned this error.
    Task(E),
    /// It did not return.
    Pool(Error),
}

impl<E: fmt::Display> fmt::Display for Failure<E> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Task(error) => error.fmt(f),
            Self::Pool(error) => error.fmt(f),
        }
    }
}

impl<E: fmt::Debug + fmt::Display> std::error::Error for Failure<E> {}
