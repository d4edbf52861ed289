use std::cell::RefCell;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::sync::{Arc, Barrier, Weak, mpsc};
use std::thread;
use std::time::{Duration, Instant};

use tokio::runtime::{Builder, Handle, Runtime};

use super::{GuardToken, is_clock_paused};

const TEST_TIMEOUT: Duration = Duration::from_secs(30);
/// How long a test checks that something does not happen. A slow machine cannot make it fail.
const OBSERVATION_TIME: Duration = Duration::from_millis(100);

/// Returns a builder of each flavor, with one blocking thread.
fn create_builders() -> [Builder; 2] {
    [Builder::new_current_thread(), Builder::new_multi_thread()].map(|mut builder| {
        builder.worker_threads(1).max_blocking_threads(1);
        builder
    })
}

fn build_runtimes() -> [Runtime; 2] {
    create_builders().map(|mut builder| builder.build().unwrap())
}

fn build_paused_runtime() -> Runtime {
    Builder::new_current_thread().enable_time().start_paused(true).build().unwrap()
}

#[track_caller]
fn wait_until(mut condition: impl FnMut() -> bool) {
    let deadline = Instant::now() + TEST_TIMEOUT;
    while !condition() {
        assert!(Instant::now() < deadline, "condition still false after {TEST_TIMEOUT:?}");
        thread::sleep(Duration::from_micros(200));
    }
}

/// Asserts that `operation` blocks until `release` is called.
#[track_caller]
fn assert_blocks_until(operation: impl FnOnce() + Send + 'static, release: impl FnOnce()) {
    let thread = thread::spawn(operation);
    thread::sleep(OBSERVATION_TIME);
    assert!(!thread.is_finished(), "the operation returned while a token existed");
    release();
    wait_until(|| thread.is_finished());
    thread.join().unwrap();
}

/// Returns a token that only the guard keeps alive.
fn acquire_lingering(runtime: &Handle) -> Weak<GuardToken> {
    let token = Arc::new(GuardToken::acquire(runtime));
    token.linger(token.clone());
    Arc::downgrade(&token)
}

/// Marks `token` as used until it is dropped.
#[track_caller]
fn use_until_dropped(token: &Weak<GuardToken>) {
    wait_until(|| token.upgrade().inspect(|token| token.mark_used()).is_none());
}

/// Occupies a blocking thread of `runtime` until the returned sender is dropped.
fn occupy_blocking_thread(runtime: &Runtime) -> mpsc::SyncSender<()> {
    let (sender, receiver) = mpsc::sync_channel(0);
    runtime.spawn_blocking(move || receiver.iter().count());
    sender.send(()).unwrap();
    sender
}

#[test]
fn runtime_drop_waits_for_the_last_token() {
    for runtime in build_runtimes() {
        let [first, last] = [(); 2].map(|()| GuardToken::acquire(runtime.handle()));
        first.release();
        first.release();
        drop(first);
        assert_blocks_until(|| drop(runtime), || last.release());
    }
}

#[test]
fn runtime_drop_waits_if_the_guard_task_is_still_queued() {
    for runtime in build_runtimes() {
        let blocker = occupy_blocking_thread(&runtime);
        let token = GuardToken::acquire(runtime.handle());
        let handle = runtime.handle().clone();
        let dropper = thread::spawn(|| drop(runtime));
        wait_until(|| handle.spawn(std::future::pending::<()>()).is_finished());
        drop(blocker);
        assert_blocks_until(|| dropper.join().unwrap(), || drop(token));
    }
}

#[test]
fn token_holds_only_its_own_runtime() {
    let [runtime, other] = build_runtimes();
    let token = other.block_on(async { GuardToken::acquire(runtime.handle()) });
    drop(other);
    assert_blocks_until(|| drop(runtime), || drop(token));
}

