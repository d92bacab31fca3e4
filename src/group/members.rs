//! Making groups: the world, a list of ranks, or a split.

use std::hash::Hash;
use std::sync::Arc;

use rankwise_actors::group::{Admission, CallOptions, GroupHandle};
use rankwise_actors::rank::{Carrier, Rank};
use rankwise_engine::buffer::{Buffers, Job};
use rankwise_engine::call::digest;
use rankwise_engine::error;
use rankwise_engine::executor::Counts;
use rankwise_engine::transport::Fabric;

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
        let Fabric { rank: own, world_size, invitation, .. } = rank.fabric();
        // A joiner is alone until the members have admitted it.
        let (family, members, position) = match invitation {
            None => (None, (0..*world_size).collect(), *own),
            Some(_) => (Some(digest(&"joiner")), [*own].into(), 0),
        };
        let world = Self::open(rank, family, members, position, settings);
        world.set_label("world");
        world
    }

    pub(crate) fn of_job_ranks(&self, ranks: &[usize], carrier: Carrier) -> Result<Self> {
        self.in_family(None, ranks, carrier)
    }

    /// A group of some of its members. It is counted apart from those of any other parent, since a failure
    /// leaves ranks with different counts.
    pub(crate) fn part(&self, ranks: &[usize], carrier: Carrier) -> Result<Self> {
        self.in_family(Some(digest(&(self.handle.membership().id, "part"))), ranks, carrier)
    }

    fn in_family(&self, family: Option<u64>, ranks: &[usize], carrier: Carrier) -> Result<Self> {
        self.runtime().waiting().check_process()?;
        let (own, world_size) = (self.job_rank(), self.runtime().fabric().known_ranks());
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
        Ok(Self::open(self.runtime().clone(), family, ranks.into(), position, settings))
    }

    /// Has this group fail whenever `parent` does.
    pub(crate) fn built_on(self, parent: &Self) -> Self {
        self.handle.depend_on(&parent.handle);
        self
    }

    /// A group of the same ranks that is built on this one. All members make it for the same `purpose`.
    pub(crate) fn dependent(&self, purpose: impl Hash) -> Self {
        let (rank, own) = (self.runtime().clone(), self.handle.membership());
        let family = Some(digest(&(own.id, purpose)));
        Self::open(rank, family, own.members.clone(), own.rank, self.settings.clone())
            .built_on(self)
    }

    /// The group of a later view of the membership, with the settings and the label of this one.
    pub(crate) fn of_view(&self, epoch: u64, members: Arc<[usize]>) -> Result<Self> {
        self.successor(digest(&("view", epoch)), members)
    }

    /// A group that takes this one's place, with its settings and label.
    pub(crate) fn successor(&self, family: u64, members: Arc<[usize]>) -> Result<Self> {
        let position =
            members.iter().position(|&rank| rank == self.job_rank()).ok_or(Error::Closed)?;
        let group = Self::open(
            self.runtime().clone(),
            Some(family),
            members,
            position,
            self.settings.clone(),
        );
        group.handle.set_account(self.handle.account());
        Ok(group)
    }

    /// Splits the group into subgroups, like `MPI_Comm_split`, and gives this rank's. Ranks that pass the same `color`
    /// form one subgroup, ordered by `key` and then by their rank here, and a rank that passes `None` gets `None`. This
    /// is a collective, so every member must call it.
    #[doc(alias = "split_group")]
    #[doc(alias = "new_subgroups")]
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
