//! Stand-ins for `libcuda`, `libcublas` and `libnccl`, in one library that goes on `LD_LIBRARY_PATH`.
//!
//! They are stricter than the real ones. Streams run late on other threads, the host cannot read
//! device memory, and a broken contract aborts the process with the reason. Kernels are compiled from
//! their source by `g++` when a module is first loaded.
//!
//! | variable | says | default |
//! |---|---|---|
//! | `STANDIN_GPUS` | how many GPUs there are | 8 |
//! | `STANDIN_MEMORY` | the bytes of each | 8 GiB |
//! | `STANDIN_CAPABILITY` | their compute capability | 80 |
//! | `STANDIN_DRIVER` | the driver's CUDA version | 13000 |
//! | `STANDIN_KERNELS` | the folder of the kernels' source | the engine's |
//! | `STANDIN_ALLOCATIONS` | a file that gets a line for each allocation | none |
//! | `STANDIN_LATE` | streams run only once the host waits, or has queued nothing for this many milliseconds | 0 |
//! | `STANDIN_FOLDER` | where NCCL's messages go | none |

#![allow(non_snake_case, reason = "the names are NVIDIA's")]

pub mod counters;
pub mod cublas;
pub mod cuda;
mod kernels;
mod memory;
mod module;
mod nccl;
mod streams;
mod wire;

#[track_caller]
fn require(holds: bool, contract: &str) {
    if !holds {
        broken(contract);
    }
}

fn broken(contract: &str) -> ! {
    eprintln!("broken contract: {contract}");
    std::process::abort()
}

fn setting(name: &str, default: usize) -> usize {
    std::env::var(name).map_or(default, |value| value.parse().unwrap())
}
