//! One rank's compute threads. rayon's global pool would be shared by all ranks of a process.

use rayon::prelude::*;

use crate::{Result, error};

/// A pool of threads. With one thread there is none, and work runs on the caller's.
pub struct Threads(Option<rayon::ThreadPool>);

impl Threads {
    pub(super) const INLINE: Self = Self(None);

    pub(super) fn new(threads: usize) -> Result<Self> {
        let builder = rayon::ThreadPoolBuilder::new().num_threads(threads);
        let pool = (threads > 1).then(|| builder.thread_name(|i| format!("compute-{i}")).build());
        Ok(Self(pool.transpose().map_err(|error| error::system("start compute threads", error))?))
    }

    /// Calls `work` with the number of threads that rayon will give it.
    pub(super) fn install<R: Send>(&self, work: impl FnOnce(usize) -> R + Send) -> R {
        match &self.0 {
            Some(pool) => pool.install(|| work(pool.current_num_threads())),
            None => work(1),
        }
    }

    /// The results of `work` on each item, in order.
    pub fn map<T: Send, R: Send>(
        &self,
        items: impl Iterator<Item = T>,
        work: impl Fn(T) -> R + Sync + Send,
    ) -> Vec<R> {
        let Some(pool) = &self.0 else { return items.map(work).collect() };
        let items: Vec<_> = items.collect();
        pool.install(|| items.into_par_iter().map(work).collect())
    }
}
