//! The signals that ask a training run to save and stop.

use std::ffi::c_int;
use std::io;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use signal_hook::consts::{SIGHUP, SIGINT, SIGTERM, SIGUSR1};
use signal_hook::iterator::Signals;
use signal_hook::{flag, low_level};

use crate::PREEMPTED;

/// SIGHUP, unless `nohup` has had this process ignore it. A handler would undo that, for its children too.
pub(crate) fn hangup() -> Option<c_int> {
    // SAFETY: a `sigaction` is plain numbers, and with no new action the call only writes to it.
    let action = unsafe {
        let mut action = std::mem::zeroed::<libc::sigaction>();
        libc::sigaction(SIGHUP, std::ptr::null(), &mut action);
        action
    };
    (action.sa_sigaction != libc::SIG_IGN).then_some(SIGHUP)
}

pub(crate) struct StopSignals {
    pub(crate) is_asked: Arc<AtomicBool>,
    /// Before the first step there is nothing to save, so a signal ends the program at once.
    is_starting: Arc<AtomicBool>,
    /// Whether the next Ctrl-C ends it at once.
    ends_on_interrupt: Arc<AtomicBool>,
}

impl StopSignals {
    pub(crate) fn register(is_elastic: bool) -> io::Result<Self> {
        let [is_asked, is_starting, ends_on_interrupt] =
            [false, true, true].map(|it| Arc::new(AtomicBool::new(it)));
        for signal in [SIGTERM, SIGUSR1] {
            flag::register_conditional_shutdown(signal, PREEMPTED.into(), is_starting.clone())?;
        }
        if let Some(signal) = hangup() {
            flag::register_conditional_default(signal, is_starting.clone())?;
        }
        // Handlers run in the order of their registration, so only a second Ctrl-C finds this set again.
        flag::register_conditional_default(SIGINT, ends_on_interrupt.clone())?;
        flag::register(SIGINT, ends_on_interrupt.clone())?;
        let all = Vec::from_iter([SIGTERM, SIGUSR1, SIGINT].into_iter().chain(hangup()));
        for &signal in &all {
            flag::register(signal, is_asked.clone())?;
        }
        let mut signals = Signals::new(all)?;
        std::thread::Builder::new()
            .spawn(move || signals.forever().for_each(|it| announce(it, is_elastic)))?;
        Ok(Self { is_asked, is_starting, ends_on_interrupt })
    }

    /// From now on there is something to save. Each rank of the process says so.
    pub(crate) fn begin_training(&self) {
        if self.is_starting.swap(false, Relaxed) {
            self.ends_on_interrupt.store(false, Relaxed);
        }
    }
}

fn announce(signal: c_int, is_elastic: bool) {
    let name = low_level::signal_name(signal).unwrap_or("a signal");
    let advice = if signal == SIGINT { "; Ctrl-C again ends it at once" } else { "" };
    let effect = match is_elastic {
        true => "this rank leaves after this step, and if all do, the run saves",
        false => "the run saves after this step and stops",
    };
    tracing::warn!("got {name}, so {effect}{advice}");
}
