//! A GPU, through the CUDA driver. The driver is loaded when first needed.

use std::ffi::{CStr, c_char, c_int};
use std::fmt;
use std::ptr::null_mut;
use std::sync::OnceLock;

use cudarc::driver::sys::{self, CUresult};
use libloading::Library;

use super::driver::{Driver, Event, Space, Stream};
use super::{Device, TransferDirection};
use crate::buffer::Region;
use crate::{Result, error};

/// In the order in which cudarc tries them.
const LIBRARIES: [&str; 2] = ["libcuda.so", "libcuda.so.1"];
/// All that this crate calls. cudarc would panic over one that is missing.
const SYMBOLS: &str = "cuInit cuGetErrorName cuDeviceGetCount cuDeviceGet cuDeviceGetName \
    cuDevicePrimaryCtxRetain cuCtxPushCurrent_v2 cuCtxPopCurrent_v2 cuMemAlloc_v2 cuMemFree_v2 \
    cuMemHostAlloc cuMemFreeHost cuStreamCreateWithPriority cuStreamDestroy_v2 cuStreamWaitEvent \
    cuMemcpyHtoDAsync_v2 cuMemcpyDtoHAsync_v2 cuMemcpyDtoDAsync_v2 cuMemsetD8Async cuEventCreate \
    cuEventRecord cuEventQuery cuEventDestroy_v2 cuDriverGetVersion cuDeviceGetAttribute \
    cuMemGetInfo_v2 cuStreamSynchronize cuModuleLoadData cuModuleGetFunction cuLaunchKernel \
    cuDeviceGetUuid_v2";

/// How many GPUs there are, at least one.
pub(super) fn count() -> Result<usize> {
    static DRIVER: OnceLock<Result<(Library, usize)>> = OnceLock::new();
    DRIVER.get_or_init(load).as_ref().map(|(_, count)| *count).map_err(Clone::clone)
}

fn load() -> Result<(Library, usize)> {
    let missing = |reason: String| error::system("load the CUDA driver", reason);
    // SAFETY: the driver's initializers are sound to run at any time.
    let open = |name: &str| unsafe { Library::new(name) };
    let library = open(LIBRARIES[0]).or_else(|_| open(LIBRARIES[1])).map_err(|error| {
        let error = error::with_sources(&error);
        missing(format!("{error}; install NVIDIA's driver, and in a container pass the GPUs in"))
    })?;
    // SAFETY: the symbol is only looked up.
    let lacks = |name: &&str| unsafe { library.get::<*const ()>(name.as_bytes()) }.is_err();
    if let Some(name) = SYMBOLS.split_whitespace().find(lacks) {
        return Err(missing(format!("it has no {name}; install a newer driver")));
    }
    let mut count = 0;
    // SAFETY: the library and its symbols are there, and the pointer is to a local.
    unsafe {
        check("start the CUDA driver", sys::cuInit(0))?;
        check("count the GPUs", sys::cuDeviceGetCount(&mut count))?;
    }
    if count < 1 {
        return Err(missing("it sees no GPU; check CUDA_VISIBLE_DEVICES".to_owned()));
    }
    Ok((library, count as usize))
}

/// The latest CUDA that the driver is for, as 1000 × major + 10 × minor.
pub(crate) fn driver_version() -> Result<c_int> {
    count()?;
    let mut version = 0;
    // SAFETY: the driver is loaded, and the pointer is to a local.
    check("read the driver's version", unsafe { sys::cuDriverGetVersion(&mut version) })?;
    Ok(version)
}

pub(crate) fn attribute(ordinal: usize, which: sys::CUdevice_attribute) -> Result<c_int> {
    count()?;
    let (action, mut device, mut value) = (format!("ask about GPU {ordinal}"), 0, 0);
    // SAFETY: the driver is loaded, and the pointers are to locals.
    unsafe {
        check(&action, sys::cuDeviceGet(&mut device, ordinal as c_int))?;
        check(&action, sys::cuDeviceGetAttribute(&mut value, which, device))?;
    }
    Ok(value)
}

