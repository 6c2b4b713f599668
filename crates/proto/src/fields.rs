//! Conversions of single fields.

use std::time::Duration;

use gpulease_core::text::clean;
use gpulease_core::{Invalid, WallTime};
use prost_types::Timestamp;

const MAX_TEXT_BYTES: usize = 500;

pub(crate) fn malformed(cause: impl Into<String>) -> Invalid {
    Invalid::new(cause, "see the comments in proto/gpulease/v1")
}

/// Converts a field that must be set.
pub fn required<W, T: TryFrom<W, Error = Invalid>>(field: Option<W>, name: &str) -> Result<T, Invalid> {
    field.ok_or_else(|| malformed(format!("`{name}` is required")))?.try_into()
}

pub fn list<T, W: From<T>>(items: Vec<T>) -> Vec<W> {
    items.into_iter().map(W::from).collect()
}

pub fn try_list<W, T: TryFrom<W, Error = Invalid>>(items: Vec<W>) -> Result<Vec<T>, Invalid> {
    items.into_iter().map(T::try_from).collect()
}

pub(crate) fn text(text: &str) -> String {
    clean(text, MAX_TEXT_BYTES)
}

pub(crate) fn optional_text(field: &str) -> Option<String> {
    (!field.is_empty()).then(|| text(field))
}

pub(crate) fn to_timestamp(time: WallTime) -> Timestamp {
    Timestamp { seconds: (time.0 / 1000) as i64, nanos: (time.0 % 1000) as i32 * 1_000_000 }
}

pub(crate) fn from_timestamp(time: Timestamp) -> WallTime {
    WallTime((time.seconds.max(0) as u64).saturating_mul(1000).saturating_add(time.nanos.max(0) as u64 / 1_000_000))
}

pub(crate) fn to_duration(span: Duration) -> Option<prost_types::Duration> {
    span.try_into().ok()
}

pub(crate) fn from_duration(span: Option<prost_types::Duration>) -> Result<Option<Duration>, Invalid> {
    span.map(|span| Duration::try_from(span).map_err(|_| malformed("a duration is negative"))).transpose()
}
