//! Keeps freed memory for reuse, since a driver is slow to allocate and waits for the device to free.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use parking_lot::Mutex;

use super::driver::{Driver, Space};
use crate::Result;
use crate::buffer::Region;
use crate::fork::Process;

/// The most unused bytes that a pool of whole segments keeps, unless they are one segment.
const MAX_SPARE_BYTES: usize = 2 << 30;
/// Blocks are multiples of this, which keeps them aligned as cuBLAS wants them.
const SMALLEST_BLOCK: usize = 512;
/// A pool that splits its segments grows by at least this much.
const SMALLEST_SEGMENT: usize = 2 << 20;

/// What a pool does with the *segments* that it gets from the driver.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Reuse {
    /// Each is as large as its first block, and later serves one at a time that is up to an eighth smaller.
    Whole,
    /// Blocks of any size are cut from the smallest free range that fits, and no segment is given back.
    Split,
    /// Each is exactly one block, so that a memory checker sees an overrun.
    Never,
}

/// The bytes that a pool has held at most.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Peak {
    /// In blocks that were in use at once.
    pub allocated: usize,
    /// From the driver.
    pub reserved: usize,
}

pub(crate) struct Pool {
    driver: Arc<dyn Driver>,
    space: Space,
    reuse: Reuse,
    state: Mutex<State>,
    /// A forked child neither takes nor gives back, since a thread that it lacks may hold the lock.
    process: Process,
}

/// Everything goes by its address.
#[derive(Default)]
struct State {
    segments: BTreeMap<usize, Region>,
    /// The length of each free range. None reaches across two segments.
    free: BTreeMap<usize, usize>,
    /// Those ranges as their length and address.
    by_size: BTreeSet<(usize, usize)>,
    allocated: usize,
    reserved: usize,
    peak: Peak,
}

/// Memory with unspecified contents, which goes back to its pool when dropped.
pub(crate) struct Block {
    pool: Arc<Pool>,
    whole: Region,
    len: usize,
}

// SAFETY: a shared block gives out only its address.
unsafe impl Sync for Block {}

impl Pool {
    pub(super) fn new(driver: &Arc<dyn Driver>, space: Space, reuse: Reuse) -> Arc<Self> {
        let process = Process::current();
        Arc::new(Self { driver: driver.clone(), space, reuse, state: Mutex::default(), process })
    }

    pub(super) fn take(self: &Arc<Self>, len: usize) -> Result<Block> {
        self.process.check()?;
        let step = if self.reuse == Reuse::Never { 1 } else { SMALLEST_BLOCK };
        let size = len.max(1).checked_next_multiple_of(step).unwrap_or(len);
        let splits = self.reuse == Reuse::Split;
        loop {
            if let Some(whole) = self.state.lock().cut(size, splits) {
                return Ok(Block { pool: self.clone(), whole, len });
            }
            self.reserve(if splits { size.max(SMALLEST_SEGMENT) } else { size })?;
        }
    }

    /// Gets a segment of `size` from the driver.
    pub(crate) fn reserve(&self, size: usize) -> Result<()> {
        let segment = self.driver.allocate(self.space, size).or_else(|_| {
            self.free_spare();
            self.driver.allocate(self.space, size)
        })?;
        if self.space == Space::Pinned {
            // SAFETY: it is the host's memory, and ours. Rust must not see it uninitialized.
            unsafe { segment.start().write_bytes(0, size) };
        }
        let state = &mut *self.state.lock();
        state.segments.insert(segment.start().addr(), segment);
        state.insert(segment.start().addr(), size);
        state.reserved += size;
        state.peak.reserved = state.peak.reserved.max(state.reserved);
        Ok(())
    }

    /// Whether `region` lies in a segment of this pool.
    pub(super) fn holds(&self, region: Region) -> bool {
        let start = region.start().addr();
        let segment = self.state.lock().segment_at(start);
        segment.is_some_and(|it| start + region.len() <= it.start().addr() + it.len())
    }

    #[cfg_attr(not(any(test, feature = "cuda")), expect(dead_code, reason = "only CUDA asks"))]
    pub(crate) fn peak(&self) -> Peak {
        self.state.lock().peak
    }

    pub(crate) fn free_spare(&self) {
        let spare = self.state.lock().take_spare();
        free(&*self.driver, self.space, spare);
    }

    /// Freeing waits for the device, which an actor and the device's own thread must never do.
    fn free_later(&self, spare: Vec<Region>) {
        if spare.is_empty() {
            return;
        }
        let (driver, space) = (self.driver.clone(), self.space);
        let thread = std::thread::Builder::new().name("rankwise-free".to_owned());
        if let Err(error) = thread.spawn(move || free(&*driver, space, spare)) {
            tracing::warn!("could not free a device's spare memory: {error}");
        }
    }
}

