//! The submitter's context: its span, its runtime handle and the runtime guard.

mod common;

use std::thread;

use common::*;
use offramp::*;
use tokio::runtime::{self, Handle, Runtime};
use tracing::span::{Attributes, Id};
use tracing_subscriber::Registry;
use tracing_subscriber::layer::{self, Layer, SubscriberExt};

fn build_runtimes() -> [Runtime; 2] {
    [runtime::Builder::new_current_thread(), runtime::Builder::new_multi_thread()]
        .map(|mut builder| builder.max_blocking_threads(1).enable_all().build().unwrap())
}

fn submit_on<T: Send + 'static>(
    runtime: &Runtime,
    pool: &ThreadPool,
    task: impl FnOnce() -> T + Send + 'static,
) -> JoinHandle<T> {
    let _context = runtime.enter();
    pool.submit(task)
}

/// Drops the runtime on another thread, and increments the returned counter afterwards.
fn drop_in_background(runtime: Runtime) -> Counter {
    let dropped = Counter::default();
    let drop_tracker = dropped.track_drop();
    thread::spawn(move || drop((runtime, drop_tracker)));
    dropped
}

#[test]
fn task_runs_in_its_submitters_span_and_the_next_does_not() {
    let _subscriber = tracing::subscriber::set_default(tracing_subscriber::fmt().finish());
    let (pool, span) = (build_fixed_pool(1), tracing::info_span!("request"));
    let current = || tracing::Span::current().id();
    let handles = [span.in_scope(|| pool.submit(current)), pool.submit(current)];
    assert!(span.id().is_some());
    assert_eq!(join_all(handles), [span.id(), None]);
}

#[test]
fn each_task_gets_its_own_runtime_or_none() {
    let ((pool, latch), [a, b]) = (build_blocked_pool_with(9, Rejection::Abort), build_runtimes());
    let id = || Handle::try_current().ok().map(|handle| handle.id());
    let handles = [
        submit_on(&a, &pool, id),
        submit_on(&b, &pool, id),
        pool.submit(id),
        submit_on(&a, &pool, id),
    ];
    latch.release();
    let (a_id, b_id) = (Some(a.handle().id()), Some(b.handle().id()));
    assert_eq!(join_all(handles), [a_id, b_id, None, a_id]);
    drop((a, b));
    assert_eq!(block_on(pool.submit(id)).unwrap(), None);
}

#[tokio::test]
async fn task_can_spawn_and_block_on() {
    let task = || Handle::current().block_on(tokio::spawn(async { 4 })).unwrap();
    assert_eq!(build_fixed_pool(1).submit(task).await.unwrap(), 4);
}

#[test]
fn runtime_drop_waits_for_its_tasks_even_after_the_pool_is_dropped() {
    for (runtime, keep_pool) in build_runtimes()
        .into_iter()
        .zip([true, false])
        .chain(build_runtimes().into_iter().zip([false, true]))
    {
        let (pool, latch, run_count) = (build_fixed_pool(1), Latch::new(), Counter::default());
        drop([
            submit_on(&runtime, &pool, latch.make_task()),
            submit_on(&runtime, &pool, run_count.make_task()),
        ]);
        let _pool = keep_pool.then_some(pool);
        let dropped = drop_in_background(runtime);
        thread::sleep(millis(100));
        assert_eq!(dropped.get(), 0);
        latch.release();
        wait_until_eq(|| dropped.get(), 1);
        assert_eq!(run_count.get(), 1);
    }
}

#[test]
fn runtime_drop_ignores_daemon_pools_stopped_pools_jobs_and_other_runtimes() {
    let ([runtime, other], latch) = (build_runtimes(), Latch::new());
    let (daemon, stopped, shared) = (
        ThreadPool::builder().daemon(true).build().unwrap(),
        build_fixed_pool(1),
        build_fixed_pool(2),
    );
    let (jobs, _retained) = std::sync::mpsc::channel();
    let (job_taking_pool, _blocking_latch) = build_blocked_pool_with(
        0,
        Rejection::custom(move |full| jobs.send(full.into_job()).unwrap()),
    );
    drop(
        [&daemon, &stopped, &job_taking_pool]
            .map(|pool| submit_on(&runtime, pool, latch.make_task())),
    );
    drop((submit_on(&other, &shared, latch.make_task()), submit_on(&runtime, &shared, || ())));
    latch.wait_for_waiters(3);
    stopped.shutdown_now();
    let dropped = drop_in_background(runtime);
    wait_until_eq(|| dropped.get(), 1);
    latch.release();
}

