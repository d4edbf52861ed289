//! The settings that are fixed when a pool is built, most of them user code.

use std::time::Duration;
use std::{fmt, io};

use crate::info::TaskInfo;
use crate::stats::TaskReport;
use crate::task::Scope;
use crate::util::sync::thread::JoinHandle;

pub(super) type Hook = Option<Box<dyn Fn() + Send + Sync>>;
type Factory = dyn Fn(WorkerThread) -> io::Result<JoinHandle<()>> + Send + Sync;
type BeforeTask = dyn Fn(&TaskInfo) + Send + Sync;
type AfterTask = dyn Fn(&TaskInfo, &TaskReport) + Send + Sync;
type OnSlowTask = dyn Fn(&TaskInfo, Duration) + Send + Sync;

#[derive(Default)]
pub(crate) struct Hooks {
    pub(crate) stack_size: Option<usize>,
    pub(crate) thread_priority: ThreadPriority,
    pub(crate) is_daemon: bool,
    pub(crate) is_spin_disabled: bool,
    pub(crate) factory: Option<Box<Factory>>,
    pub(crate) on_thread_start: Hook,
    pub(crate) on_thread_stop: Hook,
    pub(crate) before_task: Option<Box<BeforeTask>>,
    pub(crate) after_task: Option<Box<AfterTask>>,
    pub(crate) on_slow_task: Option<(Duration, Box<OnSlowTask>)>,
    pub(crate) on_shutdown: Hook,
    pub(crate) on_terminated: Hook,
    /// Each captures one context to propagate. Outermost first.
    pub(crate) context_captures: Vec<Box<dyn Fn() -> Scope + Send + Sync>>,
}

/// The OS scheduling priority of a pool's workers. See [`Builder::thread_priority`](crate::Builder).
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum ThreadPriority {
    /// That of the thread that spawns the worker.
    #[default]
    Normal,
    /// The lowest of the normal scheduling class: nice 19 on Linux.
    Low,
}

/// A worker that is ready to run: the argument of a [thread factory](crate::Builder::thread_factory).
///
/// Dropping it without a call of `run` counts as a failed spawn.
pub struct WorkerThread {
    name: String,
    stack_size: Option<usize>,
    /// Called once: with `true` by `run`, or with `false` on drop.
    body: Option<Box<dyn FnOnce(bool) + Send + Sync>>,
}

impl WorkerThread {
    pub(super) fn new(
        name: String,
        stack_size: Option<usize>,
        body: impl FnOnce(bool) + Send + Sync + 'static,
    ) -> Self {
        Self { name, stack_size, body: Some(Box::new(body)) }
    }

    /// Returns the name for the thread: `<pool name>-<number>`.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// Returns the stack size that the pool was built with.
    pub fn stack_size(&self) -> Option<usize> {
        self.stack_size
    }

    /// Runs tasks until the worker exits. Call it on the new thread.
    pub fn run(mut self) {
        self.body.take().into_iter().for_each(|body| body(true));
    }
}

impl Drop for WorkerThread {
    fn drop(&mut self) {
        self.body.take().into_iter().for_each(|body| body(false));
    }
}

impl fmt::Debug for WorkerThread {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("WorkerThread")
            .field("name", &self.name)
            .field("stack_size", &self.stack_size)
            .finish()
    }
}
