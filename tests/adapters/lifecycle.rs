//! Dropping an adapter, and shutting down its pool or runtime.

use std::{io, thread};

use offramp::*;
use tokio::io::AsyncWriteExt;
use tokio::runtime::Runtime;

use crate::common::*;
use crate::mock::*;

/// Consumes `adapter` up to its first error. Returns the byte count and the error's kind.
fn consume_until_error(adapter: &mut Adapter) -> (usize, Option<ErrorKind>) {
    let mut byte_count = 0;
    loop {
        match block_on(adapter.transfer_byte()) {
            Ok(true) => byte_count += 1,
            Ok(false) => panic!("clean end after {byte_count} bytes"),
            Err(error) => return (byte_count, get_pool_error_kind(&error)),
        }
    }
}

#[test]
fn source_delivers_each_result_while_the_next_call_blocks() {
    for kind in SOURCE_KINDS {
        let (pool, latch) = (build_fixed_pool(1), Latch::new());
        let mut block = block_call(&latch, Call::Read, 3);
        let (mock, _) = create_mock([0; 9], move |call, index| block(call, index).and(Ok(1)));
        let mut adapter = Adapter::new(kind, &pool, mock, 100);
        (0..3).for_each(|_| assert!(block_on(adapter.transfer_byte()).unwrap()));
        assert!(is_pending(adapter.transfer_byte()));
    }
}

#[test]
fn source_delivers_its_data_before_a_panic() {
    for kind in SOURCE_KINDS {
        let (mock, probe) =
            create_mock([0; 9], |_, index| if index < 5 { Ok(1) } else { panic!() });
        let mut adapter = Adapter::new(kind, &build_fixed_pool(1), mock, 100);
        assert_eq!(consume_until_error(&mut adapter), (5, Some(ErrorKind::Panicked)));
        for _ in 0..2 {
            let expected = (kind == Kind::Stream).then_some(false);
            assert_eq!(block_on(adapter.transfer_byte()).ok(), expected);
        }
        assert_eq!(probe.count_calls(Call::Read), 6);
    }
}

#[test]
fn idle_source_does_not_delay_termination_and_delivers_its_buffer() {
    for kind in SOURCE_KINDS {
        let pool = build_fixed_pool(1);
        let (mock, probe) = create_mock([0; 99], |_, _| UNLIMITED);
        let mut adapter = Adapter::new(kind, &pool, mock, 8);
        block_on(adapter.transfer_byte()).unwrap();
        wait_until_idle(&pool);
        block_on(pool.shutdown());
        let expected = (probe.get_position() - 1, Some(ErrorKind::ShutDown));
        assert_eq!(consume_until_error(&mut adapter), expected);
        match kind {
            Kind::Stream => assert!(!block_on(adapter.transfer_byte()).unwrap()),
            _ => assert_eq!(consume_until_error(&mut adapter), (0, Some(ErrorKind::ShutDown))),
        }
    }
}

#[test]
fn close_stops_a_source_after_its_running_call() {
    for kind in SOURCE_KINDS {
        let (pool, latch) = (build_fixed_pool(1), Latch::new());
        let mut block = block_call(&latch, Call::Read, 2);
        let (mock, _) = create_mock([0; 9], move |call, index| block(call, index).and(Ok(1)));
        let mut adapter = Adapter::new(kind, &pool, mock, 100);
        block_on(adapter.transfer_byte()).unwrap();
        latch.wait_for_waiters(1);
        pool.close();
        latch.release();
        assert_eq!(consume_until_error(&mut adapter), (2, Some(ErrorKind::ShutDown)));
    }
}

#[test]
fn end_that_precedes_close_is_a_clean_end() {
    for kind in SOURCE_KINDS {
        let pool = build_fixed_pool(1);
        let mut adapter = Adapter::new(kind, &pool, create_mock([1], |_, _| UNLIMITED).0, 8);
        block_on(adapter.transfer_byte()).unwrap();
        wait_until_idle(&pool);
        pool.close();
        assert!(!block_on(adapter.transfer_byte()).unwrap());
    }
}

#[test]
fn end_or_interruption_caused_by_cancellation_is_shutdown() {
    use io::ErrorKind::Interrupted;
    let cases = [(Kind::Stream, None), (Kind::Reader, None), (Kind::Reader, Some(Interrupted))];
    for (kind, error_kind) in cases {
        let pool = build_fixed_pool(1);
        let (mock, probe) = create_mock([1], move |_, _| {
            current::sleep(HOUR).unwrap_err();
            error_kind.map_or(Ok(0), |kind| Err(kind.into()))
        });
        let mut adapter = Adapter::new(kind, &pool, mock, 8);
        assert!(is_pending(adapter.transfer_byte()));
        wait_until_eq(|| probe.count_calls(Call::Read), 1);
        pool.shutdown_now();
        assert_eq!(consume_until_error(&mut adapter), (0, Some(ErrorKind::ShutDown)));
    }
}

#[test]
fn adapter_on_a_closed_pool_fails_and_drops_its_value() {
    for kind in KINDS {
        let pool = build_fixed_pool(1);
        pool.close();
        let (mock, probe) = create_mock([1], |_, _| UNLIMITED);
        let mut adapter = Adapter::new(kind, &pool, mock, 8);
        assert_eq!(consume_until_error(&mut adapter), (0, Some(ErrorKind::ShutDown)));
        drop(adapter);
        assert!(probe.is_dropped());
    }
}

