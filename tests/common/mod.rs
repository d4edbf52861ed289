//! Latches, counters and waits. Every wait panics after `TEST_TIMEOUT`.

#![allow(dead_code)]

pub mod cpu_count;
pub mod logs;
pub mod process;

use std::mem::DropGuard;
use std::pin::pin;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::sync::{Arc, Condvar, Mutex};
use std::task::{Context, Poll, Wake, Waker};
use std::thread;
use std::time::{Duration, Instant};

use offramp::{Builder, Error, ErrorKind, JoinHandle, Queue, Rejection, Stats, ThreadPool};

pub const TEST_TIMEOUT: Duration = Duration::from_secs(20);
/// A real-time timeout that must not elapse during a test's setup, even on a loaded machine.
pub const LONG_TIMEOUT: Duration = Duration::from_secs(2);
pub const HOUR: Duration = Duration::from_hours(1);

pub fn millis(millis: u64) -> Duration {
    Duration::from_millis(millis)
}

/// Blocks on a future with no runtime. It polls only when woken, so a lost wake-up fails the test.
#[track_caller]
pub fn block_on<F: Future>(future: F) -> F::Output {
    struct WakeFlag(Mutex<bool>, Condvar);
    impl Wake for WakeFlag {
        fn wake(self: Arc<Self>) {
            *self.0.lock().unwrap() = true;
            self.1.notify_one();
        }
    }
    let woken = Arc::new(WakeFlag(Mutex::new(false), Condvar::new()));
    let (mut future, waker) = (pin!(future), Waker::from(woken.clone()));
    loop {
        if let Poll::Ready(output) = future.as_mut().poll(&mut Context::from_waker(&waker)) {
            return output;
        }
        let (mut flag, _) = woken
            .1
            .wait_timeout_while(woken.0.lock().unwrap(), TEST_TIMEOUT, |woken| !*woken)
            .unwrap();
        let was_woken = std::mem::take(&mut *flag);
        drop(flag);
        assert!(was_woken, "the future was never woken");
    }
}

#[track_caller]
pub fn wait_until_eq<T: PartialEq + std::fmt::Debug>(actual: impl FnMut() -> T, expected: T) {
    wait_until_eq_within(TEST_TIMEOUT, actual, expected);
}

#[track_caller]
pub fn wait_until_eq_within<T: PartialEq + std::fmt::Debug>(
    timeout: Duration,
    mut actual: impl FnMut() -> T,
    expected: T,
) {
    let start = Instant::now();
    loop {
        let actual = actual();
        if actual == expected || start.elapsed() > timeout {
            return assert_eq!(actual, expected);
        }
        thread::sleep(start.elapsed().min(millis(2)));
    }
}

#[track_caller]
pub fn wait_until(condition: impl FnMut() -> bool) {
    wait_until_eq(condition, true);
}

/// Runs `body` on a new thread, and panics if it does not return within `TEST_TIMEOUT`.
#[track_caller]
pub fn run_with_timeout<T: Send + 'static>(body: impl FnOnce() -> T + Send + 'static) -> T {
    let thread = thread::spawn(body);
    wait_until(|| thread.is_finished());
    thread.join().unwrap_or_else(|payload| std::panic::resume_unwind(payload))
}

#[track_caller]
pub fn assert_pending_with(future: &mut (impl Future + Unpin), waker: &Waker) {
    assert!(std::pin::Pin::new(future).poll(&mut Context::from_waker(waker)).is_pending());
}

/// Runs enough empty tasks for any adaptive heuristic to expect more of them.
pub fn run_short_tasks(pool: &ThreadPool) {
    assert!(block_on(pool.invoke_all((0..5000).map(|_| || ()))).iter().all(Result::is_ok));
}

pub fn spin_for(duration: Duration) {
    let start = Instant::now();
    while start.elapsed() < duration {}
}

/// Blocks all `max_threads` workers of an idle pool on the returned latch.
pub fn block_workers(pool: &ThreadPool) -> Latch {
    let (latch, threads) = (Latch::new(), pool.config().max_threads);
    (0..threads).for_each(|_| block_on(pool.reserve()).unwrap().submit(latch.make_task()).detach());
    latch.wait_for_waiters(threads);
    latch
}

/// Blocks the timer thread in the drop of an expired closure. The workers must be blocked.
pub fn block_timer(pool: &ThreadPool) -> Latch {
    let latch = Latch::new();
    let blocking_drop = run_on_drop(latch.make_task());
    pool.task().queue_timeout(millis(20)).submit(move || drop(blocking_drop)).detach();
    latch.wait_for_waiters(1);
    latch
}

pub fn get_error_kind<T>(result: Result<T, Error>) -> Option<ErrorKind> {
    result.err().map(|error| error.kind())
}

#[track_caller]
pub fn assert_fails<T>(future: impl Future<Output = Result<T, Error>>, expected: ErrorKind) {
    assert_eq!(get_error_kind(block_on(future)), Some(expected));
}

#[track_caller]
pub fn assert_contains(message: impl ToString, parts: &[&str]) {
    let message = message.to_string();
    assert!(parts.iter().all(|part| message.contains(part)), "expected {parts:?} in {message:?}");
}

#[track_caller]
pub fn join_all<T: 'static>(handles: impl IntoIterator<Item = JoinHandle<T>>) -> Vec<T> {
    let handles: Vec<_> = handles.into_iter().collect();
    handles.into_iter().map(|handle| block_on(handle).unwrap()).collect()
}

