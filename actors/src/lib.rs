//! Internal to [rankwise](https://docs.rs/rankwise): nothing here is a stable interface.
//!
//! A rank has two threads. Its group actors run on its arbiter, where the user's async code may
//! run too. Its rank actor runs on the control thread, which it shares with the stats actor and
//! the other ranks of its process, and which never runs the user's code. A rank that serves
//! parameters has a third thread for that. In a simulation all are tasks of the simulator.

#![forbid(unsafe_code)]

pub mod group;
pub mod lane;
pub mod offload;
pub mod rank;
pub mod server;
pub mod stats;
mod worker;
