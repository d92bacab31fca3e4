//! Loads our PTX on a GPU, and launches its kernels.

use std::collections::{BTreeMap, HashMap};
use std::ffi::{CString, c_void};
use std::ptr::null_mut;
use std::sync::Arc;

use cudarc::driver::sys::{self, CUdevice_attribute as Attribute};
use parking_lot::Mutex;

use crate::buffer::Region;
use crate::compute::{View, misfit};
use crate::device::cuda::{attribute, check, driver_version};
use crate::device::{Device, Stream};
use crate::element::DType;
use crate::{Result, error};

/// `scripts/make_ptx.py` makes it from `kernels/`.
const PTX: &str = concat!(include_str!("kernels.ptx"), "\0");
/// What that PTX is for.
const OLDEST_GPU: [i32; 2] = [8, 0];
const OLDEST_DRIVER: i32 = 12_000;
/// As in `kernels/prelude.cu`.
const THREADS: usize = 256;
const WARP: usize = 32;
const TILE: usize = 1024;
/// Enough blocks for each multiprocessor that none idles long at a kernel's end.
const BLOCKS_PER_MULTIPROCESSOR: usize = 32;
const MAX_ARGUMENTS: usize = 16;

/// How much work a launch has, as the loops of `kernels/prelude.cu` count it.
#[derive(Clone, Copy)]
pub(super) enum Grid {
    Threads(usize),
    Warps(usize),
    Blocks(usize),
    Cells([usize; 2]),
}

