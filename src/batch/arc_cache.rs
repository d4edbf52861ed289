//! A value that all of a batch's tasks share.

use std::ops::Deref;
use std::sync::Arc;

/// Each task returns its reference with its result, to be reused for the next task. So no worker
/// writes the reference count, and once the window is full, no thread does.
pub(super) struct ArcCache<S> {
    shared: Arc<S>,
    recycled: Option<Arc<S>>,
}

/// A task's value, and the reference that it used.
pub(super) struct WithArc<T, S>(T, Arc<S>);

impl<S> ArcCache<S> {
    pub(super) fn new(shared: S) -> Self {
        Self { shared: Arc::new(shared), recycled: None }
    }

    #[inline]
    pub(super) fn bind_task<T, F: FnOnce(&S) -> T>(
        &mut self,
        task: F,
    ) -> impl FnOnce() -> WithArc<T, S> + use<S, T, F> {
        let shared = self.recycled.take().unwrap_or_else(|| self.shared.clone());
        move || WithArc(task(&shared), shared)
    }

    #[inline]
    pub(super) fn recycle<T>(&mut self, WithArc(value, shared): WithArc<T, S>) -> T {
        self.recycled = Some(shared);
        value
    }
}

impl<S> Deref for ArcCache<S> {
    type Target = S;

    fn deref(&self) -> &S {
        &self.shared
    }
}
