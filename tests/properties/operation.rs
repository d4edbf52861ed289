//! The public calls of a scenario, and their strategies.

use std::time::Duration;

use offramp::{Config, Growth, Priority, Queue, Rejection};
use proptest::collection::vec;
use proptest::prelude::*;
use proptest::sample::select;
use proptest::{option, prop_oneof};

use crate::common::HOUR;

/// The `max_concurrency` of each limit: two `LimitedPool`s, then two keys of one `KeyedPool`.
pub const MAX_CONCURRENCY: [usize; 4] = [1, 2, 1, 1];

#[derive(Clone, Copy, Debug)]
pub struct Limit {
    /// An index into `MAX_CONCURRENCY`.
    pub index: usize,
    pub max_pending: usize,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum SubmitApi {
    Submit,
    TrySubmit,
    Execute,
}

#[derive(Clone, Debug)]
pub struct Submission {
    pub api: SubmitApi,
    pub priority: Priority,
    pub policy: Option<Rejection>,
    pub limit: Option<Limit>,
}

#[derive(Clone, Copy, Debug)]
pub enum HandleAction {
    Abort,
    TryCancel,
    Drop,
    PollAndDrop,
}

/// A `usize` selects one of the candidates at that step, newest first, modulo their count. An
/// operation with no candidate does nothing, so any subsequence is valid and scenarios shrink freely.
#[derive(Clone, Debug)]
pub enum Operation {
    Submit(Submission),
    FinishTask(usize),
    UseHandle(usize, HandleAction),
    Reserve(Priority, Option<Limit>),
    TryReserve,
    PollReservation(usize),
    DropReservation(usize),
    UsePermit(usize),
    Reconfigure(Config),
    Prestart,
    Close,
    ShutdownNow,
}

pub type Scenario = (Config, Vec<Operation>);

fn generate_policy() -> impl Strategy<Value = Rejection> {
    use Rejection::*;
    select(vec![Wait, Wait, Abort, Discard, DiscardOldest, CallerRuns, WaitFor(HOUR)])
}

fn generate_config() -> impl Strategy<Value = Config> {
    let queue =
        select(vec![Queue::Handoff, Queue::Bounded(1), Queue::Bounded(3), Queue::Unbounded]);
    let growth = select(vec![Growth::Auto, Growth::QueueFirst, Growth::ThreadsFirst]);
    let max_waiting = select(vec![100, 100, 4, 2, 1, 0]);
    (1..4usize, 0..4usize, queue, growth, generate_policy(), max_waiting).prop_map(
        |(max_threads, core_threads, queue, growth, rejection, max_waiting)| {
            let mut config = Config::fixed(max_threads);
            (config.core_threads, config.keep_alive) =
                (core_threads.min(max_threads), Duration::MAX);
            (config.queue, config.growth) = (queue, growth);
            (config.rejection, config.max_waiting) = (rejection, max_waiting);
            config
        },
    )
}

fn generate_priority() -> impl Strategy<Value = Priority> {
    select(vec![Priority::Normal, Priority::Normal, Priority::Low, Priority::High])
}

fn generate_limit() -> impl Strategy<Value = Option<Limit>> {
    let fields = (0..MAX_CONCURRENCY.len(), select(vec![usize::MAX, usize::MAX, 2, 1, 0]));
    option::of(fields.prop_map(|(index, max_pending)| Limit { index, max_pending }))
}

fn generate_submission() -> impl Strategy<Value = Operation> {
    use SubmitApi::*;
    let api = select(vec![Submit, Submit, Submit, Submit, TrySubmit, Execute]);
    (api, generate_priority(), option::weighted(0.25, generate_policy()), generate_limit())
        .prop_map(|(api, priority, policy, limit)| {
            Operation::Submit(Submission { api, priority, policy, limit })
        })
}

fn generate_handle_operation() -> impl Strategy<Value = Operation> {
    use HandleAction::*;
    (0..32usize, select(vec![Abort, TryCancel, Drop, PollAndDrop]))
        .prop_map(|(index, action)| Operation::UseHandle(index, action))
}

/// Every operation, on small queues. In about half of the scenarios the pool closes before the end.
pub fn generate_mixed_scenario() -> impl Strategy<Value = Scenario> {
    let operation = prop_oneof![
        80 => generate_submission(),
        36 => (0..4usize).prop_map(Operation::FinishTask),
        20 => generate_handle_operation(),
        14 => (generate_priority(), generate_limit())
            .prop_map(|(priority, limit)| Operation::Reserve(priority, limit)),
        4 => Just(Operation::TryReserve),
        14 => (0..8usize).prop_map(Operation::PollReservation),
        6 => (0..8usize).prop_map(Operation::DropReservation),
        12 => (0..8usize).prop_map(Operation::UsePermit),
        10 => generate_config().prop_map(Operation::Reconfigure),
        2 => Just(Operation::Prestart),
        2 => Just(Operation::Close),
        1 => Just(Operation::ShutdownNow),
    ];
    (generate_config(), vec(operation, 0..120))
}

/// A backlog of mostly `High` tasks, so that lower priorities age: in the wait queue with a small
/// bound, in the run queue with none, and in both with a bound of 20.
pub fn generate_aging_scenario() -> impl Strategy<Value = Scenario> {
    let queue = select(vec![Queue::Handoff, Queue::Unbounded, Queue::Bounded(20)]);
    let config = (1..3usize, queue).prop_map(|(thread_count, queue)| {
        let mut config = Config::fixed(thread_count);
        (config.queue, config.rejection) = (queue, Rejection::Wait);
        config
    });
    let priority = prop_oneof![8 => Just(Priority::High), 1 => Just(Priority::Normal), 1 => Just(Priority::Low)];
    let submission = priority.prop_map(|priority| {
        Operation::Submit(Submission {
            api: SubmitApi::Submit,
            priority,
            policy: None,
            limit: None,
        })
    });
    let operation = prop_oneof![
        12 => submission,
        8 => (0..2usize).prop_map(Operation::FinishTask),
        1 => generate_handle_operation(),
    ];
    (config, vec(operation, 0..250))
}
