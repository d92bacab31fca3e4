//! Internal to [rankwise](https://docs.rs/rankwise): nothing here is a stable interface.
//!
//! This crate moves and reduces bytes. It has no actors, and all of the project's `unsafe`
//! memory handling.

pub mod buffer;
pub mod call;
pub mod clock;
pub mod element;
pub mod error;
pub mod executor;
pub mod host;
pub mod kernel;
pub mod pending;
pub mod schedule;
pub mod transport;
pub mod wait;

pub use error::{Error, Result};
