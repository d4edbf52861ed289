//! `Config` and `ConfigUpdate` in each serde format, and the serialized statistics.

#![cfg(feature = "serde")]

use std::collections::BTreeMap;
use std::error::Error;
use std::sync::{Arc, Barrier, mpsc};
use std::time::Duration;

use offramp::{Builder, Config, ConfigUpdate, Growth, Queue, Rejection, ThreadPool};
use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use proptest::{option, sample};
use ron::ser::PrettyConfig;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use serde_json::json;

#[derive(Clone, Copy, Debug)]
enum Format {
    Json,
    Toml,
    Yaml,
    Ron,
    RonStructNames,
    MessagePackArray,
    MessagePackMap,
}

/// Each format, with the file in `fixtures/config-0.1` that offramp 0.1.0 wrote in it.
const FORMATS: [(Format, &str); 7] = [
    (Format::Json, "pools.json"),
    (Format::Toml, "pools.toml"),
    (Format::Yaml, "pools.yaml"),
    (Format::Ron, "pools.ron"),
    (Format::RonStructNames, "pools-struct-names.ron"),
    (Format::MessagePackArray, "pools-array.msgpack"),
    (Format::MessagePackMap, "pools-map.msgpack"),
];

impl Format {
    fn serialize(self, value: &impl Serialize) -> Result<Vec<u8>, Box<dyn Error>> {
        Ok(match self {
            Self::Json => serde_json::to_vec(value)?,
            Self::Toml => toml::to_string(value)?.into(),
            Self::Yaml => serde_saphyr::to_string(value)?.into(),
            Self::Ron => ron::to_string(value)?.into(),
            Self::RonStructNames => {
                ron::ser::to_string_pretty(value, PrettyConfig::new().struct_names(true))?.into()
            }
            Self::MessagePackArray => rmp_serde::to_vec(value)?,
            Self::MessagePackMap => rmp_serde::to_vec_named(value)?,
        })
    }

    fn deserialize<T: DeserializeOwned>(self, bytes: &[u8]) -> Result<T, Box<dyn Error>> {
        Ok(match self {
            Self::Json => serde_json::from_slice(bytes)?,
            Self::Toml => toml::from_slice(bytes)?,
            Self::Yaml => serde_saphyr::from_slice(bytes)?,
            Self::Ron | Self::RonStructNames => ron::de::from_bytes(bytes)?,
            Self::MessagePackArray | Self::MessagePackMap => rmp_serde::from_slice(bytes)?,
        })
    }

    fn round_trip<T: Serialize + DeserializeOwned>(self, value: &T) -> T {
        let result = self.serialize(value).and_then(|bytes| self.deserialize(&bytes));
        result.unwrap_or_else(|error| panic!("{self:?}: {error}"))
    }
}

fn parse_toml(text: &str) -> Config {
    toml::from_str(text).unwrap()
}

fn apply_toml(text: &str, mut config: Config) -> Config {
    toml::from_str::<ConfigUpdate>(text).unwrap().apply(&mut config);
    config
}

fn build_customized_config() -> Config {
    let mut config = Config::io();
    (config.core_threads, config.allow_core_timeout, config.max_waiting) = (3, true, 7);
    config.rejection = Rejection::WaitFor(Duration::from_millis(1500));
    config.queue_timeout = Some(Duration::MAX);
    config
}

fn generate_count() -> impl Strategy<Value = usize> {
    prop_oneof![0..200_usize, any::<usize>(), Just(usize::MAX)]
}

fn generate_duration() -> impl Strategy<Value = Duration> {
    let seconds = prop_oneof![0..200_u64, any::<u64>(), Just(u64::MAX)];
    let nanoseconds = prop_oneof![Just(0), 0..1_000_000_000_u32, Just(999_999_999)];
    (seconds, nanoseconds).prop_map(|(seconds, nanoseconds)| Duration::new(seconds, nanoseconds))
}

prop_compose! {
    fn generate_config()(
        counts in [generate_count(), generate_count(), generate_count()],
        keep_alive in generate_duration(),
        allow_core_timeout in any::<bool>(),
        queue in prop_oneof![
            Just(Queue::Handoff),
            Just(Queue::Unbounded),
            generate_count().prop_map(Queue::Bounded),
        ],
        growth in sample::select(&[Growth::Auto, Growth::QueueFirst, Growth::ThreadsFirst]),
        rejection in prop_oneof![
            sample::select(vec![
                Rejection::Abort,
                Rejection::Discard,
                Rejection::DiscardOldest,
                Rejection::CallerRuns,
                Rejection::Wait,
            ]),
            generate_duration().prop_map(Rejection::WaitFor),
        ],
        timeouts in [option::of(generate_duration()), option::of(generate_duration())],
    ) -> Config {
        let mut config = Config::single();
        [config.core_threads, config.max_threads, config.max_waiting] = counts;
        (config.keep_alive, config.allow_core_timeout) = (keep_alive, allow_core_timeout);
        (config.queue, config.growth, config.rejection) = (queue, growth, rejection);
        [config.queue_timeout, config.target_queue_delay] = timeouts;
        config
    }
}

