//! Checks that all ranks have the same variables, strategy and optimizer.

use std::collections::BTreeMap;

use rankwise_engine::call::digest;
use rankwise_engine::error;

use super::plan::{Method, Piece, Plan};
use super::{Strategy, Variable};
use crate::config::OptimizerConfig;
use crate::group::agreement::{compare_with_leader, differs, refuse};
use crate::{CollectiveCommunication, Config, Error, Group, Result};

/// The indices of `variables` in the order in which rank 0 lists them. It fails on all ranks
/// unless they have the same names and shapes.
pub(super) fn common_order(group: &Group, variables: &[Variable]) -> Result<Vec<usize>> {
    compare_with_leader(group, Ok(variables), |leaders: Vec<Variable>| {
        let mut unmatched = BTreeMap::new();
        for (index, variable) in variables.iter().enumerate() {
            if unmatched.insert(&variable.name, (index, variable)).is_some() {
                return Err(refuse(group, format!("{:?} is listed twice", variable.name)));
            }
        }
        let show = |variable: Option<&Variable>| match variable {
            Some(variable @ Variable { shape, is_sparse, is_frozen, .. }) => {
                let mark = |is_so: &bool, word| if *is_so { word } else { "" };
                let from =
                    variable.slice().map(|it| format!(" from {}", it.start)).unwrap_or_default();
                format!(
                    "{shape:?}{from}{}{}",
                    mark(is_sparse, ", sparse"),
                    mark(is_frozen, ", frozen")
                )
            }
            None => "none".to_owned(),
        };
        let mismatch = |name: &str, sides: [Option<&Variable>; 2]| {
            differs(group, &format!("variable {name:?}"), "shape", sides.map(show))
        };
        let order = leaders.iter().map(|leader| match unmatched.remove(&leader.name) {
            Some((index, own)) if own == leader => Ok(index),
            other => Err(mismatch(&leader.name, [Some(leader), other.map(|(_, own)| own)])),
        });
        let order = order.collect::<Result<_>>()?;
        unmatched
            .pop_first()
            .map_or(Ok(order), |(name, (_, own))| Err(mismatch(name, [None, Some(own)])))
    })
}

/// The plan that all ranks have. Its pieces are in the reverse of rank 0's order, in which a
/// backward pass reaches them. `optimizer` is text that must be equal too.
pub(crate) fn common_plan(
    group: &Group,
    strategy: &Strategy,
    variables: &[Variable],
    optimizer: Result<String>,
) -> Result<Plan> {
    let order = common_order(group, variables)?.into_iter().rev().collect();
    let own = Plan::new(strategy, variables, order, group.size()).and_then(|plan| {
        plan.pieces.iter().try_for_each(|piece| check_spec(group, &plan, piece))?;
        let ways = Vec::from_iter(plan.order.iter().map(|&variable| describe(&plan, variable)));
        Ok((plan, (optimizer?, ways)))
    });
    let summary = own.as_ref().map(|(_, summary)| summary.clone()).map_err(Error::clone);
    compare_with_leader(group, summary, |(leaders_optimizer, leaders): (String, Vec<String>)| {
        let (plan, (optimizer, ways)) = own?;
        if optimizer != leaders_optimizer {
            return Err(differs(
                group,
                "their replicas",
                "optimizer",
                [leaders_optimizer, optimizer],
            ));
        }
        let mut pairs = plan.order.iter().zip(leaders.into_iter().zip(ways));
        let Some((&index, sides)) = pairs.find(|(_, (leaders, own))| leaders != own) else {
            return Ok(plan);
        };
        let variable = format!("variable {:?}", variables[index].name);
        Err(differs(group, &variable, "strategy", sides.into()))
    })
}

fn check_spec(group: &Group, plan: &Plan, piece: &Piece) -> Result<()> {
    let is_ring =
        matches!(&piece.method, Method::Reduced(it) if it.spec == CollectiveCommunication::RING);
    if is_ring && group.config().reproducible {
        let problem = "a ring has its own order, which collective.reproducible rules out";
        return Err(error::variable(&plan.variables[piece.variable].name, problem));
    }
    Ok(())
}

fn describe(plan: &Plan, variable: usize) -> String {
    match &plan.pieces[plan.spans[variable].clone()] {
        [whole] => whole.method.to_string(),
        pieces => {
            let all =
                Vec::from_iter(pieces.iter().map(|it| format!("{:?}", (&it.cut, &it.method))));
            format!("parts with the digest {:016x}", digest(&all))
        }
    }
}

/// The settings that a step uses.
pub(super) fn describe_optimizer(optimizer: &OptimizerConfig) -> Result<String> {
    Config { optimizer: optimizer.clone(), ..Config::default() }.validate()?;
    let OptimizerConfig { weight_decay, clip_norm, .. } = optimizer;
    Ok(format!(
        "{:?} with weight_decay {weight_decay} and clip_norm {clip_norm}",
        optimizer.method()
    ))
}
