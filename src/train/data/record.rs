//! One line of a JSON Lines file, and its tokens.

use std::ops::Range;

use minijinja::Value as Ordered;
use serde::Deserialize;
use serde_json::Value;

use super::chat::Chat;
use super::{Row, Source};
use crate::train::tokenizer::Tokenizer;

type Result<T> = std::result::Result<T, String>;

pub(super) enum Record {
    /// A document.
    Text(String),
    Ids(Row),
    Chat(Chat),
    /// A prompt and its completion.
    Completion([String; 2]),
}

/// A null counts as absent. What a template sees keeps the order of its keys.
#[derive(Deserialize)]
struct Fields {
    input_ids: Option<Value>,
    labels: Option<Value>,
    attention_mask: Option<Value>,
    messages: Option<Ordered>,
    tools: Option<Ordered>,
    prompt: Option<Ordered>,
    completion: Option<Ordered>,
    text: Option<Value>,
}

impl Record {
    /// A blank line has none.
    pub(super) fn parse(line: &str) -> Result<Option<Self>> {
        match line.trim_start().chars().next() {
            None => return Ok(None),
            Some('{') => {}
            Some(_) => return Err("it is not a JSON object; each line must be one".to_owned()),
        }
        let fields: Fields = serde_json::from_str(line).map_err(|error| {
            let message = error.to_string();
            let cause = message.split(" at line ").next().unwrap_or_default().chars().take(100);
            format!(
                "it is not a JSON object: {} at column {}; each line must be a whole one",
                String::from_iter(cause),
                error.column()
            )
        })?;
        Ok(Some(match fields {
            Fields { input_ids: Some(ids), labels, attention_mask, .. } => {
                Self::Ids(ids_row(&ids, labels.as_ref(), attention_mask.as_ref())?)
            }
            Fields { messages: Some(messages), tools, .. } => {
                Self::Chat(Chat::new(None, &messages, tools)?)
            }
            Fields { prompt: Some(prompt), completion: Some(reply), tools, .. } => {
                match [&prompt, &reply].map(Ordered::as_str) {
                    [Some(prompt), Some(reply)] => {
                        Self::Completion([prompt, reply].map(str::to_owned))
                    }
                    [None, None] => Self::Chat(Chat::new(Some(&prompt), &reply, tools)?),
                    _ => {
                        return Err(
                            "prompt and completion must both be strings, or both lists of messages"
                                .to_owned(),
                        );
                    }
                }
            }
            Fields { text: Some(Value::String(text)), .. } => Self::Text(text),
            Fields { text: Some(_), .. } => return Err("text must be a string".to_owned()),
            _ => {
                return Err(
                    "the row needs text, messages, prompt and completion, or input_ids".to_owned()
                );
            }
        }))
    }

    /// All that can be checked without the time that tokenizing takes.
    pub(super) fn check(&self, source: &Source) -> Result<()> {
        let tokenizer = tokenizer(source)?;
        if let Self::Chat(chat) = self {
            chat.render(tokenizer.template()?).map(drop)
        } else {
            Ok(())
        }
    }

    pub(super) fn row(&self, source: &Source, seq_len: usize) -> Result<Row> {
        let mut row = match self {
            Self::Text(text) => Row::of_targets(encode(source, text, [true; 2])?),
            Self::Ids(row) => row.clone(),
            Self::Chat(chat) => {
                let (text, replies) = chat.render(tokenizer(source)?.template()?)?;
                // The template has written the tokens that belong at the start.
                with_replies(source, &text, false, &replies)?
            }
            Self::Completion(parts) => {
                let (text, reply) = (parts.concat(), parts[0].len()..usize::MAX);
                let mut row = with_replies(source, &text, true, &[reply])?;
                end_text(source, &mut row.tokens);
                row.is_target.resize(row.tokens.len(), true);
                row
            }
        };
        check_tokens(source, &row.tokens)?;
        row.is_cut = row.tokens.len() > seq_len;
        row.tokens.truncate(seq_len);
        row.is_target.truncate(seq_len);
        Ok(row)
    }
}

/// Padding is left out, and a label of -100 has no loss.
fn ids_row(ids: &Value, labels: Option<&Value>, mask: Option<&Value>) -> Result<Row> {
    let ids = ids.as_array().ok_or("input_ids must be a list")?;
    let [labels, mask] = [("labels", labels), ("attention_mask", mask)].map(|(name, list)| {
        let fitting = list.map(|it| it.as_array().filter(|it| it.len() == ids.len()));
        fitting
            .map(|it| it.ok_or(format!("{name} must be a list as long as input_ids")))
            .transpose()
    });
    let (labels, mask, mut row) = (labels?, mask?, Row::default());
    for (place, id) in ids.iter().enumerate() {
        if !mask.map_or(Ok(true), |mask| is_attended(&mask[place]))? {
            continue;
        }
        let token = id.as_u64().and_then(|id| u32::try_from(id).ok());
        row.tokens.push(token.ok_or("input_ids must hold whole numbers from 0 up")?);
        let label = labels.map_or(id, |labels| &labels[place]);
        if label != id && *label != -100 {
            return Err("each of labels must be its input id or -100".to_owned());
        }
        row.is_target.push(label == id);
    }
    Ok(row)
}

fn is_attended(mark: &Value) -> Result<bool> {
    match mark.as_bool().map(f64::from).or(mark.as_f64()) {
        Some(0.0) => Ok(false),
        Some(1.0) => Ok(true),
        _ => Err("attention_mask must hold 0 and 1, or false and true".to_owned()),
    }
}

pub(super) fn tokenizer(source: &Source) -> Result<&Tokenizer> {
    let missing =
        || "text needs a tokenizer, and the model has none; set model.tokenizer".to_owned();
    source.tokenizer.as_ref().ok_or_else(missing)
}

fn check_tokens(source: &Source, tokens: &[u32]) -> Result<()> {
    let vocabulary = source.architecture.vocabulary;
    let unknown = tokens.iter().find(|&&id| id as usize >= vocabulary);
    unknown.map_or(Ok(()), |id| {
        Err(format!("token {id} is not in the model's vocabulary of {vocabulary}"))
    })
}

fn end_text(source: &Source, tokens: &mut Vec<u32>) {
    tokens.extend(source.architecture.end_of_text.filter(|end| tokens.last() != Some(end)));
}

/// The tokens of a document, or of a piece of one that may have its start or its end.
pub(super) fn encode(source: &Source, text: &str, [starts, ends]: [bool; 2]) -> Result<Vec<u32>> {
    if starts && ends && text.trim().is_empty() {
        return Ok(Vec::new());
    }
    let mut tokens = tokenizer(source)?.encode(text, starts).map_err(|error| error.to_string())?;
    if ends {
        end_text(source, &mut tokens);
    }
    check_tokens(source, &tokens).map(|()| tokens)
}

/// A token is a target if any of it lies in one of these ranges of bytes.
fn with_replies(
    source: &Source,
    text: &str,
    starts: bool,
    replies: &[Range<usize>],
) -> Result<Row> {
    let (tokens, places) =
        tokenizer(source)?.locate(text, starts).map_err(|error| error.to_string())?;
    let is_target = |place: &Range<usize>| {
        replies.iter().any(|it| it.start < place.end && place.start < it.end)
    };
    Ok(Row { tokens, is_target: places.iter().map(is_target).collect(), is_cut: false })
}
