//! Reads another process's memory: with one copy, or in place if it is shared.

use std::fs::File;
use std::io;
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};
use std::sync::OnceLock;

use memmap2::{MmapOptions, MmapRaw};
use serde::{Deserialize, Serialize};

use super::Placement;
use crate::Result;
use crate::buffer::Region;
use crate::buffer::shared::Location;
use crate::transport::LinkError;
use crate::transport::window::RemoteMemory;

/// A process, and a random word in its memory that proves its identity. A process id alone may
/// belong to another namespace, or be given to a new process.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(super) struct Process {
    pid: i32,
    cookie: u64,
    cookie_address: u64,
}

impl Process {
    pub(super) fn this(placement: &Placement) -> Result<Self> {
        static COOKIE: OnceLock<u64> = OnceLock::new();
        let fresh = u64::from_ne_bytes(placement.machine.random()?);
        let cookie = COOKIE.get_or_init(|| fresh);
        if let Some(launcher) = placement.launcher.filter(|_| placement.single_copy) {
            allow_reads_by_descendants_of(launcher);
        }
        Ok(Self {
            pid: std::process::id() as i32,
            cookie: *cookie,
            cookie_address: std::ptr::from_ref(cookie).expose_provenance() as u64,
        })
    }

    /// Fills `into` from `address`.
    #[cfg(target_os = "linux")]
    pub(super) fn copy(&self, address: u64, into: &mut [u8]) -> io::Result<()> {
        let span = |start: *mut u8, iov_len| libc::iovec { iov_base: start.cast(), iov_len };
        let foreign = |address: u64| std::ptr::without_provenance_mut(address as usize);
        let mut cookie = [0; 8];
        let local = [span(cookie.as_mut_ptr(), 8), span(into.as_mut_ptr(), into.len())];
        let remote = [span(foreign(self.cookie_address), 8), span(foreign(address), into.len())];
        // SAFETY: both arrays have two entries, and the local ones are buffers that we may write.
        // The kernel checks the remote ones.
        let copied =
            unsafe { libc::process_vm_readv(self.pid, local.as_ptr(), 2, remote.as_ptr(), 2, 0) };
        if copied < 0 {
            Err(io::Error::last_os_error())
        } else if u64::from_ne_bytes(cookie) != self.cookie {
            Err(io::Error::from_raw_os_error(libc::ESRCH))
        } else if copied as usize != 8 + into.len() {
            Err(io::Error::from_raw_os_error(libc::EFAULT))
        } else {
            Ok(())
        }
    }

    #[cfg(not(target_os = "linux"))]
    pub(super) fn copy(&self, _address: u64, _into: &mut [u8]) -> io::Result<()> {
        Err(io::Error::new(io::ErrorKind::Unsupported, "only Linux can"))
    }
}

/// A link's way into the sending process.
pub(super) struct Remote {
    process: Process,
    /// All of its shared memory, as far as that had grown. An error is kept, so that it is logged once.
    mapped: Option<io::Result<MmapRaw>>,
}

impl Remote {
    pub(super) fn new(process: Process) -> Self {
        Self { process, mapped: None }
    }

    fn open(&self, Location { descriptor, inode, .. }: Location) -> io::Result<MmapRaw> {
        // If the sender has gone, the path may lead to anything.
        let path = format!("/proc/{}/fd/{descriptor}", self.process.pid);
        let flags = libc::O_NONBLOCK | libc::O_NOCTTY;
        let file = File::options().read(true).custom_flags(flags).open(path)?;
        if file.metadata()?.ino() != inode {
            return Err(io::ErrorKind::NotFound.into());
        }
        MmapOptions::new().map_raw_read_only(&file)
    }
}

impl RemoteMemory for Remote {
    fn map(&mut self, location: Location, len: usize) -> Option<Region> {
        let end = (location.offset as usize).checked_add(len)?;
        if self.mapped.as_ref().is_none_or(|it| it.as_ref().is_ok_and(|map| map.len() < end)) {
            self.mapped = Some(self.open(location).inspect_err(|error| {
                tracing::warn!(%error, "a peer's shared buffers cannot be mapped, and are copied");
            }));
        }
        let map = self.mapped.as_ref()?.as_ref().ok().filter(|map| map.len() >= end)?;
        Some(Region::new(map.as_ptr().cast_mut(), end).part(end - len, len))
    }

    fn read(&self, address: u64, into: &mut [u8]) -> Result<(), LinkError> {
        self.process.copy(address, into).map_err(|error| match error.raw_os_error() {
            Some(libc::ESRCH) => LinkError::Closed,
            _ => LinkError::Broken(format!("its memory could not be read: {error}")),
        })
    }
}

/// Yama, which Ubuntu turns on, lets a process be read only by its ancestors unless it names one.
#[cfg(target_os = "linux")]
fn allow_reads_by_descendants_of(launcher: i32) {
    use rustix::process::{PTracer, Pid, set_ptracer};
    // It fails where there is no Yama, and then nothing stands in the way.
    let _ = Pid::from_raw(launcher).map(|pid| set_ptracer(PTracer::ProcessID(pid)));
}

#[cfg(not(target_os = "linux"))]
fn allow_reads_by_descendants_of(_launcher: i32) {}
