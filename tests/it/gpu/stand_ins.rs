//! The stand-ins themselves, called as a faulty program would call them.

use standins::cublas::*;
use standins::cuda::*;

use crate::support::assert_says;
use crate::support::processes::{Process, alone, role, this_test};

const INVALID_VALUE: i32 = 7;

/// Runs `body` in a process of its own, which the stand-ins must end for this reason.
fn breaks(contract: &str, body: impl FnOnce()) {
    match role() {
        Some(_) => body(),
        None => assert_says(
            Process::start(&mut this_test("alone")).end().stderr,
            &["broken contract", contract],
        ),
    }
}

fn made(make: impl FnOnce(&mut usize) -> i32) -> usize {
    let mut handle = 0;
    assert_eq!(make(&mut handle), 0);
    handle
}

fn stream() -> usize {
    cuCtxPushCurrent_v2(1);
    made(|stream| cuStreamCreateWithPriority(stream, 1, 0))
}

/// A stream with a cuBLAS handle.
struct Blas {
    stream: usize,
    handle: usize,
}

/// The arguments of one product, in BLAS's names.
#[derive(Clone, Copy)]
struct Gemm {
    transposes: [bool; 2],
    mnk: [i32; 3],
    leading: [i32; 3],
}

impl Blas {
    fn new() -> Self {
        let (stream, handle) = (stream(), made(|handle| cublasCreate_v2(handle)));
        cublasSetStream_v2(handle, stream);
        cublasSetWorkspace_v2(handle, made(|at| cuMemAlloc_v2(at, 256)), 256);
        Self { stream, handle }
    }

    /// Gives `0.5 * a * b + 2 * c`, or the status of a refusal.
    fn gemm(
        &self,
        Gemm { transposes, mnk: [m, n, k], leading: [lda, ldb, ldc] }: Gemm,
        matrices: [&[f32]; 3],
    ) -> Result<Vec<f32>, i32> {
        let [(_, a), (_, b), (pinned, c)] = matrices.map(|values| {
            let bytes = size_of_val(values);
            let (pinned, on_device) =
                (made(|at| cuMemHostAlloc(at, bytes, 0)), made(|at| cuMemAlloc_v2(at, bytes)));
            // SAFETY: the pinned memory is new, aligned and as long.
            unsafe { (pinned as *mut f32).copy_from(values.as_ptr(), values.len()) };
            cuMemcpyHtoDAsync_v2(on_device, pinned, bytes, self.stream);
            (pinned, on_device)
        });
        let [op_a, op_b] = transposes.map(i32::from);
        match cublasGemmEx(
            self.handle,
            op_a,
            op_b,
            m,
            n,
            k,
            &0.5,
            a,
            0,
            lda,
            b,
            0,
            ldb,
            &2.0,
            c,
            0,
            ldc,
            68,
            -1,
        ) {
            0 => cuStreamSynchronize(self.stream),
            status => return Err(status),
        };
        cuMemcpyDtoHAsync_v2(pinned, c, size_of_val(matrices[2]), self.stream);
        cuStreamSynchronize(self.stream);
        // SAFETY: the copy has ended.
        Ok(unsafe { std::slice::from_raw_parts(pinned as *const f32, matrices[2].len()) }.to_vec())
    }
}

#[test]
fn a_swapped_leading_dimension_is_refused_or_overruns() {
    breaks("overruns its allocation", || {
        let (blas, matrices) = (Blas::new(), [&[1.0; 6][..], &[1.0; 12], &[1.0; 8]]);
        let gemm =
            |leading| blas.gemm(Gemm { transposes: [false; 2], mnk: [2, 4, 3], leading }, matrices);
        assert_eq!(gemm([2, 3, 2]), Ok(vec![3.5; 8]));
        assert_eq!(gemm([3, 2, 2]), Err(INVALID_VALUE));
        let _ = gemm([2, 4, 2]);
    });
}

/// One stream writes a buffer, and later another reads it.
fn hand_over(has_event: bool) {
    let (writer, reader, event) = (stream(), stream(), made(|event| cuEventCreate(event, 2)));
    let [buffer, copy] = [(); 2].map(|()| made(|at| cuMemAlloc_v2(at, 64)));
    cuMemsetD8Async(buffer, 1, 64, writer);
    // An allocation happens to wait for the write, so that only the order is at fault and not the values.
    made(|at| cuMemAlloc_v2(at, 1));
    if has_event {
        cuEventRecord(event, writer);
        cuStreamWaitEvent(reader, event, 0);
    }
    cuMemcpyDtoDAsync_v2(copy, buffer, 64, reader);
    assert_eq!(cuStreamSynchronize(reader), 0);
}

#[test]
fn a_missing_event_is_caught_though_the_streams_ran_in_the_right_order() {
    breaks("used again before its event", || hand_over(false));
}

#[test]
fn an_event_orders_two_streams() {
    alone(|| hand_over(true));
}

#[test]
#[ignore = "it needs libblas.so.3, which .ci/run installs"]
fn its_products_are_those_of_a_real_blas() {
    type Sgemm = unsafe extern "C" fn(
        &u8,
        &u8,
        &i32,
        &i32,
        &i32,
        &f32,
        *const f32,
        &i32,
        *const f32,
        &i32,
        &f32,
        *mut f32,
        &i32,
        usize,
        usize,
    );
    // SAFETY: a BLAS is sound to load, and this is the type of its function, with Fortran's lengths last.
    let sgemm: Sgemm = unsafe {
        *Box::leak(Box::new(libloading::Library::new("libblas.so.3").unwrap()))
            .get("sgemm_")
            .unwrap()
    };
    let (blas, [a, b, c]) = (Blas::new(), [1, 2, 3].map(|seed| crate::nn::wave(seed, 11 * 11)));
    for transposes in [[false, false], [false, true], [true, false], [true, true]] {
        let (mnk @ [m, n, k], leading @ [lda, ldb, ldc], mut real) =
            ([3, 5, 7], [9, 11, 4], c.clone());
        let [op_a, op_b] = transposes.map(|is_transposed| if is_transposed { b'T' } else { b'N' });
        // SAFETY: each matrix has 11 columns of at least its leading dimension.
        unsafe {
            sgemm(
                &op_a,
                &op_b,
                &m,
                &n,
                &k,
                &0.5,
                a.as_ptr(),
                &lda,
                b.as_ptr(),
                &ldb,
                &2.0,
                real.as_mut_ptr(),
                &ldc,
                1,
                1,
            )
        };
        let ours = blas.gemm(Gemm { transposes, mnk, leading }, [&a, &b, &c]).unwrap();
        assert!(
            real != c && ours.iter().zip(&real).all(|(ours, real)| (ours - real).abs() < 1e-5),
            "{transposes:?}"
        );
    }
}
