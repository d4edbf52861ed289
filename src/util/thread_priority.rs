//! Low-priority threads.
//!
//! A new thread inherits its parent's nice value, and an unprivileged thread cannot undo that. So a
//! low-priority thread delegates whatever may spawn a thread to the normal-priority spawner thread.

use std::cell::OnceCell;
use std::panic::resume_unwind;
use std::sync::mpsc::{self, Sender};
use std::sync::{Arc, Mutex, PoisonError, Weak};
use std::{io, thread};

use super::panic::catch_unwind;

type Spawner = Sender<Box<dyn FnOnce() + Send>>;

thread_local! {
    /// Set on low-priority threads. The spawner thread exits with the last of them.
    static SPAWNER: OnceCell<Arc<Spawner>> = const { OnceCell::new() };
}

pub(crate) fn lower_current_priority() -> io::Result<()> {
    let spawner = get_or_start_spawner()?;
    SPAWNER.with(|cell| _ = cell.set(spawner));
    thread_priority::set_current_thread_priority(thread_priority::ThreadPriority::Min)
        .map_err(io::Error::other)
}

fn get_or_start_spawner() -> io::Result<Arc<Spawner>> {
    static SHARED_SPAWNER: Mutex<Weak<Spawner>> = Mutex::new(Weak::new());
    let mut shared = SHARED_SPAWNER.lock().unwrap_or_else(PoisonError::into_inner);
    if let Some(spawner) = shared.upgrade() {
        return Ok(spawner);
    }
    let (sender, receiver): (Spawner, _) = mpsc::channel();
    let run_requests = move || receiver.into_iter().for_each(|request| request());
    thread::Builder::new().name("offramp-spawn".into()).spawn(run_requests)?;
    let spawner = Arc::new(sender);
    *shared = Arc::downgrade(&spawner);
    Ok(spawner)
}

/// Calls `function` on this thread, or on the spawner thread if this one has low priority.
pub(crate) fn run_at_normal_priority<R: Send + 'static>(
    function: impl FnOnce() -> R + Send + 'static,
) -> R {
    let Ok(Some(spawner)) = SPAWNER.try_with(|cell| cell.get().cloned()) else { return function() };
    let (sender, receiver) = mpsc::channel();
    _ = spawner.send(Box::new(move || _ = sender.send(catch_unwind(function))));
    let result = receiver.recv().expect("the spawner thread runs while a sender exists");
    result.unwrap_or_else(|payload| resume_unwind(payload))
}
