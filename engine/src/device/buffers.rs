//! Buffers in a device's memory, and in pinned memory.

use std::ffi::c_void;
use std::fmt;
use std::marker::PhantomData;
use std::ops::{Deref, DerefMut};
use std::sync::Arc;

use super::order::{LastUse, Residence};
use super::{Block, Device, Event, Stream};
use crate::buffer::sealed::Stable;
use crate::buffer::{Buffer, Region};
use crate::element::Element;
use crate::{Result, error};

/// How often the host looks whether a copy has let go of pinned memory.
const COPY_POLL: std::time::Duration = std::time::Duration::from_micros(50);

/// A flat buffer in a device's memory, which any async call of a group can take.
///
/// A call first waits for the work that was queued on the buffer's [`stream`](Self::stream) before it, and finishes
/// when the device is done with the buffer. A call through `Group::stream_ordered` finishes earlier, and the buffer's
/// stream then waits for it from when the buffer is next used or dropped.
pub struct DeviceBuffer<T> {
    device: Device,
    region: Region,
    stream: Stream,
    last_use: Arc<LastUse>,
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
    /// Allocates a buffer of `len` zeros on this device. It fails if the device is out of memory.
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
            last_use: Arc::default(),
            owner: Arc::new(block),
            element: PhantomData,
        })
    }

    /// Allocates a buffer of `len` zeros in pinned (page-locked) host memory, which this device copies to and from
    /// directly. It fails if the memory cannot be allocated.
    #[doc(alias = "pin_memory")]
    pub fn pinned<T: Element>(&self, len: usize) -> Result<PinnedBuffer<T>> {
        let block = self.core.pinned.take(bytes_of::<T>(len)?)?;
        // SAFETY: the block is ours, and zero is a value of every element.
        unsafe { block.region().bytes_mut() }.fill(0);
        Ok(PinnedBuffer::of(block))
    }
}

/// Pinned memory that holds whatever its last user left, for values that are about to be set.
pub fn pinned_as_left(device: &Device, len: usize) -> Result<PinnedBuffer<f32>> {
    device.core.pinned.take(bytes_of::<f32>(len)?).map(PinnedBuffer::of)
}

impl<T: Element> DeviceBuffer<T> {
    /// Wraps device memory that another library has allocated and uses on `stream`, a `CUstream`, without copying it.
    /// The buffer keeps `owner` alive for as long as the memory is used.
    ///
    /// # Safety
    /// `start` must point to `len` valid elements on `device`, in its primary context. They and `stream` must stay
    /// alive until `owner` is dropped. Work that uses them must be on `stream`, and none may be queued while a call has
    /// the buffer.
    pub unsafe fn from_raw(
        device: &Device,
        start: *mut T,
        len: usize,
        stream: *mut c_void,
        owner: impl Send + Sync + 'static,
    ) -> Self {
        let (region, stream) =
            (Region::new(start.cast(), len * size_of::<T>()), Stream(stream as usize));
        let owner = Arc::new(owner);
        Self {
            device: device.clone(),
            region,
            stream,
            last_use: LastUse::keeping(owner.clone()),
            owner,
            element: PhantomData,
        }
    }

    /// Moves it to the device's own stream, behind the work that is queued on its present one. That makes
    /// a buffer on a thread's default stream safe to use from other threads.
    #[doc(hidden)]
    pub fn handed_over(mut self) -> Result<Self> {
        let stream = self.device.core.work;
        self.device.driver().hold(stream, &*self.place().ready()?)?;
        (self.stream, self.last_use) = (stream, self.last_use.lent());
        Ok(self)
    }

