//! A new task's path on its submitter's thread: concurrency limit, slot, rejection policy.

use std::panic::resume_unwind;
use std::sync::Arc;
use std::time::Duration;

use super::finish::abort_task;
use super::limit::Limit;
use super::metrics::Event;
use super::shared::{DeadlineKind, Shared};
use super::spawn::SpawnFailure;
use crate::config::{Rejection, RejectionAction};
use crate::error::Cause;
use crate::scheduler::{AcquireError, Limits, Waiter};
use crate::stats::Outcome;
use crate::task::{Claimed, Job, QueueState, Scope, TaskRef};
use crate::util::panic::{catch_and_log_panic, catch_panic, catch_unwind, drop_user_value, log};
use crate::util::sync::atomic::Ordering::Relaxed;
use crate::util::time::Timestamp;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum SubmitMode {
    Normal,
    /// Ignores the rejection policy, and never becomes pending.
    Try,
    /// The caller has a permit. It has also put the permit's limit, if any, in the task.
    Permit,
    /// The caller has a permit whose unit of a limit was revoked, because the pool is closing.
    RevokedPermit,
}

/// The settings of one task that replace the pool's.
#[derive(Clone)]
pub(crate) struct SubmitOptions {
    pub(crate) mode: SubmitMode,
    pub(crate) rejection: Option<Rejection>,
    pub(crate) queue_timeout: Option<Duration>,
    /// With its `max_pending`.
    pub(crate) limit: Option<(Arc<Limit>, usize)>,
}

impl SubmitOptions {
    pub(crate) const DEFAULT: Self =
        Self { mode: SubmitMode::Normal, rejection: None, queue_timeout: None, limit: None };
}

/// The state of a task when its submission returns.
#[must_use]
pub(crate) enum Submission {
    Admitted {
        is_worker_awake: bool,
    },
    /// Waiting or pending.
    Waiting,
    /// The caller must call `fail_task`, and may take the closure first.
    Rejected(Box<(Claimed, Cause)>),
    /// The rejection policy has dropped, run or taken it.
    Handled,
}

impl Submission {
    fn reject(task: Claimed, cause: Cause) -> Self {
        Self::Rejected(Box::new((task, cause)))
    }
}

impl Shared {
    /// Returns what happened to the task. `task_ref` is another reference to it.
    pub(crate) fn submit_task(
        self: &Arc<Self>,
        mut task: Claimed,
        task_ref: &TaskRef,
        options: &SubmitOptions,
    ) -> Submission {
        self.counters.submitted.fetch_add(1, Relaxed);
        let expiry = self.prepare_task(&mut task, options);
        let submission = match &options.limit {
            None => self.admit_task(task, task_ref, options),
            Some((limit, max_pending)) => {
                self.admit_under_limit(task, task_ref, options, limit, *max_pending)
            }
        };
        if let Submission::Admitted { .. } | Submission::Waiting = submission {
            if let Some((deadline, timeout)) = expiry {
                self.add_deadline(deadline, task_ref, DeadlineKind::Start(timeout));
            }
            self.track_queue_delay(task_ref);
        }
        self.record_metrics(Event::Submitted);
        submission
    }

    #[inline(never)]
    fn admit_under_limit(
        self: &Arc<Self>,
        task: Claimed,
        task_ref: &TaskRef,
        options: &SubmitOptions,
        limit: &Arc<Limit>,
        max_pending: usize,
    ) -> Submission {
        match limit.enter(task, options.mode == SubmitMode::Try, max_pending) {
            Ok(Some(task)) => {
                let submission = self.admit_task(task, task_ref, options);
                limit.wake_joiners();
                submission
            }
            Ok(None) => Submission::Waiting,
            Err(rejected) => Submission::Rejected(rejected),
        }
    }

    /// Stores the task's contexts and times, and returns its expiry.
    #[inline]
    fn prepare_task(
        &self,
        task: &mut Claimed,
        options: &SubmitOptions,
    ) -> Option<(Timestamp, Duration)> {
        if !self.hooks.context_captures.is_empty() {
            let capture = |capture: &dyn Fn() -> Scope| {
                catch_unwind(capture).unwrap_or_else(|payload| {
                    Box::new(|_: &mut dyn FnMut()| resume_unwind(payload))
                })
            };
            // A job keeps the contexts of its first submitter, innermost.
            for (index, hook) in self.hooks.context_captures.iter().enumerate() {
                task.trailer_mut().scopes.insert(index, capture(hook));
            }
        }
        if self.times_tasks() {
            task.set_submit_time(Timestamp::now());
        }
        let pool_timeout =
            || self.queue_timeout.load().filter(|_| !task.task().kind().has_flow_control());
        let timeout = options.queue_timeout.or_else(pool_timeout)?;
        let (deadline, timing) =
            (Timestamp::now().saturating_add(timeout), &mut task.trailer_mut().timing);
        timing.has_deadline = deadline != Timestamp::MAX;
        timing.is_exempt_from_shedding = timeout == Duration::MAX;
        timing.expiry = timing.has_deadline.then_some((deadline, timeout));
        timing.expiry
    }

