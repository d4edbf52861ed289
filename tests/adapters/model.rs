//! Seeded comparisons with `std::io::Cursor`, with short transfers, errors and cancelled operations.

use std::io::ErrorKind::{Interrupted, TimedOut};
use std::io::{self, Cursor, Read, Seek, SeekFrom, Write};
use std::pin::Pin;

use futures::FutureExt;
use proptest::collection::vec;
use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncSeek, AsyncSeekExt, AsyncWriteExt};

use crate::common::*;
use crate::mock::*;

#[derive(Clone, Debug)]
enum Operation {
    /// A read or write of up to `len` bytes. A cancelled one is polled once and dropped.
    Transfer {
        len: usize,
        is_cancelled: bool,
    },
    /// `flush` on a writer; `fill_buf` and a one-byte `consume` on a reader.
    FlushOrFill {
        is_cancelled: bool,
    },
    Seek {
        position: SeekFrom,
        is_cancelled: bool,
    },
    WaitUntilIdle,
}

#[derive(Clone, Debug)]
struct Scenario {
    initial_len: usize,
    capacity: usize,
    fault_seed: u64,
    /// The longest read or write that the wrapped value makes.
    max_transfer_len: usize,
    /// One read or write in this many fails; 0 for none.
    error_period: u32,
    operations: Vec<Operation>,
}

fn generate_scenario() -> impl Strategy<Value = Scenario> {
    prop_oneof![Just(40_usize), Just(60_000)].prop_flat_map(|scale| {
        let offset = -(scale as i64)..scale as i64;
        let position = prop_oneof![
            (0..scale as u64).prop_map(SeekFrom::Start),
            offset.clone().prop_map(SeekFrom::End),
            offset.prop_map(SeekFrom::Current),
            Just(SeekFrom::Current(0)),
        ];
        let operation = prop_oneof![
            8 => (1..scale / 2, any::<bool>())
                .prop_map(|(len, is_cancelled)| Operation::Transfer { len, is_cancelled }),
            2 => any::<bool>().prop_map(|is_cancelled| Operation::FlushOrFill { is_cancelled }),
            2 => (position, any::<bool>())
                .prop_map(|(position, is_cancelled)| Operation::Seek { position, is_cancelled }),
            1 => Just(Operation::WaitUntilIdle),
        ];
        let sizes = (0..2 * scale, 0..scale, scale / 40..2 * scale);
        (sizes, any::<u64>(), prop_oneof![Just(0), 5..60_u32], vec(operation, 0..50)).prop_map(
            |((initial_len, capacity, max_transfer_len), fault_seed, error_period, operations)| {
                Scenario {
                    initial_len,
                    capacity,
                    fault_seed,
                    max_transfer_len,
                    error_period,
                    operations,
                }
            },
        )
    })
}

impl Scenario {
    /// Returns the mock, its probe, the model and the count of injected errors.
    fn create_values(&self) -> (MockIo, Probe, Cursor<Vec<u8>>, Counter) {
        let Self { max_transfer_len, error_period, .. } = *self;
        let (mut rng, errors) = (fastrand::Rng::with_seed(self.fault_seed), Counter::default());
        let (bytes, count_error) = (generate_bytes(self.initial_len), errors.make_task());
        let (mock, probe) = create_mock(bytes.clone(), move |call, _| {
            if rng.u8(..8) == 0 {
                return Err(Interrupted.into());
            }
            if call != Call::Seek && error_period > 0 && rng.u32(..error_period) == 0 {
                count_error();
                return Err(TimedOut.into());
            }
            Ok(rng.usize(1..=max_transfer_len))
        });
        (mock, probe, Cursor::new(bytes), errors)
    }
}

fn run_or_cancel<T>(future: impl Future<Output = T>, is_cancelled: bool) -> Option<T> {
    if is_cancelled { future.now_or_never() } else { Some(block_on(future)) }
}

/// Seeks both, and returns the adapter's error if it is an injected one.
fn compare_seek(
    adapter: &mut (impl AsyncSeek + Unpin),
    model: &mut Cursor<Vec<u8>>,
    position: SeekFrom,
    is_cancelled: bool,
) -> io::Result<()> {
    // Collects the result of a cancelled seek, which would otherwise fail this one.
    _ = block_on(std::future::poll_fn(|cx| Pin::new(&mut *adapter).poll_complete(cx)));
    let expected = Seek::seek(model, position).map_err(|error| error.kind());
    match run_or_cancel(adapter.seek(position), is_cancelled) {
        Some(Err(error)) if error.kind() == TimedOut => return Err(error),
        Some(actual) => assert_eq!(actual.map_err(|error| error.kind()), expected),
        None => {}
    }
    Ok(())
}

