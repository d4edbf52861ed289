//! The serialized form of each setting type. `docs/configuration.md` describes it.

use std::collections::BTreeMap;
use std::fmt;
use std::time::Duration;

use serde::de::IgnoredAny;
use serde::{Deserialize, Serialize, Serializer};

use super::{Growth, Queue, Rejection};

/// Any value of a self-describing format, so that an invalid one is reported with its field name.
#[derive(Serialize, Deserialize)]
#[serde(untagged)]
pub(super) enum Value {
    /// Serialized as `None`, which TOML omits, and not as `()`, which it rejects.
    #[serde(serialize_with = "Serializer::serialize_none")]
    Null,
    Bool(bool),
    Unsigned(usize),
    Negative(i64),
    Float(f64),
    Text(String),
    Table(BTreeMap<String, Value>),
    #[serde(skip_serializing)]
    Other(IgnoredAny),
}

impl fmt::Display for Value {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Null => f.write_str("null"),
            Self::Bool(value) => value.fmt(f),
            Self::Unsigned(value) => value.fmt(f),
            Self::Negative(value) => value.fmt(f),
            Self::Float(value) => write!(f, "{value:?}"),
            Self::Text(value) => write!(f, "{value:?}"),
            Self::Table(table) => {
                let mut map = f.debug_map();
                for (key, value) in table {
                    map.entry(key, &format_args!("{value}"));
                }
                map.finish()
            }
            Self::Other(_) => f.write_str("a list or another compound value"),
        }
    }
}

/// Compares two names, ignoring letter case, word separators and surrounding whitespace.
pub(super) fn is_same_name(left: &str, right: &str) -> bool {
    let normalize = |name: &str| name.trim().to_ascii_lowercase().replace(['_', '-', ' '], "");
    normalize(left) == normalize(right)
}

impl Value {
    fn is_keyword(&self, keyword: &str) -> bool {
        matches!(self, Self::Text(text) if is_same_name(text, keyword))
    }

    fn parse_keyword<T: Clone>(&self, keywords: &[(&str, T)]) -> Option<T> {
        keywords.iter().find(|(name, _)| self.is_keyword(name)).map(|(_, value)| value.clone())
    }

    fn from_keyword<T: PartialEq>(setting: &T, keywords: &[(&str, T)]) -> Option<Self> {
        let (name, _) = keywords.iter().find(|(_, value)| value == setting)?;
        Some(Self::Text((*name).into()))
    }

    /// Parses the `argument` of `"variant(argument)"` or `{ variant = argument }`.
    fn parse_argument<T: Setting>(&self, variant: &str) -> Option<T> {
        let (name, argument) = match self {
            Self::Text(text) => {
                let (name, argument) = text.trim().strip_suffix(')')?.split_once('(')?;
                (name, &Self::Text(argument.into()))
            }
            Self::Table(table) if table.len() == 1 => {
                table.first_key_value().map(|(name, argument)| (name.as_str(), argument))?
            }
            _ => return None,
        };
        T::from_value(argument).filter(|_| is_same_name(name, variant))
    }
}

/// The type of a `Config` field.
pub(super) trait Setting: Sized {
    /// The accepted values, for error messages.
    const EXPECTED: &str;

    fn from_value(value: &Value) -> Option<Self>;

    /// Returns `None` for a custom rejection policy, which has no serialized form.
    fn to_value(&self) -> Option<Value>;
}

impl Setting for usize {
    const EXPECTED: &str = "a non-negative integer";

    fn from_value(value: &Value) -> Option<Self> {
        match value {
            Value::Unsigned(count) => Some(*count),
            // Generated files have `64.0` or `1e6`. From 2^53, the parser may have rounded it.
            Value::Float(count) if *count < 2_f64.powi(53) => count.to_string().parse().ok(),
            Value::Text(text) => text.trim().parse().ok(),
            _ => None,
        }
    }

    fn to_value(&self) -> Option<Value> {
        Some(Value::Unsigned(*self))
    }
}

impl Setting for bool {
    const EXPECTED: &str = "true or false";

    fn from_value(value: &Value) -> Option<Self> {
        match value {
            Value::Bool(flag) => Some(*flag),
            _ => value.parse_keyword(&[("true", true), ("false", false)]),
        }
    }

    fn to_value(&self) -> Option<Value> {
        Some(Value::Bool(*self))
    }
}