fn free(driver: &dyn Driver, space: Space, spare: Vec<Region>) {
    // SAFETY: they are segments of a pool of this driver and space, and no block has them.
    spare.into_iter().for_each(|segment| unsafe { driver.free(space, segment) });
}

impl Drop for Pool {
    fn drop(&mut self) {
        let spare = self.state.get_mut().take_spare();
        self.free_later(spare);
    }
}

impl State {
    fn segment_at(&self, address: usize) -> Option<Region> {
        self.segments.range(..=address).next_back().map(|(_, &segment)| segment)
    }

    fn insert(&mut self, start: usize, len: usize) {
        self.free.insert(start, len);
        self.by_size.insert((len, start));
    }

    fn remove(&mut self, start: usize) -> Option<usize> {
        let len = self.free.remove(&start)?;
        self.by_size.remove(&(len, start));
        Some(len)
    }

    fn cut(&mut self, size: usize, splits: bool) -> Option<Region> {
        let smallest = self.by_size.range((size, 0)..).next();
        let &(len, start) = smallest.filter(|(len, _)| splits || len - size <= len / 8)?;
        let size = if splits { size } else { len };
        let segment = self.segment_at(start)?;
        self.remove(start);
        if len > size {
            self.insert(start + size, len - size);
        }
        self.allocated += size;
        self.peak.allocated = self.peak.allocated.max(self.allocated);
        Some(segment.part(start - segment.start().addr(), size))
    }

    /// Joins a block with the free ranges beside it.
    fn give_back(&mut self, block: Region) {
        let (mut start, mut end) = (block.start().addr(), block.start().addr() + block.len());
        self.allocated -= block.len();
        if !self.segments.contains_key(&end) {
            end += self.remove(end).unwrap_or(0);
        }
        if !self.segments.contains_key(&start)
            && let Some((&before, &len)) = self.free.range(..start).next_back()
            && before + len == start
        {
            self.remove(before);
            start = before;
        }
        self.insert(start, end - start);
    }

    /// Takes out the segments that have no block.
    fn take_spare(&mut self) -> Vec<Region> {
        let is_spare =
            |start: &usize, segment: &mut Region| self.free.get(start) == Some(&segment.len());
        let spare =
            Vec::from_iter(self.segments.extract_if(.., is_spare).map(|(_, segment)| segment));
        for segment in &spare {
            self.remove(segment.start().addr());
            self.reserved -= segment.len();
        }
        spare
    }
}

impl Block {
    pub(crate) fn region(&self) -> Region {
        self.whole.part(0, self.len)
    }
}

impl Drop for Block {
    fn drop(&mut self) {
        if self.pool.process.has_forked() {
            return;
        }
        let mut state = self.pool.state.lock();
        let is_full = state.reserved - state.allocated + self.whole.len() > MAX_SPARE_BYTES;
        // The older ones go, since their sizes may never be asked for again.
        let stale = if is_full && self.pool.reuse == Reuse::Whole {
            state.take_spare()
        } else {
            Vec::new()
        };
        state.give_back(self.whole);
        drop(state);
        self.pool.free_later(stale);
        if self.pool.reuse == Reuse::Never {
            self.pool.free_spare();
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::device::host::Host;
    use crate::mix::mix;

    #[test]
    fn whole_segments_have_their_blocks_size_and_serve_slightly_smaller_ones() {
        const LEN: usize = (1 << 20) + SMALLEST_BLOCK;
        let pool = Pool::new(&(Arc::new(Host) as _), Space::Pinned, Reuse::Whole);
        for len in [LEN, LEN - 100_000, LEN / 2] {
            assert_eq!(pool.take(len).unwrap().region().len(), len);
        }
        assert_eq!(pool.peak().reserved, LEN + (LEN / 2).next_multiple_of(SMALLEST_BLOCK));
    }

    #[test]
    fn split_blocks_never_overlap_and_join_again() {
        const SEGMENT: usize = 8 << 20;
        let pool = Pool::new(&(Arc::new(Host) as _), Space::Device, Reuse::Split);
        pool.reserve(SEGMENT).unwrap();
        let mut blocks: [Option<Block>; 16] = Default::default();
        for turn in 0..2000 {
            let block = pool.take(mix(1, turn) as usize % 100_000).unwrap();
            let bounds =
                |it: &Block| it.whole.start().addr()..it.whole.start().addr() + it.whole.len();
            let own = bounds(&block);
            assert!(
                blocks
                    .iter()
                    .flatten()
                    .map(bounds)
                    .all(|it| it.end <= own.start || own.end <= it.start)
            );
            blocks[mix(2, turn) as usize % 16] = Some(block);
        }
        drop(blocks);
        assert_eq!(pool.take(SEGMENT).unwrap().region().len(), SEGMENT);
        assert_eq!(pool.peak(), Peak { allocated: SEGMENT, reserved: SEGMENT });
    }
}
