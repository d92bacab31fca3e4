//! Copies to, from and within a device.

use super::TransferDirection::{self, CpuToGpu, GpuToCpu};
use super::{Device, DeviceBuffer, Event, Stream};
use crate::buffer::{Buffer, Region};
use crate::element::{DType, Element};
use crate::pending::{Pending, Promise};
use crate::work::{give_way, note_progress};
use crate::{Result, error};

/// The driver blocks on ordinary host memory, so that goes through two pinned blocks of this size.
const PIECE_BYTES: usize = 2 << 20;

impl Device {
    /// Starts copying `from` into `to`, and gives both back when it is done. It fails unless they have the same length,
    /// at least one is on this device, and neither is on another. It is fastest with a
    /// [`PinnedBuffer`](super::PinnedBuffer) on the host's side.
    pub fn copy<I: Buffer, O: Buffer<Element = I::Element>>(
        &self,
        from: I,
        to: O,
    ) -> Pending<(I, O)> {
        self.copy_then(from, to, |buffers| buffers)
    }

    /// Starts copying `values` into a new buffer on this device, like `tensor.to(device)`. It fails if the device is
    /// out of memory.
    pub fn upload<T: Element>(&self, values: Vec<T>) -> Pending<DeviceBuffer<T>> {
        match self.zeros(values.len()) {
            Ok(buffer) => self.copy_then(values, buffer, |(_, buffer)| buffer),
            Err(error) => {
                let (promise, pending) = Promise::new(self.waiting());
                promise.resolve(Err(error));
                pending
            }
        }
    }

    fn copy_then<I: Buffer, O: Buffer<Element = I::Element>, R: Send + 'static>(
        &self,
        mut from: I,
        mut to: O,
        give: fn((I, O)) -> R,
    ) -> Pending<R> {
        let (promise, pending) = Promise::new(self.waiting());
        if self.core.process.has_forked() {
            return pending;
        }
        let lengths =
            [from.region(), to.region()].map(|region| region.len() / size_of::<I::Element>());
        let sides = [from.residence(), to.residence()];
        let refuse = |reason: String| Err(error::system(format!("copy on {self}"), reason));
        let direction = match &sides {
            _ if lengths[0] != lengths[1] => {
                refuse(format!("the buffers have {} and {} elements", lengths[0], lengths[1]))
            }
            [None, None] => refuse("neither buffer is on a device".to_owned()),
            _ if sides.iter().flatten().any(|side| side.device != self) => {
                refuse("a buffer is on another device".to_owned())
            }
            [None, _] => Ok(Some(CpuToGpu)),
            [_, None] => Ok(Some(GpuToCpu)),
            _ => Ok(None),
        };
        let ready = sides.iter().flatten().map(|side| side.ready());
        let plan =
            direction.and_then(|direction| Ok((direction, ready.collect::<Result<Vec<_>>>()?)));
        let (direction, ready) = match plan {
            Ok(plan) => plan,
            Err(error) => {
                promise.give_back(Some(give((from, to))), Err(error));
                return pending;
            }
        };
        let device = self.clone();
        self.owner().spawn(async move || {
            let copied = async {
                Event::all_done(&ready).await?;
                // SAFETY: this task owns both buffers, and is never dropped before its end.
                unsafe { device.transfer(direction, from.region(), to.region()) }.await
            };
            let copied = copied.await;
            if direction == Some(GpuToCpu) && I::Element::DTYPE == DType::Bool && copied.is_ok() {
                // A kernel, or a call that failed, may have left any bytes.
                // SAFETY: this task owns the host's buffer, and the copy has ended.
                unsafe { to.region().make_bools() };
            }
            match copied {
                Ok(()) => promise.resolve(Ok(give((from, to)))),
                Err(error) => promise.resolve(Err(error)),
            }
        });
        pending
    }

    /// Copies on the stream for this direction. Only a piece of work may await it, and to its end.
    ///
    /// # Safety
    /// The regions must be equally long and apart, lie where `direction` says, and be unused by
    /// anything else until it ends.
    pub(crate) async unsafe fn transfer(
        &self,
        direction: Option<TransferDirection>,
        from: Region,
        to: Region,
    ) -> Result<()> {
        if to.is_empty() {
            return Ok(());
        }
        let _span = direction.map(|direction| self.observe(direction, to.len()));
        let on_host = direction.map(|direction| if direction == CpuToGpu { from } else { to });
        if self.ordinal().is_none() || on_host.is_none_or(|region| self.core.pinned.holds(region)) {
            // SAFETY: the caller's promise.
            return unsafe { self.queue(direction, from, to) }?.done().await;
        }
        let piece = to.len().min(PIECE_BYTES);
        let blocks = [self.core.pinned.take(piece)?, self.core.pinned.take(piece)?];
        let mut in_flight: Option<(Event, Region, Region)> = None;
        // One more turn than there are pieces: each turn queues one, and finishes the one before.
        for (index, start) in (0..to.len() + piece).step_by(piece).enumerate() {
            let (from, to) = (from.part(start, piece), to.part(start, piece));
            let pinned = blocks[index % 2].region().part(0, to.len());
            // SAFETY: the caller's promise. This block's last copy was finished in the turn before.
            let queued = (!to.is_empty()).then(|| unsafe {
                if direction == Some(GpuToCpu) {
                    return self.queue(direction, from, pinned);
                }
                pinned.bytes_mut().copy_from_slice(from.bytes());
                self.queue(direction, pinned, to)
            });
            if let Some((event, pinned, to)) = in_flight.take() {
                event.done().await?;
                if direction == Some(GpuToCpu) {
                    // SAFETY: the caller's promise, and the device has finished with the block.
                    unsafe { to.bytes_mut().copy_from_slice(pinned.bytes()) };
                }
                note_progress();
                give_way().await;
            }
            in_flight = queued.transpose()?.map(|event| (event, pinned, to));
        }
        Ok(())
    }

    pub(super) fn copy_stream(&self, direction: Option<TransferDirection>) -> Stream {
        if direction == Some(GpuToCpu) { self.core.downloads } else { self.core.uploads }
    }

    /// # Safety
    /// As for `transfer`, until the event is done. The host's side must be pinned.
    unsafe fn queue(
        &self,
        direction: Option<TransferDirection>,
        from: Region,
        to: Region,
    ) -> Result<Event> {
        let stream = self.copy_stream(direction);
        // SAFETY: the caller's promise.
        unsafe { self.driver().copy(stream, direction, from, to) }?;
        Event::record(self.driver(), stream)
    }
}

impl<T: Element> DeviceBuffer<T> {
    /// Starts copying the elements to a new `Vec` on the host, like `tensor.cpu()`, and gives the buffer back together
    /// with that `Vec`.
    pub fn download(self) -> Pending<(Self, Vec<T>)> {
        let (device, values) = (self.device().clone(), vec![T::default(); self.len()]);
        device.copy(self, values)
    }
}