impl Setting for Duration {
    const EXPECTED: &str = r#"a duration with its unit, such as "30s" or "500ms", or "never""#;

    fn from_value(value: &Value) -> Option<Self> {
        match value {
            _ if value.is_keyword("never") => Some(Self::MAX),
            Value::Text(text) => parse_duration(text),
            _ => None,
        }
    }

    fn to_value(&self) -> Option<Value> {
        Some(Value::Text(match *self {
            Self::MAX => "never".into(),
            _ if self.subsec_nanos() == 0 => format!("{}s", self.as_secs()),
            _ => humantime::format_duration(*self).to_string(),
        }))
    }
}

/// Parses a sum of terms such as `1m 30s`. The terms go to humantime one at a time, because its own
/// sum panics if the nanoseconds carry into `u64::MAX` seconds.
fn parse_duration(text: &str) -> Option<Duration> {
    // humantime reads "5M" as five months, and knows the micro sign but not the Greek letter mu.
    let characters: Vec<char> =
        text.trim().to_lowercase().replace('\u{3bc}', "u").chars().collect();
    let terms = characters.chunk_by(|left, right| !left.is_alphabetic() || right.is_alphabetic());
    terms
        .map(|term| {
            let term = String::from_iter(term);
            // humantime skips whitespace between digits, and would read "1 30s" as 130 s.
            let number = term.trim_end_matches(char::is_alphabetic).trim();
            humantime::parse_duration(&term).ok().filter(|_| !number.contains(char::is_whitespace))
        })
        .reduce(|sum, term| sum?.checked_add(term?))?
}

impl Setting for Option<Duration> {
    const EXPECTED: &str = r#"a duration with its unit, such as "30s" or "500ms", or "none""#;

    fn from_value(value: &Value) -> Option<Self> {
        if matches!(value, Value::Null) || value.is_keyword("none") {
            return Some(None);
        }
        Duration::from_value(value).map(Some)
    }

    fn to_value(&self) -> Option<Value> {
        self.as_ref().map_or(Some(Value::Null), Duration::to_value)
    }
}

const QUEUES: [(&str, Queue); 2] = [("unbounded", Queue::Unbounded), ("handoff", Queue::Handoff)];

impl Setting for Queue {
    const EXPECTED: &str = r#""unbounded", "handoff" or a bound, such as 100 or "bounded(100)""#;

    fn from_value(value: &Value) -> Option<Self> {
        let bound = usize::from_value(value).or_else(|| value.parse_argument("bounded"));
        bound.map(Self::Bounded).or_else(|| value.parse_keyword(&QUEUES))
    }

    fn to_value(&self) -> Option<Value> {
        match self {
            Self::Bounded(bound) => bound.to_value(),
            _ => Value::from_keyword(self, &QUEUES),
        }
    }
}

const GROWTH_MODES: [(&str, Growth); 3] = [
    ("auto", Growth::Auto),
    ("queue_first", Growth::QueueFirst),
    ("threads_first", Growth::ThreadsFirst),
];

impl Setting for Growth {
    const EXPECTED: &str = r#""auto", "queue_first" or "threads_first""#;

    fn from_value(value: &Value) -> Option<Self> {
        value.parse_keyword(&GROWTH_MODES)
    }

    fn to_value(&self) -> Option<Value> {
        Value::from_keyword(self, &GROWTH_MODES)
    }
}

const POLICIES: [(&str, Rejection); 5] = [
    ("abort", Rejection::Abort),
    ("discard", Rejection::Discard),
    ("discard_oldest", Rejection::DiscardOldest),
    ("caller_runs", Rejection::CallerRuns),
    ("wait", Rejection::Wait),
];

impl Setting for Rejection {
    const EXPECTED: &str =
        r#""abort", "discard", "discard_oldest", "caller_runs", "wait" or "wait_for(500ms)""#;

    fn from_value(value: &Value) -> Option<Self> {
        let timeout = value.parse_argument("wait_for");
        timeout.map(Self::WaitFor).or_else(|| value.parse_keyword(&POLICIES))
    }

    fn to_value(&self) -> Option<Value> {
        match self {
            Self::WaitFor(timeout) => {
                Some(Value::Table([("wait_for".into(), timeout.to_value()?)].into()))
            }
            _ => Value::from_keyword(self, &POLICIES),
        }
    }
}
