//! Buffers that the other processes of a machine read in place.
//!
//! All of a rank's are ranges of one file in memory, so they take one descriptor, and a peer one mapping.

use std::collections::BTreeMap;
use std::fs::File;
use std::io;
use std::os::fd::AsRawFd;
use std::os::unix::fs::MetadataExt;
use std::panic::{RefUnwindSafe, UnwindSafe};
use std::sync::Arc;

use memmap2::{MmapOptions, MmapRaw};
use parking_lot::Mutex;
use rustix::process::{Resource, getrlimit};

use super::Region;
use crate::fork::Process;

/// A multiple of every page size in use.
const GRANULE: usize = 64 << 10;

/// It has no name, so nothing is left behind and the limits of `/dev/shm` do not apply.
pub(crate) fn file_in_memory() -> io::Result<File> {
    #[cfg(target_os = "linux")]
    return Ok(rustix::fs::memfd_create("rankwise", rustix::fs::MemfdFlags::CLOEXEC)?.into());
    #[cfg(not(target_os = "linux"))]
    tempfile::tempfile()
}

/// How another process finds some bytes of a [`SharedMemory`].
#[derive(Clone, Copy)]
pub(crate) struct Location {
    /// The file's number in its owner's process.
    pub(crate) descriptor: u64,
    pub(crate) inode: u64,
    pub(crate) offset: u64,
}

/// One rank's file. It never shrinks, so a peer's mapping of it stays valid.
#[derive(Default)]
pub struct SharedMemory(Mutex<State>);

#[derive(Default)]
struct State {
    /// With its inode. The first buffer makes it.
    file: Option<(File, u64)>,
    /// Each buffer's length, by its offset in the file.
    lengths: BTreeMap<usize, usize>,
    /// Each buffer's offset, by its address.
    offsets: BTreeMap<usize, usize>,
}

impl SharedMemory {
    /// At least `bytes` of zeros, in the first gap that has room.
    pub(super) fn allocate(self: &Arc<Self>, bytes: usize) -> io::Result<Allocation> {
        let len =
            bytes.max(1).checked_next_multiple_of(GRANULE).ok_or(io::ErrorKind::OutOfMemory)?;
        let State { file, lengths, offsets } = &mut *self.0.lock();
        let (file, _) = match file {
            Some(made) => made,
            None => {
                let made = file_in_memory()?;
                let inode = made.metadata()?.ino();
                file.insert((made, inode))
            }
        };
        let mut offset = 0;
        for (&start, &used) in lengths.iter() {
            if start - offset >= len {
                break;
            }
            offset = start + used;
        }
        // Growing past `ulimit -f` would end the process with a signal.
        if getrlimit(Resource::Fsize).current.is_some_and(|limit| (offset + len) as u64 > limit) {
            return Err(io::ErrorKind::FileTooLarge.into());
        }
        let map = MmapOptions::new().offset(offset as u64).len(len).map_raw(&*file)?;
        file.set_len(file.metadata()?.len().max((offset + len) as u64))?;
        lengths.insert(offset, len);
        offsets.insert(map.as_ptr().addr(), offset);
        Ok(Allocation { map, memory: self.clone(), process: Process::current() })
    }

    /// Where `region` is, if it is part of one of the buffers.
    pub(crate) fn locate(&self, region: Region) -> Option<Location> {
        let (state, address) = (self.0.lock(), region.start().addr());
        let (start, offset) = state.offsets.range(..=address).next_back()?;
        let (file, inode) = state.file.as_ref()?;
        (address - start + region.len() <= *state.lengths.get(offset)?).then(|| Location {
            descriptor: file.as_raw_fd() as u64,
            inode: *inode,
            offset: (offset + (address - start)) as u64,
        })
    }
}

/// One buffer's memory, aligned to a page.
pub(super) struct Allocation {
    map: MmapRaw,
    memory: Arc<SharedMemory>,
    process: Process,
}

// Only its drop uses the lock, and nothing there can panic.
impl UnwindSafe for Allocation {}
impl RefUnwindSafe for Allocation {}

impl Allocation {
    pub(super) fn start(&self) -> *mut u8 {
        self.map.as_mut_ptr()
    }
}

impl Drop for Allocation {
    fn drop(&mut self) {
        // A forked child shares the pages, which are still its parent's.
        if self.process.has_forked() {
            return;
        }
        // SAFETY: this zeroes the pages, and nothing refers to them any more.
        #[cfg(target_os = "linux")]
        let is_zeroed =
            unsafe { self.map.unchecked_advise(memmap2::UncheckedAdvice::Remove) }.is_ok();
        #[cfg(not(target_os = "linux"))]
        let is_zeroed = false;
        if !is_zeroed {
            // SAFETY: the mapping is writable, and nothing refers to it any more.
            unsafe { self.start().write_bytes(0, self.map.len()) };
        }
        let mut state = self.memory.0.lock();
        if let Some(offset) = state.offsets.remove(&self.map.as_ptr().addr()) {
            state.lengths.remove(&offset);
        }
    }
}

#[cfg(all(test, target_os = "linux"))]
mod tests {
    use super::*;
    use crate::buffer::OwnedSlice;

    #[test]
    fn a_freed_range_is_given_out_again_as_zeros_and_only_buffers_are_located() {
        let memory = Arc::<SharedMemory>::default();
        let zeros = |len| OwnedSlice::<u8>::zeros(Some(&memory), len).unwrap();
        let offset = |bytes: &[u8]| memory.locate(Region::of(bytes)).map(|it| it.offset as usize);
        let (mut first, second) = (zeros(2 * GRANULE), zeros(1));
        first.fill(7);
        assert_eq!([&first[5..], &second, &[0; 9]].map(offset), [Some(5), Some(2 * GRANULE), None]);
        drop(first);
        let (large, small) = (zeros(3 * GRANULE), zeros(GRANULE));
        assert_eq!([&large[..], &small].map(offset), [Some(3 * GRANULE), Some(0)]);
        assert!(small.iter().all(|&byte| byte == 0));
    }
}
