//! The properties of a task that any thread may read.

use std::panic::Location;

use super::options::{TaskKind, TaskOptions};
use crate::info::{Priority, TaskId};

pub(super) struct Header {
    pub(super) priority: Priority,
    pub(super) kind: TaskKind,
    pub(super) id: TaskId,
    pub(super) location: &'static Location<'static>,
}

impl Header {
    #[inline]
    pub(super) fn new(options: &TaskOptions) -> Self {
        let &TaskOptions { priority, kind, location, .. } = options;
        Self { priority, kind, id: TaskId::allocate(), location }
    }
}
