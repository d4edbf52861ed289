//! `invoke_all`, `invoke_any`, `map` and the `Executor` trait.

mod common;

use std::sync::{Arc, Mutex};
use std::task::Waker;

use common::*;
use futures::{FutureExt, StreamExt, stream};
use offramp::*;
use tokio_test::{assert_pending, task};

type BoxedTask<T> = Box<dyn FnOnce() -> T + Send>;

fn map_error_kinds<T>(results: Vec<Result<T, Error>>) -> Vec<Result<T, ErrorKind>> {
    results.into_iter().map(|result| result.map_err(|error| error.kind())).collect()
}

#[test]
fn invoke_all_returns_every_result_in_order_under_every_policy() {
    for policy in
        [Rejection::Abort, Rejection::Discard, Rejection::DiscardOldest, Rejection::CallerRuns]
    {
        let pool = bounded_builder(3, 0).rejection(policy).max_waiting(0).build().unwrap();
        let results =
            block_on(pool.invoke_all((0..3000).map(|n| move || if n == 7 { panic!() } else { n })));
        let expected: Vec<_> =
            (0..3000).map(|n| if n == 7 { Err(ErrorKind::Panicked) } else { Ok(n) }).collect();
        assert_eq!(map_error_kinds(results), expected);
        assert!(block_on(pool.invoke_all(Vec::<BoxedTask<()>>::new())).is_empty());
    }
}

#[test]
fn batch_starts_at_its_first_poll_takes_only_a_window_and_aborts_it_when_dropped() {
    let ((pool, _latch), taken_count) =
        (build_blocked_pool(bounded_builder(2, 4)), Counter::default());
    let drop_count = Counter::default();
    let mut batch = task::spawn(pool.invoke_all(
        (0..100_000).map(|_| (taken_count.increment(), drop_count.never_run_task()).1),
    ));
    assert_eq!(taken_count.get(), 0);
    assert_pending!(batch.poll());
    assert!((2..=1100).contains(&taken_count.get()));
    drop(batch);
    assert_eq!(
        (drop_count.get(), pool.stats().cancelled as usize),
        (taken_count.get(), taken_count.get())
    );
}

#[test]
fn blocked_item_delays_no_other_item() {
    let (pool, (sender, receiver)) = (build_fixed_pool(2), std::sync::mpsc::channel());
    let mut tasks: Vec<BoxedTask<()>> = vec![Box::new(move || receiver.recv().unwrap())];
    tasks.extend((0..5000).map(|_| Box::new(|| ()) as BoxedTask<()>));
    tasks.push(Box::new(move || sender.send(()).unwrap()));
    assert_eq!(block_on(pool.invoke_all(tasks)).iter().flatten().count(), 5002);
}

#[tokio::test(start_paused = true)]
async fn timeout_distinguishes_finished_running_and_unstarted_tasks() {
    let (pool, latch) = (build_fixed_pool(1), Latch::new());
    let tasks = |should_block: fn(u32) -> bool| {
        let latch = latch.make_task();
        (0..2000).map(move |n| {
            let latch = latch.clone();
            move || Err::<(), _>((should_block(n).then(latch), n).1)
        })
    };
    let all = tokio::spawn(pool.invoke_all(tasks(|n| n == 1)).timeout(HOUR));
    let any = tokio::spawn(pool.invoke_any(tasks(|_| false)).timeout(HOUR));
    tokio::task::yield_now().await;
    latch.wait_for_waiters(1);
    tokio::time::advance(2 * HOUR).await;
    let results = map_error_kinds(all.await.unwrap());
    assert_eq!(results[..2], [Ok(Err(0)), Err(ErrorKind::TimedOut)]);
    assert_eq!(results[2..], [Err(ErrorKind::Expired); 1998]);
    let failures = any.await.unwrap().unwrap_err().into_errors();
    assert!(
        !failures.is_empty()
            && failures
                .iter()
                .all(|f| matches!(f, Failure::Pool(e) if e.kind() == ErrorKind::Expired))
    );
    assert_eq!(pool.stats().queued, 0);
}