proptest! {
    #![proptest_config(ProptestConfig {
        cases: 128,
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        ..ProptestConfig::default()
    })]

    #[test]
    fn config_round_trips_through_each_format(config in generate_config()) {
        for (format, _) in FORMATS {
            prop_assert_eq!(&format.round_trip(&config), &config, "{:?}", format);
        }
    }

    #[test]
    fn update_round_trips_through_each_format(
        config in generate_config(),
        field_mask in prop_oneof![1 => Just([false; 10]), 9 => any::<[bool; 10]>()],
    ) {
        let mut file = json!(config);
        let fields = file.as_object_mut().unwrap();
        fields.entry("target_queue_delay").or_insert(json!(null));
        let mut field_mask = field_mask.into_iter();
        fields.retain(|_, _| field_mask.next().unwrap());
        let update: ConfigUpdate = serde_json::from_value(file).unwrap();
        for (format, _) in FORMATS {
            prop_assert_eq!(&format.round_trip(&update), &update, "{:?}", format);
        }
    }

    #[test]
    fn postcard_returns_an_error(config in generate_config()) {
        let bytes = postcard::to_vec(&config).unwrap();
        prop_assert!(postcard::from_bytes::<Config>(&bytes).is_err());
        prop_assert!(postcard::from_bytes::<ConfigUpdate>(&bytes).is_err());
    }
}

#[test]
fn files_written_by_version_0_1_deserialize() {
    let mut extreme = Config::fixed(2);
    (extreme.keep_alive, extreme.max_waiting) = (Duration::new(u64::MAX, 1), usize::MAX);
    (extreme.growth, extreme.rejection) = (Growth::QueueFirst, Rejection::CallerRuns);
    extreme.queue_timeout = Some(Duration::ZERO);
    let expected = BTreeMap::from([
        ("cached".to_owned(), Config::cached()),
        ("customized".to_owned(), build_customized_config()),
        ("extreme".to_owned(), extreme),
    ]);
    for (format, file_name) in FORMATS {
        let bytes = std::fs::read(format!("tests/fixtures/config-0.1/{file_name}")).unwrap();
        let configs: BTreeMap<String, Config> = format.deserialize(&bytes).unwrap();
        assert_eq!(configs, expected, "{file_name}");
    }
}

#[test]
fn serialized_form_is_stable() {
    let mut config = build_customized_config();
    let mut expected = json!({
        "core_threads": 3, "max_threads": 512, "keep_alive": "10s", "allow_core_timeout": true,
        "queue": 1024, "growth": "threads_first", "rejection": { "wait_for": "1s 500ms" },
        "max_waiting": 7, "queue_timeout": "never",
    });
    assert_eq!(json!(config), expected);
    config.target_queue_delay = Some(Duration::from_millis(5));
    expected["target_queue_delay"] = json!("5ms");
    assert_eq!(json!(config), expected);
}

#[test]
fn zero_timeouts_deserialize_and_fail_validation() {
    for field in ["queue_timeout", "target_queue_delay"] {
        let error = Builder::from(parse_toml(&format!("{field} = '0s'"))).build().unwrap_err();
        assert_eq!(error.field(), field);
        assert!(error.to_string().contains(&format!("{field} is 0s")), "{error}");
        assert!(error.to_string().ends_with("increase it or unset it"), "{error}");
        Builder::from(parse_toml(&format!("{field} = '1ns'"))).build().unwrap();
    }
}

#[test]
fn missing_fields_take_their_defaults() {
    assert_eq!(parse_toml("core_threads = 99"), Config::fixed(99));
    assert_eq!(parse_toml("max_threads = 1\ngrowth = 'auto'"), Config::single());
    for (format, empty) in [(Format::Toml, ""), (Format::Yaml, "# comment\n"), (Format::Ron, "()")]
    {
        assert_eq!(format.deserialize::<Config>(empty.as_bytes()).unwrap(), Config::default());
    }
}

