//! The exclusive right to a task's closure: to queue it, run it or fail it.

use std::any::Any;
use std::mem;
use std::sync::Arc;

use super::context::SubmitContext;
use super::header::Header;
use super::options::TaskOptions;
use super::raw::{Claim, OutputRef, TaskRef, allocate_task};
use super::running::with_running_tasks;
use super::span::TaskSpans;
use super::stage::{ErasedStage, Stage};
use super::state::QueueState;
use super::trailer::{Scope, TaskLimit, Timing, Trailer};
use crate::error::{Cause, Error};
use crate::info::PoolInfo;
use crate::runtime::run_in_runtime;
use crate::stats::Outcome;
use crate::util::panic::{Payload, catch_panic, catch_unwind, drop_panic_payload, drop_user_value};
use crate::util::time::Timestamp;

/// A larger closure is boxed, so that it is not copied between stack frames, and is freed when it
/// has run rather than with its handle.
const MAX_INLINE_CLOSURE_BYTES: usize = 2 << 10;

/// A claimed task. Its owner must end with [`unclaim`](Self::unclaim) or [`publish`](Self::publish).
#[must_use]
pub(crate) struct Claimed {
    claim: Claim,
    context: Arc<SubmitContext>,
    trailer: Option<Box<Trailer>>,
    source: QueueState,
}

/// What remains of a task after [`Claimed::publish`].
pub(crate) struct Published {
    /// It holds the runtime guard. It must outlive the wake-up, or a paused clock could advance first.
    pub(crate) context: Arc<SubmitContext>,
    /// Identifies the caller that was woken, if any.
    pub(crate) waker_address: Option<usize>,
}

impl Claimed {
    /// Allocates a task, in the caller's `tracing` span.
    #[inline(always)]
    pub(crate) fn allocate<F, T>(
        closure: F,
        options: &TaskOptions,
        context: Arc<SubmitContext>,
    ) -> (Self, OutputRef<T>)
    where
        F: FnOnce() -> T + Send + 'static,
        T: Send + 'static,
    {
        let (claim, output) = if const { size_of::<F>() > MAX_INLINE_CLOSURE_BYTES } {
            allocate_with_options(Box::new(closure), options)
        } else {
            allocate_with_options(closure, options)
        };
        let trailer = TaskSpans::capture(|| claim.task().get_info())
            .map(|spans| Box::new(Trailer { spans, ..Trailer::default() }));
        (Self { claim, context, trailer, source: QueueState::Unowned }, output)
    }

    /// Claims `task` if it is unclaimed and `filter` accepts its queue state.
    #[inline]
    pub(crate) fn claim(task: TaskRef, filter: impl Fn(QueueState) -> bool) -> Option<Self> {
        Claim::acquire(task, filter).map(Self::take_parts)
    }

    /// As [`claim`](Self::claim), for a reference that `pool` kept outside its queues. Such a task may
    /// since have become a `Job` and entered another pool.
    pub(crate) fn claim_in_pool(
        task: TaskRef,
        pool: &Arc<PoolInfo>,
        filter: impl Fn(QueueState) -> bool,
    ) -> Option<Self> {
        Claim::acquire_in_pool(task, pool, filter).map(Self::take_parts)
    }

    #[inline]
    fn take_parts((mut claim, source): (Claim, QueueState)) -> Self {
        let (context, trailer) =
            claim.with_parts(|parts| (parts.context.take(), parts.trailer.take()));
        let context = context.expect("an unclaimed task has a context");
        Self { claim, context, trailer, source }
    }

    #[inline(always)]
    pub(crate) fn unclaim(mut self, queue_state: QueueState) -> TaskRef {
        self.claim.with_parts(|parts| {
            (parts.context, parts.trailer) = (Some(self.context), self.trailer)
        });
        self.claim.release(queue_state)
    }

    #[inline]
    pub(crate) fn task(&self) -> &TaskRef {
        self.claim.task()
    }

    pub(crate) fn set_submit_time(&mut self, time: Timestamp) {
        self.claim.with_parts(|parts| parts.submit_time = time);
    }

    /// Returns when the task was submitted to its pool, if that pool times its tasks.
    pub(crate) fn get_submit_time(&mut self) -> Timestamp {
        self.claim.with_parts(|parts| parts.submit_time)
    }

    #[inline]
    pub(crate) fn context(&self) -> &Arc<SubmitContext> {
        &self.context
    }

    pub(crate) fn replace_context(&mut self, context: Arc<SubmitContext>) -> Arc<SubmitContext> {
        mem::replace(&mut self.context, context)
    }

    /// Returns the queue state that the task was claimed in.
    #[inline]
    pub(crate) fn source(&self) -> QueueState {
        self.source
    }

    /// Returns `true` once if the task has a slot, which the caller must release or reuse.
    #[inline]
    pub(crate) fn take_slot(&mut self) -> bool {
        mem::replace(&mut self.source, QueueState::Unowned).has_slot()
    }

    #[inline]
    pub(crate) fn timing(&self) -> Option<&Timing> {
        self.trailer.as_ref().map(|trailer| &trailer.timing)
    }

    #[inline]
    pub(crate) fn limits(&self) -> &[Arc<dyn TaskLimit>] {
        self.trailer.as_ref().map_or(&[], |trailer| &trailer.limits)
    }

