//! Moves `f32` buffers between a device, the host's memory and a disk, while you compute.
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

/// A handle to an offload actor. It can be cloned and used from any thread.
///
/// Each call is one message, queued when it is made. Those for one [`Stored`] take effect in that
/// order. Each direction of the device, and the disk, runs one transfer at a time.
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
    /// Starts an actor with the `dir` and the `device_budget` of `config`. Its device is the
    /// session's GPU, or with none an arena in the host's memory.
    pub fn new(session: &Session, config: &OffloadConfig) -> Result<Self> {
        let rank = session.world().runtime().clone();
        let gpu = rank.gpu().map(|_| session.device()).transpose()?;
        Ok(Self {
            handle: start(session.world(), config, &session.config().sim, gpu.as_ref(), false),
            rank,
        })
    }

    /// A place for `len` values on the host or the disk. It takes up room once it is written.
    pub fn reserve(&self, len: usize, tier: Tier) -> Result<Stored> {
        self.handle.reserve(len, tier)
    }

    /// Zeros on the device, if the budget has room for them.
    pub fn allocate(&self, len: usize) -> Result<OnDevice> {
        self.handle.allocate(len)
    }

    /// Copies a place to the device, ahead of any prefetch. If the budget has no room, it waits for
    /// the earlier [`store`](Self::store)s, and then fails.
    pub fn fetch(&self, place: &Stored) -> Fetch {
        Fetch { pending: self.handle.fetch(place), urgency: None, rank: self.rank.clone() }
    }

    /// Copies a place to the device for later. It is refused if the budget has no room now.
    pub fn prefetch(&self, place: &Stored) -> Result<Fetch> {
        let urgency = Urgency::default();
        let pending = self.handle.prefetch(place, urgency.clone())?;
        Ok(Fetch { pending, urgency: Some(urgency), rank: self.rank.clone() })
    }

    /// Moves values from the device to a place, which frees their room.
    pub fn store(&self, place: &Stored, values: OnDevice) -> Pending<()> {
        self.handle.store(place, values).pending
    }

    /// A copy of a place on the host.
    pub fn read(&self, place: &Stored) -> Pending<HostBuffer> {
        self.handle.read(place, false)
    }

    /// Copies values from the host to a place.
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

/// Values on their way to the device. Waiting for them makes them needed, and counts in the stats.
#[must_use = "the values are only here"]
pub struct Fetch {
    pending: Pending<OnDevice>,
    /// Of a prefetch.
    urgency: Option<Urgency>,
    rank: Arc<Rank>,
}

impl Fetch {
    /// Resolves when they are there.
    pub async fn arrival(self) -> Result<OnDevice> {
        self.urgency.iter().for_each(Urgency::raise);
        let start = self.rank.machine().now();
        let values = self.pending.await;
        let stall = self.rank.machine().now().saturating_sub(start);
        self.rank.ledger().count_fetch(self.urgency.is_some(), stall);
        values
    }

    /// Blocks until they are there.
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