/// What tells a GPU, or a slice of one, from all others. Its number can be the same in each process.
pub(crate) fn uuid(ordinal: usize) -> Result<[u8; 16]> {
    count()?;
    let (action, mut device, mut uuid) =
        (format!("identify GPU {ordinal}"), 0, sys::CUuuid { bytes: [0; 16] });
    // SAFETY: the driver is loaded, and the pointers are to locals.
    unsafe {
        check(&action, sys::cuDeviceGet(&mut device, ordinal as c_int))?;
        check(&action, sys::cuDeviceGetUuid_v2(&mut uuid, device))?;
    }
    Ok(bytemuck::cast(uuid.bytes))
}

/// The bytes of a GPU that no process is using.
pub(crate) fn free_memory(gpu: &Device) -> Result<usize> {
    let (mut free, mut total) = (0, 0);
    // SAFETY: the driver is loaded, since this is a GPU, and the pointers are to locals.
    let asked = gpu.enter(|| unsafe { sys::cuMemGetInfo_v2(&mut free, &mut total) })?;
    check(format_args!("read the free memory of {gpu}"), asked).map(|()| free)
}

/// Waits for the work on one of a GPU's streams.
pub(crate) fn synchronize(gpu: &Device, stream: Stream) -> Result<()> {
    // SAFETY: the driver is loaded, since this is a GPU, and a `Stream` is one that is alive.
    let waited = gpu.enter(|| unsafe { sys::cuStreamSynchronize(stream.0 as _) })?;
    check(format_args!("finish queued work on {gpu}"), waited)
}

pub(crate) fn check(action: impl fmt::Display, result: CUresult) -> Result<()> {
    if result == CUresult::CUDA_SUCCESS {
        return Ok(());
    }
    let mut name: *const c_char = std::ptr::null();
    // SAFETY: the driver stores a pointer to a static string, or null for a code that it lacks.
    let name = unsafe {
        let _ = sys::cuGetErrorName(result, &mut name);
        (!name.is_null()).then(|| CStr::from_ptr(name).to_string_lossy())
    };
    Err(error::system(
        action,
        name.unwrap_or_else(|| format!("CUDA error {}", result as u32).into()),
    ))
}

/// It uses the device's primary context, as the CUDA runtime, NCCL and candle do, and keeps that for
/// the life of the process.
pub(super) struct Cuda {
    ordinal: usize,
    name: String,
    context: usize,
}

impl Cuda {
    pub(super) fn open(ordinal: usize) -> Result<Self> {
        let (count, action) = (count()?, format!("open GPU {ordinal}"));
        if ordinal >= count {
            return Err(error::system(action, format!("this process sees only {count}")));
        }
        let (mut device, mut context, mut name) = (0, null_mut(), [0_u8; 256]);
        // SAFETY: the driver is loaded, and the pointers are to locals of the stated sizes.
        unsafe {
            check(&action, sys::cuDeviceGet(&mut device, ordinal as c_int))?;
            check(&action, sys::cuDeviceGetName(name.as_mut_ptr().cast(), 255, device))?;
            check(&action, sys::cuDevicePrimaryCtxRetain(&mut context, device))?;
        }
        let name = CStr::from_bytes_until_nul(&name).unwrap_or_default().to_string_lossy();
        Ok(Self { ordinal, name: name.into_owned(), context: context as usize })
    }

    /// Makes one call in this device's context, and leaves the thread's own as it was.
    fn call(&self, action: impl fmt::Display, call: impl FnOnce() -> CUresult) -> Result<()> {
        let action = format_args!("{action} on GPU {}", self.ordinal);
        // SAFETY: the context is retained for good.
        check(action, unsafe { sys::cuCtxPushCurrent_v2(self.context as _) })?;
        let result = call();
        // SAFETY: it was pushed above, and the pointer is to a temporary.
        let _ = unsafe { sys::cuCtxPopCurrent_v2(&mut null_mut()) };
        check(action, result)
    }
}

impl fmt::Display for Cuda {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "cuda:{} ({})", self.ordinal, self.name)
    }
}

fn address(region: Region) -> sys::CUdeviceptr {
    region.start() as sys::CUdeviceptr
}

impl Driver for Cuda {
    fn ordinal(&self) -> Option<usize> {
        Some(self.ordinal)
    }

    fn enter(&self, body: &mut dyn FnMut()) -> Result<()> {
        self.call("enter the context", || {
            body();
            CUresult::CUDA_SUCCESS
        })
    }

