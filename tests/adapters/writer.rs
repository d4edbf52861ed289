//! What is specific to `BlockingWriter`.

use std::io::ErrorKind::*;
use std::io::{self, IoSlice, SeekFrom};
use std::pin::pin;
use std::thread;

use offramp::*;
use tokio::io::{AsyncSeekExt, AsyncWriteExt};
use tracing::level_filters::LevelFilter;

use crate::common::logs::capture_logs;
use crate::common::process::run_in_subprocess;
use crate::common::*;
use crate::mock::*;

#[test]
fn write_is_accepted_up_to_the_capacity() {
    for (capacity, expected) in [(Some(0), 1), (Some(10), 10), (None, 512 << 10)] {
        let (pool, latch) = (build_fixed_pool(1), Latch::new());
        let (mock, probe) = create_mock([], block_call(&latch, Call::Write, 0));
        let mut writer = pool.writer(mock);
        if let Some(capacity) = capacity {
            writer = writer.capacity(capacity);
        }
        block_on(writer.write_u8(0)).unwrap();
        latch.wait_for_waiters(1);
        if expected > 1 {
            assert_eq!(block_on(writer.write(&vec![0; 1 << 20])).unwrap(), expected - 1);
        }
        assert!(is_pending(writer.write_u8(1)));
        assert_eq!(block_on(writer.write(&[])).unwrap(), 0);
        latch.release();
        block_on(writer.flush()).unwrap();
        assert!(probe.get_bytes() == vec![0; expected]);
    }
}

#[test]
fn partial_write_frees_space_while_the_next_write_blocks() {
    let (pool, latch) = (build_fixed_pool(1), Latch::new());
    let mut block = block_call(&latch, Call::Write, 1);
    let (mock, _) = create_mock([], move |call, index| block(call, index).and(Ok(1)));
    let mut writer = pool.writer(mock).capacity(4);
    block_on(writer.write_all(b"1234")).unwrap();
    is_pending(writer.flush());
    assert_eq!(block_on(writer.write(b"56")).unwrap(), 1);
}

#[test]
fn vectored_write_accepts_every_slice_that_fits() {
    let mut writer = build_fixed_pool(1).writer(Vec::new()).capacity(4);
    let slices = [b"ab".as_slice(), b"", b"cde", b"f"].map(IoSlice::new);
    assert_eq!(block_on(writer.write_vectored(&slices)).unwrap(), 4);
    assert_eq!(block_on(writer.into_inner()).unwrap(), b"abcd");
}

#[test]
fn writer_without_vectored_writes_receives_every_byte_in_order() {
    struct PlainWriter(Vec<u8>);

    impl std::io::Write for PlainWriter {
        fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
            self.0.extend(bytes);
            Ok(bytes.len())
        }

        fn flush(&mut self) -> io::Result<()> {
            Ok(())
        }
    }

    let expected = generate_bytes(2 << 20);
    let mut writer = build_fixed_pool(1).writer(PlainWriter(Vec::new()));
    block_on(writer.write_all(&expected)).unwrap();
    assert!(block_on(writer.into_inner()).unwrap().0 == expected);
}

#[test]
fn bytes_are_written_without_a_flush_and_interruptions_are_retried() {
    let pool = build_fixed_pool(1);
    let interrupt = |_, index| if index % 2 == 0 { Err(Interrupted.into()) } else { Ok(1) };
    let (mock, probe) = create_mock([], interrupt);
    let mut writer = pool.writer(mock);
    block_on(writer.write_all(b"abc")).unwrap();
    wait_until_idle(&pool);
    assert_eq!((probe.get_bytes(), probe.count_calls(Call::Flush)), (b"abc".into(), 0));
    block_on(writer.shutdown()).unwrap();
    assert_eq!(probe.count_calls(Call::Flush), 2);
}

#[test]
fn flush_covers_bytes_accepted_during_an_abandoned_flush() {
    let (pool, latch) = (build_fixed_pool(1), Latch::new());
    let (mock, probe) = create_mock([], block_call(&latch, Call::Flush, 0));
    let mut writer = pool.writer(mock);
    assert!(is_pending(writer.flush()));
    latch.wait_for_waiters(1);
    block_on(writer.write_all(b"a")).unwrap();
    assert!(is_pending(writer.shutdown()));
    latch.release();
    block_on(writer.flush()).unwrap();
    assert_eq!((probe.get_bytes(), probe.count_calls(Call::Flush)), (b"a".into(), 2));
}

