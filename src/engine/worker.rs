//! A worker thread, from its start to its exit.

use std::mem;
use std::sync::Arc;
use std::time::Duration;

use super::hooks::ThreadPriority;
use super::join::with_current_worker;
use super::metrics::Event;
use super::shared::Shared;
use super::spawn::WorkerRole;
use crate::runtime::run_in_runtime;
use crate::scheduler::{ExitReason, RETAINED_CAPACITY, WorkerEntry};
use crate::task::{Claimed, Published, QueueState, SubmitContext, TaskKind, with_running_tasks};
use crate::util::panic::{drop_panic_payload, drop_user_value, log};
use crate::util::parker::Parker;
use crate::util::spin::SpinBudget;
use crate::util::sync::atomic::Ordering::{Relaxed, SeqCst};
use crate::util::sync::atomic::fence;
use crate::util::sync::thread;
use crate::util::thread_priority::lower_current_priority;
use crate::util::time::Timestamp;
use crate::worker_local::drop_thread_values;

impl Shared {
    pub(super) fn run_worker(self: &Arc<Self>, entry: Arc<WorkerEntry>, role: WorkerRole) {
        if !self.workers.mark_started(&entry) {
            return;
        }
        // No other thread was spawned on demand while this one was starting.
        fence(SeqCst);
        self.notify_worker_if_queued();
        let name = entry.format_name(self.name());
        with_current_worker(self, &entry, || {
            set_kernel_thread_name(&name);
            let is_low_priority = self.apply_thread_priority();
            log!(debug, pool = self.name(), thread = name, "thread started");
            self.call_hook("on_thread_start", &self.hooks.on_thread_start);
            let first_task = entry.mark_ready(is_low_priority);
            match role {
                WorkerRole::Pooled => {
                    let first_task = first_task.and_then(|t| {
                        Claimed::claim_in_pool(t, self.info(), |s| s == QueueState::Assigned)
                    });
                    Worker::new(self, &entry).run_loop(first_task);
                }
                WorkerRole::Temporary { task, ancestors } => {
                    with_running_tasks(&ancestors, || self.run_joined_task(&entry, task));
                }
            }
            self.call_hook("on_thread_stop", &self.hooks.on_thread_stop);
            drop_thread_values();
            log!(debug, pool = self.name(), thread = name, "thread exited");
        });
        // Once the pool is closed, the shutdown thread joins every worker.
        let earlier_threads = self.workers.remove_exited(&entry, !self.lifecycle.is_closed());
        self.notify_closer();
        earlier_threads
            .into_iter()
            .for_each(|thread| thread.join().unwrap_or_else(drop_panic_payload));
    }

    /// Returns `true` if this thread now has low priority.
    fn apply_thread_priority(&self) -> bool {
        let log_failure = |error: &std::io::Error| {
            if !self.has_logged_priority_failure.swap(true, Relaxed) {
                log!(warn, pool = self.name(), %error, "failed to apply ThreadPriority::Low");
            }
        };
        self.hooks.thread_priority == ThreadPriority::Low
            && lower_current_priority().inspect_err(log_failure).is_ok()
    }
}

/// Linux keeps 15 bytes of a thread's name, so a longer one would lose its number.
fn set_kernel_thread_name(name: &str) {
    const MAX_BYTES: usize = 15;
    if cfg!(target_os = "linux")
        && name.len() > MAX_BYTES
        && thread::current().name() == Some(name)
        && let Some((prefix, number)) = name.rsplit_once('-')
    {
        let prefix = &prefix[..prefix.floor_char_boundary(MAX_BYTES - 1 - number.len())];
        _ = std::fs::write("/proc/thread-self/comm", format!("{prefix}-{number}"));
    }
}

struct Worker<'a> {
    shared: &'a Arc<Shared>,
    entry: &'a WorkerEntry,
    parker: Arc<Parker>,
    spin_budget: SpinBudget,
    is_searching: bool,
    is_exiting: bool,
    /// Identifies the last caller that it has woken since it was parked.
    last_waker_address: Option<usize>,
    /// The caller before that one was another.
    has_several_callers: bool,
    /// When the worker first parked after its last task.
    idle_since: Option<Timestamp>,
    /// Finished tasks' contexts. Dropping them in batches keeps their reference counts in the submitter's
    /// cache. They are all of the current task's runtime, so they delay nothing that it does not.
    finished_contexts: Vec<Arc<SubmitContext>>,
}

impl<'a> Worker<'a> {
    fn new(shared: &'a Arc<Shared>, entry: &'a WorkerEntry) -> Self {
        let (parker, idle_since, finished_contexts) = Default::default();
        Self {
            shared,
            entry,
            parker,
            spin_budget: SpinBudget::for_worker(),
            is_searching: false,
            is_exiting: false,
            last_waker_address: None,
            has_several_callers: false,
            idle_since,
            finished_contexts,
        }
    }

    fn run_loop(mut self, first_task: Option<Claimed>) {
        let mut next_task = first_task.or_else(|| self.find_task());
        loop {
            next_task = match next_task {
                Some(task) => self.run_tasks_of_runtime(task),
                None if self.is_exiting => break,
                None => {
                    self.park();
                    self.find_task()
                }
            };
        }
    }

    /// Enters the task's runtime once, for as many tasks as come from it. Returns the first other task.
    fn run_tasks_of_runtime(&mut self, first_task: Claimed) -> Option<Claimed> {
        let (runtime, runtime_id) =
            (first_task.context().runtime().cloned(), first_task.context().runtime_id());
        let next_task = run_in_runtime(runtime, || {
            let mut task = first_task;
            let next_task = loop {
                self.run_task(task);
                match self.find_task() {
                    Some(next) if next.context().runtime_id() == runtime_id => task = next,
                    other => break other,
                }
            };
            self.drop_finished_contexts();
            next_task
        });
        self.idle_since = None;
        next_task
    }

