//! Device and pinned memory.

use std::alloc::Layout;
use std::collections::BTreeMap;
use std::io::Write;

use parking_lot::Mutex;

use crate::{broken, require, setting};

/// Set in device addresses, so that the host crashes if it uses one.
const DEVICE_BIT: usize = 1 << 62;
/// What new memory holds, and the target of a copy until it is done. It is NaN in every float type.
pub(crate) const POISON: u8 = 0xff;
const ALIGNMENT: usize = 256;

/// The GPU, or none for pinned memory, and the size, by the address.
static ALLOCATIONS: Mutex<BTreeMap<usize, (Option<usize>, usize)>> = Mutex::new(BTreeMap::new());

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
        let Some((&base, &(owner, size))) = allocations.range(..=address).next_back() else {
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

/// From a device's address to the end of its allocation.
pub(crate) fn rest_of(address: usize, gpu: usize) -> Span {
    let Span { start, .. } = Span::of(address, 0, Some(gpu));
    let end =
        ALLOCATIONS.lock().range(..=address).next_back().map_or(0, |(base, (_, size))| base + size);
    Span { start, len: end - address }
}

pub(crate) fn capacity() -> usize {
    setting("STANDIN_MEMORY", 8 << 30)
}

pub(crate) fn free_bytes(gpu: usize) -> usize {
    let allocations = ALLOCATIONS.lock();
    let own = allocations.values().filter(|(owner, _)| *owner == Some(gpu));
    capacity().saturating_sub(own.map(|(_, size)| size).sum())
}

pub(crate) fn allocate(gpu: Option<usize>, size: usize) -> Option<usize> {
    require(size > 0, "an allocation is empty");
    if size > gpu.map_or(8 << 30, free_bytes) {
        return None;
    }
    if let Some(log) = std::env::var_os("STANDIN_ALLOCATIONS") {
        let mut log = std::fs::File::options().create(true).append(true).open(log).unwrap();
        log.write_all(format!("{size} bytes of {gpu:?}\n").as_bytes()).unwrap();
    }
    // SAFETY: the size is not zero, and the memory is checked before it is filled.
    let start = unsafe {
        let start = std::ptr::NonNull::new(std::alloc::alloc(
            Layout::from_size_align(size, ALIGNMENT).ok()?,
        ))?;
        start.write_bytes(POISON, size);
        start
    };
    let address = start.as_ptr() as usize | gpu.map_or(0, |_| DEVICE_BIT);
    ALLOCATIONS.lock().insert(address, (gpu, size));
    if let Some(gpu) = gpu {
        let used = capacity() - free_bytes(gpu);
        crate::counters::count(gpu, |it| it.peak_bytes = it.peak_bytes.max(used));
    }
    Some(address)
}

pub(crate) fn free(address: usize) {
    crate::streams::synchronize(None);
    let (_, size) =
        ALLOCATIONS.lock().remove(&address).unwrap_or_else(|| broken("memory is freed twice"));
    crate::streams::forget(Span { start: address & !DEVICE_BIT, len: size });
    // SAFETY: it was allocated with this layout, and no stream is using it.
    unsafe {
        std::alloc::dealloc(
            (address & !DEVICE_BIT) as *mut u8,
            Layout::from_size_align(size, ALIGNMENT).unwrap(),
        )
    };
}
