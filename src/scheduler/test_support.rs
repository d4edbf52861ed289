//! Tasks for the components' unit tests. A task's name identifies it.

use std::borrow::Cow;

use crate::info::{PoolInfo, Priority};
use crate::task::{Claimed, QueueState, SubmitContext, TaskKind, TaskOptions, TaskRef};

pub(super) fn create_claimed(number: usize, priority: Priority) -> Claimed {
    let name = Cow::<str>::Owned(number.to_string()).into();
    let options = TaskOptions { priority, name, ..TaskOptions::new(TaskKind::Submit) };
    Claimed::allocate(|| (), &options, SubmitContext::new(PoolInfo::new("test"), None, None, None))
        .0
}

pub(super) fn create_task(number: usize, priority: Priority, state: QueueState) -> TaskRef {
    create_claimed(number, priority).unclaim(state)
}

pub(super) fn get_number(task: &TaskRef) -> usize {
    task.get_info().name().unwrap().parse().unwrap()
}

pub(super) fn claim_task(task: &TaskRef) {
    assert!(Claimed::claim(task.clone(), |_| true).is_some());
}