fn compare_reader(scenario: &Scenario) {
    let (pool, (mock, probe, mut model, errors)) = (build_fixed_pool(2), scenario.create_values());
    let (mut reader, mut delivered_error_count) =
        (pool.reader(mock).capacity(scenario.capacity), 0);
    for operation in &scenario.operations {
        let result = match *operation {
            Operation::Transfer { len, is_cancelled } => {
                let mut buffer = vec![0; len];
                let result = run_or_cancel(reader.read(&mut buffer), is_cancelled);
                result.map(|result| result.map(|len| buffer[..len].to_vec()))
            }
            Operation::FlushOrFill { is_cancelled } => {
                let result = run_or_cancel(reader.fill_buf(), is_cancelled)
                    .map(|result| result.map(|bytes| bytes[..bytes.len().min(1)].to_vec()));
                reader.consume(usize::from(matches!(result, Some(Ok(_)))));
                result
            }
            Operation::Seek { position, is_cancelled } => {
                compare_seek(&mut reader, &mut model, position, is_cancelled).unwrap();
                None
            }
            Operation::WaitUntilIdle => {
                wait_until_idle(&pool);
                let lead = probe.get_position() - model.position() as usize;
                assert!(lead <= scenario.capacity.max(1));
                None
            }
        };
        match result {
            Some(Ok(actual)) => {
                let mut expected = vec![0; actual.len().max(1)];
                let expected_len = Read::read(&mut model, &mut expected).unwrap();
                assert!(actual == expected[..expected_len]);
            }
            Some(Err(error)) => {
                delivered_error_count += 1;
                assert!(error.kind() == TimedOut && delivered_error_count <= errors.get());
            }
            None => {}
        }
    }
    compare_seek(&mut reader, &mut model, SeekFrom::Current(0), false).unwrap();
    match block_on(reader.into_parts()) {
        Ok((_, buffered)) => {
            let mut expected = vec![0; probe.get_position() - model.position() as usize];
            Read::read_exact(&mut model, &mut expected).unwrap();
            assert!(buffered == expected);
        }
        Err(error) => assert!(error.kind() == TimedOut && delivered_error_count < errors.get()),
    }
}

fn compare_writer(scenario: &Scenario) {
    let (pool, (mock, probe, mut model, errors)) = (build_fixed_pool(2), scenario.create_values());
    let mut writer = pool.writer(mock).capacity(scenario.capacity);
    // Each accepted write and its position, to replay the prefix that precedes an error.
    let (mut writes, mut has_failed) = (Vec::new(), false);
    for (index, operation) in scenario.operations.iter().enumerate() {
        let result = match *operation {
            Operation::Transfer { len, is_cancelled } => {
                let bytes = &generate_bytes(len + index)[index..];
                run_or_cancel(writer.write(bytes), is_cancelled).map(|result| {
                    let accepted = &bytes[..result?];
                    assert!(!accepted.is_empty());
                    writes.push((model.position(), accepted.to_vec()));
                    Write::write_all(&mut model, accepted)
                })
            }
            Operation::FlushOrFill { is_cancelled } => run_or_cancel(writer.flush(), is_cancelled)
                .map(|result| result.map(|()| assert!(probe.get_bytes() == *model.get_ref()))),
            Operation::Seek { position, is_cancelled } => {
                Some(compare_seek(&mut writer, &mut model, position, is_cancelled))
            }
            Operation::WaitUntilIdle => {
                wait_until_idle(&pool);
                assert!(errors.get() > 0 || probe.get_bytes() == *model.get_ref());
                continue;
            }
        };
        match result {
            Some(Err(error)) => has_failed = error.kind() == TimedOut || panic!("{error}"),
            _ => assert!(!has_failed),
        }
    }
    let result = compare_seek(&mut writer, &mut model, SeekFrom::Current(0), false);
    let result = result.and(block_on(writer.into_inner()));
    assert_eq!(errors.get(), usize::from(result.is_err()));

    let mut replayed = Cursor::new(generate_bytes(scenario.initial_len));
    let mut remaining_len = probe.get_written_len();
    for (position, bytes) in writes {
        let len = bytes.len().min(remaining_len);
        assert!(len == bytes.len() || result.is_err());
        if len > 0 {
            replayed.set_position(position);
            Write::write_all(&mut replayed, &bytes[..len]).unwrap();
        }
        remaining_len -= len;
    }
    assert!(remaining_len == 0 && probe.get_bytes() == replayed.into_inner());
}

proptest! {
    #![proptest_config(ProptestConfig {
        cases: read_env_u64("OFFRAMP_CASES", 200) as u32,
        rng_seed: RngSeed::Fixed(read_env_u64("OFFRAMP_SEED", 1)),
        failure_persistence: None,
        ..ProptestConfig::default()
    })]

    #[test]
    fn reader_matches_a_cursor(scenario in generate_scenario()) {
        compare_reader(&scenario);
    }

    #[test]
    fn writer_matches_a_cursor(scenario in generate_scenario()) {
        compare_writer(&scenario);
    }
}
