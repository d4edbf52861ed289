//! How all three adapters use the pool and the runtime.

use std::io;
use std::pin::pin;
use std::sync::Arc;
use std::task::{Context, Wake, Waker};
use std::thread;

use futures::{FutureExt, StreamExt};
use offramp::*;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::task::coop;

use crate::common::*;
use crate::mock::*;

#[test]
fn adapters_are_unpin_send_and_sync_and_have_no_bounds() {
    fn assert_unpin<T: Unpin>() {}
    fn assert_unpin_for_any<T>() {
        assert_unpin::<(BlockingStream<T>, BlockingReader<T>, BlockingWriter<T>)>();
    }
    fn assert_send_sync<T: Send + Sync>(_: &T) {}
    fn assert_spawnable(_: impl Future + Send + 'static) {}

    assert_unpin_for_any::<std::marker::PhantomPinned>();
    let pool = ThreadPool::builder().name("files").build().unwrap();
    let create_value = || create_mock([], |_, _| UNLIMITED).0;
    let (stream, reader, writer) =
        (pool.stream([1]), pool.reader(create_value()), pool.writer(create_value()));
    assert_send_sync(&(&stream, &reader, &writer));
    assert_eq!(format!("{stream:?}"), r#"BlockingStream { pool: "files", .. }"#);
    assert_spawnable(reader.into_parts());
    assert_spawnable(writer.into_inner());
}

#[test]
fn adapter_starts_at_its_first_poll_and_keeps_the_pool_open() {
    for kind in KINDS {
        let pool = build_fixed_pool(1);
        let terminated = pool.terminated();
        let mut adapter = Adapter::new(kind, &pool, create_mock([1], |_, _| UNLIMITED).0, 8);
        assert_eq!(pool.stats().submitted, 0);
        drop(pool);
        assert!(block_on(adapter.complete_round_trip()).unwrap());
        drop(adapter);
        block_on(terminated);
    }
}

#[test]
fn tasks_wait_for_a_slot_under_every_policy_and_ignore_max_waiting() {
    use Rejection::*;
    for policy in [Abort, Discard, DiscardOldest, CallerRuns, Wait, WaitFor(millis(1))] {
        let builder = bounded_builder(1, 0).rejection(policy).max_waiting(1);
        let (pool, latch) = build_blocked_pool(builder);
        let mut adapters = KINDS.map(|kind| {
            let mut adapter = Adapter::new(kind, &pool, create_mock([1], |_, _| UNLIMITED).0, 8);
            assert!(is_pending(adapter.complete_round_trip()));
            adapter
        });
        thread::sleep(millis(5));
        assert_eq!(pool.stats().waiting, 3);
        latch.release();
        for adapter in &mut adapters {
            assert!(block_on(adapter.complete_round_trip()).unwrap());
        }
    }
}

#[test]
fn tasks_are_not_evicted_expired_or_shed() {
    for kind in KINDS {
        let (pool, latch) = build_blocked_pool_with(1, Rejection::DiscardOldest);
        pool.reconfigure(|config| {
            (config.queue_timeout, config.target_queue_delay) = (Some(millis(1)), Some(millis(1)));
        })
        .unwrap();
        let mut adapter = Adapter::new(kind, &pool, create_mock([1], |_, _| UNLIMITED).0, 8);
        assert!(is_pending(adapter.complete_round_trip()));
        assert_fails(pool.submit(|| ()), ErrorKind::Discarded);
        thread::sleep(millis(60));
        latch.release();
        assert!(block_on(adapter.complete_round_trip()).unwrap());
        assert_eq!(pool.stats().expired, 0);
    }
}

#[test]
fn stalled_peers_hold_no_thread_and_no_slot() {
    let pool = bounded_builder(1, 0).build().unwrap();
    let _adapters = KINDS.map(|kind| {
        let mut adapter = Adapter::new(kind, &pool, create_mock([0; 99], |_, _| UNLIMITED).0, 8);
        block_on(adapter.transfer_byte()).unwrap();
        adapter
    });
    wait_until_idle(&pool);
    block_on(pool.try_submit(|| ()).unwrap()).unwrap();
}

#[test]
fn source_fills_exactly_its_capacity() {
    let cases = [(0, 1), (1, 1), (7, 7), (5000, 5000), (70_000, 70_000)];
    for (kind, (capacity, expected)) in SOURCE_KINDS.into_iter().flat_map(|k| cases.map(|c| (k, c)))
    {
        for max_read_len in [3, usize::MAX] {
            let (pool, latch) = build_blocked_pool(ThreadPool::builder().threads(1));
            let (mock, probe) = create_mock(vec![0; 80_000], move |_, _| Ok(max_read_len));
            let mut adapter = Adapter::new(kind, &pool, mock, capacity);
            assert!(is_pending(adapter.transfer_byte()));
            latch.release();
            wait_until_idle(&pool);
            assert_eq!(probe.get_position(), expected, "{kind:?}");
        }
    }
}

#[test]
fn source_fills_its_buffer_across_time_slices() {
    for kind in SOURCE_KINDS {
        let pool = build_fixed_pool(1);
        let (mock, probe) = create_mock([0; 9], |_, _| {
            thread::sleep(millis(11));
            Ok(1)
        });
        let mut adapter = Adapter::new(kind, &pool, mock, 4);
        block_on(adapter.transfer_byte()).unwrap();
        wait_until_idle(&pool);
        assert_eq!((probe.get_position(), pool.stats().submitted), (4, 4), "{kind:?}");
    }
}

#[test]
fn busy_adapter_yields_its_thread_between_calls() {
    const LEN: usize = 1 << 16;
    for kind in KINDS {
        let pool = bounded_builder(1, 0).rejection(Rejection::Wait).build().unwrap();
        let (mock, probe) = create_mock(vec![0; LEN], |_, _| {
            thread::sleep(millis(4));
            Ok(1)
        });
        let mut adapter = Adapter::new(kind, &pool, mock, LEN);
        match &mut adapter {
            Adapter::Writer(writer) => block_on(writer.write_all(&[0; LEN])).unwrap(),
            source => _ = block_on(source.transfer_byte()).unwrap(),
        }
        let task_probe = probe.clone();
        let other_task = pool.submit(move || task_probe.get_position());
        let position_after_submit = probe.get_position();
        // The running slice, and a follow-up that was already waiting, make at most 3 calls each.
        let position_at_start = block_on(other_task).unwrap();
        assert!(position_at_start <= position_after_submit + 6, "{kind:?}");
        wait_until(|| probe.get_position() > position_at_start + 6);
        pool.shutdown_now();
    }
}

#[tokio::test]
async fn ready_adapters_spend_the_cooperative_budget() {
    const LEN: usize = 10_000;
    for kind in KINDS {
        let pool = build_fixed_pool(1);
        let (mock, probe) = create_mock(vec![0; LEN], |_, _| UNLIMITED);
        let mut adapter = Adapter::new(kind, &pool, mock, 4 * LEN);
        adapter.transfer_byte().await.unwrap();
        wait_until(|| kind == Kind::Writer || probe.get_position() == LEN);
        tokio::task::yield_now().await;
        let ready_count = (0..).take_while(|_| adapter.transfer_byte().now_or_never().is_some());
        assert!((100..=128 * 16 + 16).contains(&ready_count.take(LEN).count()), "{kind:?}");
        assert!(!coop::has_budget_remaining());
        tokio::task::yield_now().await;
    }
}

tokio::task_local!(static REQUEST_ID: u32);

#[test]
fn follow_up_tasks_keep_the_context_of_the_poll() {
    let pool = ThreadPool::builder()
        .propagate_context(
            || REQUEST_ID.try_with(|id| *id).ok(),
            |id, run| match id {
                Some(id) => REQUEST_ID.sync_scope(id, run),
                None => run(),
            },
        )
        .build()
        .unwrap();
    let stream = pool.stream((0..3).map(|_| {
        thread::sleep(millis(11));
        REQUEST_ID.get()
    }));
    let ids = block_on(REQUEST_ID.scope(7, stream.map(Result::unwrap).collect::<Vec<_>>()));
    assert_eq!(ids, [7; 3]);
    assert!(pool.stats().submitted >= 3);
}

#[test]
fn task_that_cannot_start_is_an_error_with_its_cause() {
    let no_threads = || ThreadPool::builder().thread_factory(|_| Err(io::Error::other("limit")));
    let failing_capture = || ThreadPool::builder().propagate_context(|| panic!(), |(), run| run());
    let skipping_scope = || ThreadPool::builder().propagate_context(|| (), |(), _| ());
    for kind in KINDS {
        for (builder, expected) in [
            (no_threads(), ErrorKind::SpawnFailed),
            (failing_capture(), ErrorKind::Panicked),
            (skipping_scope(), ErrorKind::Panicked),
        ] {
            let (mock, probe) = create_mock([1], |_, _| UNLIMITED);
            let mut adapter = Adapter::new(kind, &builder.build().unwrap(), mock, 8);
            let error = block_on(adapter.complete_round_trip()).unwrap_err();
            assert_eq!(get_pool_error_kind(&error), Some(expected), "{kind:?}");
            drop(adapter);
            probe.wait_for_drop();
        }
    }
}

#[test]
fn waker_may_poll_the_adapter_or_panic() {
    struct PollingWaker(std::sync::Mutex<BlockingReader<MockIo>>, EventLog<u8>);
    impl Wake for PollingWaker {
        fn wake(self: Arc<Self>) {
            let byte = self.0.lock().unwrap().read_u8().now_or_never();
            self.1.push(byte.unwrap().unwrap());
            panic!("waker");
        }
    }
    let (pool, latch) = build_blocked_pool(ThreadPool::builder().threads(1));
    let reader = pool.reader(create_mock([1, 2], |_, _| Ok(1)).0);
    let state = Arc::new(PollingWaker(reader.into(), EventLog::new()));
    let waker = Waker::from(state.clone());
    let poll = pin!(state.0.lock().unwrap().read_u8()).poll(&mut Context::from_waker(&waker));
    assert!(poll.is_pending());
    latch.release();
    wait_until_idle(&pool);
    assert_eq!(state.1.get(), [1]);
    assert_eq!(block_on(state.0.lock().unwrap().read_u8()).unwrap(), 2);
}

#[test]
fn workers_report_the_call_site_of_the_adapter() {
    let (pool, latch) = (build_fixed_pool(1), Latch::new());
    let wait = latch.make_task();
    let (mut stream, line) = (pool.stream(std::iter::once_with(wait)), line!());
    assert!(is_pending(stream.next()));
    latch.wait_for_waiters(1);
    let location = pool.workers()[0].task.as_ref().unwrap().location();
    assert_eq!((location.file(), location.line()), (file!(), line));
}
