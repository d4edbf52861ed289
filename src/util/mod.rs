//! Primitives that know nothing about pools.

pub(crate) mod caller_spin;
pub(crate) mod panic;
pub(crate) mod parker;
pub(crate) mod spin;
pub(crate) mod sync;
pub(crate) mod thread_priority;
pub(crate) mod time;
