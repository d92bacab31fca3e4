//! MPI's functions, with results. All must be called on MPI's owner, once MPI has started.

use std::ffi::{c_int, c_void};
use std::mem::MaybeUninit;

use mpi::ffi::{self, MPI_Comm, MPI_Datatype, MPI_Op, MPI_Request};

use crate::buffer::{Region, Scratch};
use crate::call::{CallKind, Signature};
use crate::element::{DType, ReduceOp};
use crate::work::{WorkError, WorkState, give_way};
use crate::{Error, error};

/// More than any library's `MPI_MAX_ERROR_STRING` and `MPI_MAX_LIBRARY_VERSION_STRING`.
const TEXT_BYTES: usize = 16 << 10;

fn text(write: impl FnOnce(*mut std::ffi::c_char, &mut c_int) -> c_int) -> Option<String> {
    let (mut bytes, mut len) = (vec![0_u8; TEXT_BYTES], 0);
    (write(bytes.as_mut_ptr().cast(), &mut len) == 0).then(|| {
        let text = String::from_utf8_lossy(&bytes);
        text.split(['\0', '\n'])
            .next()
            .unwrap_or_default()
            .split_whitespace()
            .collect::<Vec<_>>()
            .join(" ")
    })
}

pub(super) fn check(code: c_int) -> Result<(), WorkError> {
    if code == 0 {
        return Ok(());
    }
    // SAFETY: the buffer is long enough.
    let reason = text(|text, len| unsafe { ffi::MPI_Error_string(code, text, len) });
    let error = error::system("use MPI", reason.unwrap_or_else(|| format!("error {code}")));
    Err(WorkError { error, may_be_remote: true })
}

pub(super) fn version() -> Result<String, WorkError> {
    // SAFETY: the buffer is long enough.
    let version = text(|text, len| unsafe { ffi::MPI_Get_library_version(text, len) });
    let name = version.and_then(|version| version.split(',').next().map(str::to_owned));
    Ok(name.ok_or_else(|| error::system("use MPI", "it does not give its version"))?)
}

/// It may be called at any time.
pub(super) fn has_ended() -> bool {
    let mut has_ended = 0;
    // SAFETY: the pointer is to a local.
    unsafe { ffi::MPI_Finalized(&mut has_ended) };
    has_ended != 0
}

pub(super) fn highest_tag() -> Result<u32, WorkError> {
    const PROMISED: u32 = 32_767;
    let (mut value, mut is_set) = (std::ptr::null::<c_int>(), 0);
    // SAFETY: the pointers are to locals, and this attribute's value points to an `int` of MPI's.
    unsafe {
        check(ffi::MPI_Comm_get_attr(
            ffi::RSMPI_COMM_WORLD,
            ffi::MPI_TAG_UB as c_int,
            (&raw mut value).cast(),
            &mut is_set,
        ))?;
        Ok(if is_set == 0 { PROMISED } else { *value as u32 })
    }
}

pub(super) fn make_progress() {
    // SAFETY: the pointer is to a temporary, and a probe takes no message.
    unsafe {
        ffi::MPI_Iprobe(
            ffi::RSMPI_ANY_SOURCE,
            ffi::RSMPI_ANY_TAG,
            ffi::RSMPI_COMM_WORLD,
            &mut 0,
            ffi::RSMPI_STATUS_IGNORE,
        )
    };
}

/// Calls `make` with the place for a handle.
///
/// # Safety
/// `make` must store one if it succeeds.
unsafe fn made<T>(make: impl FnOnce(*mut T) -> c_int) -> Result<T, WorkError> {
    let mut handle = MaybeUninit::uninit();
    check(make(handle.as_mut_ptr()))?;
    // SAFETY: the caller's promise.
    Ok(unsafe { handle.assume_init() })
}

/// Polls until the requests are done. MPI cannot take one back, so after an error or a cancellation
/// the work is given up, with all its memory.
async fn finish(requests: Result<Vec<MPI_Request>, WorkError>, work_state: &WorkState) {
    let polled = async {
        let (mut requests, mut is_done) = (requests?, 0);
        while !work_state.is_cancelled() && !has_ended() {
            let count = requests.len() as c_int;
            // SAFETY: the requests are MPI's, and the pointers are to ours.
            check(unsafe {
                ffi::MPI_Testall(
                    count,
                    requests.as_mut_ptr(),
                    &mut is_done,
                    ffi::RSMPI_STATUSES_IGNORE,
                )
            })?;
            if is_done != 0 {
                return Ok(());
            }
            give_way().await;
        }
        Err(Error::Closed.into())
    };
    if let Err(failure) = polled.await {
        work_state.give_up(failure).await;
    }
}