#[test]
fn runtime_guard_does_not_starve_spawn_blocking() {
    for runtime in build_runtimes() {
        let (pool, latch) = (build_fixed_pool(1), Latch::new());
        submit_on(&runtime, &pool, latch.make_task()).detach();
        assert_eq!(
            (0..3).map(|n| block_on(runtime.spawn_blocking(move || n)).unwrap()).sum::<u32>(),
            3
        );
    }
}

#[test]
fn task_submitted_from_a_dropped_runtime_still_runs() {
    let ([runtime, _], pool) = (build_runtimes(), build_fixed_pool(1));
    let handle = runtime.handle().clone();
    drop(runtime);
    let _context = handle.enter();
    assert_eq!(join_all((0..3).map(|n| pool.submit(move || n))), [0, 1, 2]);
}

#[tokio::test(start_paused = true)]
async fn paused_clock_advances_only_after_the_task_ends() {
    let (pool, start) = (build_fixed_pool(1), tokio::time::Instant::now());
    for _ in 0..2 {
        let task = pool.submit(|| thread::sleep(millis(80)));
        tokio::time::timeout(millis(1), task).await.unwrap().unwrap();
        tokio::time::sleep(HOUR).await;
    }
    assert_eq!(start.elapsed().as_secs(), 2 * HOUR.as_secs());
}

#[tokio::test(start_paused = true)]
async fn paused_clock_lets_a_pool_terminate_within_its_grace_period() {
    let pool = ThreadPool::builder().threads(3).build().unwrap();
    pool.prestart_core_threads().unwrap();
    assert!(!pool.await_termination(HOUR).await);
    assert!(pool.shutdown_timeout(HOUR).await.terminated);
}

#[tokio::test(start_paused = true)]
async fn paused_clock_waits_for_slow_hooks_in_every_termination_wait() {
    for case in 0..3 {
        let slow = || thread::sleep(millis(100));
        let pool = bounded_builder(1, 0).on_thread_stop(slow).on_terminated(slow).build().unwrap();
        pool.prestart_core_threads().unwrap();
        let terminated = match case {
            0 => pool.shutdown_timeout(HOUR).await.terminated,
            1 => (pool.close(), pool.await_termination(HOUR).await).1,
            _ => tokio::time::timeout(HOUR, pool.shutdown()).await.is_ok(),
        };
        assert!(terminated, "case {case}");
    }
}

#[tokio::test(start_paused = true)]
async fn paused_clock_advances_if_a_hook_is_blocked() {
    let latch = Latch::new();
    let pool = ThreadPool::builder().on_shutdown(latch.make_task()).build().unwrap();
    assert!(!pool.shutdown_timeout(HOUR).await.terminated);
}

#[test]
fn runtime_drop_returns_while_a_task_needs_the_only_blocking_thread() {
    for runtime in (0..5).flat_map(|_| build_runtimes()) {
        let (pool, call_count) = (build_fixed_pool(1), Counter::default());
        let count_call = call_count.make_task();
        // The calls fail once the runtime's blocking pool has shut down.
        let handle = submit_on(&runtime, &pool, move || {
            while Handle::current().block_on(tokio::fs::metadata(".")).is_ok() {
                count_call();
            }
        });
        wait_until(|| call_count.get() >= 2);
        run_with_timeout(move || drop(runtime));
        block_on(handle).unwrap();
    }
}

#[test]
fn runtime_shutdown_timeout_returns_while_a_task_is_blocked() {
    for runtime in build_runtimes() {
        let (pool, latch) = (build_fixed_pool(1), Latch::new());
        let handle = submit_on(&runtime, &pool, latch.make_task());
        latch.wait_for_waiters(1);
        run_with_timeout(move || runtime.shutdown_timeout(millis(20)));
        assert!(!handle.is_finished());
    }
}

