//! A sequential, unoptimized model of the pool and its concurrency limits.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};
use std::task::Poll;

use offramp::{Config, ErrorKind, Growth, PoolState, Priority, Queue, Rejection};

use crate::aging_queue::{AgingQueue, Entry};
use crate::operation::{MAX_CONCURRENCY, Submission, SubmitApi};

#[derive(Clone, Copy)]
pub struct Outcome {
    /// An index into `Snapshot::outcome_counts`.
    counter_index: usize,
    pub error: Option<ErrorKind>,
}

const COMPLETED: Outcome = Outcome { counter_index: 0, error: None };
const FULL: Outcome = Outcome { counter_index: 1, error: Some(ErrorKind::Full) };
const SHUT_DOWN: Outcome = Outcome { counter_index: 1, error: Some(ErrorKind::ShutDown) };
const DISCARDED: Outcome = Outcome { counter_index: 2, error: Some(ErrorKind::Discarded) };
const CANCELLED: Outcome = Outcome { counter_index: 3, error: Some(ErrorKind::Cancelled) };
const RETURNED: Outcome = Outcome { counter_index: 3, error: Some(ErrorKind::ShutDown) };

/// What a user can observe of a quiescent pool.
#[derive(Debug, PartialEq)]
pub struct Snapshot {
    pub state: PoolState,
    pub running_ids: BTreeSet<usize>,
    pub unstarted_ids: Vec<usize>,
    pub threads: usize,
    pub active: usize,
    pub queued: usize,
    pub waiting: usize,
    pub pending: usize,
    pub submitted: u64,
    /// Completed, rejected, discarded and cancelled.
    pub outcome_counts: [u64; 4],
    /// The in-flight and pending counts of each limit.
    pub limit_counts: [(usize, usize); 4],
}

pub struct Model {
    config: Config,
    state: PoolState,
    threads: usize,
    submitted: u64,
    running: BTreeSet<usize>,
    run_queue: AgingQueue,
    wait_queue: AgingQueue,
    /// The reservations that hold a slot.
    permits: BTreeSet<usize>,
    /// The priority of each reservation, until it is used or dropped.
    reservations: BTreeMap<usize, Priority>,
    /// The limit index of each task or reservation that is in flight under a limit.
    in_flight: BTreeMap<usize, usize>,
    /// With their limit index, in submission order.
    pending: Vec<(Entry, usize)>,
    outcomes: BTreeMap<usize, Outcome>,
}

/// Returns the tasks by descending priority, then in order.
fn list_task_ids<'a>(entries: impl IntoIterator<Item = &'a Entry>) -> Vec<usize> {
    let mut tasks: Vec<_> = entries.into_iter().filter(|entry| entry.is_task).collect();
    tasks.sort_by_key(|task| Reverse(task.priority));
    tasks.iter().map(|task| task.id).collect()
}

/// Observations.
impl Model {
    pub fn get_snapshot(&self) -> Snapshot {
        let count_outcomes = |index| {
            self.outcomes.values().filter(|outcome| outcome.counter_index == index).count() as u64
        };
        Snapshot {
            state: self.state,
            running_ids: self.running.clone(),
            unstarted_ids: [list_task_ids(self.run_queue.entries()), self.list_unadmitted_ids()]
                .concat(),
            threads: self.threads,
            active: self.running.len(),
            queued: self.run_queue.entries().len(),
            waiting: self.wait_queue.entries().len() + self.pending.len(),
            pending: self.pending.len(),
            submitted: self.submitted,
            outcome_counts: std::array::from_fn(count_outcomes),
            limit_counts: std::array::from_fn(|index| {
                (self.count_in_flight(index), self.list_pending(index).count())
            }),
        }
    }

    pub fn running(&self) -> &BTreeSet<usize> {
        &self.running
    }

    pub fn get_outcome(&self, id: usize) -> Option<Outcome> {
        self.outcomes.get(&id).copied()
    }

