//! Unchanged training loops in the simulator.

use std::time::Duration;

use rankwise::config::Loader;
use rankwise::sim::{Fault, Outcome, Report, Simulation};
use rankwise::stats::CallState;
use rankwise::train::{Step, Trainer};

use crate::support::processes::{Process, role, this_test};
use crate::support::training::{figures, tiny_llama, train};
use crate::support::{assert_says, in_time};

/// Small buckets, so that a backward pass makes many calls.
const SETTINGS: [&str; 3] =
    ["cluster.world_size=3", "collective.bytes_per_pack=4096", "train.steps=3"];

fn simulated(seed: u64, fault: Option<Fault>) -> Report<Result<Vec<Step>, String>> {
    let loader = Loader::new().file(tiny_llama().join("train.toml")).unwrap();
    let config = SETTINGS.into_iter().try_fold(loader, Loader::set).unwrap().load().unwrap();
    let simulation =
        fault.into_iter().fold(Simulation::from_config(&config).seed(seed), Simulation::fault);
    let report = in_time(move || {
        simulation.run_blocking(|session| {
            let mut trainer = Trainer::new(&session, &config).unwrap();
            let steps = std::iter::from_fn(|| trainer.step().transpose());
            steps.collect::<Result<_, _>>().map_err(|error| error.to_string())
        })
    });
    report.unwrap()
}

#[test]
fn training_gives_the_bits_of_a_real_run() {
    let (report, real) = (simulated(0, None), train(&SETTINGS).unwrap());
    assert_eq!(report.results().count(), 3);
    assert!(report.results().all(|(_, steps)| figures(steps.as_ref().unwrap()) == figures(&real)));
    assert!(report.time > Duration::ZERO);
}

/// Crashes rank 1 as it makes a call that has several buckets before it and after it.
fn crash_amid_the_buckets(seed: u64) -> u64 {
    let calls: u64 =
        simulated(seed, None).stats.ranks[&1].rows().map(|(.., calls)| calls.calls).sum();
    let report = simulated(seed, Some(Fault::crash(1).at_call(calls as usize - 12)));
    let compute = &report.stats.ranks[&1].compute;
    assert_eq!((compute["forward"].spans, compute["backward"].spans), (3, 3));
    assert_eq!(compute["optimizer"].spans, 2);
    let mut open = report.recent_calls[&1].iter().filter(|call| call.state != CallState::Done);
    assert!(open.any(|call| call.group == "gradients"));
    assert_eq!(report.outcomes[1], Outcome::Crashed);
    for (_, steps) in report.results() {
        assert_says(steps.as_ref().unwrap_err(), &["rank 1 is gone"]);
    }
    report.digest
}

#[test]
fn a_crash_amid_the_buckets_replays_in_another_process() {
    let digest = crash_amid_the_buckets(5);
    if let Some(parents) = role() {
        return assert_eq!(digest.to_string(), parents);
    }
    Process::start(&mut this_test(&digest.to_string())).passes();
    assert_ne!(digest, crash_amid_the_buckets(6));
}
