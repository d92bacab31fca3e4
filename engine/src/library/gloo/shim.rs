//! The functions of `shim.cc`, with results.

use std::ffi::{CStr, CString, c_char, c_int, c_void};
use std::ptr::NonNull;
use std::time::Duration;

use crate::buffer::Region;
use crate::error;
use crate::kernel::{Operand, Reducer, Stage};
use crate::work::WorkError;

#[repr(C)]
struct Problem([u8; 1024]);

#[repr(C)]
#[derive(Clone, Copy)]
struct Bytes(*mut u8, usize);

#[repr(C)]
struct Message(usize, Bytes);

#[repr(C)]
struct RawStore {
    state: *mut c_void,
    set: unsafe extern "C" fn(*mut c_void, *const c_char, Bytes),
    get: unsafe extern "C" fn(*mut c_void, *const c_char) -> Bytes,
}

#[repr(C)]
struct Reduction {
    state: *const c_void,
    element_size: usize,
    fold: unsafe extern "C" fn(*const c_void, Bytes, *const u8, *const u8),
}

type Handle = NonNull<c_void>;

unsafe extern "C" {
    fn rankwise_gloo_device(host: *const c_char, _: &mut Problem) -> Option<Handle>;
    fn rankwise_gloo_drop_device(device: Handle);
    fn rankwise_gloo_connect(
        device: Handle,
        rank: c_int,
        size: c_int,
        _: RawStore,
        patience_ms: i64,
        _: &mut Problem,
    ) -> Option<Handle>;
    fn rankwise_gloo_drop_context(context: Handle);
    fn rankwise_gloo_interrupt(context: Handle);
    fn rankwise_gloo_all_reduce(context: Handle, _: Bytes, _: Reduction, _: &mut Problem) -> bool;
    fn rankwise_gloo_broadcast(context: Handle, _: Bytes, root: c_int, _: &mut Problem) -> bool;
    fn rankwise_gloo_all_gather(context: Handle, _: Bytes, _: Bytes, _: &mut Problem) -> bool;
    fn rankwise_gloo_all_to_all(context: Handle, _: Bytes, _: Bytes, _: &mut Problem) -> bool;
    fn rankwise_gloo_barrier(context: Handle, _: &mut Problem) -> bool;
    fn rankwise_gloo_exchange(
        context: Handle,
        _: *const Message,
        count: usize,
        receives: usize,
        _: &mut Problem,
    ) -> bool;
}

fn bytes(region: Region) -> Bytes {
    Bytes(region.start(), region.len())
}

fn attempt<T>(call: impl FnOnce(&mut Problem) -> Option<T>) -> Result<T, WorkError> {
    let mut problem = Problem([0; _]);
    call(&mut problem).ok_or_else(|| {
        let reason = CStr::from_bytes_until_nul(&problem.0).unwrap_or_default().to_string_lossy();
        WorkError { error: error::system("use Gloo", reason), may_be_remote: true }
    })
}

fn check(call: impl FnOnce(&mut Problem) -> bool) -> Result<(), WorkError> {
    attempt(|problem| call(problem).then_some(()))
}

/// Where the ranks of a context leave each other their addresses. It must not panic.
pub(super) trait Store {
    fn set(&self, key: &str, value: &[u8]);
    /// It blocks, and gives `None` once the call is cancelled.
    fn get(&self, key: &str) -> Option<Vec<u8>>;
}

/// The store, and what it gave last.
type StoreState<'a> = (&'a dyn Store, Vec<u8>);

