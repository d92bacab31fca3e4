//! A thread that runs actors, or what stands for one in a simulation.

use std::pin::pin;
use std::sync::mpsc;
use std::thread::{self, JoinHandle};

use actix::dev::channel::{self, AddressReceiver};
use actix::{Actor, Addr, Arbiter, ArbiterHandle, Context, System};
use futures_channel::oneshot;
use futures_util::FutureExt;
use futures_util::future::{Shared, select};
use rankwise_engine::fork::Process;
use rankwise_engine::machine::Machine;
use rankwise_engine::sim::Node;
use rankwise_engine::{Error, Result, error, wait};

/// Actix's default. Nothing waits for room, since all messages go by `do_send`.
const MAILBOX_CAPACITY: usize = 16;

/// Runs tasks and actors. Dropping it drops them.
pub(crate) struct Worker {
    place: Place,
    /// The tasks run until this is dropped.
    running: Option<oneshot::Sender<()>>,
    process: Process,
}

enum Place {
    /// It has an actix system of its own, so that the host program's is left alone.
    Thread(ArbiterHandle, Option<JoinHandle<()>>),
    Simulated(Node, Shared<oneshot::Receiver<()>>),
}

/// An actor's address, and the mailbox that it will be started on.
pub(crate) fn mailbox<A: Actor>() -> (Addr<A>, AddressReceiver<A>) {
    let (sender, receiver) = channel::channel(MAILBOX_CAPACITY);
    (Addr::new(sender), receiver)
}

impl Worker {
    pub(crate) fn start(machine: &Machine, name: String) -> Result<Self> {
        let (running, stopped) = oneshot::channel();
        let place = match machine {
            Machine::Real => start_thread(name, stopped)?,
            Machine::Simulated(node) => Place::Simulated(node.clone(), stopped.shared()),
        };
        Ok(Self { place, running: Some(running), process: Process::current() })
    }

    /// Makes a task on the worker, and runs it there.
    pub(crate) fn spawn<F>(&self, task: impl FnOnce() -> F + Send + 'static)
    where
        F: Future<Output = ()> + 'static,
    {
        match &self.place {
            _ if self.process.has_forked() => {}
            Place::Thread(arbiter, _) => drop(arbiter.spawn_fn(|| drop(actix::spawn(task())))),
            Place::Simulated(node, stopped) => {
                let stopped = stopped.clone();
                node.spawn(Box::new(|| {
                    Box::pin(async { drop(select(stopped, pin!(async { task().await })).await) })
                }));
            }
        }
    }

    /// Makes an actor on the worker, and runs it there.
    pub(crate) fn start_actor<A: Actor<Context = Context<A>>>(
        &self,
        mailbox: AddressReceiver<A>,
        make: impl FnOnce() -> A + Send + 'static,
    ) {
        self.spawn(|| Context::with_receiver(mailbox).into_future(make()));
    }
}

fn start_thread(name: String, stopped: oneshot::Receiver<()>) -> Result<Place> {
    let (announce, started) = mpsc::channel();
    let body = move || {
        wait::mark_as_arbiter();
        match tokio::runtime::Builder::new_current_thread().enable_all().build() {
            Ok(runtime) => System::with_tokio_rt(|| runtime).block_on(async {
                let _ = announce.send(Ok(Arbiter::current()));
                let _ = stopped.await;
            }),
            Err(error) => drop(announce.send(Err(error::system("start a runtime", error)))),
        }
    };
    let thread = thread::Builder::new().name(name).spawn(body);
    let thread = thread.map_err(|error| error::system("start a thread", error))?;
    Ok(Place::Thread(started.recv().map_err(|_| Error::Closed)??, Some(thread)))
}

impl Drop for Worker {
    fn drop(&mut self) {
        if self.process.has_forked() {
            if let Place::Thread(arbiter, thread) = &mut self.place {
                std::mem::forget((self.running.take(), arbiter.clone(), thread.take()));
            }
            return;
        }
        self.running = None;
        // An actor's thread never waits, least of all for itself. The thread still ends.
        if let Place::Thread(_, thread) = &mut self.place
            && let Some(thread) = thread.take().filter(|_| wait::may_block().is_ok())
        {
            let _ = thread.join();
        }
    }
}
