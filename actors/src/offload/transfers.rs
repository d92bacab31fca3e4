//! What each order does with its place, and the channels that the orders share.

use std::cell::{Cell, RefCell};
use std::collections::BTreeMap;
use std::sync::Arc;

use rankwise_engine::device::TransferDirection::{self, CpuToGpu, GpuToCpu};
use rankwise_engine::pending::Pending;
use rankwise_engine::{Error, Result};

use super::channel::Channel;
use super::mover::Mover;
use super::usage::Lease;
use super::{HostBuffer, OnDevice, Stored, Tier, Urgency};
use crate::stats::Activity;

#[derive(Clone, Copy)]
pub(super) struct Place {
    pub(super) id: u64,
    pub(super) len: usize,
    tier: Tier,
}

impl From<&Stored> for Place {
    fn from(&Stored { id, len, tier, .. }: &Stored) -> Self {
        Self { id, len, tier }
    }
}

/// Where an upload goes.
pub(super) enum Room {
    /// The channel's thread allocates it.
    Leased(Lease),
    /// The caller has, so that the copy waits only for the kernels that were queued by then.
    Allocated(OnDevice),
}

/// Values on the host, and the last copy that may still be using them.
struct OnHost {
    values: HostBuffer,
    copy: Option<Pending<()>>,
}

impl OnHost {
    async fn finish_copy(&mut self) -> Result<()> {
        match self.copy.take() {
            Some(copy) => copy.await,
            None => Ok(()),
        }
    }

    async fn idle(mut self) -> Result<HostBuffer> {
        self.finish_copy().await.map(|()| self.values)
    }
}

impl From<HostBuffer> for OnHost {
    fn from(values: HostBuffer) -> Self {
        Self { values, copy: None }
    }
}

#[derive(Default)]
enum Contents {
    #[default]
    Zeros,
    InMemory(OnHost),
    InFile,
    /// A transfer has failed half-way. Reads give its error until the place is written again.
    Lost(Error),
}

/// What each order of a place hands to the next.
#[derive(Default)]
pub(super) struct Home {
    contents: Contents,
    /// Where it is in the file, once it has been written.
    extent: Option<(u64, Lease)>,
}

pub(super) struct Transfers {
    pub(super) mover: Arc<Mover>,
    uploads: Channel,
    downloads: Channel,
    disk: Channel,
    file_end: Cell<u64>,
    /// The offsets of freed extents, by their length.
    holes: RefCell<BTreeMap<usize, Vec<u64>>>,
}

fn bytes(len: usize) -> usize {
    len * size_of::<f32>()
}

impl Transfers {
    pub(super) fn new(mover: Arc<Mover>) -> Self {
        let [copy, disk] = mover.settings.simulated_rates;
        let [uploads, downloads, disk] = [("upload", copy), ("download", copy), ("disk", disk)]
            .map(|(name, rate)| Channel::new(name, mover.machine.clone(), rate));
        let (file_end, holes) = Default::default();
        Self { mover, uploads, downloads, disk, file_end, holes }
    }

