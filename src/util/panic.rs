//! Calls into user code, which may panic.

use std::any::Any;
use std::panic::AssertUnwindSafe;

pub(crate) type Payload = Box<dyn Any + Send>;

#[inline]
pub(crate) fn catch_unwind<R>(function: impl FnOnce() -> R) -> Result<R, Payload> {
    std::panic::catch_unwind(AssertUnwindSafe(function))
}

/// Calls `function`, and returns `None` if it panics.
#[inline]
pub(crate) fn catch_panic<R>(function: impl FnOnce() -> R) -> Option<R> {
    catch_unwind(function).map_err(drop_panic_payload).ok()
}

/// Drops a value whose destructor is user code.
#[inline]
pub(crate) fn drop_user_value<T>(value: T) {
    catch_panic(|| drop(value));
}

/// As [`catch_panic`], and logs that `callback_name` of `pool` panicked.
#[inline]
pub(crate) fn catch_and_log_panic<R>(
    pool: &str,
    callback_name: &str,
    function: impl FnOnce() -> R,
) -> Option<R> {
    let log_panic = |payload: Payload| {
        log!(error, pool, panic = get_panic_message(&payload), "{callback_name} panicked");
        drop_panic_payload(payload);
    };
    catch_unwind(function).map_err(log_panic).ok()
}

pub(crate) fn get_panic_message(payload: &Payload) -> Option<&str> {
    let literal = payload.downcast_ref::<&str>().copied();
    literal.or_else(|| payload.downcast_ref::<String>().map(String::as_str))
}

/// A payload's destructor may panic with another such payload, so the third is leaked.
#[cold]
pub(crate) fn drop_panic_payload(payload: Payload) {
    if let Err(second) = catch_unwind(|| drop(payload)) {
        catch_unwind(|| drop(second)).unwrap_or_else(std::mem::forget);
    }
}

/// Emits a `tracing` event, and catches a panic in the subscriber.
macro_rules! log {
    ($level:ident, $($event:tt)*) => {{
        $crate::util::panic::catch_panic(|| tracing::$level!(target: "offramp", $($event)*));
    }};
}
pub(crate) use log;
