//! What is specific to `BlockingReader`.

use std::io::ErrorKind::*;
use std::io::{self, Cursor, SeekFrom};
use std::pin::{Pin, pin};

use offramp::*;
use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncSeek, AsyncSeekExt};

use crate::common::*;
use crate::mock::*;

/// Returns a reader that has consumed one byte, and has buffered all that it can.
fn start_reader(pool: &ThreadPool, mock: MockIo) -> BlockingReader<MockIo> {
    let mut reader = pool.reader(mock);
    block_on(reader.read_u8()).unwrap();
    wait_until_idle(pool);
    reader
}

fn read_rest(reader: &mut BlockingReader<MockIo>) -> (String, Option<io::ErrorKind>) {
    let mut bytes = Vec::new();
    let error_kind = block_on(reader.read_to_end(&mut bytes)).err().map(|error| error.kind());
    (String::from_utf8(bytes).unwrap(), error_kind)
}

#[test]
fn default_capacity_is_512_kib() {
    let pool = build_fixed_pool(1);
    let (mock, probe) = create_mock(vec![0; 1 << 20], |_, _| UNLIMITED);
    let _reader = start_reader(&pool, mock);
    assert_eq!(probe.get_position(), 512 << 10);
}

#[test]
fn error_and_end_of_file_follow_the_data_and_are_delivered_once() {
    let pool = build_fixed_pool(1);
    let (mock, probe) = create_mock("abcdef", |_, index| match index {
        1 | 2 => Err(Interrupted.into()),
        4 => Err(io::Error::new(TimedOut, "disk")),
        6 => Ok(0),
        _ => Ok(1),
    });
    let mut reader = start_reader(&pool, mock);
    assert_eq!(read_rest(&mut reader), ("b".into(), Some(TimedOut)));
    wait_until_idle(&pool);
    assert_eq!(probe.count_calls(Call::Read), 5);
    assert_eq!(read_rest(&mut reader), ("c".into(), None));
    wait_until_idle(&pool);
    assert_eq!(probe.count_calls(Call::Read), 7);
    assert_eq!(read_rest(&mut reader), ("def".into(), None));
}

#[test]
fn empty_read_does_not_consume_an_error() {
    let pool = build_fixed_pool(1);
    let (mock, _) =
        create_mock("ab", |_, index| if index == 1 { Err(TimedOut.into()) } else { Ok(1) });
    let mut reader = start_reader(&pool, mock);
    assert_eq!(block_on(reader.read(&mut [])).unwrap(), 0);
    assert_io_fails(reader.read_u8(), TimedOut);
}

#[test]
fn consume_is_limited_to_the_bytes_that_fill_buf_returned() {
    let mut reader = build_fixed_pool(1).reader(Cursor::new("abcd")).capacity(2);
    assert_eq!(block_on(reader.fill_buf()).unwrap(), b"ab");
    reader.consume(usize::MAX);
    assert_eq!(block_on(reader.fill_buf()).unwrap(), b"cd");
}

#[test]
fn read_length_past_the_buffer_is_an_error() {
    struct Overreporting;
    impl io::Read for Overreporting {
        fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
            Ok(buffer.len() + 1)
        }
    }
    let mut reader = build_fixed_pool(1).reader(Overreporting).capacity(4);
    let message = block_on(reader.read_u8()).unwrap_err().to_string();
    assert!(message.contains("read returned 5 for a 4-byte buffer"), "{message}");
}

#[test]
fn capacity_can_change_after_the_first_read() {
    let (pool, expected) = (build_fixed_pool(1), generate_bytes(600_000));
    let mut reader = start_reader(&pool, create_mock(expected.clone(), |_, _| UNLIMITED).0);
    reader = reader.capacity(1000);
    let mut actual = vec![expected[0]];
    block_on(reader.read_to_end(&mut actual)).unwrap();
    assert!(actual == expected);
}

#[test]
fn stream_position_excludes_and_keeps_the_buffered_bytes() {
    let pool = build_fixed_pool(1);
    let (mock, probe) = create_mock("abcdef", |_, _| UNLIMITED);
    let mut reader = start_reader(&pool, mock);
    assert_eq!(block_on(reader.stream_position()).unwrap(), 1);
    assert_eq!(read_rest(&mut reader), ("bcdef".into(), None));
    assert_eq!(probe.count_calls(Call::Read), 2);
}