    /// Returns the waiting tasks, then the pending ones.
    fn list_unadmitted_ids(&self) -> Vec<usize> {
        [list_task_ids(self.wait_queue.entries()), self.list_pending_ids()].concat()
    }

    fn list_pending_ids(&self) -> Vec<usize> {
        list_task_ids(self.pending.iter().map(|(entry, _)| entry))
    }

    /// Returns `true` if `id` is in the wait queue or pending.
    pub fn is_waiting(&self, id: usize) -> bool {
        let pending = self.pending.iter().map(|(entry, _)| entry);
        pending.chain(self.wait_queue.entries()).any(|entry| entry.id == id)
    }

    /// Returns a reservation whose revocation by `close` would race with another thread, so that the
    /// resulting state is unspecified: its successor competes with the other tasks that `close` admits
    /// or promotes, and with the exit of an idle overflow thread.
    pub fn find_racing_reservation(&self) -> Option<usize> {
        let has_successor = |id: &usize| {
            let limit_index = self.in_flight.get(id);
            limit_index.is_some_and(|&index| self.list_pending(index).any(|entry| entry.is_task))
        };
        let ids: Vec<_> = self.reservations.keys().copied().filter(has_successor).collect();
        let is_racing = ids.len() > 1
            || self.wait_queue.entries().iter().any(|entry| entry.is_task)
            || self.is_queue_first() && self.threads > self.running.len();
        ids.first().copied().filter(|_| is_racing)
    }

    fn get_bound(&self) -> usize {
        match self.config.queue {
            Queue::Bounded(bound) => bound,
            Queue::Handoff => 0,
            _ => 1 << 30,
        }
    }

    fn is_queue_first(&self) -> bool {
        self.config.growth == Growth::QueueFirst
            || self.config.growth == Growth::Auto && self.config.queue != Queue::Unbounded
    }

    fn count_admitted(&self) -> usize {
        self.running.len() + self.run_queue.entries().len()
    }

    fn has_capacity(&self) -> bool {
        self.count_admitted() + self.permits.len() < self.config.max_threads + self.get_bound()
    }

    fn is_closed(&self) -> bool {
        self.state != PoolState::Running
    }

    /// Returns `true` if `QueueFirst` growth spawns a thread at `admitted_count` tasks.
    fn should_spawn_worker(&self, admitted_count: usize) -> bool {
        let is_required = self.threads < self.config.core_threads.max(1)
            || admitted_count > self.threads + self.get_bound();
        self.is_queue_first() && self.threads < self.config.max_threads && is_required
    }

    fn count_in_flight(&self, limit_index: usize) -> usize {
        self.in_flight.values().filter(|&&index| index == limit_index).count()
    }

    fn is_at_limit(&self, limit_index: usize) -> bool {
        self.count_in_flight(limit_index) == MAX_CONCURRENCY[limit_index]
    }

    fn list_pending(&self, limit_index: usize) -> impl Iterator<Item = &Entry> {
        self.pending.iter().filter(move |(_, index)| *index == limit_index).map(|(entry, _)| entry)
    }
}

/// Transitions.
impl Model {
    pub fn new(config: Config) -> Self {
        Self {
            config,
            state: PoolState::Running,
            threads: 0,
            submitted: 0,
            running: BTreeSet::new(),
            run_queue: AgingQueue::default(),
            wait_queue: AgingQueue::default(),
            permits: BTreeSet::new(),
            reservations: BTreeMap::new(),
            in_flight: BTreeMap::new(),
            pending: Vec::new(),
            outcomes: BTreeMap::new(),
        }
    }

    fn grant_slots(&mut self) {
        while self.has_capacity()
            && let Some(waiter) = self.wait_queue.pop()
        {
            match waiter {
                task if task.is_task => self.run_queue.push(task),
                _ => _ = self.permits.insert(waiter.id),
            }
        }
    }

