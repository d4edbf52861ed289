//! Heap use on long transfers. `OFFRAMP_SCALE` is the percentage of the full size, 10 GiB.

use std::io::{self, Read, Write};

use futures::StreamExt;
use offramp::ThreadPool;
use peak_alloc::PeakAlloc;
use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt};

use crate::common::process::run_in_subprocess;
use crate::common::*;
use crate::mock::*;

#[global_allocator]
static HEAP: PeakAlloc = PeakAlloc;

const CAPACITY: usize = 512 << 10;
/// The adapter itself, its tasks, and the pool's bookkeeping.
const OVERHEAD: usize = 16 << 10;

fn get_total_len() -> u64 {
    (10 << 30) * read_env_u64("OFFRAMP_SCALE", 10) / 100
}

/// Transfers bytes without touching them, in the repeating lengths `lens`.
struct LengthOnlyIo {
    lens: std::iter::Cycle<std::slice::Iter<'static, usize>>,
    total_len: u64,
}

impl LengthOnlyIo {
    fn new(lens: &'static [usize]) -> Self {
        Self { lens: lens.iter().cycle(), total_len: 0 }
    }
}

impl Read for LengthOnlyIo {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        self.write(buffer)
    }
}

impl Write for LengthOnlyIo {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let len = bytes.len().min(*self.lens.next().unwrap());
        self.total_len += len as u64;
        Ok(len)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

#[track_caller]
fn assert_peak_heap_within(name: &str, limit: usize, transfer: impl AsyncFnOnce(&ThreadPool)) {
    let pool = build_fixed_pool(1);
    block_on(pool.submit(|| ())).unwrap();
    HEAP.reset_peak_usage();
    let baseline = HEAP.current_usage();
    block_on(transfer(&pool));
    let peak = HEAP.peak_usage() - baseline;
    println!("{name}: peak heap {} KiB", peak >> 10);
    assert!(peak <= limit + OVERHEAD, "{name}: {peak} bytes");
    wait_until_idle(&pool);
}

#[test]
fn reader_stays_within_its_capacity() {
    run_in_subprocess(|| {
        let cases: [(&[usize], _); 3] = [(&[usize::MAX], 1), (&[1, usize::MAX], 50), (&[999], 50)];
        for (lens, divisor) in cases {
            assert_peak_heap_within("reader", CAPACITY, async |pool| {
                let expected_len = get_total_len() / divisor;
                let mut reader = pool.reader(LengthOnlyIo::new(lens).take(expected_len));
                let mut total_len = 0;
                while let len @ 1.. = reader.fill_buf().await.unwrap().len() {
                    reader.consume(len);
                    total_len += len as u64;
                    if divisor > 1 || total_len < 1 << 24 {
                        wait_until_idle(pool);
                    }
                }
                assert_eq!(total_len, expected_len);
            });
        }
    });
}

#[test]
fn writer_stays_within_its_capacity() {
    run_in_subprocess(|| {
        let block = vec![0; 1 << 20];
        assert_peak_heap_within("writer", CAPACITY, async |pool| {
            let mut writer = pool.writer(LengthOnlyIo::new(&[1, 50_000, usize::MAX]));
            let block_count = get_total_len() >> 20;
            for _ in 0..block_count {
                writer.write_all(&block).await.unwrap();
            }
            assert_eq!(writer.into_inner().await.unwrap().total_len, block_count << 20);
        });
    });
}

#[test]
fn stream_stays_within_its_capacity() {
    run_in_subprocess(|| {
        const ITEM_LEN: usize = CAPACITY / 8;
        assert_peak_heap_within("stream", CAPACITY, async |pool| {
            let item_count = get_total_len() as usize / ITEM_LEN;
            let items = (0..item_count).map(|_| Vec::<u8>::with_capacity(ITEM_LEN));
            let lens = pool.stream(items).capacity(8).map(|item| item.unwrap().capacity());
            let total_len = lens.fold(0, async |total, len| total + len).await;
            assert_eq!(total_len, item_count * ITEM_LEN);
        });
    });
}

#[test]
fn buffers_grow_on_demand() {
    run_in_subprocess(|| {
        assert_peak_heap_within("small transfers", 2 * (8 << 10), async |pool| {
            let mut reader = pool.reader(&b"small"[..]).capacity(usize::MAX);
            let mut writer = pool.writer(Vec::new()).capacity(usize::MAX);
            writer.write_u8(reader.read_u8().await.unwrap()).await.unwrap();
            assert_eq!(writer.into_inner().await.unwrap(), b"s");
            assert_eq!(pool.stream(0..10_u64).capacity(usize::MAX).count().await, 10);
        });
    });
}
