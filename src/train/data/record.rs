//! One line of a JSON Lines file, and its tokens.

use std::ops::Range;

use minijinja::Value;

use super::chat::Chat;
use super::fields::{Columns, Fields};
use super::message::Message;
use super::{Row, Source, ids};
use crate::config::ROW_KEYS;
use crate::train::tokenizer::{Start, Tokenizer};

type Result<T> = std::result::Result<T, String>;

pub(super) enum Record {
    /// A document.
    Text(String),
    Ids(Row),
    Chat(Chat),
    /// A prompt and its completion.
    Completion([String; 2]),
}

/// The keys that a kind of record needs, and what reads it.
type Form = (&'static [&'static str], fn(&Fields<'_>) -> Result<Record>);

/// A line that has several is read by the first in this list, unless `data.columns` names a key of another.
const FORMS: [Form; 6] = [
    (&["input_ids"], |fields| ids::row(fields).map(Record::Ids)),
    (&["messages"], |fields| conversation(fields, "messages")),
    (&["prompt", "completion"], completion),
    (&["text"], |fields| fields.require("text", STRING).map(Record::Text)),
    (&["conversations"], |fields| conversation(fields, "conversations")),
    (&["instruction", "output"], alpaca),
];
/// The keys that show a row to be meant for preference training, or not to be learnt.
const PREFERENCE_KEYS: [&str; 5] = ["chosen", "rejected", "label", "kto_tag", "weight"];
const STRING: &str = "be a string";
const JSON: &str = "be plain JSON";

fn chat(fields: &Fields<'_>, mut prompt: Vec<Message>, rest: Vec<Message>) -> Result<Record> {
    let has_system = prompt.iter().chain(&rest).next().is_some_and(|it| it.role == "system");
    let system = fields.get::<String>("system", STRING)?.filter(|it| !it.is_empty() && !has_system);
    prompt.splice(..0, system.map(|it| Message::new("system", &it)));
    Chat::new(prompt, rest, fields.get("tools", JSON)?).map(Record::Chat)
}

fn conversation(fields: &Fields<'_>, key: &str) -> Result<Record> {
    chat(fields, Vec::new(), Message::list(&fields.require(key, JSON)?)?)
}

fn completion(fields: &Fields<'_>) -> Result<Record> {
    let [prompt, reply]: [Value; 2] =
        [fields.require("prompt", JSON)?, fields.require("completion", JSON)?];
    match [&prompt, &reply].map(Value::as_str) {
        [Some(prompt), Some(reply)] => Ok(Record::Completion([prompt, reply].map(str::to_owned))),
        [None, None] => chat(fields, Message::list(&prompt)?, Message::list(&reply)?),
        _ => {
            Err("prompt and completion must both be strings, or both lists of messages".to_owned())
        }
    }
}

fn alpaca(fields: &Fields<'_>) -> Result<Record> {
    let parts =
        [fields.require("instruction", STRING)?, fields.get("input", STRING)?.unwrap_or_default()];
    let ask = Vec::from_iter(parts.into_iter().filter(|it: &String| !it.is_empty())).join("\n\n");
    let mut turns: Vec<[String; 2]> =
        fields.get("history", "be a list of pairs of strings")?.unwrap_or_default();
    turns.push([ask, fields.require("output", STRING)?]);
    let messages = turns
        .iter()
        .flat_map(|[ask, reply]| [Message::new("user", ask), Message::new("assistant", reply)]);
    chat(fields, Vec::new(), messages.collect())
}

/// Refuses a row that is meant for preference training, since the model would learn what it should avoid.
fn check_supervised(fields: &Fields<'_>, is_text: bool) -> Result<()> {
    // Some data sets repeat the chosen conversation as `messages`, for supervised training.
    if fields.has("chosen")
        && fields.has("rejected")
        && fields.raw("chosen")? != fields.raw("messages")?
    {
        return Err("it is a preference pair, with chosen and rejected; to train on the chosen alone, name it \
                    in data.columns"
            .to_owned());
    }
    // A text's label is its class.
    let keys = ["weight", "label", "kto_tag"].into_iter().take(if is_text { 1 } else { 3 });
    for key in keys {
        if let Some(value @ ("false" | "0" | "0.0")) = fields.raw_in_any_case(key) {
            return Err(format!(
                "\"{key}\": {value} marks a row as one not to learn, and training would teach it; remove such rows"
            ));
        }
    }
    Ok(())
}

fn form(fields: &Fields<'_>, columns: &Columns) -> Result<&'static Form> {
    let present = FORMS.iter().filter(|(keys, _)| keys.iter().all(|key| fields.has(key)));
    let form = present.min_by_key(|(keys, _)| !keys.iter().any(|&key| columns.contains_key(key)));
    form.ok_or_else(|| {
        format!(
            "the row needs text, messages, conversations, prompt and completion, instruction and output, or \
             input_ids, and it has {}; data.columns maps other names",
            fields.keys()
        )
    })
}

/// Refuses a table whose columns have these names, if no row can be made of them.
pub(super) fn check_names(names: &[&str], columns: &Columns) -> Result<()> {
    let line = serde_json::Value::from_iter(names.iter().map(|&name| (name, 1))).to_string();
    let fields = Fields::parse(&line, columns)?;
    form(&fields, columns)
        .map(drop)
        .or_else(|cause| check_supervised(&fields, false).and(Err(cause)))
}

/// Whether the line has the keys of any kind of row.
pub(super) fn has_form(line: &str, columns: &Columns) -> bool {
    Fields::parse(line, columns)
        .is_ok_and(|fields| form(&fields, columns).is_ok() || fields.has("chosen"))
}

/// If a line is read as `text` for want of a choice: the key of the chat that it also has.
pub(super) fn chat_beside_text(line: &str, columns: &Columns) -> Option<&'static str> {
    let fields = Fields::parse(line, columns).ok().filter(|_| !columns.contains_key("text"))?;
    FORMS
        .iter()
        .find(|(keys, _)| keys != &["text"] && keys.iter().all(|key| fields.has(key)))
        .map(|it| it.0[0])
}

/// If a column is one that we read, in any letter case: its name as it must be written, and our key for it.
pub(super) fn known_name<'a>(given: &str, columns: &'a Columns) -> Option<(&'a str, &'a str)> {
    let mapped = columns.iter().map(|(key, name)| (name.as_str(), key.as_str()));
    let own = ROW_KEYS.split(' ').chain(PREFERENCE_KEYS).map(|key| (key, key));
    mapped.chain(own).find(|(name, _)| name.to_lowercase() == given.to_lowercase())
}

