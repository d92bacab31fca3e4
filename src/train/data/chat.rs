//! A conversation, with the replies that have a loss.

use std::collections::BTreeSet;
use std::ops::Range;

use minijinja::Value;

use super::message::{self, Message};
use super::{dropped, replies};
use crate::train::template::Template;

type Result<T> = std::result::Result<T, String>;

const MAX_MESSAGES: usize = 1000;

pub(super) struct Chat {
    messages: Vec<Message>,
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
        let tools = tools.filter(|it| it.as_str() != Some(""));
        let tools = tools.map(|it| message::objects(&it, "tools")).transpose()?;
        let tools = tools.filter(|all| !all.is_empty()).map(Value::from);
        Ok(Self { messages: all, replies, tools })
    }

    fn messages_for(&self, template: &Template) -> Vec<Value> {
        let takes_text = template.takes_arguments_as_text(self.tools.as_ref());
        let value = |it: &Message| {
            it.with_given_calls.clone().filter(|_| takes_text).unwrap_or(it.value.clone())
        };
        self.messages.iter().map(value).collect()
    }

    /// The text, and the bytes of each reply in it.
    pub(super) fn render(&self, template: &Template) -> Result<(String, Vec<Range<usize>>)> {
        replies::render(template, &self.messages_for(template), self.tools.as_ref(), &self.replies)
    }

    /// The kinds of its parts that are not in that text.
    pub(super) fn dropped_by(&self, template: &Template) -> BTreeSet<String> {
        dropped::kinds(template, &self.messages_for(template), self.tools.as_ref())
    }
}
