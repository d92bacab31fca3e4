//! Each member indexes a share of the documents, and a search asks them all.

use std::cell::RefCell;
use std::collections::BTreeMap;

use rankwise::membership::{Membership, View};
use rankwise::{ElasticSequencer, ElasticSubmitter, Error, Group, Result, Session};

/// They stand for a store that every process can read.
const DOCUMENTS: [&str; 6] = [
    "every rank adds its part",
    "a rank may be lost",
    "the sum reaches every rank",
    "no call may hang",
    "a new rank may join",
    "every member may leave",
];
/// How many searches run side by side.
const LANES: usize = 4;

/// The numbers of the documents that have each word.
type Shard = BTreeMap<&'static str, Vec<usize>>;

#[derive(Clone)]
pub(crate) struct Service {
    pub(crate) session: Session,
    pub(crate) membership: Membership,
    searches: ElasticSubmitter<String, Vec<usize>>,
}

/// The future serves until this rank has left.
pub(crate) fn start(
    session: &Session,
) -> Result<(Service, impl Future<Output = Result<()>> + use<>)> {
    let (membership, view) = Membership::start(session)?;
    let (searches, sequencer) = ElasticSequencer::new(view, "search", LANES)?;
    let serving = async {
        let shard = RefCell::new(Shard::new());
        let reshard = async |view: &View| {
            shard.replace(shard_of(view.group()));
            Ok(())
        };
        let search = async |group: &Group, word: String| {
            let own = shard.borrow().get(word.as_str()).cloned().unwrap_or_default();
            let mut found = group.all_gather_object(&own).await?.concat();
            found.sort_unstable();
            Ok(found)
        };
        sequencer.serve(reshard, search).await
    };
    Ok((Service { session: session.clone(), membership, searches }, serving))
}

fn shard_of(group: &Group) -> Shard {
    let mut shard = Shard::new();
    for (number, text) in DOCUMENTS.iter().enumerate().skip(group.rank()).step_by(group.size()) {
        text.split(' ').for_each(|word| shard.entry(word).or_default().push(number));
    }
    shard
}

impl Service {
    /// Searching twice does no harm, so a search that meets a loss is made again.
    pub(crate) async fn search(&self, word: &str) -> Result<Vec<usize>> {
        loop {
            match self.searches.submit(word.to_owned()).await {
                Err(Error::Interrupted { may_have_run: true, .. }) => {}
                outcome => return outcome,
            }
        }
    }
}
