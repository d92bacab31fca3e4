//! Carries the messages of a large regroup from neighbour to neighbour, so that its leader needs no link to each
//! member. A rank on the way may be dead, so each recipient sends a receipt. A message without one is relayed
//! once more by another path, and then sent directly.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use super::RankActor;
use super::overlay::{Path, next_hop};
use super::protocol::{ControlMessage, Envelope, Notice, Relayed};

struct Unconfirmed {
    content: Relayed,
    recipients: BTreeSet<usize>,
    sent: Duration,
    path: Path,
}

/// What this rank has relayed, by its number.
#[derive(Default)]
pub(super) struct Relay {
    unconfirmed: BTreeMap<u64, Unconfirmed>,
    next_number: u64,
}

impl RankActor {
    /// It leaves out those to whom the same is still on its way.
    pub(super) fn relay(&mut self, mut recipients: BTreeSet<usize>, content: Relayed) {
        for earlier in self.relay.unconfirmed.values().filter(|it| it.content == content) {
            recipients.retain(|rank| !earlier.recipients.contains(rank));
        }
        let sent = self.machine.now();
        self.try_relay(Unconfirmed { content, recipients, sent, path: Path::LongestHopFirst });
    }

    fn try_relay(&mut self, message: Unconfirmed) {
        if message.recipients.is_empty() {
            return;
        }
        let number = self.relay.next_number;
        self.relay.next_number += 1;
        let recipients = message.recipients.iter().copied().collect();
        let (content, path) = (message.content.clone(), message.path);
        self.relay.unconfirmed.insert(number, message);
        self.pass_on(Envelope { sender: self.fabric.rank, number, recipients, path, content });
    }

    /// Asks a lost rank for a sign of life. If it is only stopped, the question waits at its neighbours.
    pub(super) fn recheck(&mut self, peer: usize) {
        for path in [Path::LongestHopFirst, Path::ShortestHopFirst] {
            let (sender, content) = (self.fabric.rank, Relayed::Recheck);
            self.pass_on(Envelope { sender, number: 0, recipients: vec![peer], path, content });
        }
    }

    fn pass_on(&mut self, mut envelope: Envelope) {
        let (rank, world_size) = (self.fabric.rank, self.liveness.world_size);
        let mut by_hop = BTreeMap::<usize, Vec<usize>>::new();
        for recipient in envelope.recipients.drain(..).filter(|&it| it != rank && it < world_size) {
            let hop = next_hop((rank, recipient), envelope.path, world_size, &self.liveness.lost);
            by_hop.entry(hop).or_default().push(recipient);
        }
        for (hop, recipients) in by_hop {
            self.send([hop], &ControlMessage::Relay(Envelope { recipients, ..envelope.clone() }));
        }
    }

    pub(super) fn on_envelope(&mut self, envelope: Envelope) {
        let Envelope { sender, number, path, .. } = envelope;
        let rank = self.fabric.rank;
        let own = envelope.recipients.contains(&rank).then(|| envelope.content.clone());
        self.pass_on(envelope);
        let Some(content) = own else { return };
        self.liveness.heard_from(sender);
        let content = match content {
            Relayed::Receipt => return self.on_receipt(sender, number),
            Relayed::Alive => return self.take_back_loss(sender),
            Relayed::Recheck => Relayed::Alive,
            Relayed::Ping => Relayed::Receipt,
            Relayed::Vote(group, vote) => {
                self.receive_notice(sender, group, Notice::Vote(vote));
                Relayed::Receipt
            }
        };
        self.pass_on(Envelope { sender: rank, number, recipients: vec![sender], path, content });
    }

    fn on_receipt(&mut self, peer: usize, number: u64) {
        let Some(message) = self.relay.unconfirmed.get_mut(&number) else { return };
        message.recipients.remove(&peer);
        if message.recipients.is_empty() {
            self.relay.unconfirmed.remove(&number);
        }
    }

    /// Sends again what has had no receipt for `patience`.
    pub(super) fn retry_relays(&mut self, patience: Duration) {
        let now = self.machine.now();
        let overdue = self.relay.unconfirmed.extract_if(.., |_, it| now - it.sent >= patience);
        for (_, message) in Vec::from_iter(overdue) {
            let path = Path::ShortestHopFirst;
            match message.path == path {
                false => self.try_relay(Unconfirmed { sent: now, path, ..message }),
                true => self.send_directly(message),
            }
        }
    }

    /// For a rank that is closing, and cannot wait for receipts.
    pub(super) fn flush_relays(&mut self) {
        let unconfirmed = std::mem::take(&mut self.relay.unconfirmed).into_values();
        let votes = unconfirmed.filter(|message| matches!(message.content, Relayed::Vote(..)));
        votes.for_each(|message| self.send_directly(message));
    }

    fn send_directly(&mut self, Unconfirmed { content, recipients, .. }: Unconfirmed) {
        match content {
            Relayed::Vote(group, vote) => self.tell(recipients, group, Notice::Vote(vote)),
            Relayed::Ping => self.send(recipients, &ControlMessage::Ping),
            Relayed::Receipt | Relayed::Recheck | Relayed::Alive => {}
        }
    }
}
