//! Applies each operation to a pool and to the model, and compares the two.

use std::collections::BTreeMap;
use std::task::{Context, Poll, Waker};
use std::thread;
use std::time::Duration;

use futures::FutureExt;
use offramp::*;

use crate::common::*;
use crate::model::{Model, Snapshot};
use crate::operation::{HandleAction, Limit, MAX_CONCURRENCY, Operation, Submission, SubmitApi};

/// The limits from this index on are keys.
const FIRST_KEY_INDEX: usize = 2;

enum Reservation {
    /// With the wake-ups since its last poll.
    Future(Reserve, Counter),
    Permit(Permit),
}

pub struct Harness {
    /// How long the pool may take to reach the model's state.
    timeout: Duration,
    model: Model,
    pool: ThreadPool,
    limited: [LimitedPool; FIRST_KEY_INDEX],
    keyed: KeyedPool<usize>,
    /// These are indexed by id, which is the index of the operation that created the entry.
    latches: BTreeMap<usize, Latch>,
    handles: BTreeMap<usize, JoinHandle<()>>,
    executions: BTreeMap<usize, Execute>,
    reservations: BTreeMap<usize, Reservation>,
    /// The other tasks are named after their id, which a permit of `try_reserve` cannot do.
    permit_task_ids: BTreeMap<TaskId, usize>,
}

fn select_id<'a>(
    ids: impl DoubleEndedIterator<Item = &'a usize> + Clone,
    index: usize,
) -> Option<usize> {
    ids.rev().cycle().nth(index).copied()
}

impl Harness {
    pub fn new(config: &Config, timeout: Duration) -> Self {
        let pool = Builder::from(config.clone()).build().unwrap();
        Self {
            timeout,
            model: Model::new(config.clone()),
            limited: std::array::from_fn(|index| pool.limited(MAX_CONCURRENCY[index])),
            keyed: pool.keyed(MAX_CONCURRENCY[FIRST_KEY_INDEX]),
            pool,
            latches: BTreeMap::new(),
            handles: BTreeMap::new(),
            executions: BTreeMap::new(),
            reservations: BTreeMap::new(),
            permit_task_ids: BTreeMap::new(),
        }
    }

    /// Returns a task that blocks on its latch, unless its caller runs it.
    fn create_task(&mut self, id: usize) -> impl FnOnce() + Send + use<> {
        let (latch, caller) = (Latch::new(), thread::current().id());
        let wait_on_latch = latch.make_task();
        self.latches.insert(id, latch);
        move || _ = (thread::current().id() != caller).then(wait_on_latch)
    }

