//! offramp, through each of its interfaces.

use std::cell::Cell;
use std::fs::File;
use std::hint::black_box;

use futures::{FutureExt, StreamExt, stream};
use offramp::{
    Builder, Config, ErrorKind, JoinHandle, KeyedPool, LimitedPool, Priority, Queue, Rejection,
    ThreadPool, ThreadPriority, WorkerLocal,
};
use tokio::runtime::Runtime;
use tower::ServiceExt;

use super::{Pool, TaskFn, request_context, transfer};
use crate::case::{
    Case, Limit, OVERLOAD_TASK_DURATION, SMALL_QUEUE_BOUND, SubmitApi, Topology, Workload,
};

pub struct OfframpPool {
    pool: ThreadPool,
    api: SubmitApi,
    worker_local: WorkerLocal<u64, !>,
    limiter: Limiter,
}

enum Limiter {
    Unlimited,
    Serial(LimitedPool),
    Keyed(KeyedPool<usize>),
}

impl OfframpPool {
    pub fn new(case: &Case, topology: Topology) -> Self {
        let thread_limit = case.get_thread_limit(topology);
        let mut builder = match topology {
            Topology::Multi64 => Builder::from(Config::io()).max_threads(thread_limit),
            _ => Builder::from(Config::cpu()).threads(thread_limit),
        };
        builder = match case.api {
            SubmitApi::TrySubmit => builder.queue(Queue::Unbounded),
            SubmitApi::Hooks => builder
                .before_task(|task| _ = black_box(task))
                .after_task(|_, report| _ = black_box(report)),
            SubmitApi::PropagateContext => builder
                .propagate_context(request_context::capture_id, |id, run| {
                    request_context::restore_id(id, run)
                }),
            SubmitApi::LowThreadPriority => builder.thread_priority(ThreadPriority::Low),
            _ => builder,
        };
        if case.has_small_queue() {
            builder = builder.queue(Queue::Bounded(SMALL_QUEUE_BOUND));
        }
        builder = match case.workload {
            Workload::Rejection => builder.rejection(Rejection::Abort),
            Workload::Overload { .. } => builder.target_queue_delay(OVERLOAD_TASK_DURATION),
            _ => builder,
        };
        let pool = builder.build().unwrap();
        let limiter = match case.workload {
            Workload::Limited { limit: Limit::Serial, .. } => Limiter::Serial(pool.limited(1)),
            Workload::Limited { limit: Limit::Keyed { max_concurrency, .. }, .. } => {
                Limiter::Keyed(pool.keyed(max_concurrency))
            }
            _ => Limiter::Unlimited,
        };
        Self { pool, api: case.api, worker_local: WorkerLocal::new(|| Ok(0)), limiter }
    }

    fn submit_through_api(&self, task: impl TaskFn) -> JoinHandle<u64> {
        match self.api {
            SubmitApi::TrySubmit => self.pool.try_submit(task).unwrap(),
            SubmitApi::HighPriority => self.pool.task().priority(Priority::High).submit(task),
            SubmitApi::MixedPriorities => self.pool.task().priority(cycle_priority()).submit(task),
            SubmitApi::QueueTimeout(timeout) => {
                self.pool.task().queue_timeout(timeout).submit(task)
            }
            SubmitApi::PropagateContext => {
                request_context::enter_request(|| self.pool.submit(task))
            }
            SubmitApi::Named => self.pool.task().name("bench").submit(task),
            SubmitApi::WorkerLocal => {
                let worker_local = self.worker_local.clone();
                self.pool.submit(move || worker_local.with(|_| task()).unwrap())
            }
            _ => self.pool.submit(task),
        }
    }
}

fn cycle_priority() -> Priority {
    thread_local!(static NEXT_INDEX: Cell<usize> = const { Cell::new(0) });
    let index = NEXT_INDEX.replace((NEXT_INDEX.get() + 1) % 3);
    [Priority::Low, Priority::Normal, Priority::High][index]
}

/// Returns `None` for an error of `expected_kind`, and panics on any other error.
fn allow_error(result: Result<u64, offramp::Error>, expected_kind: ErrorKind) -> Option<u64> {
    result.map_err(|error| assert_eq!(error.kind(), expected_kind)).ok()
}

impl Pool for OfframpPool {
    fn submit<F: TaskFn>(&self, task: F) -> impl Future<Output = u64> + Send + use<F> {
        self.submit_through_api(task)
            .map(|result| allow_error(result, ErrorKind::Expired).unwrap_or(0))
    }

    async fn run_with_backpressure(&self, task: impl TaskFn) -> u64 {
        fn call_task(task: impl TaskFn) -> u64 {
            task()
        }
        match self.api {
            SubmitApi::Reserve => self.pool.reserve().await.unwrap().submit(task).await.unwrap(),
            SubmitApi::Tower => self.pool.service(call_task).oneshot(task).await.unwrap(),
            _ => self.pool.submit(task).await.unwrap(),
        }
    }

    async fn run_or_reject(&self, task: impl TaskFn) -> Option<u64> {
        let handle = match self.api {
            SubmitApi::TrySubmit => self.pool.try_submit(task).ok()?,
            _ => self.pool.submit(task),
        };
        allow_error(handle.await, ErrorKind::Full)
    }

    async fn run_limited(&self, key: usize, task: impl TaskFn) -> Option<u64> {
        let handle = match &self.limiter {
            Limiter::Unlimited => self.pool.submit(task),
            Limiter::Serial(pool) => pool.submit(task),
            Limiter::Keyed(pool) => pool.submit(key, task),
        };
        allow_error(handle.await, ErrorKind::Expired)
    }

    async fn execute(&self, task: impl TaskFn) {
        self.pool.execute(move || _ = task()).await.unwrap();
    }

    async fn map(&self, count: u64, window: usize, is_ordered: bool) -> u64 {
        let map = self.pool.map(stream::iter(0..count), |item| item).window(window);
        let map = if is_ordered { map } else { map.unordered() };
        map.fold(0, async |sum, item| sum + item.unwrap()).await
    }

    async fn invoke_all(&self, count: u64) -> u64 {
        let results = self.pool.invoke_all((0..count).map(|item| move || item)).await;
        results.into_iter().map(Result::unwrap).sum()
    }

    async fn invoke_any(&self, count: u64) -> u64 {
        let tasks =
            (0..count).map(move |item| move || if item + 1 == count { Ok(item) } else { Err(()) });
        self.pool.invoke_any(tasks).await.unwrap()
    }

    fn submit_and_abort(&self, count: u64) {
        let handles: Vec<_> = (0..count).map(|item| self.pool.submit(move || item)).collect();
        handles.iter().for_each(JoinHandle::abort);
    }

    async fn read_file(&self, file: File, buffer: &mut [u8]) -> usize {
        transfer::read_to_end(self.pool.reader(file), buffer).await
    }

    async fn write_file(&self, file: File, chunk: &[u8], chunk_count: usize) {
        transfer::write_chunks(self.pool.writer(file), chunk, chunk_count).await;
    }

    async fn sum_stream(&self, count: u64) -> u64 {
        self.pool.stream(0..count).fold(0, async |sum, item| sum + item.unwrap()).await
    }

    fn join_threads(&self, runtime: Runtime) {
        runtime.block_on(self.pool.shutdown());
        // The runtime's own shutdown is not part of the measurement.
        std::mem::forget(runtime);
    }
}
