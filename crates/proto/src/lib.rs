//! The `gpulease.v1` gRPC API, generated from `proto/`, and its conversions to and from [`gpulease_core`].
//!
//! Each `TryFrom` validates: what comes off the wire has its limits checked and its text cleaned of control
//! characters here, so that no other crate has to.

mod agent;
mod cluster;
mod fields;
mod host;
mod lease;

#[allow(clippy::large_enum_variant)]
pub mod v1 {
    tonic::include_proto!("gpulease.v1");
}

pub use fields::{list, required, try_list};

use gpulease_core::Invalid;

/// The status with which a malformed request is refused.
pub fn invalid_argument(invalid: Invalid) -> tonic::Status {
    tonic::Status::invalid_argument(format!("{}; {}", invalid.cause, invalid.hint))
}
