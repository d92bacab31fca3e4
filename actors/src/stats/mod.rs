//! What ranks have done and are doing. Calls write to their rank's [`Ledger`], and never send the
//! stats actor a message. The actor reads the ledgers, and asks other processes for theirs.

mod actor;
mod calls;
mod elastic;
mod entry;
mod failures;
mod histogram;
mod ledger;
mod offload;
mod prometheus;
mod seconds;
mod snapshot;
mod span;
mod survey;
mod table;
mod trace;

pub(crate) use actor::{StatsActor, StatsMessage};
pub use calls::{CallRecord, CallState};
pub use elastic::ElasticStats;
pub use entry::{Account, Ending, NewCall, OpenCall, Place};
pub use histogram::Histogram;
pub use ledger::{Ledger, Retention};
pub use offload::OffloadStats;
pub use rankwise_engine::device::TransferDirection;
pub use snapshot::{CallStats, ComputeStats, RankStats, Stats, TransferStats};
pub use span::{Activity, Span};
pub(crate) use survey::Request;
pub use survey::{Answers, Note, Topic};
pub use trace::Trace;
