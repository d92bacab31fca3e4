//! Copies between pinned memory and a device that are only queued, so that the host need not wait.

use std::collections::VecDeque;
use std::sync::Arc;

use parking_lot::Mutex;

use super::TransferDirection::{self, CpuToGpu};
use super::{Block, Device, DeviceBuffer, Event, PinnedBuffer};
use crate::buffer::sealed::Stable;
use crate::pending::{Pending, Promise};
use crate::work::note_progress;
use crate::{Result, error};

/// The copies of one direction that have not been seen to end. One task watches them, oldest first.
#[derive(Default)]
pub(super) struct Copies(Mutex<Option<VecDeque<Copy>>>);

struct Copy {
    device: Device,
    ready: Vec<Arc<Event>>,
    done: Arc<Event>,
    pinned: Arc<Block>,
    reply: Promise<()>,
}

impl DeviceBuffer<f32> {
    /// Queues a copy from or to `pinned` on the stream for its direction, behind the last use of each.
    /// Both can be used again at once: the buffer's stream waits for the copy, and so does a host that
    /// looks at `pinned`. The result comes when it has ended.
    pub(crate) fn queue_copy(
        &mut self,
        direction: TransferDirection,
        pinned: &mut PinnedBuffer<f32>,
    ) -> Result<Pending<()>> {
        let (device, here, there) = (self.device().clone(), pinned.block.region(), self.region());
        if here.len() != there.len() {
            let problem = format!("the buffers have {} and {} bytes", here.len(), there.len());
            return Err(error::system(format!("copy on {device}"), problem));
        }
        let (driver, stream) = (device.driver(), device.copy_stream(Some(direction)));
        let ready =
            Vec::from_iter(pinned.last_copy.clone().into_iter().chain([self.place().ready()?]));
        ready.iter().try_for_each(|event| driver.hold(stream, event))?;
        let (from, to) = if direction == CpuToGpu { (here, there) } else { (there, here) };
        if !to.is_empty() {
            // SAFETY: both are borrowed exclusively, and their later users wait for the event below.
            unsafe { driver.copy(stream, Some(direction), from, to) }?;
        }
        let done = Arc::new(Event::record(driver, stream)?);
        self.place().last_use.ends_at(&done);
        pinned.last_copy = Some(done.clone());

        let (reply, ended) = Promise::new(device.waiting());
        let (copies, owner) = (&device.core.queued[direction as usize], device.owner());
        let start_watching = || {
            owner.spawn(move || copies.watch(direction));
            VecDeque::new()
        };
        let copy = Copy { device, ready, done, pinned: pinned.block.clone(), reply };
        copies.0.lock().get_or_insert_with(start_watching).push_back(copy);
        Ok(ended)
    }
}

impl Copies {
    async fn watch(&self, direction: TransferDirection) {
        while let Some(Copy { device, ready, done, pinned, reply }) = self.next() {
            let ended = async {
                Event::all_done(&ready).await?;
                let _span = device.observe(direction, pinned.region().len());
                done.done().await
            };
            let ended = ended.await;
            drop(pinned);
            reply.resolve(ended);
            note_progress();
        }
    }

    /// With none left, the next copy starts another watcher.
    fn next(&self) -> Option<Copy> {
        let mut copies = self.0.lock();
        let next = copies.as_mut()?.pop_front();
        copies.take_if(|_| next.is_none());
        next
    }
}