#[tokio::test]
async fn timeout_ends_a_batch_with_infinite_input() {
    let infinite_tasks = std::iter::repeat(|| Err::<(), ()>(()));
    assert!(build_fixed_pool(1).invoke_any(infinite_tasks).timeout(millis(20)).await.is_err());
}

#[test]
fn invoke_any_returns_the_first_success_and_aborts_the_rest() {
    let pool = build_fixed_pool(3);
    let task = |n| move || if n == 2 { Ok(n) } else { current::sleep(HOUR).map(|()| n) };
    assert_eq!(block_on(pool.invoke_any((0..).map(task))).unwrap(), 2);
    block_on(pool.shutdown());
    assert!(assert_quiescent(&pool).cancelled > 0);
}

/// Stores its jobs until the test runs them.
#[derive(Default)]
struct ManualExecutor(Mutex<Vec<Option<Job>>>);

impl ManualExecutor {
    fn run(&self, order: [usize; 3]) {
        order.into_iter().for_each(|job| self.0.lock().unwrap()[job].take().unwrap().run());
    }
}

impl Executor for ManualExecutor {
    fn execute_job(&self, job: Job) {
        self.0.lock().unwrap().push(Some(job));
    }
}

const ORDERS: [[usize; 3]; 6] = [[0, 1, 2], [0, 2, 1], [1, 0, 2], [1, 2, 0], [2, 0, 1], [2, 1, 0]];

fn make_three_successes() -> impl Iterator<Item = impl FnOnce() -> Result<usize, ()>> {
    (0..3).map(|n| move || Ok(n))
}

#[test]
fn invoke_any_returns_the_earliest_success_that_completed_while_it_read_input() {
    for order in ORDERS {
        let executor = ManualExecutor::default();
        let run_jobs = std::iter::from_fn(|| {
            executor.run(order);
            None
        });
        let first = block_on(executor.invoke_any(make_three_successes().chain(run_jobs)));
        assert_eq!(first.unwrap(), order[0], "{order:?}");
    }
}

#[tokio::test(start_paused = true)]
async fn invoke_any_returns_the_earliest_success_when_polled_late() {
    for (order, poll_delay) in
        ORDERS.into_iter().flat_map(|order| [(order, millis(1)), (order, 2 * HOUR)])
    {
        let executor = ManualExecutor::default();
        let mut batch = task::spawn(executor.invoke_any(make_three_successes()).timeout(HOUR));
        assert_pending!(batch.poll());
        executor.run(order);
        tokio::time::advance(poll_delay).await;
        assert_eq!(batch.await.unwrap(), order[0], "{order:?}, poll delay {poll_delay:?}");
    }
}

#[test]
fn invoke_any_on_one_thread_returns_the_first_success_in_input_order() {
    let pool = build_fixed_pool(1);
    for first in 0..200 {
        let tasks = (0..).map(|n| move || if n < first { Err(()) } else { Ok(n) });
        assert_eq!(block_on(pool.invoke_any(tasks)).unwrap(), first);
    }
}

#[test]
fn invoke_any_without_a_success_returns_every_failure_in_order() {
    let pool = build_fixed_pool(3);
    let failed = block_on(
        pool.invoke_any((0..2000).map(|n| move || if n == 1 { panic!() } else { Err::<(), _>(n) })),
    )
    .unwrap_err();
    assert_eq!(failed.to_string(), "no task of 2000 succeeded; the first failed with: 0");
    for (index, failure) in failed.into_errors().into_iter().enumerate() {
        assert!(
            matches!(failure, Failure::Task(n) if n == index)
                || index == 1 && matches!(failure, Failure::Pool(_))
        );
    }
    assert!(
        block_on(pool.invoke_any(Vec::<BoxedTask<Result<(), ()>>>::new()))
            .unwrap_err()
            .into_errors()
            .is_empty()
    );
}

