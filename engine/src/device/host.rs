//! The host as a device. Its memory is the heap, and its work is done as it is queued.

use std::alloc::{self, Layout};
use std::fmt;

use super::TransferDirection;
use super::driver::{Driver, Event, Space, Stream};
use crate::buffer::Region;
use crate::{Result, error};

pub(super) struct Host;

fn layout(bytes: usize) -> Option<Layout> {
    Layout::from_size_align(bytes.max(1), 256).ok()
}

impl fmt::Display for Host {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("host")
    }
}

impl Driver for Host {
    fn ordinal(&self) -> Option<usize> {
        None
    }

    fn enter(&self, body: &mut dyn FnMut()) -> Result<()> {
        body();
        Ok(())
    }

    fn allocate(&self, _: Space, bytes: usize) -> Result<Region> {
        // SAFETY: the layout's size is not zero.
        let start = layout(bytes).map(|layout| unsafe { alloc::alloc_zeroed(layout) });
        let start = start.filter(|start| !start.is_null());
        let refused = || error::system(format!("allocate {bytes} bytes"), "out of memory");
        Ok(Region::new(start.ok_or_else(refused)?, bytes))
    }

    unsafe fn free(&self, _: Space, region: Region) {
        if let Some(layout) = layout(region.len()) {
            // SAFETY: the caller's promise, and the layout is the one it was allocated with.
            unsafe { alloc::dealloc(region.start(), layout) };
        }
    }

    fn new_stream(&self, _: bool) -> Result<Stream> {
        Ok(Stream(0))
    }

    unsafe fn drop_stream(&self, _: Stream) {}

    unsafe fn copy(
        &self,
        _: Stream,
        _: Option<TransferDirection>,
        from: Region,
        to: Region,
    ) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe { to.bytes_mut().copy_from_slice(from.bytes()) };
        Ok(())
    }

    unsafe fn zero(&self, _: Stream, region: Region) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe { region.bytes_mut().fill(0) };
        Ok(())
    }

    fn record(&self, _: Stream) -> Result<usize> {
        Ok(0)
    }

    fn hold(&self, _: Stream, _: &Event) -> Result<()> {
        Ok(())
    }

    fn is_done(&self, _: &Event) -> Result<bool> {
        Ok(true)
    }

    fn drop_event(&self, _: &Event) {}
}
