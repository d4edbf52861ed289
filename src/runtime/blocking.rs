//! Blocking code beside a runtime: entering it, and waiting for a future.

use std::pin::pin;
use std::sync::Arc;
use std::task::{Context, Poll, Waker};

use tokio::runtime::Handle;
use tokio::task::coop;

use crate::util::panic::{catch_panic, drop_user_value};
use crate::util::parker::Parker;
use crate::util::time::Timestamp;

/// Calls `function` in the context of `runtime`, if there is one.
pub(crate) fn run_in_runtime<R>(runtime: Option<Handle>, function: impl FnOnce() -> R) -> R {
    // `enter` panics in a thread-local destructor, and its guard if user code leaked a later one.
    let enter_guard = catch_panic(|| runtime.as_ref().map(Handle::enter));
    let output = function();
    drop_user_value(enter_guard);
    drop_user_value(runtime);
    output
}

/// Panics in async code, with one message.
#[track_caller]
pub(crate) fn assert_blocking_allowed(function_name: &str) {
    assert!(!has_limited_budget(), "`{function_name}` cannot block a thread that runs async code");
    // Inside `coop::unconstrained`, only the panic of tokio's own blocking calls detects async code.
    let (_, closed_receiver) = tokio::sync::oneshot::channel::<()>();
    _ = closed_receiver.blocking_recv();
}

/// Returns `true` if tokio's cooperative budget can be used up, as it can only in async code.
fn has_limited_budget() -> bool {
    let mut cx = Context::from_waker(Waker::noop());
    // Dropping this guard restores the budget.
    let Poll::Ready(_restore) = coop::poll_proceed(&mut cx) else { return true };
    (0..u8::MAX).any(|_| {
        !coop::has_budget_remaining()
            || coop::poll_proceed(&mut cx).map(|unit| unit.made_progress()).is_pending()
    })
}

/// Polls `future` on this thread. Returns `None` at `deadline`.
pub(crate) fn block_on_until<F: Future>(future: F, deadline: Timestamp) -> Option<F::Output> {
    let parker = Arc::new(Parker::default());
    let (mut future, waker) = (pin!(future), Waker::from(parker.clone()));
    loop {
        if let Poll::Ready(output) = future.as_mut().poll(&mut Context::from_waker(&waker)) {
            return Some(output);
        }
        if !parker.park_until(deadline) {
            return None;
        }
    }
}

pub(crate) fn block_on<F: Future>(future: F) -> F::Output {
    block_on_until(future, Timestamp::MAX).expect("`Timestamp::MAX` is never reached")
}
