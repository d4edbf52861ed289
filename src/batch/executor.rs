//! Anything that can run a [`Job`].

use std::sync::{Arc, LazyLock};

use tokio::runtime::Handle;

use crate::engine::SubmitOptions;
use crate::error::Cause;
use crate::info::PoolInfo;
use crate::pool::{JoinHandle, LimitedPool, ThreadPool};
use crate::task::{Claimed, Job, SubmitContext, TaskOptions};

/// The most tasks that a batch keeps unfinished by default, beyond those that can run at once.
const MAX_BATCH_LOOKAHEAD: usize = 512;

/// Something that runs jobs. Code that takes a `&dyn Executor` can be tested without threads:
///
/// ```
/// use offramp::{Executor, ExecutorExt, Job};
///
/// struct Inline;
///
/// impl Executor for Inline {
///     fn execute_job(&self, job: Job) {
///         job.run();
///     }
/// }
///
/// assert!(Inline.submit(|| 1 + 1).is_finished());
/// ```
pub trait Executor: Send + Sync {
    /// Runs `job`, now or later, or drops it. Its handle resolves in both cases.
    fn execute_job(&self, job: Job);

    /// Returns how many jobs it can run at once.
    fn parallelism(&self) -> usize {
        1
    }

    /// Returns how many tasks `invoke_all` and `invoke_any` keep unfinished by default:
    /// `parallelism` + 512.
    fn batch_window(&self) -> usize {
        self.parallelism().saturating_add(MAX_BATCH_LOOKAHEAD)
    }

    /// Returns the pool that a batch's errors name.
    #[doc(hidden)]
    fn as_thread_pool(&self) -> Option<&ThreadPool> {
        None
    }
}

/// Admits and counts the job like any other task.
impl Executor for ThreadPool {
    fn execute_job(&self, job: Job) {
        self.shared().submit_job(job, SubmitOptions::DEFAULT);
    }

    fn parallelism(&self) -> usize {
        self.shared().get_limits().max_threads
    }

    /// Leaves half of the queue to other callers.
    fn batch_window(&self) -> usize {
        let limits = self.shared().get_limits();
        limits.max_threads + (limits.queue_bound / 2).min(MAX_BATCH_LOOKAHEAD)
    }

    fn as_thread_pool(&self) -> Option<&ThreadPool> {
        Some(self)
    }
}

/// Submits the job under the limit.
impl Executor for LimitedPool {
    fn execute_job(&self, job: Job) {
        self.submit_job(job);
    }

    fn parallelism(&self) -> usize {
        self.get_parallelism()
    }

    fn batch_window(&self) -> usize {
        self.pool().batch_window()
    }

    fn as_thread_pool(&self) -> Option<&ThreadPool> {
        Some(self.pool())
    }
}

macro_rules! impl_executor_for_pointers {
    ($($pointer:ty),*) => {$(
        impl<E: Executor + ?Sized> Executor for $pointer {
            fn execute_job(&self, job: Job) {
                E::execute_job(self, job);
            }

            fn parallelism(&self) -> usize {
                E::parallelism(self)
            }

            fn batch_window(&self) -> usize {
                E::batch_window(self)
            }

            fn as_thread_pool(&self) -> Option<&ThreadPool> {
                E::as_thread_pool(self)
            }
        }
    )*};
}

impl_executor_for_pointers!(&E, Box<E>, Arc<E>);

/// Returns what names `executor` in the errors of tasks that no pool has taken.
pub(super) fn get_executor_info(executor: &dyn Executor) -> &Arc<PoolInfo> {
    static DEFAULT_INFO: LazyLock<Arc<PoolInfo>> = LazyLock::new(|| PoolInfo::new("executor"));
    executor.as_thread_pool().map_or_else(|| &*DEFAULT_INFO, |pool| pool.shared().info())
}

pub(super) fn submit_as_job<T: Send + 'static>(
    executor: &dyn Executor,
    options: &TaskOptions,
    closure: impl FnOnce() -> T + Send + 'static,
) -> JoinHandle<T> {
    let context = SubmitContext::new(
        get_executor_info(executor).clone(),
        None,
        Handle::try_current().ok(),
        None,
    );
    let (task, output) = Claimed::allocate(closure, options, context);
    let handle = JoinHandle::new(output, false);
    executor.execute_job(Job::new(task, Cause::JobDropped));
    handle
}
