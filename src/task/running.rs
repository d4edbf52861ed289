//! The tasks that the current thread is running, as a linked list of stack frames.
//!
//! The list borrows its tasks, so that running one changes no reference count.

#![allow(unsafe_code)]

use std::cell::Cell;
use std::{iter, ptr};

use super::raw::TaskRef;
use crate::util::sync::const_thread_local;

struct Frame {
    tasks: *const [TaskRef],
    outer: *const Frame,
}

const_thread_local!(static INNERMOST_FRAME: Cell<*const Frame> = Cell::new(ptr::null()));

impl Drop for Frame {
    #[inline]
    fn drop(&mut self) {
        INNERMOST_FRAME.with(|innermost| innermost.set(self.outer));
    }
}

/// Calls `function` with `tasks`, innermost first, as the innermost running tasks.
#[inline]
pub(crate) fn with_running_tasks<R>(tasks: &[TaskRef], function: impl FnOnce() -> R) -> R {
    let frame = Frame { tasks, outer: INNERMOST_FRAME.with(Cell::get) };
    INNERMOST_FRAME.with(|innermost| innermost.set(&raw const frame));
    function()
}

/// Calls `read` with the running tasks, innermost first.
#[inline]
fn read_running_tasks<R>(read: impl FnOnce(&mut dyn Iterator<Item = &TaskRef>) -> R) -> R {
    let mut next_frame = INNERMOST_FRAME.with(Cell::get);
    let get_next_tasks = || {
        // SAFETY: a frame is in the list only during its `with_running_tasks` call, which borrows its
        // tasks and encloses this call. No reference outlives `read`.
        unsafe {
            let frame = next_frame.as_ref()?;
            next_frame = frame.outer;
            Some(&*frame.tasks)
        }
    };
    read(&mut iter::from_fn(get_next_tasks).flatten())
}

#[inline]
pub(crate) fn read_current_task<R>(read: impl FnOnce(&TaskRef) -> R) -> Option<R> {
    read_running_tasks(|tasks| tasks.next().map(read))
}

/// Returns the running tasks, innermost first.
pub(crate) fn get_running_tasks() -> Vec<TaskRef> {
    read_running_tasks(|tasks| tasks.cloned().collect())
}
