//! Writes out a rank's recent calls when one of its groups fails.

use std::fs::{self, File};
use std::io::{self, Write};
use std::path::Path;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Duration;

use futures_channel::oneshot;
use futures_util::future::{join_all, select};
use parking_lot::Mutex;
use rankwise_engine::Error;
use rankwise_engine::error::Departure;
use serde_json::json;

use super::{CallState, Ledger};

const FORMAT_VERSION: u32 = 1;
/// A service whose groups fail again and again must not fill the disk.
const MAX_FILES: usize = 100;
const LOGGED_CALLS: usize = 8;
/// A file system that hangs must not hang the shutdown.
const FLUSH_LIMIT: Duration = Duration::from_secs(2);

/// The files that a rank has begun.
#[derive(Default)]
pub(super) struct Writes {
    count: AtomicUsize,
    unfinished: Mutex<Vec<oneshot::Receiver<()>>>,
}

impl Ledger {
    /// It must come before the group's calls are answered, to show them as they stood.
    pub(crate) fn report_failure(&self, error: &Error) {
        if *error == Error::Closed || self.machine.has_crashed() {
            return;
        }
        // Whoever gave up or refused a call has said why, so the calls before it add nothing.
        let is_explained = matches!(
            error,
            Error::Refused { .. } | Error::RankLost { cause: Departure::Aborted(_), .. }
        );
        if !is_explained && tracing::enabled!(tracing::Level::WARN) {
            self.log(error);
        }
        let Some(folder) = self.retention.failure_dir.clone() else { return };
        let (rank, number) = (self.rank, self.writes.count.fetch_add(1, Ordering::Relaxed));
        if number >= MAX_FILES {
            return tracing::warn!(
                rank,
                "stats.failure_dir has {MAX_FILES} records, and gets no more"
            );
        }
        let (error, calls) = (error.to_string(), self.recent_calls());
        let record =
            json!({"version": FORMAT_VERSION, "rank": rank, "error": error, "calls": calls});
        let (is_writing, finished) = oneshot::channel();
        let write = move || {
            if let Err(error) = write_new(&folder, rank, &format!("{record:#}\n")) {
                tracing::warn!(rank, "could not write the recent calls in {folder:?}: {error}");
            }
            drop(is_writing);
        };
        if self.machine.is_simulated() {
            return write();
        }
        match std::thread::Builder::new().name("rankwise-record".to_owned()).spawn(write) {
            Ok(_) => self.writes.unfinished.lock().push(finished),
            Err(error) => tracing::warn!(rank, "could not write the recent calls: {error}"),
        }
    }

    /// Waits a short time for the files that are being written.
    pub(crate) fn flush(&self) -> impl Future<Output = ()> + use<> {
        let writes = join_all(std::mem::take(&mut *self.writes.unfinished.lock()));
        let limit = self.machine.sleep(FLUSH_LIMIT);
        async { drop(select(writes, limit).await) }
    }

    fn log(&self, error: &Error) {
        let calls = self.recent_calls();
        let is_open = |state| matches!(state, CallState::Running | CallState::Queued);
        let ended = calls.iter().take_while(|call| !is_open(call.state)).count();
        let shown = calls.iter().skip(ended.saturating_sub(LOGGED_CALLS / 2)).take(LOGGED_CALLS);
        let lines: String = shown.map(|call| format!("\n  {call}")).collect();
        tracing::warn!(rank = self.rank, "a group failed: {error}{lines}");
    }
}

/// Takes the first free number, so that no earlier record is lost.
fn write_new(folder: &Path, rank: usize, text: &str) -> io::Result<()> {
    fs::create_dir_all(folder)?;
    let mut number = 0_u64;
    loop {
        match File::create_new(folder.join(format!("rank-{rank}-{number}.json"))) {
            Err(error) if error.kind() == io::ErrorKind::AlreadyExists => number += 1,
            file => return file?.write_all(text.as_bytes()),
        }
    }
}
