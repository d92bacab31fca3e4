//! A distributed-training runtime that a Rust service embeds.
//!
//! A job consists of *ranks*, which are threads of one process or processes that a launcher started. Each rank has a
//! [`Session`], and calls collectives on a [`Group`], which is like PyTorch's `ProcessGroup`. [`run`] starts the ranks
//! of this process and runs a closure on each:
//!
//! ```
//! use rankwise::{Config, ReduceOp};
//!
//! let sums = rankwise::run(&Config::with_ranks(4), |session| {
//!     let mut values = [session.rank() as f32, 1.0];
//!     session.world().blocking().all_reduce(&mut values, ReduceOp::Sum)?;
//!     Ok::<_, rankwise::Error>(values)
//! })?;
//! assert_eq!(sums, [[6.0, 4.0]; 4]);
//! # Ok::<_, rankwise::Error>(())
//! ```
//!
//! Sessions, collectives, [`membership`], sequencers, [`Mesh`], [`pipeline`], [`sync`], [`zero`], [`offload`],
//! [`checkpoint`], [`stats`] and [`sim`] are always available. Cargo features add the rest:
//!
//! | Cargo feature | what it adds |
//! |---|---|
//! | `candle` | `nn`: data parallelism, parallel layers and fused ops for candle |
//! | `train` | `train`: the Llama model, data loading and the training loop |
//! | `cuda` (default) | CUDA [`Device`]s, the NCCL back end and `train` on a GPU, loaded when first used |
//! | `mpi`, `gloo` | the MPI and Gloo back ends |
//! | `candle-cuda` | support for candle tensors on a GPU |
//! | `cli` (default) | the `rankwise` program |

#![warn(missing_debug_implementations, unnameable_types)]

pub mod checkpoint;
pub mod config;
pub mod elastic;
mod group;
pub mod membership;
mod mesh;
#[cfg(feature = "candle")]
pub mod nn;
pub mod offload;
#[cfg(feature = "candle")]
mod ops;
mod params;
pub mod pipeline;
mod sequencer;
mod session;
pub mod sim;
pub mod stats;
pub mod sync;
#[cfg(feature = "train")]
pub mod train;
pub mod zero;

pub use config::{CommunicationBackend, Config, TensorParallelConfig};
pub use group::{Blocking, Group, Object, Regroup, Regrouped};
pub use half::{bf16, f16};
pub use mesh::{Axis, Mesh, Slice};
pub use rankwise_engine::buffer::{Buffer, ForeignBuffer, ForeignInput, Input, OwnedSlice};
pub use rankwise_engine::call::{CallKind, CollectiveCommunication};
pub use rankwise_engine::device::{Device, DeviceBuffer, PinnedBuffer};
pub use rankwise_engine::element::{DType, Element, ReduceOp};
pub use rankwise_engine::error::{Departure, Error, Result};
pub use rankwise_engine::pending::{Failed, Pending};
pub use rankwise_engine::transport::Route;
pub use sequencer::{ElasticSequencer, ElasticSubmitter, Sequencer, Submitter};
pub use session::{Session, run};
pub use stats::{Stats, TransferDirection};

/// Runs the manual's code as tests.
#[cfg(doctest)]
mod manual {
    #[doc = include_str!("../README.md")]
    struct Readme;

    #[doc = include_str!("../docs/backends.md")]
    struct Backends;

    #[doc = include_str!("../docs/collectives.md")]
    struct Collectives;

    #[doc = include_str!("../docs/context-and-pipeline.md")]
    struct ContextAndPipeline;

    #[doc = include_str!("../docs/equivalents.md")]
    struct Equivalents;

    #[doc = include_str!("../docs/failures.md")]
    struct Failures;

    #[doc = include_str!("../docs/membership.md")]
    struct Membership;

    #[doc = include_str!("../docs/simulation.md")]
    struct Simulation;

    #[doc = include_str!("../docs/start-service.md")]
    struct StartService;

    #[doc = include_str!("../docs/synchronizers.md")]
    struct Synchronizers;

    #[doc = include_str!("../docs/tensor-parallel.md")]
    struct TensorParallel;

    #[doc = include_str!("../docs/zero.md")]
    struct Zero;
}
