//! MPI starts once in a process, and ends once, when the process does.

use std::sync::atomic::{AtomicBool, AtomicU32, Ordering::Relaxed};
use std::sync::{Arc, OnceLock, mpsc};
use std::time::Duration;

use mpi::ffi;

use super::calls::{self, check};
use crate::library::LaunchOrder;
use crate::work::{Owner, Pace, WorkError};
use crate::{Result, error};

/// MPI moves data only while it is called. That holds for a send that it has reported as done too,
/// so it is also called now and then when there is nothing to wait for.
const PACE: Pace = Pace { spin: Duration::MAX, idle: Some(make_progress) };

static PROCESS: OnceLock<Result<Process>> = OnceLock::new();

/// How long a blocking call whose group has failed may take to end by itself.
const STUCK_AFTER: Duration = Duration::from_secs(5);

pub(super) struct Process {
    pub(super) owner: Owner,
    pub(super) launch_order: Arc<LaunchOrder>,
    started_sessions: AtomicU32,
    pub(super) open_sessions: AtomicU32,
    /// Set if we have started MPI: in which process, and how long its exit waits for the other ranks.
    started: OnceLock<(u32, Duration)>,
    /// Whether a rank is lost or a call was left behind, so that ending MPI would wait for ever.
    is_tainted: AtomicBool,
}

impl Process {
    pub(super) fn get() -> Result<&'static Self> {
        let start = || {
            Ok(Self {
                owner: Owner::start("rankwise-mpi".to_owned(), PACE)?,
                launch_order: Arc::default(),
                started_sessions: 0.into(),
                open_sessions: 0.into(),
                started: OnceLock::new(),
                is_tainted: false.into(),
            })
        };
        PROCESS.get_or_init(start).as_ref().map_err(Clone::clone)
    }

    /// Only on the owner. It gives the session's number.
    pub(super) fn open_session(&self, patience: Duration) -> Result<u32, WorkError> {
        let refuse = |reason| Err(error::system("start MPI", reason).into());
        if calls::has_ended() {
            return refuse("this process has ended it already");
        }
        let (mut has_started, mut level) = (0, 0);
        // SAFETY: the pointers are to locals or null, as MPI allows, and this is the only thread of ours
        // that calls MPI.
        let is_enough = unsafe {
            check(ffi::MPI_Initialized(&mut has_started))?;
            if has_started == 0 {
                let (count, values) = (std::ptr::null_mut(), std::ptr::null_mut());
                check(ffi::MPI_Init_thread(count, values, ffi::RSMPI_THREAD_FUNNELED, &mut level))?;
                self.started.get_or_init(|| (std::process::id(), patience));
                end_with_the_process();
                // MPICH raises the errors of requests here, whichever communicator they are of.
                check(ffi::MPI_Comm_set_errhandler(
                    ffi::RSMPI_COMM_WORLD,
                    ffi::RSMPI_ERRORS_RETURN,
                ))?;
            }
            check(ffi::MPI_Query_thread(&mut level))?;
            level
                >= self
                    .started
                    .get()
                    .map_or(ffi::RSMPI_THREAD_MULTIPLE, |_| ffi::RSMPI_THREAD_FUNNELED)
        };
        if !is_enough {
            return refuse(
                "it allows too few threads; a program that starts it must ask for MPI_THREAD_MULTIPLE",
            );
        }
        Ok(self.started_sessions.fetch_add(1, Relaxed))
    }

    pub(super) fn is_tainted(&self) -> bool {
        self.is_tainted.load(Relaxed)
    }

    /// Fails all calls of MPI, present and future, unless its thread soon comes back from its call.
    pub(super) fn condemn_if_stuck(&'static self) {
        let (is_stuck, came_back) = mpsc::channel::<()>();
        self.owner.spawn(async move || drop(is_stuck));
        let condemn = || {
            let reason =
                "a group failed while MPI was running its call, and MPI cannot take one back";
            self.owner.condemn(&error::system("use MPI again in this process", reason));
        };
        let watch = move || {
            if came_back.recv_timeout(STUCK_AFTER) == Err(mpsc::RecvTimeoutError::Timeout) {
                condemn()
            }
        };
        if std::thread::Builder::new().spawn(watch).is_err() {
            condemn();
        }
    }

    pub(super) fn taint(&self) {
        self.is_tainted.store(true, Relaxed);
    }
}

/// A program's own MPI is left alone while no session is open, since the program may be ending it.
fn make_progress() {
    let is_ours = |process: &Process| {
        process.started.get().is_some() || process.open_sessions.load(Relaxed) > 0
    };
    if Process::get().is_ok_and(is_ours) && !calls::has_ended() {
        calls::make_progress();
    }
}

/// A process that fails does not end MPI, so that its launcher learns of it at once.
#[cfg(target_env = "gnu")]
fn end_with_the_process() {
    unsafe extern "C" {
        safe fn on_exit(
            handler: extern "C" fn(std::ffi::c_int, usize),
            argument: usize,
        ) -> std::ffi::c_int;
    }
    extern "C" fn handler(status: std::ffi::c_int, _: usize) {
        if status == 0 {
            end()
        }
    }
    on_exit(handler, 0);
}

#[cfg(not(target_env = "gnu"))]
fn end_with_the_process() {
    // SAFETY: the handler does not unwind.
    unsafe { libc::atexit(end) };
}

extern "C" fn end() {
    let Ok(process) = Process::get() else { return };
    // A forked child has no thread for MPI.
    let may_end = |&&(id, _): &&(u32, _)| id == std::process::id() && !process.is_tainted();
    let Some(&(_, patience)) = process.started.get().filter(may_end) else { return };
    let (is_ending, ended) = mpsc::channel::<()>();
    process.owner.spawn(async move || {
        if !calls::has_ended() {
            // SAFETY: this thread started MPI. Nothing is left to do about an error.
            unsafe { ffi::MPI_Finalize() };
        }
        drop(is_ending);
    });
    let _ = ended.recv_timeout(patience);
}
