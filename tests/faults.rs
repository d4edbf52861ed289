//! Spawn failures, and user code that panics or calls back into the pool.

mod common;

use std::io;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::sync::{Arc, Mutex, OnceLock};
use std::task::{Context, Wake, Waker};

use common::process::run_in_subprocess;
use common::*;
use futures::FutureExt;
use offramp::*;
use tracing::span::{Attributes, Id};
use tracing_subscriber::layer::{self, SubscriberExt};

/// Builds a pool whose thread factory calls `fail` while the returned flag is set.
fn build_failing_pool(
    builder: Builder,
    fail: fn(WorkerThread) -> io::Result<std::thread::JoinHandle<()>>,
) -> (ThreadPool, Arc<AtomicBool>) {
    let flag = Arc::new(AtomicBool::new(true));
    let should_fail = flag.clone();
    let factory =
        move |worker| if should_fail.load(SeqCst) { fail(worker) } else { spawn_worker(worker) };
    (builder.name("p").thread_factory(factory).build().unwrap(), flag)
}

fn fail_with_eagain(_: WorkerThread) -> io::Result<std::thread::JoinHandle<()>> {
    Err(io::Error::from_raw_os_error(libc::EAGAIN))
}

#[test]
fn spawn_failure_without_workers_reports_the_cause_and_the_next_submit_retries() {
    let cases: [(fn(_) -> _, _); 3] = [
        (fail_with_eagain, "os error"),
        (|_| panic!("injected failure"), "the thread factory panicked: injected failure"),
        (|worker| Ok(std::thread::spawn(|| drop(worker))), "dropped the worker without running it"),
    ];
    for (fail, cause) in cases {
        for builder in [bounded_builder(2, 2), Builder::from(Config::io())] {
            let (pool, flag) = build_failing_pool(builder, fail);
            let error = block_on(pool.submit(|| ())).unwrap_err();
            let source = std::error::Error::source(&error).unwrap();
            let message = format!("{error}: {source}");
            assert!(
                error.kind() == ErrorKind::SpawnFailed
                    && message.starts_with(r#"pool "p": failed to spawn a worker thread"#)
                    && message.contains(cause),
                "{message}"
            );
            assert_eq!((assert_quiescent(&pool).rejected, pool.stats().threads), (1, 0));
            flag.store(false, SeqCst);
            assert_eq!(block_on(pool.submit(|| 1)).unwrap(), 1);
            block_on(pool.shutdown());
        }
    }
}

#[test]
fn every_api_reports_a_spawn_failure() {
    let (pool, _) = build_failing_pool(bounded_builder(2, 2), fail_with_eagain);
    let rejected = pool.try_submit(|| 5).unwrap_err();
    let source = std::error::Error::source(&rejected).unwrap().downcast_ref::<io::Error>();
    assert_eq!(source.unwrap().raw_os_error(), Some(libc::EAGAIN));
    assert_eq!((rejected.kind(), rejected.into_inner()()), (ErrorKind::SpawnFailed, 5));
    assert_fails(pool.execute(|| ()), ErrorKind::SpawnFailed);
    assert_fails(block_on(pool.reserve()).unwrap().submit(|| ()), ErrorKind::SpawnFailed);
    assert!(
        block_on(pool.invoke_all([|| (); 9]))
            .into_iter()
            .all(|result| get_error_kind(result) == Some(ErrorKind::SpawnFailed))
    );
    assert_eq!(pool.prestart_core_threads().unwrap_err().kind(), io::ErrorKind::WouldBlock);
    assert_eq!(assert_quiescent(&pool).largest_threads, 0);
}

#[test]
fn spawn_failure_with_a_live_worker_queues_the_task() {
    for builder in
        [bounded_builder(4, 0), Builder::from(Config::io()), Builder::from(Config::cached())]
    {
        let ((pool, flag), latch) = (build_failing_pool(builder, fail_with_eagain), Latch::new());
        flag.store(false, SeqCst);
        pool.submit(latch.make_task()).detach();
        latch.wait_for_waiters(1);
        flag.store(true, SeqCst);
        let queued = [1, 2, 3].map(|n| pool.submit(move || n));
        assert_eq!((pool.stats().threads, pool.stats().queued), (1, 3));
        latch.release();
        assert_eq!(join_all(queued), [1, 2, 3]);
    }
}

#[test]
fn tasks_queued_during_a_failing_spawn_resolve() {
    let latch = Latch::new();
    let wait_on_latch = latch.make_task();
    let pool = bounded_builder(1, 1)
        .rejection(Rejection::Wait)
        .thread_factory(move |worker| (wait_on_latch(), fail_with_eagain(worker)).1)
        .build()
        .unwrap();
    std::thread::scope(|scope| {
        scope.spawn(|| assert_fails(pool.submit(|| ()), ErrorKind::SpawnFailed));
        latch.wait_for_waiters(1);
        let later_handles = [(); 3].map(|()| pool.submit(|| ()));
        latch.release();
        later_handles.into_iter().for_each(|handle| assert_fails(handle, ErrorKind::SpawnFailed));
    });
    assert_quiescent(&pool);
}

/// Root is exempt from this limit.
#[cfg(target_os = "linux")]
#[allow(unsafe_code)]
fn limit_threads(max_count: u64) {
    let mut limit = libc::rlimit { rlim_cur: 0, rlim_max: 0 };
    // SAFETY: both calls receive a valid `rlimit`.
    unsafe {
        libc::getrlimit(libc::RLIMIT_NPROC, &mut limit);
        limit.rlim_cur = max_count.min(limit.rlim_max);
        assert_eq!(libc::setrlimit(libc::RLIMIT_NPROC, &limit), 0);
    }
}

#[test]
#[cfg(target_os = "linux")]
fn joined_child_that_needs_a_new_stack_fails_if_no_thread_can_be_spawned() {
    run_in_subprocess(|| {
        process::drop_privileges();
        let pool = ThreadPool::builder().threads(1).stack_size(4 << 20).build().unwrap();
        let (inner, drop_count) = (pool.clone(), Counter::default());
        let child = drop_count.never_run_task();
        let parent = pool.submit(move || {
            limit_threads(0);
            call_with_stack_used(3 << 20, || inner.submit(child).blocking_join())
        });
        assert_eq!(get_error_kind(block_on(parent).unwrap()), Some(ErrorKind::SpawnFailed));
        limit_threads(u64::MAX);
        assert_eq!((drop_count.get(), assert_quiescent(&pool).submitted), (1, 2));
    });
}

#[test]
#[cfg(target_os = "linux")]
fn process_thread_limit_loses_no_task() {
    run_in_subprocess(|| {
        process::drop_privileges();
        let (terminated_count, latch) = (Counter::default(), Latch::new());
        let build = || {
            Builder::from(Config::io()).on_terminated(terminated_count.make_task()).build().unwrap()
        };
        let (empty_pool, started_pool) = (build(), build());
        started_pool.submit(latch.make_task()).detach();
        let runtime = tokio::runtime::Builder::new_current_thread().build().unwrap();
        let _context = runtime.enter();

        limit_threads(0);
        assert_fails(empty_pool.submit(|| ()), ErrorKind::SpawnFailed);
        let queued: Vec<_> = (0..50).map(|n| started_pool.submit(move || n)).collect();
        let expired = started_pool.task().queue_timeout(std::time::Duration::ZERO).submit(|| ());
        started_pool.close();
        latch.release();
        assert_eq!(join_all(queued), (0..50).collect::<Vec<_>>());
        assert_fails(expired, ErrorKind::Expired);
        block_on(futures::future::join(started_pool.terminated(), empty_pool.shutdown()));
        assert_eq!(terminated_count.get(), 2);

        limit_threads(u64::MAX);
    });
}

#[test]
#[cfg(target_os = "linux")]
fn blocked_and_short_tasks_finish_on_one_cpu() {
    run_in_subprocess(|| {
        process::pin_to_one_cpu();
        assert_eq!(Config::cpu().max_threads, 1);
        let pool = build_fixed_pool(8);
        (0..2000).for_each(|_| block_on(pool.submit(|| ())).unwrap());
        assert_all_workers_alive(&pool);
    });
}

/// Asserts that `max_threads` tasks can run concurrently.
fn assert_all_workers_alive(pool: &ThreadPool) {
    let (latch, threads) = (Latch::new(), pool.config().max_threads);
    let handles: Vec<_> =
        (0..threads).map(|_| block_on(pool.reserve()).unwrap().submit(latch.make_task())).collect();
    latch.wait_for_waiters(threads);
    latch.release();
    join_all(handles);
}

/// User code that takes every lock of the pool, and then panics.
#[derive(Clone, Default)]
struct FaultInjector(Arc<Mutex<Option<ThreadPool>>>, Counter);

impl FaultInjector {
    fn inject_fault(&self) {
        thread_local!(static IS_INJECTING: std::cell::Cell<bool> = const { std::cell::Cell::new(false) });
        let pool = self.0.lock().unwrap().clone();
        let Some(pool) = pool.filter(|_| !IS_INJECTING.replace(true)) else { return };
        self.1.increment();
        pool.reconfigure(|_| ()).unwrap();
        drop((
            pool.stats(),
            pool.workers(),
            pool.terminated().now_or_never(),
            pool.reserve().now_or_never(),
        ));
        IS_INJECTING.set(false);
        if !std::thread::panicking() {
            std::panic::resume_unwind(Box::new("injected fault"));
        }
    }

    fn make_hook(&self) -> impl Fn() + Clone + Send + Sync + use<> {
        let this = self.clone();
        move || this.inject_fault()
    }

    fn make_drop_guard(&self) -> OnDrop {
        run_on_drop(self.make_hook())
    }

    fn make_waker(&self) -> Waker {
        struct FaultyWaker(FaultInjector, Mutex<OnDrop>);
        impl Wake for FaultyWaker {
            fn wake(self: Arc<Self>) {
                drop(self.1.lock());
                self.0.inject_fault();
            }
        }
        Arc::new(FaultyWaker(self.clone(), self.make_drop_guard().into())).into()
    }

    /// Runs `trigger` on a pool with 2 threads and a queue bound of 2. Asserts that a fault was
    /// injected and that the pool still works.
    fn assert_recovers(&self, builder: Builder, trigger: impl FnOnce(&ThreadPool)) {
        let pool = &builder.threads(2).queue(Queue::Bounded(2)).build().unwrap();
        *self.0.lock().unwrap() = Some(pool.clone());
        trigger(pool);
        assert_all_workers_alive(pool);
        block_on(pool.shutdown());
        assert!(self.1.get() > 0);
        assert_quiescent(pool);
        // Breaks the reference cycle between the hooks and the pool.
        self.0.lock().unwrap().take();
    }
}

#[test]
fn fault_in_every_hook_changes_no_outcome() {
    let injector = FaultInjector::default();
    let (before, after) = (injector.make_hook(), injector.make_hook());
    let builder =
        ThreadPool::builder().before_task(move |_| before()).after_task(move |_, _| after());
    let builder =
        builder.on_thread_start(injector.make_hook()).on_thread_stop(injector.make_hook());
    let builder = builder.on_shutdown(injector.make_hook()).on_terminated(injector.make_hook());
    injector.assert_recovers(builder, |pool| assert_eq!(block_on(pool.submit(|| 1)).unwrap(), 1));
    assert_eq!(injector.1.get(), 2 * 3 + 2 * 2 + 2);
}

#[test]
fn fault_in_a_policy_aborts_unless_it_selected_an_action() {
    let injector = FaultInjector::default();
    let (first, last) = (injector.make_hook(), injector.make_hook());
    injector.assert_recovers(ThreadPool::builder(), |pool| {
        let (latch, _queued) = (block_workers(pool), [pool.submit(|| ()), pool.submit(|| ())]);
        assert_fails(
            pool.task().rejection(Rejection::custom(move |_| first())).submit(|| ()),
            ErrorKind::Full,
        );
        let waiting = pool
            .task()
            .rejection(Rejection::custom(move |full| (full.wait(), last()).1))
            .submit(|| 1);
        latch.release();
        assert_eq!(block_on(waiting).unwrap(), 1);
    });
}

#[test]
fn fault_in_the_drop_of_an_unstarted_closure_changes_no_outcome() {
    let injector = FaultInjector::default();
    injector.assert_recovers(ThreadPool::builder(), |pool| {
        let _latch = block_workers(pool);
        let submit = |builder: TaskBuilder<'_>| {
            let capture = injector.make_drop_guard();
            builder.submit(move || drop(capture))
        };
        assert_fails(submit(pool.task().queue_timeout(millis(1))), ErrorKind::Expired);
        let [oldest, aborted] = [submit(pool.task()), submit(pool.task())];
        assert_fails(submit(pool.task()), ErrorKind::Full);
        assert_fails(
            submit(pool.task().rejection(Rejection::custom(|full| drop(full.into_job())))),
            ErrorKind::Discarded,
        );
        pool.task().rejection(Rejection::DiscardOldest).submit(|| ()).detach();
        aborted.abort();
        assert_fails(oldest, ErrorKind::Discarded);
        assert_fails(aborted, ErrorKind::Cancelled);
    });
    assert_eq!(injector.1.get(), 5);
}

