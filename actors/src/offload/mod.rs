//! The offload actor, which moves buffers between a device, the host and a disk, and its handle.
//!
//! A buffer is words of four bytes, which hold `f32` values or those of any other type.

mod actor;
mod buffers;
mod channel;
mod mover;
mod transfers;
mod usage;

use std::fmt;
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use actix::Addr;
use actor::{OffloadActor, Order};
pub use buffers::{HostBuffer, OnDevice, Source, SourceSender, tensor, tensor_mut};
pub use channel::Urgency;
use futures_channel::oneshot;
use mover::Mover;
use rankwise_engine::compute::Tensor;
use rankwise_engine::device::Device;
use rankwise_engine::pending::{Pending, Promise};
use rankwise_engine::wait::Waiting;
use rankwise_engine::{Result, error};
use serde::{Deserialize, Serialize};
use transfers::Room;
use usage::{Lease, Usage};

use crate::rank::Rank;
use crate::worker::mailbox;

/// The kind of storage that holds an offloaded buffer.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum Tier {
    /// The GPU's memory, or without a GPU, host memory that stands in for it. `offload.device_budget` limits it.
    Device,
    /// Host memory, which is pinned if there is a GPU.
    Cpu,
    /// A file in the folder `offload.dir`.
    Disk,
}

impl Tier {
    /// Returns the tier's name: `"device"`, `"cpu"` or `"disk"`.
    pub const fn name(self) -> &'static str {
        match self {
            Self::Device => "device",
            Self::Cpu => "cpu",
            Self::Disk => "disk",
        }
    }
}

/// What an offload actor works with.
pub struct Settings {
    /// With `None`, the device is an arena.
    pub gpu: Option<Device>,
    /// Whether a transfer between a GPU and pinned memory counts as done once it is queued.
    pub is_stream_ordered: bool,
    /// The most bytes on the device.
    pub budget: Option<usize>,
    /// The folder of the disk tier's file.
    pub dir: PathBuf,
    /// In a simulation, the bits a second of a copy and of the disk.
    pub simulated_rates: [u64; 2],
}

/// Storage for one buffer of `f32` values in host memory or on the disk, from `Offload::reserve`. It holds zeros at
/// first, and is freed when dropped.
pub struct Stored {
    id: u64,
    len: usize,
    tier: Tier,
    actor: Addr<OffloadActor>,
}

impl Stored {
    /// Returns the number of values that this storage holds.
    pub fn len(&self) -> usize {
        self.len
    }

    /// Returns whether this storage has a length of zero.
    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    /// Returns whether this storage is in host memory or on the disk, as a [`Tier`].
    pub fn tier(&self) -> Tier {
        self.tier
    }
}

impl Drop for Stored {
    fn drop(&mut self) {
        self.actor.do_send(Order::Free(self.id));
    }
}

impl fmt::Debug for Stored {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Stored({} on {})", self.len, self.tier.name())
    }
}

/// A handle to an offload actor. Orders for one [`Stored`] take effect in the order of the calls.
#[derive(Clone)]
pub struct Handle {
    actor: Addr<OffloadActor>,
    mover: Arc<Mover>,
    waiting: Waiting,
    next_id: Arc<AtomicU64>,
    /// Whether its buffers on the device count against the budget.
    is_counted: bool,
}

/// A buffer on its way to its place.
pub struct Storing {
    /// Its end.
    pub pending: Pending<()>,
    /// The buffer, if it comes from the device.
    pub source: Source,
}

impl Handle {
    /// Starts an actor on the rank's arbiter. It stops with its last handle and buffer.
    pub fn start(rank: &Rank, settings: Settings) -> Self {
        let usage = Usage::new(rank.fabric().rank, settings.budget, rank.ledger().clone());
        let mover = Arc::new(Mover::new(settings, usage, rank.machine().clone()));
        let ((actor, mailbox), own) = (mailbox(), mover.clone());
        rank.arbiter.start_actor(mailbox, || OffloadActor::new(own));
        Self {
            actor,
            mover,
            waiting: rank.waiting().asleep(),
            next_id: Arc::default(),
            is_counted: true,
        }
    }

    /// A handle to the same actor whose buffers are outside the device's budget, as activations are.
    #[must_use]
    pub fn outside_budget(&self) -> Self {
        Self { is_counted: false, ..self.clone() }
    }

    fn lease(&self, len: usize) -> Result<Lease> {
        let usage = &self.mover.usage;
        if self.is_counted { usage.take(Tier::Device, len) } else { Ok(usage.uncounted(len)) }
    }

    fn room_for(&self, len: usize) -> Result<Room> {
        match self.mover.settings.is_stream_ordered {
            true => self.mover.unset_on_device(self.lease(len)?).map(Room::Allocated),
            false => self.lease(len).map(Room::Leased),
        }
    }

    /// The two ends of a source's way back to the caller.
    pub fn source(&self) -> (SourceSender, Source) {
        let (sender, receiver) =
            self.mover.settings.is_stream_ordered.then(oneshot::channel).unzip();
        (SourceSender(sender), Source(receiver))
    }