    #[inline]
    fn run_task(&mut self, task: Claimed) {
        if self.finished_contexts.len() == RETAINED_CAPACITY
            || task.task().kind() == TaskKind::Adapter
        {
            self.drop_finished_contexts();
        }
        let (shared, entry) = (self.shared, self.entry);
        // This precedes the wake-up, so that the caller's next task wakes no other worker.
        let published = shared.run_task(entry, task, || {
            if !self.exit_if_above_max() && shared.run_queue.is_empty() {
                self.start_searching();
            }
        });
        let Some(Published { context, waker_address }) = published else { return };
        self.finished_contexts.push(context);
        if let Some(address) = waker_address {
            self.has_several_callers =
                self.last_waker_address.replace(address).is_some_and(|last| last != address);
        }
    }

    fn drop_finished_contexts(&mut self) {
        self.finished_contexts.drain(..).for_each(drop_user_value);
    }

    /// Returns `None` if the worker must park or exit.
    #[inline(always)]
    fn find_task(&mut self) -> Option<Claimed> {
        let task = loop {
            if self.is_exiting || !(self.shared.run_queue.may_have_task() || self.spin_for_task()) {
                self.shared.admit_all_waiters();
                return None;
            }
            // A task that was admitted under a lower `max_threads` must not start above it.
            let task = self.shared.run_queue.pop_if(|| !self.shared.workers.is_above_max());
            self.shared.admit_deferred_waiters();
            if let Some(task) = task {
                break task;
            }
            self.exit_if_above_max();
        };
        if mem::take(&mut self.is_searching) && self.shared.idle.stop_searching() {
            self.shared.notify_worker_if_queued();
            if self.shared.lifecycle.is_closed() {
                // This worker may have been notified to exit, so another one must.
                self.shared.idle.notify_many(1);
            }
        }
        Some(task)
    }

    #[inline]
    fn start_searching(&mut self) {
        if !mem::replace(&mut self.is_searching, true) {
            self.shared.idle.start_searching();
        }
    }

    /// Returns `true` if a task may be queued.
    fn spin_for_task(&mut self) -> bool {
        let shared = self.shared;
        if !shared.may_spin() || shared.lifecycle.is_closed() {
            return false;
        }
        // A yield lets a lone caller on this CPU submit its next task. But Linux then lets each wake-up
        // preempt this thread, which costs several callers two context switches a task.
        let may_yield = !self.has_several_callers || self.has_competing_worker();
        // A worker whose yields are slow may not run for a while, so a submitter must be free to wake
        // another. It searches again before it takes a task or parks.
        if !(may_yield && self.spin_budget.take_slow_yield()) {
            self.start_searching();
        } else if mem::take(&mut self.is_searching) {
            shared.idle.stop_searching();
        }
        let get_last_start_time = || shared.workers.get_last_start_time();
        let is_task_visible = self.spin_budget.spin(
            may_yield,
            |_| shared.run_queue.may_have_task(),
            get_last_start_time,
        );
        self.start_searching();
        is_task_visible
    }

    /// Returns `true` if another worker may be waiting for this CPU.
    fn has_competing_worker(&self) -> bool {
        let (shared, counts) = (self.shared, self.shared.idle.get_counts());
        counts.searching > usize::from(self.is_searching)
            || shared.workers.get_thread_count() > counts.parked + shared.spin_cpu_count
    }

    /// Returns when the worker is searching again, or exiting.
    fn park(&mut self) {
        let shared = self.shared;
        (self.last_waker_address, self.has_several_callers) = (None, false);
        shared.idle.transition_to_parked(&self.parker, mem::replace(&mut self.is_searching, true));
        // `close` and `reconfigure` notify parked workers, so their effects are read after parking.
        let is_queue_empty = shared.run_queue.is_empty();
        if !is_queue_empty {
            shared.notify_worker();
        }
        let (timeout, exit_reason) = if shared.workers.is_above_max() {
            (Some(Duration::ZERO), ExitReason::AboveMax)
        } else if is_queue_empty && shared.lifecycle.is_closed() {
            (Some(Duration::ZERO), ExitReason::Closed)
        } else {
            (shared.workers.get_idle_timeout(), ExitReason::KeepAlive)
        };
        let idle_since = *self.idle_since.get_or_insert_with(Timestamp::now);
        let deadline = timeout.map_or(Timestamp::MAX, |timeout| idle_since.saturating_add(timeout));
        if !self.parker.park_until(deadline) {
            if shared.idle.cancel_park(&self.parker) {
                if shared.run_queue.is_empty() {
                    self.try_exit(exit_reason);
                }
                return;
            }
            self.parker.park();
        }
        shared.idle.finish_waking();
    }

    #[inline]
    fn exit_if_above_max(&mut self) -> bool {
        self.is_exiting || self.shared.workers.is_above_max() && self.try_exit(ExitReason::AboveMax)
    }

    #[cold]
    fn try_exit(&mut self, reason: ExitReason) -> bool {
        let shared = self.shared;
        self.is_exiting = shared.workers.try_exit(self.entry, reason);
        if self.is_exiting {
            if mem::take(&mut self.is_searching) {
                shared.idle.stop_searching();
            }
            fence(SeqCst);
            shared.notify_worker_if_queued();
            if shared.lifecycle.is_closed() {
                // Each exit causes two more, so that no one thread makes all the wake-up calls.
                shared.idle.notify_many(2);
            }
            shared.record_metrics(Event::Changed);
        }
        self.is_exiting
    }
}
