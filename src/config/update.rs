//! [`ConfigUpdate`]: the fields that a configuration file sets.

use std::time::Duration;

use super::rejection::Rejection;
use super::settings::{Config, Growth, Queue};
use super::value::{Setting, Value};

/// Generates everything that has one case per `Config` field.
macro_rules! define_fields {
    ($($field:ident: $type:ty,)*) => {
        /// In serialization order, which array encodings depend on: only append.
        pub(super) const FIELD_NAMES: &[&str] = &[$(stringify!($field)),*];

        /// A partial [`Config`], for reloading: it deserializes from the same files, and holds only
        /// the fields that the file names.
        ///
        /// ```
        /// use offramp::{ConfigUpdate, Queue, ThreadPool};
        ///
        /// let pool = ThreadPool::io();
        /// let update: ConfigUpdate = toml::from_str("max_threads = 8")?;
        /// pool.reconfigure(|config| update.apply(config))?;
        /// assert_eq!(pool.config().max_threads, 8);
        /// assert_eq!(pool.config().queue, Queue::Bounded(1024));
        /// # Ok::<(), Box<dyn std::error::Error>>(())
        /// ```
        #[derive(Clone, Debug, Default, PartialEq, Eq)]
        pub struct ConfigUpdate {
            $($field: Option<$type>,)*
        }

        impl ConfigUpdate {
            pub(super) fn from_config(config: Config) -> Self {
                let Config { $($field),* } = config;
                Self { $($field: Some($field)),* }
            }

            fn copy_fields(&self, config: &mut Config) {
                $(if let Some(setting) = &self.$field {
                    config.$field.clone_from(setting);
                })*
            }

            /// Sets the field `name`, or returns a description of the values that it accepts.
            pub(super) fn set_field(&mut self, name: &str, value: &Value) -> Result<(), &str> {
                $(if name == stringify!($field) {
                    self.$field = Some(Setting::from_value(value).ok_or(<$type>::EXPECTED)?);
                })*
                Ok(())
            }

            /// Returns the fields that are set, or `None` if one has no serialized form.
            pub(super) fn to_entries(&self) -> Option<Vec<(&'static str, Value)>> {
                let mut entries = Vec::new();
                $(if let Some(setting) = &self.$field {
                    entries.push((stringify!($field), setting.to_value()?));
                })*
                Some(entries)
            }
        }
    };
}

define_fields! {
    core_threads: usize,
    max_threads: usize,
    keep_alive: Duration,
    allow_core_timeout: bool,
    queue: Queue,
    growth: Growth,
    rejection: Rejection,
    max_waiting: usize,
    queue_timeout: Option<Duration>,
    target_queue_delay: Option<Duration>,
}

impl ConfigUpdate {
    /// Overwrites the fields of `config` that this update names. If it names `max_threads` but not
    /// `core_threads`, a higher `core_threads` is lowered to match.
    ///
    /// The result is validated by [`reconfigure`](crate::ThreadPool::reconfigure) or
    /// [`build`](crate::Builder::build), not here.
    pub fn apply(&self, config: &mut Config) {
        if let Some(max_threads) = self.max_threads {
            config.core_threads = config.core_threads.min(max_threads);
        }
        self.copy_fields(config);
    }

    /// Returns a `Config` with defaults for the fields that this update does not name.
    pub(super) fn to_config(&self) -> Config {
        let mut config = Config::single();
        config.set_thread_counts(self.core_threads, self.max_threads);
        self.copy_fields(&mut config);
        config
    }
}
