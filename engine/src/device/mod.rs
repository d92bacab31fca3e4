//! Devices: their memory, their streams, and the copies between them and the host.

mod buffers;
mod copy;
#[cfg(feature = "cuda")]
pub(crate) mod cuda;
mod driver;
mod host;
#[cfg(feature = "cuda")]
pub(crate) mod libraries;
mod order;
mod pool;
mod queued;
mod staging;

use std::collections::BTreeMap;
use std::fmt;
use std::sync::Arc;
use std::time::Duration;

pub use buffers::{DeviceBuffer, PinnedBuffer, pinned_as_left};
use driver::{Driver, Space};
pub(crate) use driver::{Event, Stream};
pub(crate) use order::{Placed, Residence};
use parking_lot::Mutex;
pub(crate) use pool::Block;
use pool::Pool;
pub use pool::{Peak, Reuse};
use serde::{Deserialize, Serialize};
pub(crate) use staging::{Access, Staged};

use crate::Result;
use crate::fork::Process;
use crate::wait::Waiting;
use crate::work::{Owner, Pace};

/// Most copies and kernels end within this time, and a nap would add to it.
const PACE: Pace = Pace { spin: Duration::from_micros(200), idle: None };

/// The direction of a copy between host memory and a device's memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub enum TransferDirection {
    /// A copy from the host to the device.
    CpuToGpu,
    /// A copy from the device to the host.
    GpuToCpu,
}

impl TransferDirection {
    /// Returns the direction's name: `"cpu-to-gpu"` or `"gpu-to-cpu"`.
    pub const fn name(self) -> &'static str {
        match self {
            Self::CpuToGpu => "cpu-to-gpu",
            Self::GpuToCpu => "gpu-to-cpu",
        }
    }
}

/// Is told of a transfer and its bytes, and gives what is dropped at its end.
pub type Observer = Arc<dyn Fn(TransferDirection, usize) -> Box<dyn Send> + Send + Sync>;

/// A CUDA GPU, or the host standing in for one, like `torch.device`. It allocates buffers and copies them, and can be
/// cloned and used from any thread.
///
/// A process opens each device once, and keeps that device's thread and streams until it exits.
///
/// ```
/// # use rankwise_engine::device::Device;
/// let device = Device::host()?; // Or `Device::cuda(0)`.
/// let buffer = device.upload(vec![1_f32, 2.0]).wait()?;
/// let (_, values) = buffer.download().wait()?;
/// assert_eq!(values, [1.0, 2.0]);
/// # Ok::<_, rankwise_engine::Error>(())
/// ```
#[derive(Clone)]
pub struct Device {
    core: &'static Core,
    observer: Option<Observer>,
    /// Where its buffers come from.
    pool: Arc<Pool>,
}

struct Core {
    driver: Arc<dyn Driver>,
    owner: Owner,
    /// The one that has the owner's thread.
    process: Process,
    /// For the users' own work on their buffers.
    work: Stream,
    uploads: Stream,
    downloads: Stream,
    /// The copies of each of those two that nobody waits for.
    queued: [queued::Copies; 2],
    pinned: Arc<Pool>,
    buffers: Arc<Pool>,
    /// Apart from `buffers`, whose last user's work may still be queued.
    scratch: Arc<Pool>,
}

/// A handle whose transfers, and those of the buffers that it makes, are told to `observer`.
pub fn observed(device: Device, observer: Observer) -> Device {
    Device { observer: Some(observer), ..device }
}

#[cfg(not(feature = "cuda"))]
fn not_built<T>() -> Result<T> {
    Err(crate::error::system("use CUDA", "this build lacks it; build with the feature `cuda`"))
}

impl Device {
    /// Opens the host as a device. Its buffers are ordinary memory but take the same code paths as a GPU's, so device
    /// code can run without a GPU.
    pub fn host() -> Result<Self> {
        Self::open(None, || Ok(Arc::new(host::Host)))
    }

    /// Opens the GPU with this CUDA device index, like `torch.device("cuda", ordinal)`. It fails if there is no such
    /// GPU, no driver, or no `cuda` feature in this build, and the error says which.
    pub fn cuda(ordinal: usize) -> Result<Self> {
        #[cfg(feature = "cuda")]
        return Self::open(Some(ordinal), || Ok(Arc::new(cuda::Cuda::open(ordinal)?)));
        #[cfg(not(feature = "cuda"))]
        Self::open(Some(ordinal), not_built)
    }

