//! Keep-alive, hooks, the factory, and worker snapshots.

mod common;

use std::collections::BTreeSet;
use std::time::{Duration, Instant};

use common::*;
use offramp::*;

/// Spawns `max_threads` workers, and leaves them idle.
fn spawn_all_workers(pool: &ThreadPool) {
    let (latch, threads) = (Latch::new(), pool.config().max_threads);
    let handles: Vec<_> = (0..threads).map(|_| pool.submit(latch.make_task())).collect();
    latch.wait_for_waiters(threads);
    latch.release();
    join_all(handles);
}

#[test]
fn threads_above_core_exit_after_the_keep_alive_and_core_threads_remain() {
    let stop_count = Counter::default();
    let pool = bounded_builder(3, 0)
        .max_threads(12)
        .keep_alive(millis(40))
        .on_thread_stop(stop_count.make_task())
        .build()
        .unwrap();
    let start = Instant::now();
    spawn_all_workers(&pool);
    wait_until(|| stop_count.get() > 0);
    assert!(start.elapsed() >= millis(40));
    wait_until_eq(|| stop_count.get(), 9);
    std::thread::sleep(millis(100));
    assert_eq!((pool.stats().threads, pool.stats().largest_threads), (3, 12));
}

#[test]
fn core_threads_exit_with_allow_core_timeout() {
    let pool = ThreadPool::builder()
        .threads(2)
        .allow_core_timeout(true)
        .keep_alive(millis(5))
        .build()
        .unwrap();
    spawn_all_workers(&pool);
    wait_until(|| pool.workers().is_empty());
    assert_eq!(block_on(pool.submit(|| 1)).unwrap(), 1);
}

#[test]
fn last_thread_never_exits_with_queued_tasks() {
    for keep_alive in [Duration::ZERO, Duration::from_micros(30)] {
        let pool = bounded_builder(0, 9).max_threads(1).keep_alive(keep_alive).build().unwrap();
        assert_eq!((0..1000).map(|_| block_on(pool.submit(|| 1)).unwrap()).sum::<u32>(), 1000);
    }
}

#[test]
fn low_task_rate_lets_all_but_one_thread_exit() {
    let pool = Builder::from(Config::io()).max_threads(6).keep_alive(millis(100)).build().unwrap();
    spawn_all_workers(&pool);
    wait_until(|| block_on(pool.submit(|| ())).is_ok() && pool.stats().threads == 1);
}

#[test]
#[cfg(target_os = "linux")]
fn idle_pool_never_wakes() {
    process::run_in_subprocess(|| {
        let read_context_switches = || -> Vec<String> {
            let this = std::fs::read_link("/proc/thread-self").unwrap();
            let others =
                std::fs::read_dir("/proc/self/task").unwrap().map(|task| task.unwrap().path());
            let statuses = others
                .filter(|task| task.file_name() != this.file_name())
                .flat_map(|task| std::fs::read_to_string(task.join("status")));
            statuses
                .map(|status| {
                    status
                        .lines()
                        .filter(|line| line.contains("ctxt") || line.starts_with("State"))
                        .collect()
                })
                .collect()
        };
        let (runtime, pool) = (tokio::runtime::Runtime::new().unwrap(), build_fixed_pool(4));
        runtime.block_on(async { pool.invoke_all((0..20_000).map(|_| || ())).await });
        spawn_all_workers(&pool);
        wait_until(|| {
            let before = read_context_switches();
            std::thread::sleep(millis(500));
            before == read_context_switches()
                && before.iter().all(|thread| thread.contains("sleeping"))
        });
    });
}

