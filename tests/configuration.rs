//! Defaults, presets, validation and live changes.

mod common;

use std::time::Duration;

use common::*;
use offramp::*;

fn get_cpu_count() -> usize {
    std::thread::available_parallelism().unwrap().get()
}

fn get_thread_counts(builder: Builder) -> (usize, usize) {
    let config = builder.build().unwrap().config();
    (config.core_threads, config.max_threads)
}

#[test]
fn defaults_are_a_thread_for_each_cpu_and_an_unbounded_queue() {
    let pool = ThreadPool::builder().build().unwrap();
    let config = pool.config();
    assert_eq!(config, Config::default());
    assert_eq!(
        (config.core_threads, config.max_threads, config.keep_alive),
        (get_cpu_count(), get_cpu_count(), Duration::from_secs(60))
    );
    assert_eq!(
        (config.queue, config.growth, config.rejection),
        (Queue::Unbounded, Growth::Auto, Rejection::Abort)
    );
    assert_eq!(
        (config.max_waiting, config.allow_core_timeout, config.queue_timeout),
        (1_000_000, false, None)
    );
    assert_eq!(block_on(pool.submit(get_thread_name)).unwrap(), "offramp-1");
}

#[test]
fn one_thread_count_implies_the_other() {
    assert_eq!(get_thread_counts(ThreadPool::builder().max_threads(1)), (1, 1));
    assert_eq!(get_thread_counts(ThreadPool::builder().max_threads(9999)), (get_cpu_count(), 9999));
    assert_eq!(get_thread_counts(ThreadPool::builder().core_threads(77)), (77, 77));
    assert_eq!(get_thread_counts(ThreadPool::builder().core_threads(0)), (0, 1));
}

#[test]
fn thread_count_set_on_a_builder_adjusts_the_count_inherited_from_a_config() {
    assert_eq!(get_thread_counts(Builder::from(Config::cpu()).max_threads(1)), (1, 1));
    assert_eq!(get_thread_counts(Builder::from(Config::fixed(8)).max_threads(3)), (3, 3));
    assert_eq!(get_thread_counts(Builder::from(Config::fixed(2)).max_threads(3)), (2, 3));
    assert_eq!(get_thread_counts(Builder::from(Config::fixed(2)).core_threads(5)), (5, 5));
    assert_eq!(get_thread_counts(Builder::from(Config::io()).core_threads(5)), (5, 512));
}

#[test]
fn max_threads_alone_grows_threads_before_a_bounded_queue_fills() {
    let max_threads = get_cpu_count() + 8;
    let make_builder =
        || ThreadPool::builder().max_threads(max_threads).queue(Queue::Bounded(1000));
    let (pool, _latch) = build_blocked_pool(make_builder());
    assert_eq!((pool.config().growth, pool.stats().threads), (Growth::ThreadsFirst, max_threads));
    for (builder, expected) in [
        (make_builder().core_threads(1), Growth::Auto),
        (make_builder().growth(Growth::Auto), Growth::Auto),
        (ThreadPool::builder().growth(Growth::QueueFirst).max_threads(9), Growth::QueueFirst),
        (Builder::from(Config::single()).max_threads(9), Growth::Auto),
    ] {
        assert_eq!(builder.build().unwrap().config().growth, expected);
    }
}

#[test]
fn preset_pools_have_distinct_names() {
    for (pool, name) in [(ThreadPool::cpu(), "offramp-cpu"), (ThreadPool::io(), "offramp-io")] {
        assert_eq!(pool.name(), name);
        assert_eq!(block_on(pool.submit(get_thread_name)).unwrap(), format!("{name}-1"));
    }
}

#[test]
fn presets_have_their_documented_settings() {
    let get_settings = |c: Config| {
        (c.core_threads, c.max_threads, c.queue, c.growth, c.rejection, c.keep_alive.as_secs())
    };
    assert_eq!(
        get_settings(Config::fixed(3)),
        (3, 3, Queue::Unbounded, Growth::Auto, Rejection::Abort, 60)
    );
    assert_eq!(Config::single(), Config::fixed(1));
    assert_eq!(
        get_settings(Config::cached()),
        (0, 4096, Queue::Handoff, Growth::Auto, Rejection::Abort, 60)
    );
    let cpu = (
        get_cpu_count(),
        get_cpu_count(),
        Queue::Bounded(32 * get_cpu_count()),
        Growth::ThreadsFirst,
        Rejection::Wait,
        60,
    );
    assert_eq!(get_settings(ThreadPool::cpu().config()), cpu);
    assert_eq!(
        get_settings(ThreadPool::io().config()),
        (0, 512, Queue::Bounded(1024), Growth::ThreadsFirst, Rejection::Wait, 10)
    );
}

