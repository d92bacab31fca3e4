//! The reading end of a window.

use std::ops::Range;
use std::sync::atomic::{Ordering, fence};
use std::task::Context;

use super::layout::{DATA_BYTES, FRAME_ALIGNMENT, INLINE_BYTES, OFFER, SLOTS, Window};
use super::{Doorbell, OFFER_CHUNK, Reach};
use crate::buffer::shared::Location;
use crate::buffer::{Region, Scratch};
use crate::kernel;
use crate::transport::{Header, LinkError, Receiver};

const QUARTER_OF_DATA: u64 = DATA_BYTES as u64 / 4;

/// The payload that came with the current slot.
#[derive(Clone, Copy)]
enum Frame {
    Inline(Region),
    Data(Region),
    Offer {
        address: u64,
        len: usize,
    },
    /// An offer in another process's shared memory.
    Mapped(Region),
}

impl Frame {
    fn len(self) -> usize {
        match self {
            Self::Inline(region) | Self::Data(region) | Self::Mapped(region) => region.len(),
            Self::Offer { len, .. } => len,
        }
    }
}

pub(in crate::transport) struct WindowReceiver<D: Doorbell> {
    window: Window,
    doorbell: D,
    reach: Reach,
    slots_consumed: u64,
    data_consumed: u64,
    frame: Option<Frame>,
    /// How much of the frame has been consumed.
    offset: usize,
    /// A chunk of another process's offer, and the part of it that is not yet consumed.
    fetched: Scratch,
    unconsumed: Range<usize>,
}

impl<D: Doorbell> WindowReceiver<D> {
    pub(in crate::transport) fn new(window: Window, doorbell: D, reach: Reach) -> Self {
        Self {
            window,
            doorbell,
            reach,
            slots_consumed: 0,
            data_consumed: 0,
            frame: None,
            offset: 0,
            fetched: Scratch::default(),
            unconsumed: 0..0,
        }
    }

    /// Makes the next slot's frame the current one, if it has been published.
    fn next_slot(&mut self) -> Result<Option<Header>, LinkError> {
        let shared = self.window.shared();
        // Read before the stamp, so that what the sender wrote before it closed is delivered.
        let closed = shared.sender.is_closed() || self.doorbell.is_dead();
        let slot = shared.slot(self.slots_consumed);
        if slot.stamp.load(Ordering::Acquire) != (self.slots_consumed + 1) as u32 {
            return if closed { Err(LinkError::Closed) } else { Ok(None) };
        }
        let label = slot.label.each_ref().map(|word| word.load(Ordering::Relaxed));
        let len = slot.len.load(Ordering::Relaxed);
        self.frame = Some(match slot.frame.load(Ordering::Relaxed) {
            OFFER => {
                let offer = slot.inline.each_ref().map(|word| word.load(Ordering::Relaxed));
                offered(&mut self.reach, offer, len as usize)
            }
            bytes if bytes as usize <= INLINE_BYTES => {
                Frame::Inline(Region::new(slot.inline.as_ptr().cast_mut().cast(), bytes as usize))
            }
            bytes => {
                let data = self.window.data(self.data_consumed, bytes as usize);
                kernel::prefetch_start(data.start(), data.len());
                Frame::Data(data)
            }
        });
        Ok(Some(Header { label, len }))
    }

    fn current_frame(&mut self) -> Result<Option<Frame>, LinkError> {
        if self.frame.is_none() {
            self.next_slot()?;
        }
        Ok(self.frame)
    }

    /// Skips `len` bytes, and frees the slot after its last one.
    fn advance(&mut self, len: usize) {
        self.offset += len;
        let Some(frame) = self.frame.take_if(|frame| self.offset >= frame.len()) else { return };
        let shared = self.window.shared();
        let data_before = self.data_consumed;
        if let Frame::Data(region) = frame {
            self.data_consumed += region.len().next_multiple_of(FRAME_ALIGNMENT) as u64;
            shared.consumed.data.store(self.data_consumed, Ordering::Release);
        }
        (self.slots_consumed, self.offset) = (self.slots_consumed + 1, 0);
        shared.consumed.slots.store(self.slots_consumed, Ordering::Release);
        // Waking takes a fence. A sender sleeps only on an offer or a full ring, so one that falls asleep
        // unseen is woken before a quarter of the ring is free, or by its group's timer if we stop reading.
        if shared.sender.seems_asleep()
            || matches!(frame, Frame::Offer { .. } | Frame::Mapped(_))
            || self.slots_consumed.is_multiple_of(SLOTS / 4)
            || data_before / QUARTER_OF_DATA != self.data_consumed / QUARTER_OF_DATA
        {
            shared.sender.wake(&self.doorbell);
        }
    }

