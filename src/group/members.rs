//! Making groups: the world, a list of ranks, or a split.

use std::sync::Arc;

use rankwise_actors::group::{Admission, CallOptions, GroupHandle};
use rankwise_actors::rank::{Carrier, Rank};
use rankwise_engine::buffer::{Buffers, Job};
use rankwise_engine::call::digest;
use rankwise_engine::error;
use rankwise_engine::executor::Counts;

use super::{Group, Settings, available, collective};
use crate::{CallKind, Config, Error, Pending, Result};

/// What each rank tells the others in a split: whether it takes part, its color, and its key.
const SPLIT_WORDS: usize = 3;

impl Group {
    pub(crate) fn world(rank: Arc<Rank>, config: Arc<Config>) -> Self {
        let communication =
            available(rank.library(Carrier::Session), config.collective.communication);
        let options = CallOptions {
            timeout: config.cluster.timeout,
            name: None,
            communication,
            is_idle: false,
            mode: Default::default(),
        };
        let settings = Settings { options, config, carrier: Carrier::Session };
        let (members, position) = ((0..rank.fabric().world_size).collect(), rank.fabric().rank);
        let world = Self::open(rank, None, members, position, settings);
        world.set_label("world");
        world
    }

    pub(crate) fn of_job_ranks(&self, ranks: &[usize], carrier: Carrier) -> Result<Self> {
        self.runtime().waiting().check_process()?;
        let (own, world_size) = (self.job_rank(), self.runtime().fabric().world_size);
        let refuse = |reason: String| error::refused(own, "a new group", reason);
        let mut is_listed = vec![false; world_size];
        for &rank in ranks {
            let outside = || refuse(format!("rank {rank} is not in a job of {world_size}"));
            if std::mem::replace(is_listed.get_mut(rank).ok_or_else(outside)?, true) {
                return Err(refuse(format!("rank {rank} is listed twice")));
            }
        }
        let position = ranks.iter().position(|&rank| rank == own);
        let position =
            position.ok_or_else(|| refuse("only its members make a group".to_owned()))?;
        let mut settings = Settings { carrier, ..self.settings.clone() };
        settings.options.communication =
            available(self.runtime().library(carrier), self.config().communication);
        Ok(Self::open(self.runtime().clone(), None, ranks.into(), position, settings))
    }

    /// Divides the group. Ranks that give the same `color` form a new group, ordered by `key` and
    /// then by their rank here. A rank that gives `None` joins none. This is a collective.
    pub fn split(&self, color: impl Into<Option<u64>>, key: i64) -> Pending<Option<Self>> {
        self.split_with(color.into(), key, Admission::Now(None))
    }

    pub(super) fn split_with(
        &self,
        color: Option<u64>,
        key: i64,
        admission: Admission,
    ) -> Pending<Option<Self>> {
        let own = vec![u64::from(color.is_some()), color.unwrap_or(0), key as u64];
        let buffers = Buffers::pair(own, vec![0_u64; SPLIT_WORDS * self.size()]);
        let (promise, pending) = self.runtime().promise();
        let (rank, parent) = (Arc::downgrade(self.runtime()), self.handle.membership().clone());
        let settings = self.settings.clone();
        // The group is made as the call ends, so all ranks count their groups in the same order
        // whenever they await them.
        let job = Job::owned(buffers, move |buffers, outcome| {
            promise.resolve(outcome.and_then(|()| {
                let (own, all) = buffers.ok_or(Error::Closed)?;
                let entries = all.chunks(SPLIT_WORDS).enumerate();
                let alike = entries.filter(|(_, entry)| color.is_some() && entry[..2] == own[..2]);
                let mut order: Vec<_> =
                    alike.map(|(rank, entry)| (entry[2] as i64, rank)).collect();
                order.sort_unstable();
                let position = order.iter().position(|&(_, rank)| rank == parent.rank);
                let members = order.iter().map(|&(_, rank)| parent.members[rank]).collect();
                // Other groups of the same members may split at the same time, in another order on each rank.
                let family = Some(digest(&(parent.id, "split")));
                let rank = rank.upgrade().ok_or(Error::Closed)?;
                Ok(position.map(|position| Self::open(rank, family, members, position, settings)))
            }));
        });
        let call = collective(CallKind::AllGather, None, None, Counts::Even);
        self.named("split").submit(call, job, admission);
        pending
    }

    pub(super) fn open(
        rank: Arc<Rank>,
        parent_family: Option<u64>,
        members: Arc<[usize]>,
        position: usize,
        mut settings: Settings,
    ) -> Self {
        settings.options.mode = Default::default();
        // Sorted, so that members who list the ranks in different orders meet and are told so.
        let mut sorted = members.to_vec();
        sorted.sort_unstable();
        let handle = GroupHandle::open(
            rank,
            settings.carrier,
            digest(&(parent_family, sorted)),
            members,
            position,
        );
        Self { handle: Arc::new(handle), settings, reserved: None, turn: None }
    }
}
