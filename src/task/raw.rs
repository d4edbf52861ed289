//! A task's allocation, and all of its `unsafe` code. The state word grants access to each field:
//!
//! 1. **Allocation.** Each [`TaskRef`] owns one count of `ref_count`. The last one frees it.
//! 2. **`stage`.** The [`Claim`] has it until `OUTPUT_STORED`. Then whichever of the claim and the
//!    [`OutputRef`] sets the second of `OUTPUT_STORED` and `DETACHED` has it, or else the `OutputRef`
//!    once the task is `FINISHED`.
//! 3. **`parts`.** The claim has it. While the task is unclaimed, the holder of `mutex` has it.
//! 4. **`waker`.** The `OutputRef` has it until it sets `HAS_WAKER`, and keeps it if the task was
//!    already `FINISHED`. Otherwise the holder of `mutex` has it until `FINISHED`, and then the claim.
//! 5. **`mutex`.** Its holder sets `WAS_LOCKED` with the operation that reads the state for 3 and 4.
//!    So a claim or finish that ends the holder's access sees that flag, and waits for the unlock.
//!    A task that nothing else inspects is never locked.

#![allow(unsafe_code)]

use std::any::Any;
use std::ptr::NonNull;
use std::sync::Arc;
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed};
use std::task::Waker;

use super::cancel::CancelCallbacks;
use super::context::SubmitContext;
use super::header::Header;
use super::stage::{ErasedStage, Stage};
use super::state::{QueueState, Snapshot, State};
use super::trailer::Trailer;
use crate::error::Error;
use crate::info::{PoolInfo, TaskName};
use crate::util::panic::drop_user_value;
use crate::util::sync::{Mutex, MutexGuard, UnsafeCell};
use crate::util::time::Timestamp;

struct Cell<B: ?Sized> {
    /// As in `Arc`, but it can start at 2 and has no weak count, which saves three atomic operations.
    ref_count: AtomicU32,
    state: State,
    header: Header,
    parts: UnsafeCell<Parts>,
    waker: UnsafeCell<Option<Waker>>,
    mutex: Mutex<CancelCallbacks>,
    body: B,
}

/// The fields that change between claims. `Claimed` moves the first two out while it exists.
#[derive(Default)]
pub(super) struct Parts {
    pub(super) context: Option<Arc<SubmitContext>>,
    pub(super) trailer: Option<Box<Trailer>>,
    /// Set only if the pool times its tasks.
    pub(super) submit_time: Timestamp,
}

struct Body<F, T, N> {
    stage: UnsafeCell<Stage<F, T>>,
    /// A `TaskName`, or `()` so that an unnamed task is smaller.
    name: N,
}

trait ErasedBody: Send {
    fn stage(&self) -> &UnsafeCell<dyn ErasedStage>;
    fn get_name(&self) -> TaskName;
}

impl<F, T, N> ErasedBody for Body<F, T, N>
where
    Stage<F, T>: ErasedStage,
    N: Into<TaskName> + Clone + Send + Sync,
{
    fn stage(&self) -> &UnsafeCell<dyn ErasedStage> {
        &self.stage
    }

    fn get_name(&self) -> TaskName {
        self.name.clone().into()
    }
}

/// Allocates a task that is claimed, and has no parts.
#[inline(always)]
pub(super) fn allocate_task<F, T, N>(header: Header, closure: F, name: N) -> (Claim, OutputRef<T>)
where
    F: FnOnce() -> T + Send + 'static,
    T: Send + 'static,
    N: Into<TaskName> + Clone + Send + Sync + 'static,
{
    let cell: Box<Cell<dyn ErasedBody>> = Box::new(Cell {
        ref_count: AtomicU32::new(2),
        state: State::new(),
        header,
        parts: UnsafeCell::new(Parts::default()),
        waker: UnsafeCell::new(None),
        mutex: Mutex::default(),
        body: Body { stage: UnsafeCell::new(Stage::<F, T>::Closure(closure)), name },
    });
    let cell = NonNull::from(Box::leak(cell));
    let read: OutputReader<T> =
        |stage| (stage as &mut dyn Any).downcast_mut::<Stage<F, T>>()?.take_output();
    (Claim(TaskRef(cell)), OutputRef { task: TaskRef(cell), read: Some(read) })
}

/// A counted reference to a task.
pub(crate) struct TaskRef(NonNull<Cell<dyn ErasedBody>>);

// SAFETY: every field is `Send`. Each is also `Sync`, or is accessed by one thread at a time (2 to 4).
unsafe impl Send for TaskRef {}
// SAFETY: as for `Send`.
unsafe impl Sync for TaskRef {}

