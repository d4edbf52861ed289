//! `WorkerLocal`: per-thread values.

mod common;

use std::rc::Rc;

use common::*;
use offramp::*;

/// Builds a local whose value is not `Send`, and records which thread builds and drops it.
fn build_recording_local(event_log: &EventLog<String>) -> WorkerLocal<(Rc<()>, OnDrop, u32), ()> {
    let event_log = event_log.clone();
    WorkerLocal::new(move || {
        event_log.push(format!("built on {}", get_thread_name()));
        let event_log = event_log.clone();
        Ok((
            Rc::new(()),
            run_on_drop(move || event_log.push(format!("dropped on {}", get_thread_name()))),
            0,
        ))
    })
}

fn increment_use_count(local: &WorkerLocal<(Rc<()>, OnDrop, u32), ()>) -> u32 {
    let increment = |value: &mut (_, _, u32)| {
        value.2 += 1;
        value.2
    };
    local.with(increment).unwrap()
}

#[test]
fn each_thread_builds_its_own_value_and_drops_it_on_exit() {
    let (pool, event_log) = (bounded_builder(2, 9).name("p").build().unwrap(), EventLog::new());
    let local = build_recording_local(&event_log);
    for local in [local.clone(), local.clone()] {
        assert_eq!(
            block_on(
                pool.submit(move || [increment_use_count(&local), increment_use_count(&local)])
            )
            .unwrap(),
            [1, 2]
        );
    }
    pool.reconfigure(|config| (config.core_threads, config.max_threads) = (1, 1)).unwrap();
    wait_until_eq(|| event_log.get().len(), 3);
    block_on(pool.shutdown());
    let mut events = event_log.get();
    events.sort();
    assert_eq!(events, ["built on p-1", "built on p-2", "dropped on p-1", "dropped on p-2"]);
}

#[test]
fn reset_and_a_panic_each_drop_the_value() {
    let event_log = EventLog::new();
    let local = build_recording_local(&event_log);
    let cases: [&dyn Fn(); 3] =
        [&|| local.reset(), &|| local.with(|_| local.reset()).unwrap(), &|| {
            drop(std::panic::catch_unwind(std::panic::AssertUnwindSafe(|| {
                local.with(|_| panic!())
            })))
        }];
    for (round, case) in cases.into_iter().enumerate() {
        assert_eq!([increment_use_count(&local), increment_use_count(&local)], [1, 2]);
        case();
        assert_eq!(event_log.count_matching(&["dropped on"]), round + 1);
    }
}

#[test]
fn reset_affects_only_the_calling_thread() {
    let local = build_recording_local(&EventLog::new());
    increment_use_count(&local);
    std::thread::scope(|scope| _ = scope.spawn(|| local.reset()));
    assert_eq!(increment_use_count(&local), 2);
}

#[test]
fn unowned_value_is_dropped_at_the_next_use_of_any_local() {
    let event_log = EventLog::new();
    increment_use_count(&build_recording_local(&event_log));
    assert_eq!(event_log.count_matching(&["dropped on"]), 0);
    WorkerLocal::new(|| Ok::<_, ()>(())).with(|()| ()).unwrap();
    assert_eq!(event_log.count_matching(&["dropped on"]), 1);
}

#[test]
fn failed_init_is_returned_and_retried() {
    let attempt_count = Counter::default();
    let local = WorkerLocal::new(move || {
        Some(attempt_count.increment()).filter(|&attempt_count| attempt_count > 0).ok_or("not yet")
    });
    assert_eq!([(); 3].map(|()| local.with(|value| *value)), [Err("not yet"), Ok(1), Ok(1)]);
}

#[test]
#[should_panic(expected = "`WorkerLocal::with` cannot be re-entered")]
fn different_locals_nest_but_the_same_one_does_not() {
    let [a, b] = [1, 2].map(|n| WorkerLocal::new(move || Ok::<_, ()>(n)));
    assert_eq!(a.with(|a| b.with(|b| *a + *b)), Ok(Ok(3)));
    let _ = a.with(|_| a.with(|_| ()));
}

#[test]
fn value_drop_that_panics_or_uses_a_local_is_isolated() {
    let (pool, inner) = (build_fixed_pool(1), WorkerLocal::new(|| Ok::<_, ()>(5)));
    let seen = EventLog::new();
    let event_log = seen.clone();
    let local = WorkerLocal::new(move || {
        let (inner, event_log) = (inner.clone(), event_log.clone());
        Ok::<_, ()>(run_on_drop(move || panic!("{:?}", event_log.push(inner.with(|n| *n)))))
    });
    let on_worker = local.clone();
    block_on(pool.submit(move || on_worker.with(|_| ()))).unwrap().unwrap();
    block_on(pool.shutdown());
    std::thread::spawn(move || local.with(|_| ())).join().unwrap().unwrap();
    assert_eq!(seen.get(), [Ok(5), Ok(5)]);
}

#[test]
fn joined_child_can_use_the_local_that_its_parent_is_using() {
    let (pool, local) = (build_fixed_pool(1), WorkerLocal::new(|| Ok::<_, ()>(0)));
    let inner = pool.clone();
    let parent = pool.submit(move || {
        let child_local = local.clone();
        let child = move || child_local.with(|value| std::mem::replace(value, 2));
        let child_result = local.with(|value| {
            *value = 1;
            inner.submit(child).blocking_join().unwrap()
        });
        (child_result, local.with(|value| *value))
    });
    assert_eq!(block_on(parent).unwrap(), (Ok(Ok(0)), Ok(1)));
}
