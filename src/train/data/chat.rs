//! A conversation, and where its replies are in the text that a chat template makes of it.

use std::ops::Range;

use minijinja::Value;

use super::message::{self, Message};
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

impl Chat {
    /// No message of the `prompt` has a loss.
    pub(super) fn new(
        prompt: Vec<Message>,
        rest: Vec<Message>,
        tools: Option<Value>,
    ) -> Result<Self> {
        let first = prompt.len().max(1);
        let all = Vec::from_iter(prompt.into_iter().chain(rest));
        if all.len() > MAX_MESSAGES {
            return Err(format!("a conversation may have at most {MAX_MESSAGES} messages"));
        }
        let mut replies =
            Vec::from_iter((first..all.len()).filter(|&it| all[it].role == "assistant"));
        if replies.is_empty() {
            return Err("the conversation has no reply with the role \"assistant\"".to_owned());
        }
        replies.retain(|&it| all[it].has_loss);
        let tools = tools.filter(|it| it.as_str() != Some("")).map(message::unquoted);
        tools.iter().try_for_each(|tools| message::objects(tools, "tools").map(drop))?;
        Ok(Self { messages: all.into_iter().map(|it| it.value).collect(), replies, tools })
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
