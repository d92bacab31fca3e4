//! A thread that runs actors.

use std::sync::mpsc;
use std::thread::{self, JoinHandle};

use actix::{Arbiter, ArbiterHandle, System};
use futures_channel::oneshot;
use rankwise_engine::{Error, Result, error, wait};

/// A thread with an actix system of its own, so that the host program's is left alone. Dropping
/// it drops the thread's actors and tasks.
pub struct Worker {
    arbiter: ArbiterHandle,
    /// The thread runs until this is dropped.
    running: Option<oneshot::Sender<()>>,
    thread: Option<JoinHandle<()>>,
}

impl Worker {
    /// Starts the thread.
    pub fn start(name: String) -> Result<Self> {
        let (running, stopped) = oneshot::channel();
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
        let arbiter = started.recv().map_err(|_| Error::Closed)??;
        Ok(Self { arbiter, running: Some(running), thread: Some(thread) })
    }

    /// Starts tasks and actors on the thread.
    pub fn arbiter(&self) -> &ArbiterHandle {
        &self.arbiter
    }
}

impl Drop for Worker {
    fn drop(&mut self) {
        self.running = None;
        // An actor's thread never waits, least of all for itself. The thread still ends.
        if let Some(thread) = self.thread.take().filter(|_| wait::may_block().is_ok()) {
            let _ = thread.join();
        }
    }
}