#[test]
fn idle_tokio_blocking_threads_exit_while_a_task_runs() {
    let (pool, exit_count) = (build_fixed_pool(1), Counter::default());
    let mut builder = runtime::Builder::new_current_thread();
    let runtime = builder
        .thread_keep_alive(millis(1000))
        .on_thread_stop(exit_count.make_task())
        .build()
        .unwrap();
    let (tokio_latch, task_latch) = (Latch::new(), Latch::new());
    (0..16).for_each(|_| drop(runtime.spawn_blocking(tokio_latch.make_task())));
    tokio_latch.wait_for_waiters(16);
    submit_on(&runtime, &pool, task_latch.make_task()).detach();
    tokio_latch.release();
    wait_until(|| exit_count.get() >= 14);
}

/// Dropping a long chain of parent spans overflows the stack. tokio adds its own spans to the
/// chain only under `--cfg tokio_unstable`.
#[test]
fn spans_of_successive_guard_tasks_form_no_chain() {
    struct DepthLayer(EventLog<usize>);
    impl Layer<Registry> for DepthLayer {
        fn on_new_span(&self, _: &Attributes<'_>, id: &Id, context: layer::Context<'_, Registry>) {
            self.0.push(context.span_scope(id).unwrap().count());
        }
    }
    process::run_in_subprocess(|| {
        let depths = EventLog::new();
        tracing::subscriber::set_global_default(
            Registry::default().with(DepthLayer(depths.clone())),
        )
        .unwrap();
        let ([runtime, _], pool, latch) = (build_runtimes(), build_fixed_pool(1), Latch::new());
        submit_on(&runtime, &pool, latch.make_task()).detach();
        // Each call makes the guard task yield the only blocking thread to it.
        (0..30).for_each(|_| block_on(runtime.spawn_blocking(|| ())).unwrap());
        let max_depth = depths.get().into_iter().max().unwrap();
        assert!(max_depth <= 4, "span depth {max_depth}");
    });
}

/// Records `("enter", name)` for the spans of tokio tasks, and `("close", name)` for all spans.
struct SpanLayer(EventLog<(&'static str, &'static str)>);

impl Layer<Registry> for SpanLayer {
    fn on_enter(&self, id: &Id, context: layer::Context<'_, Registry>) {
        if context.metadata(id).unwrap().target() == "tokio::task" {
            self.0.push(("enter", context.metadata(id).unwrap().name()));
        }
    }

    fn on_close(&self, id: Id, context: layer::Context<'_, Registry>) {
        self.0.push(("close", context.metadata(&id).unwrap().name()));
    }
}

/// tokio-console counts each entry of that span as a poll of the async task.
#[test]
fn task_does_not_enter_the_span_of_its_submitters_tokio_task() {
    let events = EventLog::new();
    let _subscriber =
        tracing::subscriber::set_default(Registry::default().with(SpanLayer(events.clone())));
    let (pool, span) =
        (build_fixed_pool(1), tracing::trace_span!(target: "tokio::task", "runtime.spawn"));
    block_on(span.in_scope(|| pool.submit(|| ()))).unwrap();
    assert_eq!(
        events.get().iter().filter(|event| **event == ("enter", "runtime.spawn")).count(),
        1
    );
}

#[test]
fn parent_span_of_a_scoped_subscriber_closes_for_every_outcome() {
    let finishers: [fn(&ThreadPool, &JoinHandle<()>, &Latch); 4] = [
        |_, _, _| (),
        |_, _, latch| latch.release(),
        |_, handle, _| handle.abort(),
        |pool, _, _| drop(pool.shutdown_now()),
    ];
    for (index, finish) in finishers.into_iter().enumerate() {
        let ((pool, latch), events) =
            (build_blocked_pool_with(1, Rejection::Abort), EventLog::new());
        let queue_timeout = if index == 0 { millis(50) } else { HOUR };
        let handle = tracing::subscriber::with_default(
            Registry::default().with(SpanLayer(events.clone())),
            || {
                let _parent = tracing::info_span!("parent").entered();
                tracing::info_span!("child")
                    .in_scope(|| pool.task().queue_timeout(queue_timeout).submit(|| ()))
            },
        );
        finish(&pool, &handle, &latch);
        drop(block_on(handle));
        wait_until_eq(|| (index, events.get().contains(&("close", "parent"))), (index, true));
    }
}

