//! The pool's threads, from the decision to spawn one until it is joined.

use std::collections::{BTreeMap, BTreeSet};
use std::mem;
use std::sync::Arc;
use std::time::Duration;

use super::limits::Limits;
use super::worker_entry::WorkerEntry;
use crate::stats::{Stats, WorkerInfo, WorkerState};
use crate::util::sync::Mutex;
use crate::util::sync::atomic::Ordering::{Acquire, Release};
use crate::util::sync::atomic::{AtomicBool, AtomicUsize};
use crate::util::sync::thread::JoinHandle;
use crate::util::time::AtomicTimeout;
use crate::util::time::Timestamp;

/// Why a thread may be needed. The number is the count of admitted tasks.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum SpawnReason {
    /// No worker is idle. One thread at a time is spawned for this, and each checks for the next.
    NoIdleWorker(usize),
    /// A task was admitted.
    Admission(usize),
    /// The limits changed while a task was queued.
    Resize(usize),
    Prestart,
    /// A temporary thread runs a joined task. It does not count towards the limits.
    NestedJoin,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum ExitReason {
    AboveMax,
    KeepAlive,
    Closed,
}

pub(crate) struct WorkerSet {
    /// These are derived from `inner`, so that the usual path of a task does not lock it.
    can_spawn_on_demand: AtomicBool,
    is_above_max: AtomicBool,
    first_task_threshold: AtomicUsize,
    idle_timeout: AtomicTimeout,
    thread_count: AtomicUsize,
    inner: Mutex<Inner>,
}

struct Inner {
    limits: Limits,
    records: BTreeMap<u64, Record>,
    spawn_count: u64,
    /// The unused thread numbers below the highest one in use.
    free_numbers: BTreeSet<usize>,
    /// Records with `is_counted`.
    thread_count: usize,
    /// Counted records whose thread has not called `mark_started`.
    starting_count: usize,
    /// Calls of the thread factory that have not returned.
    factory_call_count: usize,
    has_spawn_failed: bool,
    is_sealed: bool,
    exited_threads: Vec<JoinHandle<()>>,
    /// Holds `largest_threads`, and the counters of removed workers.
    totals: Stats,
}

struct Record {
    entry: Arc<WorkerEntry>,
    thread: Option<JoinHandle<()>>,
    is_started: bool,
    /// `false` for a temporary or exiting thread.
    is_counted: bool,
}

impl WorkerSet {
    pub(crate) fn new(limits: Limits) -> Self {
        let inner = Inner {
            limits,
            records: BTreeMap::new(),
            spawn_count: 0,
            free_numbers: BTreeSet::new(),
            thread_count: 0,
            starting_count: 0,
            factory_call_count: 0,
            has_spawn_failed: false,
            is_sealed: false,
            exited_threads: Vec::new(),
            totals: Stats::default(),
        };
        let set = Self {
            can_spawn_on_demand: AtomicBool::new(false),
            is_above_max: AtomicBool::new(false),
            first_task_threshold: AtomicUsize::new(0),
            idle_timeout: AtomicTimeout::new(None),
            thread_count: AtomicUsize::new(0),
            inner: Mutex::new(inner),
        };
        set.set_limits(limits);
        set
    }

    fn update<R>(&self, operation: impl FnOnce(&mut Inner) -> R) -> R {
        let mut inner = self.inner.lock();
        let output = operation(&mut inner);
        let Inner { limits, thread_count, starting_count, .. } = *inner;
        debug_assert!(starting_count <= thread_count && thread_count <= inner.records.len());
        let can_spawn = starting_count == 0 && thread_count < limits.get_on_demand_threads();
        self.can_spawn_on_demand.store(can_spawn, Release);
        self.is_above_max.store(thread_count > limits.max_threads, Release);
        self.first_task_threshold.store(limits.get_first_task_threshold(thread_count), Release);
        self.idle_timeout.store((thread_count > limits.min_threads).then_some(limits.keep_alive));
        self.thread_count.store(thread_count, Release);
        output
    }

    #[inline]
    pub(crate) fn can_spawn_on_demand(&self) -> bool {
        self.can_spawn_on_demand.load(Acquire)
    }

    #[inline]
    pub(crate) fn is_above_max(&self) -> bool {
        self.is_above_max.load(Acquire)
    }

    /// See [`Limits::get_first_task_threshold`].
    #[inline]
    pub(crate) fn get_first_task_threshold(&self) -> usize {
        self.first_task_threshold.load(Acquire)
    }

    /// Returns how long a worker may now be idle before it exits.
    pub(crate) fn get_idle_timeout(&self) -> Option<Duration> {
        self.idle_timeout.load()
    }

    pub(crate) fn get_thread_count(&self) -> usize {
        self.thread_count.load(Acquire)
    }

    pub(crate) fn set_limits(&self, limits: Limits) {
        self.update(|inner| inner.limits = limits);
    }

