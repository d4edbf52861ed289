//! The state that a pool's handles and threads share, and what can be read from it.

use std::sync::{Arc, Weak};
use std::time::Duration;

use crossbeam_utils::CachePadded;
use slab::Slab;
use tokio::runtime::Handle;

use super::contexts::Contexts;
use super::hooks::{Hook, Hooks};
use super::metrics::{Event, Gauges, Metrics};
use crate::config::Config;
use crate::error::{Cause, Error};
use crate::info::{PoolInfo, TaskInfo};
use crate::scheduler::{
    Capacity, Deadlines, Idle, Lifecycle, Limits, LoadShedder, PendingSet, RunQueue, Timer,
    WorkerSet,
};
use crate::stats::{Outcome, PoolState, Stats, WorkerInfo};
use crate::task::{QueueState, SubmitContext, TaskRef};
use crate::util::panic::catch_and_log_panic;
use crate::util::parker::Parker;
use crate::util::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use crate::util::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize};
use crate::util::sync::{Mutex, get_cpu_count};
use crate::util::time::AtomicTimeout;

pub(crate) struct Shared {
    pub(super) capacity: Capacity,
    pub(super) run_queue: RunQueue,
    pub(super) idle: Idle,
    pub(super) workers: WorkerSet,
    pub(super) lifecycle: Lifecycle,
    pub(super) deadlines: Deadlines<DeadlineKind>,
    pub(super) shedder: LoadShedder,
    pub(super) pending: CachePadded<Mutex<Pending>>,
    /// A copy of `pending`'s length, for gauges.
    pub(super) pending_count_hint: AtomicUsize,
    /// Serves `deadlines`, `shedder` and leases.
    pub(super) timer: Timer,
    pub(super) slow_task_timer: Timer,
    pub(super) closer: Parker,
    pub(super) is_closer_missing: Mutex<bool>,
    /// The CPU count, or 0 if spinning is disabled.
    pub(super) spin_cpu_count: usize,

    /// With a version that increases at each change.
    pub(super) config: Mutex<(Config, u64)>,
    pub(super) queue_timeout: AtomicTimeout,
    pub(super) hooks: Hooks,
    pub(super) contexts: Contexts,
    pub(super) has_logged_priority_failure: AtomicBool,
    pub(super) counters: Counters,
    metrics: Metrics,
    info: Arc<PoolInfo>,
}

/// What a task must have by its deadline, and the timeout that set it.
#[derive(Clone, Copy)]
pub(super) enum DeadlineKind {
    Start(Duration),
    Admission(Duration),
}

/// What the pool knows of all its concurrency limits.
pub(super) struct Pending {
    pub(super) waiters: PendingSet,
    pub(super) max_waiting: usize,
    /// For each reservation of a limit, the function that revokes it. `None` once the pool is closed.
    pub(super) permits: Option<Slab<Box<dyn FnOnce() + Send>>>,
}

/// The counters that workers do not keep themselves.
#[derive(Default)]
pub(super) struct Counters {
    pub(super) submitted: CachePadded<AtomicU64>,
    outcomes: [AtomicU64; 6],
    pub(super) shed: AtomicU64,
    pub(super) slow: AtomicU64,
}

impl Counters {
    pub(super) fn record_outcome(&self, outcome: Outcome) {
        self.outcomes[outcome as usize].fetch_add(1, Release);
    }
}

impl Shared {
    pub(crate) fn new(name: &str, config: Config, hooks: Hooks) -> Arc<Self> {
        let (limits, info) = (Limits::new(&config), PoolInfo::new(name));
        let spin_cpu_count = if hooks.is_spin_disabled { 0 } else { get_cpu_count() };
        let pending = Pending {
            waiters: PendingSet::new(),
            max_waiting: limits.max_waiting,
            permits: Some(Slab::new()),
        };
        let shared = Arc::new_cyclic(|this: &Weak<Self>| Self {
            capacity: Capacity::new(limits),
            run_queue: RunQueue::new(),
            idle: Idle::default(),
            workers: WorkerSet::new(limits),
            lifecycle: Lifecycle::default(),
            deadlines: Deadlines::new(),
            shedder: LoadShedder::new(config.target_queue_delay),
            pending: Mutex::new(pending).into(),
            pending_count_hint: AtomicUsize::new(0),
            timer: Timer::new(),
            slow_task_timer: Timer::new(),
            closer: Parker::default(),
            is_closer_missing: Mutex::new(false),
            spin_cpu_count,
            queue_timeout: AtomicTimeout::new(config.queue_timeout),
            config: Mutex::new((config, 0)),
            contexts: Contexts::new(info.clone(), this.clone(), hooks.is_daemon),
            hooks,
            has_logged_priority_failure: AtomicBool::new(false),
            counters: Counters::default(),
            metrics: Metrics::new(name),
            info,
        });
        shared.record_metrics(Event::Changed);
        shared
    }

