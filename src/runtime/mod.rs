//! Makes a tokio runtime wait for pool tasks as it does for its own `spawn_blocking` tasks.
//!
//! A `spawn_blocking` task is tokio's only public way to delay `Runtime::drop` and to stop a paused
//! clock from auto-advancing. So while a runtime has a [`GuardToken`], one such task, the guard
//! task, is queued or running on it.
//!
//! # Limits
//!
//! - The guard task occupies a blocking thread, and yields it if a probe finds no spare one. Probes
//!   back off while they succeed, so if the blocking pool fills up later, one of its tasks can wait
//!   up to 4 s. Probes can also keep two idle threads alive at tokio's default keep-alive.
//! - On `current_thread`, `Runtime::shutdown_timeout` drops no async task before it waits, so the
//!   guard is not notified. The call can wait 40 ms for a lingering token, or its whole timeout if
//!   a token's holder awaits a blocking task that is queued behind the guard task.
//! - Outside Unix, or with tokio's unstable sharded blocking queue, such a holder can deadlock
//!   `Runtime::drop` if the guard task is on the thread that must drain that blocking task.
//! - A token holds nothing if tokio rejects the guard task: after shutdown has begun, or if it has
//!   no blocking thread and cannot spawn one. In the latter case the next token tries again.
//! - One async task, which detects shutdown, stays in the runtime's `num_alive_tasks`.

mod blocking;
mod clock;
mod guard;
mod spawn;
#[cfg(test)]
mod tests;
mod timeout;
mod token;

pub(crate) use blocking::{assert_blocking_allowed, block_on, block_on_until, run_in_runtime};
pub(crate) use clock::is_clock_paused;
pub(crate) use timeout::{RealTimer, Timeout};
pub(crate) use token::GuardToken;
