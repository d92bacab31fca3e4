//! A conversation, and where its replies are in the text that a chat template makes of it.

use std::ops::Range;

use minijinja::Value;
use minijinja::value::ValueKind;

use crate::train::template::Template;

type Result<T> = std::result::Result<T, String>;

/// Finding the replies renders the conversation twice for each.
const MAX_MESSAGES: usize = 1000;

pub(super) struct Chat {
    messages: Vec<Value>,
    /// The places of the assistant's messages that have a loss.
    replies: Vec<usize>,
    tools: Option<Value>,
}

fn items(list: &Value, name: &str) -> Result<Vec<Value>> {
    let all = list.try_iter().ok().filter(|_| list.kind() == ValueKind::Seq).map(Vec::from_iter);
    let objects = all.filter(|all| all.iter().all(|it| it.kind() == ValueKind::Map));
    objects.ok_or_else(|| format!("{name} must be a list of objects"))
}

/// As in `transformers`, a key whose value is null is left out, and thoughts go by two names.
fn message(given: &Value) -> Result<Value> {
    let field =
        |key: &str| given.get_attr(key).ok().filter(|it| !it.is_none() && !it.is_undefined());
    let has_content = match (field("role").as_ref().and_then(Value::as_str), field("content")) {
        (None, _) => false,
        (Some(role), Some(content)) => {
            content.as_str().is_some() || ["tool", "ipython"].contains(&role)
        }
        (Some(_), None) => field("tool_calls").is_some(),
    };
    if !has_content {
        return Err("each message needs a role and a content that are strings".to_owned());
    }
    // A template would print such a role, but its message would have no loss.
    let role = field("role").map(|it| it.to_string()).unwrap_or_default();
    let is_misspelt = |known: &&str| role != *known && role.trim().eq_ignore_ascii_case(known);
    if let Some(known) = ["system", "user", "assistant", "tool"].into_iter().find(is_misspelt) {
        return Err(format!("the role {role:?} must be written {known:?}"));
    }
    let keys = given.try_iter().into_iter().flatten();
    let mut pairs =
        Vec::from_iter(keys.filter_map(|key| field(key.as_str()?).map(|value| (key, value))));
    if let Some(thoughts) =
        ["reasoning_content", "thinking", "reasoning"].into_iter().find_map(field)
    {
        let absent =
            ["thinking", "reasoning_content"].into_iter().filter(|key| field(key).is_none());
        pairs.extend(absent.map(|key| (key.into(), thoughts.clone())));
    }
    Ok(Value::from_pairs(pairs))
}

fn list(messages: &Value) -> Result<Vec<Value>> {
    items(messages, "messages")?.iter().map(message).collect()
}

impl Chat {
    /// No message of the `prompt` has a loss.
    pub(super) fn new(prompt: Option<&Value>, rest: &Value, tools: Option<Value>) -> Result<Self> {
        let mut messages = prompt.map_or(Ok(Vec::new()), list)?;
        let first = messages.len().max(1);
        messages.extend(list(rest)?);
        if messages.len() > MAX_MESSAGES {
            return Err(format!("a conversation may have at most {MAX_MESSAGES} messages"));
        }
        let is_reply = |&place: &usize| {
            messages[place].get_attr("role").is_ok_and(|it| it.as_str() == Some("assistant"))
        };
        let replies = Vec::from_iter((first..messages.len()).filter(is_reply));
        if replies.is_empty() {
            return Err("the conversation has no reply with the role \"assistant\"".to_owned());
        }
        // Data sets often store them as JSON within a string.
        let tools =
            tools.map(|it| it.as_str().and_then(|it| serde_json::from_str(it).ok()).unwrap_or(it));
        tools.iter().try_for_each(|tools| items(tools, "tools").map(drop))?;
        Ok(Self { messages, replies, tools })
    }

    /// The text, and the bytes of each reply: from the end of the prompt that asks for it to the end of
    /// its turn.
    pub(super) fn render(&self, template: &Template) -> Result<(String, Vec<Range<usize>>)> {
        let render =
            |count, asks| template.render(&self.messages[..count], self.tools.as_ref(), asks);
        let (text, mut spans) = (render(self.messages.len(), false)?, Vec::new());
        for &place in &self.replies {
            let (asked, upto) = (render(place, true)?, render(place + 1, false)?);
            let starts = match [&text, &upto].map(|it| it.starts_with(&asked)) {
                [true, true] => Some([asked.len(); 2]),
                // Some templates drop the thoughts of a turn once others follow. Then its header shows it.
                _ => after_header(
                    [&text, &upto],
                    &asked[common_len(&asked, &render(place, false)?)..],
                ),
            };
            let span = starts.and_then(|[start, own]| {
                Some(start..start + end_within(&text[start..], &upto[own..])?)
            });
            let unclear =
                || format!("the chat template does not show where message {} is", place + 1);
            spans.push(span.ok_or_else(unclear)?);
        }
        Ok((text, spans))
    }
}

fn common_len(one: &str, other: &str) -> usize {
    one.floor_char_boundary(one.bytes().zip(other.bytes()).take_while(|(a, b)| a == b).count())
}

/// Where the last reply of `upto` starts in `text`, and in `upto`. Its header is as much of the `prompt`
/// as is there, since that may end in what a finished turn lacks, such as the start of a thought.
fn after_header([text, upto]: [&str; 2], prompt: &str) -> Option<[usize; 2]> {
    let mut starts = prompt.char_indices().map(|(at, last)| &prompt[..at + last.len_utf8()]).rev();
    let header = starts.find(|start| upto.contains(start))?;
    let (earlier, (own, _)) = upto.match_indices(header).enumerate().last()?;
    Some([text.match_indices(header).nth(earlier)?.0, own].map(|it| it + header.len()))
}

/// Where a turn ends in `text`, which starts with it, or with what is left of it without its thoughts.
fn end_within(text: &str, turn: &str) -> Option<usize> {
    let mut ends = turn.char_indices().map(|(start, _)| &turn[start..]);
    ends.find(|end| text.starts_with(end)).filter(|end| !end.trim().is_empty()).map(str::len)
}
