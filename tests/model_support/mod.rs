//! Helpers for the loom and shuttle tests. The test crate names its model checker `checker`.
//!
//! Counters and logs use std's types, so that they add no scheduling point and no ordering.

use std::future::poll_fn;
use std::io::{self, Write};
use std::pin::{Pin, pin};
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::task::{Context, Poll, Wake, Waker};
use std::time::Duration;

use offramp::{ErrorKind, JoinHandle, PoolState, Stats, ThreadPool};
use tokio::io::AsyncWrite;
use tower_service::Service;

use crate::checker::sync::{Condvar, Mutex};

/// The simulated clock reaches this timeout.
pub const SHORT_TIMEOUT: Duration = Duration::from_millis(1);
/// It never reaches this one.
pub const LONG_TIMEOUT: Duration = Duration::from_secs(3600);

/// Blocks threads until it has been counted down to 0.
#[derive(Clone)]
pub struct Latch(Arc<(Mutex<usize>, Condvar)>);

impl Latch {
    pub fn new(count: usize) -> Self {
        Self(Arc::new((Mutex::new(count), Condvar::new())))
    }

    pub fn count_down(&self) {
        let mut count = self.0.0.lock().unwrap();
        *count = count.saturating_sub(1);
        if *count == 0 {
            self.0.1.notify_all();
        }
    }

    pub fn wait(&self) {
        let mut count = self.0.0.lock().unwrap();
        while *count > 0 {
            count = self.0.1.wait(count).unwrap();
        }
    }

    pub fn create_waiting_task(&self) -> impl FnOnce() + Send + use<> {
        let latch = self.clone();
        move || latch.wait()
    }

    /// Returns a task that counts down and then waits, as at a barrier.
    pub fn create_barrier_task(&self) -> impl FnOnce() + Send + use<> {
        let latch = self.clone();
        move || {
            latch.count_down();
            latch.wait();
        }
    }
}

#[derive(Default)]
struct ThreadWaker {
    is_woken: Mutex<bool>,
    condvar: Condvar,
}

impl Wake for ThreadWaker {
    fn wake(self: Arc<Self>) {
        *self.is_woken.lock().unwrap() = true;
        self.condvar.notify_one();
    }
}

/// Polls only after a wake-up. A thread has one waker, as an async task does, so handles may spin.
pub fn block_on<F: Future>(future: F) -> F::Output {
    crate::checker::thread_local!(static WAKER: Arc<ThreadWaker> = Arc::default());
    let thread_waker = WAKER.with(Arc::clone);
    let (mut future, waker) = (pin!(future), Waker::from(thread_waker.clone()));
    loop {
        if let Poll::Ready(output) = future.as_mut().poll(&mut Context::from_waker(&waker)) {
            return output;
        }
        let mut is_woken = thread_waker.is_woken.lock().unwrap();
        while !std::mem::take(&mut *is_woken) {
            is_woken = thread_waker.condvar.wait(is_woken).unwrap();
        }
    }
}

pub fn join_all<T>(handles: impl IntoIterator<Item = JoinHandle<T>>) {
    handles.into_iter().for_each(|handle| drop(block_on(handle).unwrap()));
}

#[track_caller]
pub fn assert_fails(handle: JoinHandle<()>, expected: ErrorKind) {
    assert_eq!(block_on(handle).map_err(|error| error.kind()), Err(expected));
}

/// Counts the runs of one closure.
#[derive(Default)]
pub struct RunCounter(Arc<AtomicUsize>);

impl RunCounter {
    pub fn wrap<F: FnOnce() + Send>(&self, body: F) -> impl FnOnce() + Send + use<F> {
        let run_count = self.0.clone();
        move || {
            run_count.fetch_add(1, Relaxed);
            body();
        }
    }

    /// Asserts that the closure has been dropped, and ran once if `has_run` and otherwise never.
    #[track_caller]
    pub fn assert_run_count(&self, has_run: bool) {
        assert_eq!(Arc::strong_count(&self.0), 1, "the closure is still alive");
        assert_eq!(self.0.load(Relaxed), usize::from(has_run), "wrong run count");
    }

    /// Waits for the closure's task, which may fail only with `allowed_errors`.
    #[track_caller]
    pub fn verify(&self, handle: JoinHandle<()>, allowed_errors: &[ErrorKind]) {
        let result = block_on(handle).inspect_err(|error| {
            assert!(allowed_errors.contains(&error.kind()), "unexpected error: {error}");
        });
        self.assert_run_count(result.is_ok());
    }
}

/// Values in the order in which they were recorded.
#[derive(Clone, Default)]
pub struct EventLog<T>(Arc<std::sync::Mutex<Vec<T>>>);

impl<T: Clone + Send + 'static> EventLog<T> {
    pub fn create_task(&self, event: T) -> impl FnOnce() + Send + use<T> {
        let events = self.0.clone();
        move || events.lock().unwrap().push(event)
    }

    pub fn to_vec(&self) -> Vec<T> {
        self.0.lock().unwrap().clone()
    }
}

impl Write for EventLog<u8> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.0.lock().unwrap().write(bytes)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

/// Writes a prefix of `bytes`, and returns its length.
pub fn write_bytes(writer: &mut (impl AsyncWrite + Unpin), bytes: &[u8]) -> io::Result<usize> {
    block_on(poll_fn(|cx| Pin::new(&mut *writer).poll_write(cx, bytes)))
}

pub fn flush_writer(writer: &mut (impl AsyncWrite + Unpin)) -> io::Result<()> {
    block_on(poll_fn(|cx| Pin::new(&mut *writer).poll_flush(cx)))
}

pub type Request = Box<dyn FnOnce() + Send>;
pub type RequestService = offramp::PoolService<fn(Request)>;

pub fn create_service(pool: &ThreadPool) -> RequestService {
    pool.service((|request| request()) as fn(Request))
}

pub fn call_service(
    service: &mut RequestService,
    request: impl FnOnce() + Send + 'static,
) -> Result<JoinHandle<()>, offramp::Error> {
    block_on(poll_fn(|cx| Service::<Request>::poll_ready(service, cx)))?;
    Ok(service.call(Box::new(request) as Request))
}

/// Returns a service that is in the wait queue of the full `pool`, and is never polled again.
pub fn create_abandoned_service(pool: &ThreadPool) -> RequestService {
    let mut service = create_service(pool);
    let cx = &mut Context::from_waker(Waker::noop());
    assert!(Service::<Request>::poll_ready(&mut service, cx).is_pending());
    service
}

/// Waits for termination, and asserts that every task was counted once and nothing is left.
pub fn shut_down(pool: &ThreadPool) -> Stats {
    block_on(pool.shutdown());
    assert_eq!(pool.state(), PoolState::Terminated);
    let stats = pool.stats();
    let Stats { completed, panicked, rejected, discarded, cancelled, expired, .. } = stats;
    let outcome_count = completed + panicked + rejected + discarded + cancelled + expired;
    assert_eq!(stats.submitted, outcome_count, "{stats:?}");
    assert_eq!([stats.threads, stats.active, stats.queued, stats.waiting], [0; 4], "{stats:?}");
    stats
}
