//! One round of asking the ranks what they have done. It does no I/O.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use rankwise_engine::transport::mesh::frame;
use serde::{Deserialize, Serialize};

use super::trace::{Event, nanos};
use super::{CallRecord, Ledger, RankStats, Stats, Trace};

/// Answers travel in parts, so that no frame is too long and heartbeats can pass between them.
const PART_BYTES: usize = 256 << 10;
/// A peer's clock is read this often, and the quickest round trip counts.
const SOUNDINGS: u32 = 3;

/// What a survey asks.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Topic {
    /// The counts.
    Stats,
    /// The recent calls.
    Calls,
    /// The events of a trace.
    Trace,
}

/// What stats actors tell each other.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Note {
    /// Asks for the time.
    Sound,
    /// Gives it.
    Reading(Duration),
    /// Asks for an answer.
    Ask(Topic),
    /// A part of one. An empty part is its end.
    Part(Vec<u8>),
}

#[derive(Serialize, Deserialize)]
enum Answer {
    Stats(Box<RankStats>),
    Calls(Vec<CallRecord>),
    Trace(Vec<Event>),
}

impl Answer {
    fn of(ledger: &Ledger, topic: Topic) -> Self {
        match topic {
            Topic::Stats => Self::Stats(Box::new(ledger.stats())),
            Topic::Calls => Self::Calls(ledger.recent_calls()),
            Topic::Trace => Self::Trace(ledger.events()),
        }
    }
}

/// The notes that give a peer this ledger's answer.
pub(super) fn parts(ledger: &Ledger, topic: Topic) -> Vec<Note> {
    // The asker takes an empty answer for a missing one.
    let encoded = rmp_serde::to_vec(&Answer::of(ledger, topic)).unwrap_or_default();
    encoded.chunks(PART_BYTES).chain([&[][..]]).map(|part| Note::Part(part.to_vec())).collect()
}

/// What the ranks have answered.
#[derive(Default)]
pub struct Answers {
    given: BTreeMap<usize, Answer>,
    missing: BTreeSet<usize>,
}

impl Answers {
    /// The answers of ledgers that share a clock.
    pub fn of<'a>(ledgers: impl IntoIterator<Item = &'a Ledger>, topic: Topic) -> Self {
        let given = ledgers.into_iter().map(|ledger| (ledger.rank, Answer::of(ledger, topic)));
        Self { given: given.collect(), missing: BTreeSet::new() }
    }

    /// Those to [`Topic::Stats`].
    pub fn into_stats(self) -> Stats {
        let ranks = self.given.into_iter().filter_map(|(rank, answer)| match answer {
            Answer::Stats(stats) => Some((rank, *stats)),
            _ => None,
        });
        Stats { ranks: ranks.collect(), missing: self.missing }
    }

    /// Those to [`Topic::Calls`].
    pub fn into_calls(self) -> BTreeMap<usize, Vec<CallRecord>> {
        let calls = self.given.into_iter().filter_map(|(rank, answer)| match answer {
            Answer::Calls(calls) => Some((rank, calls)),
            _ => None,
        });
        calls.collect()
    }

    /// Those to [`Topic::Trace`].
    pub fn into_trace(self) -> Trace {
        let ranks = self.given.into_iter().filter_map(|(rank, answer)| match answer {
            Answer::Trace(events) => Some((rank, events)),
            _ => None,
        });
        Trace { ranks: ranks.collect(), missing: self.missing }
    }
}

/// A caller's wish for answers.
pub(crate) struct Request {
    pub(crate) rank: usize,
    pub(crate) topic: Topic,
    pub(crate) reply: Box<dyn FnOnce(Answers) + Send>,
}

#[derive(Default)]
struct PendingSurvey {
    asked_at: Duration,
    soundings: u32,
    /// The quickest round trip, and how far it showed the peer's clock to be ahead.
    clock: Option<(Duration, i64)>,
    received: Vec<u8>,
}

pub(super) struct Survey {
    pub(super) request: Request,
    /// When a peer last said anything.
    pub(super) last_news: Duration,
    answers: Answers,
    open: BTreeMap<usize, PendingSurvey>,
}

impl Survey {
    /// `peers` count as missing until they answer.
    pub(super) fn new(
        request: Request,
        local: Answers,
        peers: BTreeSet<usize>,
        now: Duration,
    ) -> Self {
        let answers = Answers { missing: peers, ..local };
        Self { request, last_news: now, answers, open: BTreeMap::new() }
    }

    /// The first note for `peer`.
    pub(super) fn begin(&mut self, peer: usize) -> Note {
        self.open
            .insert(peer, PendingSurvey { asked_at: self.last_news, ..PendingSurvey::default() });
        match self.request.topic {
            Topic::Trace => Note::Sound,
            topic => Note::Ask(topic),
        }
    }

    /// Takes in a peer's note, and gives the next one for it.
    pub(super) fn hear(&mut self, peer: usize, note: Note, now: Duration) -> Option<Note> {
        let survey = self.open.get_mut(&peer)?;
        self.last_news = now;
        match note {
            Note::Reading(reading) => {
                survey.sound(reading, now);
                let is_enough = survey.soundings >= SOUNDINGS;
                return Some(if is_enough { Note::Ask(self.request.topic) } else { Note::Sound });
            }
            Note::Part(part) if !part.is_empty() => survey.received.extend(part),
            Note::Part(_) => {
                let PendingSurvey { received, clock, .. } = self.open.remove(&peer)?;
                let mut answer = frame::decode(&received)
                    .inspect_err(|error| tracing::warn!(peer, %error, "ignored a rank's stats"))
                    .ok()?;
                if let (Answer::Trace(events), Some((_, ahead))) = (&mut answer, clock) {
                    events
                        .iter_mut()
                        .for_each(|event| event.start = event.start.saturating_sub(ahead));
                }
                self.answers.missing.remove(&peer);
                self.answers.given.insert(peer, answer);
            }
            Note::Sound | Note::Ask(_) => {}
        }
        None
    }

    pub(super) fn give_up_on(&mut self, peer: usize) {
        self.open.remove(&peer);
    }

    pub(super) fn is_complete(&self) -> bool {
        self.open.is_empty()
    }

    pub(super) fn finish(self) {
        (self.request.reply)(self.answers);
    }
}

impl PendingSurvey {
    fn sound(&mut self, reading: Duration, now: Duration) {
        let trip = now.saturating_sub(self.asked_at);
        // Ranks of one machine share a clock, and a guess could only spoil that.
        let ahead = match (self.asked_at..=now).contains(&reading) {
            true => 0,
            false => nanos(reading) - nanos(self.asked_at + trip / 2),
        };
        self.clock = self.clock.into_iter().chain([(trip, ahead)]).min();
        (self.asked_at, self.soundings) = (now, self.soundings + 1);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_clock_is_judged_by_the_middle_of_the_quickest_round_trip() {
        let millis = Duration::from_millis;
        let mut survey = PendingSurvey { asked_at: millis(1000), ..PendingSurvey::default() };
        // The peer is 900 ms behind, and only the second trip is as long both ways.
        for (reading, now) in [(190, 1100), (205, 1110), (211, 1200)] {
            survey.sound(millis(reading), millis(now));
        }
        assert_eq!(survey.clock, Some((millis(10), -900_000_000)));
    }
}