    pub(crate) fn place(&self) -> Residence<'_> {
        Residence { device: &self.device, stream: self.stream, last_use: &self.last_use }
    }

    /// Returns the number of elements in the buffer.
    pub fn len(&self) -> usize {
        self.region.len() / size_of::<T>()
    }

    /// Returns whether the buffer has no elements.
    pub fn is_empty(&self) -> bool {
        self.region.is_empty()
    }

    /// Returns the device that holds the buffer.
    pub fn device(&self) -> &Device {
        &self.device
    }

    /// Returns the buffer's address on the device, for your own kernels. After a stream-ordered call, call this or
    /// [`stream`](Self::stream) again before you launch one, since that is what makes the stream wait for the call.
    #[doc(alias = "data_ptr")]
    pub fn as_ptr(&self) -> *mut T {
        self.place().join();
        self.region.start().cast()
    }

    /// Returns the `CUstream` on which your own kernels must use this buffer. It also makes that stream wait for any
    /// stream-ordered call that has used the buffer.
    pub fn stream(&self) -> *mut c_void {
        self.place().join();
        self.stream.0 as _
    }

    /// Splits the buffer in two with no copy: it keeps the elements before `at`, and returns the rest. It returns
    /// `None` if `at` is past the end.
    pub fn split_off(&mut self, at: usize) -> Option<Self> {
        let at = (at <= self.len()).then(|| at * size_of::<T>())?;
        let region = self.region.part(at, usize::MAX);
        self.region = self.region.part(0, at);
        let (owner, last_use) = (self.owner.clone(), self.last_use.split());
        Some(Self { device: self.device.clone(), owner, last_use, region, ..*self })
    }
}

impl<T> Drop for DeviceBuffer<T> {
    /// The memory's next user works on this stream, and knows nothing of the others.
    fn drop(&mut self) {
        if !self.device.core.process.has_forked() {
            Residence { device: &self.device, stream: self.stream, last_use: &self.last_use }
                .join();
        }
    }
}

impl<T: Element> Stable for DeviceBuffer<T> {
    fn region(&mut self) -> Region {
        self.region
    }

    fn residence(&self) -> Option<Residence<'_>> {
        Some(self.place())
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

/// A slice in pinned (page-locked) host memory, from [`Device::pinned`]. A device copies to and from it directly, and
/// any async call of a group can take it.
pub struct PinnedBuffer<T> {
    /// A queued copy keeps it from its pool.
    pub(super) block: Arc<Block>,
    /// The end of the last copy that was queued on it.
    pub(super) last_copy: Option<Arc<Event>>,
    element: PhantomData<T>,
}

impl<T> PinnedBuffer<T> {
    fn of(block: Block) -> Self {
        Self { block: Arc::new(block), last_copy: None, element: PhantomData }
    }

    /// Its memory, once no copy is using that. After an error the device copies nothing any more.
    fn idle_region(&self) -> Region {
        while self.last_copy.as_ref().is_some_and(|copy| copy.is_done().is_ok_and(|done| !done)) {
            std::thread::sleep(COPY_POLL);
        }
        self.block.region()
    }
}

impl<T: Element> Deref for PinnedBuffer<T> {
    type Target = [T];

    fn deref(&self) -> &[T] {
        let region = self.idle_region();
        // SAFETY: the block is ours, aligned, and holds valid elements.
        unsafe { std::slice::from_raw_parts(region.start().cast(), region.len() / size_of::<T>()) }
    }
}

impl<T: Element> DerefMut for PinnedBuffer<T> {
    fn deref_mut(&mut self) -> &mut [T] {
        let region = self.idle_region();
        // SAFETY: as above.
        unsafe {
            std::slice::from_raw_parts_mut(region.start().cast(), region.len() / size_of::<T>())
        }
    }
}

impl<T: Element> Stable for PinnedBuffer<T> {
    fn region(&mut self) -> Region {
        self.idle_region()
    }
}

impl<T: Element> Buffer for PinnedBuffer<T> {
    type Element = T;
}

impl<T: Element> fmt::Debug for PinnedBuffer<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "PinnedBuffer({} of {})", self.block.region().len() / size_of::<T>(), T::DTYPE)
    }
}