    /// Adds a worker if `reason` justifies one. The caller spawns it, then calls `finish_spawn`.
    pub(crate) fn try_add(&self, reason: SpawnReason) -> Option<Arc<WorkerEntry>> {
        self.update(|inner| {
            let (limits, count) = (&inner.limits, inner.thread_count);
            let threshold = limits.get_first_task_threshold(count);
            let is_justified = match reason {
                SpawnReason::NoIdleWorker(admitted) => {
                    inner.starting_count == 0 && limits.needs_thread(count, admitted)
                }
                SpawnReason::Admission(admitted) => admitted > threshold,
                SpawnReason::Resize(admitted) => limits.needs_thread(count, admitted),
                SpawnReason::Prestart => count < limits.core_threads,
                SpawnReason::NestedJoin => true,
            };
            (is_justified && !inner.is_sealed).then(|| inner.add(reason != SpawnReason::NestedJoin))
        })
    }

    /// Records that the factory returned.
    pub(crate) fn finish_spawn(&self, entry: &WorkerEntry, thread: Option<JoinHandle<()>>) {
        self.update(|inner| {
            inner.factory_call_count -= 1;
            match inner.records.get_mut(&entry.id()) {
                Some(record) => record.thread = thread,
                None => inner.exited_threads.extend(thread),
            }
            inner.update_largest_threads();
        });
    }

    /// Records that the worker's thread is running. Returns `false` if its spawn counted as failed.
    pub(crate) fn mark_started(&self, entry: &WorkerEntry) -> bool {
        self.update(|inner| {
            let Some(record) = inner.records.get_mut(&entry.id()) else { return false };
            record.is_started = true;
            inner.starting_count -= usize::from(record.is_counted);
            inner.update_largest_threads();
            true
        })
    }

    /// Removes a worker whose thread will never run. Returns `false` if it has started after all.
    pub(crate) fn remove_unstarted(&self, entry: &WorkerEntry) -> bool {
        self.update(|inner| {
            let record = inner.records.get(&entry.id());
            let Some(record) = record.filter(|record| !record.is_started) else { return false };
            inner.starting_count -= usize::from(record.is_counted);
            inner.thread_count -= usize::from(record.is_counted);
            inner.has_spawn_failed = true;
            inner.remove(entry);
            true
        })
    }

    /// Stops counting the worker if `reason` applies. It must then exit and call `remove_exited`.
    pub(crate) fn try_exit(&self, entry: &WorkerEntry, reason: ExitReason) -> bool {
        self.update(|inner| {
            let min_count = match reason {
                ExitReason::AboveMax => inner.limits.max_threads,
                ExitReason::KeepAlive => inner.limits.min_threads,
                ExitReason::Closed => 0,
            };
            let may_exit = inner.thread_count > min_count;
            if may_exit && let Some(record) = inner.records.get_mut(&entry.id()) {
                record.is_counted = false;
                inner.thread_count -= 1;
            }
            may_exit
        })
    }

    /// Removes an exiting worker. If `should_join`, returns the threads that exited earlier, for it to
    /// join, so that they do not accumulate.
    pub(crate) fn remove_exited(
        &self,
        entry: &WorkerEntry,
        should_join: bool,
    ) -> Vec<JoinHandle<()>> {
        let mut inner = self.inner.lock();
        let earlier = if should_join { mem::take(&mut inner.exited_threads) } else { Vec::new() };
        inner.remove(entry);
        earlier
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.inner.lock().is_empty()
    }

    /// If no worker is left, prevents further spawns and returns the threads to join.
    pub(crate) fn try_seal(&self) -> Option<Vec<JoinHandle<()>>> {
        let mut inner = self.inner.lock();
        inner.is_sealed = inner.is_empty();
        inner.is_sealed.then(|| mem::take(&mut inner.exited_threads))
    }

    /// Prevents spawns if there has been none.
    pub(crate) fn try_seal_unused(&self) -> bool {
        let mut inner = self.inner.lock();
        inner.is_sealed |= inner.spawn_count == 0;
        inner.is_sealed
    }

    /// Returns when a worker last started a task.
    #[cold]
    pub(crate) fn get_last_start_time(&self) -> Timestamp {
        self.list_entries().iter().map(|e| e.get_last_start_time()).max().unwrap_or_default()
    }

    pub(crate) fn list_entries(&self) -> Vec<Arc<WorkerEntry>> {
        self.inner.lock().records.values().map(|record| record.entry.clone()).collect()
    }

    /// Returns how many tasks can run at once on the threads that exist or will be spawned on demand.
    pub(crate) fn get_parallelism(&self) -> usize {
        let inner = self.inner.lock();
        let can_grow = inner.limits.is_threads_first && !inner.has_spawn_failed;
        inner.thread_count.max(if can_grow { inner.limits.max_threads } else { 0 })
    }

