//! Jobs whose members change, and the calls that services need.

mod changes;
mod objects;
mod sequencer;
mod sockets;
mod watching;

use std::time::Duration;

use rankwise::membership::{Event, Events};
use rankwise::sim::Simulation;

const SECOND: Duration = Duration::from_secs(1);

fn job(ranks: usize, seed: u64) -> Simulation {
    let settings = "[cluster]\ntimeout = 60\nheartbeat_timeout = 2\njoin_timeout = 20";
    crate::support::cluster(&format!("{settings}\nworld_size = {ranks}")).seed(seed)
}

/// The events up to the first view of these members, or to the last, in words.
async fn story(events: &mut Events, until: &[usize]) -> String {
    let mut told = Vec::new();
    while let Some(event) = events.recv().await {
        told.push(match &event {
            Event::Changed { members, .. } => format!("{members:?}"),
            Event::JoinRequested { rank, .. } => format!("{rank} asks"),
            Event::Ended(Some(error)) => error.to_string(),
            other => format!("{other:?}"),
        });
        if matches!(event, Event::Changed { members, .. } if members == until) {
            break;
        }
    }
    told.join("; ")
}
