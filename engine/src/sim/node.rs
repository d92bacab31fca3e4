//! What one rank's process sees of a simulated cluster.

use std::fmt;
use std::future::poll_fn;
use std::net::{IpAddr, Ipv4Addr};
use std::sync::Arc;
use std::task::Poll;
use std::time::Duration;

use futures_util::future::BoxFuture;
use futures_util::task::AtomicWaker;

use super::world::{Event, Order};
use super::{World, nanos, thread};
use crate::machine::Start;

const FIRST_IP: u32 = Ipv4Addr::new(10, 0, 0, 1).to_bits();

/// One simulated process.
#[derive(Clone)]
pub struct Node {
    pub(super) world: Arc<World>,
    pub(super) rank: usize,
}

/// Tells the nodes of all running simulations apart.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct NodeId(usize, u32);

impl Node {
    /// Which node this is.
    pub fn id(&self) -> NodeId {
        NodeId(Arc::as_ptr(&self.world).addr(), self.rank as u32)
    }

    /// Its number. Those of the job's first processes are their ranks.
    pub fn number(&self) -> usize {
        self.rank
    }

    /// Each rank has an address of its own, whichever host it is on.
    pub fn ip_of(rank: usize) -> IpAddr {
        Ipv4Addr::from_bits(FIRST_IP + rank as u32).into()
    }

    pub(super) fn rank_at(&self, ip: IpAddr) -> Option<usize> {
        let IpAddr::V4(ip) = ip else { return None };
        let rank = ip.to_bits().checked_sub(FIRST_IP)? as usize;
        (rank < self.world.topology.ranks).then_some(rank)
    }

    pub(crate) fn host(&self) -> usize {
        self.world.topology.host_of(self.rank)
    }

    /// The cluster that it is part of.
    pub fn world(&self) -> &World {
        &self.world
    }

    /// Starts a task, which is paused and crashed with this process.
    pub fn spawn(&self, start: Start) {
        let mut state = self.world.state.lock();
        if !state.is_dead[self.rank] {
            return state.orders.push(Order::Start(self.rank, start));
        }
        // What the task holds may take the lock when it is dropped.
        drop(state);
    }

    /// How long compute that usually takes `time` takes on this rank now.
    pub fn compute_time(&self, time: Duration) -> Duration {
        let slowness = self.world.state.lock().sockets.wires.slowness[self.rank];
        match slowness > 1.0 {
            true => Duration::from_nanos((nanos(time) as f64 * slowness) as u64),
            false => time,
        }
    }

    /// Whether a fault has crashed this process, or the simulation has ended.
    pub fn has_crashed(&self) -> bool {
        self.world.state.lock().is_dead[self.rank]
    }

    pub(crate) fn announce_call(&self) {
        if self.world.count_call(self.rank) {
            thread::give_way();
        }
    }

    pub(crate) fn fill_randomly(&self, bytes: &mut [u8]) {
        let entropy = &mut self.world.state.lock().entropy;
        bytes.fill_with(|| entropy.word() as u8);
    }

    pub(crate) fn now(&self) -> Duration {
        Duration::from_nanos(self.world.now())
    }

    pub(crate) fn sleep_until(&self, moment: Duration) -> BoxFuture<'static, ()> {
        let (world, moment) = (self.world.clone(), nanos(moment));
        let mut sleeper = None;
        Box::pin(poll_fn(move |context| {
            if world.now() >= moment {
                return Poll::Ready(());
            }
            let sleeper = sleeper.get_or_insert_with(|| {
                let sleeper = Arc::<AtomicWaker>::default();
                world.state.lock().agenda.add(moment, Event::Timer(Arc::downgrade(&sleeper)));
                sleeper
            });
            sleeper.register(context.waker());
            Poll::Pending
        }))
    }
}

impl fmt::Debug for Node {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Node({})", self.rank)
    }
}