#[test]
fn config_error_names_the_pool_field_value_and_fix() {
    let named_builder = || ThreadPool::builder().name("db");
    for (builder, parts) in [
        (named_builder().max_threads(0), ["\"db\"", "max_threads is 0", "at least 1"]),
        (
            named_builder().core_threads(5).max_threads(3),
            ["\"db\"", "max_threads is 3", "lower core_threads"],
        ),
        (
            named_builder().max_threads((1 << 20) + 1),
            ["\"db\"", "max_threads is 1048577", "at most 1048576"],
        ),
        (
            named_builder().allow_core_timeout(true).keep_alive(Duration::ZERO),
            ["\"db\"", "keep_alive is 0s", "increase"],
        ),
        (named_builder().queue_timeout(Duration::ZERO), ["\"db\"", "queue_timeout", "0s"]),
        (named_builder().name("a\0b"), ["name is \"a\\0b\"", "NUL", "remove"]),
    ] {
        let message = builder.build().unwrap_err().to_string();
        assert!(parts.iter().all(|part| message.contains(part)), "{message}");
    }
}

#[test]
fn maximum_values_disable_timeouts_and_allocate_nothing() {
    let builder =
        bounded_builder(1, usize::MAX).core_threads(0).max_threads(1 << 20).max_waiting(usize::MAX);
    let pool = builder.keep_alive(Duration::MAX).queue_timeout(Duration::MAX).build().unwrap();
    assert_eq!(
        block_on(pool.task().rejection(Rejection::WaitFor(Duration::MAX)).submit(|| 1)).unwrap(),
        1
    );
    assert_eq!(pool.workers()[0].state, WorkerState::Waiting);
    assert_eq!(block_on(pool.invoke_all([|| 2]).timeout(Duration::MAX)).len(), 1);
    assert!(block_on(pool.shutdown_timeout(Duration::MAX)).terminated);
}

#[test]
fn building_starts_no_thread_and_prestart_starts_the_missing_ones() {
    let pool = ThreadPool::builder().core_threads(3).max_threads(9).build().unwrap();
    assert_eq!(pool.stats().threads, 0);
    block_on(pool.submit(|| ())).unwrap();
    assert_eq!(
        [pool.prestart_core_threads().unwrap(), pool.prestart_core_threads().unwrap()],
        [2, 0]
    );
    assert_eq!((pool.stats().threads, pool.stats().largest_threads), (3, 3));
    block_on(pool.shutdown());
    assert_eq!(pool.prestart_core_threads().unwrap(), 0);
}

#[test]
fn invalid_reconfigure_changes_nothing() {
    let pool = build_fixed_pool(2);
    let error = pool
        .reconfigure(|config| (config.queue, config.max_threads) = (Queue::Handoff, 1))
        .unwrap_err();
    assert_eq!((error.field(), pool.config()), ("max_threads", Config::fixed(2)));
}

#[test]
fn reconfigure_retries_after_a_concurrent_change() {
    let (pool, run_count) = (build_fixed_pool(1), Counter::default());
    let change = |config: &mut Config| {
        if run_count.increment() == 0 {
            pool.reconfigure(|config| config.max_threads += 10).unwrap();
        }
        config.max_threads += 1;
    };
    pool.reconfigure(change).unwrap();
    assert_eq!((run_count.get(), pool.config().max_threads), (2, 12));
}

#[test]
fn higher_capacity_admits_waiters_and_spawns_threads_immediately() {
    for growth in [Growth::QueueFirst, Growth::ThreadsFirst] {
        let (pool, latch) =
            build_blocked_pool(bounded_builder(1, 0).growth(growth).rejection(Rejection::Wait));
        (0..5).for_each(|_| pool.submit(latch.make_task()).detach());
        pool.reconfigure(|config| (config.max_threads, config.queue) = (4, Queue::Bounded(1)))
            .unwrap();
        assert_eq!((pool.stats().threads, pool.stats().waiting), (4, 1));
        latch.wait_for_waiters(4);
        assert_eq!(pool.stats().queued, 1);
    }
}

#[test]
fn higher_core_spawns_threads_for_queued_tasks() {
    let (pool, latch) = build_blocked_pool_with(10, Rejection::Abort);
    (0..2).for_each(|_| pool.submit(latch.make_task()).detach());
    pool.reconfigure(|config| (config.core_threads, config.max_threads) = (8, 8)).unwrap();
    latch.wait_for_waiters(3);
    assert_eq!(pool.stats().threads, 3);
}

