//! A GPU's kernels: our own PTX, and cuBLAS for products. All work goes to the device's own stream,
//! so freed memory can be used again at once.

mod attention;
mod cublas;
mod kernels;
mod module;
mod reduce;
mod staging;

use std::sync::Arc;

pub use attention::scratch_bytes as attention_scratch_bytes;
use cublas::Cublas;
pub use cublas::version as cublas_version;
use module::Module;
use parking_lot::Mutex;
pub(crate) use reduce::device_reducer;
use staging::Staging;

use crate::Result;
use crate::device::{self, Device, Peak, Reuse};

/// A GPU as a device that computes, with a pool of memory of its own.
pub struct Cuda {
    module: Arc<Module>,
    cublas: Mutex<Cublas>,
    staging: Mutex<Staging>,
    /// Last, so that all of the above have given their memory back when it is dropped.
    memory: Memory,
}

/// A device with a pool of its own.
struct Memory(Device);

impl Drop for Memory {
    /// Frees the pool here, so that no thread is still doing so while the process ends.
    fn drop(&mut self) {
        self.0.pool().free_spare();
    }
}

impl Cuda {
    /// Loads the kernels and cuBLAS. The error says what is missing or too old.
    pub fn new(device: &Device, reuse: Reuse) -> Result<Self> {
        let memory = Memory(device.with_own_pool(reuse));
        Ok(Self {
            module: Module::of(device)?,
            cublas: Mutex::new(Cublas::new(&memory.0)?),
            staging: Mutex::new(Staging::new(&memory.0)?),
            memory,
        })
    }

    /// What tells its GPU from all others, in any process.
    pub fn uuid(&self) -> Result<[u8; 16]> {
        device::cuda::uuid(self.memory.0.ordinal().unwrap_or_default())
    }

    /// The bytes of the GPU that no process is using.
    pub fn free_memory(&self) -> Result<usize> {
        device::cuda::free_memory(&self.memory.0)
    }

    /// Takes `bytes` from the driver now, so that tensors need not.
    pub fn reserve(&self, bytes: usize) -> Result<()> {
        self.memory
            .0
            .pool()
            .reserve(bytes.next_multiple_of(2 << 20))
            .map_err(super::tensor::with_advice)
    }

    /// The most memory that its tensors have needed.
    pub fn peak(&self) -> Peak {
        self.memory.0.pool().peak()
    }
}
