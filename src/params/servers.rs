//! A worker's side of the parameter servers.

use std::sync::Arc;
use std::time::Duration;

use futures_util::future::try_join_all;
use rankwise_actors::server::protocol::{Figures, Receipt, Reply, Request, Stamp, violation};
use rankwise_actors::server::{Connection, Holding, ServerSpec, Service};
use rankwise_engine::gradient::Gradient;
use rankwise_engine::update::squares;
use rankwise_engine::wait;

use super::Slicing;
use super::plan::{Pace, Piece, Plan, cache_readers};
use crate::config::OptimizerConfig;
use crate::{Error, Group, Pending, Result};

struct Server {
    connection: Connection,
    /// The plan's numbers of its pieces, in its own order.
    pieces: Vec<usize>,
    has_rounds: bool,
    /// Requests that wait to be sent together, and the values in them.
    batch: Vec<Request>,
    batched: usize,
    /// The version of what was last read from the cache.
    cached: Option<u64>,
}

impl Server {
    fn ask(&mut self, last: Option<Request>) -> Pending<Reply> {
        self.batched = 0;
        self.batch.extend(last);
        self.connection.server.ask(std::mem::take(&mut self.batch))
    }
}

/// A piece of the plan, and some of its rows or else all.
pub(super) type Wanted = (usize, Option<Vec<usize>>);

pub(super) struct Servers {
    group: Group,
    plan: Arc<Plan>,
    service: Service,
    all: Vec<Server>,
    /// For each piece that is served, its server and its number there.
    places: Vec<Option<(usize, usize)>>,
    pub(super) staleness: Option<u64>,
    pub(super) outlives_workers: bool,
    /// The sum of the squares of this step's gradients that are applied on arrival.
    pub(super) own_squares: f64,
}

impl Servers {
    pub(super) fn start(
        group: &Group,
        plan: Arc<Plan>,
        slicing: &Slicing,
        optimizer: &OptimizerConfig,
    ) -> Result<Self> {
        let paces = || plan.pieces.iter().map(|piece| piece.serving().map(|serving| serving.pace));
        let bounds =
            paces().filter_map(|it| if let Some(Pace::Stale(s)) = it { Some(s) } else { None });
        let (staleness, outlives_workers) =
            (bounds.min(), paces().all(|it| it == Some(Pace::Free)));
        let holding = |&number: &usize| {
            let piece @ Piece { cut, .. } = &plan.pieces[number];
            let variable = &plan.variables[piece.variable];
            Holding {
                rows: cut.height,
                width: cut.width,
                is_sparse: variable.is_sparse,
                is_lockstep: piece.serving().is_some_and(|it| it.pace == Pace::Lockstep),
                is_replicated: piece.serving().is_some_and(|it| it.is_replicated),
                is_counted: !slicing.is_copy(piece.variable),
                optimizer: optimizer.start(&variable.shape, cut.width),
            }
        };
        let (by_rank, hosts) = (plan.servers(), group.hosts());
        let specs = Vec::from_iter(by_rank.iter().map(|(&rank, numbers)| {
            let pieces = Vec::from_iter(numbers.iter().map(holding));
            let is_cached = pieces.iter().any(|piece| piece.is_replicated);
            let caches = if is_cached { cache_readers(rank, &hosts) } else { Vec::new() };
            ServerSpec { rank, pieces, caches, staleness, outlives_workers }
        }));
        let (service, connections) = Service::start(group.handle(), &specs, group.timeout())?;

        let (mut all, mut places) = (Vec::new(), vec![None; plan.pieces.len()]);
        for ((pieces, connection), spec) in by_rank.into_values().zip(connections).zip(specs) {
            (0..)
                .zip(&pieces)
                .for_each(|(there, &number)| places[number] = Some((all.len(), there)));
            let has_rounds = spec.has_rounds();
            all.push(Server {
                connection,
                pieces,
                has_rounds,
                batch: Vec::new(),
                batched: 0,
                cached: None,
            });
        }
        let group = group.clone();
        Ok(Self {
            group,
            plan,
            service,
            all,
            places,
            staleness,
            outlives_workers,
            own_squares: 0.0,
        })
    }

    fn wait_for<T>(&self, calls: impl IntoIterator<Item = Pending<T>>) -> Result<Vec<T>> {
        let waiting = self.group.runtime().waiting();
        waiting.may_block()?;
        wait::block_on(try_join_all(calls), waiting.spin())
    }

    /// Gives a piece its first values.
    pub(super) fn load(&mut self, piece: usize, values: Vec<f32>) -> Result<()> {
        let Some((server, there)) = self.places[piece] else { return Ok(()) };
        self.all[server].ask(Some(Request::Load(there, values.into()))).wait().map(drop)
    }