impl TaskRef {
    #[inline]
    fn cell(&self) -> &Cell<dyn ErasedBody> {
        // SAFETY: this reference's count keeps the cell allocated (1).
        unsafe { self.0.as_ref() }
    }

    #[inline]
    pub(crate) fn state(&self) -> &State {
        &self.cell().state
    }

    #[inline]
    pub(super) fn header(&self) -> &Header {
        &self.cell().header
    }

    pub(super) fn get_name(&self) -> TaskName {
        self.cell().body.get_name()
    }

    pub(super) fn lock_cancel_callbacks(&self) -> MutexGuard<'_, CancelCallbacks> {
        self.cell().mutex.lock()
    }

    /// Calls `operation` if the task is unclaimed. A claim made meanwhile waits for it to return.
    pub(super) fn with_parts<R>(&self, operation: impl FnOnce(&mut Parts) -> R) -> Option<R> {
        let _guard = self.cell().mutex.lock();
        self.state().set_was_locked().queue_state()?;
        // SAFETY: the task was unclaimed under the mutex (3, 5).
        Some(unsafe { self.cell().parts.with_mut(operation) })
    }

    /// Calls `operation` if the task is unclaimed and has not moved from `pool`, as a `Job` can. It
    /// cannot move until `operation` returns.
    pub(super) fn while_in_pool<R>(
        &self,
        pool: &Arc<PoolInfo>,
        operation: impl FnOnce() -> Option<R>,
    ) -> Option<R> {
        self.with_parts(|parts| {
            Arc::ptr_eq(parts.context.as_ref()?.pool(), pool).then(operation)?
        })?
    }

    /// Exchanges the stored waker with `waker`, unless the task has never had one or has finished.
    fn swap_waker(&self, waker: &mut Option<Waker>) -> Snapshot {
        let _guard = self.cell().mutex.lock();
        let state = self.state().set_was_locked();
        if state.has_waker() && !state.is_finished() {
            // SAFETY: both conditions held under the mutex (4, 5).
            unsafe { self.cell().waker.with_mut(|stored| std::mem::swap(stored, waker)) }
        }
        state
    }

    /// Takes the waker of an unfinished task.
    pub(crate) fn take_waker(&self) -> Option<Waker> {
        let mut waker = None;
        self.swap_waker(&mut waker);
        waker
    }

    /// Waits until no holder of the mutex still has the access that `previous` gave it (5).
    #[inline]
    fn wait_for_unlock(&self, previous: Snapshot) {
        if previous.was_locked() {
            drop(self.cell().mutex.lock());
        }
    }
}

impl Clone for TaskRef {
    #[inline]
    fn clone(&self) -> Self {
        // Leaked references must not overflow the count.
        if self.cell().ref_count.fetch_add(1, Relaxed) > u32::MAX / 2 {
            std::process::abort();
        }
        Self(self.0)
    }
}

impl Drop for TaskRef {
    #[inline]
    fn drop(&mut self) {
        let ref_count = &self.cell().ref_count;
        if ref_count.load(Acquire) == 1 || ref_count.fetch_sub(1, AcqRel) == 1 {
            // SAFETY: this is the last reference, and it has acquired the others' drops (1).
            free_cell(unsafe { Box::from_raw(self.0.as_ptr()) });
        }
    }
}

/// Not inlined, so that the drops that only decrement the count are.
#[inline(never)]
fn free_cell(cell: Box<Cell<dyn ErasedBody>>) {
    drop(cell);
}

/// The exclusive right to run or fail a task. At most one exists at a time.
pub(super) struct Claim(TaskRef);

impl Claim {
    /// Claims `task` if it is unclaimed and `filter` accepts its queue state, which is returned.
    #[inline]
    pub(super) fn acquire(
        task: TaskRef,
        filter: impl Fn(QueueState) -> bool,
    ) -> Option<(Self, QueueState)> {
        let previous = task.state().claim(filter)?;
        task.wait_for_unlock(previous);
        Some((Self(task), previous.queue_state()?))
    }

    /// As [`acquire`](Self::acquire), unless the task has moved from `pool`.
    pub(super) fn acquire_in_pool(
        task: TaskRef,
        pool: &Arc<PoolInfo>,
        filter: impl Fn(QueueState) -> bool,
    ) -> Option<(Self, QueueState)> {
        let previous = task.while_in_pool(pool, || task.state().claim(filter))?;
        Some((Self(task), previous.queue_state()?))
    }

    #[inline]
    pub(super) fn release(self, queue_state: QueueState) -> TaskRef {
        self.0.state().unclaim(queue_state);
        self.0
    }

