//! The list of benchmark cases.

use std::time::Duration;

use tracing::level_filters::LevelFilter;

use crate::case::Topology::{Current2, Multi2, Multi64};
use crate::case::{
    BatchOperation, Case, Environment, Limit, PeerSet, SubmitApi, Suite, Topology, Workload,
};
use crate::implementation::Implementation;
use crate::measurement::Metric;
use crate::task::TaskMix;

const SPAWN_BLOCKING_ONLY: PeerSet = PeerSet::Only(&[Implementation::SpawnBlocking]);
const FILE_PEERS: PeerSet = PeerSet::Only(&[Implementation::TokioFs, Implementation::Unblock]);
const KIB: usize = 1 << 10;

pub fn build_cases() -> Vec<Case> {
    let suites = [
        (Suite::RealLoad, build_real_load_cases()),
        (Suite::Overhead, build_overhead_cases()),
        (Suite::Capabilities, build_capability_cases()),
        (Suite::Secondary, build_secondary_cases()),
        (Suite::Extended, build_extended_cases()),
    ];
    let assign_suite = |(suite, cases): (Suite, Vec<Case>)| {
        cases.into_iter().map(move |case| Case { suite, ..case })
    };
    suites.into_iter().flat_map(assign_suite).collect()
}

fn build_real_load_cases() -> Vec<Case> {
    // At these rates, the mixes that sleep need more than 2 threads.
    let open_loops: [(_, &[Topology]); _] = [
        (TaskMix::Mixed, &[Multi64]),
        (TaskMix::Rare, &[Multi64]),
        (TaskMix::Cache, &[Multi64]),
        (TaskMix::Read, &[Current2, Multi64]),
        (TaskMix::Cpu { micros: 10 }, &[Current2, Multi2]),
    ];
    let mut cases = Vec::new();
    for (mix, topologies) in open_loops {
        for rate in [15_000, 50_000] {
            let name = format!("open-loop/{mix}/{}k", rate / 1_000);
            let case = Case::new(name, Workload::OpenLoop { rate, mix })
                .with_topologies(topologies)
                .with_peers(PeerSet::Baseline)
                .with_metric(Metric::P99);
            cases.push(case.with_timing(40, 250).with_sample_count(9));
        }
    }
    cases
        .extend([TaskMix::Mixed, TaskMix::Rare].map(|mix| {
            build_closed_loop(48, mix).with_topologies(&[Multi64]).with_timing(30, 200)
        }));
    cases.push(build_closed_loop(1, TaskMix::Read));
    cases
}

fn build_overhead_cases() -> Vec<Case> {
    vec![
        build_burst("burst", 10_000).with_sample_count(9),
        build_closed_loop(64, TaskMix::Empty),
        build_backpressure("backpressure", 256),
        build_batch("map", BatchOperation::Map { window: None, is_ordered: true }, 10_000),
        build_batch("invoke_all", BatchOperation::InvokeAll, 10_000),
    ]
}

fn build_capability_cases() -> Vec<Case> {
    use Implementation::{Blocking, Channel, Rayon, Semaphore, Threadpool, TokioRuntime, Unblock};

    let mut cases = Vec::from([1.2, 2.0, 4.0].map(build_overload));
    let cpu_load = Workload::AsyncLatency { caller_count: 16, mix: TaskMix::Cpu { micros: 2_000 } };
    let low_priority = Case::new("low-thread-priority", cpu_load)
        .with_api(SubmitApi::LowThreadPriority)
        .with_topologies(&[Current2, Multi2])
        .with_metric(Metric::P99)
        .with_timing(10, 250)
        .with_sample_count(3);
    // The pool's 2 threads must saturate the CPUs on any machine.
    cases.push(Case { environment: Environment::CpuLimit(2), ..low_priority });

    let serial = Workload::Limited { caller_count: 32, limit: Limit::Serial };
    let serial_peers = PeerSet::Only(&[Semaphore, Blocking, Rayon, Threadpool, TokioRuntime]);
    cases.push(Case::new("limited-1/callers-32", serial).with_peers(serial_peers));

    for (file_kib, call_kib) in [(16_384, 4), (16_384, 8), (256, 8)] {
        let (file_size, call_size) = (file_kib * KIB, call_kib * KIB);
        let sizes = format!("{file_kib}kib/calls-{call_kib}kib");
        let read = Workload::Read { file_count: 1, file_size, call_size };
        cases.push(build_adapter(format!("reader/{sizes}"), read));
        cases.push(build_adapter(
            format!("writer/{sizes}"),
            Workload::Write { file_size, call_size },
        ));
    }
    cases.extend([10, 1_000_000].map(|item_count| {
        build_adapter(format!("stream/{item_count}"), Workload::Stream { item_count })
            .with_peers(PeerSet::Only(&[Channel, Unblock]))
    }));
    cases
}

