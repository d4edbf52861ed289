//! Generated sequences of public calls, against a sequential model of the pool.
//!
//! Every task blocks on its own latch, so each call leads to one deterministic quiescent state.
//! `OFFRAMP_CASES` sets the number of sequences for each test, and `OFFRAMP_SEED` the seed.

mod aging_queue;
#[path = "../common/mod.rs"]
mod common;
mod harness;
mod model;
mod operation;

use std::cell::Cell;
use std::time::Duration;

use common::*;
use harness::Harness;
use operation::{Scenario, generate_aging_scenario, generate_mixed_scenario};
use proptest::prelude::*;
use proptest::test_runner::{RngSeed, TestRunner};

/// Replaces `TEST_TIMEOUT` after a failure, because each failing candidate waits for its timeout.
const SHRINK_TIMEOUT: Duration = Duration::from_millis(100);

fn check_scenarios(strategy: impl Strategy<Value = Scenario>, default_case_count: u64) {
    let mut runner = TestRunner::new(ProptestConfig {
        cases: read_env_u64("OFFRAMP_CASES", default_case_count) as u32,
        rng_seed: RngSeed::Fixed(read_env_u64("OFFRAMP_SEED", 0)),
        failure_persistence: None,
        max_shrink_iters: 10_000,
        max_shrink_time: 60_000,
        ..ProptestConfig::default()
    });
    let timeout = Cell::new(TEST_TIMEOUT);
    let result = runner.run(&strategy, |(config, operations)| {
        // A panic leaves `SHRINK_TIMEOUT` in place.
        let case_timeout = timeout.replace(SHRINK_TIMEOUT);
        let mut harness = Harness::new(&config, case_timeout);
        for (id, operation) in operations.iter().enumerate() {
            harness.apply_operation(id, operation);
        }
        harness.drain_pool();
        timeout.set(case_timeout);
        Ok(())
    });
    result.unwrap_or_else(|error| panic!("{error}"));
}

#[test]
fn pool_and_limits_match_the_sequential_model() {
    check_scenarios(generate_mixed_scenario(), 200);
}

#[test]
fn priorities_age_as_in_the_sequential_model() {
    check_scenarios(generate_aging_scenario(), 30);
}
