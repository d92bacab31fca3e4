//! What each GPU has been asked to do, for tests in the same process to read.

use std::collections::BTreeMap;
use std::time::Duration;

use parking_lot::Mutex;

/// One GPU's counts.
#[derive(Clone, Copy, Debug, Default)]
#[repr(C)]
pub struct Counters {
    /// The bytes of copies from the host.
    pub uploaded: usize,
    /// The bytes of copies to the host.
    pub downloaded: usize,
    /// The calls in which the host has waited for the GPU, or may have: allocations are among them.
    pub waits: usize,
    /// The kernels of NCCL.
    pub nccl_kernels: usize,
    /// The most bytes of it that were allocated at once.
    pub peak_bytes: usize,
}

static COUNTERS: Mutex<BTreeMap<usize, Counters>> = Mutex::new(BTreeMap::new());

pub(crate) fn count(gpu: usize, change: impl FnOnce(&mut Counters)) {
    change(COUNTERS.lock().entry(gpu).or_default());
}

#[unsafe(no_mangle)]
extern "C" fn standinCounters(gpu: usize) -> Counters {
    *COUNTERS.lock().entry(gpu).or_default()
}

/// Replaces `STANDIN_LATE` from now on.
#[unsafe(no_mangle)]
extern "C" fn standinSetLate(milliseconds: u64) {
    crate::streams::set_patience(Duration::from_millis(milliseconds));
}
