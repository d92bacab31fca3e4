//! Orders the streams that use one buffer.
//!
//! A buffer belongs to its own stream until a call or a copy takes it to another. It then remembers an
//! event, which its own stream waits for only when the buffer is next used. So that stream goes on with
//! other work, and a buffer can pass from a copy to a collective without it.

use std::sync::Arc;

use parking_lot::Mutex;

use super::{Device, Event, Stream};
use crate::Result;

#[derive(Default)]
pub(crate) struct LastUse {
    /// With none, the buffer's last use is on its own stream.
    end: Mutex<Option<Arc<Event>>>,
    /// Another library would not free its memory in the order of a stream, so calls hold that to their end.
    foreign_owner: Option<Arc<dyn Send + Sync>>,
    /// Whether that library works on a stream that the buffer does not know, so that only the host can
    /// order its next use.
    is_lent: bool,
}

impl LastUse {
    pub(super) fn keeping(owner: Arc<dyn Send + Sync>) -> Arc<Self> {
        Arc::new(Self { end: Mutex::default(), foreign_owner: Some(owner), is_lent: false })
    }

    /// That of the buffer once it has left its library's stream.
    pub(super) fn lent(&self) -> Arc<Self> {
        Arc::new(Self {
            end: Mutex::default(),
            foreign_owner: self.foreign_owner.clone(),
            is_lent: self.foreign_owner.is_some(),
        })
    }

    /// That of a part which is split off the buffer.
    pub(super) fn split(&self) -> Arc<Self> {
        let end = Mutex::new(self.end.lock().clone());
        Arc::new(Self { end, foreign_owner: self.foreign_owner.clone(), ..*self })
    }

    pub(super) fn ends_at(&self, event: &Arc<Event>) {
        *self.end.lock() = Some(event.clone());
    }
}

/// Where a buffer lies, and the stream on which its user works with it.
#[derive(Clone, Copy)]
pub struct Residence<'a> {
    pub(crate) device: &'a Device,
    pub(super) stream: Stream,
    pub(super) last_use: &'a Arc<LastUse>,
}

impl Residence<'_> {
    /// The event after which another stream may use the buffer.
    pub(super) fn ready(self) -> Result<Arc<Event>> {
        let known = self.last_use.end.lock().clone();
        known.map_or_else(|| Event::record(self.device.driver(), self.stream).map(Arc::new), Ok)
    }

    /// Says that the buffer's stream is done with it, so that its next call waits for no later work there.
    pub(crate) fn mark_ready(self) -> Result<()> {
        self.ready().map(|event| self.last_use.ends_at(&event))
    }

    /// Has the buffer's own stream wait for its last use on another.
    pub(super) fn join(self) {
        let mut end = self.last_use.end.lock();
        if let Some(event) = end.take() {
            // This fails only once the context is lost, and then no later work runs either.
            let _ = self.device.driver().hold(self.stream, &event);
        }
    }
}

/// The device that a call's buffers are on, and the events after which they may be used.
pub(crate) struct Placed {
    pub(crate) device: Device,
    pub(crate) ready: Vec<Arc<Event>>,
    last_uses: Vec<Arc<LastUse>>,
}

impl Placed {
    /// It must be called on the user's thread, since a stream may be that thread's own.
    pub(crate) fn new<'a>(
        first: &Device,
        buffers: impl Iterator<Item = Option<Residence<'a>>>,
    ) -> Result<Self, String> {
        let mut placed = Self { device: first.clone(), ready: Vec::new(), last_uses: Vec::new() };
        let mut streams = Vec::new();
        for buffer in buffers {
            let Some(buffer) = buffer.filter(|buffer| buffer.device == first) else {
                return Err(format!("some of its buffers are on {first}, and some are not"));
            };
            placed.last_uses.push(buffer.last_use.clone());
            // One event serves all buffers that a stream still has.
            if buffer.last_use.end.lock().is_none() {
                if streams.contains(&buffer.stream) {
                    continue;
                }
                streams.push(buffer.stream);
            }
            placed.ready.push(buffer.ready().map_err(|error| error.to_string())?);
        }
        Ok(placed)
    }

    /// Whether a call may give the buffers back before the device has finished with them.
    pub(crate) fn can_be_stream_ordered(&self) -> bool {
        self.last_uses.iter().all(|last_use| !last_use.is_lent)
    }

    /// The host has seen the call end, so the buffers are their own streams' again.
    pub(crate) fn release(&self) {
        self.last_uses.iter().for_each(|last_use| *last_use.end.lock() = None);
    }

    /// Has whatever uses the buffers next wait for `event`.
    pub(crate) fn in_use_until(&self, event: &Arc<Event>) {
        self.last_uses.iter().for_each(|last_use| last_use.ends_at(event));
    }
}