#[test]
fn racing_tokens_each_stop_the_paused_clock() {
    let runtime = build_paused_runtime();
    let barrier = Arc::new(Barrier::new(4));
    let threads = [(); 4].map(|()| {
        let (handle, barrier) = (runtime.handle().clone(), barrier.clone());
        thread::spawn(move || {
            let _context = handle.enter();
            barrier.wait();
            for _ in 0..200 {
                let _token = GuardToken::acquire(&handle);
                let start_time = tokio::time::Instant::now();
                thread::sleep(Duration::from_micros(50));
                // The driver may complete one advance that began before `acquire`.
                assert!(start_time.elapsed() <= Duration::from_millis(1));
            }
        })
    });
    runtime.block_on(async {
        while !threads.iter().all(thread::JoinHandle::is_finished) {
            tokio::time::sleep(Duration::from_millis(1)).await;
        }
    });
    threads.into_iter().for_each(|thread| thread.join().unwrap());
}

#[test]
fn paused_clock_advances_only_after_release() {
    let runtime = build_paused_runtime();
    let token = GuardToken::acquire(runtime.handle());
    let sleep = move || runtime.block_on(async { tokio::time::sleep(TEST_TIMEOUT * 2).await });
    assert_blocks_until(sleep, || token.release());
}

#[test]
fn blocking_tasks_run_beside_a_token_with_one_blocking_thread() {
    for runtime in build_runtimes() {
        let token = GuardToken::acquire(runtime.handle());
        for _ in 0..5 {
            let task = runtime.spawn_blocking(|| ());
            wait_until(|| task.is_finished());
        }
        assert_blocks_until(|| drop(runtime), || drop(token));
    }
}

#[cfg(unix)]
#[test]
fn runtime_drop_returns_while_a_holder_awaits_a_blocking_task() {
    for runtime in (0..20).flat_map(|_| build_runtimes()) {
        let token = GuardToken::acquire(runtime.handle());
        runtime.block_on(runtime.spawn_blocking(|| ())).unwrap();
        let task = runtime.spawn_blocking(|| ());
        let dropper = thread::spawn(|| drop(runtime));
        wait_until(|| task.is_finished());
        drop(token);
        wait_until(|| dropper.is_finished());
    }
}

#[test]
fn shutdown_timeout_returns_while_a_token_exists() {
    for runtime in build_runtimes() {
        let _token = GuardToken::acquire(runtime.handle());
        let thread = thread::spawn(|| runtime.shutdown_timeout(Duration::from_millis(20)));
        wait_until(|| thread.is_finished());
    }
}

#[test]
fn idle_blocking_threads_exit_beside_a_token() {
    let exit_count = Arc::new(AtomicUsize::new(0));
    let counter = exit_count.clone();
    let runtime = Builder::new_current_thread()
        .thread_keep_alive(Duration::from_millis(200))
        .on_thread_stop(move || _ = counter.fetch_add(1, SeqCst))
        .build()
        .unwrap();
    let blockers = [(); 16].map(|()| occupy_blocking_thread(&runtime));
    let _token = GuardToken::acquire(runtime.handle());
    drop(blockers);
    wait_until(|| exit_count.load(SeqCst) >= 16);
}

#[test]
fn owner_lingers_until_the_guard_task_finds_it_unused() {
    for runtime in build_runtimes() {
        let blocker = occupy_blocking_thread(&runtime);
        let token = acquire_lingering(runtime.handle());
        assert_eq!(token.strong_count(), 1);
        drop(blocker);
        wait_until(|| token.strong_count() == 0);
    }
    let runtime = Runtime::new().unwrap();
    let token = acquire_lingering(runtime.handle());
    wait_until(|| token.strong_count() == 0);
}

#[test]
fn mark_used_extends_the_linger() {
    let runtime = Runtime::new().unwrap();
    // Retried, because the linger correctly ends if this thread is descheduled for a tick.
    wait_until(|| {
        let token = acquire_lingering(runtime.handle());
        (0..200).all(|_| {
            thread::sleep(Duration::from_millis(1));
            token.upgrade().inspect(|token| token.mark_used()).is_some()
        })
    });
}

