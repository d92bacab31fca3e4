//! How long an admission pauses a service's calls, and how soon an idle group names a killed member.
//! `docs/performance.md` gives the method.

use std::error::Error;
use std::io::{BufRead, BufReader};
use std::process::{Child, Command, Stdio};
use std::thread;
use std::time::{Duration, Instant};

use rankwise::config::Loader;
use rankwise::membership::Membership;
use rankwise::{Config, ElasticSequencer, Group, ReduceOp, Session};
use rankwise_engine::wait::block_on;

const ROUNDS: usize = 9;
const SETTINGS: &str =
    "[cluster]\nbackend = 'tcp'\nshared_memory = false\nlisten = '127.0.0.1:0'\ntoken = 'bench'";

type Result<T> = std::result::Result<T, Box<dyn Error>>;

fn config() -> Result<Config> {
    Ok(Loader::new().text(SETTINGS)?.environment()?.load()?)
}

/// Serves requests, each of which counts the members.
fn serve(session: &Session) -> Result<(Membership, impl Fn() -> rankwise::Result<u32> + use<>)> {
    let (membership, view) = Membership::start(session)?;
    let (submitter, sequencer) = ElasticSequencer::new(view, "bench", 1)?;
    let count =
        async |group: &Group, (): ()| Ok(group.all_reduce(vec![1], ReduceOp::Sum).await?[0]);
    drop(session.spawn(move || sequencer.serve(async |_| Ok(()), count)));
    Ok((membership, move || submitter.submit(()).wait()))
}

/// A process that joins, and serves until it is killed.
struct Joiner(Child);

impl Joiner {
    fn start(address: &str) -> Result<Self> {
        let mut command = Command::new(std::env::current_exe()?);
        Ok(Self(command.env("RANKWISE_CLUSTER__JOIN", address).stdout(Stdio::piped()).spawn()?))
    }

    fn wait_until_it_serves(&mut self) -> Result<()> {
        BufReader::new(self.0.stdout.take().ok_or("no output")?).read_line(&mut String::new())?;
        Ok(())
    }
}

impl Drop for Joiner {
    fn drop(&mut self) {
        let _ = self.0.kill().and_then(|()| self.0.wait());
    }
}

fn median_and_worst(mut times: Vec<Duration>) -> String {
    times.sort_unstable();
    format!("median {:.1?}, worst {:.1?}", times[times.len() / 2], times[times.len() - 1])
}

fn main() -> Result<()> {
    let config = config()?;
    let session = Session::start(&config)?;
    let (membership, count) = serve(&session)?;
    if !config.cluster.join.is_empty() {
        println!("serving");
        loop {
            thread::park();
        }
    }
    let address = membership.address().ok_or("no address")?;
    // Gives the longest time between two answers.
    let admit = |members| -> Result<(Joiner, Duration)> {
        let mut joiner = Joiner::start(&address)?;
        let (mut longest, mut seen) = (Duration::ZERO, 0);
        while seen < members {
            let start = Instant::now();
            seen = count()?;
            longest = longest.max(start.elapsed());
        }
        joiner.wait_until_it_serves().map(|()| (joiner, longest))
    };
    let _others = [admit(2)?, admit(3)?];
    let (mut pauses, mut notices) = (Vec::new(), Vec::new());
    for _ in 0..ROUNDS {
        let (joiner, pause) = admit(4)?;
        pauses.push(pause);
        let (mut events, killed) = (membership.events(), Instant::now());
        drop(joiner);
        while !matches!(
            block_on(events.recv(), Duration::ZERO),
            Some(rankwise::membership::Event::Lost(_))
        ) {}
        notices.push(killed.elapsed());
        while count() != Ok(3) {}
    }
    println!(
        "admitting a fourth rank pauses calls: {}; the target is under 100 ms",
        median_and_worst(pauses)
    );
    println!(
        "an idle job names a killed member: {}; the target is under 1 s",
        median_and_worst(notices)
    );
    Ok(())
}
