//! Messages between a communicator's ranks. They are files, so that ranks can be processes.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use parking_lot::Mutex;

pub(crate) struct Wire {
    pub(crate) folder: PathBuf,
    pub(crate) rank: usize,
    pub(crate) is_aborted: AtomicBool,
    /// How many messages from one rank to another it has sent, or received.
    pub(crate) counts: Mutex<BTreeMap<([usize; 2], bool), usize>>,
}

impl Wire {
    pub(crate) fn put(&self, name: &str, bytes: &[u8]) -> PathBuf {
        let (draft, path) =
            (self.folder.join(format!("draft-{}", self.rank)), self.folder.join(name));
        // The test may have ended and removed the folder.
        let _ = std::fs::write(&draft, bytes).and_then(|()| std::fs::rename(draft, &path));
        path
    }

    fn next_name(&self, pair: [usize; 2], is_send: bool) -> String {
        let mut counts = self.counts.lock();
        let count = counts.entry((pair, is_send)).or_default();
        *count += 1;
        format!("{}-{}-{count}", pair[0], pair[1])
    }

    /// What `look` finds, unless the communicator is aborted first.
    pub(crate) fn until<T>(&self, mut look: impl FnMut() -> Option<T>) -> Option<T> {
        while !self.is_aborted.load(Ordering::Relaxed) {
            match look() {
                None => std::thread::sleep(Duration::from_micros(100)),
                found => return found,
            }
        }
        None
    }

    /// Like a kernel, it ends only when its peers have taken what it sends, or it is aborted.
    pub(crate) fn exchange(
        &self,
        sends: &[(usize, Vec<u8>)],
        from: &[usize],
    ) -> Option<Vec<Vec<u8>>> {
        let sent = Vec::from_iter(
            sends
                .iter()
                .map(|(peer, bytes)| self.put(&self.next_name([self.rank, *peer], true), bytes)),
        );
        let received = from.iter().map(|&peer| {
            let path = self.folder.join(self.next_name([peer, self.rank], false));
            self.until(|| std::fs::read(&path).ok()).inspect(|_| drop(std::fs::remove_file(&path)))
        });
        let received = received.collect::<Option<_>>()?;
        self.until(|| sent.iter().all(|path| !path.exists()).then_some(()))?;
        Some(received)
    }
}
