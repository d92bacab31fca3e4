//! Which parameters `train.freeze` names.

use std::collections::BTreeSet;

use super::architecture::{EMBEDDING, HEAD};
use crate::params::strategy::matches;
use crate::sync::Variable;
use crate::train::{Error, Result};

/// Whether `pattern` matches some whole parts of the dotted `name`, as `layers.1` does in `model.layers.1.mlp`.
pub(crate) fn is_named_by(pattern: &str, name: &str) -> bool {
    matches(&format!("*.{}.*", pattern.trim_matches('.')), &format!(".{name}."))
}

/// A tied embedding also goes by the output layer's name.
pub(crate) fn frozen(
    patterns: &[String],
    variables: &[Variable],
    is_tied: bool,
) -> Result<BTreeSet<String>> {
    let mut frozen = BTreeSet::new();
    for pattern in patterns {
        let is_named = |name: &&String| {
            is_named_by(pattern, name)
                || is_tied && *name == EMBEDDING && is_named_by(pattern, HEAD)
        };
        let named = Vec::from_iter(variables.iter().map(|it| &it.name).filter(is_named).cloned());
        if named.is_empty() {
            let problem = format!(
                "{pattern:?} names no parameter; give a part of a name, such as \"embed_tokens\", \"layers.0\" or \
                 \"*norm\""
            );
            return Err(Error::setting("train.freeze", problem));
        }
        frozen.extend(named);
    }
    match variables.iter().all(|it| it.is_frozen || frozen.contains(&it.name)) {
        true => Err(Error::setting("train.freeze", "it leaves nothing to train")),
        false => Ok(frozen),
    }
}
