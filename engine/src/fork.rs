//! What a forked child does with the sessions that it inherits. It has none of their threads, so it must not wait
//! for them, and its copies of their sockets would keep the parent's death from its peers.

use std::os::fd::{AsRawFd, RawFd};
use std::sync::Once;
use std::sync::atomic::{AtomicU32, AtomicU64, AtomicUsize, Ordering::Relaxed};

use crate::{Result, error};

/// How many forks lie between the first process and this one.
static GENERATION: AtomicU32 = AtomicU32::new(0);
/// A bit for each descriptor below Linux's usual limit of 2²⁰. A child may not take a lock.
static SOCKETS: [AtomicU64; 1 << 14] = [const { AtomicU64::new(0) }; 1 << 14];
static WORDS_IN_USE: AtomicUsize = AtomicUsize::new(0);

extern "C" fn in_child() {
    GENERATION.fetch_add(1, Relaxed);
    for (index, word) in SOCKETS.iter().enumerate().take(WORDS_IN_USE.load(Relaxed)) {
        let bits = word.swap(0, Relaxed);
        for bit in (0..64).filter(|bit| bits >> bit & 1 == 1) {
            // SAFETY: the socket's owner is an actor, which never runs in a child; one forked on an actor's own
            // thread must exec or exit first.
            unsafe { libc::close((index * 64 + bit) as RawFd) };
        }
    }
}

fn watch_for_forks() {
    static HANDLER: Once = Once::new();
    // SAFETY: the handler only uses atomics and `close`, which a child may.
    HANDLER.call_once(|| _ = unsafe { libc::pthread_atfork(None, None, Some(in_child)) });
}

/// The process in which something was made.
#[derive(Clone, Copy, Debug)]
pub struct Process(u32);

impl Process {
    /// This one.
    pub fn current() -> Self {
        watch_for_forks();
        Self(GENERATION.load(Relaxed))
    }

    /// Whether the running process is a fork of it.
    #[inline]
    pub fn has_forked(self) -> bool {
        self.0 != GENERATION.load(Relaxed)
    }

    /// Fails in a fork of it.
    #[inline]
    pub fn check(self) -> Result<()> {
        match self.has_forked() {
            true => {
                Err(error::system("use a session after a fork", "it belongs to the parent process"))
            }
            false => Ok(()),
        }
    }
}

/// Has children close a socket. It must be dropped before the socket, whose number may then be given out again.
pub(crate) struct CloseOnFork(usize);

impl CloseOnFork {
    pub(crate) fn new(socket: &impl AsRawFd) -> Self {
        watch_for_forks();
        let number = socket.as_raw_fd() as usize;
        WORDS_IN_USE.fetch_max(number / 64 + 1, Relaxed);
        SOCKETS.get(number / 64).map(|word| word.fetch_or(1 << (number % 64), Relaxed));
        Self(number)
    }
}

impl Drop for CloseOnFork {
    fn drop(&mut self) {
        SOCKETS.get(self.0 / 64).map(|word| word.fetch_and(!(1 << (self.0 % 64)), Relaxed));
    }
}
