//! Back ends that are other people's libraries: MPI, Gloo and NCCL.
//!
//! The ranks still have their own links, for heartbeats and for checking each call before a library
//! sees it. A library runs the collectives that it computes as we do. For all others it moves the
//! messages of our own schedules, and our kernels reduce them.

#[cfg(feature = "gloo")]
pub mod gloo;
mod launch_order;
#[cfg(feature = "mpi")]
pub mod mpi;
#[cfg(feature = "cuda")]
pub mod nccl;
mod plan;
mod rounds;
mod store;

use std::sync::Arc;

use futures_channel::mpsc::{UnboundedReceiver, UnboundedSender, unbounded};
use futures_util::StreamExt;
use futures_util::future::LocalBoxFuture;
pub use launch_order::Turn;
pub(crate) use launch_order::{Claim, LaunchOrder};
use parking_lot::Mutex;
pub(crate) use plan::{Launched, is_native, run_collective};
pub use store::{KeyValueStore, Outbox, StoreEntry};

use crate::Result;
use crate::buffer::Region;
use crate::call::Signature;
use crate::device::{Device, Event, Stream};
use crate::element::{DType, ReduceOp};
use crate::kernel::{Reducer, Stage};
use crate::transport::Route;
use crate::work::{Owner, WorkError, WorkState};

/// The most bytes in one message or one collective, since libraries count in `int`s.
const MAX_BYTES: usize = 1 << 30;

/// A library that has been loaded for one rank.
pub struct Loaded(Box<dyn Library>);

pub(crate) trait Library: Send + Sync {
    fn route(&self) -> Route;

    /// It does not communicate.
    fn communicator(&self, team: Team) -> Result<Arc<dyn Communicator>>;

    /// What keeps the program order of its calls, if they can run side by side.
    fn program_order(&self) -> Option<Arc<LaunchOrder>> {
        None
    }

    /// A rank of the job has died, or has failed a group by its silence.
    fn on_loss(&self) {}

    /// The rank is shutting down. `open` is dropped once all is freed.
    fn close(&self, _open: Open) {}
}

/// The rank's shutdown waits a while for all of these to be dropped.
pub(crate) type Open = UnboundedSender<()>;

/// The ranks that share a communicator.
pub(crate) struct Team {
    /// All members have the same one.
    pub(crate) key: u64,
    /// Ranks of the job.
    pub(crate) members: Arc<[usize]>,
    /// This rank's place among them.
    pub(crate) rank: usize,
    /// Whether it only carries messages from its first member to its second.
    pub(crate) is_pair: bool,
    store: Arc<KeyValueStore>,
    #[cfg_attr(
        not(any(feature = "cuda", feature = "gloo")),
        expect(dead_code, reason = "only NCCL and Gloo read it")
    )]
    open: Option<Open>,
}

impl Team {
    fn publish(&self, key: &str, value: Vec<u8>) {
        self.store.publish(
            self.members.clone(),
            StoreEntry { team: self.key, key: key.to_owned(), value },
        );
    }

    /// Gives all members the value that the first one makes.
    #[cfg_attr(
        not(any(feature = "cuda", feature = "mpi")),
        expect(dead_code, reason = "only NCCL and MPI call it")
    )]
    async fn share(
        &self,
        make: impl FnOnce() -> Result<Vec<u8>, WorkError>,
        work_state: &WorkState,
    ) -> Result<Vec<u8>, WorkError> {
        if self.rank == 0 {
            self.publish("", make()?);
        }
        loop {
            match self.store.read(self.key, "", std::time::Duration::ZERO) {
                Some(value) => return Ok(value),
                None if work_state.is_cancelled() => return Err(crate::Error::Closed.into()),
                None => crate::work::give_way().await,
            }
        }
    }
}

impl Drop for Team {
    fn drop(&mut self) {
        self.store.clear(self.key);
    }
}

/// One call of a library. Peers are places in the team, and no region is empty or over [`MAX_BYTES`].
#[derive(Clone, Copy)]
#[cfg_attr(
    not(any(feature = "cuda", feature = "gloo", feature = "mpi")),
    expect(dead_code, reason = "no library is built in")
)]
pub(crate) enum Op<'a> {
    /// One that the communicator [`offers`](Communicator::offers). If it is in place, the regions are
    /// the same. A barrier's are empty.
    Collective { signature: &'a Signature, reducer: Option<Reducer>, input: Region, output: Region },
    /// Messages that all move at once. Those with one peer keep their order.
    Exchange { sends: &'a [(usize, Region)], receives: &'a [(usize, Region)] },
}

/// The circumstances of an [`Op`].
#[derive(Clone, Copy)]
pub(crate) struct Setting<'a> {
    pub(crate) work_state: &'a WorkState,
    /// Whether the call has the [`LaunchOrder`]'s turn, and so may block.
    #[cfg_attr(not(feature = "mpi"), expect(dead_code, reason = "only MPI reads it"))]
    pub(crate) has_turn: bool,
    /// If the regions are on the communicator's device: its stream. The op is then only queued there.
    pub(crate) on_device: Option<&'a DeviceStream>,
}

/// One step of a schedule's reduction, as [`Reducer::fold`] takes it.
#[derive(Clone, Copy)]
#[cfg_attr(not(feature = "cuda"), expect(dead_code, reason = "only CUDA reads it"))]
pub(crate) struct Fold<'a> {
    pub(crate) dtype: DType,
    pub(crate) op: ReduceOp,
    pub(crate) stage: Stage,
    pub(crate) target: Region,
    /// Each is the target itself, or apart from it.
    pub(crate) operands: &'a [Region],
    pub(crate) ranks: usize,
}

