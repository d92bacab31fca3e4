//! `rankwise doctor`: what works on this machine, why the rest does not, and a short self-test.

mod gpus;
#[cfg(feature = "cuda")]
mod kernels;
#[cfg(feature = "cuda")]
mod twins;

use std::path::PathBuf;
use std::process::Command;
use std::time::{Duration, Instant};

use anyhow::{Context, bail, ensure};
use rankwise::config::{Launcher, Loader};
use rankwise::{CommunicationBackend, Config, ReduceOp, Session};
use rankwise_engine::{host, kernel};
use serde::{Deserialize, Serialize};

use crate::settings::{Common, print_line};

/// Large enough to take the paths of large messages.
const LINK_TEST_BYTES: usize = 1 << 20;

#[derive(clap::Args)]
pub(crate) struct Arguments {
    /// A TOML file with the [cluster] settings of the job whose links are to be checked
    config: Option<PathBuf>,
    #[command(flatten)]
    common: Common,
    /// Fail if one of these is missing
    #[arg(long, value_name = "PIECES", value_delimiter = ',')]
    require: Vec<Piece>,
    /// Only compare the GPUs' kernels with the CPU's, as under compute-sanitizer
    #[arg(long, conflicts_with = "config")]
    kernels: bool,
    /// Only check the job's links. The checks of a machine start such jobs themselves
    #[arg(long, hide = true)]
    links: bool,
}

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
pub(crate) enum Piece {
    /// A GPU that can train: its driver, cuBLAS, and our kernels
    Cuda,
    /// A GPU, and NCCL
    Nccl,
}

impl Piece {
    fn needs(self, check: &str) -> bool {
        match self {
            Self::Cuda => ["cuda", "cublas", "kernels"].contains(&check),
            Self::Nccl => check == "nccl",
        }
    }

    /// The first thing that this machine lacks for it.
    pub(crate) fn why_missing(self) -> Option<String> {
        let kernels = std::iter::once_with(gpus::unfit_gpus).take(usize::from(self == Self::Cuda));
        let mut all = gpus::libraries().chain(kernels.flatten());
        all.find(|it| it.status != Status::Ok && self.needs(&it.check)).map(|it| it.detail)
    }
}

#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
enum Status {
    Ok,
    Unavailable,
    Failed,
}

#[derive(Serialize, Deserialize)]
struct Finding {
    check: String,
    status: Status,
    detail: String,
}

fn finding(check: impl Into<String>, status: Status, detail: impl Into<String>) -> Finding {
    Finding { check: check.into(), status, detail: detail.into() }
}

pub(crate) fn main(arguments: &Arguments) -> anyhow::Result<()> {
    let defaults = Loader::new().text("[cluster]\ntimeout = 30\njoin_timeout = 60")?;
    let config = arguments.common.load(defaults, arguments.config.as_deref())?;
    let mut report = Report {
        json: arguments.common.json,
        required: arguments.require.clone(),
        has_failed: false,
    };
    if arguments.kernels {
        report.required.push(Piece::Cuda);
        report.add(gpus::libraries().filter(|it| Piece::Cuda.needs(&it.check)))?;
        gpus::check_kernels(&mut report)?;
    } else if Session::is_launched(&config)? {
        let ranks = rankwise::run(&config, |it| {
            check_rank(&it, &config).map(|found| (it.world_size(), found))
        })?;
        let is_alone = ranks.iter().all(|(size, _)| *size == 1) && !arguments.links;
        report.add(ranks.into_iter().flat_map(|(_, found)| found))?;
        // Each rank says what its own host lacks.
        let is_missing = |it: &Finding| {
            it.status != Status::Ok && arguments.require.iter().any(|piece| piece.needs(&it.check))
        };
        if is_alone {
            check_machine(&mut report, config.cluster.backend == CommunicationBackend::MPI)?;
        } else if !arguments.require.is_empty() {
            report.add(gpus::libraries().chain(gpus::unfit_gpus()).filter(is_missing))?;
        }
    } else {
        if arguments.config.is_some() || arguments.common.has_overrides() {
            tracing::warn!("the settings have no effect without a launcher; checking this machine");
        }
        check_machine(&mut report, false)?;
    }
    ensure!(!report.has_failed, "a check failed");
    Ok(())
}

/// Prints findings as they come, since a later check may hang or crash in a library.
struct Report {
    json: bool,
    required: Vec<Piece>,
    has_failed: bool,
}

impl Report {
    fn add(&mut self, findings: impl IntoIterator<Item = Finding>) -> anyhow::Result<()> {
        for mut found in findings {
            if found.status == Status::Unavailable
                && self.required.iter().any(|it| it.needs(&found.check))
            {
                found.status = Status::Failed;
            }
            self.has_failed |= found.status == Status::Failed;
            let mark = match found.status {
                Status::Ok => "ok",
                Status::Unavailable => "no",
                Status::Failed => "FAILED",
            };
            print_line(match self.json {
                true => serde_json::to_string(&found)?,
                false => format!("{mark:<8}{:<32}{}", found.check, found.detail),
            })?;
        }
        Ok(())
    }
}