    fn with_builder<R>(
        &self,
        id: usize,
        limit: Option<Limit>,
        call: impl FnOnce(TaskBuilder<'_>) -> R,
    ) -> R {
        let call = |builder: TaskBuilder<'_>| call(builder.name(id.to_string()));
        let Some(Limit { index, max_pending }) = limit else { return call(self.pool.task()) };
        match self.limited.get(index) {
            Some(limited) => call(limited.clone().max_pending(max_pending).task()),
            None => call(self.keyed.clone().max_pending(max_pending).task(index)),
        }
    }

    fn submit_task(&mut self, id: usize, submission: &Submission) {
        self.model.submit_task(id, submission);
        let task = self.create_task(id);
        let (mut handle, mut execution) = (None, None);
        self.with_builder(id, submission.limit, |mut builder| {
            if let Some(policy) = &submission.policy {
                builder = builder.rejection(policy.clone()).queue_timeout(HOUR);
            }
            builder = builder.priority(submission.priority);
            match submission.api {
                SubmitApi::Submit => handle = Some(builder.submit(task)),
                SubmitApi::Execute => execution = Some(builder.execute(task)),
                SubmitApi::TrySubmit => {
                    let error_kind = match builder.try_submit(task) {
                        Ok(admitted) => handle.replace(admitted).and(None),
                        Err(rejected) => Some(rejected.kind()),
                    };
                    assert_eq!(error_kind, self.model.get_outcome(id).and_then(|o| o.error));
                }
            }
        });
        self.handles.extend(handle.map(|handle| (id, handle)));
        self.executions.extend(execution.map(|execution| (id, execution)));
    }

    fn use_handle(&mut self, id: usize, action: HandleAction) {
        match action {
            HandleAction::Abort => {
                self.handles[&id].abort();
                self.model.cancel_task(id);
            }
            HandleAction::TryCancel => {
                assert_eq!(self.handles[&id].try_cancel(), self.model.cancel_task(id));
            }
            HandleAction::Drop => drop(self.handles.remove(&id)),
            HandleAction::PollAndDrop => {
                assert_pending_with(&mut self.handles.remove(&id).unwrap(), Waker::noop());
                if self.model.is_waiting(id) {
                    self.model.cancel_task(id);
                }
            }
        }
    }

    fn poll_reservation(&mut self, id: usize) {
        let Some(Reservation::Future(reserve, wake_count)) = self.reservations.get_mut(&id) else {
            return;
        };
        *wake_count = Counter::default();
        let poll = reserve.poll_unpin(&mut Context::from_waker(&wake_count.make_waker()));
        let actual = poll.map(|result| match result {
            Ok(permit) => Ok(_ = self.reservations.insert(id, Reservation::Permit(permit))),
            Err(error) => Err(error.kind()),
        });
        assert_eq!(actual, self.model.poll_reservation(id));
        if let Poll::Ready(Err(_)) = actual {
            self.drop_reservation(id);
        }
    }

    fn drop_reservation(&mut self, id: usize) {
        self.reservations.remove(&id);
        self.model.drop_reservation(id);
    }

    fn use_permit(&mut self, id: usize) {
        self.poll_reservation(id);
        if let Some(Reservation::Permit(_)) = self.reservations.get(&id)
            && let Some(Reservation::Permit(permit)) = self.reservations.remove(&id)
        {
            let handle = permit.submit(self.create_task(id));
            self.permit_task_ids.insert(handle.id(), id);
            self.handles.insert(id, handle);
            self.model.use_permit(id);
        }
    }

    fn finish_task(&mut self, id: usize) {
        self.latches.remove(&id);
        self.model.finish_task(id);
    }

    fn close_pool(&mut self) {
        while let Some(id) = self.model.find_racing_reservation() {
            self.drop_reservation(id);
            self.assert_matches_model();
        }
        self.pool.close();
        self.model.close();
    }

    pub fn apply_operation(&mut self, id: usize, operation: &Operation) {
        let select_reservation = |index| select_id(self.reservations.keys(), index);
        match *operation {
            Operation::Submit(ref submission) => self.submit_task(id, submission),
            Operation::FinishTask(index) => {
                _ = select_id(self.model.running().iter(), index).map(|id| self.finish_task(id));
            }
            Operation::UseHandle(index, action) => {
                _ = select_id(self.handles.keys(), index).map(|id| self.use_handle(id, action));
            }
            Operation::Reserve(priority, limit) => {
                let reserve =
                    self.with_builder(id, limit, |task| task.priority(priority).reserve());
                self.reservations.insert(id, Reservation::Future(reserve, Counter::default()));
                self.model.create_reservation(id, priority, limit.map(|limit| limit.index));
                self.poll_reservation(id);
            }
            Operation::TryReserve => {
                let insert = |permit| _ = self.reservations.insert(id, Reservation::Permit(permit));
                let actual = self.pool.try_reserve().map(insert).map_err(|error| error.kind());
                assert_eq!(actual, self.model.try_reserve(id));
            }
            Operation::PollReservation(index) => {
                _ = select_reservation(index).map(|id| self.poll_reservation(id));
            }
            Operation::DropReservation(index) => {
                _ = select_reservation(index).map(|id| self.drop_reservation(id));
            }
            Operation::UsePermit(index) => {
                _ = select_reservation(index).map(|id| self.use_permit(id))
            }
            Operation::Reconfigure(ref new_config) => {
                self.pool.reconfigure(|config| config.clone_from(new_config)).unwrap();
                self.model.set_config(new_config.clone());
            }
            Operation::Prestart => {
                assert_eq!(
                    self.pool.prestart_core_threads().unwrap(),
                    self.model.prestart_threads()
                );
            }
            Operation::Close => self.close_pool(),
            Operation::ShutdownNow => {
                let jobs = self.pool.shutdown_now();
                let ids: Vec<_> = jobs.iter().map(|job| self.get_id(&job.info())).collect();
                assert_eq!(ids, self.model.stop());
            }
        }
        self.assert_matches_model();
    }

    fn get_id(&self, task: &TaskInfo) -> usize {
        task.name().map_or_else(|| self.permit_task_ids[&task.id()], |name| name.parse().unwrap())
    }

    fn get_snapshot(&self) -> Snapshot {
        let stats = self.pool.stats();
        let started = self.latches.iter().filter(|(_, latch)| latch.waiter_count() > 0);
        Snapshot {
            state: self.pool.state(),
            running_ids: started.map(|(id, _)| *id).collect(),
            unstarted_ids: self.pool.queued_tasks().iter().map(|task| self.get_id(task)).collect(),
            threads: stats.threads,
            active: stats.active,
            queued: stats.queued,
            waiting: stats.waiting,
            pending: stats.pending,
            submitted: stats.submitted,
            outcome_counts: [stats.completed, stats.rejected, stats.discarded, stats.cancelled],
            limit_counts: std::array::from_fn(|index| {
                let limited = self.limited.get(index);
                let stats = limited.map_or_else(|| self.keyed.stats(&index), LimitedPool::stats);
                (stats.in_flight, stats.pending)
            }),
        }
    }

    fn assert_matches_model(&mut self) {
        wait_until_eq_within(self.timeout, || self.get_snapshot(), self.model.get_snapshot());
        for (&id, reservation) in &self.reservations {
            if let Reservation::Future(_, wake_count) = reservation {
                let expected = usize::from(!self.model.is_waiting(id));
                wait_until_eq_within(self.timeout, || wake_count.get(), expected);
            }
        }
        self.handles.retain(|&id, handle| {
            let Some(outcome) = self.model.get_outcome(id) else {
                assert!(!handle.is_finished(), "the handle of task {id} resolved early");
                return true;
            };
            assert_eq!(get_error_kind(block_on(handle)), outcome.error, "task {id}");
            false
        });
        self.executions.retain(|&id, execution| {
            let error = self.model.get_outcome(id).and_then(|outcome| outcome.error);
            let expected = error.filter(|&kind| kind != ErrorKind::Discarded);
            let expected = (!self.model.is_waiting(id)).then_some(expected);
            assert_eq!(execution.now_or_never().map(get_error_kind), expected, "task {id}");
            expected.is_none()
        });
    }

    /// Closes the pool, and finishes its tasks one at a time.
    pub fn drain_pool(mut self) {
        self.apply_operation(0, &Operation::Close);
        while !self.model.running().is_empty() {
            self.apply_operation(0, &Operation::FinishTask(0));
        }
        block_on(self.pool.terminated());
        assert_quiescent(&self.pool);
        self.reservations.clear();
        assert_eq!(self.keyed.key_count(), 0);
    }
}
