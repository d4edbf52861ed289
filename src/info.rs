//! The identity of a task and of a pool.

use std::borrow::Cow;
use std::cell::Cell;
use std::collections::HashMap;
use std::fmt;
use std::panic::Location;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use crate::util::panic::log;
use crate::util::sync::Mutex;
use crate::util::time::Timestamp;

/// Identifies a task within the process. Ids do not follow submission order.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
#[cfg_attr(feature = "serde", derive(serde::Serialize))]
pub struct TaskId(u64);

impl TaskId {
    /// Each thread allocates from its own block of ids, so that submitters share no counter.
    #[inline]
    pub(crate) fn allocate() -> Self {
        static BLOCK_COUNT: AtomicU64 = AtomicU64::new(0);
        thread_local!(static NEXT_ID: Cell<u64> = const { Cell::new(0) });

        let mut id = NEXT_ID.get();
        if id as u16 == 0 {
            id = (BLOCK_COUNT.fetch_add(1, Relaxed) << u16::BITS) + 1;
        }
        NEXT_ID.set(id + 1);
        Self(id)
    }

    pub(crate) fn as_u64(self) -> u64 {
        self.0
    }
}

impl fmt::Display for TaskId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

/// The order of queued and waiting tasks. A lower priority still gets one start in every 16.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
#[non_exhaustive]
pub enum Priority {
    /// Starts after the others.
    Low,
    /// The default.
    #[default]
    Normal,
    /// Starts before the others, and is exempt from load shedding.
    High,
}

/// An optional name in two words.
#[derive(Clone, Debug)]
pub(crate) enum TaskName {
    Static(&'static str),
    Shared(Option<Arc<String>>),
}

impl TaskName {
    pub(crate) const NONE: Self = Self::Shared(None);

    #[inline]
    pub(crate) fn as_str(&self) -> Option<&str> {
        match self {
            Self::Static(name) => Some(name),
            Self::Shared(name) => name.as_deref().map(String::as_str),
        }
    }
}

impl From<()> for TaskName {
    fn from((): ()) -> Self {
        Self::NONE
    }
}

impl From<Cow<'static, str>> for TaskName {
    fn from(name: Cow<'static, str>) -> Self {
        match name {
            Cow::Borrowed(name) => Self::Static(name),
            Cow::Owned(name) => Self::Shared(Some(Arc::new(name))),
        }
    }
}

/// A task's id, name and call site.
#[derive(Clone)]
pub struct TaskInfo {
    id: TaskId,
    name: TaskName,
    location: &'static Location<'static>,
}

impl TaskInfo {
    #[inline]
    pub(crate) fn new(id: TaskId, name: TaskName, location: &'static Location<'static>) -> Self {
        Self { id, name, location }
    }

    /// Returns the same id as the task's handle.
    pub fn id(&self) -> TaskId {
        self.id
    }

    /// Returns the name set by [`TaskBuilder::name`](crate::TaskBuilder::name).
    pub fn name(&self) -> Option<&str> {
        self.name.as_str()
    }

    /// Returns the call site that submitted the task.
    pub fn location(&self) -> &'static Location<'static> {
        self.location
    }
}

impl fmt::Debug for TaskInfo {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("TaskInfo")
            .field("id", &self.id)
            .field("name", &self.name())
            .field("location", &format_args!("{}", self.location))
            .finish()
    }
}

impl fmt::Display for TaskInfo {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.name() {
            Some(name) => write!(f, "task {} {name:?} from {}", self.id, self.location),
            None => write!(f, "task {} from {}", self.id, self.location),
        }
    }
}

#[cfg(feature = "serde")]
impl serde::Serialize for TaskInfo {
    fn serialize<S: serde::Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        use serde::ser::SerializeStruct;
        let mut fields = serializer.serialize_struct("TaskInfo", 3)?;
        fields.serialize_field("id", &self.id)?;
        fields.serialize_field("name", &self.name())?;
        fields.serialize_field("location", &self.location.to_string())?;
        fields.end()
    }
}

/// The part of a pool that its errors keep alive.
pub(crate) struct PoolInfo {
    name: Box<str>,
    warnings: Mutex<HashMap<(&'static Location<'static>, &'static str), RateLimit>>,
}

#[derive(Default)]
struct RateLimit {
    next_time: Timestamp,
    suppressed_count: u64,
}

impl PoolInfo {
    pub(crate) fn new(name: &str) -> Arc<Self> {
        Arc::new(Self { name: name.into(), warnings: Mutex::default() })
    }

    pub(crate) fn name(&self) -> &str {
        &self.name
    }

    /// Logs `message` at most once a second for each call site.
    pub(crate) fn log_task_warning(
        &self,
        task: &TaskInfo,
        error: &dyn fmt::Display,
        message: &'static str,
    ) {
        let (now, location) = (Timestamp::now(), task.location());
        let suppressed = {
            let mut warnings = self.warnings.lock();
            let limit = warnings.entry((location, message)).or_default();
            if now < limit.next_time {
                limit.suppressed_count += 1;
                return;
            }
            limit.next_time = now.saturating_add(Duration::from_secs(1));
            std::mem::take(&mut limit.suppressed_count)
        };
        let (pool, error) = (self.name(), error.to_string());
        log!(warn, pool, task = task.name(), %location, error, suppressed, "{message}");
    }
}
