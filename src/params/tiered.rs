//! A buffer that lives in any tier.

use std::borrow::Cow;
use std::sync::Arc;

use rankwise_actors::offload::{
    Handle, HostBuffer, OnDevice, Source, Stored, Storing, Tier, Urgency, tensor, tensor_mut,
};
use rankwise_engine::compute::{Kernels, View, ViewMut};

use super::Compute;
use crate::config::{OffloadConfig, SimConfig};
use crate::{DType, Error, Group, Pending, Result};

/// A rank's tiers, and the device that computes on the first of them.
#[derive(Clone)]
pub(crate) struct Memory {
    pub(super) offload: Handle,
    pub(super) compute: Compute,
}

impl Memory {
    /// Starts an offload actor on the rank of `group`.
    pub(super) fn start(
        group: &Group,
        tiers: &OffloadConfig,
        sim: &SimConfig,
        compute: Compute,
    ) -> Self {
        let offload =
            crate::offload::start(group, tiers, sim, compute.kernels.gpu(), compute.has_streams);
        Self { offload, compute }
    }

    /// The words that the budget has left.
    pub(super) fn room(&self) -> usize {
        self.offload.room() / size_of::<f32>()
    }

    pub(super) fn kernels(&self) -> &dyn Kernels {
        &*self.compute.kernels
    }

    /// The kernels that can work on `values` where they are.
    pub(super) fn kernels_for<'a>(&'a self, values: &Open) -> &'a dyn Kernels {
        if let Open::Host(_) = values { &*self.compute.host } else { self.kernels() }
    }

    pub(super) fn zeros(&self, len: usize) -> Result<OnDevice> {
        self.offload.hold(len, || self.kernels().zeros(DType::F32, [1, len]))
    }

    /// Zeros that last, and that the other ranks of `group` on this machine read in place.
    pub(super) fn shared_zeros(&self, group: &Group, len: usize) -> Result<OnDevice> {
        match self.kernels().gpu() {
            Some(_) => self.zeros(len),
            None => {
                self.offload.hold(len, || Ok(group.runtime().fabric().shared_zeros(len)?.into()))
            }
        }
    }

    pub(super) fn empty(&self, len: usize) -> Result<OnDevice> {
        self.offload.hold(len, || self.kernels().empty(DType::F32, [1, len]))
    }

    pub(super) fn copy_of(&self, values: &OnDevice) -> Result<OnDevice> {
        self.offload.hold(values.len(), || self.kernels().cast(tensor(values).view(), DType::F32))
    }
}

/// It holds zeros until it is first given values.
pub(super) enum Tiered {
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
    ToHost(Pending<HostBuffer>),
    ToDevice(Pending<OnDevice>),
}

impl Opening {
    pub(super) fn wait(self, offload: &Handle) -> Result<Open> {
        match self {
            Self::Done(open) => Ok(open),
            Self::ToHost(pending) => offload.wait(pending).map(Open::Host),
            Self::ToDevice(pending) => offload.wait(pending).map(Open::Device),
        }
    }
}

impl Open {
    /// Values that are yet to be set, beside `other`.
    pub(super) fn beside(other: &Self, memory: &Memory, len: usize) -> Result<Self> {
        match other {
            Self::Device(_) => memory.empty(len).map(Self::Device),
            Self::Host(_) => memory.offload.host_buffer(len).map(Self::Host),
        }
    }

    /// The number of its words.
    pub(super) fn len(&self) -> usize {
        match self {
            Self::Device(values) => values.len(),
            Self::Host(values) => values.len(),
        }
    }

    pub(super) fn on_device(self, offload: &Handle) -> Result<OnDevice> {
        match self {
            Self::Device(values) => Ok(values),
            Self::Host(values) => offload.wait(offload.upload(values)?),
        }
    }

    pub(super) fn view(&self) -> View<'_> {
        match self {
            Self::Device(values) => tensor(values).view(),
            Self::Host(values) => values[..].into(),
        }
    }

    pub(super) fn view_mut(&mut self) -> ViewMut<'_> {
        match self {
            Self::Device(values) => tensor_mut(values).view_mut(),
            Self::Host(values) => (&mut values[..]).into(),
        }
    }
}

impl Tiered {
    pub(super) fn new(offload: &Handle, len: usize, tier: Tier) -> Result<Self> {
        match tier {
            Tier::Device => Ok(Self::Device(len, None)),
            _ => offload.reserve(len, tier).map(Self::Away),
        }
    }

