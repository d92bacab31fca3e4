//! The real Gloo.

use super::scenarios::{self, CALLS, CONFORMANCE, LOSSES, Run};

fn check(runs: &[Run]) {
    if !scenarios::play("gloo") {
        scenarios::as_processes(runs);
    }
}

#[test]
fn it_conforms() {
    check(&CONFORMANCE);
}

#[test]
fn it_carries_over_two_gibibytes() {
    check(&[("huge", 2, &[])]);
}

#[test]
fn mismatched_calls_are_named_and_overlapping_groups_do_not_wait_for_each_other() {
    check(&CALLS);
}

#[test]
fn a_lost_or_late_rank_is_named_and_the_others_go_on() {
    check(&LOSSES);
}

#[cfg(feature = "cuda")]
#[test]
fn device_buffers_are_staged() {
    check(&scenarios::DEVICES);
}

#[cfg(feature = "cli")]
#[test]
fn training_matches_pytorch_and_can_give_the_bits_of_memory() {
    scenarios::check_training("gloo", |command| {
        crate::cli::rankwise(&[&["run", "-n", "3", "--"], command].concat())
    });
}
