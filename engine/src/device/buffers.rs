//! Buffers in a device's memory, and in pinned memory.

use std::ffi::c_void;
use std::fmt;
use std::marker::PhantomData;
use std::ops::{Deref, DerefMut};
use std::sync::Arc;

use super::{Block, Device, Event, Stream};
use crate::buffer::sealed::Stable;
use crate::buffer::{Buffer, Region};
use crate::element::Element;
use crate::{Result, error};

/// Where a buffer lies, and the stream on which its user works with it.
#[derive(Clone, Copy)]
pub struct Residence<'a>(pub(crate) &'a Device, pub(crate) Stream);

/// The device that a call's buffers are on, and the events after which they may be used.
pub(crate) struct Placed {
    pub(crate) device: Device,
    pub(crate) ready: Vec<Event>,
}

impl Placed {
    /// It must be called on the user's thread, since a stream may be that thread's own.
    pub(crate) fn new<'a>(
        first: &Device,
        buffers: impl Iterator<Item = Option<Residence<'a>>>,
    ) -> Result<Self, String> {
        let mut streams = Vec::new();
        for buffer in buffers {
            match buffer {
                Some(Residence(device, stream)) if device == first => {
                    streams.extend((!streams.contains(&stream)).then_some(stream));
                }
                _ => return Err(format!("some of its buffers are on {first}, and some are not")),
            }
        }
        let ready = streams.into_iter().map(|stream| Event::record(first.driver(), stream));
        Ok(Self {
            device: first.clone(),
            ready: ready.collect::<Result<_>>().map_err(|e| e.to_string())?,
        })
    }
}

/// Elements in a device's memory. Any async call of a group takes it.
///
/// A call waits for the work that was queued on the buffer's [`stream`](Self::stream) when it was
/// made, and ends when the device has finished with the buffer.
pub struct DeviceBuffer<T> {
    device: Device,
    region: Region,
    stream: Stream,
    owner: Arc<dyn Send + Sync>,
    element: PhantomData<T>,
}

// SAFETY: a shared buffer gives out only its address.
unsafe impl<T: Element> Sync for DeviceBuffer<T> {}

fn bytes_of<T>(len: usize) -> Result<usize> {
    let too_long = || error::system(format!("allocate {len} elements"), "no memory is that large");
    len.checked_mul(size_of::<T>())
        .filter(|&bytes| bytes <= isize::MAX as usize)
        .ok_or_else(too_long)
}

impl Device {
    /// A buffer of zeros on this device.
    pub fn zeros<T: Element>(&self, len: usize) -> Result<DeviceBuffer<T>> {
        let buffer = self.empty(len)?;
        if len > 0 {
            // SAFETY: the block is ours. Its earlier and later users all work after this stream.
            unsafe { self.driver().zero(buffer.stream, buffer.region) }?;
        }
        Ok(buffer)
    }

    /// A buffer that holds whatever its memory's last user left, which may be no value of `T`.
    pub(crate) fn empty<T: Element>(&self, len: usize) -> Result<DeviceBuffer<T>> {
        let block = self.pool.take(bytes_of::<T>(len)?)?;
        let (region, stream) = (block.region(), self.core.work);
        Ok(DeviceBuffer {
            device: self.clone(),
            region,
            stream,
            owner: Arc::new(block),
            element: PhantomData,
        })
    }

    /// A buffer of zeros in host memory that this device copies to and from directly.
    pub fn pinned<T: Element>(&self, len: usize) -> Result<PinnedBuffer<T>> {
        let block = self.core.pinned.take(bytes_of::<T>(len)?)?;
        // SAFETY: the block is ours, and zero is a value of every element.
        unsafe { block.region().bytes_mut() }.fill(0);
        Ok(PinnedBuffer(block, PhantomData))
    }
}

