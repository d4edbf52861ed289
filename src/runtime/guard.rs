//! The state that one runtime's tokens share, and the guard task's loop.
//!
//! A probe is a second guard task. If it starts while the first is running, tokio has a spare
//! thread, and the probe exits. If it stays queued, the first exits, and the probe succeeds it
//! after the blocking tasks that are ahead of it in the queue.

use std::any::Any;
use std::cell::OnceCell;
use std::collections::HashMap;
use std::mem;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Condvar, LazyLock, Mutex, MutexGuard, PoisonError, Weak};
use std::time::{Duration, Instant};

use tokio::runtime::{Handle, Id, RuntimeFlavor};

use super::clock::{is_clock_paused, may_be_paused};
use super::spawn::{call_on_shutdown, try_spawn_blocking};
use crate::util::panic::catch_panic;

/// How long a guard task keeps its thread while the blocking pool is full. A blocking task that is
/// queued behind the probe waits twice as long.
const MIN_PROBE_INTERVAL: Duration = Duration::from_micros(500);
/// Each probe restarts the keep-alive of one idle blocking thread, so probes must become rare.
const MAX_PROBE_INTERVAL: Duration = Duration::from_secs(4);
/// The guard task's longest wait, and the period at which it drops unused lingering owners.
const TICK: Duration = Duration::from_millis(20);

static REGISTRY: LazyLock<Mutex<HashMap<Id, Weak<Guard>>>> = LazyLock::new(Mutex::default);

thread_local! {
    static EXIT_WAITER: OnceCell<ExitWaiter> = const { OnceCell::new() };
}

pub(super) struct Guard {
    runtime: Handle,
    state: Mutex<State>,
    /// Notified when `token_count` reaches 0 and when `is_shutting_down` is set.
    condvar: Condvar,
}

struct State {
    token_count: usize,
    /// Guard tasks that are queued or running. A task is added after tokio accepts it, possibly
    /// after it has exited, so this can be too low, even negative, but never too high.
    task_count: isize,
    has_running_task: bool,
    has_shutdown_callback: bool,
    is_shutting_down: bool,
    lingering: Vec<LingeringOwner>,
    probe_interval: Duration,
    next_probe_time: Instant,
}

/// Must be dropped with no lock held: it releases a token, and can run user code.
pub(super) struct LingeringOwner {
    pub(super) _owner: Arc<dyn Any + Send + Sync>,
    pub(super) was_used: Arc<AtomicBool>,
}

impl Guard {
    pub(super) fn get_or_create(runtime: &Handle) -> Arc<Self> {
        let mut registry = lock(&REGISTRY);
        let entry = registry.entry(runtime.id()).or_default();
        entry.upgrade().unwrap_or_else(|| {
            let state = Mutex::new(State {
                token_count: 0,
                task_count: 0,
                has_running_task: false,
                has_shutdown_callback: false,
                is_shutting_down: false,
                lingering: Vec::new(),
                probe_interval: MIN_PROBE_INTERVAL,
                next_probe_time: Instant::now() + MIN_PROBE_INTERVAL,
            });
            let guard = Arc::new(Self { runtime: runtime.clone(), state, condvar: Condvar::new() });
            *entry = Arc::downgrade(&guard);
            guard
        })
    }

    pub(super) fn add_token(self: &Arc<Self>) {
        let mut state = lock(&self.state);
        state.token_count += 1;
        // Racing callers each spawn a task, since none may return before tokio has accepted one.
        if state.task_count <= 0 {
            drop(state);
            self.try_spawn_task();
        }
    }

    pub(super) fn remove_token(&self) {
        let mut state = lock(&self.state);
        state.token_count -= 1;
        if state.token_count == 0 {
            drop(state);
            self.condvar.notify_all();
        }
    }

    pub(super) fn add_lingering(&self, owner: LingeringOwner) {
        if !may_be_paused(&self.runtime) {
            let mut state = lock(&self.state);
            // Without a guard task, nothing would drop `owner`.
            if state.task_count > 0 && !state.is_shutting_down {
                state.lingering.push(owner);
            }
        }
    }

    fn try_spawn_task(self: &Arc<Self>) -> bool {
        let guard = self.clone();
        let is_accepted = try_spawn_blocking(&self.runtime, move || guard.run_task());
        lock(&self.state).task_count += isize::from(is_accepted);
        is_accepted
    }