#[test]
fn max_threads_without_core_threads_or_growth_grows_threads_first() {
    for (text, expected) in [
        ("max_threads = 64\nqueue = 1000", Growth::ThreadsFirst),
        ("max_threads = 64\ncore_threads = 2", Growth::Auto),
        ("growth = 'auto'\nmax_threads = 64", Growth::Auto),
        ("max_threads = 64\ngrowth = 'queue_first'", Growth::QueueFirst),
        ("queue = 1000", Growth::Auto),
    ] {
        assert_eq!(parse_toml(text).growth, expected, "{text}");
    }
}

#[test]
fn max_threads_with_a_bounded_queue_runs_that_many_tasks_concurrently() {
    let pool = Builder::from(parse_toml("max_threads = 64\nqueue = 1000")).build().unwrap();
    let barrier = Arc::new(Barrier::new(64));
    let (sender, receiver) = mpsc::channel();
    for _ in 0..64 {
        let (barrier, sender) = (barrier.clone(), sender.clone());
        drop(pool.submit(move || sender.send(barrier.wait())));
    }
    receiver.recv_timeout(Duration::from_mins(1)).expect("64 tasks should reach the barrier");
}

#[test]
fn apply_changes_only_the_named_fields() {
    let mut expected = build_customized_config();
    expected.growth = Growth::Auto;
    assert_eq!(apply_toml("", expected.clone()), expected);

    let original = expected.clone();
    expected.max_threads = 8;
    assert_eq!(apply_toml("max_threads = 8", original.clone()), expected);
    expected.queue_timeout = None;
    assert_eq!(apply_toml("max_threads = 8\nqueue_timeout = 'none'", original), expected);
}

#[test]
fn apply_lowers_core_threads_only_to_a_max_that_is_named_alone() {
    for (text, expected) in [
        ("max_threads = 2", (2, 2)),
        ("max_threads = 9", (4, 9)),
        ("max_threads = 2\ncore_threads = 3", (3, 2)),
        ("core_threads = 9", (9, 4)),
    ] {
        let config = apply_toml(text, Config::fixed(4));
        assert_eq!((config.core_threads, config.max_threads), expected, "{text}");
    }
}

#[test]
fn every_value_can_be_a_string() {
    let variables = json!({
        "CORE_THREADS": "3", "MAX_THREADS": "512", "KEEP_ALIVE": "10s", "ALLOW_CORE_TIMEOUT": "true",
        "QUEUE": "bounded(1024)", "GROWTH": "threads_first", "REJECTION": "wait_for(1s 500ms)",
        "MAX_WAITING": "7", "QUEUE_TIMEOUT": "never", "TARGET_QUEUE_DELAY": "none",
    });
    assert_eq!(serde_json::from_value::<Config>(variables).unwrap(), build_customized_config());
}

