//! Sets up the process, the runtime and the pool for one sample.

use std::sync::{Arc, Barrier};
use std::time::Duration;

use anyhow::{Result, ensure};
use rustix::thread::{CpuSet, sched_getaffinity, sched_setaffinity};
use tokio::runtime::{Builder, Runtime};
use tracing::Instrument;
use tracing_subscriber::layer::SubscriberExt;

use crate::case::{Case, Environment, Topology, Workload};
use crate::implementation::Implementation;
use crate::measurement::{Measurement, Stopwatch};
use crate::pool::{OfframpPool, PeerPool, Pool};
use crate::workload::Driver;

/// The process must still have only one thread.
pub fn take_sample(
    case: Case,
    topology: Topology,
    implementation: Implementation,
    seed: u64,
    steps_per_microsecond: u32,
) -> Result<Measurement> {
    let is_supported =
        !implementation.is_peer() || case.get_supported_peers().contains(&implementation);
    ensure!(is_supported, "{implementation} cannot run {}", case.name);
    configure_process(case.environment, implementation)?;
    let thread_limit = case.get_thread_limit(topology);
    let mut builder = match topology {
        Topology::Current2 => Builder::new_current_thread(),
        Topology::Multi2 | Topology::Multi64 => Builder::new_multi_thread(),
    };
    if implementation.uses_spawn_blocking() {
        builder.max_blocking_threads(thread_limit);
    }
    let runtime = builder.enable_all().build()?;

    // A first task is charged for building its pool, where some pools start their threads.
    let stopwatch = Stopwatch::start();
    if implementation == Implementation::Offramp {
        let pool = OfframpPool::new(&case, topology);
        let driver = Driver { pool, case, thread_limit, seed, steps_per_microsecond };
        run_driver(runtime, driver, stopwatch)
    } else {
        let pool = PeerPool::new(implementation, &case, thread_limit);
        let driver = Driver { pool, case, thread_limit, seed, steps_per_microsecond };
        run_driver(runtime, driver, stopwatch)
    }
}

fn configure_process(environment: Environment, implementation: Implementation) -> Result<()> {
    if implementation == Implementation::Sharded {
        // SAFETY: the process has no other thread.
        unsafe { std::env::set_var("TOKIO_UNSTABLE_SHARDED_BLOCKING_QUEUE", "1") };
    }
    #[cfg(feature = "metrics")]
    metrics_exporter_prometheus::PrometheusBuilder::new().install_recorder()?;
    match environment {
        Environment::InSpan(level) => {
            tracing::subscriber::set_global_default(tracing_subscriber::registry().with(level))?;
        }
        Environment::CpuLimit(cpu_count) => {
            let (allowed, mut cpu_set) = (sched_getaffinity(None)?, CpuSet::new());
            for cpu in (0..CpuSet::MAX_CPU).filter(|&cpu| allowed.is_set(cpu)).take(cpu_count) {
                cpu_set.set(cpu);
            }
            sched_setaffinity(None, &cpu_set)?;
        }
        Environment::Default | Environment::BackgroundLoad => {}
    }
    Ok(())
}

fn run_driver<P: Pool>(
    runtime: Runtime,
    driver: Driver<P>,
    stopwatch: Stopwatch,
) -> Result<Measurement> {
    if let Workload::Shutdown { thread_count } = driver.case.workload {
        return Ok(measure_shutdown(runtime, &driver.pool, thread_count));
    }
    // Leaked, so that async tasks share it without updating a reference count.
    let driver: &'static Driver<P> = Box::leak(Box::new(driver));
    let workload = driver.measure_workload(stopwatch).instrument(tracing::info_span!("request"));
    let measurement = runtime.block_on(runtime.spawn(workload));
    // Process exit stops the threads sooner than a runtime shutdown.
    std::mem::forget(runtime);
    Ok(measurement?)
}

fn measure_shutdown(runtime: Runtime, pool: &impl Pool, thread_count: usize) -> Measurement {
    let barrier = Arc::new(Barrier::new(thread_count));
    runtime.block_on(async {
        let submit_waiter =
            |barrier: Arc<Barrier>| pool.submit(move || barrier.wait().is_leader().into());
        futures::future::join_all(vec![barrier; thread_count].into_iter().map(submit_waiter)).await;
        tokio::time::sleep(Duration::from_millis(50)).await;
    });
    let stopwatch = Stopwatch::start();
    pool.join_threads(runtime);
    stopwatch.stop(thread_count as u64)
}
