//! `Serialize` and `Deserialize` for [`Config`] and [`ConfigUpdate`].

use std::collections::BTreeSet;
use std::fmt;

use serde::de::{self, MapAccess, SeqAccess, Visitor};
use serde::ser::{self, SerializeStruct};
use serde::{Deserialize, Deserializer, Serialize, Serializer};

use super::Config;
use super::update::{ConfigUpdate, FIELD_NAMES};
use super::value::{Value, is_same_name};

/// The fields that a serialized `Config` always has. Later ones are written only if they are set.
const REQUIRED_FIELD_COUNT: usize = 9;

fn collect_entries<E: ser::Error>(update: &ConfigUpdate) -> Result<Vec<(&'static str, Value)>, E> {
    let message = "rejection is a custom policy, which cannot be serialized";
    update.to_entries().ok_or_else(|| E::custom(message))
}

/// Fails on [`Rejection::Custom`](crate::Rejection::Custom).
impl Serialize for Config {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let mut entries = collect_entries(&ConfigUpdate::from_config(self.clone()))?;
        if self.target_queue_delay.is_none() {
            entries.truncate(REQUIRED_FIELD_COUNT);
        }
        let mut fields = serializer.serialize_struct("Config", entries.len())?;
        for (name, value) in &entries {
            fields.serialize_field(name, value)?;
        }
        fields.end()
    }
}

/// Writes a map of the fields that are set.
impl Serialize for ConfigUpdate {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        // TOML omits a null, which would turn "unset this field" into "keep this field".
        serializer.collect_map(collect_entries(self)?.into_iter().map(|entry| match entry {
            (name, Value::Null) => (name, Value::Text("none".into())),
            _ => entry,
        }))
    }
}

/// A missing field takes its default, and an unknown one is an error. Limits and conflicts between
/// fields are checked by `build` and `reconfigure`.
impl<'de> Deserialize<'de> for Config {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        ConfigUpdate::deserialize(deserializer).map(|update| update.to_config())
    }
}

impl<'de> Deserialize<'de> for ConfigUpdate {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        // Not `deserialize_struct`: under `#[serde(flatten)]` it hides every key that is not an
        // exact field name, so a typo would be ignored. Non-self-describing formats fail here.
        deserializer.deserialize_any(UpdateVisitor)
    }
}

/// A value with or without RON's `Some(..)` around it: `untagged` buffers the input, and the buffer
/// accepts both.
#[derive(Deserialize)]
#[serde(untagged)]
enum FieldValue {
    Buffered(Option<Value>),
}

impl FieldValue {
    fn store<E: de::Error>(self, name: &str, update: &mut ConfigUpdate) -> Result<(), E> {
        let Self::Buffered(value) = self;
        let value = value.unwrap_or(Value::Null);
        update
            .set_field(name, &value)
            .map_err(|expected| E::custom(format!("{name} is {value}: expected {expected}")))
    }
}

struct UpdateVisitor;

impl<'de> Visitor<'de> for UpdateVisitor {
    type Value = ConfigUpdate;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("a table of thread pool settings")
    }

    fn visit_map<A: MapAccess<'de>>(self, mut map: A) -> Result<ConfigUpdate, A::Error> {
        let (mut update, mut seen_names) = (ConfigUpdate::default(), BTreeSet::new());
        while let Some(key) = map.next_key::<String>()? {
            let name = FIELD_NAMES.iter().find(|name| is_same_name(name, &key));
            let &name = name.ok_or_else(|| de::Error::unknown_field(&key, FIELD_NAMES))?;
            if !seen_names.insert(name) {
                return Err(de::Error::duplicate_field(name));
            }
            map.next_value::<FieldValue>()?.store(name, &mut update)?;
        }
        Ok(update)
    }

    /// MessagePack's default struct encoding.
    fn visit_seq<A: SeqAccess<'de>>(self, mut sequence: A) -> Result<ConfigUpdate, A::Error> {
        let mut update = ConfigUpdate::default();
        for (index, name) in FIELD_NAMES.iter().enumerate() {
            match sequence.next_element::<FieldValue>()? {
                Some(value) => value.store(name, &mut update)?,
                None if index >= REQUIRED_FIELD_COUNT => break,
                None => return Err(de::Error::invalid_length(index, &self)),
            }
        }
        Ok(update)
    }

    /// An empty YAML document or section, or RON's `()`.
    fn visit_unit<E: de::Error>(self) -> Result<ConfigUpdate, E> {
        Ok(ConfigUpdate::default())
    }

    fn visit_none<E: de::Error>(self) -> Result<ConfigUpdate, E> {
        self.visit_unit()
    }
}