/// Our own reductions, in a device's memory.
pub(crate) trait DeviceReducer: Send + Sync {
    /// Queues `fold` on `stream`, with scratch memory from the pool of `device`.
    ///
    /// # Safety
    /// The regions must be on its device and aligned for their type. Every other use of them, and of
    /// that pool's memory, must be ordered with this one through `stream`.
    unsafe fn queue(&self, fold: Fold<'_>, device: &Device, stream: Stream) -> Result<()>;
}

/// Where a communicator works on its device.
pub(crate) struct DeviceStream {
    /// Only `stream` uses the memory of its pool, so a freed block can be taken again at once.
    pub(crate) device: Device,
    pub(crate) stream: Stream,
    /// With none, a call that we must reduce is staged through the host.
    pub(crate) reducer: Option<Arc<dyn DeviceReducer>>,
    /// Unless the library keeps its communicators' kernels in order: the end of the rank's last call in
    /// program order.
    pub(crate) last_call: Option<LastCall>,
}

pub(crate) type LastCall = Arc<Mutex<Option<Arc<Event>>>>;

impl DeviceStream {
    /// Kernels that started in another order on another rank could fill both GPUs and wait for each other.
    fn follow_last_call(&self) -> Result<()> {
        let last = self.last_call.as_ref().and_then(|last| last.lock().clone());
        last.map_or(Ok(()), |end| self.device.driver().hold(self.stream, &end))
    }
}

/// A library's connections among one team. It works on its owner, and starts one call at a time.
pub(crate) trait Communicator: Send + Sync {
    fn team(&self) -> &Team;

    fn owner(&self) -> &Owner;

    /// Its stream, if it takes a device's memory. It always takes the host's.
    fn stream(&self) -> Option<&DeviceStream> {
        None
    }

    /// Waits for an event of that stream, or passes on a failure to queue work there. After an error
    /// the communicator is aborted, and its stream has let go of all memory.
    fn finish<'a>(
        &'a self,
        queued: Result<Arc<Event>, WorkError>,
        _work_state: &'a WorkState,
    ) -> LocalBoxFuture<'a, Result<(), WorkError>> {
        Box::pin(async { Ok(queued?.done().await?) })
    }

    /// Whether the library has this collective, and computes it as we do but for the order.
    fn offers(&self, signature: &Signature) -> bool;

    /// The launch order that a call must keep, if any. All members give the same answer.
    fn launch_order(
        &self,
        _signature: &Signature,
        _is_checked: bool,
        _is_native: bool,
    ) -> Option<(Arc<LaunchOrder>, u64)> {
        None
    }

    /// Connects the team, unless that is done.
    fn connect<'a>(
        &'a self,
        work_state: &'a WorkState,
    ) -> LocalBoxFuture<'a, Result<(), WorkError>>;

    /// When it ends, even in an error, the library has let go of the host's memory. A device's is free
    /// only after [`finish`](Self::finish).
    ///
    /// # Safety
    /// The regions must be alive, and unused by anything else, until then or until it is leaked.
    unsafe fn run<'a>(
        &'a self,
        op: Op<'a>,
        setting: Setting<'a>,
    ) -> LocalBoxFuture<'a, Result<(), WorkError>>;

    /// Whether an op can end well here, with wrong values, because a peer has aborted it.
    fn hides_aborts(&self) -> bool {
        false
    }

    /// Its group has failed, so peers may have sent what will never be received.
    fn on_failure(&self) {}

    /// Its work has been cancelled. It is called on another thread than the owner, and does not block.
    fn interrupt(&self, _has_turn: bool) {}
}

/// A rank's library, and the terms on which it is used.
pub struct Backend {
    library: Box<dyn Library>,
    store: Arc<KeyValueStore>,
    pub(crate) checks_signatures: bool,
    pub(crate) is_reproducible: bool,
    open: Mutex<Option<(Open, UnboundedReceiver<()>)>>,
}

impl Backend {
    /// If it `is_reproducible`, our kernels do every reduction.
    pub fn new(
        library: Loaded,
        store: Arc<KeyValueStore>,
        checks_signatures: bool,
        is_reproducible: bool,
    ) -> Self {
        Self {
            library: library.0,
            store,
            checks_signatures,
            is_reproducible,
            open: Mutex::new(Some(unbounded())),
        }
    }

    /// Which library it is.
    pub fn route(&self) -> Route {
        self.library.route()
    }

    /// The next place in this rank's program order, if the library has a use for one.
    pub fn next_turn(&self) -> Option<Turn> {
        self.library.program_order().map(Turn::new)
    }

    /// Tells it that a rank of the job has died, or has failed a group by its silence.
    pub fn on_loss(&self) {
        self.library.on_loss();
    }

    /// Resolves once the library has freed all that this rank had, which may be never.
    pub fn close(&self) -> impl Future<Output = ()> + use<> {
        let closed = self.open.lock().take().map(|(open, closed)| {
            self.library.close(open);
            closed
        });
        async {
            if let Some(mut closed) = closed {
                closed.next().await;
            }
        }
    }

    pub(crate) fn communicator(
        &self,
        key: u64,
        members: Arc<[usize]>,
        rank: usize,
        is_pair: bool,
    ) -> Result<Arc<dyn Communicator>> {
        let (store, open) =
            (self.store.clone(), self.open.lock().as_ref().map(|(open, _)| open.clone()));
        self.library.communicator(Team { key, members, rank, is_pair, store, open })
    }
}
