//! CPU and disk offloading: moves `f32` buffers between a device, host memory and a disk while you compute.
//!
//! ```
//! use rankwise::offload::{Offload, Tier};
//!
//! rankwise::run(&rankwise::Config::default(), |session| {
//!     let offload = Offload::new(&session, &Default::default())?;
//!     let place = offload.reserve(3, Tier::Disk)?;
//!     offload.write(&place, &[1.0, 2.0, 3.0]).wait()?;
//!     let coming = offload.prefetch(&place)?;
//!     // Compute here.
//!     assert_eq!(coming.wait()?.as_slice(), Some(&[1.0, 2.0, 3.0][..]));
//!     Ok::<_, rankwise::Error>(())
//! })?;
//! # Ok::<_, rankwise::Error>(())
//! ```

use std::fmt;
use std::sync::Arc;

use rankwise_actors::offload::{Handle, Settings, Urgency};
pub use rankwise_actors::offload::{HostBuffer, OnDevice, Stored, Tier};
use rankwise_actors::rank::Rank;
use rankwise_engine::wait;

use crate::config::{OffloadConfig, SimConfig};
use crate::{Device, Group, Pending, Result, Session};

/// Moves `f32` buffers between a device, host memory and a disk in the background. It can be cloned and used from any
/// thread.
///
/// Each transfer is queued when its method is called, and those of one [`Stored`] take effect in that order. The disk,
/// and each direction between host and device, runs one transfer at a time.
///
/// ```
/// use rankwise::offload::{Offload, Tier};
///
/// let session = rankwise::Session::start(&Default::default())?;
/// let offload = Offload::new(&session, &Default::default())?;
/// let (mut values, place) = (offload.allocate(2)?, offload.reserve(2, Tier::Cpu)?);
/// values.as_mut_slice().expect("there is no GPU").fill(3.0);
/// offload.store(&place, values).wait()?;
/// assert_eq!(offload.read(&place).wait()?[..], [3.0, 3.0]);
/// # Ok::<_, rankwise::Error>(())
/// ```
#[derive(Clone)]
pub struct Offload {
    handle: Handle,
    rank: Arc<Rank>,
}

/// Starts an actor on the rank of `group`.
pub(crate) fn start(
    group: &Group,
    config: &OffloadConfig,
    sim: &SimConfig,
    gpu: Option<&Device>,
    is_stream_ordered: bool,
) -> Handle {
    let dir = config.folder();
    let simulated_rates = [sim.copy_bandwidth, sim.disk_bandwidth];
    Handle::start(
        group.runtime(),
        Settings {
            gpu: gpu.cloned(),
            is_stream_ordered,
            budget: config.device_budget,
            dir,
            simulated_rates,
        },
    )
}

impl Offload {
    /// Starts an offloader that keeps its file in the `dir` of `config`, and holds at most `device_budget` bytes on the
    /// device. The device is the session's GPU, or without one, host memory that stands in for it.
    pub fn new(session: &Session, config: &OffloadConfig) -> Result<Self> {
        let rank = session.world().runtime().clone();
        let gpu = rank.gpu().map(|_| session.device()).transpose()?;
        Ok(Self {
            handle: start(session.world(), config, &session.config().sim, gpu.as_ref(), false),
            rank,
        })
    }

    /// Reserves storage for `len` values in host memory or on the disk, which takes up space only once it is written.
    /// It fails for [`Tier::Device`], or if the disk's file cannot be created.
    pub fn reserve(&self, len: usize, tier: Tier) -> Result<Stored> {
        self.handle.reserve(len, tier)
    }

    /// Allocates `len` zeros on the device. It fails if the device's budget or its memory has no room for them now.
    pub fn allocate(&self, len: usize) -> Result<OnDevice> {
        self.handle.allocate(len)
    }

    /// Starts copying the values of `place` to the device, ahead of any prefetch. If the device's budget has no room,
    /// the copy waits for earlier [`store`](Self::store)s, and fails if they do not free enough.
    pub fn fetch(&self, place: &Stored) -> Fetch {
        Fetch { pending: self.handle.fetch(place), urgency: None, rank: self.rank.clone() }
    }

    /// Starts copying the values of `place` to the device for later use, at a low priority until you wait for them. It
    /// fails if the device's budget has no room now, or if another `Offload` reserved `place`.
    pub fn prefetch(&self, place: &Stored) -> Result<Fetch> {
        let urgency = Urgency::default();
        let pending = self.handle.prefetch(place, urgency.clone())?;
        Ok(Fetch { pending, urgency: Some(urgency), rank: self.rank.clone() })
    }

    /// Moves `values` from the device into `place`, which frees their share of the device's budget. It fails if the
    /// lengths differ, or if the disk cannot be written.
    pub fn store(&self, place: &Stored, values: OnDevice) -> Pending<()> {
        self.handle.store(place, values).pending
    }

    /// Copies the values of `place` into a new buffer in host memory. It fails if the disk cannot be read.
    pub fn read(&self, place: &Stored) -> Pending<HostBuffer> {
        self.handle.read(place, false)
    }

    /// Copies `values` from host memory into `place`. It fails if the lengths differ, or if the disk cannot be written.
    pub fn write(&self, place: &Stored, values: &[f32]) -> Pending<()> {
        match self.handle.host_buffer(values.len()) {
            Ok(mut buffer) => {
                buffer.copy_from_slice(values);
                self.handle.write(place, buffer)
            }
            Err(error) => {
                let (promise, pending) = self.rank.promise();
                promise.resolve(Err(error));
                pending
            }
        }
    }
}

impl fmt::Debug for Offload {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Offload").finish_non_exhaustive()
    }
}

/// A copy to the device that [`Offload::fetch`] or [`Offload::prefetch`] has started. Waiting for it gives a prefetch
/// full priority, and the wait counts as stall time in the stats.
#[must_use = "the values are only here"]
pub struct Fetch {
    pending: Pending<OnDevice>,
    /// Of a prefetch.
    urgency: Option<Urgency>,
    rank: Arc<Rank>,
}

impl Fetch {
    /// Waits until the values are on the device, and returns them. It fails if the copy failed or found no room in the
    /// device's budget.
    pub async fn arrival(self) -> Result<OnDevice> {
        self.urgency.iter().for_each(Urgency::raise);
        let start = self.rank.machine().now();
        let values = self.pending.await;
        let stall = self.rank.machine().now().saturating_sub(start);
        self.rank.ledger().count_fetch(self.urgency.is_some(), stall);
        values
    }

    /// Blocks until the values are on the device, and returns them. It fails if the copy failed or found no room in the
    /// device's budget, and in code that must not block, as under `Session::spawn`.
    pub fn wait(self) -> Result<OnDevice> {
        self.rank.waiting().may_block()?;
        wait::block_on(self.arrival(), std::time::Duration::ZERO)
    }

    pub(crate) fn new(
        pending: Pending<OnDevice>,
        urgency: Option<Urgency>,
        rank: &Arc<Rank>,
    ) -> Self {
        Self { pending, urgency, rank: rank.clone() }
    }

    /// Waits for values that turned out not to be needed, so that their room is free.
    pub(crate) fn discard(self) -> Result<()> {
        self.pending.wait().map(drop)
    }
}

impl fmt::Debug for Fetch {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Fetch").finish_non_exhaustive()
    }
}
