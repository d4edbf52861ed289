//! `blocking_join` on a worker: running the joined task instead of waiting for a thread to do it.

use std::cell::RefCell;
use std::sync::Arc;

use super::limit::Limit;
use super::shared::Shared;
use super::spawn::WorkerRole;
use crate::runtime::run_in_runtime;
use crate::scheduler::{JoinAction, SpawnReason, WorkerEntry};
use crate::task::{Claimed, QueueState, TaskRef, get_running_tasks};
use crate::util::panic::drop_user_value;
use crate::util::sync::const_thread_local;
use crate::worker_local::is_thread_value_borrowed;

/// A joined task runs on the joining thread only within this much of the start of its stack. It is
/// small because a thread factory's stack size is unknown.
const MAX_INLINE_STACK_BYTES: usize = 64 << 10;

#[derive(Clone)]
struct CurrentWorker {
    shared: Arc<Shared>,
    entry: Arc<WorkerEntry>,
    stack_start: usize,
}

const_thread_local!(static CURRENT_WORKER: RefCell<Option<CurrentWorker>> = RefCell::new(None));

#[inline(never)]
fn get_stack_address() -> usize {
    let local = 0u8;
    std::ptr::from_ref(std::hint::black_box(&local)).addr()
}

pub(super) fn with_current_worker(
    shared: &Arc<Shared>,
    entry: &Arc<WorkerEntry>,
    function: impl FnOnce(),
) {
    let worker = CurrentWorker {
        shared: shared.clone(),
        entry: entry.clone(),
        stack_start: get_stack_address(),
    };
    let outer = CURRENT_WORKER.with(|current| current.replace(Some(worker)));
    function();
    CURRENT_WORKER.with(|current| current.replace(outer));
}

/// Ensures that `task` does not wait for the calling worker's thread, before the caller waits for it.
///
/// Returns the limit's `max_concurrency` as an error if `task` is pending behind a limit whose
/// in-flight tasks all join its pending tasks.
pub(crate) fn help_joined_task(task: &TaskRef) -> Result<(), usize> {
    let worker = CURRENT_WORKER.try_with(|current| current.borrow().clone()).ok().flatten();
    let can_run = |task: &TaskRef| worker.as_ref().is_some_and(|worker| worker.can_run(task));
    let mut helped_tasks: Vec<TaskRef> = Vec::new();
    while task.queue_state() == Some(QueueState::Pending) {
        let Some(limit) = task.update_trailer(|trailer| trailer.limits.last().cloned()).flatten()
        else {
            break;
        };
        let limit = Limit::downcast(limit);
        // A predecessor that was passed to a temporary thread may still be unclaimed.
        helped_tasks.retain(can_run);
        let is_new =
            |other: &TaskRef| can_run(other) && helped_tasks.iter().all(|t| t.id() != other.id());
        match limit.plan_join(task, is_new) {
            JoinAction::RunPredecessor(predecessor) => {
                worker.iter().for_each(|worker| worker.run_task(&predecessor));
                helped_tasks.push(predecessor);
            }
            JoinAction::Park(parker) => parker.park(),
            JoinAction::Retry => {}
            JoinAction::Deadlock => return Err(limit.max_concurrency()),
        }
    }
    worker.iter().filter(|worker| worker.can_run(task)).for_each(|worker| worker.run_task(task));
    Ok(())
}

fn is_runnable(state: QueueState) -> bool {
    state == QueueState::Waiting || state.has_slot()
}

impl CurrentWorker {
    fn can_run(&self, task: &TaskRef) -> bool {
        task.get_queue_state_in_pool(self.shared.info()).is_some_and(is_runnable)
    }

    fn run_task(&self, task: &TaskRef) {
        let shared = &self.shared;
        let max_bytes =
            shared.hooks.stack_size.map_or(usize::MAX, |size| size / 4).min(MAX_INLINE_STACK_BYTES);
        if self.stack_start.abs_diff(get_stack_address()) < max_bytes && !is_thread_value_borrowed()
        {
            return shared.run_joined_task(&self.entry, task.clone());
        }
        let role = WorkerRole::Temporary { task: task.clone(), ancestors: get_running_tasks() };
        if let Some(entry) = shared.workers.try_add(SpawnReason::NestedJoin)
            && let Err(failure) = shared.spawn_worker(entry, role)
        {
            shared.handle_spawn_failure(failure);
        }
    }
}

impl Shared {
    /// Takes `task` out of its queue and runs it, unless it has started.
    pub(super) fn run_joined_task(self: &Arc<Self>, entry: &WorkerEntry, task: TaskRef) {
        if let Some(task) = Claimed::claim_in_pool(task, self.info(), is_runnable) {
            self.record_removal(&task);
            let runtime = task.context().runtime().cloned();
            drop_user_value(run_in_runtime(runtime, || self.run_task(entry, task, || ())));
            self.admit_all_waiters();
        }
    }
}