#[test]
fn hooks_run_on_the_worker_around_each_task_before_its_handle_resolves() {
    let event_log = EventLog::new();
    let (before, after) = (event_log.clone(), event_log.clone());
    let pool = bounded_builder(1, 9)
        .name("p")
        .on_thread_start(event_log.make_task("start".to_owned()))
        .on_thread_stop(event_log.make_task("stop".to_owned()))
        .before_task(move |task| {
            before.push(format!("before {:?} on {}", task.name(), get_thread_name()))
        })
        .after_task(move |task, report| {
            after.push(format!("after {:?} {}", task.name(), report.panicked))
        })
        .build()
        .unwrap();
    block_on(pool.task().name("a").submit(event_log.make_task("run".into()))).unwrap();
    assert_eq!(
        event_log.get(),
        ["start", r#"before Some("a") on p-1"#, "run", r#"after Some("a") false"#]
    );
    assert_fails(pool.submit(|| panic!()), ErrorKind::Panicked);
    block_on(pool.shutdown());
    assert_eq!(event_log.get()[4..], ["before None on p-1", "after None true", "stop"]);
}

#[test]
fn task_report_measures_queue_time_and_run_time() {
    let reports = EventLog::new();
    let event_log = reports.clone();
    let (pool, latch) = build_blocked_pool(
        bounded_builder(1, 1).after_task(move |task, report| event_log.push((task.id(), *report))),
    );
    let handle = pool.submit(|| std::thread::sleep(millis(10)));
    let id = handle.id();
    std::thread::sleep(millis(20));
    latch.release();
    block_on(handle).unwrap();
    let [(other, _), (reported, report)] = reports.get()[..] else { panic!() };
    assert!(
        reported == id
            && other != id
            && report.queued_for >= millis(20)
            && report.ran_for >= millis(10)
    );
}

#[test]
fn factory_receives_the_name_and_stack_size() {
    let requests = EventLog::new();
    let event_log = requests.clone();
    let factory = move |worker: WorkerThread| {
        event_log.push((worker.name().to_owned(), worker.stack_size()));
        spawn_worker(worker)
    };
    let pool = ThreadPool::builder()
        .name("é {}\n")
        .threads(2)
        .stack_size(1 << 20)
        .thread_factory(factory)
        .build()
        .unwrap();
    pool.prestart_core_threads().unwrap();
    assert_eq!(
        requests.get(),
        [("é {}\n-1".into(), Some(1 << 20)), ("é {}\n-2".into(), Some(1 << 20))]
    );
}

#[test]
fn stack_size_applies_without_a_factory() {
    let pool = ThreadPool::builder().stack_size(64 << 20).build().unwrap();
    assert_eq!(
        block_on(pool.submit(|| std::hint::black_box(&[std::hint::black_box(1u8); 8 << 20]).len()))
            .unwrap(),
        8 << 20
    );
}

#[test]
fn workers_reports_state_task_call_site_and_run_time() {
    let (starting, running, stopping) = (Latch::new(), Latch::new(), Latch::new());
    let builder = bounded_builder(1, 0)
        .name("p")
        .on_thread_start(starting.make_task())
        .on_thread_stop(stopping.make_task());
    let pool = builder.build().unwrap();
    let state = || pool.workers()[0].state;
    let (handle, line) = (pool.task().name("job").submit(running.make_task()), line!());
    assert_eq!(state(), WorkerState::New);
    let start = Instant::now();
    starting.release();
    running.wait_for_waiters(1);
    std::thread::sleep(millis(20));

    let worker = pool.workers().remove(0);
    let task = worker.task.unwrap();
    assert_eq!(
        (worker.name.as_str(), worker.state, worker.completed),
        ("p-1", WorkerState::Running, 0)
    );
    assert_eq!(
        (task.id(), task.name(), task.location().file(), task.location().line()),
        (handle.id(), Some("job"), file!(), line)
    );
    assert!((millis(20)..=start.elapsed()).contains(&worker.running_for.unwrap()));

    running.release();
    block_on(handle).unwrap();
    let worker = pool.workers().remove(0);
    assert_eq!(
        (worker.state, worker.completed, worker.task.is_none(), worker.running_for),
        (WorkerState::Waiting, 1, true, None)
    );
    pool.reconfigure(|config| config.core_threads = 0).unwrap();
    assert_eq!(state(), WorkerState::TimedWaiting);
    pool.close();
    stopping.wait_for_waiters(1);
    assert_eq!(state(), WorkerState::Exiting);
}

#[test]
fn new_thread_takes_the_lowest_unused_number() {
    let pool =
        bounded_builder(0, 0).name("p").max_threads(4).keep_alive(millis(1)).build().unwrap();
    let list_names =
        || pool.workers().into_iter().map(|worker| worker.name).collect::<BTreeSet<_>>();
    let start_worker = |_| {
        let latch = Latch::new();
        pool.submit(latch.make_task()).detach();
        latch.wait_for_waiters(1);
        latch
    };
    let mut latches: Vec<_> = (0..4).map(start_worker).collect();
    for _ in 0..10 {
        assert_eq!(list_names(), ["p-1", "p-2", "p-3", "p-4"].map(String::from).into());
        latches.drain(1..3);
        wait_until_eq(|| list_names().len(), 2);
        latches.splice(1..1, (1..3).map(start_worker));
    }
}

#[test]
#[cfg(target_os = "linux")]
fn kernel_thread_name_keeps_the_thread_number() {
    for name in ["password-hashing", "éééééééééé"] {
        let pool = ThreadPool::builder().name(name).threads(11).build().unwrap();
        let latch = Latch::new();
        let submit = |_| {
            let wait_on_latch = latch.make_task();
            pool.submit(move || {
                wait_on_latch();
                (get_thread_name(), std::fs::read_to_string("/proc/thread-self/comm").unwrap())
            })
        };
        let handles: Vec<_> = (0..11).map(submit).collect();
        latch.wait_for_waiters(11);
        latch.release();
        for (thread_name, kernel_name) in join_all(handles) {
            let (prefix, number) = kernel_name.trim_end().rsplit_once('-').expect(&kernel_name);
            assert_eq!(thread_name, format!("{name}-{number}"));
            assert!(!prefix.is_empty() && name.starts_with(prefix), "{kernel_name}");
        }
    }
}

#[test]
fn expired_closure_is_dropped_on_the_timer_thread() {
    let ((pool, _latch), names) = (build_blocked_pool_with(1, Rejection::Abort), EventLog::new());
    let event_log = names.clone();
    let capture = run_on_drop(move || event_log.push(get_thread_name()));
    assert_fails(
        pool.task().queue_timeout(millis(50)).submit(move || drop(capture)),
        ErrorKind::Expired,
    );
    assert_eq!(names.get(), ["offramp-timer"]);
}

#[cfg(target_os = "linux")]
fn read_nice_value() -> i32 {
    let stat = std::fs::read_to_string("/proc/thread-self/stat").unwrap();
    // Field 19; field 2 is the parenthesized thread name.
    stat.rsplit_once(") ").unwrap().1.split(' ').nth(16).unwrap().parse().unwrap()
}

#[cfg(target_os = "linux")]
fn assert_only_workers_have_low_priority() {
    let (normal_nice, nice_values) = (read_nice_value(), EventLog::new());
    let make_recorder = |label: &'static str| {
        let nice_values = nice_values.clone();
        move || nice_values.push((label, read_nice_value()))
    };
    let record_factory = make_recorder("factory");
    let builder = ThreadPool::builder()
        .thread_factory(move |worker| (record_factory(), spawn_worker(worker)).1);
    let normal_pool = builder.on_terminated(make_recorder("close")).build().unwrap();
    let low_pool = ThreadPool::builder().thread_priority(ThreadPriority::Low).build().unwrap();
    let runtime = tokio::runtime::Builder::new_current_thread()
        .on_thread_start(make_recorder("tokio"))
        .build()
        .unwrap();
    let (runtime_handle, record_worker) = (runtime.handle().clone(), make_recorder("worker"));
    let handle = low_pool.submit(move || {
        let _context = runtime_handle.enter();
        block_on(normal_pool.submit(record_worker)).unwrap();
        block_on(normal_pool.shutdown());
        (read_nice_value(), std::thread::spawn(read_nice_value).join().unwrap())
    });
    let (worker_nice, inherited_nice) = block_on(handle).unwrap();
    assert!(worker_nice >= 10 && inherited_nice == worker_nice, "{worker_nice}, {inherited_nice}");
    let expected = ["factory", "worker", "close", "tokio"].map(|label| (label, normal_nice));
    wait_until_eq(|| BTreeSet::from_iter(nice_values.get()), expected.into());
    assert_eq!(read_nice_value(), normal_nice);
}

