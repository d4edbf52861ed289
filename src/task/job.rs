//! A task outside any pool.

use std::fmt;

use super::claimed::Claimed;
use super::raw::TaskRef;
use super::state::QueueState;
use super::trailer::Timing;
use crate::error::Cause;
use crate::info::TaskInfo;
use crate::util::panic::drop_user_value;

/// A task that is in no queue: run it, pass it to an [`Executor`](crate::Executor), or drop it.
///
/// Its handle resolves in every case. Dropping it resolves the handle with `Discarded` if a rejection
/// policy took the job, and otherwise with `ShutDown`.
///
/// ```
/// # #[tokio::main] async fn main() -> Result<(), offramp::Error> {
/// let pool = offramp::ThreadPool::io();
/// let handle = pool.submit(|| 7);
/// pool.shutdown_now().into_iter().for_each(offramp::Job::run);
/// assert_eq!(handle.await?, 7);
/// # Ok(()) }
/// ```
pub struct Job {
    /// `None` once it has been claimed through this job.
    task: Option<TaskRef>,
    drop_cause: Cause,
}

impl Job {
    /// Wraps a task that no pool counts. A job does not delay its runtime's shutdown.
    pub(crate) fn new(mut task: Claimed, drop_cause: Cause) -> Self {
        drop_user_value(task.replace_context(task.context().create_unowned()));
        if task.timing().is_some() {
            task.trailer_mut().timing = Timing::default();
        }
        let task = task.unclaim(QueueState::Unowned);
        // An abort that found the task claimed only set the flag.
        if task.state().load().is_cancelled()
            && let Some(claimed) = Claimed::claim(task.clone(), |state| !state.is_in_pool())
        {
            claimed.fail_unowned(Cause::Cancelled);
        }
        Self { task: Some(task), drop_cause }
    }

    /// Returns `None` if the task has been aborted.
    pub(crate) fn claim(&mut self) -> Option<Claimed> {
        Claimed::claim(self.task.take()?, |state| !state.is_in_pool())
    }

    /// Returns the task's id, name and call site.
    pub fn info(&self) -> TaskInfo {
        self.task.as_ref().expect("a job has its task until it is consumed").get_info()
    }

    /// Runs the task on this thread, without any pool's hooks, and resolves its handle. A panic goes
    /// to the handle. An aborted job does nothing.
    pub fn run(mut self) {
        if let Some(mut task) = self.claim() {
            task.run_on_caller();
            task.release_limits();
            drop_user_value(task.publish());
        }
    }
}

impl Drop for Job {
    fn drop(&mut self) {
        if let Some(task) = self.claim() {
            task.fail_unowned(self.drop_cause.clone());
        }
    }
}

impl fmt::Debug for Job {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Job").field(&self.info()).finish()
    }
}