/// MPI starts only once for each task of `mpirun`, so it is not tried if the job `has_used_mpi`.
fn check_machine(report: &mut Report, has_used_mpi: bool) -> anyhow::Result<()> {
    let processor = format!("{} cores, {} kernels", host::cores(), kernel::instruction_set());
    report.add([finding("processor", Status::Ok, processor)])?;
    let mut threads = Config::with_ranks(2);
    (threads.cluster.launcher, threads.cluster.timeout) =
        (Launcher::None, Some(Duration::from_secs(30)));
    let mut tcp = threads.clone();
    (tcp.cluster.backend, tcp.cluster.shared_memory) = (CommunicationBackend::TCP, false);
    report.add(under("threads", check_job(&threads)))?;
    report.add(under("processes", check_processes("2", "--set=cluster.launcher=rankwise")))?;
    report.add(under("tcp", check_job(&tcp)))?;

    let mut gloo = threads.clone();
    gloo.cluster.backend = CommunicationBackend::Gloo;
    let missing =
        |name| [finding(name, Status::Unavailable, format!("build with `--features {name}`"))];
    match cfg!(feature = "mpi") {
        true if has_used_mpi => Ok(()),
        // In a child, since MPI aborts if it cannot start. A job under mpirun checks its links.
        true => report.add(under("mpi", check_processes("1", "--set=cluster.backend=mpi"))),
        false => report.add(missing("mpi")),
    }?;
    match cfg!(feature = "gloo") {
        true => report.add(under("gloo", check_job(&gloo))),
        false => report.add(missing("gloo")),
    }?;
    gpus::check_machine(threads, report)
}

/// Puts a self-test's findings, or its failure, under its name.
fn under(name: &str, outcome: anyhow::Result<Vec<Finding>>) -> impl Iterator<Item = Finding> {
    let found =
        outcome.unwrap_or_else(|e| vec![finding("self-test", Status::Failed, format!("{e:#}"))]);
    found.into_iter().map(move |f| Finding { check: format!("{name}: {}", f.check), ..f })
}

/// Whether processes may share and read memory shows only between real ones.
fn check_processes(ranks: &str, setting: &str) -> anyhow::Result<Vec<Finding>> {
    let program = std::env::current_exe().context("could not find this program")?;
    let mut command = Command::new(&program);
    command.args(["run", "-n", ranks, "--"]).arg(&program).args(["doctor", "--json", "--links"]);
    let output = command.arg(setting).output()?;
    if !output.status.success() {
        bail!("{}", String::from_utf8_lossy(&output.stderr).trim());
    }
    Ok(serde_json::Deserializer::from_slice(&output.stdout)
        .into_iter()
        .collect::<Result<_, _>>()?)
}

/// The findings of the whole job on rank 0, and none on the other ranks.
fn check_job(config: &Config) -> anyhow::Result<Vec<Finding>> {
    Ok(rankwise::run(config, |session| check_rank(&session, config))?
        .into_iter()
        .flatten()
        .collect())
}

fn check_rank(session: &Session, config: &Config) -> anyhow::Result<Vec<Finding>> {
    let (world, ranks) = (session.world(), session.world_size());
    let own = serde_json::to_vec(&check_links(session)?)?;
    let on_gpus = gpus::check_rank(session, config)?;
    let sum = world.all_reduce(vec![session.rank() as u64 + 1; 1000], ReduceOp::Sum).wait()?;
    ensure!(
        sum.iter().all(|&sum| sum as usize == ranks * (ranks + 1) / 2),
        "an all-reduce gave a wrong sum"
    );

    let lengths = world.all_gather(vec![own.len() as u64], vec![0; ranks]).wait()?.1;
    let lengths: Vec<_> = lengths.into_iter().map(|length| length as usize).collect();
    let all = vec![0; if session.rank() == 0 { lengths.iter().sum() } else { 0 }];
    let all = world.gather_uneven(own, all, &lengths, 0).wait()?.1;
    let mut findings =
        serde_json::Deserializer::from_slice(&all).into_iter().collect::<Result<Vec<_>, _>>()?;
    if session.rank() == 0 {
        findings.extend(on_gpus);
        let fallbacks = session.fallbacks().iter();
        findings.extend(fallbacks.map(|reason| finding("fast path", Status::Unavailable, reason)));
        if session.fallbacks().is_empty()
            && (0..ranks).any(|r| session.route_to(r) == Some(rankwise::Route::SharedMemory))
        {
            findings.push(finding("fast path", Status::Ok, "shared windows and single-copy reads"));
        }
    }
    Ok(findings)
}

/// Sends to each peer in turn, while it receives from another and checks the bytes.
fn check_links(session: &Session) -> anyhow::Result<Finding> {
    let (world, me, ranks) = (session.world(), session.rank(), session.world_size());
    let pattern = |rank: usize| (0..LINK_TEST_BYTES).map(move |index| ((index + rank) % 251) as u8);
    let (mut routes, mut slowest) = (std::collections::BTreeMap::new(), None);
    for distance in 1..ranks {
        let (to, from) = ((me + distance) % ranks, (me + ranks - distance) % ranks);
        let mut took = Duration::MAX;
        // The first exchange also opens the links.
        for _ in 0..3 {
            let (outgoing, incoming) = (Vec::from_iter(pattern(me)), vec![0_u8; LINK_TEST_BYTES]);
            let start = Instant::now();
            let (send, receive) = (world.send(outgoing, to, 0), world.receive(incoming, from, 0));
            let received = receive.wait()?;
            took = took.min(start.elapsed());
            send.wait()?;
            ensure!(
                received.into_iter().eq(pattern(from)),
                "rank {me} got wrong bytes from rank {from}"
            );
        }
        *routes.entry(session.route_to(from).context("no route")?.to_string()).or_insert(0) += 1;
        slowest = slowest.max(Some((took, from)));
    }
    let routes: Vec<_> =
        routes.iter().map(|(route, peers)| format!("{peers} by {route}")).collect();
    let detail = slowest.map_or("it has no peers".to_owned(), |(took, from)| {
        format!("{}; the slowest, from rank {from}, carried 1 MiB in {took:.1?}", routes.join(", "))
    });
    Ok(finding(format!("links of rank {me}"), Status::Ok, detail))
}
