//! Matches the ranks' variables by name.

use std::collections::BTreeMap;
use std::time::Duration;

use rankwise_engine::{error, wait};

use crate::{Error, Group, Result};

/// The indices of `variables` in the order in which rank 0 lists them. It fails on all ranks
/// unless they have the same names and shapes.
pub(super) fn common_order(
    group: &Group,
    variables: &[(String, Vec<usize>)],
) -> Result<Vec<usize>> {
    let order = leaders_list(group, variables).and_then(|list| match_up(group, variables, &list));
    let order = order.inspect_err(|error| group.fail(error.clone()))?;
    group.blocking().barrier()?;
    Ok(order)
}

fn leaders_list(group: &Group, own: &[(String, Vec<usize>)]) -> Result<Vec<(String, Vec<usize>)>> {
    group.runtime().waiting().may_block()?;
    let encoded = rmp_serde::to_vec(own).map_err(|error| refuse(group, error.to_string()))?;
    let encoded = wait::block_on(group.broadcast_bytes(encoded, 0), Duration::ZERO)?;
    rmp_serde::from_slice(&encoded).map_err(|error| refuse(group, error.to_string()))
}

fn refuse(group: &Group, reason: String) -> Error {
    error::refused(group.job_rank(), "the list of variables", reason)
}

fn match_up(
    group: &Group,
    own: &[(String, Vec<usize>)],
    leaders: &[(String, Vec<usize>)],
) -> Result<Vec<usize>> {
    let mut unmatched = BTreeMap::new();
    for (index, (name, shape)) in own.iter().enumerate() {
        if unmatched.insert(name, (index, shape)).is_some() {
            return Err(refuse(group, format!("{name:?} is listed twice")));
        }
    }
    let differs = |name: &str, shapes: [Option<&Vec<usize>>; 2]| {
        let show = |shape: Option<_>| shape.map_or("none".to_owned(), |s| format!("{s:?}"));
        let sides = [(group.members()[0], show(shapes[0])), (group.job_rank(), show(shapes[1]))];
        error::mismatch(format!("variable {name:?}"), "shape", sides)
    };
    let order = leaders.iter().map(|(name, shape)| match unmatched.remove(name) {
        Some((index, own_shape)) if own_shape == shape => Ok(index),
        other => Err(differs(name, [Some(shape), other.map(|(_, shape)| shape)])),
    });
    let order = order.collect::<Result<_>>()?;
    unmatched
        .pop_first()
        .map_or(Ok(order), |(name, (_, shape))| Err(differs(name, [None, Some(shape)])))
}