    #[inline(always)]
    fn admit_task(
        self: &Arc<Self>,
        task: Claimed,
        task_ref: &TaskRef,
        options: &SubmitOptions,
    ) -> Submission {
        match options.mode {
            SubmitMode::Permit if !self.capacity.redeem_permit() => {
                Submission::reject(task, Cause::ShutDown)
            }
            SubmitMode::RevokedPermit => {
                self.release_permit();
                Submission::reject(task, Cause::ShutDown)
            }
            SubmitMode::Permit => self.start_admitted(task, task_ref),
            _ if self.capacity.try_acquire_fast() => self.start_admitted(task, task_ref),
            SubmitMode::Try => self.admit_or_reject(task, task_ref, Some(&Rejection::Abort)),
            _ if options.rejection.is_none()
                && let Some(wait_queue) = self.capacity.lock_to_wait(task_ref) =>
            {
                wait_queue.push(task.unclaim(QueueState::Waiting));
                Submission::Waiting
            }
            _ if task_ref.kind().has_flow_control() => {
                self.admit_or_reject(task, task_ref, Some(&Rejection::Wait))
            }
            SubmitMode::Normal => self.admit_or_reject(task, task_ref, options.rejection.as_ref()),
        }
    }

    /// Dispatches a task that has a slot.
    #[inline(always)]
    fn start_admitted(self: &Arc<Self>, task: Claimed, task_ref: &TaskRef) -> Submission {
        match self.dispatch_task(task) {
            Ok(is_worker_awake) if !self.lifecycle.is_stopped() => {
                Submission::Admitted { is_worker_awake }
            }
            result => self.reject_if_unrunnable(task_ref, result.err()),
        }
    }

    /// Rejects a dispatched task if the pool has stopped, or has no thread after `failure`.
    #[cold]
    fn reject_if_unrunnable(
        self: &Arc<Self>,
        task_ref: &TaskRef,
        failure: Option<SpawnFailure>,
    ) -> Submission {
        let rejected = match &failure {
            Some(failure) if self.workers.get_thread_count() == 0 => {
                Claimed::claim_in_pool(task_ref.clone(), self.info(), QueueState::has_slot)
                    .map(|task| (task, failure.get_cause()))
            }
            _ => self.claim_if_stopped(task_ref),
        };
        rejected.iter().for_each(|(task, _)| self.record_removal(task));
        failure.into_iter().for_each(|failure| self.handle_spawn_failure(failure));
        rejected.map_or(Submission::Admitted { is_worker_awake: false }, |rejected| {
            Submission::Rejected(Box::new(rejected))
        })
    }

    /// `own_policy` replaces the pool's.
    #[inline(never)]
    fn admit_or_reject(
        self: &Arc<Self>,
        task: Claimed,
        task_ref: &TaskRef,
        own_policy: Option<&Rejection>,
    ) -> Submission {
        let get_wait_timeout =
            |limits: &Limits| own_policy.map_or(limits.wait_timeout, Rejection::get_wait_timeout);
        let task = match self.admit_or_wait(task, task_ref, get_wait_timeout) {
            Ok(submission) => return submission,
            Err(task) => task,
        };
        let policy = own_policy.cloned().unwrap_or_else(|| self.config.lock().0.rejection.clone());
        let handler = match policy.get_action() {
            Ok(action) => return self.apply_rejection_action(task, task_ref, action).0,
            Err(handler) => handler,
        };
        let (mut task, mut submission) = (Some(task), Submission::Handled);
        let mut apply = |action| {
            let job;
            (submission, job) = self.apply_rejection_action(task.take()?, task_ref, action);
            job
        };
        let call_handler =
            || handler.call_handler(&task_ref.get_info(), self.get_stats(), &mut apply);
        catch_and_log_panic(self.name(), "the rejection policy", call_handler);
        apply(RejectionAction::Abort);
        submission
    }

    /// Admits the task if a slot is free, or else makes it wait if there is a wait timeout. Otherwise
    /// returns it.
    fn admit_or_wait(
        self: &Arc<Self>,
        mut task: Claimed,
        task_ref: &TaskRef,
        get_wait_timeout: impl FnOnce(&Limits) -> Option<Duration>,
    ) -> Result<Submission, Claimed> {
        enum Decision {
            Admit(Claimed),
            Wait(Duration),
            Reject(Claimed, Cause),
            ApplyPolicy(Claimed),
        }
        let decision = self.update_capacity(|capacity| {
            match (capacity.try_acquire(), get_wait_timeout(capacity.limits())) {
                (Ok(()), _) => Decision::Admit(task),
                (Err(AcquireError::Closed), _) => Decision::Reject(task, Cause::ShutDown),
                (_, None) => Decision::ApplyPolicy(task),
                _ if capacity.is_at_max_waiting() && !task_ref.kind().has_flow_control() => {
                    Decision::Reject(task, Cause::MaxWaiting(capacity.limits().max_waiting))
                }
                (_, Some(Duration::ZERO)) => {
                    Decision::Reject(task, Cause::WaitTimeout(Duration::ZERO))
                }
                (_, Some(timeout)) => {
                    if timeout != Duration::MAX {
                        task.trailer_mut().timing.has_deadline = true;
                    }
                    capacity.push_waiter(Waiter::Task(task.unclaim(QueueState::Waiting)));
                    Decision::Wait(timeout)
                }
            }
        });
        Ok(match decision {
            Decision::Admit(task) => self.start_admitted(task, task_ref),
            Decision::Reject(task, cause) => Submission::reject(task, cause),
            Decision::ApplyPolicy(task) => return Err(task),
            Decision::Wait(Duration::MAX) => Submission::Waiting,
            Decision::Wait(timeout) => {
                self.add_deadline(
                    Timestamp::now().saturating_add(timeout),
                    task_ref,
                    DeadlineKind::Admission(timeout),
                );
                Submission::Waiting
            }
        })
    }