#[test]
fn batches_on_a_closed_pool_fail_every_task_and_end() {
    let pool = build_fixed_pool(1);
    pool.close();
    assert_eq!(
        map_error_kinds(block_on(pool.invoke_all([|| (); 3]))),
        [Err(ErrorKind::ShutDown); 3]
    );
    assert_eq!(block_on(pool.invoke_any([|| Ok::<(), ()>(()); 3])).unwrap_err().errors().len(), 3);
    assert!(block_on(pool.invoke_any(std::iter::repeat(|| Ok::<(), ()>(())))).is_err());
}

#[test]
fn map_keeps_input_order_and_accepts_infinite_input() {
    let pool = bounded_builder(3, 0).build().unwrap();
    let doubled = pool.map(stream::iter(0..), |n| n * 2).take(2000).map(Result::unwrap);
    assert_eq!(
        block_on(doubled.collect::<Vec<u32>>()),
        (0..2000).map(|n| n * 2).collect::<Vec<_>>()
    );
}

#[test]
fn map_holds_only_its_window_in_flight_or_unread() {
    for (window, expected) in [(None, 6), (Some(0), 1), (Some(40), 40)] {
        let (pool, taken_count) = (build_fixed_pool(3), Counter::default());
        let map = pool.map(stream::repeat_with(|| taken_count.increment()), |n| n);
        let mut map = if let Some(window) = window { map.window(window) } else { map };
        for read in 0..100 {
            assert_eq!(block_on(map.next()).unwrap().unwrap(), read);
            assert!(taken_count.get() <= read + expected);
        }
        drop(map);
        let ((pool, _latch), before) =
            (build_blocked_pool(bounded_builder(3, 0)), taken_count.get());
        let map = pool
            .map(stream::repeat_with(|| taken_count.increment()), |n| n)
            .window(window.unwrap_or(6));
        assert_pending!(task::spawn(map).poll_next());
        assert_eq!(taken_count.get() - before, expected);
    }
}

#[test]
fn unordered_map_yields_past_a_slow_item() {
    let (pool, latch) = (build_fixed_pool(2), Latch::new());
    let should_block = latch.make_task();
    let mut map = pool
        .map(stream::iter(0..50), move |n| ((n == 0).then(&should_block), n).1)
        .unordered()
        .map(Result::unwrap);
    assert_eq!(block_on(map.by_ref().take(49).fold(0, async |sum, n| sum + n)), 49 * 25);
    latch.release();
    assert_eq!(block_on(map.collect::<Vec<_>>()), [0]);
}

#[test]
fn map_yields_results_while_its_input_is_pending() {
    let (pool, (sender, receiver)) = (build_fixed_pool(2), futures::channel::mpsc::unbounded());
    let mut map = pool.map(receiver, |n: u32| n + 1);
    for n in 0..20 {
        sender.unbounded_send(n).unwrap();
        assert_eq!(block_on(map.next()).unwrap().unwrap(), n + 1);
    }
    drop(sender);
    assert!(block_on(map.next()).is_none());
}

#[test]
fn shutdown_ends_a_map_with_one_error_last() {
    for (unordered, use_shutdown_now) in
        [(false, false), (false, true), (true, false), (true, true)]
    {
        let pool = build_fixed_pool(2);
        // Otherwise the first item is a new thread's first task, and might start after later ones.
        pool.prestart_core_threads().unwrap();
        let map = pool.map(stream::iter(0..), |n: usize| n).window(8);
        let mut map = if unordered { map.unordered() } else { map };
        let mut results = block_on(map.by_ref().take(20).collect::<Vec<_>>());
        if use_shutdown_now {
            drop(pool.shutdown_now())
        } else {
            pool.close()
        }
        results.extend(block_on(map.collect::<Vec<_>>()));
        let mut results = map_error_kinds(results);
        assert_eq!(results.pop(), Some(Err(ErrorKind::ShutDown)));
        results.sort_by_key(|result| result.unwrap());
        assert_eq!(results, (0..results.len()).map(Ok).collect::<Vec<_>>());
    }
}

