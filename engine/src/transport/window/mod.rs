//! A data link through memory that both ends share.
//!
//! The window holds a ring of slots and a ring of data. A tiny payload rides in its slot, and a
//! middling one is copied through the data ring. A large one is offered: the slot gives its
//! address, the receiver reads it from there, and freeing the slot tells the sender so. Another
//! process copies it through the kernel, unless it lies in the sender's shared memory.

mod filler;
mod layout;
mod receiver;
mod sender;

use std::task::Context;

pub(super) use layout::{WINDOW_BYTES, Window};
pub(super) use receiver::WindowReceiver;
pub(crate) use sender::LONG_FRAME_BYTES;
pub(super) use sender::WindowSender;

use super::LinkError;
use crate::buffer::Region;
use crate::buffer::shared::Location;

/// The most bytes of an offer that are read at a time.
const OFFER_CHUNK: usize = 256 << 10;

/// How one end wakes the other.
pub(super) trait Doorbell: Send {
    /// Wakes the other end.
    fn ring(&self);

    /// Asks to be woken by the other end's `ring`, or by its death.
    fn listen(&mut self, context: &mut Context<'_>) -> Result<(), LinkError>;

    /// Whether `listen` has found the other end dead.
    fn is_dead(&self) -> bool;
}

/// Copies from another process's memory.
pub(super) trait RemoteMemory: Send {
    /// Fills `into` from `address`. The bytes may be anything if the owner has moved on.
    fn read(&self, address: u64, into: &mut [u8]) -> Result<(), LinkError>;

    /// The `len` bytes at `location` of its shared memory, until the next call, if that can be mapped.
    fn map(&mut self, location: Location, len: usize) -> Option<Region>;
}

/// How a receiver reaches an offered payload.
pub(super) enum Reach {
    /// The sender is a thread of this process.
    SameProcess,
    /// The sender is another process, which may be read.
    Remote(Box<dyn RemoteMemory>),
    /// The sender must not make offers.
    Nowhere,
}