/// The type and operator with which MPI reduces as we do, and the size of that type.
///
/// It has no halves, and its minima and maxima drop NaN. Some versions saturate sums of bytes, and
/// some compare unsigned numbers as signed ones.
pub(super) fn reduction(dtype: DType, op: ReduceOp) -> Option<(MPI_Datatype, MPI_Op, usize)> {
    use DType::{Bool, F32, F64, I32, I64, U32, U64};
    use ReduceOp::{And, Average, Max, Min, Or, Product, Sum, Xor};
    // SAFETY: these are constants.
    unsafe {
        let bytewise = |op| Some((ffi::RSMPI_UINT8_T, op, 1));
        let op = match (dtype, op) {
            (Bool, Sum | Max) | (_, Or) => return bytewise(ffi::RSMPI_BOR),
            (Bool, Product | Min) | (_, And) => return bytewise(ffi::RSMPI_BAND),
            (_, Xor) => return bytewise(ffi::RSMPI_BXOR),
            (I32, Min | Max) => {
                return Some((
                    ffi::RSMPI_INT32_T,
                    [ffi::RSMPI_MIN, ffi::RSMPI_MAX][usize::from(op == Max)],
                    4,
                ));
            }
            (I64, Min | Max) => {
                return Some((
                    ffi::RSMPI_INT64_T,
                    [ffi::RSMPI_MIN, ffi::RSMPI_MAX][usize::from(op == Max)],
                    8,
                ));
            }
            (F32 | F64, Average) | (_, Sum) => ffi::RSMPI_SUM,
            (_, Product) => ffi::RSMPI_PROD,
            _ => return None,
        };
        // Without a sign, since a signed overflow is undefined in C.
        let element = match dtype {
            F32 => ffi::RSMPI_FLOAT,
            F64 => ffi::RSMPI_DOUBLE,
            I32 | U32 => ffi::RSMPI_UINT32_T,
            I64 | U64 => ffi::RSMPI_UINT64_T,
            _ => return None,
        };
        Some((element, op, dtype.size()))
    }
}

/// `MPI_IN_PLACE`, which the bindings lack. It is -1 in MPICH's family, whose handles are `int`s, and 1
/// in Open MPI and in the standard's own ABI, whose handles are pointers.
fn in_place() -> *const c_void {
    std::ptr::without_provenance(if size_of::<MPI_Comm>() == size_of::<c_int>() {
        usize::MAX
    } else {
        1
    })
}

/// A communicator of our own, whose errors are returned.
#[derive(Clone, Copy)]
pub(super) struct Comm(MPI_Comm);

// SAFETY: it is only a handle, and is only used on MPI's owner.
unsafe impl Send for Comm {}
// SAFETY: as above.
unsafe impl Sync for Comm {}

impl Comm {
    pub(super) async fn copy_of_world(work_state: &WorkState) -> Result<Self, WorkError> {
        // SAFETY: MPI may store the handle at any time until the request is done, and the work keeps
        // the box until then.
        unsafe {
            let mut comm = Box::new(ffi::RSMPI_COMM_NULL);
            let request =
                made(|request| ffi::MPI_Comm_idup(ffi::RSMPI_COMM_WORLD, &mut *comm, request));
            finish(request.map(|request| vec![request]), work_state).await;
            Self(*comm).returning_errors()
        }
    }

    /// It blocks until all `members` have called it.
    pub(super) fn subset(self, members: &[usize]) -> Result<Self, WorkError> {
        let members = Vec::from_iter(members.iter().map(|&rank| rank as c_int));
        // SAFETY: the handles are MPI's, and the list has the stated length.
        unsafe {
            let mut all = made(|group| ffi::MPI_Comm_group(self.0, group))?;
            let mut some = made(|group| {
                ffi::MPI_Group_incl(all, members.len() as c_int, members.as_ptr(), group)
            })?;
            let comm = made(|comm| ffi::MPI_Comm_create_group(self.0, some, 0, comm));
            check(ffi::MPI_Group_free(&mut some)).and(check(ffi::MPI_Group_free(&mut all)))?;
            Self(comm?).returning_errors()
        }
    }

    fn returning_errors(self) -> Result<Self, WorkError> {
        // SAFETY: both handles are MPI's.
        check(unsafe { ffi::MPI_Comm_set_errhandler(self.0, ffi::RSMPI_ERRORS_RETURN) })
            .map(|()| self)
    }

    /// No copy of the handle may be used again.
    pub(super) fn free(mut self) {
        if !has_ended() {
            // SAFETY: the handle is MPI's, and MPI keeps what unfinished requests still need.
            unsafe { ffi::MPI_Comm_free(&mut self.0) };
        }
    }

    /// This process's rank, and the size.
    pub(super) fn place(self) -> Result<(usize, usize), WorkError> {
        // SAFETY: the handle is MPI's.
        let [rank, size] = unsafe {
            [
                made(|rank| ffi::MPI_Comm_rank(self.0, rank))?,
                made(|size| ffi::MPI_Comm_size(self.0, size))?,
            ]
        };
        Ok((rank as usize, size as usize))
    }