#[test]
fn after_an_error_nothing_is_written_and_every_call_fails() {
    type Fault = fn() -> io::Result<usize>;
    let cases: [(Call, Fault, _); 6] = [
        (Call::Write, || Err(StorageFull.into()), StorageFull),
        (Call::Write, || Ok(0), WriteZero),
        (Call::Write, || panic!(), Other),
        (Call::Flush, || Err(TimedOut.into()), TimedOut),
        (Call::Flush, || panic!(), Other),
        (Call::Seek, || panic!(), Other),
    ];
    for (failing_call, fault, expected) in cases {
        let failing_index = usize::from(failing_call == Call::Write);
        let (mock, probe) = create_mock([], move |call, index| {
            if (call, index) == (failing_call, failing_index) { fault() } else { Ok(1) }
        });
        let mut writer = build_fixed_pool(1).writer(mock);
        block_on(writer.write_all(b"abc")).unwrap();
        match failing_call {
            Call::Seek => assert_io_fails(writer.rewind(), expected),
            _ => assert_io_fails(writer.flush(), expected),
        }
        let count_calls = || [Call::Write, Call::Flush, Call::Seek].map(|c| probe.count_calls(c));
        let call_counts = count_calls();
        assert_io_fails(writer.write(b"d"), expected);
        assert_io_fails(writer.flush(), expected);
        assert_io_fails(writer.shutdown(), expected);
        assert_io_fails(writer.rewind(), expected);
        assert_io_fails(writer.into_inner(), expected);
        probe.wait_for_drop();
        assert_eq!(count_calls(), call_counts);
    }
}

#[test]
fn first_error_is_the_original_and_later_ones_repeat_its_message() {
    let (mock, _) = create_mock([], |_, _| Err(io::Error::from_raw_os_error(28)));
    let mut writer = build_fixed_pool(1).writer(mock);
    let [first, second] = [(); 2].map(|()| block_on(writer.flush()).unwrap_err());
    assert_eq!(first.raw_os_error(), Some(28));
    assert_eq!(second.to_string(), first.to_string());
}

#[test]
fn accepted_bytes_are_written_after_close_and_new_writes_fail() {
    let (pool, latch) = build_blocked_pool(bounded_builder(1, 0));
    // Each write ends a time slice, whose follow-up the closed pool rejects.
    let (mock, probe) = create_mock([], |_, _| {
        thread::sleep(millis(11));
        Ok(1)
    });
    let mut writer = pool.writer(mock);
    block_on(writer.write_all(b"abc")).unwrap();
    pool.close();
    let error = block_on(writer.write(b"d")).unwrap_err();
    assert_eq!(get_pool_error_kind(&error), Some(ErrorKind::ShutDown));
    latch.release();
    block_on(pool.terminated());
    assert_eq!(probe.get_bytes(), b"abc");
}

#[test]
fn idle_writer_flushes_after_termination_without_blocking_the_caller() {
    for is_stopped in [false, true] {
        let (pool, latch) = (build_fixed_pool(1), Latch::new());
        let (mock, probe) = create_mock([], block_call(&latch, Call::Flush, 0));
        let mut writer = pool.writer(mock);
        block_on(writer.write_all(b"abc")).unwrap();
        wait_until_idle(&pool);
        if is_stopped {
            pool.shutdown_now();
        }
        block_on(pool.shutdown());
        let mut inner = pin!(writer.into_inner());
        assert!(is_pending(&mut inner));
        latch.release();
        block_on(inner).unwrap();
        assert_eq!(probe.count_calls(Call::Flush), 1);
    }
}

#[test]
fn write_that_races_with_close_is_written_if_and_only_if_it_succeeds() {
    for _ in 0..200 {
        let pool = build_fixed_pool(1);
        let (mock, probe) = create_mock([], |_, _| UNLIMITED);
        let mut writer = pool.writer(mock).capacity(1);
        let producer = thread::spawn(move || {
            (0..).take_while(|_| block_on(writer.write_u8(0)).is_ok()).count()
        });
        wait_until(|| probe.get_position() > 0);
        pool.close();
        let accepted_len = producer.join().unwrap();
        probe.wait_for_drop();
        assert_eq!(probe.get_position(), accepted_len);
    }
}