    /// The policy decided without a lock, so the actions that keep the task look for a slot again.
    fn apply_rejection_action(
        self: &Arc<Self>,
        task: Claimed,
        task_ref: &TaskRef,
        action: RejectionAction,
    ) -> (Submission, Option<Job>) {
        let submission = match action {
            RejectionAction::IntoJob => {
                self.counters.record_outcome(Outcome::Discarded);
                self.record_metrics(Event::Finished(false, Outcome::Discarded, None));
                return (Submission::Handled, Some(Job::new(task, Cause::Discarded)));
            }
            _ if self.lifecycle.is_closed() => Submission::reject(task, Cause::ShutDown),
            RejectionAction::Abort => Submission::reject(task, self.get_full_cause()),
            RejectionAction::Discard => self.discard_task(task),
            RejectionAction::CallerRuns => self.run_on_caller(task),
            RejectionAction::DiscardOldest => self
                .admit_or_wait(task, task_ref, |_| None)
                .unwrap_or_else(|task| self.replace_oldest(task, task_ref)),
            RejectionAction::WaitFor(timeout) => self
                .admit_or_wait(task, task_ref, |_| Some(timeout))
                .unwrap_or_else(|_| unreachable!("a task with a wait timeout is never returned")),
        };
        (submission, None)
    }

    pub(crate) fn get_full_cause(&self) -> Cause {
        Cause::AtCapacity { capacity: self.capacity.get_slot_count() }
    }

    fn discard_task(self: &Arc<Self>, task: Claimed) -> Submission {
        self.fail_task(task, Cause::Discarded);
        Submission::Handled
    }

    fn replace_oldest(self: &Arc<Self>, task: Claimed, task_ref: &TaskRef) -> Submission {
        let queued_count =
            self.get_capacity_counts().0.saturating_sub(self.workers.get_parallelism());
        let Some(mut victim) = self.run_queue.evict(task_ref.priority(), queued_count) else {
            return self.discard_task(task);
        };
        // The slot passes directly to the new task, so that no waiter takes it.
        victim.take_slot();
        self.counters.record_outcome(Outcome::Discarded);
        let submission = self.start_admitted(task, task_ref);
        self.finish_failed(victim, Cause::Discarded);
        submission
    }

    fn run_on_caller(self: &Arc<Self>, mut task: Claimed) -> Submission {
        log!(debug, pool = self.name(), task = %task.task().get_info(), "task rejected; running on the caller thread (CallerRuns)");
        let outcome = task.run_on_caller();
        self.counters.record_outcome(outcome);
        self.release_task(&mut task);
        self.record_metrics(Event::Finished(false, outcome, None));
        drop_user_value(task.publish());
        Submission::Handled
    }

    /// Fails the task if it was rejected. Returns `true` if its handle may spin for its result.
    #[inline]
    pub(crate) fn finish_submission(self: &Arc<Self>, submission: Submission) -> bool {
        match submission {
            Submission::Admitted { is_worker_awake } => return is_worker_awake && self.may_spin(),
            Submission::Waiting => return self.may_spin(),
            Submission::Rejected(rejected) => self.fail_task(rejected.0, rejected.1),
            Submission::Handled => {}
        }
        false
    }

    pub(crate) fn submit_job(self: &Arc<Self>, mut job: Job, mut options: SubmitOptions) {
        let Some(mut task) = job.claim() else { return };
        drop_user_value(
            task.replace_context(self.contexts.get_or_create(task.context().runtime())),
        );
        options.limit.take_if(|(limit, _)| limit.is_held_by(&task));
        let limits = task.limits().to_vec();
        let task_ref = task.task().clone();
        self.finish_submission(self.submit_task(task, &task_ref, &options));
        // Unlike a new task, a job already has a handle, which may be waiting or may have aborted it.
        if task_ref.state().load().is_cancelled() {
            abort_task(&task_ref);
        }
        // An `Execute` may now be ready, and a worker that joins the job or a successor may run it.
        catch_panic(|| task_ref.take_waker().map(std::task::Waker::wake));
        limits.into_iter().for_each(|limit| Limit::downcast(limit).wake_joiners());
    }
}
