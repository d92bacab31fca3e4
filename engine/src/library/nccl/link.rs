//! One non-blocking NCCL communicator and its stream. All but its end runs on the device's thread.

use std::ffi::c_int;
use std::ptr::null_mut;
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use super::api::{Api, Code, Comm, Config, IN_PROGRESS, UniqueId};
use crate::device::{Device, Event, Stream};
use crate::work::{Trouble, WorkState, give_way};
use crate::{Error, error};

/// How long an abort may take, until the stream is empty.
const DRAIN_LIMIT: Duration = Duration::from_secs(10);
/// How long a communicator may take to close in good order. That can need its peers to close too.
const CLOSE_LIMIT: Duration = Duration::from_secs(1);

pub(super) struct Connection {
    api: &'static Api,
    device: Device,
    /// Null once it is aborted.
    comm: Comm,
    stream: Stream,
}

// SAFETY: it holds only handles, and is only used on the device's thread.
unsafe impl Send for Connection {}

pub(super) fn new_id(api: &Api) -> Result<Vec<u8>, Trouble> {
    let mut id = UniqueId([0; _]);
    // SAFETY: the pointer is to a local.
    api.check(unsafe { (api.unique_id)(&mut id) })?;
    Ok(id.0.into())
}

impl Connection {
    pub(super) async fn connect(
        api: &'static Api,
        device: &Device,
        id: Vec<u8>,
        (rank, size): (usize, usize),
        work_state: &WorkState,
    ) -> Result<Self, Trouble> {
        let id =
            UniqueId(id.try_into().map_err(|_| error::system("use NCCL", "a peer sent a bad id"))?);
        let mut link = Self {
            api,
            device: device.clone(),
            comm: null_mut(),
            stream: device.driver().new_stream()?,
        };
        // NCCL's own thread may still use these two while the set-up is in progress.
        let (mut comm, mut config) = (Box::new(null_mut()), Box::new(Config::NON_BLOCKING));
        // SAFETY: they are kept until it has ended or been aborted.
        let begun = link.call(|| unsafe {
            (api.init)(&mut *comm, size as c_int, id, rank as c_int, &mut *config)
        });
        link.comm = *comm;
        let connected = async {
            begun?;
            link.settle(|| work_state.is_cancelled()).await
        };
        match connected.await {
            Ok(()) => Ok(link),
            Err(trouble) => Err(link.fail(trouble, work_state).await),
        }
    }

    /// Queues what `enqueue` does behind the events, and waits until the stream has done it. After an
    /// error the communicator is aborted, and NCCL has let go of the memory.
    pub(super) async fn run(
        &mut self,
        after: &[Event],
        work_state: &WorkState,
        enqueue: impl FnOnce(Comm, *mut std::ffi::c_void) -> Code,
    ) -> Result<(), Trouble> {
        if self.comm.is_null() {
            return Err(Error::Closed.into());
        }
        let driver = self.device.driver();
        let ran = async {
            after.iter().try_for_each(|event| driver.hold(self.stream, event))?;
            self.call(|| enqueue(self.comm, self.stream.0 as _))?;
            // Until then the work may not be on the stream yet.
            self.settle(|| work_state.is_cancelled()).await?;
            let done = Event::record(driver, self.stream)?;
            while !done.is_done()? {
                self.is_in_progress()?;
                if work_state.is_cancelled() {
                    return Err(Error::Closed.into());
                }
                give_way().await;
            }
            // A kernel that NCCL has given up on ends too.
            self.is_in_progress().map(drop)
        };
        let Err(trouble) = ran.await else { return Ok(()) };
        Err(self.fail(trouble, work_state).await)
    }

    pub(super) async fn close(mut self) {
        let (api, comm, start) = (self.api, self.comm, Instant::now());
        // SAFETY: the communicator is alive and idle.
        let is_closing = !comm.is_null() && self.call(|| unsafe { (api.finalize)(comm) }).is_ok();
        if is_closing && self.settle(|| start.elapsed() > CLOSE_LIMIT).await.is_ok() {
            until_finished(self.end(api.destroy).as_ref(), start).await;
        }
    }

    fn call(&self, call: impl FnOnce() -> Code) -> Result<(), Trouble> {
        self.api.check(self.device.enter(call)?)
    }

    fn is_in_progress(&self) -> Result<bool, Trouble> {
        let mut state = 0;
        // SAFETY: the communicator is alive, and the pointer is to a local.
        self.call(|| unsafe { (self.api.async_error)(self.comm, &mut state) })?;
        self.api.check(state).map(|()| state == IN_PROGRESS)
    }

    async fn settle(&self, gives_up: impl Fn() -> bool) -> Result<(), Trouble> {
        while self.is_in_progress()? {
            if gives_up() {
                return Err(Error::Closed.into());
            }
            give_way().await;
        }
        Ok(())
    }

    /// Aborts or destroys the communicator. Both block, perhaps on the kernel of another communicator that
    /// the device's thread has yet to abort, so they get a thread of their own.
    fn end(&mut self, how: unsafe extern "C" fn(Comm) -> Code) -> Option<JoinHandle<()>> {
        let (comm, driver) =
            (std::mem::replace(&mut self.comm, null_mut()) as usize, self.device.driver());
        // SAFETY: it is alive, and nothing else uses it again. Nothing is left to do about an error.
        let end = move || drop(driver.enter(&mut || _ = unsafe { how(comm as Comm) }));
        let thread = (comm != 0)
            .then(|| std::thread::Builder::new().name("rankwise-nccl".to_owned()).spawn(end))?;
        thread
            .inspect_err(
                |error| tracing::warn!(%error, "leaked an NCCL communicator for lack of a thread"),
            )
            .ok()
    }

    /// Aborts, and returns once NCCL has let go of all memory. If it does not, the work is given up.
    async fn fail(&mut self, trouble: Trouble, work_state: &WorkState) -> Trouble {
        let (start, aborting) = (Instant::now(), self.end(self.api.abort));
        until_finished(aborting.as_ref(), start).await;
        let drained = Event::record(self.device.driver(), self.stream);
        let is_drained = || drained.as_ref().ok().and_then(|event| event.is_done().ok());
        while is_drained() == Some(false) && start.elapsed() < DRAIN_LIMIT {
            give_way().await;
        }
        if is_drained() != Some(true) || aborting.is_some_and(|thread| !thread.is_finished()) {
            work_state.give_up(trouble.clone()).await;
        }
        trouble
    }
}

/// Waits for the thread that ends a communicator, up to the limit from `start`.
async fn until_finished(thread: Option<&JoinHandle<()>>, start: Instant) {
    while thread.is_some_and(|it| !it.is_finished()) && start.elapsed() < DRAIN_LIMIT {
        give_way().await;
    }
}

impl Drop for Connection {
    fn drop(&mut self) {
        self.end(self.api.abort);
        // SAFETY: the stream is this link's own, and NCCL queues nothing more on it.
        unsafe { self.device.driver().drop_stream(self.stream) };
    }
}