impl<T: Element> DeviceBuffer<T> {
    /// A buffer over memory that another library has allocated, and works with on `stream`, a
    /// `CUstream`. It keeps `owner` for as long as the memory is used.
    ///
    /// # Safety
    /// `start` must point to `len` valid elements on `device`, in its primary context. They and
    /// `stream` must stay alive until `owner` is dropped. Work that uses them must be on `stream`,
    /// and none may be queued while a call has the buffer.
    pub unsafe fn from_raw(
        device: &Device,
        start: *mut T,
        len: usize,
        stream: *mut c_void,
        owner: impl Send + Sync + 'static,
    ) -> Self {
        let (region, stream) =
            (Region::new(start.cast(), len * size_of::<T>()), Stream(stream as usize));
        Self {
            device: device.clone(),
            region,
            stream,
            owner: Arc::new(owner),
            element: PhantomData,
        }
    }

    /// Moves it to the device's own stream, behind the work that is queued on its present one. That makes
    /// a buffer on a thread's default stream safe to use from other threads.
    #[doc(hidden)]
    pub fn handed_over(self) -> Result<Self> {
        let (driver, stream) = (self.device.driver(), self.device.core.work);
        driver.hold(stream, &Event::record(driver, self.stream)?)?;
        Ok(Self { stream, ..self })
    }

    /// The number of elements.
    pub fn len(&self) -> usize {
        self.region.len() / size_of::<T>()
    }

    /// Whether there are none.
    pub fn is_empty(&self) -> bool {
        self.region.is_empty()
    }

    /// The device that it is on.
    pub fn device(&self) -> &Device {
        &self.device
    }

    /// Its address on the device, for your own kernels.
    pub fn as_ptr(&self) -> *mut T {
        self.region.start().cast()
    }

    /// The `CUstream` that those kernels must run on.
    pub fn stream(&self) -> *mut c_void {
        self.stream.0 as _
    }

    /// Keeps the elements before `at` and returns the rest, or `None` if `at` is past the end.
    pub fn split_off(&mut self, at: usize) -> Option<Self> {
        let at = (at <= self.len()).then(|| at * size_of::<T>())?;
        let region = self.region.part(at, usize::MAX);
        self.region = self.region.part(0, at);
        Some(Self { device: self.device.clone(), owner: self.owner.clone(), region, ..*self })
    }
}

impl<T: Element> Stable for DeviceBuffer<T> {
    fn region(&mut self) -> Region {
        self.region
    }

    fn residence(&self) -> Option<Residence<'_>> {
        Some(Residence(&self.device, self.stream))
    }
}

impl<T: Element> Buffer for DeviceBuffer<T> {
    type Element = T;
}

impl<T: Element> fmt::Debug for DeviceBuffer<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "DeviceBuffer({} of {} on {})", self.len(), T::DTYPE, self.device)
    }
}

/// A slice in pinned host memory, from a device's pool. Any async call of a group takes it.
pub struct PinnedBuffer<T>(Block, PhantomData<T>);

impl<T: Element> Deref for PinnedBuffer<T> {
    type Target = [T];

    fn deref(&self) -> &[T] {
        let region = self.0.region();
        // SAFETY: the block is ours, aligned, and holds valid elements.
        unsafe { std::slice::from_raw_parts(region.start().cast(), region.len() / size_of::<T>()) }
    }
}

impl<T: Element> DerefMut for PinnedBuffer<T> {
    fn deref_mut(&mut self) -> &mut [T] {
        let region = self.0.region();
        // SAFETY: as above.
        unsafe {
            std::slice::from_raw_parts_mut(region.start().cast(), region.len() / size_of::<T>())
        }
    }
}

impl<T: Element> Stable for PinnedBuffer<T> {
    fn region(&mut self) -> Region {
        self.0.region()
    }
}

impl<T: Element> Buffer for PinnedBuffer<T> {
    type Element = T;
}

impl<T: Element> fmt::Debug for PinnedBuffer<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "PinnedBuffer({} of {})", self.len(), T::DTYPE)
    }
}
