//! Gloo, over its TCP transport. Its calls all block, so each team has a thread.

mod shim;

use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use futures_util::future::LocalBoxFuture;
use shim::{Context, Device, Store};

use super::{Communicator, Library, Loaded, Op, Setting, Team};
use crate::call::{CallKind, Signature};
use crate::element::ReduceOp;
use crate::kernel::Reducer;
use crate::transport::Route;
use crate::work::{Owner, Pace, WorkError, WorkState};
use crate::{Error, Result, error};

/// How often a thread that waits for an address looks whether its call is cancelled.
const LOOK_INTERVAL: Duration = Duration::from_millis(50);

/// Gloo waits five times this for a connection once it knows the address, and cannot be interrupted in that.
const CONNECT_PATIENCE: Duration = Duration::from_secs(12);

/// Gloo listening on `host`.
pub fn load(host: &str) -> Result<Loaded> {
    let device = Device::open(host).map_err(|failure| failure.error)?;
    Ok(Loaded(Box::new(Gloo { device: Arc::new(device) })))
}

struct Gloo {
    device: Arc<Device>,
}

impl Library for Gloo {
    fn route(&self) -> Route {
        Route::Gloo
    }

    fn communicator(&self, team: Team) -> Result<Arc<dyn Communicator>> {
        Ok(Arc::new(GlooCommunicator {
            owner: Owner::start("rankwise-gloo".to_owned(), Pace::default())?,
            device: self.device.clone(),

            context: OnceLock::new(),
            is_interrupted: false.into(),
            team,
        }))
    }
}

struct GlooCommunicator {
    owner: Owner,
    device: Arc<Device>,
    context: OnceLock<Context>,
    is_interrupted: AtomicBool,
    team: Team,
}

impl Store for GlooCommunicator {
    fn set(&self, key: &str, value: &[u8]) {
        self.team.publish(key, value.to_vec());
    }

    fn get(&self, key: &str) -> Option<Vec<u8>> {
        let looks =
            std::iter::repeat_with(|| self.team.store.read(self.team.key, key, LOOK_INTERVAL));
        looks.take_while(|_| !self.is_interrupted.load(SeqCst)).flatten().next()
    }
}

impl Communicator for GlooCommunicator {
    fn team(&self) -> &Team {
        &self.team
    }

    fn owner(&self) -> &Owner {
        &self.owner
    }

    /// Gloo reduces with our kernels, but only in the elements' own type. Its reduce writes to the
    /// other ranks' buffers.
    fn offers(&self, signature: &Signature) -> bool {
        let reducer = signature.op.and_then(|op| Reducer::new(signature.dtype, op));
        match signature.kind {
            CallKind::AllReduce => {
                reducer.is_some_and(|r| r.accumulator_size() == signature.dtype.size())
            }
            CallKind::Broadcast | CallKind::AllGather | CallKind::AllToAll | CallKind::Barrier => {
                true
            }
            _ => false,
        }
    }

    fn connect<'a>(&'a self, _: &'a WorkState) -> LocalBoxFuture<'a, Result<(), WorkError>> {
        Box::pin(async {
            if self.context.get().is_none() {
                let context = self.device.connect(
                    (self.team.rank, self.team.members.len()),
                    self,
                    CONNECT_PATIENCE,
                )?;
                let context = self.context.get_or_init(|| context);
                // So that this thread sees the flag below, or `interrupt` sees the context.
                std::sync::atomic::fence(SeqCst);
                if self.is_interrupted.load(SeqCst) {
                    context.interrupt();
                }
                // A rank that closed before another has connected would fail that one.
                // SAFETY: only the owner runs calls.
                unsafe { context.barrier() }?;
            }
            Ok(())
        })
    }

    unsafe fn run<'a>(
        &'a self,
        op: Op<'a>,
        _: Setting<'a>,
    ) -> LocalBoxFuture<'a, Result<(), WorkError>> {
        Box::pin(async move {
            let context = self.context.get().ok_or(Error::Closed)?;
            // SAFETY: the caller's promise, and only the owner runs calls.
            unsafe {
                let (signature, reducer, input, output) = match op {
                    Op::Exchange { sends, receives } => return context.exchange(sends, receives),
                    Op::Collective { signature, reducer, input, output } => {
                        (signature, reducer, input, output)
                    }
                };
                match (signature.kind, reducer, signature.root) {
                    (CallKind::AllReduce, Some(reducer), _) => {
                        context.all_reduce(output, &reducer).map(|()| {
                            if signature.op == Some(ReduceOp::Average) {
                                reducer.finish(output.bytes_mut(), self.team.members.len());
                            }
                        })
                    }
                    (CallKind::Broadcast, _, Some(root)) => context.broadcast(output, root),
                    (CallKind::AllGather, ..) => context.all_gather(input, output),
                    (CallKind::AllToAll, ..) => context.all_to_all(input, output),
                    (CallKind::Barrier, ..) => context.barrier(),
                    (kind, ..) => {
                        Err(error::system("use Gloo", format!("it has no such {kind}")).into())
                    }
                }
            }
        })
    }

    fn interrupt(&self, _: bool) {
        self.is_interrupted.store(true, SeqCst);
        std::sync::atomic::fence(SeqCst);
        self.context.get().into_iter().for_each(Context::interrupt);
    }
}

impl Drop for GlooCommunicator {
    /// Closing a socket waits for Gloo's thread.
    fn drop(&mut self) {
        let held = (self.context.take(), self.device.clone(), self.team.open.take());
        self.owner.spawn(async move || drop(held));
    }
}