    pub(super) async fn all_gather_bytes(
        self,
        own: &[u8],
        ranks: usize,
        work_state: &WorkState,
    ) -> Result<Vec<u8>, WorkError> {
        let (mut all, len) = (vec![0; own.len() * ranks], own.len() as c_int);
        // SAFETY: the buffers fit, and the work keeps them until the request is done.
        let request = unsafe {
            let (byte, to) = (ffi::RSMPI_UINT8_T, all.as_mut_ptr().cast());
            made(|request| {
                ffi::MPI_Iallgather(own.as_ptr().cast(), len, byte, to, len, byte, self.0, request)
            })
        };
        finish(request.map(|request| vec![request]), work_state).await;
        Ok(all)
    }

    /// # Safety
    /// The regions must be alive and unused until it ends or is leaked.
    pub(super) async unsafe fn exchange(
        self,
        [sends, receives]: [&[(usize, Region)]; 2],
        (rank_of, tag): (impl Fn(usize) -> usize, c_int),
        work_state: &WorkState,
    ) {
        let post = |&(peer, region): &(usize, Region), is_send: bool| {
            let (start, len, peer) =
                (region.start().cast(), region.len() as c_int, rank_of(peer) as c_int);
            // SAFETY: the caller's promise.
            unsafe {
                made(|request| match is_send {
                    true => {
                        ffi::MPI_Isend(start, len, ffi::RSMPI_UINT8_T, peer, tag, self.0, request)
                    }
                    false => {
                        ffi::MPI_Irecv(start, len, ffi::RSMPI_UINT8_T, peer, tag, self.0, request)
                    }
                })
            }
        };
        let receives = receives.iter().map(|message| post(message, false));
        finish(
            receives.chain(sends.iter().map(|message| post(message, true))).collect(),
            work_state,
        )
        .await;
    }

    /// Libraries tune their blocking collectives far better, so those are used if it `may_block`.
    ///
    /// # Safety
    /// As above, and the regions must fit the signature, which MPI must be able to compute.
    pub(super) async unsafe fn collective(
        self,
        signature: &Signature,
        [input, output]: [Region; 2],
        (rank, ranks): (usize, usize),
        may_block: bool,
        work_state: &WorkState,
    ) {
        macro_rules! either {
            ($blocking:ident, $polled:ident, $($argument:expr),*) => {
                match may_block {
                    true => check(ffi::$blocking($($argument,)* self.0)).map(|()| Vec::new()),
                    false => made(|request| ffi::$polled($($argument,)* self.0, request)).map(|r| vec![r]),
                }
            };
        }
        let (from, to) =
            (input.start().cast_const().cast::<c_void>(), output.start().cast::<c_void>());
        let (root, is_root) = (signature.root.unwrap_or(0) as c_int, signature.root == Some(rank));
        let mut roots_input = Scratch::default();
        let (len, part) = (output.len() as c_int, (output.len() / ranks) as c_int);
        // SAFETY: the caller's promise.
        let requests = unsafe {
            let byte = ffi::RSMPI_UINT8_T;
            let reduction = signature.op.and_then(|op| reduction(signature.dtype, op));
            match (
                signature.kind,
                reduction.map(|(element, op, size)| (len / size as c_int, element, op)),
            ) {
                (CallKind::AllReduce, Some((count, element, op))) => {
                    either!(MPI_Allreduce, MPI_Iallreduce, in_place(), to, count, element, op)
                }
                (CallKind::Reduce, Some((count, element, op))) => {
                    // MPICH 4.0 crashes over an in-place reduce whose root is not rank 0.
                    let (from, to) = match is_root {
                        true => {
                            let copy = roots_input.bytes(output.len());
                            copy.copy_from_slice(output.bytes());
                            (copy.as_ptr().cast(), to)
                        }
                        false => (from, std::ptr::null_mut()),
                    };
                    either!(MPI_Reduce, MPI_Ireduce, from, to, count, element, op, root)
                }
                (CallKind::ReduceScatter, Some((count, element, op))) => either!(
                    MPI_Reduce_scatter_block,
                    MPI_Ireduce_scatter_block,
                    from,
                    to,
                    count,
                    element,
                    op
                ),
                (CallKind::Broadcast, _) => either!(MPI_Bcast, MPI_Ibcast, to, len, byte, root),
                (CallKind::AllGather, _) => {
                    either!(MPI_Allgather, MPI_Iallgather, from, part, byte, to, part, byte)
                }
                (CallKind::AllToAll, _) => {
                    either!(MPI_Alltoall, MPI_Ialltoall, from, part, byte, to, part, byte)
                }
                (CallKind::Barrier, _) => either!(MPI_Barrier, MPI_Ibarrier,),
                (kind, _) => Err(error::system("use MPI", format!("it has no such {kind}")).into()),
            }
        };
        if !requests.as_ref().is_ok_and(Vec::is_empty) {
            finish(requests, work_state).await;
        }
    }
}
