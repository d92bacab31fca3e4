//! Matrix products by cuBLAS, which is loaded at run time.

use std::ffi::{CStr, c_char, c_int, c_longlong, c_void};
use std::sync::OnceLock;

use crate::compute::{Operand, Target, Tensor, View, misfit};
use crate::device::libraries::{self, functions};
use crate::device::{Device, cuda};
use crate::element::DType;
use crate::{Result, error};

/// What NVIDIA advises for Hopper and later GPUs. With it, cuBLAS allocates nothing for a product.
const WORKSPACE_BYTES: usize = 32 << 20;
const COMPUTE_32F: c_int = 68;
const GEMM_DEFAULT: c_int = -1;
/// The default math, which has no TF32, with all partial sums in `f32`.
const DISALLOW_REDUCED_PRECISION_REDUCTION: c_int = 16;

type Status = c_int;
type Handle = *mut c_void;
type In = *const u8;

functions! {
    struct Api {
        get_property = cublasGetProperty(c_int, *mut c_int) -> Status;
        status_string = cublasGetStatusString(Status) -> *const c_char;
        create = cublasCreate_v2(*mut Handle) -> Status;
        destroy = cublasDestroy_v2(Handle) -> Status;
        set_stream = cublasSetStream_v2(Handle, *mut c_void) -> Status;
        set_workspace = cublasSetWorkspace_v2(Handle, *mut u8, usize) -> Status;
        set_math_mode = cublasSetMathMode(Handle, c_int) -> Status;
        gemm = cublasGemmEx(
            Handle, c_int, c_int, c_int, c_int, c_int,
            *const f32, In, c_int, c_int, In, c_int, c_int,
            *const f32, *mut u8, c_int, c_int,
            c_int, c_int,
        ) -> Status;
        gemm_batched = cublasGemmStridedBatchedEx(
            Handle, c_int, c_int, c_int, c_int, c_int,
            *const f32, In, c_int, c_int, c_longlong, In, c_int, c_int, c_longlong,
            *const f32, *mut u8, c_int, c_int, c_longlong,
            c_int, c_int, c_int,
        ) -> Status;
    }
}

impl Api {
    fn get() -> Result<&'static Self> {
        static API: OnceLock<Result<Api>> = OnceLock::new();
        API.get_or_init(Self::load).as_ref().map_err(Clone::clone)
    }

    fn load() -> Result<Self> {
        // cuBLAS 13 does not run on a driver for CUDA 12.
        let is_old = cuda::driver_version().is_ok_and(|version| version < 13_000);
        let names = &["libcublas.so.13", "libcublas.so.12"][usize::from(is_old)..];
        let package = if is_old { "nvidia-cublas-cu12" } else { "nvidia-cublas" };
        libraries::open(names).and_then(Self::of).map_err(|reason| {
            let remedy = format!(
                "run `pip install {package}`, or set CUDA_HOME to a toolkit that has {}",
                names.join(" or ")
            );
            error::system("load cuBLAS", format!("{reason}; {remedy}"))
        })
    }

    fn check(&self, action: &str, status: Status) -> Result<()> {
        if status == 0 {
            return Ok(());
        }
        // SAFETY: it gives a static string for any status.
        let text = unsafe { CStr::from_ptr((self.status_string)(status)) };
        Err(error::system(format!("{action} with cuBLAS"), text.to_string_lossy()))
    }
}

/// The version of the cuBLAS that is found, or why there is none. It needs no GPU.
pub fn version() -> Result<String> {
    let api = Api::get()?;
    let part = |property| {
        let mut value = 0;
        // SAFETY: the pointer is to a local.
        let status = unsafe { (api.get_property)(property, &mut value) };
        api.check("read the version", status).map(|()| value.to_string())
    };
    Ok((0..3).map(part).collect::<Result<Vec<_>>>()?.join("."))
}

/// Equal matrices that lie a fixed distance apart in one tensor.
#[derive(Clone, Copy)]
pub(super) struct Batch<'a> {
    first: Operand<'a>,
    count: usize,
    /// The values from one matrix to the next.
    step: usize,
}

impl<'a> Batch<'a> {
    /// Takes `whole` as `count` matrices, one under another, and of each the part that `cut` gives.
    pub(super) fn of(
        whole: View<'a>,
        count: usize,
        cut: impl FnOnce(View<'a>) -> View<'a>,
    ) -> Self {
        let height = whole.shape()[0] / count;
        Self { first: cut(whole.rows(0..height)).into(), count, step: height * whole.stride() }
    }

    pub(super) fn t(mut self) -> Self {
        self.first.is_transposed = !self.first.is_transposed;
        self
    }
}

impl<'a> From<Operand<'a>> for Batch<'a> {
    fn from(first: Operand<'a>) -> Self {
        Self { first, count: 1, step: 0 }
    }
}

