//! Many tasks at once, through one sliding window.

mod arc_cache;
mod executor;
mod executor_ext;
mod invoke_all;
mod invoke_any;
mod map;
mod window;

pub use executor::Executor;
pub use executor_ext::ExecutorExt;
pub use invoke_all::InvokeAll;
pub use invoke_any::{AllFailed, Failure, InvokeAny};
pub use map::Map;
