//! The other pools, with the code that their users write for the operations that they lack.

use std::collections::HashMap;
use std::fs::File;
use std::pin::Pin;
use std::sync::{Arc, Mutex};
use std::task::{Context, Poll};
use std::time::{Duration, Instant};

use blocking::Unblock;
use futures::stream::{self, FuturesUnordered};
use futures::{FutureExt, StreamExt};
use tokio::runtime::Runtime;
use tokio::sync::{Semaphore, mpsc, oneshot};
use tokio_util::compat::{FuturesAsyncReadCompatExt, FuturesAsyncWriteCompatExt};
use tracing::Span;

use super::{Pool, TaskFn, request_context, transfer};
use crate::case::{Case, Environment, Limit, SMALL_QUEUE_BOUND, SubmitApi, Workload};
use crate::implementation::Implementation;

/// The default capacity of offramp's streams.
const CHANNEL_CAPACITY: usize = 1_024;

static FORTE_POOL: forte::ThreadPool = forte::ThreadPool::new();

pub struct PeerPool {
    backend: Backend,
    /// Has the capacity of offramp with a small queue.
    semaphore: &'static Semaphore,
    propagates_span: bool,
    propagates_request_id: bool,
    queue_timeout: Option<Duration>,
    limiter: Limiter,
}

enum Limiter {
    Unlimited,
    Shared(Arc<Semaphore>),
    /// Never removes an idle key, which saves time that offramp spends.
    Keyed {
        semaphores: Mutex<HashMap<usize, Arc<Semaphore>>>,
        max_concurrency: usize,
    },
}

/// An enum, so that each workload is compiled once for all peers.
enum Backend {
    SpawnBlocking,
    Blocking,
    Rayon(rayon::ThreadPool),
    RustyPool(rusty_pool::ThreadPool),
    Threadpool(threadpool::ThreadPool),
    TokioRuntime(Runtime),
    Forte,
    Inline,
}

enum PeerHandle {
    Tokio(tokio::task::JoinHandle<u64>),
    /// The handle of `blocking` and forte, which cancels its task when dropped.
    AsyncTask(blocking::Task<u64>),
    Oneshot(oneshot::Receiver<u64>),
    Ready(u64),
}

impl Backend {
    fn new(implementation: Implementation, thread_limit: usize) -> Self {
        match implementation {
            Implementation::Offramp => unreachable!("offramp is not a peer"),
            Implementation::SpawnBlocking
            | Implementation::Sharded
            | Implementation::Semaphore
            | Implementation::TokioFs
            | Implementation::Channel => Self::SpawnBlocking,
            Implementation::Blocking | Implementation::Unblock => {
                blocking::set_max_blocking_threads(thread_limit.try_into().unwrap());
                Self::Blocking
            }
            Implementation::Rayon => Self::Rayon(
                rayon::ThreadPoolBuilder::new().num_threads(thread_limit).build().unwrap(),
            ),
            Implementation::RustyPool => Self::RustyPool(rusty_pool::ThreadPool::new(
                thread_limit,
                thread_limit,
                Duration::from_mins(1),
            )),
            Implementation::Threadpool => {
                Self::Threadpool(threadpool::ThreadPool::new(thread_limit))
            }
            Implementation::TokioRuntime => {
                let mut builder = tokio::runtime::Builder::new_multi_thread();
                Self::TokioRuntime(builder.worker_threads(thread_limit).build().unwrap())
            }
            Implementation::Forte => {
                FORTE_POOL.resize_to(thread_limit);
                Self::Forte
            }
            Implementation::Inline => Self::Inline,
        }
    }

    fn spawn(&self, task: impl TaskFn) -> PeerHandle {
        match self {
            Self::SpawnBlocking => PeerHandle::Tokio(tokio::task::spawn_blocking(task)),
            Self::TokioRuntime(runtime) => PeerHandle::Tokio(runtime.spawn(async { task() })),
            Self::Blocking => PeerHandle::AsyncTask(blocking::unblock(task)),
            Self::Forte => PeerHandle::AsyncTask(FORTE_POOL.spawn(async { task() })),
            Self::Inline => PeerHandle::Ready(task()),
            Self::Rayon(_) | Self::RustyPool(_) | Self::Threadpool(_) => {
                let (sender, receiver) = oneshot::channel();
                self.spawn_detached(move || _ = sender.send(task()));
                PeerHandle::Oneshot(receiver)
            }
        }
    }

    fn spawn_detached(&self, task: impl FnOnce() + Send + 'static) {
        match self {
            Self::SpawnBlocking => drop(tokio::task::spawn_blocking(task)),
            Self::TokioRuntime(runtime) => drop(runtime.spawn(async { task() })),
            Self::Blocking => blocking::unblock(task).detach(),
            Self::Forte => FORTE_POOL.spawn(|_: &forte::Worker| task()),
            Self::Inline => task(),
            Self::Rayon(pool) => pool.spawn(task),
            Self::RustyPool(pool) => pool.execute(task),
            Self::Threadpool(pool) => pool.execute(task),
        }
    }
}

impl Future for PeerHandle {
    type Output = u64;