    /// A served piece's count of updates, and its values followed by its moments.
    pub(super) fn save(&mut self, piece: usize) -> Result<(u64, Vec<Vec<f32>>)> {
        let (server, there) = self.places[piece].ok_or(Error::Closed)?;
        let len = self.plan.pieces[piece].cut.len();
        match self.all[server].ask(Some(Request::Save(there))).wait()? {
            Reply::State(steps, arrays) if arrays.iter().all(|array| array.values.len() == len) => {
                Ok((steps, arrays.into_iter().map(|array| array.values).collect()))
            }
            _ => Err(violation("a server gave no state")),
        }
    }

    /// Undoes [`save`](Self::save).
    pub(super) fn restore(
        &mut self,
        piece: usize,
        steps: u64,
        arrays: Vec<Vec<f32>>,
    ) -> Result<()> {
        let (server, there) = self.places[piece].ok_or(Error::Closed)?;
        let request = Request::Restore(there, steps, arrays.into_iter().map(Into::into).collect());
        self.all[server].ask(Some(request)).wait().map(drop)
    }

    /// Sends a piece's gradient once enough have come together. Errors show in the commit.
    pub(super) fn push(&mut self, piece: usize, gradient: Gradient) {
        let Some((server, there)) = self.places[piece] else { return };
        if self.plan.pieces[piece].serving().is_some_and(|it| it.pace != Pace::Lockstep) {
            self.own_squares += squares(&gradient.values);
        }
        let server = &mut self.all[server];
        server.batched += size_of_val(&gradient.values[..]);
        server.batch.push(Request::push(there, gradient));
        if server.batched >= self.group.config().bytes_per_pack {
            drop(server.ask(None));
        }
    }

    /// Ends this step's pushes. Give the result to [`receipts`](Self::receipts).
    pub(super) fn commit(
        &mut self,
        figures: Option<Figures>,
        scale: Option<f64>,
    ) -> Vec<Pending<Reply>> {
        self.own_squares = 0.0;
        self.all.iter_mut().map(|it| it.ask(Some(Request::Commit { figures, scale }))).collect()
    }

    /// Each server's receipt, and whether that server has rounds.
    pub(super) fn receipts(&self, calls: Vec<Pending<Reply>>) -> Result<Vec<(Receipt, bool)>> {
        let read = |(reply, server): (_, &Server)| match reply {
            Reply::Receipt(receipt) => Ok((receipt, server.has_rounds)),
            _ => Err(violation("a server gave no receipt")),
        };
        self.wait_for(calls)?.into_iter().zip(&self.all).map(read).collect()
    }

    /// Has a lockstep step's sums applied, with the next [`refresh`](Self::refresh).
    pub(super) fn apply(&mut self, step: u64, scale: Option<f64>) {
        let in_lockstep = self.all.iter_mut().filter(|server| server.has_rounds);
        in_lockstep.for_each(|server| server.batch.push(Request::Apply { step, scale }));
    }

    /// Starts to pull every dense piece, as new as a worker needs it after `step`, or at its last.
    pub(super) fn refresh(&mut self, step: Option<u64>) -> Vec<Refresh> {
        let mut pulls = Vec::new();
        for (index, server) in self.all.iter_mut().enumerate() {
            let lag = if server.has_rounds { 0 } else { self.staleness.unwrap_or(u64::MAX) };
            let wanted = step.map_or(Stamp::FINAL, |step| Stamp {
                version: server.cached.map_or(0, |read| read + 1),
                floor: step.saturating_sub(lag),
            });
            let piece = |there: &usize| &self.plan.pieces[server.pieces[*there]];
            let dense = (0..server.pieces.len())
                .filter(|it| !self.plan.variables[piece(it).variable].is_sparse);
            let (cached, direct): (Vec<_>, Vec<_>) = dense.partition(|it| {
                server.connection.cache.is_some()
                    && piece(it).serving().is_some_and(|it| it.is_replicated)
            });
            let pull = |pieces: &[usize], wanted| {
                Request::Pull(pieces.iter().map(|&it| (it, None)).collect(), wanted)
            };
            // The link keeps its order, so the server itself is always new enough.
            let last = (!direct.is_empty()).then(|| pull(&direct, Stamp::default()));
            if last.is_some() || !server.batch.is_empty() {
                pulls.push(Refresh {
                    server: index,
                    reply: server.ask(last),
                    pieces: direct,
                    is_cached: false,
                });
            }
            if let Some(cache) = &server.connection.cache {
                let reply = cache.ask(vec![pull(&cached, wanted)]);
                pulls.push(Refresh { server: index, reply, pieces: cached, is_cached: true });
            }
        }
        pulls
    }