    /// The values, if they are on the device.
    pub(super) fn view(&self) -> Option<View<'_>> {
        if let Self::Device(_, Some(values)) = self { Some(tensor(values).view()) } else { None }
    }

    /// The room on the device that [`take`](Self::take) needs with streams.
    pub(super) fn words_to_take(&self) -> usize {
        match self {
            Self::Device(_, Some(_)) => 0,
            Self::Device(len, None) => *len,
            Self::Away(place) => place.len(),
        }
    }

    /// Takes the values out, until they are put back. Those on the device stay there unless they are wanted
    /// `on_host`. The others come to the host, or with streams to the device.
    pub(super) fn take(&mut self, memory: &Memory, on_host: bool) -> Result<Opening> {
        let values = match self {
            Self::Away(place) if memory.compute.has_streams => {
                return memory.offload.prefetch(place, Urgency::needed()).map(Opening::ToDevice);
            }
            Self::Away(place) => return Ok(Opening::ToHost(memory.offload.read(place, true))),
            Self::Device(len, None) if on_host => {
                return Ok(Opening::Done(Open::Host(memory.offload.host_buffer(*len)?)));
            }
            Self::Device(len, values) => match values.take() {
                // A user who still holds the weights keeps them as they were.
                Some(values) => Arc::try_unwrap(values).or_else(|held| memory.copy_of(&held))?,
                None => memory.zeros(*len)?,
            },
        };
        Ok(match on_host {
            true => Opening::ToHost(memory.offload.download(values)),
            false => Opening::Done(Open::Device(values)),
        })
    }

    /// Puts values in. It gives the transfer if that is still running.
    pub(super) fn put(&mut self, offload: &Handle, values: Open) -> Result<Option<Storing>> {
        match (self, values) {
            (Self::Away(place), Open::Device(values)) => Ok(Some(offload.store(place, values))),
            (Self::Away(place), Open::Host(values)) => Ok(Some(Storing {
                pending: offload.write(place, values),
                source: Source::default(),
            })),
            (Self::Device(_, own), values) => {
                *own = None;
                *own = Some(Arc::new(values.on_device(offload)?));
                Ok(None)
            }
        }
    }

    /// Gives up the values if they are on the device, and returns them unless someone else holds them.
    pub(super) fn vacate(&mut self) -> Option<OnDevice> {
        if let Self::Device(_, values) = self { Arc::into_inner(values.take()?) } else { None }
    }

    /// The host's values, padded with zeros, where [`put`](Self::put) takes them with no transfer.
    pub(super) fn stage(&self, memory: &Memory, mut values: Vec<f32>, len: usize) -> Result<Open> {
        if let Self::Away(_) = self {
            let mut buffer = memory.offload.host_buffer(len)?;
            buffer[..values.len()].copy_from_slice(&values);
            return Ok(Open::Host(buffer));
        }
        values.reserve_exact(len - values.len());
        values.resize(len, 0.0);
        memory.offload.hold(len, || memory.kernels().upload(values.into())).map(Open::Device)
    }

    /// Moves the values to the host, with no copy if they are there already.
    pub(super) fn take_vec(&mut self, memory: &Memory) -> Result<Vec<f32>> {
        let Self::Device(_, place @ Some(_)) = self else { return Ok(self.read(memory)?.into()) };
        match place.take().map(Arc::try_unwrap).ok_or(Error::Closed)? {
            Ok(mut own) => memory.kernels().to_host(std::mem::take(tensor_mut(&mut own)))?,
            Err(shared) => memory.kernels().download(tensor(&shared).view())?,
        }
        .into_vec()
    }

    /// Replaces the values with `len` of the host's, and waits for that.
    pub(super) fn replace(&mut self, memory: &Memory, values: Vec<f32>, len: usize) -> Result<()> {
        self.vacate();
        let values = self.stage(memory, values, len)?;
        self.put(&memory.offload, values)?.map_or(Ok(()), |storing| memory.offload.finish(storing))
    }

    /// The values on the host, which are only borrowed if that is the device.
    pub(super) fn read(&self, memory: &Memory) -> Result<Cow<'_, [f32]>> {
        Ok(match (self, self.view()) {
            (_, Some(view)) if !view.is_on_gpu() => view.host()?.into(),
            (_, Some(view)) => memory.kernels().download(view)?.into_vec()?.into(),
            (Self::Away(place), None) => memory.offload.read(place, false).wait()?.to_vec().into(),
            (Self::Device(len, _), None) => vec![0.0; *len].into(),
        })
    }
}