#[test]
fn dropping_the_unstarted_job_wakes_the_adapter_with_shutdown() {
    for kind in KINDS {
        let (pool, _latch) = build_blocked_pool(ThreadPool::builder().threads(1));
        let mut adapter = Adapter::new(kind, &pool, create_mock([1], |_, _| UNLIMITED).0, 8);
        let consumer = thread::spawn(move || block_on(adapter.complete_round_trip()));
        wait_until_eq(|| pool.stats().queued, 1);
        drop(pool.shutdown_now());
        let error = consumer.join().unwrap().unwrap_err();
        assert_eq!(get_pool_error_kind(&error), Some(ErrorKind::ShutDown));
    }
}

#[test]
fn value_is_dropped_on_a_worker() {
    for (kind, is_polled) in KINDS.into_iter().flat_map(|kind| [(kind, false), (kind, true)]) {
        let builder = bounded_builder(1, 0).name("worker").rejection(Rejection::CallerRuns);
        let pool = builder.build().unwrap();
        let (mock, probe) = create_mock([0; 99], |_, _| UNLIMITED);
        let mut adapter = Adapter::new(kind, &pool, mock, 8);
        if is_polled {
            block_on(adapter.transfer_byte()).unwrap();
            wait_until_idle(&pool);
        }
        let (latch, read_count) = (Latch::new(), probe.count_calls(Call::Read));
        pool.submit(latch.make_task()).detach();
        drop((adapter, pool));
        latch.release();
        assert_eq!(probe.wait_for_drop(), "worker-1");
        assert_eq!(probe.count_calls(Call::Read), read_count);
    }
}

#[test]
fn dropping_a_source_with_a_queued_task_makes_no_call() {
    for kind in SOURCE_KINDS {
        let (pool, latch) = build_blocked_pool(ThreadPool::builder().threads(1).name("worker"));
        let (mock, probe) = create_mock([1], |_, _| UNLIMITED);
        assert!(is_pending(Adapter::new(kind, &pool, mock, 8).transfer_byte()));
        latch.release();
        assert_eq!((probe.wait_for_drop(), probe.count_calls(Call::Read)), ("worker-1".into(), 0));
    }
}

#[test]
fn dropping_a_source_cancels_its_running_call_even_in_a_follow_up_task() {
    for (kind, slow_call_count) in SOURCE_KINDS.into_iter().flat_map(|kind| [(kind, 0), (kind, 2)])
    {
        let pool = ThreadPool::builder().threads(2).name("worker").build().unwrap();
        let (mock, probe) = create_mock([0; 9], move |_, index| {
            _ = current::sleep(if index < slow_call_count { millis(11) } else { HOUR });
            Ok(1)
        });
        let mut adapter = Adapter::new(kind, &pool, mock, 100);
        is_pending(adapter.transfer_byte());
        wait_until_eq(|| probe.count_calls(Call::Read), slow_call_count + 1);
        drop(adapter);
        assert!(probe.wait_for_drop().starts_with("worker-"));
        assert_eq!(probe.count_calls(Call::Read), slow_call_count + 1);
    }
}

#[test]
fn blocked_call_of_a_dropped_source_does_not_delay_runtime_shutdown() {
    for kind in SOURCE_KINDS {
        let (runtime, pool, latch) = (Runtime::new().unwrap(), build_fixed_pool(1), Latch::new());
        let (mock, probe) = create_mock([1], block_call(&latch, Call::Read, 0));
        let mut adapter = Adapter::new(kind, &pool, mock, 8);
        // The runtime's shutdown drops this task, and so the adapter.
        runtime.spawn(async move { adapter.transfer_byte().await });
        latch.wait_for_waiters(1);
        let shutdown = thread::spawn(|| drop(runtime));
        wait_until(|| shutdown.is_finished());
        assert!(!probe.is_dropped());
    }
}

#[test]
fn runtime_shutdown_waits_for_a_dropped_writer() {
    let (runtime, pool) = (Runtime::new().unwrap(), build_fixed_pool(2));
    let (mock, probe) = create_mock([], |_, _| {
        current::sleep(millis(11))?;
        Ok(1)
    });
    runtime.block_on(async { pool.writer(mock).write_all(b"12345").await.unwrap() });
    drop(runtime);
    assert_eq!((probe.get_bytes(), probe.count_calls(Call::Flush)), (b"12345".into(), 1));
    assert!(probe.is_dropped());
}

#[test]
fn panic_in_the_destructor_of_the_value_is_isolated() {
    for (kind, is_closed) in KINDS.into_iter().flat_map(|kind| [(kind, false), (kind, true)]) {
        let (pool, guard) = (build_fixed_pool(1), run_on_drop(|| panic!("destructor")));
        let (mock, probe) = create_mock([], move |_, _| {
            let _captured = &guard;
            UNLIMITED
        });
        let adapter = Adapter::new(kind, &pool, mock, 8);
        if is_closed {
            pool.close();
        }
        drop(adapter);
        probe.wait_for_drop();
        block_on(pool.shutdown());
    }
}