    #[inline]
    pub(super) fn task(&self) -> &TaskRef {
        &self.0
    }

    #[inline]
    pub(super) fn with_parts<R>(&mut self, operation: impl FnOnce(&mut Parts) -> R) -> R {
        // SAFETY: this is the claim, and no holder of the mutex has access any more (3, 5).
        unsafe { self.0.cell().parts.with_mut(operation) }
    }

    /// Panics after [`commit_output`](Self::commit_output).
    #[inline]
    pub(super) fn with_stage<R>(
        &mut self,
        operation: impl FnOnce(&TaskRef, &mut dyn ErasedStage) -> R,
    ) -> R {
        assert!(!self.0.state().load().has_output(), "the task's output is already committed");
        // SAFETY: only the claim sets `OUTPUT_STORED`, and it has not (2).
        unsafe { self.0.cell().body.stage().with_mut(|stage| operation(&self.0, stage)) }
    }

    /// Releases the stage. If the handle is gone, drops the value or returns the error.
    #[inline]
    pub(super) fn commit_output(&mut self) -> Option<Error> {
        let previous = self.0.state().set_output_stored();
        (previous.is_detached() && !previous.has_output()).then(|| {
            // SAFETY: this set the second of the two flags (2).
            unsafe { self.0.cell().body.stage().with_mut(ErasedStage::discard_output) }
        })?
    }

    /// Marks the task as finished, and returns its handle's waker.
    #[inline]
    pub(super) fn finish(self) -> Option<Waker> {
        let previous = self.0.state().set_finished();
        previous.has_waker().then(|| {
            self.0.wait_for_unlock(previous);
            // SAFETY: `HAS_WAKER` preceded `FINISHED`, and no holder of the mutex has access (4, 5).
            unsafe { self.0.cell().waker.with_mut(Option::take) }
        })?
    }
}

/// As a function pointer it needs no `T: 'static` and is covariant.
type OutputReader<T> = fn(&mut dyn ErasedStage) -> Option<Result<T, Error>>;

/// The exclusive right to a task's output. Only one is created for each task.
pub(crate) struct OutputRef<T> {
    task: TaskRef,
    /// `None` once the output has been taken or detached.
    read: Option<OutputReader<T>>,
}

impl<T> OutputRef<T> {
    #[inline]
    pub(crate) fn task(&self) -> &TaskRef {
        &self.task
    }

    /// Returns `true` after a successful [`take`](Self::take), or after [`detach`](Self::detach).
    #[inline]
    pub(crate) fn is_released(&self) -> bool {
        self.read.is_none()
    }

    /// Stores `waker`, and returns the state at that time. A later finish or admission wakes it.
    #[inline]
    pub(crate) fn register_waker(&mut self, waker: &Waker) -> Snapshot {
        let (task, mut waker) = (&self.task, Some(waker.clone()));
        if task.state().load().has_waker() {
            return task.swap_waker(&mut waker);
        }
        // SAFETY: only this reference sets `HAS_WAKER`, and it has not (4).
        unsafe { task.cell().waker.with_mut(|stored| *stored = waker) };
        let previous = task.state().set_has_waker();
        if previous.is_finished() {
            // SAFETY: `FINISHED` preceded `HAS_WAKER` (4).
            drop(unsafe { task.cell().waker.with_mut(Option::take) });
        }
        previous
    }

    /// Returns `None` if the task is unfinished or the output is released.
    #[inline]
    pub(crate) fn take(&mut self) -> Option<Result<T, Error>> {
        let read = self.read.take_if(|_| self.task.state().load().is_finished())?;
        // SAFETY: the task is finished, and `read` shows that it was not detached (2).
        unsafe { self.task.cell().body.stage().with_mut(read) }
    }

    /// Releases the output. Returns it if it is already an error.
    #[inline]
    pub(crate) fn detach(&mut self) -> Option<Error> {
        self.read.take()?;
        // SAFETY: `read` was `Some` until now, and is `None` from now on.
        unsafe { detach_task(&self.task) }
    }
}

/// The non-generic part of [`OutputRef::detach`].
///
/// # Safety
///
/// The caller is the task's `OutputRef`. It has not accessed the stage, and never will again.
unsafe fn detach_task(task: &TaskRef) -> Option<Error> {
    let previous = task.state().set_detached();
    if previous.has_waker() {
        drop_user_value(task.take_waker());
    }
    // SAFETY: this set the second of the two flags (2).
    let discard = || unsafe { task.cell().body.stage().with_mut(ErasedStage::discard_output) };
    previous.has_output().then(discard)?
}