#[test]
fn alternative_spellings_are_equivalent() {
    for spellings in [
        &["rejection = 'caller_runs'", "rejection = 'CallerRuns'", "Rejection = ' CALLER-RUNS '"][..],
        &["rejection.wait_for = '2s'", "rejection.WaitFor = '2000ms'"],
        &["rejection.wait_for = '2s'", "rejection = 'WaitFor ( 2 Seconds ) '"],
        &["queue = 100", "queue = '100'", "queue = { Bounded = 100 }", "queue = 'Bounded( 100 )'"],
        &["max_waiting = 2000", "max_waiting = 2000.0", "max_waiting = 2e3"],
        &["queue = 'handoff'", "queue = 'Hand-Off'", r#"QUEUE = "HANDOFF\r""#],
        &["keep_alive = '300s'", "keep-alive = '5M'", "keepAlive = ' 4m 60S'"],
        &["keep_alive = '1500ms'", "keep_alive = '1.5s'", "keep_alive = '1s500 MS'"],
        &["keep_alive = '5us'", "keep_alive = '5\u{b5}s'", "keep_alive = '5\u{3bc}s'"],
        &["allow_core_timeout = true", "allow_core_timeout = 'True'", "AllowCoreTimeout = true"],
    ] {
        let expected = parse_toml(spellings[0]);
        assert_ne!(expected, Config::default());
        for spelling in &spellings[1..] {
            assert_eq!(parse_toml(spelling), expected, "{spelling}");
        }
    }
}

#[test]
fn byte_order_mark_and_crlf_are_accepted() {
    let expected = parse_toml("max_threads = 3\nqueue = 'handoff'");
    for (format, text) in [
        (Format::Toml, "\u{feff}max_threads = 3\r\nqueue = 'handoff'\r\n"),
        (Format::Yaml, "\u{feff}max_threads: 3\r\nqueue: handoff\r\n"),
    ] {
        assert_eq!(format.deserialize::<Config>(text.as_bytes()).unwrap(), expected);
    }
}

#[test]
fn ron_accepts_rust_enum_syntax() {
    let text = r#"(queue: Bounded(5), growth: QueueFirst, rejection: WaitFor("1s"), queue_timeout: Never)"#;
    let expected = parse_toml(
        "queue = 5\ngrowth = 'queue_first'\nrejection = 'wait_for(1s)'\nqueue_timeout = 'never'",
    );
    assert_eq!(ron::from_str::<Config>(text).unwrap(), expected);
}

#[test]
fn errors_name_the_field_and_the_value() {
    for (input, expected) in [
        (json!({ "max_thread": 1 }), "unknown field `max_thread`"),
        (json!({ "max_threads": 1, "MaxThreads": 2 }), "duplicate field `max_threads`"),
        (json!({ "max_threads": -1 }), "max_threads is -1: expected a non-negative integer"),
        (json!({ "core_threads": 1.5 }), "core_threads is 1.5"),
        (json!({ "max_waiting": 1e17 }), "max_waiting is 1e17"),
        (json!({ "keep_alive": 30 }), "keep_alive is 30: expected a duration with its unit"),
        (json!({ "queue_timeout": "soon" }), r#"queue_timeout is "soon""#),
        (json!({ "queue": [1] }), "queue is a list"),
        (json!({ "queue": "bounded(1,000)" }), r#"queue is "bounded(1,000)""#),
        (json!({ "queue": "wait_for(1)" }), r#"queue is "wait_for(1)""#),
        (json!({ "growth": null }), "growth is null"),
        (json!({ "rejection": "wait_for" }), r#"rejection is "wait_for""#),
        (json!({ "rejection": { "wait_for": 5 } }), r#"rejection is {"wait_for": 5}"#),
        (json!([1, 2]), "invalid length 2"),
    ] {
        let error = serde_json::from_value::<Config>(input).unwrap_err().to_string();
        assert!(error.contains(expected), "{error}");
    }
}

#[test]
fn ambiguous_or_overflowing_durations_are_errors() {
    for text in [
        "",
        "30",
        "1m 30",
        "1 30s",
        "1,5s",
        "-1s",
        "18446744073709551616s",
        "18446744073709551615s 1000ms",
        "18446744073709551615s 0.5s 500000000ns",
    ] {
        let wait_for = format!("wait_for({text})");
        for (field, value) in [("keep_alive", text), ("rejection", &wait_for)] {
            let error = serde_json::from_value::<Config>(json!({ field: value })).unwrap_err();
            assert!(error.to_string().starts_with(&format!("{field} is {value:?}")), "{error}");
        }
    }
}

#[test]
fn deeply_nested_values_are_errors() {
    for (format, prefix, level) in [
        (Format::Json, &br#"{"queue":"#[..], &br#"{"a":"#[..]),
        (Format::Toml, b"queue = ", b"{a = "),
        (Format::Yaml, b"queue: ", b"{a: "),
        (Format::Ron, b"{\"queue\":", b"{\"a\":"),
    ] {
        let input = [prefix, &level.repeat(2000)].concat();
        assert!(format.deserialize::<Config>(&input).is_err(), "{format:?}");
    }
}

#[test]
fn a_flattened_config_accepts_spellings_and_rejects_typos() {
    #[derive(Debug, Deserialize)]
    struct NamedPool {
        name: String,
        #[serde(flatten)]
        config: Config,
    }
    let pool: NamedPool = toml::from_str("name = 'files'\ncoreThreads = 3").unwrap();
    assert_eq!((pool.name.as_str(), pool.config), ("files", Config::fixed(3)));
    let error = toml::from_str::<NamedPool>("name = 'files'\ncore_thread = 3").unwrap_err();
    assert!(error.to_string().contains("unknown field `core_thread`"), "{error}");
}

#[test]
fn a_custom_policy_fails_to_serialize() {
    let mut config = Config::default();
    config.rejection = Rejection::custom(|_| ());
    let error = serde_json::to_string(&config).unwrap_err().to_string();
    assert!(error.contains("rejection is a custom policy"), "{error}");
}

#[test]
fn stats_and_workers_serialize() {
    let pool = ThreadPool::builder().threads(1).build().unwrap();
    let (started_sender, started_receiver) = mpsc::channel();
    let (_release_sender, release_receiver) = mpsc::channel::<()>();
    drop(pool.submit(move || (started_sender.send(()), release_receiver.recv())));
    started_receiver.recv_timeout(Duration::from_mins(1)).unwrap();

    let (stats, workers) = (json!(pool.stats()), json!(pool.workers()));
    assert_eq!((&stats["active"], &workers[0]["state"]), (&json!(1), &json!("Running")));
    assert!(workers[0]["task"]["location"].as_str().unwrap().contains("serde.rs:"));
}
