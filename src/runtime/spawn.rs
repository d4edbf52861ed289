//! Spawns the guard's tokio tasks. tokio calls user code here, so callers hold no lock.

use std::cell::Cell;

use tokio::runtime::{Handle, Id};
use tokio::sync::oneshot;

use crate::util::panic::catch_panic;

thread_local! {
    /// The runtime on which this thread is spawning a task. Cleared if tokio rejects that task.
    static SPAWNING_ON: Cell<Option<Id>> = const { Cell::new(None) };
}

/// Calls its closure when dropped.
struct CallOnDrop<F: FnMut()>(F);

impl<F: FnMut()> Drop for CallOnDrop<F> {
    fn drop(&mut self) {
        self.0();
    }
}

/// Returns `true` if tokio accepted `body`, which then runs once on a blocking thread, even if the
/// runtime shuts down first.
pub(super) fn try_spawn_blocking(runtime: &Handle, body: impl Fn() + Send + 'static) -> bool {
    let id = Some(runtime.id());
    let outer_id = SPAWNING_ON.replace(id);
    if outer_id == id {
        // Called by a subscriber from within this function: the outer call spawns the task.
        return false;
    }
    // At shutdown a blocking thread drops queued closures instead of calling them, so `body` runs
    // in a destructor. A rejected closure is dropped on this thread, inside `spawn_blocking`.
    let task =
        CallOnDrop(move || if SPAWNING_ON.get() == id { SPAWNING_ON.set(None) } else { body() });
    // tokio's span for the task is a child of the current span, and would keep that one open.
    let root_span = catch_panic(|| {
        tracing::trace_span!(target: "tokio::task::blocking", parent: None, "offramp_guard")
            .entered()
    });
    // `spawn_blocking` panics if it has no thread and cannot spawn one.
    catch_panic(|| drop(runtime.spawn_blocking(move || drop(task))));
    catch_panic(|| drop(root_span));
    SPAWNING_ON.replace(outer_id) == id
}

/// Calls `callback` when `runtime` drops its async tasks, or at once if it already has.
///
/// Returns `false` if a hook or subscriber panicked, which can call `callback` prematurely.
pub(super) fn call_on_shutdown(runtime: &Handle, callback: impl Fn() + Send + 'static) -> bool {
    let callback = CallOnDrop(callback);
    let task = async move {
        let _callback = callback;
        // Unlike `future::pending`, this keeps the waker, so tokio-console reports no lost waker.
        let (_sender, receiver) = oneshot::channel::<()>();
        let _ = receiver.await;
    };
    catch_panic(|| drop(runtime.spawn(task))).is_some()
}