    fn take_lease(&self) -> Result<(), LinkError> {
        let shared = self.window.shared();
        // Either the closing sender sees this and waits, or we see that it has closed.
        shared.consumed.lease.store(1, Ordering::SeqCst);
        if shared.sender.is_closed() {
            self.end_lease();
            return Err(LinkError::Closed);
        }
        Ok(())
    }

    fn end_lease(&self) {
        self.window.shared().consumed.lease.store(0, Ordering::Release);
    }
}

#[inline(never)]
fn offered(reach: &mut Reach, [address, descriptor, inode, offset]: [u64; 4], len: usize) -> Frame {
    let mapped = match reach {
        Reach::Remote(memory) if inode != 0 => {
            memory.map(Location { descriptor, inode, offset }, len)
        }
        _ => None,
    };
    mapped.map_or(Frame::Offer { address, len }, Frame::Mapped)
}

/// Fails if the sender has withdrawn its offer, and so may have changed what was read before this.
fn check_offer(window: &Window) -> Result<(), LinkError> {
    fence(Ordering::SeqCst);
    if window.shared().sender.is_closed() { Err(LinkError::Closed) } else { Ok(()) }
}

/// Copies part of another process's offer, and checks afterwards that the offer still stood.
fn fetch(window: &Window, reach: &Reach, address: u64, into: &mut [u8]) -> Result<(), LinkError> {
    let Reach::Remote(memory) = reach else {
        return Err(LinkError::Broken("the peer offered memory that cannot be read".to_owned()));
    };
    check_offer(window)?;
    let outcome = memory.read(address, into);
    check_offer(window).and(outcome)
}

impl<D: Doorbell> Receiver for WindowReceiver<D> {
    fn prefetch(&self) {
        let slot = self.window.shared().slot(self.slots_consumed);
        kernel::prefetch_start(std::ptr::from_ref(slot).cast(), size_of_val(slot));
    }

    fn header(&mut self) -> Result<Option<Header>, LinkError> {
        let header = self.next_slot()?;
        self.advance(0);
        Ok(header)
    }

    fn peek(&mut self, limit: usize) -> Result<Region, LinkError> {
        let (address, len) = match self.current_frame()? {
            None => return Ok(Region::EMPTY),
            Some(Frame::Inline(region) | Frame::Data(region)) => {
                return Ok(region.part(self.offset, limit));
            }
            Some(Frame::Mapped(region)) => {
                check_offer(&self.window)?;
                return Ok(region.part(self.offset, limit.min(OFFER_CHUNK)));
            }
            Some(Frame::Offer { address, len }) => {
                (address.wrapping_add(self.offset as u64), (len - self.offset).min(OFFER_CHUNK))
            }
        };
        if let Reach::SameProcess = self.reach {
            self.take_lease()?;
            let start = std::ptr::with_exposed_provenance_mut(address as usize);
            return Ok(Region::new(start, len.min(limit)));
        }
        if self.unconsumed.is_empty() {
            fetch(&self.window, &self.reach, address, self.fetched.bytes(len))?;
            self.unconsumed = 0..len;
        }
        Ok(Region::of(self.fetched.bytes(self.unconsumed.end)).part(self.unconsumed.start, limit))
    }

    fn consume(&mut self, len: usize) -> Result<(), LinkError> {
        match (self.frame, &self.reach) {
            (Some(Frame::Offer { .. }), Reach::SameProcess) => self.end_lease(),
            (Some(Frame::Offer { .. }), _) => self.unconsumed.start += len,
            (Some(Frame::Mapped(_)), _) => check_offer(&self.window)?,
            _ => {}
        }
        self.advance(len);
        Ok(())
    }

    fn read(&mut self, into: &mut [u8]) -> Result<usize, LinkError> {
        if let (Some(Frame::Offer { address, len }), Reach::Remote(_), true) =
            (self.current_frame()?, &self.reach, self.unconsumed.is_empty())
        {
            let len = (len - self.offset).min(into.len()).min(OFFER_CHUNK);
            let address = address.wrapping_add(self.offset as u64);
            fetch(&self.window, &self.reach, address, &mut into[..len])?;
            self.advance(len);
            return Ok(len);
        }
        let piece = self.peek(into.len())?;
        // SAFETY: what `peek` gives is valid until `consume`, which fails if it may have changed.
        let (bytes, left) = (unsafe { piece.bytes() }, into.len());
        kernel::copy_piece(bytes, &mut into[..piece.len()], left);
        self.consume(piece.len())?;
        Ok(piece.len())
    }

    fn wake_on_progress(&mut self, context: &mut Context<'_>) -> Result<(), LinkError> {
        self.doorbell.listen(context)?;
        self.window.shared().receiver.prepare_to_sleep();
        Ok(())
    }
}

impl<D: Doorbell> Drop for WindowReceiver<D> {
    fn drop(&mut self) {
        self.end_lease();
        let shared = self.window.shared();
        shared.receiver.closed.store(1, Ordering::SeqCst);
        shared.sender.wake(&self.doorbell);
    }
}
