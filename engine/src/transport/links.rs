//! One lane of a group's data links.

use std::sync::Arc;
use std::task::Context;

use super::{Fabric, GroupId, Lane, LinkError, LinkId, Outgoing, Receiver, Route, Sender};

/// Payload bytes that links have carried.
#[derive(Clone, Copy, Debug, Default)]
pub struct Traffic {
    /// To peers.
    pub sent: u64,
    /// From peers.
    pub received: u64,
}

/// The links to and from each member of a group, opened on first use. Peers are ranks of the group.
pub struct Links {
    // Receivers are dropped first: they may hold a lease that a peer's sender waits for, while our
    // senders wait for that peer's lease.
    receivers: Vec<Option<Box<dyn Receiver>>>,
    senders: Vec<Option<Box<dyn Sender>>>,
    fabric: Arc<Fabric>,
    members: Arc<[usize]>,
    group: GroupId,
    lane: Lane,
    pub(crate) traffic: Traffic,
    /// Whether a send has had to wake its peer since this was cleared.
    pub(crate) has_woken_peer: bool,
}

impl Links {
    pub(crate) fn new(
        fabric: Arc<Fabric>,
        group: GroupId,
        members: Arc<[usize]>,
        lane: Lane,
    ) -> Self {
        let traffic = Traffic::default();
        Self {
            receivers: Vec::new(),
            senders: Vec::new(),
            fabric,
            members,
            group,
            lane,
            traffic,
            has_woken_peer: false,
        }
    }

    #[inline(always)]
    pub(crate) fn sender(&mut self, peer: usize) -> Result<&mut dyn Sender, LinkError> {
        if !self.senders.get(peer).is_some_and(Option::is_some) {
            self.connect(peer)?;
        }
        match self.senders.get_mut(peer) {
            Some(Some(sender)) => Ok(&mut **sender),
            _ => Err(LinkError::Closed),
        }
    }

    #[cold]
    fn connect(&mut self, peer: usize) -> Result<(), LinkError> {
        let link = LinkId { group: self.group, lane: self.lane, from: self.fabric.rank };
        *slot(&mut self.senders, peer) =
            Some(self.fabric.connector.connect(self.members[peer], link)?);
        Ok(())
    }

    /// # Safety
    /// As for [`Sender::send`].
    pub(crate) unsafe fn send(
        &mut self,
        peer: usize,
        message: &mut Outgoing,
    ) -> Result<bool, LinkError> {
        let before = message.released;
        // SAFETY: the caller's promise.
        let moved = unsafe { self.sender(peer)?.send(message) };
        self.traffic.sent += (message.released - before) as u64;
        self.has_woken_peer |= std::mem::take(&mut message.has_woken_peer);
        moved
    }

    /// Like [`Receiver::read`], with nothing to read until the peer has opened its link.
    pub(crate) fn read(&mut self, peer: usize, into: &mut [u8]) -> Result<usize, LinkError> {
        let len = self.receiver(peer).map_or(Ok(0), |receiver| receiver.read(into))?;
        self.traffic.received += len as u64;
        Ok(len)
    }

    /// See [`Receiver::prefetch`].
    #[inline]
    pub(crate) fn prefetch(&self, peer: usize) {
        if let Some(Some(receiver)) = self.receivers.get(peer) {
            receiver.prefetch();
        }
    }

    /// See [`Receiver::consume`].
    pub(crate) fn consume(&mut self, peer: usize, len: usize) -> Result<(), LinkError> {
        self.traffic.received += len as u64;
        self.receiver(peer).map_or(Ok(()), |receiver| receiver.consume(len))
    }

    /// `None` until the peer has opened its link.
    #[inline]
    pub(crate) fn receiver(&mut self, peer: usize) -> Option<&mut Box<dyn Receiver>> {
        if !self.has_receiver(peer) {
            self.look_for_receiver(peer);
        }
        self.receivers.get_mut(peer)?.as_mut()
    }

    #[cold]
    fn look_for_receiver(&mut self, peer: usize) {
        let link = LinkId { group: self.group, lane: self.lane, from: self.members[peer] };
        *slot(&mut self.receivers, peer) = self.fabric.inbox.take(link);
    }

    pub(crate) fn has_receiver(&self, peer: usize) -> bool {
        self.receivers.get(peer).is_some_and(Option::is_some)
    }

    pub(crate) fn wake_on_arrival(
        &mut self,
        peer: usize,
        context: &mut Context<'_>,
    ) -> Result<(), LinkError> {
        if slot(&mut self.receivers, peer).is_none() {
            self.fabric.inbox.wake_on_delivery(self.group, context.waker());
        }
        self.receiver(peer).map_or(Ok(()), |receiver| receiver.wake_on_progress(context))
    }

    /// Takes their sockets out of the runtime that has waited on them. Otherwise each packet wakes its thread,
    /// even with no task to run.
    pub fn stop_watching(&mut self) {
        self.receivers.iter_mut().flatten().for_each(|link| link.stop_watching());
        self.senders.iter_mut().flatten().for_each(|link| link.stop_watching());
    }

    /// The bytes that have been given to the network for `peer`. A link that is being dialed counts as one.
    pub fn written(&mut self, peer: usize) -> u64 {
        self.senders.get_mut(peer).and_then(Option::as_mut).map_or(0, |link| link.written())
    }

    /// The bytes that the network has brought from `peer`, if a read has found no more since this was last asked.
    pub fn take_starved(&mut self, peer: usize) -> Option<u64> {
        if !matches!(self.fabric.connector.route(self.members[peer]), Route::Tcp | Route::Simulated)
        {
            return None;
        }
        self.receiver(peer).map_or(Some(0), |link| link.take_starved())
    }

    /// Closes every link. Afterwards no peer touches anything that was sent.
    pub(crate) fn close(&mut self) {
        self.receivers.clear();
        self.senders.clear();
    }
}

fn slot<T>(slots: &mut Vec<Option<T>>, peer: usize) -> &mut Option<T> {
    if slots.len() <= peer {
        slots.resize_with(peer + 1, || None);
    }
    &mut slots[peer]
}