#[test]
#[cfg(target_os = "linux")]
fn low_priority_applies_only_to_the_workers() {
    assert_only_workers_have_low_priority();
}

#[test]
#[cfg(target_os = "linux")]
fn low_priority_needs_no_privileges() {
    process::run_in_subprocess(|| {
        process::drop_privileges();
        assert_only_workers_have_low_priority();
    });
}

#[test]
fn slow_task_is_reported_once_after_the_threshold_on_another_thread() {
    let (reports, threshold) = (EventLog::new(), millis(30));
    let event_log = reports.clone();
    let builder = bounded_builder(1, 9).name("p").on_slow_task(threshold, move |task, run_time| {
        event_log.push((task.id(), run_time, get_thread_name(), Instant::now()));
        panic!("a panicking callback stops no later report");
    });
    let pool = builder.build().unwrap();
    let latches = [(); 2].map(|()| Latch::new());
    let mut start = Instant::now();
    let handles = latches.each_ref().map(|latch| pool.submit(latch.make_task()));
    for (index, (latch, handle)) in latches.iter().zip(handles).enumerate() {
        wait_until_eq(|| reports.get().len(), index + 1);
        std::thread::sleep(3 * threshold);
        let [(id, run_time, thread_name, report_time)] = &reports.get()[index..] else {
            panic!("reported twice")
        };
        assert!(*id == handle.id() && thread_name != "p-1");
        assert!((threshold..=*report_time - start + millis(10)).contains(run_time), "{run_time:?}");
        assert!(*report_time - start >= threshold);
        start = Instant::now();
        latch.release();
    }
}

#[test]
fn task_that_ends_before_the_threshold_is_not_reported() {
    let report_count = Counter::default();
    let count_report = report_count.make_task();
    let pool = ThreadPool::builder()
        .on_slow_task(LONG_TIMEOUT, move |_, _| count_report())
        .build()
        .unwrap();
    run_short_tasks(&pool);
    std::thread::sleep(LONG_TIMEOUT + LONG_TIMEOUT / 5);
    assert_eq!(report_count.get(), 0);
}

#[test]
fn blocked_slow_task_callback_delays_no_task_or_deadline() {
    let callback_latch = Latch::new();
    let block_callback = callback_latch.make_task();
    let (pool, latch) = build_blocked_pool(
        bounded_builder(1, 9).on_slow_task(millis(1), move |_, _| block_callback()),
    );
    callback_latch.wait_for_waiters(1);
    assert_fails(pool.task().queue_timeout(millis(5)).submit(|| ()), ErrorKind::Expired);
    latch.release();
    assert_eq!(block_on(pool.submit(|| 1)).unwrap(), 1);
}
