//! Which members of a view train, and in which order.

use crate::{CommunicationBackend, Config};

/// What is known of a member.
pub(super) struct Candidate<'a> {
    /// In the job.
    pub(super) rank: usize,
    pub(super) host: usize,
    /// The ranks that it last divided the layers with, itself included. A spare has none.
    pub(super) peers: &'a [usize],
}

/// The most of `count` members that can train.
pub(in crate::train) fn usable(config: &Config, count: usize) -> usize {
    let count = count.min(config.elastic.max_ranks.unwrap_or(count));
    count - count % config.ranks_of_a_replica()
}

/// Tensor-parallel groups that are whole stay as they are. The other members form new ones, host by host.
pub(super) fn choose(config: &Config, members: &[Candidate<'_>]) -> Vec<usize> {
    let tp_size = config.tensor_parallel.tp_size;
    let is_whole = |member: &&Candidate<'_>| {
        let agrees =
            |&rank: &usize| members.iter().any(|it| (it.rank, it.peers) == (rank, member.peers));
        !member.peers.is_empty() && member.peers.iter().all(agrees)
    };
    let (kept, mut rest): (Vec<_>, Vec<_>) = members.iter().partition(is_whole);
    let firsts = kept.into_iter().filter(|it| it.peers[0] == it.rank);
    let mut ranks = Vec::from_iter(firsts.flat_map(|it| it.peers).copied());
    if tp_size > 1 {
        rest.sort_by_key(|it| it.host);
    }
    let may_span_hosts = config.second_backend() != Some(CommunicationBackend::InMemory);
    for neighbours in rest.chunk_by(|one, other| may_span_hosts || one.host == other.host) {
        ranks.extend(neighbours.chunks_exact(tp_size).flatten().map(|it| it.rank));
    }
    ranks.truncate(usable(config, ranks.len()));
    ranks
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_peer_of_a_lost_rank_waits_until_another_can_take_its_place() {
        let mut config = Config::default();
        config.tensor_parallel.tp_size = 2;
        let member = |rank, peers| Candidate { rank, host: rank / 4, peers };
        let mut members = vec![member(0, &[0, 1]), member(2, &[2, 3]), member(3, &[2, 3])];
        assert_eq!(choose(&config, &members), [2, 3]);
        members.extend([member(4, &[]), member(5, &[])]);
        assert_eq!(choose(&config, &members), [2, 3, 0, 4]);
        config.cluster.backend = CommunicationBackend::TCP;
        config.tensor_parallel.communication_backend = "in-memory".to_owned();
        assert_eq!(choose(&config, &members), [2, 3, 4, 5]);
        config.elastic.max_ranks = Some(3);
        assert_eq!(choose(&config, &members), [2, 3]);
    }
}