/// A cuBLAS handle on a device's own stream. One thread may use it at a time.
pub(super) struct Cublas {
    api: &'static Api,
    device: Device,
    handle: usize,
    _workspace: Tensor,
}

impl Cublas {
    pub(super) fn new(device: &Device) -> Result<Self> {
        let api = Api::get()?;
        let workspace = Tensor::empty_on(device, DType::U8, [1, WORKSPACE_BYTES])?;
        let address = workspace.view().address(device.ordinal())?;
        let mut handle = std::ptr::null_mut();
        // SAFETY: the pointer is to a local.
        api.check("start", device.enter(|| unsafe { (api.create)(&mut handle) })?)?;
        let cublas =
            Self { api, device: device.clone(), handle: handle as usize, _workspace: workspace };
        // SAFETY: the handle is alive, and the stream and the workspace outlive it. Setting the stream
        // resets the workspace, so that comes first.
        let statuses = device.enter(|| unsafe {
            [
                (api.set_stream)(handle, device.stream().0 as _),
                (api.set_workspace)(handle, address, WORKSPACE_BYTES),
                (api.set_math_mode)(handle, DISALLOW_REDUCED_PRECISION_REDUCTION),
            ]
        })?;
        statuses.into_iter().try_for_each(|status| api.check("start", status)).map(|()| cublas)
    }

    pub(super) fn matmul(
        &mut self,
        left: Operand<'_>,
        right: Operand<'_>,
        product: Target<'_>,
    ) -> Result<()> {
        let into = Operand::from(product.view.view());
        // SAFETY: the product is borrowed exclusively.
        unsafe { self.batched(1.0, left.into(), right.into(), into.into(), product.adds) }
    }

    /// Stores or adds `scale * left * right` for each matrix of a batch.
    ///
    /// # Safety
    /// `product` must be cut from memory that the caller has borrowed exclusively.
    pub(super) unsafe fn batched(
        &mut self,
        scale: f32,
        left: Batch<'_>,
        right: Batch<'_>,
        product: Batch<'_>,
        adds: bool,
    ) -> Result<()> {
        let ([rows, depth], [right_depth, columns]) = (left.first.shape(), right.first.shape());
        let fits = depth == right_depth
            && product.first.view.shape() == [rows, columns]
            && [left.count, right.count] == [product.count; 2];
        if !fits {
            let [left, right, product] = [left, right, product].map(|it| it.first.shape());
            return Err(misfit(format!("{left:?} times {right:?} is not {product:?}")));
        }
        // cuBLAS is column-major, so it sees each matrix transposed, and is asked for rightᵀ · leftᵀ.
        let (a, b, c) = (self.raw(right)?, self.raw(left)?, self.raw(product)?);
        let (m, n, k, count) = (int(columns)?, int(rows)?, int(depth)?, int(product.count)?);
        let (api, handle, beta) = (self.api, self.handle as Handle, f32::from(u8::from(adds)));
        // SAFETY: every matrix lies within its view on this device, and the caller's promise.
        #[rustfmt::skip]
        let status = self.device.enter(|| unsafe {
            match count {
                1 => (api.gemm)(
                    handle, a.operation, b.operation, m, n, k,
                    &scale, a.start, a.dtype, a.leading, b.start, b.dtype, b.leading,
                    &beta, c.start, c.dtype, c.leading,
                    COMPUTE_32F, GEMM_DEFAULT,
                ),
                _ => (api.gemm_batched)(
                    handle, a.operation, b.operation, m, n, k,
                    &scale, a.start, a.dtype, a.leading, a.step, b.start, b.dtype, b.leading, b.step,
                    &beta, c.start, c.dtype, c.leading, c.step,
                    count, COMPUTE_32F, GEMM_DEFAULT,
                ),
            }
        })?;
        api.check("multiply", status)
    }

    fn raw(
        &self,
        Batch { first: Operand { view, is_transposed }, step, .. }: Batch<'_>,
    ) -> Result<RawMatrix> {
        let dtype = match view.dtype() {
            DType::F32 => 0,
            DType::BF16 => 14,
            other => return Err(misfit(format!("there is no product of {other}"))),
        };
        Ok(RawMatrix {
            start: view.address(self.device.ordinal())?,
            dtype,
            operation: is_transposed.into(),
            leading: int(view.stride().max(1))?,
            step: step as c_longlong,
        })
    }
}

/// A batch in cuBLAS's terms.
struct RawMatrix {
    start: *mut u8,
    dtype: c_int,
    operation: c_int,
    leading: c_int,
    step: c_longlong,
}

fn int(size: usize) -> Result<c_int> {
    c_int::try_from(size).map_err(|_| misfit(format!("cuBLAS takes no axis of {size}")))
}

impl Drop for Cublas {
    fn drop(&mut self) {
        // SAFETY: the handle is alive and ours. It waits for the device, so the workspace is idle after it.
        let _ = self.device.enter(|| unsafe { (self.api.destroy)(self.handle as Handle) });
    }
}