fn build_secondary_cases() -> Vec<Case> {
    let mut cases = vec![
        build_closed_loop(6, TaskMix::Read),
        build_closed_loop(48, TaskMix::Read),
        build_closed_loop(48, TaskMix::Cpu { micros: 10 }),
        build_closed_loop(48, TaskMix::Sleep { micros: 300 }).with_timing(15, 100),
    ];
    // On 2 threads, the sleeps of these mixes bound the throughput of every pool.
    cases.extend([TaskMix::Mixed, TaskMix::Rare].map(|mix| {
        let case = build_closed_loop(48, mix).with_prefix("two-threads");
        case.with_topologies(&[Current2, Multi2]).with_timing(25, 125).with_sample_count(3)
    }));
    cases.extend([500, 3_000].map(|rate| {
        Case::new(format!("low-rate/{rate}"), Workload::OpenLoop { rate, mix: TaskMix::Read })
            .with_topologies(&[Current2, Multi64])
            .with_peers(PeerSet::Baseline)
            .with_metric(Metric::Cpu)
            .with_timing(40, 400)
    }));
    cases.extend([0.5, 0.9].map(build_overload));
    let small_files = Workload::Read { file_count: 2_000, file_size: 2 * KIB, call_size: 8 * KIB };
    let small_writes = Workload::Write { file_size: 60 * 10_000, call_size: 60 };
    cases.push(build_adapter("reader/2000-small-files", small_files));
    cases.push(build_adapter("writer/calls-60b", small_writes));
    cases.push(Case::new("service", Workload::Service).with_timing(0, 1_000).with_sample_count(3));
    cases
}

fn build_extended_cases() -> Vec<Case> {
    let cases = [build_size_cases(), build_interface_cases(), build_environment_cases()].concat();
    let shorten = |case: Case| match case.workload {
        Workload::AsyncLatency { .. } => case.with_timing(10, 200).with_sample_count(3),
        Workload::FirstTask => case,
        // One batch of this size takes longer than a whole sample of another case.
        Workload::Batch { task_count: 100_000.., .. } => {
            case.with_topologies(&[Multi2]).with_timing(0, 30).with_sample_count(3)
        }
        _ => case.with_timing(8, 30).with_sample_count(3),
    };
    cases.into_iter().map(shorten).collect()
}

fn build_size_cases() -> Vec<Case> {
    let map = |window, is_ordered| BatchOperation::Map { window, is_ordered };
    let mut cases = vec![
        build_burst("burst", 30),
        build_burst("burst", 300_000),
        build_batch("burst-cpu-5us", BatchOperation::Burst(TaskMix::Cpu { micros: 5 }), 2_000),
        build_batch("burst-64kib-captures", BatchOperation::LargeCaptureBurst, 200),
        build_closed_loop(1, TaskMix::Cpu { micros: 15 }),
        build_closed_loop(8, TaskMix::Cpu { micros: 100 }),
        build_batch("map", map(None, true), 20),
        build_batch("map-window-512", map(Some(512), true), 100_000),
        build_batch("map-unordered", map(None, false), 10_000),
        build_batch("invoke_all", BatchOperation::InvokeAll, 8),
    ];
    cases.extend([1, 3, 12, 1_000].map(|count| build_closed_loop(count, TaskMix::Empty)));
    cases.extend([1, 2, 4, 8, 16, 32, 64].map(|thread_count| {
        let name = format!("submitting-threads/{thread_count}");
        Case::new(name, Workload::SubmittingThreads { thread_count }).with_topologies(&[Multi64])
    }));
    cases
}

