//! Blocking one thread until another notifies it.

use std::mem;
use std::sync::Arc;
use std::task::Wake;

use super::sync::{Condvar, Mutex};
use super::time::Timestamp;

/// Like `thread::park`, but with a token that user code on the same thread cannot consume.
#[derive(Default)]
pub(crate) struct Parker {
    state: Mutex<ParkState>,
    condvar: Condvar,
}

#[derive(Default, PartialEq)]
enum ParkState {
    #[default]
    Empty,
    Parked,
    Notified,
}

impl Parker {
    pub(crate) fn park(&self) {
        self.park_until(Timestamp::MAX);
    }

    /// Consumes the token of an earlier or later `unpark`. Returns `false` at `deadline`.
    pub(crate) fn park_until(&self, deadline: Timestamp) -> bool {
        let mut state = self.state.lock();
        while *state != ParkState::Notified {
            *state = ParkState::Parked;
            state = if deadline == Timestamp::MAX {
                self.condvar.wait(state)
            } else {
                let timeout = deadline.duration_since(Timestamp::now());
                if timeout.is_zero() {
                    break;
                }
                self.condvar.wait_timeout(state, timeout)
            };
        }
        mem::take(&mut *state) == ParkState::Notified
    }

    pub(crate) fn unpark(&self) {
        let previous = mem::replace(&mut *self.state.lock(), ParkState::Notified);
        if previous == ParkState::Parked {
            self.condvar.notify_all();
        }
    }
}

impl Wake for Parker {
    fn wake(self: Arc<Self>) {
        self.unpark();
    }
}