    /// Returns the fields of `Stats` that workers own, and the slots held by tasks in nested joins.
    pub(crate) fn get_stats(&self) -> (Stats, usize) {
        let inner = self.inner.lock();
        let (mut stats, mut slot_count) =
            (Stats { threads: inner.thread_count, ..inner.totals }, 0);
        for record in inner.records.values() {
            let counts = record.entry.get_counts();
            stats.active += usize::from(counts.is_active && record.is_counted);
            stats.completed += counts.completed_count;
            stats.panicked += counts.panicked_count;
            slot_count += counts.slot_count;
        }
        (stats, slot_count.saturating_sub(stats.active))
    }

    pub(crate) fn describe(&self, pool_name: &str) -> Vec<WorkerInfo> {
        let inner = self.inner.lock();
        let describe = |record: &Record| {
            let idle_state = match self.get_idle_timeout() {
                _ if !record.is_counted => WorkerState::Exiting,
                Some(_) => WorkerState::TimedWaiting,
                None => WorkerState::Waiting,
            };
            record.entry.describe(pool_name, idle_state)
        };
        inner.records.values().map(describe).collect()
    }
}

impl Inner {
    fn is_empty(&self) -> bool {
        self.records.is_empty() && self.factory_call_count == 0
    }

    fn add(&mut self, is_counted: bool) -> Arc<WorkerEntry> {
        let number = self.free_numbers.pop_first().unwrap_or(self.records.len() + 1);
        let entry = Arc::new(WorkerEntry::new(self.spawn_count, number));
        let record = Record { entry: entry.clone(), thread: None, is_started: false, is_counted };
        self.records.insert(entry.id(), record);
        self.spawn_count += 1;
        self.thread_count += usize::from(is_counted);
        self.starting_count += usize::from(is_counted);
        self.factory_call_count += 1;
        self.has_spawn_failed = false;
        entry
    }

    fn remove(&mut self, entry: &WorkerEntry) {
        let counts = entry.get_counts();
        self.totals.completed += counts.completed_count;
        self.totals.panicked += counts.panicked_count;
        self.exited_threads
            .extend(self.records.remove(&entry.id()).and_then(|record| record.thread));
        self.free_numbers.insert(entry.number());
        while self.free_numbers.remove(&(self.records.len() + self.free_numbers.len())) {}
    }

    /// A thread counts once it is known to exist: it has started, or its factory has returned.
    fn update_largest_threads(&mut self) {
        let unconfirmed_count = self.starting_count.min(self.factory_call_count);
        self.totals.largest_threads =
            self.totals.largest_threads.max(self.thread_count - unconfirmed_count);
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::config::{Config, Growth};

    fn start_worker(set: &WorkerSet, reason: SpawnReason) -> Option<Arc<WorkerEntry>> {
        let entry = set.try_add(reason)?;
        set.finish_spawn(&entry, None);
        set.mark_started(&entry).then_some(entry)
    }

    #[test]
    fn on_demand_threads_start_one_at_a_time_and_only_for_a_task_without_one() {
        let set = WorkerSet::new(Limits::new(&Config::io()));
        let first = set.try_add(SpawnReason::NoIdleWorker(2)).unwrap();
        assert!(!set.can_spawn_on_demand() && set.try_add(SpawnReason::NoIdleWorker(2)).is_none());
        assert!(set.mark_started(&first) && set.try_add(SpawnReason::NoIdleWorker(1)).is_none());
        assert!(set.try_add(SpawnReason::NoIdleWorker(2)).is_some());
    }

    #[test]
    fn a_resize_below_core_adds_no_worker_once_every_task_has_one() {
        let set =
            WorkerSet::new(Limits::new(&Config { growth: Growth::QueueFirst, ..Config::fixed(5) }));
        let is_added = [(); 3].map(|()| set.try_add(SpawnReason::Resize(2)).is_some());
        assert_eq!(is_added, [true, true, false]);
    }

    #[test]
    fn the_lowest_free_number_is_reused_and_core_threads_do_not_time_out() {
        let set = WorkerSet::new(Limits::new(&Config { core_threads: 1, ..Config::io() }));
        let start = || start_worker(&set, SpawnReason::NoIdleWorker(9)).unwrap();
        let entries = [start(), start(), start()];
        let exits = [0, 2, 1].map(|index| set.try_exit(&entries[index], ExitReason::KeepAlive));
        assert_eq!((exits, set.get_idle_timeout()), ([true, true, false], None));
        [0, 2].into_iter().for_each(|index| _ = set.remove_exited(&entries[index], true));
        assert_eq!([start().number(), start().number(), start().number()], [1, 3, 4]);
    }

    #[test]
    fn a_failed_spawn_leaks_no_count_and_a_sealed_set_adds_no_worker() {
        let set = WorkerSet::new(Limits::new(&Config::single()));
        let entry = set.try_add(SpawnReason::Prestart).unwrap();
        assert!(set.remove_unstarted(&entry) && set.try_seal().is_none());
        set.finish_spawn(&entry, None);
        assert!(!set.mark_started(&entry) && set.try_seal().is_some());
        assert_eq!(set.get_stats().0, Stats::default());
        assert!(set.try_add(SpawnReason::Prestart).is_none());
    }
}