    /// Waits for the values, each with the plan's number of its piece.
    pub(super) fn refreshed(&mut self, pulls: Vec<Refresh>) -> Result<Vec<(usize, Vec<f32>)>> {
        let mut fresh = Vec::new();
        for Refresh { server, reply, pieces, is_cached } in pulls {
            let server = &mut self.all[server];
            let wanted = Vec::from_iter(pieces.iter().map(|&there| (server.pieces[there], None)));
            let reply = match reply.wait() {
                Err(error) if is_cached && self.outlives_workers => {
                    tracing::warn!("pulling past this host's copy from now on: {error}");
                    server
                        .connection
                        .cache
                        .take()
                        .iter()
                        .for_each(|cache| cache.abort(error.clone()));
                    let again = pieces.into_iter().map(|there| (there, None)).collect();
                    server.ask(Some(Request::Pull(again, Stamp::default()))).wait()
                }
                reply => reply,
            }?;
            if let Reply::Values(_, stamp) = &reply
                && (is_cached || server.connection.cache.is_none())
            {
                server.cached = Some(stamp.version);
            }
            fresh.extend(wanted.iter().map(|(number, _)| *number).zip(self.check(reply, &wanted)?));
        }
        Ok(fresh)
    }

    /// Pulls every dense piece past the caches, whose copies are too old from then on.
    pub(super) fn reload(&mut self) -> Result<Vec<(usize, Vec<f32>)>> {
        let caches =
            Vec::from_iter(self.all.iter_mut().map(|server| server.connection.cache.take()));
        let pulls = self.refresh(Some(0));
        let fresh = self.refreshed(pulls);
        self.all.iter_mut().zip(caches).for_each(|(server, cache)| server.connection.cache = cache);
        fresh
    }

    /// The values of served pieces, straight from their servers.
    pub(super) fn pull(&self, wanted: &[Wanted]) -> Result<Vec<Vec<f32>>> {
        let ask = |(piece, rows): &Wanted| {
            let (server, there) = self.places[*piece]?;
            let request = Request::Pull(vec![(there, rows.clone())], Stamp::default());
            Some(self.all[server].connection.server.ask(vec![request]))
        };
        let replies =
            self.wait_for(wanted.iter().filter_map(ask))?.into_iter().zip(wanted.chunks(1));
        let values = replies.map(|(reply, wanted)| self.check(reply, wanted));
        Ok(values.collect::<Result<Vec<_>>>()?.into_iter().flatten().collect())
    }

    fn check(&self, reply: Reply, wanted: &[Wanted]) -> Result<Vec<Vec<f32>>> {
        let payloads = if let Reply::Values(payloads, _) = reply { payloads } else { Vec::new() };
        let lens = wanted.iter().map(|(piece, rows)| {
            let cut = &self.plan.pieces[*piece].cut;
            rows.as_ref().map_or(cut.height, Vec::len) * cut.width
        });
        match lens.eq(payloads.iter().map(|payload| payload.values.len())) {
            true => Ok(payloads.into_iter().map(|payload| payload.values).collect()),
            false => Err(violation("a server gave other values than were asked for")),
        }
    }

    /// Says that this worker's step is over, if another may be waiting for that.
    pub(super) fn complete(&mut self) {
        let bounded = self.all.iter_mut().filter(|it| self.staleness.is_some() && !it.has_rounds);
        bounded.for_each(|server| drop(server.ask(Some(Request::Complete))));
    }

    /// The receipts come once all workers have left.
    pub(super) fn leave(&mut self) -> Vec<Pending<Reply>> {
        self.all.iter_mut().map(|server| server.ask(Some(Request::Leave))).collect()
    }

    /// Lets the servers go, and serves until the other workers have done so too.
    pub(super) fn close(&mut self) -> Result<()> {
        let connections = std::mem::take(&mut self.all).into_iter().map(|it| it.connection);
        let clients = connections.flat_map(|it| it.cache.into_iter().chain([it.server]));
        for goodbye in Vec::from_iter(clients.map(|client| client.ask(vec![Request::Goodbye]))) {
            // This worker has all that it needs, so a server that is lost now does no harm.
            let _ = goodbye.wait();
        }
        wait::block_on(self.service.finish(), Duration::ZERO)
    }

    /// Tells every server that this worker is lost.
    pub(super) fn abort(&self, error: &Error) {
        self.all.iter().for_each(|server| server.connection.abort(error));
    }

    /// Does the same after `delay`, and stops what this rank serves. It does not block.
    pub(super) fn stop(&mut self, error: Error, delay: Duration) {
        let (all, mut service) = (std::mem::take(&mut self.all), std::mem::take(&mut self.service));
        let (is_connected, machine) = (!all.is_empty(), self.group.runtime().machine().clone());
        let mut stop = move || {
            all.iter().for_each(|server| server.connection.abort(&error));
            service.abort(&error);
        };
        if delay.is_zero() || !is_connected {
            return stop();
        }
        drop(self.group.runtime().spawn(async move || {
            machine.sleep(delay).await;
            stop();
        }));
    }
}

/// A pull that has been asked for.
pub(super) struct Refresh {
    server: usize,
    /// By their numbers there.
    pieces: Vec<usize>,
    is_cached: bool,
    reply: Pending<Reply>,
}
