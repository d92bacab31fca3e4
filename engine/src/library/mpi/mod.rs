//! MPI, on one thread for the whole process.
//!
//! The `mpi` crate's own layer drops return codes and aborts over unfinished requests, so this uses
//! its raw bindings.

mod calls;
mod communicator;
mod lifetime;

use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering};
use std::time::Duration;

pub use ::mpi as bindings;
use calls::Comm;
use communicator::MpiCommunicator;
use lifetime::Process;
use parking_lot::Mutex;

use super::{Communicator, Library, Loaded, Open, Team};
use crate::transport::Route;
use crate::work::Work;
use crate::{Error, Result, error, wait};

/// The most bytes that each rank can give to [`Mpi::share`].
const SHARED_BYTES: usize = 512;

/// One session's use of MPI.
pub struct Mpi {
    world: Arc<World>,
    patience: Duration,
    /// This process's rank in `MPI_COMM_WORLD`.
    pub rank: usize,
    /// The size of that.
    pub size: usize,
    /// The library's name and version.
    pub version: String,
}

/// A session's own copy of `MPI_COMM_WORLD`, so that its messages meet nobody else's.
struct World {
    process: &'static Process,
    comm: Comm,
    /// How many sessions came before.
    number: u32,
    next_tag: AtomicU32,
    highest_tag: u32,
    /// Held until the copy is freed.
    open: Mutex<Option<Open>>,
}

impl Mpi {
    /// Starts MPI or joins the one that runs, and blocks for at most `patience` until all ranks have.
    pub fn start(patience: Duration) -> Result<Self> {
        let process = Process::get()?;
        let work = process.owner.send(async move |work_state| {
            let number = process.open_session(patience)?;
            let comm = Comm::copy_of_world(work_state).await?;
            let highest_tag = calls::highest_tag()?;
            let world =
                World { process, comm, number, highest_tag, next_tag: 0.into(), open: None.into() };
            let (rank, size) = comm.place()?;
            Ok(Self { world: Arc::new(world), patience, rank, size, version: calls::version()? })
        });
        block_on(&work, patience).inspect_err(|_| process.taint())
    }

    /// Gives every rank all ranks' bytes, each padded with zeros. It blocks.
    pub fn share(&self, mut own: Vec<u8>) -> Result<Vec<Vec<u8>>> {
        if own.len() > SHARED_BYTES {
            return Err(error::join("this rank's address is too long"));
        }
        own.resize(SHARED_BYTES, 0);
        let (world, size) = (self.world.clone(), self.size);
        let work = self.world.process.owner.send(async move |work_state| {
            world.comm.all_gather_bytes(&own, size, work_state).await
        });
        Ok(block_on(&work, self.patience)?.chunks(SHARED_BYTES).map(<[u8]>::to_vec).collect())
    }

    /// The library, for a rank to use.
    pub fn load(self) -> Loaded {
        let process = self.world.process;
        process.open_sessions.fetch_add(1, Ordering::Relaxed);
        Loaded(Box::new(Session(Mutex::new(Some(self.world)), process)))
    }
}

fn block_on<T>(work: &Work<T>, patience: Duration) -> Result<T> {
    wait::may_block()?;
    let outcome = std::future::poll_fn(|context| {
        work.wake_at_end(context);
        work.take().map_or(std::task::Poll::Pending, std::task::Poll::Ready)
    });
    let late =
        || error::join(format!("MPI's other ranks did not start a session within {patience:?}"));
    wait::block_on_for(outcome, Duration::ZERO, Some(patience))
        .ok_or_else(late)?
        .map_err(|failure| failure.error)
}

struct Session(Mutex<Option<Arc<World>>>, &'static Process);

impl Library for Session {
    fn route(&self) -> Route {
        Route::Mpi
    }

    fn communicator(&self, team: Team) -> Result<Arc<dyn Communicator>> {
        Ok(Arc::new(MpiCommunicator::new(self.0.lock().clone().ok_or(Error::Closed)?, team)))
    }

    fn on_loss(&self) {
        self.1.taint();
    }

    fn close(&self, open: Open) {
        if let Some(world) = self.end() {
            *world.open.lock() = Some(open.clone());
            // Once this has run, the owner has seen that the session is closed.
            self.1.owner.spawn(async move || drop(open));
        }
    }
}

impl Session {
    fn end(&self) -> Option<Arc<World>> {
        self.0.lock().take().inspect(|_| _ = self.1.open_sessions.fetch_sub(1, Ordering::Relaxed))
    }
}

impl Drop for Session {
    fn drop(&mut self) {
        self.end();
    }
}

impl World {
    /// The lowest tag is for making communicators.
    fn new_tag(&self) -> i32 {
        1 + (self.next_tag.fetch_add(1, Ordering::Relaxed) % self.highest_tag) as i32
    }
}

impl Drop for World {
    fn drop(&mut self) {
        let (process, comm, open) = (self.process, self.comm, self.open.get_mut().take());
        process.owner.spawn(async move || {
            // A failed pair may have left a message behind.
            if !process.is_tainted() {
                comm.free();
            }
            drop(open);
        });
    }
}