    /// Grants slots, and spawns, starts and exits until nothing changes.
    fn dispatch_tasks(&mut self) {
        self.threads = self.threads.min(self.config.max_threads.max(self.running.len()));
        self.grant_slots();
        // Queue-first growth starts a thread for each queued task at most, even if others are idle.
        for _ in 0..self.run_queue.entries().len() {
            self.threads += usize::from(self.should_spawn_worker(self.count_admitted()));
        }
        let max_running = if self.is_queue_first() {
            self.threads.min(self.config.max_threads)
        } else {
            self.config.max_threads
        };
        while self.running.len() < max_running
            && let Some(task) = self.run_queue.pop()
        {
            self.running.insert(task.id);
        }
        self.threads = if self.is_closed() {
            self.running.len()
        } else {
            self.threads.max(self.running.len())
        };
        if self.is_closed() && self.threads == 0 {
            self.state = PoolState::Terminated;
        }
    }

    fn admit_task(&mut self, task: Entry) {
        if self.should_spawn_worker(self.count_admitted() + 1) {
            self.threads += 1;
            self.running.insert(task.id);
        } else {
            self.run_queue.push(task);
        }
    }

    /// Removes a task or reservation. Its slot is granted first, and then its unit of a limit.
    fn remove_entry(&mut self, id: usize) {
        self.running.remove(&id);
        self.permits.remove(&id);
        self.run_queue.remove(id);
        self.wait_queue.remove(id);
        self.pending.retain(|(entry, _)| entry.id != id);
        self.grant_slots();
        if let Some(limit_index) = self.in_flight.remove(&id)
            && let Some(position) = self.pending.iter().position(|(_, index)| *index == limit_index)
        {
            let (next, _) = self.pending.remove(position);
            self.in_flight.insert(next.id, limit_index);
            // A reservation asks for its slot at its next poll.
            if next.is_task {
                self.wait_queue.push(next);
            }
        }
    }

    fn end_task(&mut self, id: usize, outcome: Outcome) {
        self.outcomes.insert(id, outcome);
        self.remove_entry(id);
        self.dispatch_tasks();
    }

    pub fn submit_task(&mut self, id: usize, submission: &Submission) {
        self.submitted += 1;
        let task = Entry { id, priority: submission.priority, is_task: true };
        match self.try_enqueue_task(task, submission) {
            Ok(()) => self.dispatch_tasks(),
            Err(outcome) => self.end_task(id, outcome),
        }
    }

    fn try_enqueue_task(&mut self, task: Entry, submission: &Submission) -> Result<(), Outcome> {
        let is_try = submission.api == SubmitApi::TrySubmit;
        match submission.limit {
            _ if self.is_closed() => return Err(SHUT_DOWN),
            Some(limit) if self.is_at_limit(limit.index) => {
                if is_try
                    || list_task_ids(self.list_pending(limit.index)).len() >= limit.max_pending
                    || self.list_pending_ids().len() >= self.config.max_waiting
                {
                    return Err(FULL);
                }
                self.pending.push((task, limit.index));
                return Ok(());
            }
            limit => self.in_flight.extend(limit.map(|limit| (task.id, limit.index))),
        }
        let can_wait = list_task_ids(self.wait_queue.entries()).len() < self.config.max_waiting;
        let oldest_lowest = self.run_queue.entries().iter().min_by_key(|entry| entry.priority);
        let victim = oldest_lowest.filter(|entry| entry.priority <= task.priority).copied();
        match (submission.policy.as_ref().unwrap_or(&self.config.rejection), victim) {
            _ if self.has_capacity() => self.admit_task(task),
            _ if is_try => return Err(FULL),
            (Rejection::Wait | Rejection::WaitFor(_), _) if can_wait => self.wait_queue.push(task),
            (Rejection::DiscardOldest, Some(victim)) => {
                self.run_queue.remove(victim.id);
                self.admit_task(task);
                self.end_task(victim.id, DISCARDED);
            }
            (Rejection::Discard | Rejection::DiscardOldest, _) => return Err(DISCARDED),
            (Rejection::CallerRuns, _) => return Err(COMPLETED),
            _ => return Err(FULL),
        }
        Ok(())
    }

    pub fn finish_task(&mut self, id: usize) {
        self.end_task(id, COMPLETED);
    }

