//! A tokenizer's chat templates, rendered as `transformers` renders them.

mod jinja;

use std::path::Path;

use jinja::Jinja;
use minijinja::Value;
use serde_json::{Map, Value as Json, json};

use super::source::{TOKENIZER_COMPANIONS, TOOL_USE_FILE, read_json};
use crate::config::read_at_most;

/// The contents of a conversation that shows how a template ends a turn.
const PROBE: [(&str, &str); 3] = [("user", "Q1"), ("assistant", "Zq7"), ("user", "Q2")];

pub(super) struct Template {
    default: Variant,
    /// For conversations that have tools. Only they are told what is wrong with it.
    tool_use: Option<Result<Variant, String>>,
    /// Checkpoints hold it, so it stays that of the default template.
    pub(super) digest: u32,
    pub(super) tool_use_digest: Option<u32>,
}

struct Variant {
    jinja: Jinja,
    /// Such as `bos_token`, with their text.
    special_tokens: Vec<(String, String)>,
    /// The header of a reply, if the template ends in it even when none is asked for.
    unasked_header: Option<String>,
    /// The added token that ends a reply.
    end_of_turn: Option<String>,
    /// What follows the end of a turn only if that is the last, as the end-of-text token does in Phi-3's.
    closing: Option<String>,
    /// Whether it prints a call's arguments as they are, and so needs them as JSON within a string.
    takes_arguments_as_text: bool,
}

impl Template {
    /// From the files beside a tokenizer, which has these `added` tokens.
    pub(super) fn open(folder: &Path, added: &[&str]) -> Result<Self, String> {
        let existing = |name| Some(folder.join(name)).filter(|it| it.exists());
        let [config, tokens, file, ..] = TOKENIZER_COMPANIONS.map(existing);
        let mut keys = Map::new();
        for path in [tokens, config].into_iter().flatten() {
            keys.extend(read_json::<Map<_, _>>(&path).map_err(|error| error.to_string())?);
        }
        let text_of = |name: &str, file: Option<&Path>| match (file, keys.get("chat_template")) {
            (Some(path), _) => {
                let text = String::from_utf8(read_at_most(path, 1 << 20)?);
                text.map(Some).map_err(|_| format!("{} is not UTF-8", path.display()))
            }
            (_, Some(Json::Array(named))) => {
                let found = named.iter().find(|it| it["name"] == name);
                Ok(found.and_then(|it| it["template"].as_str()).map(str::to_owned))
            }
            (_, Some(Json::Object(named))) => {
                Ok(named.get(name).and_then(Json::as_str).map(str::to_owned))
            }
            (_, given) => {
                Ok(given.and_then(Json::as_str).filter(|_| name == "default").map(str::to_owned))
            }
        };
        let default = text_of("default", file.as_deref())?.ok_or_else(Self::missing)?;
        let tool_use = text_of("tool_use", existing(TOOL_USE_FILE).as_deref())?;
        let special = |(key, token): (&String, &Json)| {
            let text = token
                .get("content")
                .unwrap_or(token)
                .as_str()
                .filter(|_| key.ends_with("_token"))?;
            Some((key.clone(), text.to_owned()))
        };
        let special_tokens = Vec::from_iter(keys.iter().filter_map(special));
        let no_tools = Value::from(Vec::<Value>::new());
        Ok(Self {
            digest: crc32fast::hash(
                &serde_json::to_vec(&(&default, &special_tokens)).unwrap_or_default(),
            ),
            tool_use_digest: tool_use.as_ref().map(|text| crc32fast::hash(text.as_bytes())),
            default: Variant::new(&default, &special_tokens, added, None)?,
            tool_use: tool_use
                .map(|text| Variant::new(&text, &special_tokens, added, Some(&no_tools))),
        })
    }

    pub(super) fn missing() -> String {
        "messages need a chat template, and the tokenizer has none; choose an instruct model, or set \
         model.tokenizer to the tokenizer.json of one"
            .to_owned()
    }

    /// The added token that ends a reply, if one does.
    pub(super) fn end_of_turn(&self) -> Option<&str> {
        self.default.end_of_turn.as_deref()
    }

    /// The text ends in the prompt for a reply only if it `asks`.
    pub(super) fn render(
        &self,
        messages: &[Value],
        tools: Option<&Value>,
        asks: bool,
    ) -> Result<String, String> {
        self.variant(tools)?.render(messages, tools, asks)
    }

