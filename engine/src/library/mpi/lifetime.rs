//! MPI starts once in a process, and ends once, when the process does.

use std::sync::atomic::{AtomicBool, AtomicU32, Ordering::Relaxed};
use std::sync::{Arc, OnceLock, mpsc};
use std::time::Duration;

use mpi::ffi;

use super::calls::{self, check};
use crate::errand::{Owner, Pace, Trouble};
use crate::library::Turnstile;
use crate::{Result, error};

/// MPI moves data only while it is called. That holds for a send that it has reported as done too,
/// so it is also called now and then when there is nothing to wait for.
const PACE: Pace = Pace { spin: Duration::from_millis(50), idle: Some(make_progress) };

static PROCESS: OnceLock<Result<Process>> = OnceLock::new();

pub(super) struct Process {
    pub(super) owner: Owner,
    pub(super) turnstile: Arc<Turnstile>,
    started_sessions: AtomicU32,
    open_sessions: AtomicU32,
    /// Set if we have started MPI: how long the exit waits for the other ranks to end it too.
    exit_patience: OnceLock<Duration>,
    /// Whether a rank is lost or a call was left behind, so that ending MPI would wait for ever.
    is_tainted: AtomicBool,
}

impl Process {
    pub(super) fn get() -> Result<&'static Self> {
        let start = || {
            Ok(Self {
                owner: Owner::start("rankwise-mpi".to_owned(), PACE)?,
                turnstile: Arc::default(),
                started_sessions: 0.into(),
                open_sessions: 0.into(),
                exit_patience: OnceLock::new(),
                is_tainted: false.into(),
            })
        };
        PROCESS.get_or_init(start).as_ref().map_err(Clone::clone)
    }

    /// Only on the owner. It gives the session's number.
    pub(super) fn open_session(&self, patience: Duration) -> Result<u32, Trouble> {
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
                self.exit_patience.get_or_init(|| patience);
                libc::atexit(end_at_exit);
            }
            check(ffi::MPI_Query_thread(&mut level))?;
            self.exit_patience.get().is_some() || level >= ffi::RSMPI_THREAD_SERIALIZED
        };
        if !is_enough {
            return refuse(
                "the program has started it for one thread only; ask for MPI_THREAD_MULTIPLE",
            );
        }
        self.open_sessions.fetch_add(1, Relaxed);
        Ok(self.started_sessions.fetch_add(1, Relaxed))
    }

    pub(super) fn close_session(&self) {
        self.open_sessions.fetch_sub(1, Relaxed);
    }

    pub(super) fn taint(&self) {
        self.is_tainted.store(true, Relaxed);
    }
}

/// A program's own MPI is left alone while no session is open.
fn make_progress() {
    let is_ours = |process: &Process| {
        process.exit_patience.get().is_some() || process.open_sessions.load(Relaxed) > 0
    };
    if Process::get().is_ok_and(is_ours) && !calls::has_ended() {
        calls::make_progress();
    }
}

extern "C" fn end_at_exit() {
    let Ok(process) = Process::get() else { return };
    let Some(&patience) = process.exit_patience.get().filter(|_| !process.is_tainted.load(Relaxed))
    else {
        return;
    };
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