fn build_interface_cases() -> Vec<Case> {
    let mut cases = Vec::new();
    for (name, operation, task_counts) in [
        ("execute", BatchOperation::Execute, [100, 10_000]),
        ("invoke_any", BatchOperation::InvokeAny, [8, 10_000]),
        ("abort", BatchOperation::Abort, [100, 100_000]),
    ] {
        cases.extend(task_counts.map(|count| build_batch(name, operation, count)));
    }
    for (name, api) in [("reserve", SubmitApi::Reserve), ("tower", SubmitApi::Tower)] {
        cases.extend([1, 256].map(|count| build_backpressure(name, count).with_api(api)));
    }
    for (name, api) in [
        ("priority", SubmitApi::HighPriority),
        ("deadline", SubmitApi::QueueTimeout(Duration::from_millis(500))),
        ("worker-local", SubmitApi::WorkerLocal),
        ("context", SubmitApi::PropagateContext),
    ] {
        cases.push(build_closed_loop(1, TaskMix::Empty).with_prefix(name).with_api(api));
        cases.push(build_burst("burst", 10_000).with_prefix(name).with_api(api));
    }
    for (name, api) in [
        ("try_submit", SubmitApi::TrySubmit),
        ("mixed-priorities", SubmitApi::MixedPriorities),
        ("named", SubmitApi::Named),
        ("hooks", SubmitApi::Hooks),
    ] {
        cases.push(build_burst("burst", 10_000).with_prefix(name).with_api(api));
    }
    let callers = build_closed_loop(64, TaskMix::Empty);
    cases.push(callers.with_prefix("mixed-priorities").with_api(SubmitApi::MixedPriorities));
    // With 64 keys no caller waits for its limit, and each key is idle between its tasks.
    cases.extend([8, 64].map(|key_count| {
        let limit = Limit::Keyed { key_count, max_concurrency: 2 };
        let name = format!("keyed-2/callers-64/keys-{key_count}");
        Case::new(name, Workload::Limited { caller_count: 64, limit })
    }));
    let expiry = SubmitApi::QueueTimeout(Duration::from_nanos(1));
    cases.extend([100, 100_000].map(|count| build_burst("expiry", count).with_api(expiry)));
    // A rejected task never reaches a peer's pool, so one peer represents them all.
    for (name, api) in [("submit", SubmitApi::Submit), ("try_submit", SubmitApi::TrySubmit)] {
        let case = Case::new(format!("rejection/{name}"), Workload::Rejection);
        cases.push(case.with_api(api).with_peers(SPAWN_BLOCKING_ONLY));
    }
    cases.push(Case::new("first-task", Workload::FirstTask));
    // Of the peers, only tokio's blocking pool is joined on shutdown here.
    let shutdown = Case::new("shutdown/512", Workload::Shutdown { thread_count: 512 });
    cases.push(shutdown.with_topologies(&[Multi64]).with_peers(SPAWN_BLOCKING_ONLY));
    cases
}

