//! A wrapped value that tests can observe and control, and the three adapters behind one interface.

use std::io::{self, Cursor, IoSlice, Read, Seek, SeekFrom, Write};
use std::pin::pin;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::sync::{Arc, Mutex};
use std::task::{Context, Waker};

use futures::StreamExt;
use offramp::*;
use tokio::io::{AsyncReadExt, AsyncWriteExt};

use crate::common::*;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Call {
    Read,
    Write,
    Flush,
    Seek,
}

/// The hook result that does not shorten a read or write.
pub const UNLIMITED: io::Result<usize> = Ok(usize::MAX);

type Hook = Box<dyn FnMut(Call, usize) -> io::Result<usize> + Send>;

/// A `Cursor` that calls a hook first. The hook receives the call and the number of earlier calls
/// of that kind, and returns an error or the maximum length to transfer.
pub struct MockIo {
    probe: Probe,
    hook: Hook,
}

#[derive(Clone)]
pub struct Probe {
    cursor: Arc<Mutex<Cursor<Vec<u8>>>>,
    call_counts: [Counter; 4],
    written_len: Arc<AtomicUsize>,
    drop_threads: EventLog<String>,
}

pub fn create_mock(
    bytes: impl Into<Vec<u8>>,
    hook: impl FnMut(Call, usize) -> io::Result<usize> + Send + 'static,
) -> (MockIo, Probe) {
    let cursor = Arc::new(Mutex::new(Cursor::new(bytes.into())));
    let (call_counts, written_len) = Default::default();
    let probe = Probe { cursor, call_counts, written_len, drop_threads: EventLog::new() };
    (MockIo { probe: probe.clone(), hook: Box::new(hook) }, probe)
}

/// Returns a hook that blocks call number `index` of the kind `blocked` on `latch`.
pub fn block_call(
    latch: &Latch,
    blocked: Call,
    index: usize,
) -> impl FnMut(Call, usize) -> io::Result<usize> + Send + use<> {
    let wait = latch.make_task();
    move |call, count| {
        if (call, count) == (blocked, index) {
            wait();
        }
        UNLIMITED
    }
}

impl Probe {
    pub fn get_bytes(&self) -> Vec<u8> {
        self.cursor.lock().unwrap().get_ref().clone()
    }

    pub fn get_position(&self) -> usize {
        self.cursor.lock().unwrap().position() as usize
    }

    pub fn get_written_len(&self) -> usize {
        self.written_len.load(SeqCst)
    }

    pub fn count_calls(&self, call: Call) -> usize {
        self.call_counts[call as usize].get()
    }

    pub fn is_dropped(&self) -> bool {
        !self.drop_threads.get().is_empty()
    }

    /// Returns the name of the thread that dropped the mock.
    #[track_caller]
    pub fn wait_for_drop(&self) -> String {
        wait_until(|| self.is_dropped());
        self.drop_threads.get().remove(0)
    }
}

impl MockIo {
    fn call_hook(&mut self, call: Call) -> io::Result<usize> {
        (self.hook)(call, self.probe.call_counts[call as usize].increment())
    }

    /// Returns an iterator that reads one byte for each item.
    pub fn into_bytes(mut self) -> impl Iterator<Item = u8> + Send {
        std::iter::from_fn(move || {
            let mut byte = [0];
            (self.read(&mut byte).unwrap() == 1).then_some(byte[0])
        })
    }
}

impl Read for MockIo {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let len = self.call_hook(Call::Read)?.min(buffer.len());
        Read::read(&mut *self.probe.cursor.lock().unwrap(), &mut buffer[..len])
    }
}

impl Write for MockIo {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let len = self.call_hook(Call::Write)?.min(bytes.len());
        self.probe.written_len.fetch_add(len, SeqCst);
        Write::write(&mut *self.probe.cursor.lock().unwrap(), &bytes[..len])
    }

    fn write_vectored(&mut self, slices: &[IoSlice<'_>]) -> io::Result<usize> {
        self.write(&slices.iter().map(|slice| &slice[..]).collect::<Vec<_>>().concat())
    }

    fn flush(&mut self) -> io::Result<()> {
        self.call_hook(Call::Flush).map(drop)
    }
}

impl Seek for MockIo {
    fn seek(&mut self, position: SeekFrom) -> io::Result<u64> {
        self.call_hook(Call::Seek)?;
        self.probe.cursor.lock().unwrap().seek(position)
    }
}

impl Drop for MockIo {
    fn drop(&mut self) {
        self.probe.drop_threads.push(get_thread_name());
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Kind {
    Stream,
    Reader,
    Writer,
}

pub const KINDS: [Kind; 3] = [Kind::Stream, Kind::Reader, Kind::Writer];
pub const SOURCE_KINDS: [Kind; 2] = [Kind::Stream, Kind::Reader];

pub enum Adapter {
    Stream(BlockingStream<u8>),
    Reader(BlockingReader<MockIo>),
    Writer(BlockingWriter<MockIo>),
}

impl Adapter {
    pub fn new(kind: Kind, pool: &ThreadPool, mock: MockIo, capacity: usize) -> Self {
        match kind {
            Kind::Stream => Self::Stream(pool.stream(mock.into_bytes()).capacity(capacity)),
            Kind::Reader => Self::Reader(pool.reader(mock).capacity(capacity)),
            Kind::Writer => Self::Writer(pool.writer(mock).capacity(capacity)),
        }
    }

    /// Consumes or writes one byte. Returns `false` at the end of the data.
    pub async fn transfer_byte(&mut self) -> io::Result<bool> {
        match self {
            Self::Stream(stream) => Ok(stream.next().await.transpose()?.is_some()),
            Self::Reader(reader) => Ok(reader.read(&mut [0]).await? == 1),
            Self::Writer(writer) => Ok(writer.write(&[0]).await? == 1),
        }
    }

    /// As `transfer_byte`, but a writer also flushes, so this always needs a task to run.
    pub async fn complete_round_trip(&mut self) -> io::Result<bool> {
        let has_byte = self.transfer_byte().await?;
        if let Self::Writer(writer) = self {
            writer.flush().await?;
        }
        Ok(has_byte)
    }
}

/// Polls `future` once and drops it. Returns `true` if it was pending.
pub fn is_pending(future: impl Future) -> bool {
    pin!(future).poll(&mut Context::from_waker(Waker::noop())).is_pending()
}

/// Returns the kind of the pool's error inside `error`.
pub fn get_pool_error_kind(error: &io::Error) -> Option<ErrorKind> {
    Some(error.get_ref()?.downcast_ref::<Error>()?.kind())
}

#[track_caller]
pub fn assert_io_fails<T>(future: impl Future<Output = io::Result<T>>, expected: io::ErrorKind) {
    assert_eq!(block_on(future).err().map(|error| error.kind()), Some(expected));
}

/// Waits until the pool has no unfinished task. Reading `submitted` last misses no follow-up.
#[track_caller]
pub fn wait_until_idle(pool: &ThreadPool) {
    wait_until(|| {
        let Stats { completed, rejected, cancelled, panicked, .. } = pool.stats();
        completed + rejected + cancelled + panicked == pool.stats().submitted
    });
}

pub fn generate_bytes(len: usize) -> Vec<u8> {
    let mut rng = fastrand::Rng::with_seed(len as u64);
    std::iter::repeat_with(|| rng.u8(..)).take(len).collect()
}
