//! A host's copy of one server's replicated pieces.

use actix::{Actor, ActorFutureExt, AsyncContext, Context, Handler, WrapFuture};
use rankwise_engine::Result;

use super::Client;
use super::actor::Senders;
use super::protocol::{Incoming, Payload, Reply, Request, Selection, Stamp, violation};

/// It answers pulls, and fetches a new copy when its own is older than a worker wants.
pub(super) struct CacheActor {
    pub(super) server: Client,
    pub(super) senders: Senders,
    /// The server's numbers of the pieces, ascending.
    pub(super) pieces: Vec<usize>,
    pub(super) copy: Option<(Vec<Payload>, Stamp)>,
}

impl CacheActor {
    fn read(&self, selections: &[Selection]) -> Result<Reply> {
        let values = self.copy.as_ref().and_then(|(payloads, stamp)| {
            let whole = |(piece, rows): &Selection| {
                let place = self.pieces.binary_search(piece).ok().filter(|_| rows.is_none())?;
                payloads.get(place).cloned()
            };
            Some(Reply::Values(selections.iter().map(whole).collect::<Option<_>>()?, *stamp))
        });
        values.ok_or_else(|| violation("a cache was asked for what it does not hold"))
    }
}

impl Actor for CacheActor {
    type Context = Context<Self>;
}

impl Handler<Incoming> for CacheActor {
    type Result = ();

    fn handle(&mut self, incoming: Incoming, context: &mut Context<Self>) {
        if !self.senders.admit(&incoming) {
            return;
        }
        let last = incoming.requests.ok().and_then(|mut requests| requests.pop());
        let (Some(Request::Pull(selections, wanted)), Some(reply)) = (last, incoming.reply) else {
            return;
        };
        if self.copy.as_ref().is_some_and(|(_, stamp)| stamp.satisfies(wanted)) {
            return reply.resolve(self.read(&selections));
        }
        self.copy = None;
        let all = self.pieces.iter().map(|&piece| (piece, None)).collect();
        // Other pulls stay in the mailbox meanwhile, and then find the new copy.
        let fetch = self.server.ask(vec![Request::Pull(all, wanted)]).into_actor(self);
        context.wait(fetch.map(move |fetched, cache, _| {
            reply.resolve(fetched.and_then(|fetched| {
                if let Reply::Values(payloads, stamp) = fetched {
                    cache.copy = Some((payloads, stamp));
                }
                cache.read(&selections)
            }));
        }));
    }
}