#[test]
fn owner_does_not_linger_under_a_paused_clock() {
    let runtime = build_paused_runtime();
    assert_eq!(acquire_lingering(runtime.handle()).strong_count(), 0);
}

#[test]
fn pause_and_shutdown_end_the_linger_of_a_used_token() {
    let runtime = Builder::new_current_thread().enable_time().build().unwrap();
    let token = acquire_lingering(runtime.handle());
    runtime.block_on(async { tokio::time::pause() });
    use_until_dropped(&token);

    let runtime = Runtime::new().unwrap();
    let token = acquire_lingering(runtime.handle());
    let dropper = thread::spawn(|| drop(runtime));
    use_until_dropped(&token);
    dropper.join().unwrap();
}

#[test]
fn owner_drop_may_acquire_a_token_and_panic() {
    struct Owner(Handle);
    impl Drop for Owner {
        fn drop(&mut self) {
            drop(GuardToken::acquire(&self.0));
            panic!("expected panic in Owner::drop");
        }
    }
    let [runtime, _] = build_runtimes();
    let blocker = occupy_blocking_thread(&runtime);
    let token = GuardToken::acquire(runtime.handle());
    let owner = Arc::new(Owner(runtime.handle().clone()));
    let weak_owner = Arc::downgrade(&owner);
    token.linger(owner);
    drop(blocker);
    wait_until(|| weak_owner.strong_count() == 0);
    assert_blocks_until(|| drop(runtime), || drop(token));
}

#[test]
fn dropped_runtime_is_freed_and_accepts_tokens() {
    for mut builder in create_builders() {
        let resource = Arc::new(());
        let captured = resource.clone();
        let runtime = builder.on_thread_start(move || drop(captured.clone())).build().unwrap();
        let handle = runtime.handle().clone();
        let released = GuardToken::acquire(&handle);
        acquire_lingering(&handle);
        runtime.block_on(runtime.spawn_blocking(|| ())).unwrap();
        released.release();
        drop((builder, runtime));
        assert_eq!(acquire_lingering(&handle).strong_count(), 0);
        drop(handle);
        wait_until(|| Arc::strong_count(&resource) == 1);
    }
}

#[cfg(target_pointer_width = "64")]
#[test]
fn acquire_returns_if_tokio_cannot_spawn_a_thread() {
    let runtime = Builder::new_current_thread().thread_stack_size(1 << 60).build().unwrap();
    assert_eq!(acquire_lingering(runtime.handle()).strong_count(), 0);
}

#[test]
fn token_works_in_a_thread_local_destructor() {
    struct AcquireOnDrop(Handle, mpsc::Sender<Arc<GuardToken>>);
    impl Drop for AcquireOnDrop {
        fn drop(&mut self) {
            assert!(!is_clock_paused());
            let token = Arc::new(GuardToken::acquire(&self.0));
            token.linger(token.clone());
            self.1.send(token).unwrap();
        }
    }
    thread_local!(static VALUE: RefCell<Option<AcquireOnDrop>> = const { RefCell::new(None) });

    let (runtime, (sender, receiver)) = (build_paused_runtime(), mpsc::channel());
    let handle = runtime.handle().clone();
    thread::spawn(move || {
        VALUE.set(Some(AcquireOnDrop(handle.clone(), sender)));
        // tokio's context is initialized last, so that it is destroyed first.
        drop(handle.enter());
    });
    let token = receiver.recv_timeout(TEST_TIMEOUT).unwrap();
    assert_blocks_until(|| drop(runtime), || drop(token));
}

#[test]
fn only_a_paused_current_runtime_is_reported_as_paused() {
    assert!(build_paused_runtime().block_on(async { is_clock_paused() }));
    assert!(!is_clock_paused());
    for runtime in build_runtimes() {
        assert!(!runtime.block_on(async { (0..1000).any(|_| is_clock_paused()) }));
    }
}