    fn poll(self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<u64> {
        match self.get_mut() {
            Self::Tokio(handle) => handle.poll_unpin(context).map(Result::unwrap),
            Self::AsyncTask(task) => task.poll_unpin(context),
            Self::Oneshot(receiver) => receiver.poll_unpin(context).map(Result::unwrap),
            Self::Ready(output) => Poll::Ready(*output),
        }
    }
}

impl PeerPool {
    pub fn new(implementation: Implementation, case: &Case, thread_limit: usize) -> Self {
        let max_concurrency = match case.workload {
            Workload::Limited { limit: Limit::Serial, .. } => 1,
            _ => thread_limit,
        };
        let limiter = match case.workload {
            Workload::Limited { limit: Limit::Keyed { max_concurrency, .. }, .. } => {
                Limiter::Keyed { semaphores: Mutex::default(), max_concurrency }
            }
            _ if implementation == Implementation::Semaphore => {
                Limiter::Shared(Arc::new(Semaphore::new(max_concurrency)))
            }
            _ => Limiter::Unlimited,
        };
        Self {
            backend: Backend::new(implementation, max_concurrency),
            limiter,
            propagates_request_id: case.api == SubmitApi::PropagateContext,
            semaphore: Box::leak(Box::new(Semaphore::new(thread_limit + SMALL_QUEUE_BOUND))),
            propagates_span: matches!(case.environment, Environment::InSpan(_)),
            queue_timeout: match case.api {
                SubmitApi::QueueTimeout(timeout) => Some(timeout),
                _ => None,
            },
        }
    }

    fn spawn_items(&self, count: u64) -> impl Iterator<Item = PeerHandle> + Send {
        (0..count).map(|item| self.backend.spawn(move || item))
    }
}

impl Pool for PeerPool {
    fn submit<F: TaskFn>(&self, task: F) -> impl Future<Output = u64> + Send + use<F> {
        if self.propagates_span {
            let span = Span::current();
            self.backend.spawn(move || span.in_scope(task))
        } else if self.propagates_request_id {
            request_context::enter_request(|| {
                let id = request_context::capture_id();
                self.backend.spawn(move || request_context::restore_id(id, task))
            })
        } else if let Some(timeout) = self.queue_timeout {
            let deadline = Instant::now() + timeout;
            self.backend.spawn(move || if Instant::now() > deadline { 0 } else { task() })
        } else {
            self.backend.spawn(task)
        }
    }

    async fn run_with_backpressure(&self, task: impl TaskFn) -> u64 {
        let _permit = self.semaphore.acquire().await.unwrap();
        self.backend.spawn(task).await
    }

    async fn run_or_reject(&self, task: impl TaskFn) -> Option<u64> {
        let _permit = self.semaphore.try_acquire().ok()?;
        Some(self.backend.spawn(task).await)
    }

    async fn run_limited(&self, key: usize, task: impl TaskFn) -> Option<u64> {
        let semaphore = match &self.limiter {
            Limiter::Unlimited => return Some(self.backend.spawn(task).await),
            Limiter::Shared(semaphore) => semaphore.clone(),
            Limiter::Keyed { semaphores, max_concurrency } => {
                let create_semaphore = || Arc::new(Semaphore::new(*max_concurrency));
                semaphores.lock().unwrap().entry(key).or_insert_with(create_semaphore).clone()
            }
        };
        // The task owns the permit, so that the limit holds when a caller times out.
        let permit = semaphore.acquire_owned().await.unwrap();
        let handle = self.backend.spawn(move || {
            let _permit = permit;
            task()
        });
        Some(handle.await)
    }

    async fn execute(&self, task: impl TaskFn) {
        let permit = self.semaphore.acquire().await.unwrap();
        self.backend.spawn_detached(move || {
            task();
            drop(permit);
        });
    }

    async fn map(&self, count: u64, window: usize, is_ordered: bool) -> u64 {
        let handles = stream::iter(self.spawn_items(count));
        let add_item = async |sum, item| sum + item;
        if is_ordered {
            handles.buffered(window).fold(0, add_item).await
        } else {
            handles.buffer_unordered(window).fold(0, add_item).await
        }
    }

    async fn invoke_all(&self, count: u64) -> u64 {
        let mut results = Vec::with_capacity(count as usize);
        for handle in self.spawn_items(count).collect::<Vec<_>>() {
            results.push(handle.await);
        }
        results.iter().sum()
    }

    async fn invoke_any(&self, count: u64) -> u64 {
        let mut handles: FuturesUnordered<_> = self.spawn_items(count).collect();
        loop {
            let item = handles.next().await.unwrap();
            if item + 1 == count {
                return item;
            }
        }
    }

    fn submit_and_abort(&self, count: u64) {
        // A task behind a oneshot channel cannot be aborted, and runs.
        for handle in self.spawn_items(count).collect::<Vec<_>>() {
            if let PeerHandle::Tokio(handle) = handle {
                handle.abort();
            }
        }
    }

    async fn read_file(&self, file: File, buffer: &mut [u8]) -> usize {
        match self.backend {
            Backend::Blocking => transfer::read_to_end(Unblock::new(file).compat(), buffer).await,
            _ => transfer::read_to_end(tokio::fs::File::from_std(file), buffer).await,
        }
    }

    async fn write_file(&self, file: File, chunk: &[u8], chunk_count: usize) {
        match self.backend {
            Backend::Blocking => {
                transfer::write_chunks(Unblock::new(file).compat_write(), chunk, chunk_count).await;
            }
            _ => transfer::write_chunks(tokio::fs::File::from_std(file), chunk, chunk_count).await,
        }
    }

    async fn sum_stream(&self, count: u64) -> u64 {
        if matches!(self.backend, Backend::Blocking) {
            return Unblock::new(0..count).fold(0, async |sum, item| sum + item).await;
        }
        let (sender, mut receiver) = mpsc::channel(CHANNEL_CAPACITY);
        self.backend.spawn_detached(move || {
            (0..count).try_for_each(|item| sender.blocking_send(item)).unwrap();
        });
        let mut sum = 0;
        while let Some(item) = receiver.recv().await {
            sum += item;
        }
        sum
    }

    fn join_threads(&self, runtime: Runtime) {
        assert!(matches!(self.backend, Backend::SpawnBlocking), "expected spawn_blocking");
        drop(runtime);
    }
}
