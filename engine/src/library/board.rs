//! Where ranks leave each other what a library needs to connect them. It travels on the control links.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use futures_channel::mpsc::{UnboundedReceiver, UnboundedSender, unbounded};
use parking_lot::{Condvar, Mutex};
use serde::{Deserialize, Serialize};

/// A value for the members of one team.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Post {
    pub(super) team: u64,
    pub(super) key: String,
    pub(super) value: Vec<u8>,
}

/// Posts for the rank actor to send, each to these ranks of the job.
pub type Outbox = UnboundedReceiver<(Arc<[usize]>, Post)>;

/// One rank's copy.
pub struct Board {
    posts: Mutex<BTreeMap<u64, BTreeMap<String, Vec<u8>>>>,
    has_news: Condvar,
    outbox: UnboundedSender<(Arc<[usize]>, Post)>,
}

impl Board {
    /// An empty board.
    pub fn new() -> (Arc<Self>, Outbox) {
        let (outbox, to_send) = unbounded();
        (Arc::new(Self { posts: Mutex::default(), has_news: Condvar::new(), outbox }), to_send)
    }

    /// Takes in a post.
    pub fn pin(&self, Post { team, key, value }: Post) {
        self.posts.lock().entry(team).or_default().insert(key, value);
        self.has_news.notify_all();
    }

    pub(super) fn publish(&self, to: Arc<[usize]>, post: Post) {
        self.pin(post.clone());
        // With no rank actor, the call is being failed.
        let _ = self.outbox.unbounded_send((to, post));
    }

    /// Blocks for at most `patience` if it is not there.
    pub(super) fn read(&self, team: u64, key: &str, patience: Duration) -> Option<Vec<u8>> {
        let mut posts = self.posts.lock();
        let lacks = |posts: &mut BTreeMap<_, BTreeMap<_, _>>| {
            !posts.get(&team).is_some_and(|team| team.contains_key(key))
        };
        if !patience.is_zero() {
            self.has_news.wait_while_for(&mut posts, lacks, patience);
        }
        posts.get(&team)?.get(key).cloned()
    }

    pub(super) fn clear(&self, team: u64) {
        self.posts.lock().remove(&team);
    }
}
