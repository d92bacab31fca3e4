//! This process's ranks: they answer requests in one order, and regroup when a rank is lost.

use std::collections::BTreeMap;

use futures_channel::oneshot;
use parking_lot::Mutex;
use rankwise::{Error, Group, ReduceOp, Regroup, Result, Sequencer, Session, Submitter};

/// Every rank has them all, so the survivors of a loss can share them out anew.
const DOCUMENTS: [&str; 4] = [
    "every rank adds its part",
    "a rank may be lost",
    "the sum reaches every rank",
    "no call may hang",
];
/// The first member of a group takes the requests.
const LEADER: usize = 0;

type Requests = Submitter<String, Result<u64>>;

pub(crate) struct Cluster(Mutex<State>);

struct State {
    /// This process's ranks that are still in the job.
    ranks: BTreeMap<usize, Member>,
    /// Dropped, and so woken, whenever one of those changes.
    waiters: Vec<oneshot::Sender<()>>,
}

#[derive(Clone)]
struct Member {
    session: Session,
    /// `None` until the rank serves.
    serving: Option<(Group, Requests)>,
}

impl Cluster {
    pub(crate) fn new(sessions: &[Session]) -> Self {
        let member = |session: &Session| {
            (session.rank(), Member { session: session.clone(), serving: None })
        };
        Self(Mutex::new(State {
            ranks: sessions.iter().map(member).collect(),
            waiters: Vec::new(),
        }))
    }

    /// Runs one rank until it is shut down or left behind.
    pub(crate) async fn serve(&self, session: &Session) {
        let mut group = session.world().clone();
        loop {
            let (requests, sequencer) = Sequencer::new(&group, LEADER);
            let serving = Some((group.clone(), requests));
            self.set(session.rank(), Some(Member { session: session.clone(), serving }));
            if let Ok(()) | Err(Error::Closed) = sequencer.serve(|word| search(&group, word)).await
            {
                break;
            }
            match group.regroup(Regroup::default()).await {
                Ok(survivors) => group = survivors.group,
                Err(error) => {
                    break tracing::error!("rank {} stops serving: {error}", session.rank());
                }
            }
        }
        self.set(session.rank(), None);
    }

    /// How often `word` occurs. Asking twice does no harm, so a request that meets a loss is simply
    /// made again.
    pub(crate) async fn count(&self, word: &str) -> Result<u64> {
        loop {
            let (group, requests) = self.working_group().await?;
            let answer = requests.submit(word.to_owned()).await.flatten();
            if answer.is_ok() || group.failure().is_none() {
                return answer;
            }
        }
    }

    /// The job's ranks that serve now, the leader first.
    pub(crate) fn members(&self) -> Option<Vec<usize>> {
        self.0.lock().working_group().map(|(group, _)| group.members().to_vec())
    }

    /// Any rank of this process that is still in the job.
    pub(crate) fn session(&self) -> Option<Session> {
        self.0.lock().ranks.values().next().map(|member| member.session.clone())
    }

    /// Waits for a regroup, if one is under way.
    async fn working_group(&self) -> Result<(Group, Requests)> {
        loop {
            let (waiter, change) = oneshot::channel();
            match &mut *self.0.lock() {
                state if state.ranks.is_empty() => return Err(Error::Closed),
                state => match state.working_group() {
                    Some(serving) => return Ok(serving.clone()),
                    None => state.waiters.push(waiter),
                },
            }
            let _ = change.await;
        }
    }

    fn set(&self, rank: usize, member: Option<Member>) {
        let mut state = self.0.lock();
        state.ranks.remove(&rank);
        state.ranks.extend(member.map(|member| (rank, member)));
        state.waiters.clear();
    }
}

impl State {
    /// The lowest rank here is the leader, if any is. Another's requests are refused, with an error
    /// that says so.
    fn working_group(&self) -> Option<&(Group, Requests)> {
        self.ranks.values().next()?.serving.as_ref().filter(|(group, _)| group.failure().is_none())
    }
}

/// Runs on every rank, for every request.
async fn search(group: &Group, word: String) -> Result<u64> {
    let share = DOCUMENTS.iter().skip(group.rank()).step_by(group.size());
    let own = share.flat_map(|text| text.split(' ')).filter(|&found| found == word).count();
    Ok(group.all_reduce(vec![own as u64], ReduceOp::Sum).await?[0])
}