    fn variant(&self, tools: Option<&Value>) -> Result<&Variant, &String> {
        self.tool_use.as_ref().filter(|_| tools.is_some()).map_or(Ok(&self.default), Result::as_ref)
    }

    pub(super) fn closing(&self, tools: Option<&Value>) -> Option<&str> {
        self.variant(tools).ok()?.closing.as_deref()
    }

    pub(super) fn takes_arguments_as_text(&self, tools: Option<&Value>) -> bool {
        self.variant(tools).is_ok_and(|it| it.takes_arguments_as_text)
    }
}

impl Variant {
    fn new(
        text: &str,
        special_tokens: &[(String, String)],
        added: &[&str],
        tools: Option<&Value>,
    ) -> Result<Self, String> {
        let (jinja, special_tokens) = (Jinja::compile(text)?, special_tokens.to_vec());
        let mut plain = Self {
            jinja,
            special_tokens,
            unasked_header: None,
            end_of_turn: None,
            closing: None,
            takes_arguments_as_text: false,
        };
        plain.takes_arguments_as_text = plain.prints_arguments_as_given(tools);
        let messages =
            PROBE.map(|(role, content)| Value::from_pairs([("role", role), ("content", content)]));
        let after_reply = |count: usize| {
            let text = plain.render(&messages[..count], tools, false).ok()?;
            Some(text.rsplit_once(PROBE[1].1)?.1.to_owned())
        };
        // A template that refuses this conversation may still render the data's.
        let Some((last, inner)) = after_reply(2).zip(after_reply(3)) else { return Ok(plain) };
        // What follows a reply whether it is the last or not ends its turn, up to the first added token.
        let common = last.bytes().zip(inner.bytes()).take_while(|(a, b)| a == b).count();
        let common = &last[..last.floor_char_boundary(common)];
        let found = added.iter().filter_map(|&token| Some((common.find(token)?, token)));
        let end = found.min_by_key(|&(at, token)| (at, std::cmp::Reverse(token.len())));
        // With no such token, it ends where the lines that differ start.
        let in_words = common.rfind('\n').map_or(common.len(), |at| at + 1);
        let header = last[end.map_or(in_words, |(at, token)| at + token.len())..].trim_start();
        let asked = [true, false].map(|asks| plain.render(&messages[..1], tools, asks).ok());
        let is_unasked = !inner.starts_with(&last)
            && asked[0] == asked[1]
            && asked[0].as_ref().is_some_and(|it| it.ends_with(header));
        Ok(Self {
            unasked_header: is_unasked.then(|| header.to_owned()),
            closing: (end.is_some() && !is_unasked && !inner.starts_with(&last))
                .then(|| header.to_owned()),
            end_of_turn: end.map(|(_, token)| token.to_owned()),
            ..plain
        })
    }

    /// Whether it takes a call's arguments as text, and fails on an object or prints that as Python would.
    fn prints_arguments_as_given(&self, tools: Option<&Value>) -> bool {
        const TEXT: &str = r#"{"Zk": 1}"#;
        let render = |arguments: Json, content: Json| {
            let call = json!({"id": "a12345678", "type": "function", "function": {"name": "f", "arguments": arguments}});
            let messages = json!([{"role": "user", "content": "Q1"}, {"role": "assistant", "content": content, "tool_calls": [call]}]);
            let messages = serde_json::from_value::<Vec<Value>>(messages).ok()?;
            self.render(&messages, tools, false).ok()
        };
        // Some templates show calls only in a message that has no content.
        [json!(""), Json::Null].into_iter().any(|content| {
            render(TEXT.into(), content.clone()).is_some_and(|it| it.contains(TEXT))
                && render(json!({"Zk": 1}), content).is_none_or(|it| it.contains("'Zk'"))
        })
    }

    fn render(
        &self,
        messages: &[Value],
        tools: Option<&Value>,
        asks: bool,
    ) -> Result<String, String> {
        let special =
            self.special_tokens.iter().map(|(key, text)| (key.as_str(), text.as_str().into()));
        let mut text = self.jinja.render(Value::from_pairs(special.chain([
            ("messages", Value::from_iter(messages.iter().cloned())),
            ("tools", tools.cloned().unwrap_or_else(|| ().into())),
            ("documents", ().into()),
            ("add_generation_prompt", asks.into()),
        ])))?;
        if let Some(header) = self.unasked_header.as_ref().filter(|it| !asks && text.ends_with(*it))
        {
            text.truncate(text.len() - header.len());
        }
        Ok(text)
    }
}
