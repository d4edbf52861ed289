//! A callback that runs when its task is cancelled.

use std::mem;
use std::sync::Arc;

use smallvec::SmallVec;

use crate::util::panic::catch_panic;
use crate::util::sync::{Condvar, Mutex, thread};

/// One task's callbacks. It is one word, because few tasks have any.
#[derive(Default)]
pub(super) struct CancelCallbacks(Option<Box<SmallVec<Arc<CancelCallback>, 1>>>);

impl CancelCallbacks {
    pub(super) fn add(&mut self, callback: &Arc<CancelCallback>) {
        self.0.get_or_insert_default().push(callback.clone());
    }

    pub(super) fn remove(&mut self, callback: &Arc<CancelCallback>) {
        if let Some(callbacks) = &mut self.0
            && let Some(index) = callbacks.iter().rposition(|other| Arc::ptr_eq(other, callback))
        {
            callbacks.remove(index);
        }
    }

    pub(super) fn invoke_all(self) {
        self.0.into_iter().flat_map(|callbacks| *callbacks).for_each(|callback| callback.invoke());
    }
}

pub(crate) struct CancelCallback {
    state: Mutex<CallbackState>,
    finished: Condvar,
}

enum CallbackState {
    Registered(Box<dyn FnOnce() + Send>),
    Running(thread::ThreadId),
    Finished,
}

impl CancelCallback {
    pub(crate) fn new(callback: impl FnOnce() + Send + 'static) -> Self {
        let state = Mutex::new(CallbackState::Registered(Box::new(callback)));
        Self { state, finished: Condvar::default() }
    }

    /// Called at most once, by the thread that removed the callback from its task.
    fn invoke(&self) {
        let running = CallbackState::Running(thread::current().id());
        let previous = mem::replace(&mut *self.state.lock(), running);
        if let CallbackState::Registered(callback) = previous {
            catch_panic(callback);
        }
        *self.state.lock() = CallbackState::Finished;
        self.finished.notify_all();
    }

    /// Prevents the call, or waits for it if it is running on another thread.
    pub(crate) fn disable(&self) {
        let mut state = self.state.lock();
        while matches!(*state, CallbackState::Running(id) if id != thread::current().id()) {
            state = self.finished.wait(state);
        }
        let uncalled = mem::replace(&mut *state, CallbackState::Finished);
        drop(state);
        drop(uncalled);
    }
}
