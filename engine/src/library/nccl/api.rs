//! NCCL's functions, loaded at run time.
//!
//! cudarc's bindings never try `libnccl.so.2`, the only name that a pip install has, and link NCCL at
//! build time whenever candle's CUDA is in the build. So the few that are needed are declared here.

use std::ffi::{CStr, c_char, c_int, c_uint, c_void};
use std::sync::OnceLock;

use crate::device::libraries::{self, functions};
use crate::work::WorkError;
use crate::{Result, error};

/// Older ones cannot have calls of two non-blocking communicators in progress on one thread.
const OLDEST_VERSION: c_int = 22_700;

pub(super) type Code = c_int;
pub(super) const IN_PROGRESS: Code = 7;
/// `ncclSystemError`, `ncclRemoteError` and `ncclTimeout`, which a peer's end may cause.
const MAY_BE_REMOTE: [Code; 3] = [2, 6, 8];

pub(super) type Comm = *mut c_void;
type Stream = *mut c_void;
type Source = *const u8;
type Target = *mut u8;

#[repr(C)]
#[derive(Clone, Copy)]
pub(super) struct UniqueId(pub(super) [u8; 128]);

/// `ncclConfig_t` as of version 2.17. Later ones take it by its size and version.
#[repr(C)]
pub(super) struct Config {
    size: usize,
    magic: c_uint,
    version: c_uint,
    blocking: c_int,
    /// The size of a cluster, and the fewest and most blocks.
    kernels: [c_int; 3],
    net_name: *const c_char,
}

impl Config {
    pub(super) const NON_BLOCKING: Self = Self {
        size: size_of::<Self>(),
        magic: 0xcafe_beef,
        version: 21_700,
        blocking: 0,
        kernels: [c_int::MIN; 3],
        net_name: std::ptr::null(),
    };
}

functions! {
    pub(super) struct Api {
        get_version = ncclGetVersion(*mut c_int) -> Code;
        error_string = ncclGetErrorString(Code) -> *const c_char;
        last_error = ncclGetLastError(Comm) -> *const c_char;
        unique_id = ncclGetUniqueId(*mut UniqueId) -> Code;
        init = ncclCommInitRankConfig(*mut Comm, c_int, UniqueId, c_int, *mut Config) -> Code;
        async_error = ncclCommGetAsyncError(Comm, *mut Code) -> Code;
        finalize = ncclCommFinalize(Comm) -> Code;
        destroy = ncclCommDestroy(Comm) -> Code;
        abort = ncclCommAbort(Comm) -> Code;
        group_start = ncclGroupStart() -> Code;
        group_end = ncclGroupEnd() -> Code;
        all_reduce = ncclAllReduce(Source, Target, usize, c_int, c_int, Comm, Stream) -> Code;
        reduce = ncclReduce(Source, Target, usize, c_int, c_int, c_int, Comm, Stream) -> Code;
        reduce_scatter = ncclReduceScatter(Source, Target, usize, c_int, c_int, Comm, Stream) -> Code;
        broadcast = ncclBroadcast(Source, Target, usize, c_int, c_int, Comm, Stream) -> Code;
        all_gather = ncclAllGather(Source, Target, usize, c_int, Comm, Stream) -> Code;
        send = ncclSend(Source, usize, c_int, c_int, Comm, Stream) -> Code;
        receive = ncclRecv(Target, usize, c_int, c_int, Comm, Stream) -> Code;
    }
}

impl Api {
    pub(super) fn get() -> Result<&'static Self> {
        static API: OnceLock<Result<Api, String>> = OnceLock::new();
        API.get_or_init(Self::load).as_ref().map_err(|reason| {
            // The two wheels have the same files, so the wrong one would replace that of PyTorch.
            let remedy = "install NCCL 2.27 or later. PyTorch brings it; without that, run `pip install \
                          nvidia-nccl-cu13`, or nvidia-nccl-cu12 with a driver for CUDA 12";
            error::system("load NCCL", format!("{reason}; {remedy}"))
        })
    }

    fn load() -> Result<Self, String> {
        let api = Self::of(libraries::open(&["libnccl.so.2"])?)?;
        match api.version_code() {
            OLDEST_VERSION.. => Ok(api),
            _ => Err(format!("it has version {}", api.version())),
        }
    }

    fn version_code(&self) -> c_int {
        let mut code = 0;
        // SAFETY: the pointer is to a local.
        unsafe { (self.get_version)(&mut code) };
        code
    }

    pub(super) fn version(&self) -> String {
        let code = self.version_code();
        format!("{}.{}.{}", code / 10_000, code / 100 % 100, code % 100)
    }

    /// A call that is in progress has not failed.
    pub(super) fn check(&self, code: Code) -> Result<(), WorkError> {
        if code == 0 || code == IN_PROGRESS {
            return Ok(());
        }
        // SAFETY: both give a string of NCCL's own, and the second ignores its argument.
        let texts = unsafe { [(self.error_string)(code), (self.last_error)(std::ptr::null_mut())] };
        // SAFETY: as above.
        let texts = texts
            .into_iter()
            .filter(|text| !text.is_null())
            .map(|text| unsafe { CStr::from_ptr(text) });
        let texts =
            Vec::from_iter(texts.filter(|text| !text.is_empty()).map(CStr::to_string_lossy));
        Err(WorkError {
            error: error::system("use NCCL", texts.join(": ")),
            may_be_remote: MAY_BE_REMOTE.contains(&code),
        })
    }
}