/// Asserts that the outcomes add up to `submitted` and that no task is unfinished.
#[track_caller]
pub fn assert_quiescent(pool: &ThreadPool) -> Stats {
    let stats = pool.stats();
    let outcome_count = stats.completed
        + stats.panicked
        + stats.rejected
        + stats.discarded
        + stats.cancelled
        + stats.expired;
    assert_eq!(
        (outcome_count, stats.active, stats.queued, stats.waiting),
        (stats.submitted, 0, 0, 0),
        "{stats:?}"
    );
    stats
}

pub fn bounded_builder(threads: usize, bound: usize) -> Builder {
    ThreadPool::builder().threads(threads).queue(Queue::Bounded(bound))
}

pub fn build_fixed_pool(threads: usize) -> ThreadPool {
    ThreadPool::builder().threads(threads).build().unwrap()
}

/// Builds a pool and blocks all `max_threads` workers on the returned latch.
pub fn build_blocked_pool(builder: Builder) -> (ThreadPool, Latch) {
    let (pool, latch) = (builder.build().unwrap(), Latch::new());
    let threads = pool.config().max_threads;
    (0..threads).for_each(|_| pool.submit(latch.make_task()).detach());
    latch.wait_for_waiters(threads);
    (pool, latch)
}

/// Builds a pool with one blocked worker and a queue of `bound` tasks.
pub fn build_blocked_pool_with(bound: usize, policy: Rejection) -> (ThreadPool, Latch) {
    build_blocked_pool(bounded_builder(1, bound).rejection(policy))
}

/// Blocks tasks until it is released or dropped.
pub struct Latch(Arc<(Mutex<bool>, Condvar)>, Counter);

impl Latch {
    pub fn new() -> Self {
        Self(Arc::default(), Counter::default())
    }

    pub fn make_task(&self) -> impl Fn() + Clone + Send + Sync + use<> {
        let (shared, waiter_count) = (self.0.clone(), self.1.clone());
        move || {
            waiter_count.increment();
            drop(shared.1.wait_while(shared.0.lock().unwrap(), |is_released| !*is_released));
        }
    }

    pub fn waiter_count(&self) -> usize {
        self.1.get()
    }

    #[track_caller]
    pub fn wait_for_waiters(&self, count: usize) {
        wait_until_eq(|| self.waiter_count(), count);
    }

    pub fn release(&self) {
        *self.0.0.lock().unwrap() = true;
        self.0.1.notify_all();
    }
}

impl Drop for Latch {
    fn drop(&mut self) {
        self.release();
    }
}

#[derive(Clone, Default)]
pub struct Counter(Arc<AtomicUsize>);

impl Counter {
    /// Returns the previous count.
    pub fn increment(&self) -> usize {
        self.0.fetch_add(1, SeqCst)
    }

    pub fn get(&self) -> usize {
        self.0.load(SeqCst)
    }

    pub fn make_task(&self) -> impl Fn() + Clone + Send + Sync + use<> {
        let counter = self.clone();
        move || _ = counter.increment()
    }

    /// Returns a waker that increments the counter.
    pub fn make_waker(&self) -> Waker {
        Arc::new(self.clone()).into()
    }

    /// Returns a value whose drop increments the counter.
    pub fn track_drop(&self) -> OnDrop {
        run_on_drop(self.make_task())
    }

    /// Returns a closure that increments the counter only if it is dropped without running.
    pub fn never_run_task(&self) -> impl FnOnce() + Send + use<> {
        let tracker = self.track_drop();
        move || drop(DropGuard::dismiss(tracker))
    }
}

impl Wake for Counter {
    fn wake(self: Arc<Self>) {
        self.increment();
    }
}

pub type OnDrop = DropGuard<Box<dyn FnOnce() + Send>, fn(Box<dyn FnOnce() + Send>)>;

pub fn run_on_drop(run: impl FnOnce() + Send + 'static) -> OnDrop {
    DropGuard::new(Box::new(run), |run| run())
}

/// A shared list of events, in order of occurrence.
#[derive(Clone)]
pub struct EventLog<T>(Arc<Mutex<Vec<T>>>);

impl<T: Clone + Send + Sync + 'static> EventLog<T> {
    pub fn new() -> Self {
        Self(Arc::default())
    }

    pub fn push(&self, event: T) {
        self.0.lock().unwrap().push(event);
    }

    pub fn make_task(&self, event: T) -> impl Fn() + Send + Sync + use<T> {
        let event_log = self.clone();
        move || event_log.push(event.clone())
    }

    pub fn get(&self) -> Vec<T> {
        self.0.lock().unwrap().clone()
    }
}

pub fn get_thread_name() -> String {
    thread::current().name().unwrap_or_default().into()
}

pub fn spawn_worker(worker: offramp::WorkerThread) -> std::io::Result<thread::JoinHandle<()>> {
    thread::Builder::new().name(worker.name().into()).spawn(|| worker.run())
}

/// Reads the environment variable `name`, or returns `default` if it is unset.
pub fn read_env_u64(name: &str, default: u64) -> u64 {
    std::env::var(name)
        .map_or(default, |value| value.parse().unwrap_or_else(|error| panic!("{name}: {error}")))
}

/// Calls `body` with at least `byte_count` more bytes of the stack in use.
pub fn call_with_stack_used<T>(byte_count: usize, body: impl FnOnce() -> T) -> T {
    #[inline(never)]
    fn recurse<T>(limit_address: usize, body: impl FnOnce() -> T) -> T {
        let frame = [0u8; 4096];
        let address = std::hint::black_box(&frame).as_ptr().addr();
        let result = if address < limit_address { body() } else { recurse(limit_address, body) };
        std::hint::black_box(&frame);
        result
    }
    recurse((&raw const byte_count).addr() - byte_count, body)
}