#[test]
fn unordered_map_ends_with_an_error_if_only_an_early_item_never_started() {
    let latch = Latch::new();
    let should_block = latch.make_task();
    let block_first_worker = move || _ = get_thread_name().ends_with("-1").then(&should_block);
    let pool = bounded_builder(2, 9).on_thread_start(block_first_worker).build().unwrap();
    let mut map = pool.map(stream::iter(0..3), |n: u32| n).unordered();
    let mut results = map_error_kinds(block_on(map.by_ref().take(2).collect()));
    results.sort_by_key(|result| result.unwrap());
    assert_eq!(results, [Ok(1), Ok(2)]);
    assert_eq!(pool.shutdown_now().len(), 1);
    assert_eq!(map_error_kinds(block_on(map.collect())), [Err(ErrorKind::ShutDown)]);
}

#[test]
fn ordered_map_keeps_item_indices_when_only_some_jobs_run() {
    let (pool, _latch) = build_blocked_pool_with(9, Rejection::Abort);
    let mut map = task::spawn(pool.map(stream::iter(0..), |n: u32| n).window(4));
    assert_pending!(map.poll_next());
    pool.shutdown_now().into_iter().nth(1).unwrap().run();
    let shut_down = Err(ErrorKind::ShutDown);
    assert_eq!(map_error_kinds(block_on(map.collect())), [shut_down, Ok(1), shut_down]);
}

struct InlineExecutor;

impl Executor for InlineExecutor {
    fn execute_job(&self, job: Job) {
        job.run();
    }
}

#[test]
fn every_executor_supports_submit_and_batches() {
    let pool = bounded_builder(1, 0).build().unwrap();
    for executor in [&InlineExecutor as &dyn Executor, &pool] {
        assert_eq!(block_on(executor.submit(|| 1)).unwrap(), 1);
        assert_eq!(
            map_error_kinds(block_on(executor.invoke_all((0..3).map(|n| move || n)))),
            [Ok(0), Ok(1), Ok(2)]
        );
        assert_eq!(
            block_on(executor.invoke_any((0..).map(|n| move || if n < 2 {
                Err(())
            } else {
                Ok(n)
            })))
            .unwrap(),
            2
        );
    }
    let run_count = Counter::default();
    let count = run_count.make_task();
    block_on(InlineExecutor.invoke_any(std::iter::repeat(move || {
        count();
        Ok::<_, ()>(())
    })))
    .unwrap();
    assert_eq!(run_count.get(), 1);
}

#[test]
fn references_and_smart_pointers_are_executors() {
    fn assert_delegates(executor: impl Executor) {
        assert_eq!(executor.parallelism(), 3);
        assert_eq!(block_on(ExecutorExt::submit(&executor, || 1)).unwrap(), 1);
    }
    let pool = build_fixed_pool(3);
    assert_delegates(&pool as &dyn Executor);
    assert_delegates(Box::new(pool.clone()) as Box<dyn Executor>);
    assert_delegates(Arc::new(pool) as Arc<dyn Executor>);
}

#[tokio::test]
async fn batch_timeout_names_the_pool_behind_an_executor() {
    let (pool, _latch) = build_blocked_pool(bounded_builder(1, 0).name("images"));
    for executor in [&pool.limited(1) as &dyn Executor, &Arc::new(pool.clone())] {
        let results = executor.invoke_all([|| ()]).timeout(millis(1)).await;
        assert_contains(results[0].as_ref().unwrap_err(), &["images"]);
    }
}