    fn order<T>(&self, check: Result<()>, order: impl FnOnce(Promise<T>) -> Order) -> Pending<T> {
        let (promise, pending) = Promise::new(self.waiting);
        match check {
            Ok(()) => self.actor.do_send(order(promise)),
            Err(error) => promise.resolve(Err(error)),
        }
        pending
    }

    fn refuse(&self, reason: impl fmt::Display) -> rankwise_engine::Error {
        error::refused(self.mover.usage.rank, "a transfer", reason)
    }

    fn check(&self, stored: &Stored, len: usize) -> Result<()> {
        match stored.actor == self.actor {
            false => Err(self.refuse("the place belongs to another offload actor")),
            true if len != stored.len => {
                Err(self.refuse(format!("{len} values do not fit {stored:?}")))
            }
            true => Ok(()),
        }
    }

    /// A place on the host or the disk. It takes up room once it is written.
    pub fn reserve(&self, len: usize, tier: Tier) -> Result<Stored> {
        if tier == Tier::Device || len > isize::MAX as usize / 8 {
            return Err(
                self.refuse(format!("there is no place for {len} values on the {}", tier.name()))
            );
        }
        if tier == Tier::Disk {
            self.mover.file()?;
        }
        let id = self.next_id.fetch_add(1, Ordering::Relaxed);
        Ok(Stored { id, len, tier, actor: self.actor.clone() })
    }

    /// Zeros on the device, if the budget has room now.
    pub fn allocate(&self, len: usize) -> Result<OnDevice> {
        self.mover.on_device(self.lease(len)?)
    }

    /// Takes room for `len` values, if the budget has it now, and lets `make` give them on the device.
    pub fn hold(&self, len: usize, make: impl FnOnce() -> Result<Tensor>) -> Result<OnDevice> {
        let lease = self.lease(len)?;
        Ok(OnDevice { tensor: make()?, lease })
    }

    /// Zeros on the host.
    pub fn host_buffer(&self, len: usize) -> Result<HostBuffer> {
        self.mover.on_host(len)
    }

    /// Copies a place to the device. With no room it waits for the stores that were ordered before.
    pub fn fetch(&self, stored: &Stored) -> Pending<OnDevice> {
        let room = self.room_for(stored.len).ok();
        self.order(self.check(stored, stored.len), |reply| {
            Order::Fetch(stored.into(), room, Urgency::needed(), reply)
        })
    }

    /// Fetches a place if there is room now. Needed transfers overtake it until `urgency` is raised.
    pub fn prefetch(&self, stored: &Stored, urgency: Urgency) -> Result<Pending<OnDevice>> {
        self.check(stored, stored.len)?;
        let room = Some(self.room_for(stored.len)?);
        Ok(self.order(Ok(()), |reply| Order::Fetch(stored.into(), room, urgency, reply)))
    }

    /// Moves a buffer from the device to a place.
    pub fn store(&self, stored: &Stored, buffer: OnDevice) -> Storing {
        let checked = self.check(stored, buffer.len()).and_then(|()| buffer.tensor.mark_ready());
        let (sender, source) = self.source();
        let pending =
            self.order(checked, |reply| Order::Store(stored.into(), buffer, sender, reply));
        Storing { pending, source }
    }

    /// A place's values on the host. If they are `taken`, the place holds zeros afterwards.
    pub fn read(&self, stored: &Stored, are_taken: bool) -> Pending<HostBuffer> {
        self.order(self.check(stored, stored.len), |reply| {
            Order::Read(stored.into(), are_taken, reply)
        })
    }

    /// Moves a buffer from the host to a place.
    pub fn write(&self, stored: &Stored, buffer: HostBuffer) -> Pending<()> {
        self.order(self.check(stored, buffer.len()), |reply| {
            Order::Write(stored.into(), buffer, reply)
        })
    }

    /// Moves a buffer from the device to the host.
    pub fn download(&self, buffer: OnDevice) -> Pending<HostBuffer> {
        self.order(Ok(()), |reply| Order::Download(buffer, reply))
    }

    /// Moves a buffer from the host to the device, if there is room now.
    pub fn upload(&self, buffer: HostBuffer) -> Result<Pending<OnDevice>> {
        let room = self.room_for(buffer.len())?;
        Ok(self.order(Ok(()), |reply| Order::Upload(buffer, room, reply)))
    }

    /// Blocks until a transfer has ended, and counts that time as a stall.
    pub fn wait<T>(&self, transfer: Pending<T>) -> Result<T> {
        let (start, outcome) = (self.mover.machine.now(), transfer.wait());
        self.mover.usage.ledger.count_stall(self.mover.machine.now().saturating_sub(start));
        outcome
    }

    /// Blocks until a buffer is in its place, and then frees it on the device.
    pub fn finish(&self, Storing { pending, source }: Storing) -> Result<()> {
        self.wait(pending).map(|()| drop(source))
    }

    /// The bytes that the budget has left.
    pub fn room(&self) -> usize {
        self.mover.usage.room()
    }

    /// Whether that is limited at all.
    pub fn has_budget(&self) -> bool {
        self.mover.usage.has_budget()
    }
}
