//! A buffer that lives in any tier.

use std::ops::{Deref, DerefMut};
use std::sync::Arc;

use rankwise_actors::offload::{Handle, arena, arena_mut};

use crate::offload::{HostBuffer, OnDevice, Stored, Tier};
use crate::{Pending, Result};

/// It holds zeros until it is first given values, and again once they are taken.
pub(super) enum Kept {
    Device(usize, Option<Arc<OnDevice>>),
    Away(Stored),
}

/// Values that are out of their place, to be read or changed.
pub(super) enum Open {
    Device(OnDevice),
    Host(HostBuffer),
}

/// Values that are on their way out of their place.
pub(super) enum Opening {
    Done(Open),
    Coming(Pending<HostBuffer>),
}

impl Opening {
    pub(super) fn wait(self, offload: &Handle) -> Result<Open> {
        match self {
            Self::Done(open) => Ok(open),
            Self::Coming(pending) => offload.wait(pending).map(Open::Host),
        }
    }
}

impl Open {
    pub(super) fn zeros(offload: &Handle, len: usize, on_host: bool) -> Result<Self> {
        if on_host {
            offload.host_buffer(len).map(Self::Host)
        } else {
            offload.allocate(len).map(Self::Device)
        }
    }

    pub(super) fn on_device(self, offload: &Handle) -> Result<OnDevice> {
        match self {
            Self::Device(values) => Ok(values),
            Self::Host(values) => offload.wait(offload.upload(values)?),
        }
    }
}

impl Deref for Open {
    type Target = [f32];

    fn deref(&self) -> &[f32] {
        match self {
            Self::Device(values) => arena(values),
            Self::Host(values) => values,
        }
    }
}

impl DerefMut for Open {
    fn deref_mut(&mut self) -> &mut [f32] {
        match self {
            Self::Device(values) => arena_mut(values),
            Self::Host(values) => values,
        }
    }
}

pub(super) fn copy_of(offload: &Handle, values: &OnDevice) -> Result<OnDevice> {
    let mut copy = offload.allocate(values.len())?;
    arena_mut(&mut copy).copy_from_slice(arena(values));
    Ok(copy)
}

impl Kept {
    pub(super) fn new(offload: &Handle, len: usize, tier: Tier) -> Result<Self> {
        match tier {
            Tier::Device => Ok(Self::Device(len, None)),
            _ => offload.reserve(len, tier).map(Self::Away),
        }
    }

    /// Takes the values out. Those on the device stay there unless they are wanted `on_host`.
    pub(super) fn take(&mut self, offload: &Handle, on_host: bool) -> Result<Opening> {
        let values = match self {
            Self::Away(place) => return Ok(Opening::Coming(offload.read(place, true))),
            Self::Device(len, None) => {
                return Open::zeros(offload, *len, on_host).map(Opening::Done);
            }
            Self::Device(_, values) => values.take(),
        };
        // A user who still holds the weights keeps them as they were.
        let values = values.map(|it| Arc::try_unwrap(it).or_else(|held| copy_of(offload, &held)));
        let values = values.unwrap_or(Err(crate::Error::Closed))?;
        Ok(if on_host {
            Opening::Coming(offload.download(values))
        } else {
            Opening::Done(Open::Device(values))
        })
    }

    /// Puts values in. It gives the transfer if that is still running.
    pub(super) fn put(&mut self, offload: &Handle, values: Open) -> Result<Option<Pending<()>>> {
        match (self, values) {
            (Self::Away(place), Open::Device(values)) => Ok(Some(offload.store(place, values))),
            (Self::Away(place), Open::Host(values)) => Ok(Some(offload.write(place, values))),
            (Self::Device(_, own), values) => {
                *own = None;
                *own = Some(Arc::new(values.on_device(offload)?));
                Ok(None)
            }
        }
    }

    /// Frees the values if they are on the device.
    pub(super) fn vacate(&mut self) {
        if let Self::Device(_, values) = self {
            *values = None;
        }
    }

    pub(super) fn to_vec(&self, offload: &Handle) -> Result<Vec<f32>> {
        Ok(match self {
            Self::Away(place) => offload.read(place, false).wait()?.to_vec(),
            Self::Device(_, Some(values)) => arena(values).to_vec(),
            Self::Device(len, None) => vec![0.0; *len],
        })
    }
}
