//! Runs an adapter's blocking calls on the pool.
//!
//! One mutex guards the buffer, the wrapped value and the async side's waker. The async side
//! submits a task when the protocol has work and no task exists. The task takes the value out,
//! makes calls with the mutex unlocked, and puts the value back when there is nothing to do. Both
//! decisions are made under the mutex, so work is never left without a task.

use std::sync::Arc;
use std::task::{Context, Poll, Waker, ready};
use std::time::Duration;
use std::{fmt, io};

use crossbeam_utils::CachePadded;
use tokio::task::coop;

use super::time_slice::TimeSlice;
use crate::Error;
use crate::pool::{AdapterSubmitter, RunningTask};
use crate::util::panic::{catch_and_log_panic, catch_panic, catch_unwind, log};
use crate::util::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use crate::util::sync::{Mutex, MutexGuard, thread};

/// How long the async side spins before it checks the task's progress. Each check takes the
/// mutex's cache line from the task, which costs as much as producing several small items.
const BACKOFF: Duration = Duration::from_nanos(1500);

/// The state that an adapter shares with its task.
///
/// Every method but `call` runs under the driver's mutex, so it must not call or drop user code.
pub(super) trait Protocol: Send + 'static {
    /// The wrapped iterator, reader or writer.
    type Value: Send + 'static;
    /// The arguments of one blocking call.
    type Call;
    /// The result of one blocking call.
    type Output;

    /// Returns `true` if there is a call to make.
    fn has_work(&self) -> bool;

    /// Returns `true` if there is enough work for the async side to submit a task.
    #[inline]
    fn needs_task(&self) -> bool {
        self.has_work()
    }

    /// Returns the next call, or `None` to release the thread.
    fn start_call(&mut self, submitter: &AdapterSubmitter) -> Option<Self::Call>;

    fn call(
        value: &mut Self::Value,
        call: Self::Call,
        submitter: &AdapterSubmitter,
    ) -> Self::Output;

    /// Stores `output`, and returns `true` if the async side may be waiting for it.
    fn finish_call(&mut self, output: Self::Output) -> bool;

    /// Records an error, such as a panic, after which the value must not be called again.
    fn fail(&mut self, error: Error);

    /// Records that a task will never start, or returns `error` if it has no effect. If
    /// `has_work` is still true afterwards, the remaining calls are made outside the pool.
    fn handle_rejection(&mut self, error: Error) -> Option<Error>;

    /// Records that the adapter was dropped, and returns `true` to cancel the running call.
    fn handle_drop(&mut self) -> bool;

    /// Returns `true` if the value can be dropped before the adapter is.
    fn is_finished(&self) -> bool {
        false
    }

    /// Takes an error that must be logged because the dropped adapter cannot return it.
    fn take_unreported_error(&mut self) -> Option<io::Error> {
        None
    }
}

