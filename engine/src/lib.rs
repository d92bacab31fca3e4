//! Internal to [rankwise](https://docs.rs/rankwise): nothing here is a stable interface.
//!
//! This crate moves and reduces bytes, and computes on tensors. It has no actors, and all of the project's `unsafe`
//! memory handling.

pub mod buffer;
pub mod call;
pub mod compute;
pub mod device;
pub mod element;
pub mod error;
pub mod executor;
pub mod fork;
pub mod gradient;
pub mod host;
pub mod kernel;
pub mod library;
pub mod machine;
pub mod mix;
pub mod pack;
pub mod pending;
pub mod schedule;
pub mod sim;
pub mod transport;
pub mod update;
pub mod wait;
pub mod work;

pub use error::{Error, Result};