#[test]
fn batch_window_defaults_to_max_threads_plus_half_the_queue_bound() {
    for (queue, window, expected) in [
        (Queue::Handoff, None, 2),
        (Queue::Bounded(64), None, 34),
        (Queue::Bounded(5000), None, 514),
        (Queue::Unbounded, None, 514),
        (Queue::Bounded(64), Some(5), 5),
        (Queue::Bounded(64), Some(100), 100),
        (Queue::Bounded(64), Some(0), 1),
    ] {
        let (pool, _latch) = build_blocked_pool(ThreadPool::builder().threads(2).queue(queue));
        let make_tasks = || (0..2000).map(|_| || Ok::<(), ()>(()));
        let (mut all, mut any) = (pool.invoke_all(make_tasks()), pool.invoke_any(make_tasks()));
        if let Some(window) = window {
            (all, any) = (all.window(window), any.window(window));
        }
        for mut batch in [all.map(drop).boxed(), any.map(drop).boxed()] {
            // A batch may fill its window over several polls.
            (0..100).for_each(|_| assert_pending_with(&mut batch, Waker::noop()));
            assert_eq!(
                pool.stats().queued + pool.stats().waiting,
                expected,
                "{queue:?}, {window:?}"
            );
        }
    }
}

#[test]
fn pool_queue_timeout_does_not_apply_to_batch_items() {
    let (pool, latch) = build_blocked_pool(bounded_builder(1, 9));
    pool.reconfigure(|config| config.queue_timeout = Some(millis(1))).unwrap();
    let mut batches = task::spawn(futures::future::join3(
        pool.invoke_all([|| 1]),
        pool.invoke_any([|| Ok::<_, ()>(2)]),
        pool.map(stream::iter([3]), |n| n).collect::<Vec<_>>(),
    ));
    assert_pending!(batches.poll());
    assert_fails(pool.submit(|| ()), ErrorKind::Expired);
    latch.release();
    let (all, any, mapped) = block_on(batches);
    assert_eq!(
        (map_error_kinds(all), any.unwrap(), map_error_kinds(mapped)),
        (vec![Ok(1)], 2, vec![Ok(3)])
    );
}

#[tokio::test(start_paused = true)]
async fn value_returned_after_the_timeout_cancelled_a_task_is_not_a_result() {
    const TASK_COUNT: usize = 8;
    for _ in 0..50 {
        let (pool, start_count) = (build_fixed_pool(2 * TASK_COUNT), Counter::default());
        let count_start = start_count.make_task();
        let task = move || {
            count_start();
            Ok::<_, ()>(current::sleep(HOUR))
        };
        let mut all =
            task::spawn(pool.invoke_all(vec![task.clone(); TASK_COUNT]).timeout(millis(60_000)));
        let mut any = task::spawn(pool.invoke_any(vec![task; TASK_COUNT]).timeout(millis(60_000)));
        assert!(all.poll().is_pending() && any.poll().is_pending());
        wait_until_eq(|| start_count.get(), 2 * TASK_COUNT);
        tokio::time::advance(HOUR).await;
        let failures = any.await.unwrap_err().into_errors();
        assert_eq!(failures.len(), TASK_COUNT);
        for failure in failures {
            assert!(
                matches!(&failure, Failure::Pool(error) if error.kind() == ErrorKind::TimedOut)
            );
        }
        let results = all.await;
        assert_contains(results[0].as_ref().unwrap_err(), &["batch timeout", "60s"]);
        assert_eq!(map_error_kinds(results), [Err(ErrorKind::TimedOut); TASK_COUNT]);
    }
}

#[tokio::test]
async fn batch_on_an_inline_executor_submits_nothing_after_its_deadline() {
    let run_count = Counter::default();
    let make_tasks = || {
        let count_run = run_count.make_task();
        let task = move || {
            count_run();
            std::thread::sleep(millis(250));
            Err::<(), ()>(())
        };
        vec![task; 3]
    };
    let results = InlineExecutor.invoke_all(make_tasks()).timeout(millis(200)).await;
    assert_eq!(map_error_kinds(results)[1..], [Err(ErrorKind::Expired); 2]);
    assert!(InlineExecutor.invoke_any(make_tasks()).timeout(millis(200)).await.is_err());
    assert!(run_count.get() <= 2, "{} tasks ran", run_count.get());
}
