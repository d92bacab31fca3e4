//! One non-blocking NCCL communicator and its stream. All but its end runs on the device's thread.

use std::ffi::c_int;
use std::ptr::null_mut;
use std::sync::Arc;
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use parking_lot::Mutex;

use super::api::{Api, Code, Comm, Config, IN_PROGRESS, UniqueId};
use crate::device::Event;
use crate::library::DeviceStream;
use crate::work::{WorkError, WorkState, give_way};
use crate::{Error, error};

/// How long an abort may take, until the stream is empty.
const DRAIN_LIMIT: Duration = Duration::from_secs(10);
/// How long a communicator may take to close in good order. That can need its peers to close too.
const CLOSE_LIMIT: Duration = Duration::from_secs(1);

pub(super) struct Connection {
    api: &'static Api,
    pub(super) on_device: DeviceStream,
    /// Locked during each call of NCCL, so that the communicator is not ended within one.
    state: Arc<Mutex<State>>,
    /// The thread that ends the communicator, once there is one, and when it began.
    ending: Mutex<Option<(Option<JoinHandle<()>>, Instant)>>,
}

#[derive(Clone, Copy, PartialEq)]
enum State {
    New,
    /// The address of the communicator.
    Open(usize),
    Ended,
}

pub(super) fn new_id(api: &Api) -> Result<Vec<u8>, WorkError> {
    let mut id = UniqueId([0; _]);
    // SAFETY: the pointer is to a local.
    api.check(unsafe { (api.unique_id)(&mut id) })?;
    Ok(id.0.into())
}

impl Connection {
    pub(super) fn new(api: &'static Api, on_device: DeviceStream) -> Self {
        Self { api, on_device, state: Arc::new(Mutex::new(State::New)), ending: Mutex::default() }
    }

    pub(super) fn is_new(&self) -> bool {
        *self.state.lock() == State::New
    }

    pub(super) async fn connect(
        &self,
        id: Vec<u8>,
        (rank, size): (usize, usize),
        work_state: &WorkState,
    ) -> Result<(), WorkError> {
        let id =
            UniqueId(id.try_into().map_err(|_| error::system("use NCCL", "a peer sent a bad id"))?);
        // NCCL's own thread may still use these two while the set-up is in progress.
        let (mut comm, mut config) = (Box::new(null_mut()), Box::new(Config::NON_BLOCKING));
        let mut begin = || {
            let mut state = self.state.lock();
            if *state != State::New {
                return Err(Error::Closed.into());
            }
            // SAFETY: they are kept until it has ended or been aborted.
            let code = self.on_device.device.enter(|| unsafe {
                (self.api.init)(&mut *comm, size as c_int, id, rank as c_int, &mut *config)
            })?;
            *state = if comm.is_null() { State::Ended } else { State::Open(*comm as usize) };
            self.api.check(code)
        };
        let connected = async {
            begin()?;
            self.settle(|| work_state.is_cancelled()).await
        };
        let Err(failure) = connected.await else { return Ok(()) };
        Err(self.fail(failure, work_state).await)
    }

    /// Returns once what `enqueue` does is on the stream. An error must go on to [`finish`](Self::finish).
    pub(super) async fn launch(
        &self,
        work_state: &WorkState,
        enqueue: impl FnOnce(Comm, *mut std::ffi::c_void) -> Code,
    ) -> Result<(), WorkError> {
        self.call(|comm| enqueue(comm, self.on_device.stream.0 as _))?;
        self.settle(|| work_state.is_cancelled()).await
    }

    /// The end of all that is on the stream.
    pub(super) fn record(&self) -> Result<Arc<Event>, WorkError> {
        Ok(Arc::new(Event::record(self.on_device.device.driver(), self.on_device.stream)?))
    }

    /// Waits for an event of the stream. After an error the communicator is aborted, and NCCL has let go
    /// of the memory.
    pub(super) async fn finish(
        &self,
        queued: Result<Arc<Event>, WorkError>,
        work_state: &WorkState,
    ) -> Result<(), WorkError> {
        let ran = async {
            let end = queued?;
            while !end.is_done()? {
                self.is_in_progress()?;
                if work_state.is_cancelled() {
                    return Err(Error::Closed.into());
                }
                give_way().await;
            }
            // A kernel that NCCL has given up on ends too.
            self.is_in_progress().map(drop)
        };
        let Err(failure) = ran.await else { return Ok(()) };
        Err(self.fail(failure, work_state).await)
    }