#[test]
fn lower_max_retires_idle_threads_now_and_busy_ones_after_their_task() {
    let (pool, latch) = (build_fixed_pool(5), Latch::new());
    pool.prestart_core_threads().unwrap();
    let busy: Vec<_> = (0..2).map(|_| pool.submit(latch.make_task())).collect();
    latch.wait_for_waiters(2);
    pool.reconfigure(|config| (config.core_threads, config.max_threads) = (1, 1)).unwrap();
    wait_until_eq(|| pool.stats().threads, 2);
    latch.release();
    join_all(busy);
    assert_eq!(pool.stats().threads, 1);
}

#[test]
fn lower_core_and_a_shorter_keep_alive_reach_idle_threads() {
    let pool = ThreadPool::builder().threads(4).keep_alive(HOUR).build().unwrap();
    pool.prestart_core_threads().unwrap();
    wait_until(|| pool.workers().iter().all(|worker| worker.state == WorkerState::Waiting));
    pool.reconfigure(|config| (config.core_threads, config.keep_alive) = (1, millis(1))).unwrap();
    wait_until_eq(|| pool.stats().threads, 1);
}

#[test]
fn smaller_queue_drops_nothing() {
    let (pool, latch) = build_blocked_pool_with(5, Rejection::Abort);
    let queued: Vec<_> = (0..5).map(|n| pool.submit(move || n)).collect();
    pool.reconfigure(|config| config.queue = Queue::Handoff).unwrap();
    assert_fails(pool.submit(|| ()), ErrorKind::Full);
    assert_eq!(pool.stats().queued, 5);
    latch.release();
    assert_eq!(join_all(queued), [0, 1, 2, 3, 4]);
}

#[test]
fn public_types_have_the_documented_auto_traits() {
    fn assert_send_sync_unpin<T: Send + Sync + Unpin + 'static>() {}
    fn assert_send<T: Send + 'static>(_: T) {}
    assert_send_sync_unpin::<(
        ThreadPool,
        JoinHandle<std::cell::Cell<u8>>,
        AbortHandle,
        Error,
        ConfigError,
        Config,
        TaskInfo,
    )>();
    assert_send_sync_unpin::<(
        Job,
        Permit,
        Reserve,
        Execute,
        WorkerThread,
        WorkerLocal<std::rc::Rc<u8>, std::rc::Rc<u8>>,
    )>();
    let pool = build_fixed_pool(1);
    assert_send((
        pool.shutdown(),
        pool.shutdown_timeout(HOUR),
        pool.await_termination(HOUR),
        pool.terminated(),
    ));
    assert_send((
        pool.invoke_all([|| ()]),
        pool.invoke_any([|| Ok::<(), ()>(())]),
        pool.map(futures::stream::iter([1]), |n| n),
    ));
}

#[test]
fn prestart_core_thread_spawns_one_thread_below_core() {
    let pool = bounded_builder(2, 0).max_threads(9).build().unwrap();
    let prestart = |()| (pool.prestart_core_thread().unwrap(), pool.stats().threads);
    assert_eq!([(); 3].map(prestart), [(true, 1), (true, 2), (false, 2)]);
    block_on(pool.shutdown());
    assert_eq!(prestart(()), (false, 0));
    let pool = ThreadPool::builder()
        .thread_factory(|_| Err(std::io::Error::other("injected")))
        .build()
        .unwrap();
    assert!(pool.prestart_core_thread().is_err());
}

#[test]
fn global_pool_defaults_to_io_with_an_unbounded_queue() {
    process::run_in_subprocess(|| {
        assert_eq!(block_on(spawn_blocking(get_thread_name)).unwrap(), "offramp-global-1");
        let mut expected = Config::io();
        expected.queue = Queue::Unbounded;
        assert_eq!((global().config(), global().stats().completed), (expected, 1));
        assert_eq!(set_global(ThreadPool::cpu()).unwrap_err().name(), "offramp-cpu");
    });
}

#[test]
fn first_pool_given_to_set_global_is_used() {
    process::run_in_subprocess(|| {
        set_global(ThreadPool::cpu()).unwrap();
        assert_eq!(set_global(ThreadPool::io()).unwrap_err().name(), "offramp-io");
        let _latch = block_workers(global());
        let (_handle, line) = (spawn_blocking(|| ()), line!());
        let location = global().queued_tasks()[0].location();
        assert_eq!(
            (global().name(), location.file(), location.line()),
            ("offramp-cpu", file!(), line)
        );
    });
}