#[test]
fn successful_seek_discards_the_error_that_was_read_ahead_and_a_failed_one_keeps_it() {
    let pool = build_fixed_pool(1);
    for (offset, expected) in [
        (1, ("cdef".into(), None)),
        (-2, ("bcd".into(), Some(TimedOut))),
        (i64::MIN, ("bcd".into(), Some(TimedOut))),
    ] {
        let (mock, _) = create_mock("abcdef", |call, index| match (call, index) {
            (Call::Read, 1) => Err(TimedOut.into()),
            (Call::Seek, 0) => Err(Interrupted.into()),
            _ => Ok(4),
        });
        let mut reader = start_reader(&pool, mock);
        let result = block_on(reader.seek(SeekFrom::Current(offset))).map_err(|error| error.kind());
        assert_eq!(result, if offset > 0 { Ok(2) } else { Err(InvalidInput) });
        assert_eq!(read_rest(&mut reader), expected);
    }
}

#[test]
fn abandoned_seek_waits_for_the_running_read_and_takes_effect() {
    let (pool, latch, cancel_flags) = (build_fixed_pool(2), Latch::new(), EventLog::new());
    let (mut block, flags) = (block_call(&latch, Call::Read, 1), cancel_flags.clone());
    let (mock, probe) = create_mock("abcdef", move |call, index| {
        block(call, index)?;
        flags.push(current::is_cancelled());
        Ok(2)
    });
    let mut reader = pool.reader(mock);
    block_on(reader.read_u8()).unwrap();
    latch.wait_for_waiters(1);
    assert!(is_pending(reader.seek(SeekFrom::Current(2))));
    assert!(Pin::new(&mut reader).start_seek(SeekFrom::Start(0)).is_err());
    assert!(is_pending(reader.read_u8()));
    assert_eq!(probe.count_calls(Call::Seek), 0);
    latch.release();
    assert_eq!(read_rest(&mut reader), ("def".into(), None));
    assert!(!cancel_flags.get().contains(&true));
}

#[test]
fn seek_fails_after_close_or_a_panic_and_keeps_the_buffered_bytes() {
    for (is_closed, expected) in [(true, BrokenPipe), (false, Other)] {
        let pool = build_fixed_pool(1);
        let (mock, _) = create_mock("abcdef", |call, _| {
            assert_ne!(call, Call::Seek);
            UNLIMITED
        });
        let mut reader = pool.reader(mock).capacity(3);
        block_on(reader.read_u8()).unwrap();
        wait_until_idle(&pool);
        if is_closed {
            pool.close();
        }
        (0..2).for_each(|_| assert_io_fails(reader.rewind(), expected));
        assert_eq!(read_rest(&mut reader), ("bc".into(), Some(expected)));
    }
}

#[test]
fn into_parts_waits_for_the_running_read_and_returns_its_bytes() {
    let (pool, latch) = (build_fixed_pool(1), Latch::new());
    let mut block = block_call(&latch, Call::Read, 1);
    let (mock, probe) = create_mock("abcdef", move |call, index| {
        block(call, index)?;
        assert!(!current::is_cancelled());
        Ok(2)
    });
    let mut reader = pool.reader(mock);
    block_on(reader.read_u8()).unwrap();
    latch.wait_for_waiters(1);
    let mut parts = pin!(reader.into_parts());
    assert!(is_pending(&mut parts));
    latch.release();
    let (_mock, buffered) = block_on(parts).unwrap();
    assert_eq!((buffered, probe.get_position()), (b"bcd".into(), 4));
}

#[test]
fn into_parts_needs_no_thread() {
    let (pool, latch) = build_blocked_pool(ThreadPool::builder().threads(1));
    let mut reader = pool.reader(Cursor::new("ab"));
    assert!(is_pending(reader.read_u8()));
    assert_eq!(block_on(reader.into_parts()).unwrap(), (Cursor::new("ab"), vec![]));
    latch.release();

    let mut reader = pool.reader(Cursor::new("abcd")).capacity(3);
    block_on(reader.read_u8()).unwrap();
    block_on(pool.shutdown());
    assert_eq!(block_on(reader.into_parts()).unwrap().1, b"bc");
}

#[test]
fn into_parts_fails_with_an_undelivered_error_or_any_panic() {
    let pool = build_fixed_pool(1);
    let fail = |_, index| if index == 0 { Ok(1) } else { Err(TimedOut.into()) };
    let (mock, probe) = create_mock("ab", fail);
    assert_io_fails(start_reader(&pool, mock).into_parts(), TimedOut);
    assert_eq!(probe.wait_for_drop(), "offramp-1");

    let mut reader = start_reader(&pool, create_mock("ab", fail).0);
    assert_io_fails(reader.read_u8(), TimedOut);
    assert!(block_on(reader.into_parts()).is_ok());

    let mut reader = pool.reader(create_mock("ab", |_, _| panic!()).0);
    assert_io_fails(reader.read_u8(), Other);
    assert_io_fails(reader.into_parts(), Other);
}