    pub(crate) fn trailer_mut(&mut self) -> &mut Trailer {
        self.trailer.get_or_insert_default()
    }

    pub(crate) fn take_closure<F: 'static, T: 'static>(&mut self) -> Option<F> {
        fn take_if_type<F: 'static, T: 'static>(stage: &mut dyn Any) -> Option<F> {
            stage.downcast_mut::<Stage<F, T>>()?.take_closure()
        }
        self.claim.with_stage(|_, stage| {
            take_if_type::<F, T>(stage).or_else(|| Some(*take_if_type::<Box<F>, T>(stage)?))
        })
    }

    /// Calls `run` inside the task's spans, then commits the output.
    #[inline]
    pub(crate) fn run_with(&mut self, run: impl FnOnce(&mut Self) -> Outcome) -> Outcome {
        let outcome = match self.trailer.as_mut().and_then(|trailer| trailer.spans.take()) {
            Some(mut spans) => spans.run_in_spans(|| run(self)),
            None => run(self),
        };
        self.commit_output();
        outcome
    }

    /// Runs the task on a thread that is not a worker, without hooks.
    pub(crate) fn run_on_caller(&mut self) -> Outcome {
        run_in_runtime(self.context.runtime().cloned(), || self.run_with(Self::call_closure))
    }

    /// Calls the closure inside its propagated contexts, and stores its value or panic.
    #[inline]
    pub(crate) fn call_closure(&mut self) -> Outcome {
        let result = self.claim.with_stage(|task, stage| {
            with_running_tasks(std::slice::from_ref(task), || match &mut self.trailer {
                Some(trailer) => {
                    run_in_scopes(stage, &mut mem::take(&mut trailer.scopes).into_iter())
                }
                None => stage.run(),
            })
        });
        let Err(payload) = result else { return Outcome::Completed };
        self.store_panic(payload);
        Outcome::Panicked
    }

    #[cold]
    fn store_panic(&mut self, payload: Payload) {
        let error = Error::from_panic(self.context.pool(), payload, Some(self.task().id()));
        self.claim.with_stage(|_, stage| stage.store_error(error));
    }

    /// Drops the closure, and commits an error as the output.
    pub(crate) fn store_error(&mut self, cause: Cause) {
        let error = Error::new(self.context.pool(), cause, Some(self.task().id()));
        self.claim.with_stage(|_, stage| stage.store_error(error));
        if let Some(trailer) = &mut self.trailer {
            drop(trailer.spans.take());
            trailer.scopes.drain(..).for_each(drop_user_value);
        }
        self.commit_output();
    }

    /// Drops the output if the handle is gone, so that no slow destructor runs after this.
    #[inline]
    fn commit_output(&mut self) {
        if let Some(error) = self.claim.commit_output() {
            self.task().discard_error(error);
        }
    }

    #[inline]
    pub(crate) fn release_limits(&mut self) {
        if let Some(trailer) = &mut self.trailer {
            trailer.limits.drain(..).for_each(|limit| limit.release());
        }
    }

    /// Resolves and wakes the handle.
    #[inline(always)]
    pub(crate) fn publish(mut self) -> Published {
        debug_assert!(self.task().state().load().has_output() && self.limits().is_empty());
        if self.trailer.is_some() {
            // Its memory is then freed with the task, usually by the thread that allocated it.
            self.claim.with_parts(|parts| parts.trailer = self.trailer);
        }
        let waker = self.claim.finish();
        let waker_address = waker.as_ref().map(|waker| waker.data().addr());
        if let Some(waker) = waker {
            catch_panic(|| waker.wake());
        }
        Published { context: self.context, waker_address }
    }

    /// Finishes a task that no pool counts.
    pub(crate) fn fail_unowned(mut self, cause: Cause) {
        self.store_error(cause);
        self.release_limits();
        drop_user_value(self.publish());
    }
}

#[inline(always)]
fn allocate_with_options<F, T>(closure: F, options: &TaskOptions) -> (Claim, OutputRef<T>)
where
    F: FnOnce() -> T + Send + 'static,
    T: Send + 'static,
{
    match options.name.as_str() {
        None => allocate_task(Header::new(options), closure, ()),
        Some(_) => allocate_task(Header::new(options), closure, options.name.clone()),
    }
}

/// A panic in the closure is caught inside the innermost scope, so no scope's `run` unwinds.
fn run_in_scopes(
    stage: &mut dyn ErasedStage,
    scopes: &mut dyn Iterator<Item = Scope>,
) -> Result<(), Payload> {
    let Some(scope) = scopes.next() else { return stage.run() };
    let mut inner_result = None;
    let scope_result = catch_unwind(|| {
        scope(&mut || _ = inner_result.get_or_insert_with(|| run_in_scopes(stage, scopes)));
    });
    scopes.for_each(drop_user_value);
    match (inner_result, scope_result) {
        (Some(Err(payload)), scope_result) => {
            scope_result.unwrap_or_else(drop_panic_payload);
            Err(payload)
        }
        (None, Ok(())) => Err(Box::new("the `scope` of `propagate_context` did not call `run`")),
        (_, scope_result) => scope_result,
    }
}