fn build_environment_cases() -> Vec<Case> {
    let one_caller = build_closed_loop(1, TaskMix::Empty);
    let many_callers = build_closed_loop(64, TaskMix::Empty);
    let burst = build_burst("burst", 10_000);
    let many_readers = build_closed_loop(48, TaskMix::Read);
    let environments: [(_, _, &[&Case]); _] = [
        ("span", Environment::InSpan(LevelFilter::INFO), &[&one_caller, &burst]),
        ("console-spans", Environment::InSpan(LevelFilter::TRACE), &[&burst]),
        ("one-cpu", Environment::CpuLimit(1), &[&one_caller, &burst, &many_callers]),
        (
            "background-load",
            Environment::BackgroundLoad,
            &[&one_caller, &many_callers, &many_readers],
        ),
    ];
    let mut cases = Vec::new();
    for (name, environment, templates) in environments {
        for &template in templates {
            cases.push(Case { environment, ..template.clone().with_prefix(name) });
        }
    }
    for (caller_count, mix) in
        [(1, TaskMix::Empty), (1, TaskMix::Cpu { micros: 15 }), (64, TaskMix::Empty)]
    {
        let name = format!("async-latency/callers-{caller_count}/{mix}");
        let case = Case::new(name, Workload::AsyncLatency { caller_count, mix });
        cases.push(case.with_peers(PeerSet::Baseline).with_metric(Metric::P99));
    }
    cases
}

fn build_overload(offered_load: f64) -> Case {
    // The workload has its own warm-up, which must not drain the queue.
    Case::new(format!("overload/{offered_load}x"), Workload::Overload { offered_load })
        .with_topologies(&[Multi2])
        .with_peers(PeerSet::Only(&[Implementation::SpawnBlocking, Implementation::Semaphore]))
        .with_metric(Metric::P99)
        .with_timing(0, 400)
        .with_sample_count(3)
}

fn build_adapter(name: impl Into<String>, workload: Workload) -> Case {
    Case::new(name, workload)
        .with_topologies(&[Current2, Multi64])
        .with_peers(FILE_PEERS)
        .with_timing(5, 40)
        .with_sample_count(9)
}

fn build_closed_loop(caller_count: usize, mix: TaskMix) -> Case {
    Case::new(format!("callers-{caller_count}/{mix}"), Workload::ClosedLoop { caller_count, mix })
}

fn build_backpressure(name: &str, caller_count: usize) -> Case {
    Case::new(format!("{name}/callers-{caller_count}"), Workload::Backpressure { caller_count })
}

fn build_batch(name: &str, operation: BatchOperation, task_count: u64) -> Case {
    Case::new(format!("{name}/{task_count}"), Workload::Batch { operation, task_count })
}

fn build_burst(name: &str, task_count: u64) -> Case {
    build_batch(name, BatchOperation::Burst(TaskMix::Empty), task_count)
}

impl Case {
    /// `build_cases` assigns the suite.
    fn new(name: impl Into<String>, workload: Workload) -> Self {
        Self {
            name: name.into(),
            suite: Suite::Extended,
            workload,
            api: SubmitApi::Submit,
            environment: Environment::Default,
            topologies: vec![Current2, Multi2, Multi64],
            peers: PeerSet::All,
            metric: Metric::Throughput,
            warm_up: Duration::from_millis(15),
            duration: Duration::from_millis(60),
            sample_count: 5,
        }
    }

    fn with_prefix(self, prefix: &str) -> Self {
        Self { name: format!("{prefix}/{}", self.name), ..self }
    }

    fn with_api(self, api: SubmitApi) -> Self {
        Self { api, ..self }
    }

    fn with_topologies(self, topologies: &[Topology]) -> Self {
        Self { topologies: topologies.to_vec(), ..self }
    }

    fn with_peers(self, peers: PeerSet) -> Self {
        Self { peers, ..self }
    }

    fn with_metric(self, metric: Metric) -> Self {
        Self { metric, ..self }
    }

    fn with_timing(self, warm_up_ms: u64, duration_ms: u64) -> Self {
        let [warm_up, duration] = [warm_up_ms, duration_ms].map(Duration::from_millis);
        Self { warm_up, duration, ..self }
    }

    fn with_sample_count(self, sample_count: usize) -> Self {
        Self { sample_count, ..self }
    }
}
