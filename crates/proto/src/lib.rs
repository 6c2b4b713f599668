//! The `gpulease.v1` gRPC API, generated from `proto/`, and its conversions to and from [`gpulease_core`].
//!
//! Each `TryFrom` validates: what comes off the wire has its limits checked and its text cleaned of control
//! characters here, so that no other crate has to.

mod agent;
mod cluster;
mod error;
mod fields;
mod guard;
mod host;
mod lease;
mod oom;

#[allow(clippy::large_enum_variant)]
pub mod v1 {
    tonic::include_proto!("gpulease.v1");
}

pub use error::{denial_of, denied};
pub use fields::{list, optional, required, try_list};