    /// Returns `true` if the task was unstarted.
    pub fn cancel_task(&mut self, id: usize) -> bool {
        let is_unstarted = !self.running.contains(&id) && !self.outcomes.contains_key(&id);
        if is_unstarted {
            self.end_task(id, CANCELLED);
        }
        is_unstarted
    }

    /// Enters the limit, as the first poll does. `poll_reservation` must follow.
    pub fn create_reservation(&mut self, id: usize, priority: Priority, limit: Option<usize>) {
        self.reservations.insert(id, priority);
        match limit.filter(|_| !self.is_closed()) {
            Some(index) if self.is_at_limit(index) => {
                self.pending.push((Entry { id, priority, is_task: false }, index));
            }
            limit => self.in_flight.extend(limit.map(|index| (id, index))),
        }
    }

    pub fn poll_reservation(&mut self, id: usize) -> Poll<Result<(), ErrorKind>> {
        if self.is_closed() {
            return Poll::Ready(Err(ErrorKind::ShutDown));
        }
        if !self.permits.contains(&id) && !self.is_waiting(id) {
            self.wait_queue.push(Entry { id, priority: self.reservations[&id], is_task: false });
            self.grant_slots();
        }
        if self.permits.contains(&id) { Poll::Ready(Ok(())) } else { Poll::Pending }
    }

    pub fn try_reserve(&mut self, id: usize) -> Result<(), ErrorKind> {
        if self.is_closed() {
            return Err(ErrorKind::ShutDown);
        }
        if !self.has_capacity() {
            return Err(ErrorKind::Full);
        }
        self.reservations.insert(id, Priority::Normal);
        self.permits.insert(id);
        Ok(())
    }

    pub fn drop_reservation(&mut self, id: usize) {
        self.reservations.remove(&id);
        self.remove_entry(id);
        self.dispatch_tasks();
    }

    /// The task has the id of its reservation.
    pub fn use_permit(&mut self, id: usize) {
        self.submitted += 1;
        let priority = self.reservations.remove(&id).unwrap();
        if !self.permits.remove(&id) {
            return self.end_task(id, SHUT_DOWN);
        }
        self.admit_task(Entry { id, priority, is_task: true });
        self.dispatch_tasks();
    }

    pub fn set_config(&mut self, config: Config) {
        self.config = config;
        self.dispatch_tasks();
    }

    pub fn prestart_threads(&mut self) -> usize {
        let missing_count = if self.is_closed() {
            0
        } else {
            self.config.core_threads.saturating_sub(self.threads)
        };
        self.threads += missing_count;
        self.dispatch_tasks();
        missing_count
    }

    pub fn close(&mut self) {
        self.state = self.state.max(PoolState::Shutdown);
        let ids: Vec<_> = self.reservations.keys().copied().collect();
        ids.iter().for_each(|&id| self.wait_queue.remove(id));
        self.pending.retain(|(entry, _)| entry.is_task);
        self.permits.clear();
        ids.into_iter().for_each(|id| self.remove_entry(id));
        self.dispatch_tasks();
    }

    /// Returns the unstarted tasks. Each start would have admitted one waiter before the next start.
    pub fn stop(&mut self) -> Vec<usize> {
        self.state = self.state.max(PoolState::Stop);
        self.reservations.keys().for_each(|&id| self.wait_queue.remove(id));
        let pop_task = || {
            self.wait_queue.pop().into_iter().for_each(|task| self.run_queue.push(task));
            self.run_queue.pop()
        };
        let mut unstarted: Vec<_> = std::iter::from_fn(pop_task).collect();
        unstarted.extend(self.pending.drain(..).map(|(entry, _)| entry));
        let ids: Vec<_> = unstarted.iter().filter(|e| e.is_task).map(|task| task.id).collect();
        self.outcomes.extend(ids.iter().map(|&id| (id, RETURNED)));
        self.in_flight.retain(|id, _| !ids.contains(id));
        self.close();
        ids
    }
}
