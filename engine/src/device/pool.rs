//! Keeps freed memory for reuse, since a driver is slow to allocate and waits for the device to free.

use std::collections::BTreeMap;
use std::sync::Arc;

use parking_lot::Mutex;

use super::driver::{Driver, Space};
use crate::Result;
use crate::buffer::Region;

/// The most unused bytes that a pool keeps.
const MAX_SPARE_BYTES: usize = 2 << 30;
const SMALLEST_BLOCK: usize = 512;

pub(super) struct Pool {
    driver: Arc<dyn Driver>,
    space: Space,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    /// By size.
    spare: BTreeMap<usize, Vec<Region>>,
    spare_bytes: usize,
    /// The end of each block that is in use, by its start.
    in_use: BTreeMap<usize, usize>,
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
    pub(super) fn new(driver: &Arc<dyn Driver>, space: Space) -> Arc<Self> {
        Arc::new(Self { driver: driver.clone(), space, state: Mutex::default() })
    }

    pub(super) fn take(self: &Arc<Self>, len: usize) -> Result<Block> {
        // Eight sizes to each doubling waste at most an eighth.
        let step = (len.checked_next_power_of_two().unwrap_or(len) / 16).max(SMALLEST_BLOCK);
        let size = len.max(1).checked_next_multiple_of(step).unwrap_or(len);
        let spare = {
            let state = &mut *self.state.lock();
            state.spare.get_mut(&size).and_then(Vec::pop).inspect(|_| state.spare_bytes -= size)
        };
        let whole = spare.map_or_else(|| self.allocate(size), Ok)?;
        self.state.lock().in_use.insert(whole.start().addr(), whole.start().addr() + size);
        Ok(Block { pool: self.clone(), whole, len })
    }

    /// Whether `region` lies in a block of this pool.
    pub(super) fn holds(&self, region: Region) -> bool {
        let (state, start) = (self.state.lock(), region.start().addr());
        state
            .in_use
            .range(..=start)
            .next_back()
            .is_some_and(|(_, &end)| start + region.len() <= end)
    }

    pub(super) fn free_spare(&self) {
        let spare = {
            let mut state = self.state.lock();
            state.spare_bytes = 0;
            std::mem::take(&mut state.spare)
        };
        // SAFETY: they were allocated here, and no block has them.
        spare
            .into_values()
            .flatten()
            .for_each(|whole| unsafe { self.driver.free(self.space, whole) });
    }

    fn allocate(&self, size: usize) -> Result<Region> {
        let whole = self.driver.allocate(self.space, size).or_else(|_| {
            self.free_spare();
            self.driver.allocate(self.space, size)
        })?;
        if self.space == Space::Pinned {
            // SAFETY: it is the host's memory, and ours. Rust must not see it uninitialized.
            unsafe { whole.start().write_bytes(0, size) };
        }
        Ok(whole)
    }
}

impl Block {
    pub(crate) fn region(&self) -> Region {
        self.whole.part(0, self.len)
    }
}

impl Drop for Block {
    fn drop(&mut self) {
        let (mut state, size) = (self.pool.state.lock(), self.whole.len());
        state.in_use.remove(&self.whole.start().addr());
        if state.spare_bytes + size <= MAX_SPARE_BYTES {
            state.spare_bytes += size;
            return state.spare.entry(size).or_default().push(self.whole);
        }
        drop(state);
        // SAFETY: it was allocated by this pool, and its only user is gone.
        unsafe { self.pool.driver.free(self.pool.space, self.whole) };
    }
}