/// What a kernel is given.
#[derive(Clone, Copy)]
pub(super) enum Argument<'a> {
    /// The address of contiguous values.
    Dense(View<'a>),
    /// An address and then its stride.
    Strided(View<'a>),
    /// Memory that the caller knows to be on this device.
    Address(Region),
    Null,
    Count(usize),
    Real(f32),
}

pub(super) struct Module {
    device: Device,
    /// By name.
    functions: HashMap<&'static str, usize>,
    max_blocks: usize,
}

impl Module {
    /// It is loaded once for each GPU, and stays.
    pub(super) fn of(device: &Device) -> Result<Arc<Self>> {
        let ordinal = device.ordinal().ok_or_else(|| misfit("the host has no CUDA kernels"))?;
        static LOADED: Mutex<BTreeMap<usize, Arc<Module>>> = Mutex::new(BTreeMap::new());
        let mut loaded = LOADED.lock();
        if let Some(module) = loaded.get(&ordinal) {
            return Ok(module.clone());
        }
        check_support(device, ordinal)?;
        let multiprocessors =
            attribute(ordinal, Attribute::CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT)?;
        let module = Arc::new(Self {
            device: Device::cuda(ordinal)?,
            functions: device.enter(load)??,
            max_blocks: BLOCKS_PER_MULTIPROCESSOR * multiprocessors.max(1) as usize,
        });
        loaded.insert(ordinal, module.clone());
        Ok(module)
    }

    /// The blocks that a launch gets.
    pub(super) fn blocks(&self, grid: Grid) -> usize {
        let wanted = match grid {
            Grid::Threads(count) => count.div_ceil(THREADS),
            Grid::Warps(count) => count.div_ceil(THREADS / WARP),
            Grid::Blocks(count) => count,
            Grid::Cells([rows, columns]) => rows * columns.div_ceil(TILE),
        };
        wanted.min(self.max_blocks)
    }

    /// Queues the kernel of this name, in its form for `dtype` if it has several.
    ///
    /// # Safety
    /// The arguments must be those that the kernel declares, it must stay within their views, and those
    /// that it writes must be cut from memory that the caller has borrowed exclusively.
    pub(super) unsafe fn launch(
        &self,
        name: &str,
        dtype: impl Into<Option<DType>>,
        grid: Grid,
        arguments: &[Argument<'_>],
    ) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe { self.launch_on(self.device.stream(), name, dtype, grid, arguments) }
    }

    /// Does as [`launch`](Self::launch) on another stream than the device's own.
    ///
    /// # Safety
    /// As for that, and the stream must be ordered after the last use of the memory.
    pub(super) unsafe fn launch_on(
        &self,
        stream: Stream,
        name: &str,
        dtype: impl Into<Option<DType>>,
        grid: Grid,
        arguments: &[Argument<'_>],
    ) -> Result<()> {
        let name = dtype.into().map_or_else(|| name.to_owned(), |dtype| format!("{name}_{dtype}"));
        let function =
            self.functions.get(&*name).ok_or_else(|| misfit(format!("there is no {name}")))?;
        let blocks = self.blocks(grid) as u32;
        if blocks == 0 {
            return Ok(());
        }
        let mut values = self.pack(arguments)?;
        let mut pointers =
            values.each_mut().map(|value| std::ptr::from_mut(value).cast::<c_void>());
        let stream = stream.0 as sys::CUstream;
        // SAFETY: the caller's promise. The driver copies the arguments before it returns.
        #[rustfmt::skip]
        let launched = self.device.enter(|| unsafe {
            sys::cuLaunchKernel(
                *function as _, blocks, 1, 1, THREADS as u32, 1, 1, 0, stream, pointers.as_mut_ptr(), null_mut(),
            )
        })?;
        check(format_args!("run {name} on {}", self.device), launched)
    }

    /// Eight bytes for each, of which an `f32` takes the first four.
    fn pack(&self, arguments: &[Argument<'_>]) -> Result<[u64; MAX_ARGUMENTS]> {
        let address = |view: View<'_>| view.address(self.device.ordinal()).map(|it| it as u64);
        let mut values = Vec::with_capacity(MAX_ARGUMENTS);
        for &argument in arguments {
            match argument {
                Argument::Dense(view) => values.push(address(view.flat()?)?),
                Argument::Strided(view) => values.extend([address(view)?, view.stride() as u64]),
                Argument::Address(region) => values.push(region.start() as u64),
                Argument::Null => values.push(0),
                Argument::Count(count) => values.push(count as u64),
                Argument::Real(real) => values.push(real.to_bits().into()),
            }
        }
        values.resize(values.len().max(MAX_ARGUMENTS), 0);
        values.try_into().map_err(|_| misfit("a kernel has too many arguments"))
    }
}

fn check_support(device: &Device, ordinal: usize) -> Result<()> {
    let refuse = |reason: String| Err(error::system(format!("run kernels on {device}"), reason));
    let major = attribute(ordinal, Attribute::CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR)?;
    let minor = attribute(ordinal, Attribute::CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR)?;
    if [major, minor] < OLDEST_GPU {
        return refuse(format!(
            "its compute capability is {major}.{minor}, and the kernels need 8.0; use a GPU from Ampere \
             on, or set cluster.device = \"host\""
        ));
    }
    match driver_version()? {
        OLDEST_DRIVER.. => Ok(()),
        version => refuse(format!(
            "the driver is for CUDA {}.{}, and the kernels need 12.0; install driver 525 or later",
            version / 1000,
            version % 1000 / 10
        )),
    }
}

/// Has the driver compile the PTX for the current context.
fn load() -> Result<HashMap<&'static str, usize>> {
    let mut module = null_mut();
    // SAFETY: the text ends in a zero, and the pointer is to a local.
    check("load the CUDA kernels", unsafe {
        sys::cuModuleLoadData(&mut module, PTX.as_ptr().cast())
    })?;
    let names =
        PTX.lines().filter_map(|line| line.strip_prefix(".visible .entry ")?.strip_suffix('('));
    let find = |name: &'static str| {
        let (text, mut function) = (CString::new(name).map_err(misfit)?, null_mut());
        // SAFETY: the module stays loaded, and the pointers are to locals.
        let found = unsafe { sys::cuModuleGetFunction(&mut function, module, text.as_ptr()) };
        check(format_args!("load the kernel {name}"), found).map(|()| (name, function as usize))
    };
    names.map(find).collect()
}
