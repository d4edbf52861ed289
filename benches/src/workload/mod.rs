//! Runs each workload on any pool.

mod adapter;
mod batch;
mod closed_loop;
mod open_loop;
mod overload;
mod service;

use std::time::Duration;

use crate::case::{Case, Workload};
use crate::measurement::{Measurement, Stopwatch};
use crate::pool::Pool;
use crate::task::{Task, TaskMix};

/// The pool and the parameters of one sample.
pub struct Driver<P> {
    pub pool: P,
    pub case: Case,
    pub thread_limit: usize,
    pub seed: u64,
    pub steps_per_microsecond: u32,
}

impl<P: Pool> Driver<P> {
    /// `setup_stopwatch` was started before the pool was built.
    pub async fn measure_workload(&'static self, setup_stopwatch: Stopwatch) -> Measurement {
        if matches!(self.case.workload, Workload::FirstTask) {
            return setup_stopwatch.stop(self.pool.submit(|| 1).await);
        }
        if !self.case.warm_up.is_zero() {
            self.run_workload(self.case.warm_up).await;
        }
        self.run_workload(self.case.duration).await
    }

    async fn run_workload(&'static self, duration: Duration) -> Measurement {
        match self.case.workload {
            Workload::OpenLoop { rate, mix } => open_loop::measure(self, rate, mix, duration).await,
            Workload::ClosedLoop { caller_count, mix } => {
                closed_loop::measure(self, caller_count, mix, duration).await
            }
            Workload::Backpressure { caller_count } => {
                closed_loop::measure_backpressure(self, caller_count, duration).await
            }
            Workload::AsyncLatency { caller_count, mix } => {
                let load = tokio::spawn(closed_loop::measure(self, caller_count, mix, duration));
                let latencies = open_loop::probe_runtime(self, duration).await;
                load.await.unwrap().with_latencies(latencies)
            }
            Workload::Batch { operation, task_count } => {
                batch::measure(self, operation, task_count, duration).await
            }
            Workload::SubmittingThreads { thread_count } => {
                batch::measure_threads(&self.pool, thread_count, duration).await
            }
            Workload::Rejection => batch::measure_rejection(self, duration).await,
            Workload::Limited { caller_count, limit } => {
                closed_loop::measure_limited(self, caller_count, limit, duration).await
            }
            Workload::Overload { offered_load } => {
                overload::measure(self, offered_load, duration).await
            }
            Workload::Read { file_count, file_size, call_size } => {
                adapter::measure_reads(&self.pool, file_count, file_size, call_size, duration).await
            }
            Workload::Write { file_size, call_size } => {
                adapter::measure_writes(&self.pool, file_size, call_size, duration).await
            }
            Workload::Stream { item_count } => {
                adapter::measure_stream(&self.pool, item_count, duration).await
            }
            Workload::Service => service::measure(&self.pool, duration).await,
            Workload::FirstTask | Workload::Shutdown { .. } => unreachable!("has no duration"),
        }
    }

    fn build_tasks(&self, mix: TaskMix) -> &'static [Task] {
        mix.build_tasks(self.seed, self.steps_per_microsecond).leak()
    }
}