impl Record {
    /// A blank line has none.
    pub(super) fn parse(line: &str, columns: &Columns) -> Result<Option<Self>> {
        if line.trim().is_empty() {
            return Ok(None);
        }
        let fields = Fields::parse(line, columns)?;
        let form = form(&fields, columns);
        check_supervised(&fields, form.as_ref().is_ok_and(|(keys, _)| keys == &["text"]))?;
        form?.1(&fields).map(Some)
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

    pub(super) fn row(self, source: &Source, seq_len: usize) -> Result<Row> {
        let mut row = match self {
            Self::Text(text) => Row::of_targets(encode(source, &text, [true; 2])?),
            Self::Ids(row) => row,
            Self::Chat(chat) => {
                let (text, replies) = chat.render(tokenizer(source)?.template()?)?;
                with_replies(source, (&text, Start::Chat), &replies, seq_len)?
            }
            Self::Completion(parts) => {
                let (text, reply) = (parts.concat(), parts[0].len()..usize::MAX);
                let mut row = with_replies(source, (&text, Start::Document), &[reply], seq_len)?;
                end_text(source, &mut row.tokens);
                row.is_target.resize(row.tokens.len(), true);
                row
            }
        };
        check_tokens(source, &row.tokens)?;
        row.is_cut = row.tokens.len() > seq_len;
        row.tokens.truncate(seq_len);
        row.is_target.truncate(seq_len);
        row.tokens.shrink_to_fit();
        row.is_target.shrink_to_fit();
        row.document_starts.retain(|&start| start < seq_len);
        Ok(row)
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
    let start = if starts { Start::Document } else { Start::Nothing };
    let mut tokens = tokenizer(source)?.encode(text, start).map_err(|error| error.to_string())?;
    if ends {
        end_text(source, &mut tokens);
    }
    check_tokens(source, &tokens).map(|()| tokens)
}

/// A token is a target if any of it lies in one of these ranges of bytes, which are in order. Of a long text
/// it gives more than `seq_len` tokens, but not all.
fn with_replies(
    source: &Source,
    (text, start): (&str, Start),
    replies: &[Range<usize>],
    seq_len: usize,
) -> Result<Row> {
    let (tokens, places) =
        tokenizer(source)?.locate(text, start, seq_len + 1).map_err(|error| error.to_string())?;
    let is_target = |place: &Range<usize>| {
        let next = replies.get(replies.partition_point(|it| it.end <= place.start));
        next.is_some_and(|it| it.start < place.end)
    };
    Ok(Row { tokens, is_target: places.iter().map(is_target).collect(), ..Row::default() })
}
