//! Small values that the ranks of a group compare or exchange.

use std::fmt;
use std::time::Duration;

use rankwise_engine::{error, wait};
use serde::Serialize;
use serde::de::DeserializeOwned;

use super::Group;
use crate::{Error, Result};

/// A group of the same ranks, whose calls are outside the order of the user's. It fails with `group`.
pub(crate) fn private_group(group: &Group, label: &str) -> Result<Group> {
    private_subgroup(group, 0, label)
}

/// A [`private_group`] of the ranks that give the same `color`.
pub(crate) fn private_subgroup(group: &Group, color: usize, label: &str) -> Result<Group> {
    let part = group.blocking().split(color as u64, 0)?.ok_or(Error::Closed)?;
    let group = part.built_on(group).named(label);
    group.set_label(label);
    Ok(group)
}

/// Runs `compare` on the value of rank 0. If it fails on one rank, it does on all.
pub(crate) fn compare_with_leader<T: DeserializeOwned, R>(
    group: &Group,
    own: Result<impl Serialize>,
    compare: impl FnOnce(T) -> Result<R>,
) -> Result<R> {
    let outcome = own.and_then(|own| {
        group.runtime().waiting().may_block()?;
        let encoded = rmp_serde::to_vec(&own).map_err(|error| refuse(group, error))?;
        let encoded = wait::block_on(group.broadcast_bytes(encoded, 0), Duration::ZERO)?;
        compare(rmp_serde::from_slice(&encoded).map_err(|error| refuse(group, error))?)
    });
    let outcome = outcome.inspect_err(|error| group.fail(error.clone()))?;
    group.blocking().barrier().map(|()| outcome)
}

pub(crate) fn refuse(group: &Group, reason: impl std::fmt::Display) -> Error {
    error::refused(group.job_rank(), "the list of variables", reason)
}

pub(crate) fn differs(
    group: &Group,
    what: &str,
    field: &str,
    [leaders, own]: [String; 2],
) -> Error {
    error::mismatch(what, field, [(group.members()[0], leaders), (group.job_rank(), own)])
}

/// Fails on all ranks unless they have the same text for `field`.
pub(crate) fn agree_on(group: &Group, what: &str, field: &str, own: Result<String>) -> Result<()> {
    agree_on_each(group, what, own.map(|own| vec![(field, own)]))
}

/// Fails on all ranks unless they have the same text for each field. The error names the first that differs.
pub(crate) fn agree_on_each(
    group: &Group,
    what: &str,
    own: Result<Vec<(&str, String)>>,
) -> Result<()> {
    compare_with_leader(group, own.clone(), |leaders: Vec<(String, String)>| {
        match leaders.into_iter().zip(own?).find(|((_, leaders), (_, own))| leaders != own) {
            Some(((_, leaders), (field, own))) => Err(differs(group, what, field, [leaders, own])),
            None => Ok(()),
        }
    })
}

/// All ranks' values, or else the first rank's error. A disk may be slow, so it has no deadline.
pub(crate) fn all_gather_object<T: Serialize + DeserializeOwned>(
    group: &Group,
    what: &str,
    own: Result<T>,
) -> Result<Vec<T>> {
    all_gather_in_time(&group.with_timeout(None), what, own)
}

/// Does as [`all_gather_object`] within the group's time-out.
pub(crate) fn all_gather_in_time<T: DeserializeOwned>(
    group: &Group,
    what: &str,
    own: Result<impl Serialize>,
) -> Result<Vec<T>> {
    let garbled =
        |cause: &dyn fmt::Display| error::system(format!("tell the ranks that {what}"), cause);
    let own = rmp_serde::to_vec(&own).map_err(|cause| garbled(&cause))?;
    let (group, mut lens) = (group.named(what), vec![0; group.size()]);
    group.blocking().all_gather(&[own.len() as u64], &mut lens)?;
    let lens = Vec::from_iter(lens.into_iter().map(|len| len as usize));
    let mut all = vec![0; lens.iter().sum()];
    group.blocking().all_gather_uneven(&own, &mut all, &lens)?;
    let mut rest = &all[..];
    let next = |len| {
        let bytes = rest.split_off(..len).unwrap_or_default();
        rmp_serde::from_slice::<Result<T>>(bytes).map_err(|cause| garbled(&cause))?
    };
    lens.into_iter().map(next).collect()
}