tokio::task_local!(static REQUEST_ID: u32);

fn get_request_id() -> Option<u32> {
    REQUEST_ID.try_get().ok()
}

fn propagate_request_id(builder: Builder) -> Builder {
    builder.propagate_context(get_request_id, |id, run| match id {
        Some(id) => REQUEST_ID.sync_scope(id, run),
        None => run(),
    })
}

#[test]
fn every_entry_point_propagates_the_context() {
    use futures::StreamExt;
    let (pool, ids) =
        (propagate_request_id(bounded_builder(1, 20)).build().unwrap(), EventLog::new());
    let event_log = ids.clone();
    let task = move || event_log.push(get_request_id());
    let (permit, batch) = (block_on(pool.reserve()).unwrap(), pool.invoke_all([task.clone()]));
    let (any_task, map_task) = (task.clone(), task.clone());
    REQUEST_ID.sync_scope(7, || {
        block_on(pool.execute(task.clone())).unwrap();
        join_all([
            pool.submit(task.clone()),
            pool.try_submit(task.clone()).unwrap(),
            permit.submit(task.clone()),
            pool.limited(1).submit(task.clone()),
            pool.keyed(1).submit(0, task.clone()),
            ExecutorExt::submit(&pool, task.clone()),
        ]);
        block_on(batch);
        block_on(pool.invoke_any([move || (any_task(), Ok::<(), ()>(())).1])).unwrap();
        block_on(pool.map(futures::stream::iter([()]), move |()| map_task()).count());
    });
    assert_eq!(ids.get(), [Some(7); 10]);
    assert_eq!(block_on(pool.submit(get_request_id)).unwrap(), None);
}

#[test]
fn context_follows_a_job_that_runs_outside_the_pool() {
    let (pool, _latch) = build_blocked_pool(propagate_request_id(bounded_builder(1, 9)));
    let handles = [1, 2].map(|id| REQUEST_ID.sync_scope(id, || pool.submit(get_request_id)));
    let mut jobs = pool.shutdown_now();
    jobs.remove(0).run();
    build_fixed_pool(1).execute_job(jobs.remove(0));
    assert_eq!(join_all(handles), [Some(1), Some(2)]);
}

#[test]
fn scopes_nest_and_run_neither_unwinds_nor_repeats() {
    let events = EventLog::new();
    let add_scope = |builder: Builder, name: &'static str| {
        let events = events.clone();
        builder.propagate_context(
            move || name,
            move |name, run| {
                events.push(format!("enter {name}"));
                run();
                run();
                events.push(format!("exit {name}"));
            },
        )
    };
    let pool =
        ["outer", "inner"].into_iter().fold(ThreadPool::builder(), add_scope).build().unwrap();
    let record_run = events.make_task("task".into());
    let error = block_on(pool.submit(move || {
        record_run();
        panic!("from the task")
    }));
    assert_contains(error.unwrap_err(), &["from the task"]);
    assert_eq!(events.get(), ["enter outer", "enter inner", "task", "exit inner", "exit outer"]);
}

#[test]
fn faulty_capture_or_scope_ends_the_task_as_panicked() {
    type Scope = fn((), &mut dyn FnMut());
    let cases: [(fn(), Scope); 4] = [
        (|| panic!(), |(), run| run()),
        (|| (), |(), _| panic!()),
        (|| (), |(), _| ()),
        (
            || (),
            |(), run| {
                run();
                panic!()
            },
        ),
    ];
    for (capture, scope) in cases {
        let pool = bounded_builder(1, 0).propagate_context(capture, scope).build().unwrap();
        (0..2).for_each(|_| assert_fails(pool.submit(|| ()), ErrorKind::Panicked));
        assert_eq!(assert_quiescent(&pool).panicked, 2);
    }
}