    /// The body of a guard task.
    fn run_task(self: &Arc<Self>) {
        let mut state = lock(&self.state);
        if mem::replace(&mut state.has_running_task, true) {
            state.task_count -= 1;
            state.double_probe_interval();
            return;
        }
        if state.token_count > 0 && !mem::replace(&mut state.has_shutdown_callback, true) {
            drop(state);
            self.register_shutdown_callback();
            state = lock(&self.state);
        }
        let mut next_expiry_time = Instant::now() + TICK;
        while state.token_count > 0 {
            if state.is_shutting_down && self.try_wait_at_thread_exit() {
                // The waiter takes over this task's `task_count` and `has_running_task`.
                return;
            }
            if Instant::now() >= state.next_probe_time {
                drop(state);
                state = self.spawn_probe();
            }
            state = self.wait_for_event(state);
            if state.token_count > 0 && state.task_count > 1 {
                // The probe has found no thread, so yield this one.
                state.probe_interval = MIN_PROBE_INTERVAL;
                state.next_probe_time = Instant::now();
                break;
            }
            if is_clock_paused() {
                drop_lingering(state, |_| true);
                state = lock(&self.state);
            } else if Instant::now() >= next_expiry_time {
                next_expiry_time = Instant::now() + TICK;
                drop_lingering(state, |owner| !owner.was_used.swap(false, Relaxed));
                state = lock(&self.state);
            }
        }
        state.task_count -= 1;
        state.has_running_task = false;
        drop_lingering(state, |_| true);
    }

    fn spawn_probe(self: &Arc<Self>) -> MutexGuard<'_, State> {
        if !self.try_spawn_task() {
            // The blocking pool is shutting down, or cannot spawn a thread.
            let mut state = lock(&self.state);
            state.double_probe_interval();
            drop_lingering(state, |_| true);
        }
        let mut state = lock(&self.state);
        state.next_probe_time = Instant::now() + state.probe_interval;
        state
    }

    /// Waits for the last release, the start of shutdown, the next probe or one tick.
    fn wait_for_event<'a>(&self, state: MutexGuard<'a, State>) -> MutexGuard<'a, State> {
        let timeout = state.next_probe_time.saturating_duration_since(Instant::now()).min(TICK);
        let was_shutting_down = state.is_shutting_down;
        let result = self.condvar.wait_timeout_while(state, timeout, |state| {
            state.token_count > 0 && state.is_shutting_down == was_shutting_down
        });
        result.unwrap_or_else(PoisonError::into_inner).0
    }

    /// The callback keeps this guard, and so its probe interval, for the life of the runtime.
    fn register_shutdown_callback(self: &Arc<Self>) {
        let guard = self.clone();
        let is_registered = call_on_shutdown(&self.runtime, move || {
            let mut state = lock(&guard.state);
            state.is_shutting_down = true;
            drop_lingering(state, |_| true);
            guard.condvar.notify_all();
        });
        if !is_registered {
            let mut state = lock(&self.state);
            (state.has_shutdown_callback, state.is_shutting_down) = (false, false);
        }
    }

    /// Moves the wait to a thread-local destructor, so that this thread first drains the blocking
    /// queue, which may contain a task that a token's holder awaits. `Runtime::drop` joins it.
    fn try_wait_at_thread_exit(self: &Arc<Self>) -> bool {
        // A multi-thread runtime's workers drain the queue, and its `shutdown_timeout` would join
        // this thread with no timeout. Windows runs these destructors under the loader lock.
        let is_supported =
            cfg!(unix) && self.runtime.runtime_flavor() == RuntimeFlavor::CurrentThread;
        if is_supported {
            EXIT_WAITER.with(|waiter| _ = waiter.get_or_init(|| ExitWaiter(self.clone())));
        }
        is_supported
    }
}

impl Drop for Guard {
    fn drop(&mut self) {
        let (id, mut registry) = (self.runtime.id(), lock(&REGISTRY));
        // The entry may already belong to a newer guard.
        if registry.get(&id).is_some_and(|guard| guard.strong_count() == 0) {
            registry.remove(&id);
        }
    }
}

impl State {
    fn double_probe_interval(&mut self) {
        self.probe_interval = MAX_PROBE_INTERVAL.min(self.probe_interval * 2);
    }
}

/// Blocks in `drop` until every token is released.
struct ExitWaiter(Arc<Guard>);

impl Drop for ExitWaiter {
    fn drop(&mut self) {
        drop(self.0.condvar.wait_while(lock(&self.0.state), |state| state.token_count > 0));
    }
}

/// Removes the owners that match `is_expired`, unlocks `state`, then drops them.
fn drop_lingering(mut state: MutexGuard<'_, State>, is_expired: fn(&mut LingeringOwner) -> bool) {
    let expired: Vec<_> = state.lingering.extract_if(.., is_expired).collect();
    drop(state);
    for owner in expired {
        catch_panic(|| drop(owner));
    }
}

pub(super) fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
