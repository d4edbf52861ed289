//! The properties that a task is created with.

use std::panic::Location;

use crate::info::{Priority, TaskName};

/// The API that created a task.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum TaskKind {
    /// Its handle waits for its output.
    Submit,
    /// Its future waits for its admission.
    Execute,
    /// An item of a batch.
    Batch,
    /// Calls the value inside a stream, reader or writer.
    Adapter,
}

impl TaskKind {
    /// Returns `true` if the submitter limits its own task count. Such tasks wait under every policy,
    /// and are exempt from `max_waiting`, `max_pending`, the pool's queue timeout and shedding.
    #[inline]
    pub(crate) fn has_flow_control(self) -> bool {
        matches!(self, Self::Batch | Self::Adapter)
    }
}

#[derive(Clone, Debug)]
pub(crate) struct TaskOptions {
    pub(crate) kind: TaskKind,
    pub(crate) priority: Priority,
    pub(crate) name: TaskName,
    pub(crate) location: &'static Location<'static>,
}

impl TaskOptions {
    #[inline]
    #[track_caller]
    pub(crate) fn new(kind: TaskKind) -> Self {
        let location = Location::caller();
        Self { kind, priority: Priority::Normal, name: TaskName::NONE, location }
    }
}
