//! The optional data of a task. A plain task does not allocate it.

use std::sync::Arc;
use std::time::Duration;

use smallvec::SmallVec;

use super::span::TaskSpans;
use crate::util::time::Timestamp;

/// A captured context, which calls its argument inside that context.
pub(crate) type Scope = Box<dyn FnOnce(&mut dyn FnMut()) + Send>;

/// A concurrency limit, as its tasks see it.
pub(crate) trait TaskLimit: std::any::Any + Send + Sync {
    /// Removes a task from the limit's in-flight count.
    fn release(&self);

    fn max_concurrency(&self) -> usize;
}

/// The times that the task's current pool keeps.
#[derive(Clone, Copy, Default)]
pub(crate) struct Timing {
    /// When the task expires, and the queue timeout that set that.
    pub(crate) expiry: Option<(Timestamp, Duration)>,
    /// The task has an entry in the pool's deadline heap.
    pub(crate) has_deadline: bool,
    /// When the task's queue delay started, if the load shedder tracks it.
    pub(crate) delay_start: Option<Timestamp>,
    pub(crate) is_exempt_from_shedding: bool,
}

#[derive(Default)]
pub(crate) struct Trailer {
    pub(super) spans: TaskSpans,
    pub(crate) timing: Timing,
    /// Outermost first.
    pub(crate) scopes: SmallVec<Scope, 1>,
    /// Several only if a `Job` moved between limits. A pending task waits for the last.
    pub(crate) limits: SmallVec<Arc<dyn TaskLimit>, 1>,
}
