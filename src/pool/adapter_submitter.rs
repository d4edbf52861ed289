//! What a stream, reader or writer needs from its pool.

use std::cell::RefCell;
use std::panic::Location;
use std::sync::Arc;
use std::task::{Context, Poll, Wake, Waker, ready};
use std::time::Duration;

use super::join_handle::JoinHandle;
use super::submit::submit_closure;
use super::thread_pool::ThreadPool;
use crate::engine::{SubmitOptions, abort_task};
use crate::error::{Cause, Error};
use crate::stats::PoolState;
use crate::task::{Snapshot, TaskKind, TaskOptions, TaskRef, read_current_task};
use crate::util::caller_spin::CallerSpin;
use crate::util::panic::Payload;
use crate::util::sync::Mutex;
use crate::util::sync::atomic::{AtomicBool, Ordering::Relaxed};
use crate::util::sync::const_thread_local;

/// Keeps the pool open, and remembers the adapter's call site.
pub(crate) struct AdapterSubmitter {
    pool: ThreadPool,
    options: TaskOptions,
}

impl ThreadPool {
    #[track_caller]
    pub(crate) fn create_adapter_submitter(&self) -> AdapterSubmitter {
        AdapterSubmitter { pool: self.clone(), options: TaskOptions::new(TaskKind::Adapter) }
    }
}

impl AdapterSubmitter {
    pub(crate) fn pool(&self) -> &ThreadPool {
        &self.pool
    }

    pub(crate) fn location(&self) -> &'static Location<'static> {
        self.options.location
    }

    #[inline]
    pub(crate) fn is_closed(&self) -> bool {
        self.pool.state() != PoolState::Running
    }

    /// Submits a task that waits under every policy and is never evicted, shed or expired. Once its
    /// cancel flag is set, it no longer delays its runtime's shutdown.
    ///
    /// If `closure` will never run, the reason is either returned or, later, passed to `on_failure`.
    pub(crate) fn submit(
        &self,
        closure: impl FnOnce(Option<RunningTask>) + Send + 'static,
        on_failure: impl FnOnce(Error) + Send + 'static,
    ) -> Result<(), Error> {
        let watcher = StartWatcher { has_started: AtomicBool::new(false), task: Mutex::new(None) };
        let watcher = Arc::new(watcher);
        let task_watcher = watcher.clone();
        let run = move || {
            task_watcher.has_started.store(true, Relaxed);
            closure(read_current_task(|task| RunningTask(task.clone())));
        };
        let handle =
            submit_closure(self.pool.shared(), &self.options, &SubmitOptions::DEFAULT, run);
        *watcher.task.lock() = Some((handle.detach_on_drop(), on_failure));
        match watcher.poll_failure() {
            Poll::Ready(Some((error, _))) => Err(error),
            _ => Ok(()),
        }
    }

    /// Spins until `is_ready`, which receives the elapsed time, or until spinning is too costly.
    /// Returns its last result.
    pub(crate) fn spin_until(&self, cx: &Context<'_>, is_ready: impl Fn(Duration) -> bool) -> bool {
        self.pool.shared().may_spin()
            && ADAPTER_SPIN.with(|spin| spin.borrow_mut().spin_if_alone(cx.waker(), is_ready))
    }

    /// Records that a poll was ready, which allows this thread to spin again.
    #[inline]
    pub(crate) fn record_progress(&self) {
        ADAPTER_SPIN.with(|spin| spin.borrow_mut().record_progress());
    }

    pub(crate) fn create_shutdown_error(&self) -> Error {
        self.pool.shared().create_error(Cause::AdapterShutDown)
    }

    pub(crate) fn create_panic_error(&self, payload: Payload) -> Error {
        Error::from_panic(self.pool.shared().info(), payload, None)
    }
}

/// An adapter's task that has started.
#[derive(Clone)]
pub(crate) struct RunningTask(TaskRef);

impl RunningTask {
    pub(crate) fn cancel(&self) {
        abort_task(&self.0);
    }
}

/// Waits for a task's handle, as its waker. A dropped adapter has no poll that could do so.
struct StartWatcher<F> {
    /// Read only after the task has finished, which orders the accesses.
    has_started: AtomicBool,
    task: Mutex<Option<(JoinHandle<()>, F)>>,
}

impl<F: FnOnce(Error) + Send + 'static> StartWatcher<F> {
    /// Returns the error and the callback, once, if the task finished without starting.
    fn poll_failure(self: &Arc<Self>) -> Poll<Option<(Error, F)>> {
        let waker = Waker::from(self.clone());
        let mut task = self.task.lock();
        if let Some((handle, _)) = &mut *task {
            ready!(handle.poll_state(&Context::from_waker(&waker), Snapshot::is_finished));
        }
        let finished = task.take();
        drop(task);
        // A context scope can also fail the task after its closure has run.
        let unstarted = finished.filter(|_| !self.has_started.load(Relaxed));
        Poll::Ready(unstarted.and_then(|(mut handle, f)| Some((handle.take_output().err()?, f))))
    }
}

impl<F: FnOnce(Error) + Send + 'static> Wake for StartWatcher<F> {
    fn wake(self: Arc<Self>) {
        if let Poll::Ready(Some((error, on_failure))) = self.poll_failure() {
            on_failure(error);
        }
    }
}

const_thread_local! {
    /// Apart from the handles' budget, because waiting for data succeeds at a different rate.
    static ADAPTER_SPIN: RefCell<CallerSpin> = RefCell::new(CallerSpin::new())
}