    pub(crate) fn info(&self) -> &Arc<PoolInfo> {
        &self.info
    }

    pub(crate) fn name(&self) -> &str {
        self.info.name()
    }

    pub(crate) fn create_error(&self, cause: Cause) -> Error {
        Error::new(&self.info, cause, None)
    }

    #[inline]
    pub(crate) fn may_spin(&self) -> bool {
        self.spin_cpu_count > 1
    }

    /// Returns `true` if a hook or a histogram needs each task's queue delay and run time.
    #[inline]
    pub(super) fn times_tasks(&self) -> bool {
        cfg!(feature = "metrics") || self.hooks.after_task.is_some()
    }

    #[inline]
    pub(crate) fn get_submit_context(&self) -> Arc<SubmitContext> {
        self.contexts.get_or_create(Handle::try_current().ok().as_ref())
    }

    pub(crate) fn get_state(&self) -> PoolState {
        self.lifecycle.get_state()
    }

    pub(crate) fn get_limits(&self) -> Limits {
        Limits::new(&self.config.lock().0)
    }

    pub(super) fn call_hook(&self, hook_name: &str, hook: &Hook) {
        if let Some(hook) = hook {
            catch_and_log_panic(self.name(), hook_name, hook);
        }
    }

    #[inline]
    pub(super) fn record_metrics(&self, event: Event) {
        self.metrics.record(event, || {
            let (admitted_count, waiting_count) = self.capacity.get_counts_hint();
            Gauges {
                thread_count: self.workers.get_thread_count(),
                admitted_count,
                waiting_count,
                pending_count: self.pending_count_hint.load(Relaxed),
                is_overloaded: self.shedder.is_overloaded(),
            }
        });
    }

    /// Reads `submitted` last, so that the outcomes never exceed it.
    pub(crate) fn get_stats(self: &Arc<Self>) -> Stats {
        let shed = self.counters.shed.load(Acquire);
        let (stats, nested_slot_count) = self.workers.get_stats();
        let [completed, panicked, rejected, discarded, cancelled, expired] =
            self.counters.outcomes.each_ref().map(|count| count.load(Acquire));
        let pending = self.pending.lock().waiters.len();
        let (admitted_count, waiting_count) = self.get_capacity_counts();
        Stats {
            queued: admitted_count
                .saturating_sub(self.workers.get_parallelism() + nested_slot_count),
            waiting: waiting_count + pending,
            pending,
            is_overloaded: self.shedder.is_overloaded(),
            submitted: self.counters.submitted.load(Acquire),
            completed: stats.completed + completed,
            panicked: stats.panicked + panicked,
            rejected,
            discarded,
            cancelled,
            expired,
            shed,
            slow: self.counters.slow.load(Acquire),
            ..stats
        }
    }

    pub(crate) fn describe_workers(&self) -> Vec<WorkerInfo> {
        self.workers.describe(self.name())
    }

    pub(crate) fn list_running_tasks(&self) -> Vec<TaskRef> {
        self.workers.list_entries().iter().flat_map(|entry| entry.list_running_tasks()).collect()
    }

    pub(super) fn list_first_tasks(&self) -> Vec<TaskRef> {
        let mut tasks: Vec<_> =
            self.workers.list_entries().iter().filter_map(|e| e.get_first_task()).collect();
        tasks.retain(|task| task.queue_state() == Some(QueueState::Assigned));
        tasks
    }

    /// Returns the queued, waiting and pending tasks, each by priority and then in order.
    pub(super) fn list_unstarted_tasks(self: &Arc<Self>) -> Vec<TaskRef> {
        // Under the capacity's lock, no task is listed twice because it moved between these.
        let (queued, waiting) =
            self.update_capacity(|c| (self.run_queue.list_tasks(), c.list_tasks()));
        let mut pending = self.pending.lock().waiters.list_tasks();
        pending.sort_by_key(|task| std::cmp::Reverse(task.priority()));
        [self.list_first_tasks(), queued, waiting, pending].concat()
    }

    pub(crate) fn describe_unstarted_tasks(self: &Arc<Self>) -> Vec<TaskInfo> {
        self.list_unstarted_tasks().iter().map(|task| task.get_info()).collect()
    }
}
