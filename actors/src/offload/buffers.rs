//! Buffers that count in their tier for as long as they live.

use std::fmt;
use std::ops::{Deref, DerefMut};

use futures_channel::oneshot;
use rankwise_engine::compute::Tensor;
use rankwise_engine::device::{DeviceBuffer, PinnedBuffer};

use super::usage::Lease;

/// A buffer of `f32` values on an `Offload`'s device. It counts against the device's budget until it is dropped or
/// stored.
pub struct OnDevice {
    pub(super) tensor: Tensor,
    pub(super) lease: Lease,
}

impl OnDevice {
    /// Returns the number of values in the buffer.
    pub fn len(&self) -> usize {
        self.lease.len
    }

    /// Returns whether the buffer has no values.
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// Returns the values as a slice, or `None` if they are on a GPU.
    pub fn as_slice(&self) -> Option<&[f32]> {
        self.tensor.view().host().ok()
    }

    /// Returns the values as a mutable slice, or `None` if they are on a GPU.
    pub fn as_mut_slice(&mut self) -> Option<&mut [f32]> {
        self.tensor.view_mut().host().ok()
    }

    /// Returns the GPU buffer that holds the values, for your own kernels, or `None` if they are not on a GPU.
    pub fn on_gpu(&self) -> Option<&DeviceBuffer<f32>> {
        self.tensor.gpu_buffer()
    }
}

/// A buffer's values, as one row.
pub fn tensor(buffer: &OnDevice) -> &Tensor {
    &buffer.tensor
}

/// A buffer's values, to change or to lend to a collective.
pub fn tensor_mut(buffer: &mut OnDevice) -> &mut Tensor {
    &mut buffer.tensor
}

impl fmt::Debug for OnDevice {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "OnDevice({})", self.len())
    }
}

/// The source of a transfer or a call that is only queued. A device's stream waits for that when its source
/// is dropped, so the caller keeps this for as long as the two are to overlap.
#[derive(Default)]
pub struct Source(
    #[expect(dead_code, reason = "it only holds")] pub(super) Option<oneshot::Receiver<OnDevice>>,
);

/// The way back to a [`Source`].
pub struct SourceSender(pub(super) Option<oneshot::Sender<OnDevice>>);

impl SourceSender {
    /// Hands `buffer` to the caller, or frees it now if nothing is stream-ordered.
    pub fn send(self, buffer: OnDevice) {
        if let Some(sender) = self.0 {
            drop(sender.send(buffer));
        }
    }
}

/// A buffer of `f32` values in host memory, from `Offload::read`. It dereferences to a slice, and is pinned if there is
/// a GPU.
pub struct HostBuffer {
    /// Empty if they are pinned.
    pub(super) plain: Vec<f32>,
    pub(super) pinned: Option<PinnedBuffer<f32>>,
    pub(super) lease: Lease,
}

impl HostBuffer {
    /// The number of its values. Looking at those would wait for a copy.
    pub(super) fn size(&self) -> usize {
        self.lease.len
    }
}

impl Deref for HostBuffer {
    type Target = [f32];

    fn deref(&self) -> &[f32] {
        self.pinned.as_deref().unwrap_or(&self.plain)
    }
}

impl DerefMut for HostBuffer {
    fn deref_mut(&mut self) -> &mut [f32] {
        self.pinned.as_deref_mut().unwrap_or(&mut self.plain)
    }
}

impl fmt::Debug for HostBuffer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "HostBuffer({})", self.len())
    }
}
