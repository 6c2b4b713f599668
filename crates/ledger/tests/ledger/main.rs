//! The ledger, driven by a scripted agent in virtual time.

mod cluster;
mod fairness;
mod metering;
mod properties;
mod rules;