#[test]
fn flush_after_shutdown_now_fails_only_if_bytes_were_lost() {
    for (bytes, expected) in [("a", None), ("ab", Some(BrokenPipe))] {
        let (pool, latch) = (build_fixed_pool(1), Latch::new());
        let mut block = block_call(&latch, Call::Write, 0);
        let (mock, probe) = create_mock([], move |call, index| block(call, index).and(Ok(1)));
        let mut writer = pool.writer(mock);
        block_on(writer.write_all(bytes.as_bytes())).unwrap();
        latch.wait_for_waiters(1);
        pool.shutdown_now();
        latch.release();
        assert_eq!(block_on(writer.flush()).err().map(|error| error.kind()), expected);
        assert_eq!(probe.get_bytes(), b"a");
    }
}

#[test]
fn drop_writes_and_flushes_whether_or_not_the_pool_is_closed() {
    for (is_idle, is_closed) in [(false, false), (false, true), (true, false), (true, true)] {
        let (pool, latch) = (build_fixed_pool(1), Latch::new());
        let mut block = block_call(&latch, Call::Write, 0);
        let (mock, probe) = create_mock([], move |call, index| {
            block(call, index)?;
            current::sleep(millis(0)).map(|()| 1).map_err(Into::into)
        });
        let mut writer = pool.writer(mock);
        block_on(writer.write_all(b"abc")).unwrap();
        latch.wait_for_waiters(1);
        if is_idle {
            latch.release();
            wait_until_idle(&pool);
        }
        if is_closed {
            pool.close();
        }
        drop(writer);
        latch.release();
        block_on(pool.shutdown());
        assert_eq!((probe.get_bytes(), probe.count_calls(Call::Flush)), (b"abc".into(), 1));
        assert!(probe.is_dropped());
    }
}

#[test]
fn drop_logs_an_error_unless_a_call_returned_it() {
    run_in_subprocess(|| {
        let logs = capture_logs(LevelFilter::WARN);
        let (pool, latch) = build_blocked_pool(ThreadPool::builder().threads(1));
        let create_writer = |message: &'static str| {
            let (mock, _) = create_mock([], move |_, _| Err(io::Error::other(message)));
            let mut writer = pool.writer(mock);
            block_on(writer.write_all(b"a")).unwrap();
            writer
        };
        drop(create_writer("unreported"));
        latch.release();
        assert_io_fails(create_writer("returned").into_inner(), Other);
        wait_until_idle(&pool);

        let latch = Latch::new();
        pool.submit(latch.make_task()).detach();
        latch.wait_for_waiters(1);
        drop(create_writer("never called"));
        drop(pool.shutdown_now());

        assert_eq!(logs.count_matching(&["BlockingWriter", "unreported", file!()]), 1);
        assert_eq!(
            logs.count_matching(&["BlockingWriter", "before it ran"]),
            1,
            "{:?}",
            logs.get()
        );
        assert_eq!(logs.get().len(), 2, "{:?}", logs.get());
    });
}

#[test]
fn abandoned_seek_follows_the_accepted_bytes_and_precedes_later_ones() {
    let (pool, latch) = build_blocked_pool(ThreadPool::builder().threads(1));
    let (mock, probe) = create_mock([], |_, _| Ok(1));
    let mut writer = pool.writer(mock);
    block_on(writer.write_all(b"abcd")).unwrap();
    assert!(is_pending(writer.seek(SeekFrom::Current(-3))));
    assert!(is_pending(writer.write_all(b"?")));
    latch.release();
    block_on(writer.write_all(b"B")).unwrap();
    assert_eq!(block_on(writer.stream_position()).unwrap(), 2);
    assert_io_fails(writer.seek(SeekFrom::End(-5)), InvalidInput);
    block_on(writer.write_all(b"C")).unwrap();
    block_on(writer.flush()).unwrap();
    assert_eq!(probe.get_bytes(), b"aBCd");
}