#[test]
fn fault_in_the_drop_of_results_and_payloads_is_isolated() {
    let injector = FaultInjector::default();
    injector.assert_recovers(ThreadPool::builder().rejection(Rejection::Wait), |pool| {
        let submit_both = || {
            let (result, payload) = (injector.make_drop_guard(), injector.make_drop_guard());
            (pool.submit(move || result), pool.submit(move || std::panic::panic_any(payload)))
        };
        let latch = block_workers(pool);
        drop(submit_both());
        let unread = submit_both();
        latch.release();
        wait_until(|| unread.0.is_finished() && unread.1.is_finished());
    });
    assert_eq!(injector.1.get(), 4);
}

#[test]
fn fault_in_wakers_and_cancel_callbacks_is_isolated() {
    let injector = FaultInjector::default();
    injector.assert_recovers(ThreadPool::builder().rejection(Rejection::Wait), |pool| {
        let latch = block_workers(pool);
        let callback = injector.make_hook();
        let cancellable =
            pool.submit(move || current::on_cancel(callback).map(|_guard| current::sleep(HOUR)));
        let mut futures = [
            pool.submit(|| ()).map(drop).boxed(),
            pool.execute(|| ()).map(drop).boxed(),
            pool.reserve().map(drop).boxed(),
        ];
        let wakers = [(); 3].map(|()| injector.make_waker());
        for (future, waker) in futures.iter_mut().zip(wakers) {
            assert!(future.poll_unpin(&mut Context::from_waker(&waker)).is_pending());
        }
        latch.release();
        wait_until_eq(|| pool.stats().completed, 4);
        futures.into_iter().for_each(block_on);
        cancellable.abort();
        assert_ne!(block_on(cancellable).unwrap(), Ok(Ok(())));
    });
}

