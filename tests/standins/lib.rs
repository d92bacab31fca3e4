//! Stand-ins for `libcuda` and `libnccl`, in one library that tests put on `LD_LIBRARY_PATH`.
//!
//! They are stricter than the real ones. Streams run late on other threads, the host cannot read
//! device memory, and a broken contract aborts the process with the reason.

#![allow(non_snake_case, reason = "the names are CUDA's and NCCL's")]

mod cuda;
mod memory;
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