/// Calls `poll` if tokio's cooperative budget allows it, and spends one unit if it is ready.
#[inline]
pub(super) fn poll_cooperatively<T>(
    cx: &mut Context<'_>,
    poll: impl FnOnce(&mut Context<'_>) -> Poll<T>,
) -> Poll<T> {
    let budget = ready!(coop::poll_proceed(cx));
    let output = ready!(poll(cx));
    budget.made_progress();
    Poll::Ready(output)
}

/// The async side of an adapter. `V` is `P::Value`; naming it here spares the adapters a bound.
pub(super) struct Driver<P, V> {
    shared: Arc<Shared<P, V>>,
    /// `Shared::handle_drop`, which `Drop` cannot name without the bounds.
    handle_drop: fn(&Arc<Shared<P, V>>),
}

struct Shared<P, V> {
    submitter: AdapterSubmitter,
    state: Mutex<State<P, V>>,
    /// Incremented under the mutex by each notification, and read without it while spinning.
    version: CachePadded<AtomicUsize>,
}

struct State<P, V> {
    protocol: P,
    /// `None` while a task has it, and after it has been dropped or returned.
    value: Option<V>,
    /// A task has been submitted, and has not yet decided to end.
    has_task: bool,
    running_task: Option<RunningTask>,
    waker: Option<Waker>,
    is_dropped: bool,
}

impl<P, V> Driver<P, V> {
    pub(super) fn submitter(&self) -> &AdapterSubmitter {
        &self.shared.submitter
    }

    /// Calls `change` under the mutex, and submits no task.
    pub(super) fn configure(&self, change: impl FnOnce(&mut P)) {
        change(&mut self.shared.state.lock().protocol);
    }

    pub(super) fn format(&self, type_name: &str, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let pool = self.submitter().pool().name();
        f.debug_struct(type_name).field("pool", &pool).finish_non_exhaustive()
    }
}

impl<P: Protocol> Driver<P, P::Value> {
    pub(super) fn new(submitter: AdapterSubmitter, protocol: P, value: P::Value) -> Self {
        let state = Mutex::new(State {
            protocol,
            value: Some(value),
            has_task: false,
            running_task: None,
            waker: None,
            is_dropped: false,
        });
        let shared = Arc::new(Shared { submitter, state, version: AtomicUsize::new(0).into() });
        Self { shared, handle_drop: Shared::handle_drop }
    }

    /// Calls `change` under the mutex, then submits a task if one is needed.
    pub(super) fn update<T>(&self, change: impl FnOnce(&mut P) -> T) -> T {
        self.shared.update(|state| change(&mut state.protocol))
    }

    /// As [`update`](Self::update). If `attempt` is pending, the next notification wakes `cx`.
    #[inline]
    pub(super) fn poll<T>(
        &self,
        cx: &mut Context<'_>,
        mut attempt: impl FnMut(&mut P) -> Poll<T>,
    ) -> Poll<T> {
        self.shared.poll(cx, |state| attempt(&mut state.protocol))
    }

    /// Lets the task work briefly without contention, if the pool may spin.
    pub(super) fn back_off(&self, cx: &Context<'_>) {
        self.submitter().spin_until(cx, |elapsed| elapsed >= BACKOFF);
    }

    /// Takes the value once no call is running, unless `finish` fails. The protocol must have no
    /// work.
    pub(super) fn poll_take_value<T>(
        &self,
        cx: &mut Context<'_>,
        finish: impl Fn(&mut P) -> io::Result<T>,
    ) -> Poll<io::Result<(P::Value, T)>> {
        self.shared.poll(cx, |state| {
            let Some(value) = state.value.take() else { return Poll::Pending };
            Poll::Ready(match finish(&mut state.protocol) {
                Ok(output) => Ok((value, output)),
                Err(error) => {
                    state.value = Some(value);
                    Err(error)
                }
            })
        })
    }
}

impl<P, V> Drop for Driver<P, V> {
    fn drop(&mut self) {
        (self.handle_drop)(&self.shared);
    }
}

/// Called by the async side.
impl<P: Protocol> Shared<P, P::Value> {
    #[inline]
    fn update<T>(self: &Arc<Self>, change: impl FnOnce(&mut State<P, P::Value>) -> T) -> T {
        let mut state = self.state.lock();
        let output = change(&mut state);
        let should_submit = !state.has_task
            && state.value.is_some()
            && (state.is_dropped || state.protocol.needs_task());
        state.has_task |= should_submit;
        drop(state);
        if should_submit && let Err(error) = self.submit() {
            self.handle_rejection(error);
        }
        output
    }

    #[inline]
    fn poll<T>(
        self: &Arc<Self>,
        cx: &mut Context<'_>,
        mut attempt: impl FnMut(&mut State<P, P::Value>) -> Poll<T>,
    ) -> Poll<T> {
        let mut may_spin = true;
        loop {
            let (poll, version) = self.update(|state| (attempt(state), self.version.load(Relaxed)));
            if poll.is_ready() {
                self.submitter.record_progress();
                return poll;
            }
            if !self.wait_for_notification(cx, version, may_spin) {
                return Poll::Pending;
            }
            may_spin = false;
        }
    }

    /// Returns `true` if there was a notification after `version`. Otherwise registers the waker.
    fn wait_for_notification(&self, cx: &mut Context<'_>, version: usize, may_spin: bool) -> bool {
        let is_notified = || self.version.load(Relaxed) != version;
        if may_spin && self.submitter.spin_until(cx, |elapsed| elapsed >= BACKOFF && is_notified())
        {
            return true;
        }
        let mut waker = Some(cx.waker().clone());
        let mut state = self.state.lock();
        let is_notified = is_notified();
        if !is_notified {
            std::mem::swap(&mut state.waker, &mut waker);
        }
        drop(state);
        is_notified
    }

    fn handle_drop(self: &Arc<Self>) {
        let (_waker, task_to_cancel) = self.update(|state| {
            state.is_dropped = true;
            let should_cancel = state.protocol.handle_drop();
            (state.waker.take(), state.running_task.take_if(|_| should_cancel))
        });
        if let Some(task) = task_to_cancel {
            task.cancel();
        }
    }
}

/// Called by whichever thread set `has_task`, or by the task.
impl<P: Protocol> Shared<P, P::Value> {
    fn submit(self: &Arc<Self>) -> Result<(), Error> {
        let (for_run, for_rejection) = (self.clone(), self.clone());
        self.submitter.submit(
            move |task| for_run.run(task),
            move |error| for_rejection.handle_rejection(error),
        )
    }

    #[cold]
    fn handle_rejection(self: &Arc<Self>, error: Error) {
        let mut state = self.state.lock();
        let _unused_error = state.protocol.handle_rejection(error);
        if state.is_dropped {
            drop(state);
            return self.run(None);
        }
        if state.protocol.has_work() {
            drop(state);
            // The async side must not block, and a closed pool starts no task.
            let shared = self.clone();
            let builder = thread::Builder::new().name("offramp-flush".into());
            if builder.spawn(move || shared.run(None)).is_ok() {
                return;
            }
            self.state.lock().protocol.fail(self.submitter.create_shutdown_error());
            return self.run(None);
        }
        state.has_task = false;
        self.unlock(state, true);
    }

    fn run(self: &Arc<Self>, task: Option<RunningTask>) {
        // If the follow-up is rejected this task continues, so a writer drains after `close`.
        while self.run_time_slice(task.clone()) && self.submit().is_err() {}
    }

    /// Makes calls until none is left or the time slice ends. Returns `true` if work remains.
    fn run_time_slice(&self, task: Option<RunningTask>) -> bool {
        let mut time_slice = TimeSlice::start();
        let mut state = self.state.lock();
        let Some(mut value) = state.value.take() else { return false };
        state.running_task = task;

        let (mut should_notify, mut should_yield) = (false, false);
        while !should_yield && let Some(call) = state.protocol.start_call(&self.submitter) {
            self.unlock(state, should_notify);
            let result = catch_unwind(|| P::call(&mut value, call, &self.submitter));
            should_yield = time_slice.record_call();
            state = self.state.lock();
            match result {
                Ok(output) => should_notify = state.protocol.finish_call(output),
                Err(payload) => state.protocol.fail(self.submitter.create_panic_error(payload)),
            }
        }

        let _task = state.running_task.take();
        let has_work = should_yield && state.protocol.has_work();
        state.has_task = has_work;
        if !has_work && (state.is_dropped || state.protocol.is_finished()) {
            let error = state.protocol.take_unreported_error();
            self.unlock(state, true);
            self.drop_value(value, error);
        } else {
            state.value = Some(value);
            self.unlock(state, true);
        }
        has_work
    }

    #[inline]
    fn unlock(&self, mut state: MutexGuard<'_, State<P, P::Value>>, should_notify: bool) {
        if should_notify {
            self.version.store(self.version.load(Relaxed).wrapping_add(1), Relaxed);
            let waker = state.waker.take();
            drop(state);
            if let Some(waker) = waker {
                catch_panic(|| waker.wake());
            }
        }
    }

    fn drop_value(&self, value: P::Value, unreported_error: Option<io::Error>) {
        let pool = self.submitter.pool().name();
        if let Some(error) = &unreported_error {
            let location = self.submitter.location();
            log!(warn, pool, %location, %error, "dropped BlockingWriter failed to write or flush");
        }
        catch_and_log_panic(pool, "the destructor of an adapter's wrapped value", || drop(value));
    }
}
