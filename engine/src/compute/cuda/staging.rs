//! Copies between ordinary host memory and a GPU, in the order of its own stream.

use crate::Result;
use crate::buffer::Region;
use crate::compute::{View, ViewMut};
use crate::device::TransferDirection::{self, CpuToGpu, GpuToCpu};
use crate::device::{Device, PinnedBuffer, cuda};
use crate::element::DType;

/// A step's tokens and targets fit many times, so uploading them never waits for the device.
const BYTES: usize = 16 << 20;

/// Pinned memory that copies take in turn. When it is used up, the host waits and starts over.
pub(super) struct Staging {
    device: Device,
    pinned: PinnedBuffer<u8>,
    /// Queued copies may still be using this many bytes of it.
    used: usize,
}

impl Staging {
    pub(super) fn new(device: &Device) -> Result<Self> {
        Ok(Self { device: device.clone(), pinned: device.pinned(BYTES)?, used: 0 })
    }

    pub(super) fn synchronize(&mut self) -> Result<()> {
        cuda::synchronize(&self.device, self.device.stream()).map(|()| self.used = 0)
    }

    pub(super) fn upload(&mut self, from: View<'_>, to: ViewMut<'_>) -> Result<()> {
        let to = self.region(to.view().having(from.dtype(), from.shape())?)?;
        for (start, bytes) in (0..).step_by(BYTES).zip(from.flat()?.bytes()?.chunks(BYTES)) {
            let staged = self.take(bytes.len())?;
            // SAFETY: no copy is using these bytes, and none will until this one is queued.
            unsafe { staged.bytes_mut() }.copy_from_slice(bytes);
            // SAFETY: the target is borrowed exclusively, and its later users come behind this copy.
            unsafe { self.queue(CpuToGpu, staged, to.part(start, BYTES)) }?;
        }
        Ok(())
    }

    pub(super) fn download(&mut self, from: View<'_>, to: ViewMut<'_>) -> Result<()> {
        to.view().having(from.dtype(), from.shape())?.flat()?;
        let from = self.region(from)?;
        for (start, bytes) in (0..).step_by(BYTES).zip(to.bytes()?.chunks_mut(BYTES)) {
            let staged = self.take(bytes.len())?;
            // SAFETY: the source is borrowed until the copy has ended.
            unsafe { self.queue(GpuToCpu, from.part(start, BYTES), staged) }?;
            self.synchronize()?;
            // SAFETY: the copy has ended.
            bytes.copy_from_slice(unsafe { staged.bytes() });
        }
        Ok(())
    }

    /// The one `f64` of each, with one wait for all.
    pub(super) fn read_doubles(&mut self, views: &[View<'_>]) -> Result<Vec<f64>> {
        const SIZE: usize = size_of::<f64>();
        let mut values = Vec::new();
        for views in views.chunks(BYTES / SIZE) {
            let staged = self.take(views.len() * SIZE)?;
            for (index, view) in views.iter().enumerate() {
                let from = self.region(view.having(DType::F64, [1, 1])?)?;
                // SAFETY: the source is borrowed until the copy has ended.
                unsafe { self.queue(GpuToCpu, from, staged.part(index * SIZE, SIZE)) }?;
            }
            self.synchronize()?;
            // SAFETY: the copies have ended.
            let bytes = unsafe { staged.bytes() }.as_chunks().0;
            values.extend(bytes.iter().copied().map(f64::from_ne_bytes));
        }
        Ok(values)
    }

    fn region(&self, view: View<'_>) -> Result<Region> {
        Ok(Region::new(
            view.flat()?.address(self.device.ordinal())?,
            view.len() * view.dtype().size(),
        ))
    }

    /// Bytes that no queued copy is using.
    fn take(&mut self, len: usize) -> Result<Region> {
        if self.used + len > BYTES {
            self.synchronize()?;
        }
        let staged = crate::buffer::sealed::Stable::region(&mut self.pinned).part(self.used, len);
        self.used = (self.used + len).next_multiple_of(256);
        Ok(staged)
    }

    /// # Safety
    /// The regions must be equally long and lie where `direction` says.
    unsafe fn queue(&self, direction: TransferDirection, from: Region, to: Region) -> Result<()> {
        let _span = self.device.observe(direction, to.len());
        // SAFETY: the caller's promise, and the pinned side is not used again before a wait.
        unsafe { self.device.driver().copy(self.device.stream(), Some(direction), from, to) }
    }
}

impl Drop for Staging {
    fn drop(&mut self) {
        // The pinned memory goes back to a pool. If this fails, the context is lost with its copies.
        let _ = self.synchronize();
    }
}
