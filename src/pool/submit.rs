//! From a closure to its handle: the generic part of every submission.

use std::sync::Arc;

use super::execute::Execute;
use super::join_handle::JoinHandle;
use crate::engine::{Shared, Submission, SubmitOptions};
use crate::error::Rejected;
use crate::task::{Claimed, TaskOptions};

// These are always inlined so that a debug build does not copy a large closure for each call.

#[inline(always)]
pub(crate) fn submit_closure<T: Send + 'static>(
    shared: &Arc<Shared>,
    task_options: &TaskOptions,
    options: &SubmitOptions,
    closure: impl FnOnce() -> T + Send + 'static,
) -> JoinHandle<T> {
    let (task, output) = Claimed::allocate(closure, task_options, shared.get_submit_context());
    let submission = shared.submit_task(task, output.task(), options);
    JoinHandle::new(output, shared.finish_submission(submission))
}

#[inline(always)]
pub(super) fn try_submit_closure<F, T>(
    shared: &Arc<Shared>,
    task_options: &TaskOptions,
    options: &SubmitOptions,
    closure: F,
) -> Result<JoinHandle<T>, Rejected<F>>
where
    F: FnOnce() -> T + Send + 'static,
    T: Send + 'static,
{
    let (task, output) = Claimed::allocate(closure, task_options, shared.get_submit_context());
    let mut submission = shared.submit_task(task, output.task(), options);
    let closure = match &mut submission {
        Submission::Rejected(rejected) => rejected.0.take_closure::<F, T>(),
        _ => None,
    };
    let mut handle = JoinHandle::new(output, shared.finish_submission(submission));
    let Some(closure) = closure else { return Ok(handle) };
    Err(Rejected::new(handle.take_output().err().expect("the task was rejected"), closure))
}

#[inline(always)]
pub(super) fn execute_closure(
    shared: &Arc<Shared>,
    task_options: &TaskOptions,
    options: &SubmitOptions,
    closure: impl FnOnce() + Send + 'static,
) -> Execute {
    let (task, output) = Claimed::allocate(closure, task_options, shared.get_submit_context());
    let submission = shared.submit_task(task, output.task(), options);
    let is_admitted = matches!(submission, Submission::Admitted { .. });
    let is_rejected = matches!(submission, Submission::Rejected(_));
    let handle = JoinHandle::new(output, shared.finish_submission(submission));
    Execute::new((!is_admitted).then_some(handle), is_rejected)
}
