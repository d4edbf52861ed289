//! Reports to the `metrics` crate. Without that feature, `Metrics::record` is empty.

use crate::stats::{Outcome, TaskReport};

#[derive(Clone, Copy)]
#[cfg_attr(not(feature = "metrics"), expect(dead_code))]
pub(super) enum Event {
    Submitted,
    /// A worker started a task. The flag is `false` for a task inside another.
    Started(bool),
    Finished(bool, Outcome, Option<TaskReport>),
    Shed,
    Slow,
    /// Only the gauges changed.
    Changed,
}

/// The gauges that the pool knows. `Metrics` counts the active threads itself.
#[cfg_attr(not(feature = "metrics"), expect(dead_code))]
pub(super) struct Gauges {
    pub(super) thread_count: usize,
    pub(super) admitted_count: usize,
    pub(super) waiting_count: usize,
    pub(super) pending_count: usize,
    pub(super) is_overloaded: bool,
}

#[cfg(not(feature = "metrics"))]
pub(super) struct Metrics;

#[cfg(not(feature = "metrics"))]
impl Metrics {
    pub(super) fn new(_pool: &str) -> Self {
        Self
    }

    #[inline]
    pub(super) fn record(&self, _event: Event, _read_gauges: impl Fn() -> Gauges) {}
}

#[cfg(feature = "metrics")]
pub(super) use enabled::Metrics;

#[cfg(feature = "metrics")]
mod enabled {
    use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
    use std::sync::{Arc, PoisonError, RwLock};
    use std::time::Duration;

    use metrics::{Counter, Gauge, Histogram, Key, Label, Level, Metadata, Unit};

    use super::{Event, Gauges};
    use crate::util::panic::{catch_and_log_panic, catch_panic};
    use crate::util::time::Timestamp;

    /// An exporter may remove an idle series, which disconnects its handle. So handles older than
    /// this are registered again before their next use.
    const MAX_HANDLE_AGE: Duration = Duration::from_millis(10);

    const GAUGES: [(&str, &str); 6] = [
        ("offramp_threads", "Worker threads."),
        ("offramp_active_threads", "Worker threads that are running a task."),
        ("offramp_queued_tasks", "Admitted tasks that have not started."),
        ("offramp_waiting_tasks", "Tasks and reservations in the wait queue or pending."),
        ("offramp_pending_tasks", "Tasks and reservations behind a concurrency limit."),
        ("offramp_overloaded", "1 while the pool sheds load."),
    ];
    const COUNTERS: [(&str, &str); 3] = [
        ("offramp_tasks_submitted_total", "Tasks submitted."),
        ("offramp_tasks_shed_total", "Tasks shed by queue delay."),
        ("offramp_tasks_slow_total", "Tasks reported to on_slow_task."),
    ];
    const HISTOGRAMS: [(&str, &str); 2] = [
        ("offramp_task_wait_seconds", "Time from a task's submission to its start."),
        ("offramp_task_run_seconds", "Run time of a task."),
    ];
    const OUTCOME_COUNTER: &str = "offramp_tasks_total";
    /// Indexed by `Outcome`.
    const OUTCOMES: [&str; 6] =
        ["completed", "panicked", "rejected", "discarded", "cancelled", "expired"];

    struct Series<G, C, H> {
        gauges: [G; 6],
        counters: [C; 3],
        outcomes: [C; 6],
        histograms: [H; 2],
    }

    type Keys = Series<Key, Key, Key>;
    type Handles = Series<Gauge, Counter, Histogram>;

    pub(crate) struct Metrics {
        keys: Keys,
        /// Handles are registered again only with the recorder that was current at `build`.
        recorder_address: usize,
        /// With the time of their registration. `None` if the recorder panicked.
        handles: RwLock<(Timestamp, Option<Arc<Handles>>)>,
        active_count: AtomicUsize,
        gauge_values: [AtomicUsize; 6],
    }

    fn get_recorder_address() -> usize {
        metrics::with_recorder(|recorder| std::ptr::from_ref(recorder).addr())
    }

