//! What a kind of device must be able to do.

use std::fmt;
use std::sync::Arc;

use super::TransferDirection;
use crate::Result;
use crate::buffer::Region;

/// Which memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Space {
    Device,
    /// The host's, locked so that the device can reach it.
    Pinned,
}

/// A queue of a device's work, as its driver names it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Stream(pub(crate) usize);

/// No method waits for the device, except that `allocate` and `free` may.
pub(crate) trait Driver: fmt::Display + Send + Sync {
    /// CUDA's number for it.
    fn ordinal(&self) -> Option<usize>;

    /// Runs `body` with this as the thread's current device.
    #[cfg_attr(not(feature = "cuda"), expect(dead_code, reason = "only NCCL calls it"))]
    fn enter(&self, body: &mut dyn FnMut()) -> Result<()>;

    /// At least one byte, aligned for any element.
    fn allocate(&self, space: Space, bytes: usize) -> Result<Region>;

    /// # Safety
    /// `region` must have come from `allocate` for this space, and must not be used again.
    unsafe fn free(&self, space: Space, region: Region);

    /// The kernels of one that `is_urgent` start ahead of others that are waiting for room.
    fn new_stream(&self, is_urgent: bool) -> Result<Stream>;

    /// # Safety
    /// `stream` must have come from `new_stream`, and must not be used again.
    #[cfg_attr(not(feature = "cuda"), expect(dead_code, reason = "only NCCL calls it"))]
    unsafe fn drop_stream(&self, stream: Stream);

    /// Queues a copy. With no direction, both sides are on the device.
    ///
    /// # Safety
    /// The regions must be equally long and apart, a host's must be pinned, and nothing else may use
    /// them until an event that is recorded later is done.
    unsafe fn copy(
        &self,
        stream: Stream,
        direction: Option<TransferDirection>,
        from: Region,
        to: Region,
    ) -> Result<()>;

    /// # Safety
    /// As for `copy`.
    unsafe fn zero(&self, stream: Stream, region: Region) -> Result<()>;

    /// An event that is done once the stream's work so far is.
    fn record(&self, stream: Stream) -> Result<usize>;

    /// Holds back the stream's later work until the event is done.
    fn hold(&self, stream: Stream, event: &Event) -> Result<()>;

    fn is_done(&self, event: &Event) -> Result<bool>;

    fn drop_event(&self, event: &Event);
}

/// A point in a stream's work.
pub(crate) struct Event {
    driver: Arc<dyn Driver>,
    #[cfg_attr(not(feature = "cuda"), expect(dead_code, reason = "only CUDA reads it"))]
    pub(super) handle: usize,
}

impl Event {
    pub(crate) fn record(driver: &Arc<dyn Driver>, stream: Stream) -> Result<Self> {
        Ok(Self { handle: driver.record(stream)?, driver: driver.clone() })
    }

    pub(crate) fn is_done(&self) -> Result<bool> {
        self.driver.is_done(self)
    }

    /// Only for a piece of work, whose thread polls.
    pub(crate) async fn done(&self) -> Result<()> {
        while !self.is_done()? {
            crate::work::give_way().await;
        }
        Ok(())
    }

    pub(crate) async fn all_done(events: &[Arc<Self>]) -> Result<()> {
        for event in events {
            event.done().await?;
        }
        Ok(())
    }
}

impl Drop for Event {
    fn drop(&mut self) {
        self.driver.drop_event(self);
    }
}
