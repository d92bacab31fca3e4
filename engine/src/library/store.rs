//! The values that a library needs to connect the ranks, as in PyTorch's `Store`. They travel on the control links.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use futures_channel::mpsc::{UnboundedReceiver, UnboundedSender, unbounded};
use parking_lot::{Condvar, Mutex};
use serde::{Deserialize, Serialize};

/// A value for the members of one team.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct StoreEntry {
    pub(super) team: u64,
    pub(super) key: String,
    pub(super) value: Vec<u8>,
}

/// Entries for the rank actor to send, each to these ranks of the job.
pub type Outbox = UnboundedReceiver<(Arc<[usize]>, StoreEntry)>;

/// One rank's copy.
pub struct KeyValueStore {
    entries: Mutex<BTreeMap<u64, BTreeMap<String, Vec<u8>>>>,
    has_news: Condvar,
    outbox: UnboundedSender<(Arc<[usize]>, StoreEntry)>,
}

impl KeyValueStore {
    /// An empty store.
    pub fn new() -> (Arc<Self>, Outbox) {
        let (outbox, to_send) = unbounded();
        (Arc::new(Self { entries: Mutex::default(), has_news: Condvar::new(), outbox }), to_send)
    }

    /// Takes in an entry.
    pub fn insert(&self, StoreEntry { team, key, value }: StoreEntry) {
        self.entries.lock().entry(team).or_default().insert(key, value);
        self.has_news.notify_all();
    }

    pub(super) fn publish(&self, to: Arc<[usize]>, entry: StoreEntry) {
        self.insert(entry.clone());
        // With no rank actor, the call is being failed.
        let _ = self.outbox.unbounded_send((to, entry));
    }

    /// Blocks for at most `patience` if it is not there.
    pub(super) fn read(&self, team: u64, key: &str, patience: Duration) -> Option<Vec<u8>> {
        let mut entries = self.entries.lock();
        let lacks = |entries: &mut BTreeMap<_, BTreeMap<_, _>>| {
            !entries.get(&team).is_some_and(|team| team.contains_key(key))
        };
        if !patience.is_zero() {
            self.has_news.wait_while_for(&mut entries, lacks, patience);
        }
        entries.get(&team)?.get(key).cloned()
    }

    pub(super) fn clear(&self, team: u64) {
        self.entries.lock().remove(&team);
    }
}