    /// Returns the number of GPUs that this process sees, like `torch.cuda.device_count()`. If it can use none, it
    /// fails with the reason instead of returning 0.
    #[doc(alias = "device_count")]
    pub fn cuda_count() -> Result<usize> {
        #[cfg(feature = "cuda")]
        return cuda::count();
        #[cfg(not(feature = "cuda"))]
        not_built()
    }

    /// Returns the device's CUDA index, or `None` for the host.
    pub fn ordinal(&self) -> Option<usize> {
        self.core.driver.ordinal()
    }

    /// Frees the device memory and pinned memory that dropped buffers have left cached for reuse, like
    /// `torch.cuda.empty_cache()`. It may block until the device has finished its queued work.
    #[doc(alias = "empty_cache")]
    pub fn free_spare_memory(&self) {
        let Core { pinned, buffers, scratch, .. } = self.core;
        [pinned, buffers, scratch].into_iter().for_each(|pool| pool.free_spare());
    }

    fn open(
        ordinal: Option<usize>,
        driver: impl FnOnce() -> Result<Arc<dyn Driver>>,
    ) -> Result<Self> {
        static OPEN: Mutex<BTreeMap<Option<usize>, &'static Core>> = Mutex::new(BTreeMap::new());
        let mut open = OPEN.lock();
        // A forked child can open the host again, but CUDA does not work there.
        let known = open.get(&ordinal).filter(|it| ordinal.is_some() || !it.process.has_forked());
        if let Some(&core) = known {
            core.process.check()?;
            return Ok(Self { core, observer: None, pool: core.buffers.clone() });
        }
        let driver = driver()?;
        let core = Box::leak(Box::new(Core {
            work: driver.new_stream(false)?,
            uploads: driver.new_stream(false)?,
            downloads: driver.new_stream(false)?,
            queued: Default::default(),
            process: Process::current(),
            owner: Owner::start("rankwise-device".to_owned(), PACE)?,
            pinned: Pool::new(&driver, Space::Pinned, Reuse::Whole),
            buffers: Pool::new(&driver, Space::Device, Reuse::Whole),
            scratch: Pool::new(&driver, Space::Device, Reuse::Whole),
            driver,
        }));
        open.insert(ordinal, core);
        Ok(Self { core, observer: None, pool: core.buffers.clone() })
    }

    pub(crate) fn owner(&self) -> &'static Owner {
        &self.core.owner
    }

    /// How a thread waits for the device's own.
    fn waiting(&self) -> Waiting {
        Waiting::Real(Duration::ZERO, self.core.process)
    }

    pub(crate) fn driver(&self) -> &'static Arc<dyn Driver> {
        &self.core.driver
    }

    /// Counts a transfer, which is timed until the result is dropped.
    pub(crate) fn observe(
        &self,
        direction: TransferDirection,
        bytes: usize,
    ) -> Option<Box<dyn Send>> {
        self.observer.as_ref().map(|observer| observer(direction, bytes))
    }

    /// Memory from this handle's pool, whose last user's work may still be queued on the pool's stream.
    pub(crate) fn block(&self, bytes: usize) -> Result<Block> {
        self.pool.take(bytes)
    }
}

#[cfg(feature = "cuda")]
impl Device {
    /// A handle whose buffers come from a new pool.
    pub(crate) fn with_own_pool(&self, reuse: Reuse) -> Self {
        Self { pool: Pool::new(self.driver(), Space::Device, reuse), ..self.clone() }
    }

    /// Device memory that no stream is using.
    pub(crate) fn scratch(&self, bytes: usize) -> Result<Block> {
        self.core.scratch.take(bytes)
    }

    pub(crate) fn pool(&self) -> &Pool {
        &self.pool
    }

    /// The stream that work on its buffers goes to.
    pub(crate) fn stream(&self) -> Stream {
        self.core.work
    }

    /// Runs `body` with this as the thread's current device.
    pub(crate) fn enter<R>(&self, body: impl FnOnce() -> R) -> Result<R> {
        let (mut body, mut result) = (Some(body), None);
        self.driver().enter(&mut || result = body.take().map(|body| body()))?;
        result.ok_or(crate::Error::Closed)
    }
}

impl PartialEq for Device {
    fn eq(&self, other: &Self) -> bool {
        std::ptr::eq(self.core, other.core)
    }
}

impl Eq for Device {}

impl fmt::Display for Device {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.core.driver.fmt(f)
    }
}

impl fmt::Debug for Device {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Device({self})")
    }
}
