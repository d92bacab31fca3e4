//! A row that is already tokenized, with its labels, masks and positions.

use serde::Deserialize;
use serde::de::DeserializeOwned;

use super::Row;
use super::fields::Fields;

type Result<T> = std::result::Result<T, String>;

/// One value of a mask.
#[derive(Clone, Copy, Deserialize)]
#[serde(try_from = "serde_json::Value")]
pub(super) struct Flag(pub(super) bool);

impl TryFrom<serde_json::Value> for Flag {
    type Error = String;

    fn try_from(value: serde_json::Value) -> Result<Self> {
        match value.as_bool().map(f64::from).or(value.as_f64()) {
            Some(0.0) => Ok(Self(false)),
            Some(1.0) => Ok(Self(true)),
            _ => Err(format!("it has {value}")),
        }
    }
}

const IDS: &str = "be a list of whole numbers";

fn beside_ids<T: DeserializeOwned>(
    fields: &Fields<'_>,
    (key, must): (&str, &str),
    len: usize,
) -> Result<Option<Vec<T>>> {
    match fields.get::<Vec<T>>(key, must)? {
        Some(list) if list.len() != len => {
            Err(format!("{key} must be a list as long as input_ids"))
        }
        list => Ok(list),
    }
}

/// Padding is left out. A token has a loss only if its label and every mask give it one.
pub(super) fn row(fields: &Fields<'_>) -> Result<Row> {
    let ids: Vec<i32> = fields.require("input_ids", IDS)?;
    let labels = beside_ids::<i32>(fields, ("labels", IDS), ids.len())?;
    let [attended, completion, replies] = ["attention_mask", "completion_mask", "assistant_masks"]
        .map(|key| beside_ids::<Flag>(fields, (key, "hold 0 and 1, or false and true"), ids.len()));
    let (attended, masks, positions) =
        (attended?, [completion?, replies?], positions(fields, ids.len())?);
    let (mut row, mut last_position) = (Row::default(), None);
    for (place, &id) in ids.iter().enumerate() {
        if attended.as_ref().is_some_and(|mask| !mask[place].0) {
            continue;
        }
        let label = labels.as_ref().map_or(id, |labels| labels[place]);
        if label != id && label != -100 {
            return Err("each of labels must be its input id or -100".to_owned());
        }
        let position = positions.as_ref().map(|all| u64::from(all[place]));
        let starts_again = match (std::mem::replace(&mut last_position, position), position) {
            (Some(_), Some(0)) => true,
            (Some(last), Some(next)) if next != last + 1 => {
                return Err("position_ids must rise by one or start again at 0".to_owned());
            }
            _ => false,
        };
        row.document_starts.extend(starts_again.then_some(row.tokens.len()));
        row.tokens
            .push(u32::try_from(id).map_err(|_| "input_ids must hold whole numbers from 0 up")?);
        row.is_target
            .push(label == id && !starts_again && masks.iter().flatten().all(|it| it[place].0));
    }
    Ok(row)
}

/// TRL's packing gives the documents' lengths in place of positions.
fn positions(fields: &Fields<'_>, len: usize) -> Result<Option<Vec<u32>>> {
    let given = beside_ids(fields, ("position_ids", IDS), len)?;
    match fields.get::<Vec<u32>>("seq_lengths", IDS)?.filter(|_| given.is_none()) {
        Some(lengths) if lengths.iter().map(|&it| it as usize).sum::<usize>() != len => {
            Err("seq_lengths must add up to the length of input_ids".to_owned())
        }
        Some(lengths) => Ok(Some(lengths.into_iter().flat_map(|len| 0..len).collect())),
        None => Ok(given),
    }
}
