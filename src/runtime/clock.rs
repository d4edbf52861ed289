//! Detects a paused tokio clock, for which tokio has no query.

use std::time::Instant;

use tokio::runtime::Handle;

/// Returns `true` if there is a current runtime and its clock is, or has been, paused.
pub(crate) fn is_clock_paused() -> bool {
    // This check also excludes a destroyed tokio context, where reading the clock can panic.
    Handle::try_current().is_ok() && {
        // A clock that was never paused equals the monotonic clock, so it lies between two reads.
        let before = Instant::now();
        let runtime_time = tokio::time::Instant::now().into_std();
        !(before..=Instant::now()).contains(&runtime_time)
    }
}

/// As [`is_clock_paused`] for `runtime`. Also returns `true` if that cannot be determined.
pub(super) fn may_be_paused(runtime: &Handle) -> bool {
    // `Handle::enter` panics once tokio's thread-local context is destroyed.
    Handle::try_current().is_err_and(|error| error.is_thread_local_destroyed()) || {
        let _context = runtime.enter();
        is_clock_paused()
    }
}