    impl Keys {
        fn new(pool: &str) -> Self {
            let label = Label::new("pool", Arc::<str>::from(pool));
            let create_key =
                |(name, _): (&'static str, &str)| Key::from_parts(name, vec![label.clone()]);
            Self {
                gauges: GAUGES.map(create_key),
                counters: COUNTERS.map(create_key),
                outcomes: OUTCOMES.map(|outcome| {
                    Key::from_parts(
                        OUTCOME_COUNTER,
                        vec![label.clone(), Label::new("outcome", outcome)],
                    )
                }),
                histograms: HISTOGRAMS.map(create_key),
            }
        }

        fn register(&self) -> Arc<Handles> {
            static METADATA: Metadata<'_> = Metadata::new("offramp", Level::INFO, None);
            metrics::with_recorder(|recorder| {
                let register_counter = |key| {
                    let counter = recorder.register_counter(key, &METADATA);
                    // An update keeps a rarely used counter from being idle while the pool is active.
                    counter.increment(0);
                    counter
                };
                Arc::new(Handles {
                    gauges: self
                        .gauges
                        .each_ref()
                        .map(|key| recorder.register_gauge(key, &METADATA)),
                    counters: self.counters.each_ref().map(register_counter),
                    outcomes: self.outcomes.each_ref().map(register_counter),
                    histograms: self
                        .histograms
                        .each_ref()
                        .map(|key| recorder.register_histogram(key, &METADATA)),
                })
            })
        }
    }

    impl Metrics {
        pub(crate) fn new(pool: &str) -> Self {
            let keys = Keys::new(pool);
            let handles = catch_and_log_panic(pool, "the metrics recorder", || {
                GAUGES.into_iter().for_each(|(name, help)| metrics::describe_gauge!(name, help));
                COUNTERS
                    .into_iter()
                    .for_each(|(name, help)| metrics::describe_counter!(name, help));
                metrics::describe_counter!(OUTCOME_COUNTER, "Finished tasks, by outcome.");
                for (name, help) in HISTOGRAMS {
                    metrics::describe_histogram!(name, Unit::Seconds, help);
                }
                keys.register()
            });
            Self {
                keys,
                recorder_address: get_recorder_address(),
                handles: RwLock::new((Timestamp::now(), handles)),
                active_count: AtomicUsize::new(0),
                gauge_values: [usize::MAX; 6].map(AtomicUsize::new),
            }
        }

        pub(crate) fn record(&self, event: Event, read_gauges: impl Fn() -> Gauges) {
            match event {
                Event::Started(true) => _ = self.active_count.fetch_add(1, SeqCst),
                Event::Finished(true, ..) => _ = self.active_count.fetch_sub(1, SeqCst),
                _ => {}
            }
            catch_panic(|| {
                let (handles, is_new) = self.get_handles()?;
                match event {
                    Event::Submitted => handles.counters[0].increment(1),
                    Event::Shed => handles.counters[1].increment(1),
                    Event::Slow => handles.counters[2].increment(1),
                    Event::Finished(_, outcome, report) => {
                        handles.outcomes[outcome as usize].increment(1);
                        if let Some(report) = report {
                            handles.histograms[0].record(report.queued_for);
                            handles.histograms[1].record(report.ran_for);
                        }
                    }
                    Event::Started(_) | Event::Changed => {}
                }
                self.set_gauges(&handles, is_new, read_gauges);
                Some(())
            });
        }

        /// The flag is `true` if the handles have just been registered.
        fn get_handles(&self) -> Option<(Arc<Handles>, bool)> {
            let (time, handles) =
                self.handles.read().unwrap_or_else(PoisonError::into_inner).clone();
            let now = Timestamp::now();
            if now.duration_since(time) < MAX_HANDLE_AGE
                || get_recorder_address() != self.recorder_address
            {
                return Some((handles?, false));
            }
            // `handles` outlives the lock, so no recorder's destructor runs under it.
            let new_handles = self.keys.register();
            *self.handles.write().unwrap_or_else(PoisonError::into_inner) =
                (now, Some(new_handles.clone()));
            Some((new_handles, true))
        }

        /// Concurrent calls of `set` can land in any order, so each thread verifies its value after it.
        fn set_gauges(
            &self,
            handles: &Handles,
            should_set_all: bool,
            read_gauges: impl Fn() -> Gauges,
        ) {
            let read_values = || {
                let (gauges, active_count) = (read_gauges(), self.active_count.load(SeqCst));
                let queued_count = gauges.admitted_count.saturating_sub(active_count);
                let waiting_count = gauges.waiting_count + gauges.pending_count;
                let overloaded = usize::from(gauges.is_overloaded);
                [
                    gauges.thread_count,
                    active_count,
                    queued_count,
                    waiting_count,
                    gauges.pending_count,
                    overloaded,
                ]
            };
            let mut values = read_values();
            for (index, (gauge, last_value)) in
                handles.gauges.iter().zip(&self.gauge_values).enumerate()
            {
                let mut is_stale = should_set_all || last_value.load(SeqCst) != values[index];
                while is_stale {
                    let value = values[index];
                    last_value.store(value, SeqCst);
                    gauge.set(value as f64);
                    values = read_values();
                    is_stale = values[index] != value;
                }
            }
        }
    }
}
