//! Other crates' interfaces, each behind its feature.

#[cfg(feature = "signal")]
pub(crate) mod signal;
#[cfg(feature = "tower")]
pub(crate) mod tower;