    /// Runs `copy` in its turn. A copy that a GPU has queued keeps the turn to its end, so that needed
    /// ones can overtake the others, unless transfers are stream-ordered.
    async fn copy<T: Send + 'static>(
        &self,
        (direction, len): (TransferDirection, usize),
        urgency: &Urgency,
        copy: impl FnOnce(&Mover) -> Result<(OnHost, T)> + Send + 'static,
    ) -> Result<(OnHost, T)> {
        let channel = if direction == CpuToGpu { &self.uploads } else { &self.downloads };
        let (turn, mover) = (channel.turn(urgency).await, self.mover.clone());
        // A GPU counts its copies itself.
        let span = || self.mover.usage.ledger.span(Activity::Transfer(direction, bytes(len)));
        let _span = self.mover.settings.gpu.is_none().then(span);
        let (mut here, there) = turn.run(bytes(len), move || copy(&mover)).await?;
        if !self.mover.settings.is_stream_ordered {
            here.finish_copy().await?;
        }
        Ok((here, there))
    }

    /// It gives the host's values back even if the device has no room.
    async fn copy_up(
        &self,
        mut from: OnHost,
        room: Room,
        urgency: &Urgency,
    ) -> Result<(OnHost, Result<OnDevice>)> {
        self.copy((CpuToGpu, from.values.size()), urgency, move |mover| {
            let to = match room {
                Room::Leased(lease) => mover.unset_on_device(lease),
                Room::Allocated(to) => Ok(to),
            };
            let to = to.and_then(|mut to| {
                from.copy = mover.copy(CpuToGpu, &mut from.values, &mut to)?;
                Ok(to)
            });
            Ok((from, to))
        })
        .await
    }

    async fn copy_down(
        &self,
        mut from: OnDevice,
        to: Option<HostBuffer>,
    ) -> Result<(OnHost, OnDevice)> {
        self.copy((GpuToCpu, from.len()), &Urgency::needed(), move |mover| {
            let mut values = to.map_or_else(|| mover.unset_on_host(from.len()), Ok)?;
            let copy = mover.copy(GpuToCpu, &mut values, &mut from)?;
            Ok((OnHost { values, copy }, from))
        })
        .await
    }

    pub(super) async fn upload(&self, from: HostBuffer, room: Room) -> Result<OnDevice> {
        self.copy_up(from.into(), room, &Urgency::needed()).await?.1
    }

    pub(super) async fn download(&self, from: OnDevice) -> Result<HostBuffer> {
        let (to, _from) = self.copy_down(from, None).await?;
        to.idle().await
    }

    /// The place's values on the host. Those that were in memory leave it.
    async fn bring(&self, home: &mut Home, len: usize, urgency: &Urgency) -> Result<OnHost> {
        if let Contents::Lost(error) = &home.contents {
            return Err(error.clone());
        }
        if let (Contents::InFile, &Some((offset, _))) = (&home.contents, &home.extent) {
            let (turn, mover) = (self.disk.turn(urgency).await, self.mover.clone());
            let _span = self.mover.usage.ledger.span(Activity::DiskRead(bytes(len)));
            return turn.run(bytes(len), move || mover.read(offset, len)).await.map(OnHost::from);
        }
        match std::mem::take(&mut home.contents) {
            Contents::InMemory(values) => Ok(values),
            _ => self.zeros(len).await.map(OnHost::from),
        }
    }

    /// Pinning memory may wait for the GPU, which an actor must not.
    async fn zeros(&self, len: usize) -> Result<HostBuffer> {
        if self.mover.settings.gpu.is_none() {
            return self.mover.on_host(len);
        }
        let mover = self.mover.clone();
        self.disk.turn(&Urgency::needed()).await.run(0, move || mover.on_host(len)).await
    }

    pub(super) async fn fetch(
        &self,
        home: &mut Home,
        place: Place,
        room: Room,
        urgency: &Urgency,
    ) -> Result<OnDevice> {
        let values = self.bring(home, place.len, urgency).await?;
        match (self.copy_up(values, room, urgency).await, place.tier) {
            (Ok((values, uploaded)), Tier::Cpu) => {
                home.contents = Contents::InMemory(values);
                uploaded
            }
            (Err(error), Tier::Cpu) => {
                home.contents = Contents::Lost(error.clone());
                Err(error)
            }
            // A host that ran ahead would fill its memory with what it has read from the disk.
            (Ok((values, uploaded)), _) => values.idle().await.and(uploaded),
            (Err(error), _) => Err(error),
        }
    }

    pub(super) async fn read(
        &self,
        home: &mut Home,
        place: Place,
        are_taken: bool,
    ) -> Result<HostBuffer> {
        if let (Contents::InMemory(kept), false) = (&mut home.contents, are_taken) {
            kept.finish_copy().await?;
            let mut copy = self.zeros(place.len).await?;
            copy.copy_from_slice(&kept.values);
            return Ok(copy);
        }
        let values = self.bring(home, place.len, &Urgency::needed()).await?;
        if are_taken {
            home.contents = Contents::Zeros;
        }
        values.idle().await
    }

    /// `on_leaving` gets the device's buffer once that is no longer needed here.
    pub(super) async fn store(
        &self,
        home: &mut Home,
        place: Place,
        values: OnDevice,
        on_leaving: impl FnOnce(OnDevice),
    ) -> Result<()> {
        let earlier = match std::mem::take(&mut home.contents) {
            Contents::InMemory(earlier) => Some(earlier.values),
            _ => None,
        };
        let downloaded = self.copy_down(values, earlier).await.map(|(here, there)| {
            on_leaving(there);
            here
        });
        self.keep(home, place, downloaded).await
    }

    pub(super) async fn write(
        &self,
        home: &mut Home,
        place: Place,
        values: HostBuffer,
    ) -> Result<()> {
        self.keep(home, place, Ok(values.into())).await
    }

    async fn keep(&self, home: &mut Home, place: Place, values: Result<OnHost>) -> Result<()> {
        let written = async {
            if place.tier == Tier::Cpu {
                return values.map(Contents::InMemory);
            }
            let values = values?.idle().await?;
            let offset = match &home.extent {
                Some((offset, _)) => *offset,
                None => home.extent.insert(self.new_extent(place.len)?).0,
            };
            let (turn, mover) = (self.disk.turn(&Urgency::needed()).await, self.mover.clone());
            let _span = self.mover.usage.ledger.span(Activity::DiskWrite(bytes(place.len)));
            turn.run(bytes(place.len), move || mover.write(offset, &values)).await?;
            Ok(Contents::InFile)
        };
        let written: Result<_> = written.await;
        let outcome = written.as_ref().map(drop).map_err(Error::clone);
        home.contents = written.unwrap_or_else(Contents::Lost);
        outcome
    }

    fn new_extent(&self, len: usize) -> Result<(u64, Lease)> {
        let lease = self.mover.usage.take(Tier::Disk, len)?;
        let hole = self.holes.borrow_mut().get_mut(&len).and_then(Vec::pop);
        let at_end = || self.file_end.replace(self.file_end.get() + bytes(len) as u64);
        Ok((hole.unwrap_or_else(at_end), lease))
    }

    pub(super) fn free(&self, home: Home) {
        if let Some((offset, lease)) = home.extent {
            self.holes.borrow_mut().entry(lease.len).or_default().push(offset);
        }
    }
}
