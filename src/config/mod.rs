//! Pool settings: defaults, presets, validation and serialization.

mod rejection;
#[cfg(feature = "serde")]
mod serde;
mod settings;
#[cfg(feature = "serde")]
mod update;
#[cfg(feature = "serde")]
mod value;

pub(crate) use rejection::RejectionAction;
pub use rejection::{CustomRejection, Rejection, Saturated};
pub use settings::{Config, ConfigError, Growth, Queue};
#[cfg(feature = "serde")]
pub use update::ConfigUpdate;