#[test]
fn waker_panic_at_termination_does_not_skip_other_wakers() {
    let (injector, pool) = (FaultInjector::default(), build_fixed_pool(1));
    *injector.0.lock().unwrap() = Some(pool.clone());
    pool.prestart_core_threads().unwrap();
    let mut first = pool.terminated().boxed();
    assert!(first.poll_unpin(&mut Context::from_waker(&injector.make_waker())).is_pending());
    block_on(pool.shutdown());
    assert!(injector.1.get() > 0);
}

impl<S: tracing::Subscriber> layer::Layer<S> for FaultInjector {
    fn on_event(&self, _: &tracing::Event<'_>, _: layer::Context<'_, S>) {
        self.inject_fault();
    }
    fn on_new_span(&self, _: &Attributes<'_>, _: &Id, _: layer::Context<'_, S>) {
        self.inject_fault();
    }
    fn on_enter(&self, _: &Id, _: layer::Context<'_, S>) {
        (get_thread_name().starts_with("offramp")).then(|| self.inject_fault());
    }
}

#[test]
fn fault_in_the_subscriber_changes_no_outcome() {
    run_in_subprocess(|| {
        let injector = FaultInjector::default();
        tracing::subscriber::set_global_default(
            tracing_subscriber::registry().with(injector.clone()),
        )
        .unwrap();
        let _span = tracing::info_span!("request").entered();
        injector.assert_recovers(ThreadPool::builder(), |pool| {
            let (latch, queued) = (block_workers(pool), [pool.submit(|| 1), pool.submit(|| 1)]);
            pool.submit(|| ()).detach();
            latch.release();
            assert_eq!(join_all(queued), [1, 1]);
        });
    });
}

