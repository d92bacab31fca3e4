//! A simulated cluster: a clock, a network, faults, and one thread that runs everything in an order
//! drawn from a seed.
//!
//! It stands in for the operating system and nothing above it. Ranks meet, shake hands, send
//! heartbeats and run schedules with the code that they use over TCP.

mod agenda;
mod estimate;
mod executor;
mod fault;
mod node;
mod random;
mod sockets;
mod stream;
pub mod thread;
mod user_code;
mod wires;
mod world;

pub use estimate::collective_time;
pub use executor::{Executor, Halt, Stop};
pub use fault::{Fault, FaultKind, Fired, Randomness};
pub use node::{Node, NodeId};
pub use random::Random;
pub(crate) use stream::{Listener, Stream};
pub use wires::{Line, Topology};
pub use world::World;

/// Virtual time, in nanoseconds. It saturates after 584 years.
type Nanos = u64;

fn nanos(time: std::time::Duration) -> Nanos {
    time.as_nanos().try_into().unwrap_or(Nanos::MAX)
}
