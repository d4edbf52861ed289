//! A pool's submit contexts: one for each submitting thread and runtime, cached on that thread.

use std::any::Any;
use std::cell::RefCell;
use std::sync::{Arc, Weak};

use tokio::runtime::{self, Handle};

use crate::info::PoolInfo;
use crate::runtime::GuardToken;
use crate::task::SubmitContext;
use crate::util::sync::Mutex;
use crate::util::thread_priority::run_at_normal_priority;

/// The pool's address, and the runtime. A live context's `Weak` keeps that address from being reused.
type CacheKey = (*const (), runtime::Id);

thread_local! {
    static CACHE: RefCell<Vec<(CacheKey, Weak<SubmitContext>)>> = const { RefCell::new(Vec::new()) };
}

pub(super) struct Contexts {
    owner: Weak<dyn Any + Send + Sync>,
    /// For tasks that are submitted outside any runtime.
    default_context: Arc<SubmitContext>,
    /// The contexts that have a guard token. `None` for a daemon pool, and once the pool has stopped.
    guarded: Mutex<Option<Vec<Weak<SubmitContext>>>>,
}

impl Contexts {
    pub(super) fn new(
        pool: Arc<PoolInfo>,
        owner: Weak<dyn Any + Send + Sync>,
        is_daemon: bool,
    ) -> Self {
        let default_context = SubmitContext::new(pool, Some(owner.clone()), None, None);
        Self { owner, default_context, guarded: Mutex::new((!is_daemon).then(Vec::new)) }
    }

    #[inline]
    pub(super) fn get_or_create(&self, runtime: Option<&Handle>) -> Arc<SubmitContext> {
        let Some(runtime) = runtime else { return self.default_context.clone() };
        let key = (self.owner.as_ptr().cast(), runtime.id());
        let cached = CACHE.try_with(|cache| {
            cache.borrow().iter().rfind(|(cached_key, _)| *cached_key == key)?.1.upgrade()
        });
        let context = cached.ok().flatten().unwrap_or_else(|| self.create(runtime, key));
        context.guard_token().inspect(|token| token.mark_used());
        context
    }

    #[cold]
    fn create(&self, runtime: &Handle, key: CacheKey) -> Arc<SubmitContext> {
        let is_guarded = self.guarded.lock().is_some();
        let token = is_guarded.then(|| {
            let runtime = runtime.clone();
            run_at_normal_priority(move || GuardToken::acquire(&runtime))
        });
        let pool = self.default_context.pool().clone();
        let context =
            SubmitContext::new(pool, Some(self.owner.clone()), Some(runtime.clone()), token);
        if let Some(token) = context.guard_token() {
            let is_registered = self.guarded.lock().as_mut().is_some_and(|guarded| {
                guarded.retain(|context| context.strong_count() > 0);
                guarded.push(Arc::downgrade(&context));
                true
            });
            if is_registered { token.linger(context.clone()) } else { token.release() }
        }
        _ = CACHE.try_with(|cache| {
            let mut cache = cache.borrow_mut();
            cache.retain(|(_, context)| context.strong_count() > 0);
            cache.push((key, Arc::downgrade(&context)));
        });
        context
    }

    /// Stops the pool's tasks from delaying any runtime.
    pub(super) fn release_guards(&self) {
        let guarded = self.guarded.lock().take();
        for context in guarded.iter().flatten().filter_map(Weak::upgrade) {
            context.guard_token().inspect(|token| token.release());
        }
    }
}
