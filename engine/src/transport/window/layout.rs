//! The shared memory of one link.

use std::sync::Arc;
use std::sync::atomic::{AtomicU32, AtomicU64, Ordering, fence};

use memmap2::MmapRaw;

use super::Doorbell;
use crate::buffer::Region;

pub(super) const SLOTS: u64 = 64;
pub(super) const DATA_BYTES: usize = 256 << 10;
pub(super) const INLINE_BYTES: usize = 32;
/// Frames in the data ring start on cache lines.
pub(super) const FRAME_ALIGNMENT: usize = 64;

const DATA_START: usize = size_of::<Shared>().next_multiple_of(4096);
pub(in crate::transport) const WINDOW_BYTES: usize = DATA_START + DATA_BYTES;

/// Marks a slot's `frame` as an offer of the whole payload.
pub(super) const OFFER: u32 = u32::MAX;

/// One cache line, so that a tiny message costs its receiver one miss.
#[repr(C, align(64))]
pub(super) struct Slot {
    /// The slot's number plus one, written last.
    pub(super) stamp: AtomicU32,
    /// How many payload bytes come with this slot, or [`OFFER`].
    pub(super) frame: AtomicU32,
    pub(super) label: [AtomicU64; 2],
    pub(super) len: AtomicU64,
    /// A frame of up to [`INLINE_BYTES`], or an offer's address and then, in shared memory, its descriptor,
    /// inode and offset. No inode is 0.
    pub(super) inline: [AtomicU64; INLINE_BYTES / 8],
}

impl Slot {
    /// The receiver still has the line from the last lap, and taking it back would delay the next message.
    pub(super) fn prefetch_for_writing(&self) {
        #[cfg(target_arch = "x86_64")]
        // SAFETY: a prefetch changes nothing, and processors that lack this one ignore it.
        unsafe {
            std::arch::asm!("prefetchw [{}]", in(reg) self, options(nostack, readonly, preserves_flags));
        }
    }
}

/// The state of one end. It changes rarely, so the other end can poll it for free.
#[repr(C, align(128))]
pub(super) struct End {
    pub(super) asleep: AtomicU32,
    pub(super) closed: AtomicU32,
}

impl End {
    /// Rings `doorbell` if this end is asleep, and says whether it was. Call it after publishing something.
    pub(super) fn wake(&self, doorbell: &impl Doorbell) -> bool {
        // Pairs with the fence in `prepare_to_sleep`: either we see the flag, or the sleeper sees
        // what we published.
        fence(Ordering::SeqCst);
        let sleeps = self.seems_asleep() && self.asleep.swap(0, Ordering::AcqRel) != 0;
        if sleeps {
            doorbell.ring();
        }
        sleeps
    }

    /// With no fence before it, this may miss an end that is falling asleep.
    #[inline]
    pub(super) fn seems_asleep(&self) -> bool {
        self.asleep.load(Ordering::Relaxed) != 0
    }

    pub(super) fn prepare_to_sleep(&self) {
        self.asleep.store(1, Ordering::Release);
        fence(Ordering::SeqCst);
    }

    #[inline]
    pub(super) fn is_closed(&self) -> bool {
        self.closed.load(Ordering::SeqCst) != 0
    }
}

/// What the receiver has finished with.
#[repr(C, align(128))]
pub(super) struct Consumed {
    pub(super) slots: AtomicU64,
    pub(super) data: AtomicU64,
    /// Set while a thread reads an offer in place. The sender cannot close meanwhile.
    pub(super) lease: AtomicU32,
}

#[repr(C)]
pub(super) struct Shared {
    pub(super) sender: End,
    pub(super) receiver: End,
    pub(super) consumed: Consumed,
    slots: [Slot; SLOTS as usize],
}

impl Shared {
    pub(super) fn slot(&self, number: u64) -> &Slot {
        &self.slots[(number % SLOTS) as usize]
    }
}

/// A mapping of one link's memory, which starts out as zeros.
#[derive(Clone)]
pub(in crate::transport) struct Window(Arc<MmapRaw>);

impl Window {
    /// Refuses a mapping of the wrong size.
    pub(in crate::transport) fn new(map: MmapRaw) -> std::io::Result<Self> {
        if map.len() != WINDOW_BYTES {
            return Err(std::io::Error::other("a shared window has the wrong size"));
        }
        Ok(Self(Arc::new(map)))
    }

    pub(super) fn shared(&self) -> &Shared {
        // SAFETY: the mapping is page-aligned, large enough, and lives as long as `self`. `Shared`
        // is made of atomics, for which any bytes and concurrent writes are valid.
        unsafe { &*self.0.as_ptr().cast::<Shared>() }
    }

    /// At most `len` bytes of the data ring from `position` on, stopping at the ring's end.
    pub(super) fn data(&self, position: u64, len: usize) -> Region {
        let whole = Region::new(self.0.as_mut_ptr(), WINDOW_BYTES);
        whole.part(DATA_START + (position % DATA_BYTES as u64) as usize, len)
    }
}