    pub(super) async fn close(self: Arc<Self>) {
        let start = Instant::now();
        // SAFETY: the communicator is alive, and no call is being launched.
        let is_closing = self.call(|comm| unsafe { (self.api.finalize)(comm) }).is_ok();
        let is_closed = is_closing && self.settle(|| start.elapsed() > CLOSE_LIMIT).await.is_ok();
        self.end(if is_closed { self.api.destroy } else { self.api.abort });
        if !self.drain().await {
            // A kernel may still be using the stream's scratch memory.
            std::mem::forget(self);
        }
    }

    /// Ends the communicator's kernels. It does not block, and works while the device's thread is stuck
    /// in the driver behind one of them.
    pub(super) fn abort(&self) {
        self.end(self.api.abort);
    }

    fn call(&self, call: impl FnOnce(Comm) -> Code) -> Result<(), WorkError> {
        let state = self.state.lock();
        let State::Open(comm) = *state else { return Err(Error::Closed.into()) };
        self.api.check(self.on_device.device.enter(|| call(comm as Comm))?)
    }

    fn is_in_progress(&self) -> Result<bool, WorkError> {
        let mut state = 0;
        // SAFETY: the communicator is alive, and the pointer is to a local.
        self.call(|comm| unsafe { (self.api.async_error)(comm, &mut state) })?;
        self.api.check(state).map(|()| state == IN_PROGRESS)
    }

    async fn settle(&self, gives_up: impl Fn() -> bool) -> Result<(), WorkError> {
        while self.is_in_progress()? {
            if gives_up() {
                return Err(Error::Closed.into());
            }
            give_way().await;
        }
        Ok(())
    }

    /// Aborts or destroys the communicator, unless that has begun. Both block, perhaps on the kernel of
    /// another communicator that is yet to be aborted, so they get a thread of their own.
    fn end(&self, how: unsafe extern "C" fn(Comm) -> Code) {
        let (state, driver) = (self.state.clone(), self.on_device.device.driver());
        let end = move || {
            let State::Open(comm) = std::mem::replace(&mut *state.lock(), State::Ended) else {
                return;
            };
            // SAFETY: it is alive, and nothing else uses it again. Nothing is left to do about an error.
            drop(driver.enter(&mut || _ = unsafe { how(comm as Comm) }));
        };
        self.ending.lock().get_or_insert_with(|| {
            let thread = std::thread::Builder::new().name("rankwise-nccl".to_owned()).spawn(end);
            let thread = thread.inspect_err(
                |error| tracing::warn!(%error, "leaked an NCCL communicator for lack of a thread"),
            );
            (thread.ok(), Instant::now())
        });
    }

    /// Says whether, within the limit, the communicator has ended and its stream is empty.
    async fn drain(&self) -> bool {
        let Some(start) = self.ending.lock().as_ref().map(|(_, start)| *start) else {
            return false;
        };
        let has_ended = || {
            self.ending
                .lock()
                .iter()
                .all(|(thread, _)| thread.as_ref().is_some_and(JoinHandle::is_finished))
        };
        while !has_ended() && start.elapsed() < DRAIN_LIMIT {
            give_way().await;
        }
        // The stream may wait for a long kernel of the user's, so each wait has a limit of its own.
        let (end, start) = (self.record(), Instant::now());
        let is_empty = || end.as_ref().ok().and_then(|event| event.is_done().ok());
        while has_ended() && is_empty() == Some(false) && start.elapsed() < DRAIN_LIMIT {
            give_way().await;
        }
        has_ended() && is_empty() == Some(true)
    }

    /// Aborts, and returns once NCCL has let go of all memory. If it does not, the work is given up.
    async fn fail(&self, failure: WorkError, work_state: &WorkState) -> WorkError {
        self.abort();
        if !self.drain().await {
            work_state.give_up(failure.clone()).await;
        }
        failure
    }
}

impl Drop for Connection {
    fn drop(&mut self) {
        let DeviceStream { device, stream, .. } = &self.on_device;
        // SAFETY: the stream is this link's own, and `close` has seen the communicator end.
        unsafe { device.driver().drop_stream(*stream) };
    }
}
