//! Device and pinned memory.

use std::collections::BTreeMap;

use parking_lot::Mutex;

use crate::{broken, require};

/// Set in device addresses, so that the host crashes if it uses one.
const DEVICE_BIT: usize = 1 << 62;
/// What new memory holds, and the target of a copy until it is done.
pub(crate) const POISON: u8 = 0xa5;
const DEVICE_BYTES: usize = 4 << 30;

/// The GPU, or none for pinned memory, and the memory itself, by its address.
type Allocations = BTreeMap<usize, (Option<usize>, Vec<u128>, usize)>;
static ALLOCATIONS: Mutex<Allocations> = Mutex::new(BTreeMap::new());

/// Memory that the host can reach.
#[derive(Clone, Copy)]
pub(crate) struct Span {
    pub(crate) start: usize,
    pub(crate) len: usize,
}

impl Span {
    /// Checks that the bytes lie in one allocation of this GPU, or in pinned memory.
    pub(crate) fn of(address: usize, len: usize, gpu: Option<usize>) -> Self {
        let allocations = ALLOCATIONS.lock();
        let Some((&base, &(owner, _, size))) = allocations.range(..=address).next_back() else {
            broken("memory is neither a device's nor pinned")
        };
        require(owner == gpu, "memory is not where the call needs it");
        require(
            address + len <= base + size,
            "a call overruns its allocation, or uses freed memory",
        );
        Self { start: address & !DEVICE_BIT, len }
    }

    pub(crate) fn overlaps(self, other: Self) -> bool {
        self.start < other.start + other.len && other.start < self.start + self.len
    }

    pub(crate) fn read(self) -> Vec<u8> {
        // SAFETY: it is allocated, and freeing waits for the streams.
        unsafe { std::slice::from_raw_parts(self.start as *const u8, self.len) }.to_vec()
    }

    pub(crate) fn write(self, bytes: &[u8]) {
        require(bytes.len() == self.len, "two ranks disagree on a length");
        // SAFETY: as above.
        unsafe { std::ptr::copy_nonoverlapping(bytes.as_ptr(), self.start as *mut u8, self.len) };
    }
}

pub(crate) fn allocate(gpu: Option<usize>, size: usize) -> Option<usize> {
    require(size > 0, "an allocation is empty");
    let words = (size <= DEVICE_BYTES).then(|| size.div_ceil(16))?;
    let mut memory = vec![u128::from_ne_bytes([POISON; 16]); words];
    let address = memory.as_mut_ptr() as usize | gpu.map_or(0, |_| DEVICE_BIT);
    ALLOCATIONS.lock().insert(address, (gpu, memory, size));
    Some(address)
}

pub(crate) fn free(address: usize) {
    crate::streams::synchronize(None);
    require(ALLOCATIONS.lock().remove(&address).is_some(), "memory is freed twice");
}
