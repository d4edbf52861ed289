//! The pool's `tracing` events and spans.

mod common;

use common::process::run_in_subprocess;
use common::*;
use offramp::*;
use tracing::level_filters::LevelFilter;

#[test]
fn threads_rejections_state_changes_and_panicking_hooks_are_logged() {
    run_in_subprocess(|| {
        let log = logs::capture_logs(LevelFilter::DEBUG);
        let (pool, latch) = build_blocked_pool(
            bounded_builder(1, 0).name("p").after_task(|_, _| panic!("in a hook")),
        );
        assert_fails(pool.submit(|| ()), ErrorKind::Full);
        latch.release();
        block_on(pool.shutdown());
        for event in [
            "thread started",
            "thread exited",
            "task rejected",
            "state=Shutdown",
            "state=Terminated",
            "in a hook",
        ] {
            wait_until_eq(|| log.count_matching(&[event, r#"pool="p""#]), 1);
        }
        assert_eq!(log.count_matching(&["WARN"]) + log.count_matching(&["runtime.spawn"]), 0);
    });
}

#[test]
fn lost_detached_task_is_reported_once_with_its_call_site() {
    run_in_subprocess(|| {
        let log = logs::capture_logs(LevelFilter::WARN);
        let count_warnings =
            |line: u32| log.count_matching(&["WARN", &format!("{}:{line}:", file!())]);
        let (pool, _latch) = build_blocked_pool_with(1, Rejection::Abort);
        let expired_line = (pool.task().queue_timeout(millis(5)).submit(|| ()).detach(), line!()).1;
        wait_until_eq(|| count_warnings(expired_line), 1);
        let shutdown_line = (pool.submit(|| ()).detach(), line!()).1;
        let rejected_line = ((0..100).for_each(|_| drop(pool.execute(|| ()))), line!()).1;
        pool.task().rejection(Rejection::Discard).submit(|| ()).detach();
        assert_fails(pool.submit(|| ()), ErrorKind::Full);
        drop(pool.shutdown_now());
        assert_eq!(
            (count_warnings(shutdown_line), count_warnings(rejected_line), log.get().len()),
            (1, 1, 3)
        );
    });
}

#[test]
fn at_trace_level_tasks_have_the_span_that_tokio_console_lists() {
    run_in_subprocess(|| {
        let log = logs::capture_logs(LevelFilter::TRACE);
        let (pool, request) = (build_fixed_pool(1), tracing::info_span!("request"));
        let _entered = request.enter();
        let (handle, line) =
            (pool.task().name("resize").submit(|| tracing::Span::current().id()), line!());
        assert_eq!(block_on(handle).unwrap(), request.id());
        let location = format!(r#"loc.file="{}" loc.line={line} loc.col="#, file!());
        let fields = ["runtime.spawn{", "kind=blocking", "task.name=resize", "task.id=", &location];
        for event in [": new", ": enter", ": exit", ": close"] {
            assert_eq!(
                log.count_matching(&[&fields[..], &[&format!("runtime::offramp{event}")]].concat()),
                1,
                "{:#?}",
                log.get()
            );
        }
    });
}

#[test]
fn detached_panic_cancellation_by_drop_and_unstarted_task_are_reported_with_their_call_sites() {
    run_in_subprocess(|| {
        let log = logs::capture_logs(LevelFilter::WARN);
        let count_warnings =
            |line: u32| log.count_matching(&["WARN", &format!("{}:{line}:", file!())]);
        let (pool, latch) = build_blocked_pool_with(0, Rejection::Wait);
        let panic_line = (pool.submit(|| panic!("injected")).detach(), line!()).1;
        latch.release();
        wait_until_eq(|| count_warnings(panic_line), 1);
        assert_fails(pool.submit(|| panic!("awaited payload")), ErrorKind::Panicked);

        let _latch = block_workers(&pool);
        for _ in 0..100 {
            let (mut handle, cancelled_line) = (pool.submit(|| ()), line!());
            assert_pending_with(&mut handle, std::task::Waker::noop());
            drop(handle);
            assert!((1..10).contains(&count_warnings(cancelled_line)));
        }
        let earlier_count = log.get().len();
        drop(pool.submit(|| ()).abort_on_drop());

        let unstarted_line = (pool.submit(|| ()).detach(), line!()).1;
        let _observed = pool.submit(|| ());
        assert_eq!(pool.blocking_shutdown(millis(1)).unstarted.len(), 2);
        assert_eq!((count_warnings(unstarted_line), log.get().len()), (1, earlier_count + 1));
        assert_eq!(log.count_matching(&["awaited payload"]), 0);
    });
}
