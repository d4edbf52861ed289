//! Spawning threads, and recovering when that fails.

use std::io;
use std::sync::Arc;

use super::hooks::WorkerThread;
use super::metrics::Event;
use super::shared::Shared;
use crate::error::Cause;
use crate::scheduler::{SpawnReason, WorkerEntry};
use crate::task::{Claimed, QueueState, TaskRef};
use crate::util::panic::{catch_unwind, drop_panic_payload, get_panic_message, log};
use crate::util::sync::atomic::{AtomicBool, Ordering::AcqRel};
use crate::util::sync::thread::{self, JoinHandle};
use crate::util::thread_priority::run_at_normal_priority;

#[derive(Clone)]
pub(super) enum WorkerRole {
    Pooled,
    /// Runs `task` for a worker that joins it while running `ancestors`, and exits.
    Temporary {
        task: TaskRef,
        ancestors: Vec<TaskRef>,
    },
}

/// A worker that will never run. It must be passed to `handle_spawn_failure`.
#[must_use]
pub(super) struct SpawnFailure(Box<(Arc<WorkerEntry>, WorkerRole, Arc<io::Error>)>);

impl SpawnFailure {
    pub(super) fn get_cause(&self) -> Cause {
        Cause::SpawnFailed(self.0.2.clone())
    }
}

fn create_dropped_worker_error() -> io::Error {
    io::Error::other("the thread factory dropped the worker without running it")
}

impl Shared {
    #[cold]
    pub(super) fn spawn_worker(
        self: &Arc<Self>,
        entry: Arc<WorkerEntry>,
        role: WorkerRole,
    ) -> Result<(), SpawnFailure> {
        // Set when the worker is dropped unrun, and when the factory succeeds. The second of the two
        // reports the failure, because a factory that fails drops the worker before it returns why.
        let has_one_event = Arc::new(AtomicBool::new(false));
        let body = {
            let (shared, entry, role, has_one_event) =
                (self.clone(), entry.clone(), role.clone(), has_one_event.clone());
            move |should_run| {
                if should_run {
                    shared.run_worker(entry, role);
                } else if has_one_event.swap(true, AcqRel)
                    && let Err(failure) =
                        shared.remove_failed_worker(entry, role, create_dropped_worker_error())
                {
                    shared.handle_spawn_failure(failure);
                }
            }
        };
        let worker = WorkerThread::new(entry.format_name(self.name()), self.hooks.stack_size, body);
        let shared = self.clone();
        let (thread, error) = match run_at_normal_priority(move || shared.call_factory(worker)) {
            Ok(thread) => {
                (Some(thread), has_one_event.swap(true, AcqRel).then(create_dropped_worker_error))
            }
            Err(error) => (None, Some(error)),
        };
        let result =
            error.map_or(Ok(()), |error| self.remove_failed_worker(entry.clone(), role, error));
        self.workers.finish_spawn(&entry, thread);
        self.record_metrics(Event::Changed);
        self.notify_closer();
        result
    }

    fn call_factory(&self, worker: WorkerThread) -> io::Result<JoinHandle<()>> {
        let spawn = || match &self.hooks.factory {
            Some(factory) => factory(worker),
            None => {
                let mut builder = thread::Builder::new().name(worker.name().into());
                if let Some(bytes) = worker.stack_size() {
                    builder = builder.stack_size(bytes);
                }
                builder.spawn(|| worker.run())
            }
        };
        catch_unwind(spawn).unwrap_or_else(|payload| {
            let message = get_panic_message(&payload).unwrap_or("no message");
            let error = io::Error::other(format!("the thread factory panicked: {message}"));
            drop_panic_payload(payload);
            Err(error)
        })
    }

    fn remove_failed_worker(
        &self,
        entry: Arc<WorkerEntry>,
        role: WorkerRole,
        error: io::Error,
    ) -> Result<(), SpawnFailure> {
        if !self.workers.remove_unstarted(&entry) {
            return Ok(());
        }
        log!(warn, pool = self.name(), %error, "failed to spawn a worker thread");
        Err(SpawnFailure(Box::new((entry, role, Arc::new(error)))))
    }

    /// Leaves the worker's task to a live worker. With none, fails every unstarted task.
    #[cold]
    pub(super) fn handle_spawn_failure(self: &Arc<Self>, failure: SpawnFailure) {
        let (cause, (entry, role, _)) = (failure.get_cause(), *failure.0);
        if let WorkerRole::Temporary { task, .. } = role {
            let task = Claimed::claim_in_pool(task, self.info(), QueueState::is_in_pool);
            task.into_iter().for_each(|task| self.remove_and_fail(task, cause.clone()));
            return self.notify_closer();
        }
        let requeue = |task: &TaskRef| {
            task.transfer_in_pool(self.info(), QueueState::Assigned, QueueState::Queued)
        };
        let first_task = entry.get_first_task().filter(requeue);
        first_task.iter().for_each(|task| self.run_queue.push(task.clone()));
        self.idle.notify_one();
        if let Some((task, cause)) = first_task.and_then(|task| self.claim_if_stopped(&task)) {
            self.remove_and_fail(task, cause);
        }
        if self.workers.get_thread_count() == 0 {
            self.claim_all_unstarted(|_| ())
                .into_iter()
                .for_each(|task| self.fail_task(task, cause.clone()));
        }
        self.record_metrics(Event::Changed);
        self.notify_closer();
    }

    /// Spawns one missing core thread. Returns `false` if none is missing or the pool is closed.
    pub(crate) fn prestart_worker(self: &Arc<Self>) -> Result<bool, Cause> {
        let entry =
            (!self.lifecycle.is_closed()).then(|| self.workers.try_add(SpawnReason::Prestart));
        let Some(entry) = entry.flatten() else { return Ok(false) };
        let Err(failure) = self.spawn_worker(entry, WorkerRole::Pooled) else { return Ok(true) };
        let cause = failure.get_cause();
        self.handle_spawn_failure(failure);
        Err(cause)
    }

    /// Spawns a thread that is not a worker. Returns `false` if that fails.
    #[cold]
    pub(super) fn spawn_helper(self: &Arc<Self>, name: &'static str, run: fn(&Arc<Self>)) -> bool {
        let shared = self.clone();
        let spawn =
            move || thread::Builder::new().name(name.into()).spawn(move || run(&shared)).map(drop);
        let result = run_at_normal_priority(spawn);
        result
            .inspect_err(
                |error| log!(warn, pool = self.name(), %error, "failed to spawn the thread {name}"),
            )
            .is_ok()
    }
}
