//! cuBLAS's products, on column-major matrices. A test compares them with those of a real BLAS.

use std::collections::BTreeMap;
use std::ffi::c_char;

use half::bf16;
use parking_lot::Mutex;

use crate::cuda::{Code, current, functions};
use crate::memory::Span;
use crate::{broken, require, streams};

const INVALID_VALUE: i32 = 7;
const NOT_SUPPORTED: i32 = 15;
const F32: i32 = 0;
const BF16: i32 = 14;
const COMPUTE_32F: i32 = 68;
const TF32_MATH: i32 = 3;

#[derive(Clone, Copy)]
struct Handle {
    gpu: usize,
    stream: Option<usize>,
    workspace: Option<Span>,
}

static HANDLES: Mutex<BTreeMap<usize, Option<Handle>>> = Mutex::new(BTreeMap::new());

fn with_handle<R>(handle: usize, act: impl FnOnce(&mut Handle) -> R) -> R {
    let mut handles = HANDLES.lock();
    let found = handles.get_mut(&handle).and_then(Option::as_mut);
    let found = found.unwrap_or_else(|| broken("a cuBLAS handle does not exist"));
    require(found.gpu == current(), "a cuBLAS handle is used in another GPU's context");
    act(found)
}

/// A batch of matrices as the caller gives it.
#[derive(Clone, Copy)]
struct Argument {
    address: usize,
    dtype: i32,
    leading: i32,
    step: i64,
}

/// A batch of matrices as they are stored, which has been checked.
#[derive(Clone, Copy)]
struct Matrices {
    span: Span,
    size: usize,
    rows: usize,
    columns: usize,
    leading: usize,
    step: usize,
}

impl Matrices {
    fn check(
        Argument { address, dtype, leading, step }: Argument,
        [rows, columns]: [i32; 2],
        count: usize,
    ) -> Self {
        let size = if dtype == F32 { 4 } else { 2 };
        let [rows, columns, leading] = [rows, columns, leading].map(|it| it as usize);
        require(
            address % size == 0 && step >= 0,
            "a matrix is misaligned, or its batch runs backward",
        );
        let len = (count - 1) * step as usize + (columns - 1) * leading + rows;
        Self {
            span: Span::of(address, len * size, Some(current())),
            size,
            rows,
            columns,
            leading,
            step: step as usize,
        }
    }

    fn column(self, matrix: usize, column: usize) -> usize {
        self.span.start + (matrix * self.step + column * self.leading) * self.size
    }

    /// One matrix as `f32`, with no gaps between its columns.
    fn read(self, matrix: usize) -> Vec<f32> {
        let mut values = Vec::with_capacity(self.rows * self.columns);
        for start in (0..self.columns).map(|column| self.column(matrix, column)) {
            // SAFETY: the span has every column, aligned, and freeing waits for the streams.
            unsafe {
                match self.size {
                    4 => values.extend_from_slice(std::slice::from_raw_parts(
                        start as *const f32,
                        self.rows,
                    )),
                    _ => {
                        let bits = std::slice::from_raw_parts(start as *const u16, self.rows);
                        values
                            .extend(bits.iter().map(|&bits| f32::from_bits(u32::from(bits) << 16)));
                    }
                }
            }
        }
        values
    }

    fn write(self, matrix: usize, values: &[f32]) {
        for (column, values) in values.chunks(self.rows).enumerate() {
            let start = self.column(matrix, column);
            // SAFETY: as in `read`.
            unsafe {
                match self.size {
                    4 => std::slice::from_raw_parts_mut(start as *mut f32, self.rows)
                        .copy_from_slice(values),
                    _ => {
                        let narrow = std::slice::from_raw_parts_mut(start as *mut bf16, self.rows);
                        narrow
                            .iter_mut()
                            .zip(values)
                            .for_each(|(to, &value)| *to = bf16::from_f32(value));
                    }
                }
            }
        }
    }
}

