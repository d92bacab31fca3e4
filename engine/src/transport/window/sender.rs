//! The writing end of a window.

use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::task::Context;

use super::Doorbell;
use super::filler::Filler;
use super::layout::{DATA_BYTES, FRAME_ALIGNMENT, INLINE_BYTES, OFFER, SLOTS, Window};
use crate::buffer::SharedMemory;
use crate::buffer::shared::Location;
use crate::transport::{LinkError, Outgoing, Sender, Usage};

/// The receiver starts on a long payload after this many bytes.
const FRAME_BYTES: usize = 32 << 10;
/// A payload that overflows the ring goes in frames of this length, since each frame costs both ends a few misses.
pub(crate) const LONG_FRAME_BYTES: usize = 64 << 10;

pub(in crate::transport) struct WindowSender<D: Doorbell> {
    window: Window,
    doorbell: D,
    /// Payloads of this size and more are offered.
    offer_bytes: usize,
    /// This rank's, if the receiver is another process. A thread reads offers under a lease.
    shared: Option<Arc<SharedMemory>>,
    slots_written: u64,
    data_written: u64,
    // The receiver's counts as last seen. Looking again costs a cache miss.
    slots_consumed: u64,
    data_consumed: u64,
    offer_is_out: bool,
    /// Whether the receiver may have fallen asleep unseen since the last frame.
    owes_wake: bool,
    filler: Filler,
}

impl<D: Doorbell> WindowSender<D> {
    pub(in crate::transport) fn new(
        window: Window,
        doorbell: D,
        offer_bytes: usize,
        shared: Option<Arc<SharedMemory>>,
    ) -> Self {
        Self {
            window,
            doorbell,
            offer_bytes,
            shared,
            slots_written: 0,
            data_written: 0,
            slots_consumed: 0,
            data_consumed: 0,
            offer_is_out: false,
            owes_wake: false,
            filler: Filler::default(),
        }
    }

    /// Whether at most `slots` slots and `data` bytes are still in use.
    fn has_drained_to(&mut self, slots: u64, data: usize) -> Result<bool, LinkError> {
        let drained = |sender: &Self| {
            sender.slots_written.wrapping_sub(sender.slots_consumed) <= slots
                && sender.data_written.wrapping_sub(sender.data_consumed) <= data as u64
        };
        if drained(self) {
            return Ok(true);
        }
        let shared = self.window.shared();
        // Read before the counts, so that what the receiver did before it closed is seen.
        let closed = shared.receiver.is_closed() || self.doorbell.is_dead();
        self.slots_consumed = shared.consumed.slots.load(Ordering::Acquire);
        self.data_consumed = shared.consumed.data.load(Ordering::Acquire);
        if closed && !drained(self) { Err(LinkError::Closed) } else { Ok(drained(self)) }
    }

    /// Where the receiver finds a large payload, unless it is better copied through the ring.
    fn offer(&self, message: &Outgoing) -> Option<[u64; INLINE_BYTES / 8]> {
        let address = message.payload.start().expose_provenance() as u64;
        let location = || self.shared.as_ref()?.locate(message.payload);
        match message.usage {
            Usage::Overwritten => None,
            _ if let Some(Location { descriptor, inode, offset }) = location() => {
                Some([address, descriptor, inode, offset])
            }
            Usage::Streamed if self.shared.is_some() => None,
            Usage::Streamed | Usage::Kept => Some([address, 0, 0, 0]),
        }
    }

    fn wake_receiver(&mut self, message: &mut Outgoing) {
        message.has_woken_peer |= self.window.shared().receiver.wake(&self.doorbell);
        self.owes_wake = false;
    }

    fn publish(&mut self, message: &mut Outgoing, frame: u32, inline: [u64; INLINE_BYTES / 8]) {
        let shared = self.window.shared();
        let (slot, header) = (shared.slot(self.slots_written), message.header());
        for (word, value) in slot.label.iter().zip(&header.label) {
            word.store(*value, Ordering::Relaxed);
        }
        for (word, value) in slot.inline.iter().zip(&inline) {
            word.store(*value, Ordering::Relaxed);
        }
        slot.len.store(header.len, Ordering::Relaxed);
        slot.frame.store(frame, Ordering::Relaxed);
        self.slots_written += 1;
        slot.stamp.store(self.slots_written as u32, Ordering::Release);
        message.is_framed = true;
        // Waking takes a fence, which waits for all of the frame's stores. So it is left to the message's last
        // frame, or to the first that finds no room.
        if frame == OFFER || message.is_done() || shared.receiver.seems_asleep() {
            self.wake_receiver(message);
        } else {
            self.owes_wake = true;
        }
        self.window.shared().slot(self.slots_written).prefetch_for_writing();
    }
}

impl<D: Doorbell> Sender for WindowSender<D> {
    unsafe fn send(&mut self, message: &mut Outgoing) -> Result<bool, LinkError> {
        let mut inline = [0; INLINE_BYTES / 8];
        if self.offer_is_out {
            if !self.has_drained_to(0, DATA_BYTES)? {
                return Ok(false);
            }
            self.offer_is_out = false;
            message.released = message.payload.len();
            return Ok(true);
        }
        if message.payload.len() >= self.offer_bytes
            && !message.is_framed
            && let Some(offer) = self.offer(message)
        {
            if !self.has_drained_to(SLOTS - 1, DATA_BYTES)? {
                return Ok(false);
            }
            self.publish(message, OFFER, offer);
            self.offer_is_out = true;
            return Ok(true);
        }

        let limit = if message.payload.len() > DATA_BYTES { LONG_FRAME_BYTES } else { FRAME_BYTES };
        let rest = message.payload.part(message.released, limit);
        let frame = self.window.data(self.data_written, rest.len());
        let is_inline = frame.len() <= INLINE_BYTES;
        let ring_bytes = if is_inline { 0 } else { frame.len().next_multiple_of(FRAME_ALIGNMENT) };
        if !self.has_drained_to(SLOTS - 1, DATA_BYTES - ring_bytes)? {
            if self.owes_wake {
                self.wake_receiver(message);
            }
            return Ok(false);
        }
        // SAFETY: the caller keeps the unreleased payload alive and unchanged.
        let bytes = unsafe { rest.part(0, frame.len()).bytes() };
        if is_inline {
            bytemuck::bytes_of_mut(&mut inline)[..bytes.len()].copy_from_slice(bytes);
        } else {
            // SAFETY: the receiver has finished with this part of the ring, and does not look at
            // it again before the slot is published.
            self.filler.fill(bytes, unsafe { frame.bytes_mut() });
        }
        self.data_written += ring_bytes as u64;
        message.released += bytes.len();
        self.publish(message, bytes.len() as u32, inline);
        Ok(true)
    }

    fn wake_on_progress(&mut self, context: &mut Context<'_>) -> Result<(), LinkError> {
        self.doorbell.listen(context)?;
        self.window.shared().sender.prepare_to_sleep();
        Ok(())
    }
}

impl<D: Doorbell> Drop for WindowSender<D> {
    /// Withdraws an open offer. A receiver checks `closed` before each read, and a process after it too.
    fn drop(&mut self) {
        let shared = self.window.shared();
        shared.sender.closed.store(1, Ordering::SeqCst);
        // Its fence also keeps the owner's next writes to the buffer after that store, which Arm needs.
        shared.receiver.wake(&self.doorbell);
        // A lease covers one chunk of copying or arithmetic, and never a wait.
        while self.shared.is_none() && shared.consumed.lease.load(Ordering::SeqCst) != 0 {
            std::thread::yield_now();
        }
    }
}
