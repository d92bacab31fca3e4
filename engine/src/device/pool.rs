//! Keeps freed memory for reuse, since a driver is slow to allocate and waits for the device to free.

use std::collections::BTreeMap;
use std::sync::Arc;

use parking_lot::Mutex;

use super::driver::{Driver, Space};
use crate::Result;
use crate::buffer::Region;

/// The most unused bytes that a pool keeps, unless they are one block.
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
        let spare = self.state.lock().take_spare();
        self.free(spare);
    }

    fn free(&self, spare: Vec<Region>) {
        // SAFETY: they were allocated here, and no block has them.
        spare.into_iter().for_each(|whole| unsafe { self.driver.free(self.space, whole) });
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

impl State {
    fn take_spare(&mut self) -> Vec<Region> {
        self.spare_bytes = 0;
        std::mem::take(&mut self.spare).into_values().flatten().collect()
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
        // The older ones go, since their sizes may never be asked for again.
        let stale = if state.spare_bytes + size > MAX_SPARE_BYTES {
            state.take_spare()
        } else {
            Vec::new()
        };
        state.spare_bytes += size;
        state.spare.entry(size).or_default().push(self.whole);
        drop(state);
        if !stale.is_empty() {
            // Freeing waits for the device, which an actor and the device's own thread must never do.
            let (pool, thread) =
                (self.pool.clone(), std::thread::Builder::new().name("rankwise-free".to_owned()));
            if let Err(error) = thread.spawn(move || pool.free(stale)) {
                tracing::warn!("could not free a device's spare memory: {error}");
            }
        }
    }
}