/// `c = alpha * op(a) * op(b) + beta * c`, where `op(a)` is m × k and `op(b)` is k × n.
fn multiply(
    handle: usize,
    operations: [i32; 2],
    [m, n, k, count]: [i32; 4],
    [alpha, beta]: [f32; 2],
    [a, b, c]: [Argument; 3],
    compute: i32,
) -> i32 {
    let Handle { gpu, stream, workspace } = with_handle(handle, |handle| *handle);
    let stream = stream.unwrap_or_else(|| broken("a product would run on the default stream"));
    let workspace = workspace.unwrap_or_else(|| broken("cuBLAS would allocate a workspace"));
    let stored =
        |operation, shape: [i32; 2]| if operation == 0 { shape } else { [shape[1], shape[0]] };
    let batches =
        [(a, stored(operations[0], [m, k])), (b, stored(operations[1], [k, n])), (c, [m, n])];
    if operations.iter().any(|it| !(0..=1).contains(it))
        || [m, n, k, count].iter().any(|&size| size < 0)
        || batches.iter().any(|(argument, [rows, _])| argument.leading < 1.max(*rows))
    {
        return INVALID_VALUE;
    }
    if compute != COMPUTE_32F
        || !matches!((a.dtype, b.dtype, c.dtype), (F32, F32, F32) | (BF16, BF16, F32 | BF16))
    {
        return NOT_SUPPORTED;
    }
    if m == 0 || n == 0 || count == 0 {
        return 0;
    }
    require(k > 0, "a product has no terms, and versions of cuBLAS differ on what that stores");
    let [a, b, c] =
        batches.map(|(argument, shape)| Matrices::check(argument, shape, count as usize));
    require(
        count == 1 || c.step >= (c.columns - 1) * c.leading + c.rows,
        "the products of a batch overlap",
    );
    require(!c.span.overlaps(a.span) && !c.span.overlaps(b.span), "a product overlaps a factor");
    let uses = [(a.span, false), (b.span, false), (c.span, true), (workspace, true)];
    streams::enqueue(gpu, stream, &uses, move || {
        // The distances to the next column and to the next row.
        let strides = |operation, it: Matrices| {
            if operation == 0 { [it.rows as isize, 1] } else { [1, it.rows as isize] }
        };
        let ([a_across, a_down], [b_across, b_down]) =
            (strides(operations[0], a), strides(operations[1], b));
        for matrix in 0..count as usize {
            let (left, right) = (a.read(matrix), b.read(matrix));
            let mut sums = if beta == 0.0 { vec![0.0; c.rows * c.columns] } else { c.read(matrix) };
            // SAFETY: the three vectors have these shapes.
            #[rustfmt::skip]
            unsafe {
                gemm::gemm(
                    c.rows, c.columns, k as usize,
                    sums.as_mut_ptr(), c.rows as isize, 1, true,
                    left.as_ptr(), a_across, a_down,
                    right.as_ptr(), b_across, b_down,
                    beta, alpha, false, false, false, gemm::Parallelism::None,
                );
            };
            c.write(matrix, &sums);
        }
    });
    0
}

#[unsafe(no_mangle)]
extern "C" fn cublasGetStatusString(status: i32) -> *const c_char {
    if status == INVALID_VALUE {
        c"CUBLAS_STATUS_INVALID_VALUE"
    } else {
        c"CUBLAS_STATUS_NOT_SUPPORTED"
    }
    .as_ptr()
}

functions! {
    fn cublasGetProperty(property: i32, value: &mut i32) { *value = if property == 0 { 13 } else { 0 } }
    fn cublasCreate_v2(handle: &mut usize) {
        let mut handles = HANDLES.lock();
        *handle = handles.len() + 1;
        handles.insert(*handle, Some(Handle { gpu: current(), stream: None, workspace: None }));
    }
    fn cublasDestroy_v2(handle: usize) {
        streams::synchronize(Some(with_handle(handle, |handle| handle.gpu)));
        HANDLES.lock().insert(handle, None);
    }
    // As in cuBLAS, this forgets the workspace.
    fn cublasSetStream_v2(handle: usize, stream: usize) { with_handle(handle, |it| (it.stream, it.workspace) = (Some(stream), None)) }
    fn cublasSetWorkspace_v2(handle: usize, address: usize, len: usize) {
        require(address.is_multiple_of(256), "a workspace is misaligned");
        with_handle(handle, |it| it.workspace = Some(Span::of(address, len, Some(it.gpu))));
    }
    fn cublasSetMathMode(handle: usize, mode: i32) { with_handle(handle, |_| require(mode & 15 != TF32_MATH, "f32 products would use TF32")) }

    fn cublasGemmEx(
        handle: usize, op_a: i32, op_b: i32, m: i32, n: i32, k: i32,
        alpha: &f32, a: usize, a_type: i32, lda: i32, b: usize, b_type: i32, ldb: i32,
        beta: &f32, c: usize, c_type: i32, ldc: i32, compute: i32, algorithm: i32
    ) {
        cublasGemmStridedBatchedEx(
            handle, op_a, op_b, m, n, k, alpha, a, a_type, lda, 0, b, b_type, ldb, 0,
            beta, c, c_type, ldc, 0, 1, compute, algorithm,
        )
    }
    fn cublasGemmStridedBatchedEx(
        handle: usize, op_a: i32, op_b: i32, m: i32, n: i32, k: i32,
        alpha: &f32, a: usize, a_type: i32, lda: i32, a_step: i64, b: usize, b_type: i32, ldb: i32, b_step: i64,
        beta: &f32, c: usize, c_type: i32, ldc: i32, c_step: i64, count: i32, compute: i32, algorithm: i32
    ) {
        require(algorithm == -1, "a product names an algorithm");
        let arguments = [(a, a_type, lda, a_step), (b, b_type, ldb, b_step), (c, c_type, ldc, c_step)];
        let arguments = arguments.map(|(address, dtype, leading, step)| Argument { address, dtype, leading, step });
        multiply(handle, [op_a, op_b], [m, n, k, count], [*alpha, *beta], arguments, compute)
    }
}