#[test]
fn blocking_drop_of_a_result_delays_no_other_task() {
    let (pool, before, drop_latch) = (build_fixed_pool(2), Latch::new(), Latch::new());
    let (wait_on_latch, blocking_drop) = (before.make_task(), run_on_drop(drop_latch.make_task()));
    pool.submit(move || (wait_on_latch(), blocking_drop)).detach();
    before.release();
    drop_latch.wait_for_waiters(1);
    assert_eq!(block_on(pool.submit(|| 1)).unwrap(), 1);
}

#[test]
fn runtime_drop_with_tasks_in_flight_loses_no_task() {
    let (pool, run_count) =
        (bounded_builder(2, 4).rejection(Rejection::Wait).build().unwrap(), Counter::default());
    for _ in 0..8 {
        let (runtime, before) = (tokio::runtime::Runtime::new().unwrap(), run_count.get());
        for _ in 0..20 {
            let (pool, count) = (pool.clone(), run_count.make_task());
            runtime.spawn(async move {
                while pool.submit(count.clone()).detach_on_drop().await.is_ok() {}
            });
        }
        wait_until(|| run_count.get() > before + 100);
    }
    block_on(pool.shutdown());
    assert_eq!(assert_quiescent(&pool).submitted, run_count.get() as u64);
}

#[test]
fn leaked_handle_retains_neither_a_slot_nor_the_pool() {
    static LEAKED: OnceLock<JoinHandle<()>> = OnceLock::new();
    let pool = bounded_builder(1, 0).rejection(Rejection::Wait).build().unwrap();
    LEAKED.set(pool.submit(|| ())).unwrap();
    assert_eq!(block_on(pool.submit(|| 1)).unwrap(), 1);
    let terminated = pool.terminated();
    drop(pool);
    block_on(terminated);
}
