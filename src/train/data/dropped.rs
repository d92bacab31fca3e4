//! The parts of a conversation that a chat template leaves out.

use std::collections::BTreeSet;

use minijinja::Value;

use super::message::{THOUGHT_KEYS, field, replaced};
use crate::train::template::Template;

/// A character for private use, which stands on both sides of a part's number.
const MARK: char = '\u{f8f0}';
const THOUGHTS: &str = "the thoughts of a reply";

/// What each number stands for.
#[derive(Default)]
struct Parts(Vec<String>);

impl Parts {
    fn mark(&mut self, name: &str) -> String {
        self.0.push(name.to_owned());
        format!("{MARK}{}{MARK}", self.0.len() - 1)
    }

    fn message(&mut self, message: &Value) -> Value {
        let text_at = |key| {
            field(message, key).filter(|it| it.as_str().is_some_and(|it| !it.trim().is_empty()))
        };
        let mut marked = message.clone();
        if let Some(content) = text_at("content").map(|it| it.to_string()) {
            let role = field(message, "role").unwrap_or_default();
            let (mut text, answer) = match content.split_once("</think>") {
                Some((thoughts, answer))
                    if !thoughts.replacen("<think>", "", 1).trim().is_empty() =>
                {
                    (format!("{thoughts}{}</think>{answer}", self.mark(THOUGHTS)), answer)
                }
                _ => (content.clone(), content.as_str()),
            };
            if !answer.trim().is_empty() {
                text += &self.mark(&format!("the text of a message with the role {role}"));
            }
            marked = replaced(&marked, "content", |_| text.as_str().into());
        }
        if THOUGHT_KEYS.into_iter().any(|key| text_at(key).is_some()) {
            let mark = self.mark(THOUGHTS);
            marked = THOUGHT_KEYS.into_iter().fold(marked, |it, key| appended(&it, key, &mark));
        }
        match field(message, "tool_calls").map(|calls| self.functions(&calls, "a tool call")) {
            Some(calls) => replaced(&marked, "tool_calls", |_| calls.clone()),
            None => marked,
        }
    }

    /// Tools and calls have their name in a `function`, or beside their other keys.
    fn functions(&mut self, list: &Value, name: &str) -> Value {
        let all = list.try_iter().into_iter().flatten().map(|it| match field(&it, "function") {
            Some(function) if field(&function, "name").is_some() => {
                let function = appended(&function, "name", &self.mark(name));
                replaced(&it, "function", |_| function.clone())
            }
            _ if field(&it, "name").is_some() => appended(&it, "name", &self.mark(name)),
            _ => it,
        });
        Value::from_iter(all)
    }
}

fn appended(object: &Value, key: &str, mark: &str) -> Value {
    replaced(object, key, |text| format!("{text}{mark}").into())
}

/// Their kinds, in words. Templates trim and escape text, so each part is given a number to look for.
pub(super) fn kinds(
    template: &Template,
    messages: &[Value],
    tools: Option<&Value>,
) -> BTreeSet<String> {
    let mut parts = Parts::default();
    let messages = Vec::from_iter(messages.iter().map(|it| parts.message(it)));
    let tools = tools.map(|it| parts.functions(it, "the description of a tool"));
    // A template may refuse the changed names, which says nothing about the conversation itself.
    let Ok(text) = template.render(&messages, tools.as_ref(), false) else {
        return BTreeSet::new();
    };
    let shown = BTreeSet::from_iter(text.split(MARK).filter_map(|it| it.parse::<usize>().ok()));
    let all = parts.0.into_iter().enumerate();
    all.filter(|(number, _)| !shown.contains(number)).map(|(_, name)| name).collect()
}
