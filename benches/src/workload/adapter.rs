//! Blocking readers, writers and iterators behind async adapters.
//!
//! One operation is one call that transfers data, or one item. Every implementation opens its
//! files on the async thread.

use std::fs::{self, File};
use std::io::Seek;
use std::path::Path;
use std::time::Duration;

use super::batch::measure_batches;
use crate::measurement::Measurement;
use crate::pool::Pool;

/// The bytes are not zero, so their memory is resident. After each page fault in the source, Linux
/// allocates smaller page cache folios, so the cost of a call would depend on earlier allocations.
fn create_cached_file(path: &Path, file_size: usize) {
    fs::write(path, vec![1; file_size]).unwrap();
}

pub async fn measure_reads(
    pool: &impl Pool,
    file_count: u64,
    file_size: usize,
    call_size: usize,
    duration: Duration,
) -> Measurement {
    let directory = tempfile::tempdir().unwrap();
    let paths: &Vec<_> =
        &(0..file_count).map(|index| directory.path().join(index.to_string())).collect();
    paths.iter().for_each(|path| create_cached_file(path, file_size));
    let read_files = || async move {
        let mut buffer = vec![0; call_size];
        for path in paths {
            assert_eq!(pool.read_file(File::open(path).unwrap(), &mut buffer).await, file_size);
        }
    };
    measure_batches(file_count * file_size.div_ceil(call_size) as u64, duration, read_files).await
}

pub async fn measure_writes(
    pool: &impl Pool,
    file_size: usize,
    call_size: usize,
    duration: Duration,
) -> Measurement {
    let temporary_file = tempfile::NamedTempFile::new().unwrap();
    create_cached_file(temporary_file.path(), file_size);
    let (chunk, chunk_count) = (&vec![1; call_size], file_size / call_size);
    let mut file = temporary_file.as_file();
    let overwrite_file = || async move {
        // A cloned descriptor shares its offset, which shows that the flush wrote everything.
        file.rewind().unwrap();
        pool.write_file(file.try_clone().unwrap(), chunk, chunk_count).await;
        assert_eq!(file.stream_position().unwrap(), file_size as u64);
    };
    measure_batches(chunk_count as u64, duration, overwrite_file).await
}

pub async fn measure_stream(pool: &impl Pool, item_count: u64, duration: Duration) -> Measurement {
    let sum_items = || async move {
        assert_eq!(pool.sum_stream(item_count).await, item_count * (item_count - 1) / 2);
    };
    measure_batches(item_count, duration, sum_items).await
}