unsafe extern "C" fn set(state: *mut c_void, key: *const c_char, Bytes(start, len): Bytes) {
    // SAFETY: the shim passes our state back, with a string and bytes that outlive this call.
    unsafe {
        let value = if len == 0 { &[] } else { std::slice::from_raw_parts(start, len) };
        (*state.cast::<StoreState<'_>>()).0.set(&CStr::from_ptr(key).to_string_lossy(), value);
    }
}

unsafe extern "C" fn get(state: *mut c_void, key: *const c_char) -> Bytes {
    // SAFETY: as above.
    let ((store, last), key) =
        unsafe { (&mut *state.cast::<StoreState<'_>>(), CStr::from_ptr(key)) };
    store.get(&key.to_string_lossy()).map_or(Bytes(std::ptr::null_mut(), 0), |value| {
        *last = value;
        Bytes(last.as_mut_ptr(), last.len())
    })
}

unsafe extern "C" fn fold(
    state: *const c_void,
    Bytes(target, len): Bytes,
    left: *const u8,
    right: *const u8,
) {
    if len == 0 {
        return;
    }
    // SAFETY: the shim passes our reducer back. Gloo's three buffers are equally long and aligned for
    // the element, and an operand is either the target or apart from it.
    unsafe {
        let operands = [left, right].map(|start| match std::ptr::eq(start, target) {
            true => Operand::Target,
            false => Operand::Bytes(std::slice::from_raw_parts(start, len)),
        });
        (*state.cast::<Reducer>()).fold(
            Stage::Partial,
            std::slice::from_raw_parts_mut(target, len),
            &operands,
            1,
        );
    }
}

/// Gloo's TCP transport on one address, with its thread.
pub(super) struct Device(Handle);

/// The connections among some ranks. It runs one call at a time, and each blocks.
pub(super) struct Context(Handle);

// SAFETY: Gloo locks what its own thread and the callers share.
unsafe impl Send for Device {}
// SAFETY: as above.
unsafe impl Sync for Device {}
// SAFETY: as above.
unsafe impl Send for Context {}
// SAFETY: as above. The calls are `unsafe`, and only `interrupt` may run beside one.
unsafe impl Sync for Context {}

impl Device {
    pub(super) fn open(host: &str) -> Result<Self, WorkError> {
        let host = CString::new(host).map_err(|error| error::system("use Gloo", error))?;
        // SAFETY: the string outlives the call.
        attempt(|problem| unsafe { rankwise_gloo_device(host.as_ptr(), problem) }).map(Self)
    }

    pub(super) fn connect(
        &self,
        (rank, size): (usize, usize),
        store: &dyn Store,
        patience: Duration,
    ) -> Result<Context, WorkError> {
        let mut state: StoreState<'_> = (store, Vec::new());
        let store = RawStore { state: (&raw mut state).cast(), set, get };
        let patience = patience.as_millis().max(1) as i64;
        // SAFETY: the store is used only during the call. Newer Gloo keeps it, but only for a lazy device, which
        // ours is not.
        attempt(|problem| unsafe {
            rankwise_gloo_connect(self.0, rank as c_int, size as c_int, store, patience, problem)
        })
        .map(Context)
    }
}

impl Drop for Device {
    fn drop(&mut self) {
        // SAFETY: it is ours, and contexts keep their own share of it.
        unsafe { rankwise_gloo_drop_device(self.0) }
    }
}

/// For each `unsafe` method, no other may be running, and the regions must fit the call and be unused
/// by anything else. Gloo lets go of them before it returns or throws.
impl Context {
    pub(super) fn interrupt(&self) {
        // SAFETY: it is alive, and the shim takes a lock.
        unsafe { rankwise_gloo_interrupt(self.0) }
    }

    /// The reducer's accumulators must be its elements.
    pub(super) unsafe fn all_reduce(
        &self,
        buffer: Region,
        reducer: &Reducer,
    ) -> Result<(), WorkError> {
        let reduction = Reduction {
            state: std::ptr::from_ref(reducer).cast(),
            element_size: reducer.accumulator_size(),
            fold,
        };
        // SAFETY: the caller's promise.
        check(|problem| unsafe {
            rankwise_gloo_all_reduce(self.0, bytes(buffer), reduction, problem)
        })
    }

    pub(super) unsafe fn broadcast(&self, buffer: Region, root: usize) -> Result<(), WorkError> {
        // SAFETY: the caller's promise.
        check(|problem| unsafe {
            rankwise_gloo_broadcast(self.0, bytes(buffer), root as c_int, problem)
        })
    }

    pub(super) unsafe fn all_gather(&self, input: Region, output: Region) -> Result<(), WorkError> {
        // SAFETY: the caller's promise.
        check(|problem| unsafe {
            rankwise_gloo_all_gather(self.0, bytes(input), bytes(output), problem)
        })
    }

    pub(super) unsafe fn all_to_all(&self, input: Region, output: Region) -> Result<(), WorkError> {
        // SAFETY: the caller's promise.
        check(|problem| unsafe {
            rankwise_gloo_all_to_all(self.0, bytes(input), bytes(output), problem)
        })
    }

    pub(super) unsafe fn barrier(&self) -> Result<(), WorkError> {
        // SAFETY: the caller's promise.
        check(|problem| unsafe { rankwise_gloo_barrier(self.0, problem) })
    }

    pub(super) unsafe fn exchange(
        &self,
        sends: &[(usize, Region)],
        receives: &[(usize, Region)],
    ) -> Result<(), WorkError> {
        let all = Vec::from_iter(
            receives.iter().chain(sends).map(|&(peer, region)| Message(peer, bytes(region))),
        );
        // SAFETY: the caller's promise.
        check(|problem| unsafe {
            rankwise_gloo_exchange(self.0, all.as_ptr(), all.len(), receives.len(), problem)
        })
    }
}

impl Drop for Context {
    fn drop(&mut self) {
        // SAFETY: it is ours, and no call is running.
        unsafe { rankwise_gloo_drop_context(self.0) }
    }
}
