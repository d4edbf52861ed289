//! A value for each thread.

use std::any::Any;
use std::cell::RefCell;
use std::sync::{Arc, Weak};
use std::{fmt, mem};

use crate::util::panic::drop_user_value;
use crate::util::sync::const_thread_local;

/// A value that each thread builds for itself on first use: a connection, or anything else
/// that is not `Send`.
///
/// A thread drops its own value: when it exits, on [`reset`](Self::reset), after a panic inside
/// [`with`](Self::with), or at its next use of any `WorkerLocal` once all clones of this one are gone.
///
/// ```
/// # #[tokio::main] async fn main() -> Result<(), Box<dyn std::error::Error>> {
/// # let directory = tempfile::tempdir()?;
/// # let path = directory.path().join("app.sqlite");
/// use rusqlite::Connection;
///
/// // Each thread opens a connection, so the pool is small.
/// let pool = offramp::ThreadPool::builder().max_threads(4).build()?;
/// let db = offramp::WorkerLocal::new(move || Connection::open(&path));
/// let query = |conn: &mut Connection| conn.query_row("SELECT 6 * 7", [], |row| row.get(0));
/// let answer: i64 = pool.submit(move || db.with(query)?).await??;
/// assert_eq!(answer, 42);
/// # Ok(()) }
/// ```
pub struct WorkerLocal<S, E>(Arc<Init<S, E>>);

struct Init<S, E>(Box<dyn Fn() -> Result<S, E> + Send + Sync>);

struct Slot {
    /// Also keeps the address from being reused by another `WorkerLocal`.
    owner: Weak<dyn Any>,
    content: Content,
}

enum Content {
    Stored(Value),
    InUse { should_reset: bool },
}

/// A panic in its `Drop` is caught: in a thread-local's destructor it would end the process.
struct Value(Option<Box<dyn Any>>);

impl Drop for Value {
    fn drop(&mut self) {
        drop_user_value(self.0.take());
    }
}

const_thread_local!(static SLOTS: RefCell<Vec<Slot>> = RefCell::new(Vec::new()));

/// `edit` returns what it removes, to be dropped once the slots are free again. Returns `None`
/// while the thread's locals are being destroyed.
fn edit_slots<R>(edit: impl FnOnce(&mut Vec<Slot>) -> R) -> Option<R> {
    SLOTS.try_with(|slots| edit(&mut slots.borrow_mut())).ok()
}

/// Drops this thread's values while its other thread-locals still work.
pub(crate) fn drop_thread_values() {
    drop(edit_slots(mem::take));
}

/// Returns `true` if this thread is inside a `WorkerLocal::with`.
pub(crate) fn is_thread_value_borrowed() -> bool {
    edit_slots(|slots| slots.iter().any(|slot| matches!(slot.content, Content::InUse { .. })))
        == Some(true)
}

fn drop_unowned_slots() {
    let take_one = |slots: &mut Vec<Slot>| {
        Some(slots.swap_remove(slots.iter().position(|slot| slot.owner.strong_count() == 0)?))
    };
    while edit_slots(take_one).flatten().is_some() {}
}

impl<S: 'static, E: 'static> WorkerLocal<S, E> {
    /// `init` runs on each thread that uses the value.
    pub fn new(init: impl Fn() -> Result<S, E> + Send + Sync + 'static) -> WorkerLocal<S, E> {
        Self(Arc::new(Init(Box::new(init))))
    }

    /// Calls `use_value` on this thread's value, building it first if necessary.
    ///
    /// # Errors
    ///
    /// The error from building the value. The next call tries again.
    ///
    /// # Panics
    ///
    /// If this thread is already inside `with` on this `WorkerLocal`.
    #[track_caller]
    pub fn with<R>(&self, use_value: impl FnOnce(&mut S) -> R) -> Result<R, E> {
        drop_unowned_slots();
        let stored = match edit_slots(|slots| self.borrow_slot(slots)).flatten() {
            Some(Content::InUse { .. }) => panic!(
                "`WorkerLocal::with` cannot be re-entered: this thread is already using the value"
            ),
            Some(Content::Stored(value)) => Some(value),
            None => None,
        };
        let mut guard = BorrowGuard { local: self, value: None };
        let mut value = match stored {
            Some(value) => value,
            None => Value(Some(Box::new((self.0.0)()?))),
        };
        let typed = value.0.as_mut().and_then(|value| value.downcast_mut());
        let output = use_value(typed.expect("a slot holds its owner's type"));
        guard.value = Some(value);
        Ok(output)
    }

    /// Drops this thread's value, so that its next use builds a new one. Inside `with`, the value is
    /// dropped when `with` returns.
    pub fn reset(&self) {
        drop_unowned_slots();
        edit_slots(|slots| {
            let index = self.find_slot_index(slots)?;
            if let Content::InUse { should_reset } = &mut slots[index].content {
                *should_reset = true;
                return None;
            }
            Some(slots.swap_remove(index))
        });
    }

    fn find_slot_index(&self, slots: &[Slot]) -> Option<usize> {
        slots.iter().position(|slot| std::ptr::addr_eq(slot.owner.as_ptr(), Arc::as_ptr(&self.0)))
    }

    /// Marks the slot as in use, and returns its content.
    fn borrow_slot(&self, slots: &mut Vec<Slot>) -> Option<Content> {
        const IN_USE: Content = Content::InUse { should_reset: false };
        let Some(index) = self.find_slot_index(slots) else {
            slots.push(Slot { owner: Arc::<Init<S, E>>::downgrade(&self.0), content: IN_USE });
            return None;
        };
        Some(match &mut slots[index].content {
            Content::InUse { .. } => IN_USE,
            stored => mem::replace(stored, IN_USE),
        })
    }
}

/// Ends a use of the slot, however `with` is left.
struct BorrowGuard<'a, S: 'static, E: 'static> {
    local: &'a WorkerLocal<S, E>,
    value: Option<Value>,
}

impl<S, E> Drop for BorrowGuard<'_, S, E> {
    fn drop(&mut self) {
        edit_slots(|slots| {
            let index = self.local.find_slot_index(slots)?;
            let should_keep =
                matches!(slots[index].content, Content::InUse { should_reset: false });
            let Some(value) = self.value.take_if(|_| should_keep) else {
                return Some(slots.swap_remove(index));
            };
            slots[index].content = Content::Stored(value);
            None
        });
    }
}

impl<S, E> Clone for WorkerLocal<S, E> {
    fn clone(&self) -> Self {
        Self(self.0.clone())
    }
}

impl<S, E> fmt::Debug for WorkerLocal<S, E> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("WorkerLocal").finish_non_exhaustive()
    }
}