    fn allocate(&self, space: Space, bytes: usize) -> Result<Region> {
        let (mut on_device, mut pinned) = (0, null_mut());
        // SAFETY: the pointers are to locals. Pinned memory is not write-combined, since the
        // processor reads it too.
        self.call(format_args!("allocate {bytes} bytes of {space:?} memory"), || unsafe {
            match space {
                Space::Device => sys::cuMemAlloc_v2(&mut on_device, bytes),
                Space::Pinned => {
                    sys::cuMemHostAlloc(&mut pinned, bytes, sys::CU_MEMHOSTALLOC_PORTABLE)
                }
            }
        })?;
        Ok(Region::new(if space == Space::Device { on_device as _ } else { pinned.cast() }, bytes))
    }

    unsafe fn free(&self, space: Space, region: Region) {
        // SAFETY: the caller's promise. It fails only once the context is lost, with its memory.
        let _ = self.call("free memory", || unsafe {
            match space {
                Space::Device => sys::cuMemFree_v2(address(region)),
                Space::Pinned => sys::cuMemFreeHost(region.start().cast()),
            }
        });
    }

    fn new_stream(&self, is_urgent: bool) -> Result<Stream> {
        let (mut stream, flags) = (null_mut(), sys::CUstream_flags::CU_STREAM_NON_BLOCKING as u32);
        // SAFETY: the pointer is to a local.
        self.call("make a stream", || unsafe {
            sys::cuStreamCreateWithPriority(&mut stream, flags, -c_int::from(is_urgent))
        })?;
        Ok(Stream(stream as usize))
    }

    unsafe fn drop_stream(&self, stream: Stream) {
        // SAFETY: the caller's promise. Work that is queued still runs.
        let _ = self.call("drop a stream", || unsafe { sys::cuStreamDestroy_v2(stream.0 as _) });
    }

    unsafe fn copy(
        &self,
        stream: Stream,
        direction: Option<TransferDirection>,
        from: Region,
        to: Region,
    ) -> Result<()> {
        let (len, stream) = (to.len(), stream.0 as sys::CUstream);
        // SAFETY: the caller's promise.
        self.call(format_args!("copy {len} bytes"), || unsafe {
            match direction {
                Some(TransferDirection::CpuToGpu) => {
                    sys::cuMemcpyHtoDAsync_v2(address(to), from.start().cast(), len, stream)
                }
                Some(TransferDirection::GpuToCpu) => {
                    sys::cuMemcpyDtoHAsync_v2(to.start().cast(), address(from), len, stream)
                }
                None => sys::cuMemcpyDtoDAsync_v2(address(to), address(from), len, stream),
            }
        })
    }

    unsafe fn zero(&self, stream: Stream, region: Region) -> Result<()> {
        // SAFETY: the caller's promise.
        self.call("zero memory", || unsafe {
            sys::cuMemsetD8Async(address(region), 0, region.len(), stream.0 as _)
        })
    }

    fn record(&self, stream: Stream) -> Result<usize> {
        let (mut event, flags) = (null_mut(), sys::CUevent_flags::CU_EVENT_DISABLE_TIMING as u32);
        // SAFETY: the pointer is to a local, and a `Stream` is one of this context that is alive.
        self.call("record an event", || unsafe {
            let made = sys::cuEventCreate(&mut event, flags);
            if made != CUresult::CUDA_SUCCESS {
                return made;
            }
            let recorded = sys::cuEventRecord(event, stream.0 as _);
            if recorded != CUresult::CUDA_SUCCESS {
                let _ = sys::cuEventDestroy_v2(event);
            }
            recorded
        })?;
        Ok(event as usize)
    }

    fn hold(&self, stream: Stream, event: &Event) -> Result<()> {
        // SAFETY: both are alive.
        self.call("order two streams", || unsafe {
            sys::cuStreamWaitEvent(stream.0 as _, event.handle as _, 0)
        })
    }

    fn is_done(&self, event: &Event) -> Result<bool> {
        let mut is_done = true;
        self.call("finish queued work", || {
            // SAFETY: the event is alive.
            match unsafe { sys::cuEventQuery(event.handle as _) } {
                CUresult::CUDA_ERROR_NOT_READY => {
                    is_done = false;
                    CUresult::CUDA_SUCCESS
                }
                other => other,
            }
        })?;
        Ok(is_done)
    }

    fn drop_event(&self, event: &Event) {
        // SAFETY: only the event's own `drop` calls this. A stream that waits for it still does.
        let _ = self.call("drop an event", || unsafe { sys::cuEventDestroy_v2(event.handle as _) });
    }
}
