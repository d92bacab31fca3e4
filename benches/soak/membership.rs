//! A service of two lasting ranks, which others join and leave all the time. Every second one is killed.

use std::io::{BufRead, BufReader};
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use rankwise::membership::Membership;
use rankwise::{Config, ElasticSequencer, Group, ReduceOp, Session};

use super::{PHASES, at_rest, check_flat};

pub(super) const SETTINGS: [&str; 3] = [
    "RANKWISE_CLUSTER__BACKEND=tcp",
    "RANKWISE_CLUSTER__LISTEN=127.0.0.1:0",
    "RANKWISE_CLUSTER__TOKEN=soak",
];
const REQUESTS: usize = 50;
/// It leaves the other jobs their share of the cores.
const PAUSE: Duration = Duration::from_millis(300);

/// A process that joins, and leaves when its input ends.
struct Joiner(Child);

impl Joiner {
    /// Returns once it serves.
    fn start(address: &str) -> Result<Self> {
        let mut command = Command::new(std::env::current_exe()?);
        command.env("RANKWISE_CLUSTER__JOIN", address).stdin(Stdio::piped()).stdout(Stdio::piped());
        let mut joiner = Self(command.spawn()?);
        BufReader::new(joiner.0.stdout.take().context("no output")?)
            .read_line(&mut String::new())?;
        Ok(joiner)
    }

    fn leave(mut self) -> Result<()> {
        drop(self.0.stdin.take());
        ensure!(self.0.wait()?.success(), "a joiner has failed");
        Ok(())
    }
}

impl Drop for Joiner {
    fn drop(&mut self) {
        let _ = self.0.kill().and_then(|()| self.0.wait());
    }
}

pub(super) fn soak(job: &str, config: &Config, time: Duration) -> Result<()> {
    let session = Session::start(config)?;
    let (membership, view) = Membership::start(&session)?;
    let (submitter, sequencer) = ElasticSequencer::new(view, "soak", 1)?;
    let count =
        async |group: &Group, (): ()| Ok(group.all_reduce(vec![1], ReduceOp::Sum).await?[0]);
    let served = session.spawn(move || sequencer.serve(async |_| Ok(()), count));
    if !config.cluster.join.is_empty() {
        println!("serving");
        std::io::stdin().read_line(&mut String::new())?;
        membership.leave().wait()?;
        return Ok(served.wait()??);
    }
    // Requests that are under way when a member is killed fail.
    let serve = |members: u32| {
        let start = Instant::now();
        while submitter.submit(()).wait() != Ok(members) {
            ensure!(start.elapsed().as_secs() < 60, "the service never had {members} members");
        }
        (0..REQUESTS).try_for_each(|_| {
            ensure!(submitter.submit(()).wait()? == members, "a request had a wrong answer");
            Ok(())
        })
    };
    let address = membership.address().context("no address")?;
    let (lasting, start, mut samples, mut joins) =
        (Joiner::start(&address)?, Instant::now(), Vec::new(), 0);
    for phase in 1..=PHASES {
        while start.elapsed() < time * phase / PHASES {
            let joiner = Joiner::start(&address)?;
            serve(3)?;
            joins += 1;
            if joins % 2 == 0 {
                drop(joiner)
            } else {
                joiner.leave()?
            }
            serve(2)?;
            std::thread::sleep(PAUSE);
        }
        let sample @ [kibibytes, threads, descriptors] = at_rest()?;
        samples.push(sample);
        println!(
            "{job}, {phase}/{PHASES}: {joins} joins, {kibibytes} KiB, {threads} threads, {descriptors} descriptors"
        );
    }
    lasting.leave().and_then(|()| check_flat(job, &samples))
}
