//! One message of a conversation, from any of its usual spellings to what a chat template expects.

use minijinja::Value;
use minijinja::value::ValueKind;

type Result<T> = std::result::Result<T, String>;

const ROLES: [&str; 7] =
    ["system", "developer", "user", "assistant", "tool", "ipython", "function"];
const SHAREGPT_ROLES: [(&str, &str); 3] =
    [("human", "user"), ("gpt", "assistant"), ("observation", "tool")];

pub(super) const THOUGHT_KEYS: [&str; 3] = ["reasoning_content", "thinking", "reasoning"];

pub(super) struct Message {
    /// What the template sees.
    pub(super) value: Value,
    /// The message with its tool calls' arguments as they were given, if it has tool calls.
    pub(super) with_given_calls: Option<Value>,
    pub(super) role: &'static str,
    /// False if its weight is 0.
    pub(super) has_loss: bool,
}

/// As in `transformers`, a key whose value is null is left out.
pub(super) fn field(object: &Value, key: &str) -> Option<Value> {
    object.get_attr(key).ok().filter(|it| !it.is_none() && !it.is_undefined())
}

pub(super) fn has_role(message: &Value, role: &str) -> bool {
    field(message, "role").is_some_and(|it| it.as_str() == Some(role))
}

fn pairs(object: &Value) -> Vec<(String, Value)> {
    let keys = object.try_iter().into_iter().flatten().map(|key| key.to_string());
    keys.filter_map(|key| field(object, &key).map(|value| (key, value))).collect()
}

/// A copy of the object in which the key, if it is there, has another value.
pub(super) fn replaced(object: &Value, key: &str, new: impl Fn(Value) -> Value) -> Value {
    let keys = object.try_iter().into_iter().flatten();
    Value::from_pairs(keys.map(|it| {
        let value = object.get_item(&it).unwrap_or_default();
        if it.as_str() == Some(key) { (it, new(value)) } else { (it, value) }
    }))
}

/// Data sets often store lists and objects as JSON within a string.
fn unquoted(value: Value) -> Value {
    let inner = value.as_str().and_then(|it| serde_json::from_str::<Value>(it).ok());
    inner.filter(|it| matches!(it.kind(), ValueKind::Seq | ValueKind::Map)).unwrap_or(value)
}

pub(super) fn objects(list: &Value, name: &str) -> Result<Vec<Value>> {
    let list = unquoted(list.clone());
    let all = list.try_iter().ok().filter(|_| list.kind() == ValueKind::Seq);
    let all = all.map(|all| Vec::from_iter(all.map(unquoted)));
    let objects = all.filter(|all| all.iter().all(|it| it.kind() == ValueKind::Map));
    objects.ok_or_else(|| format!("{name} must be a list of objects"))
}

impl Message {
    pub(super) fn new(role: &'static str, content: &str) -> Self {
        Self {
            value: Value::from_pairs([("role", role), ("content", content)]),
            with_given_calls: None,
            role,
            has_loss: true,
        }
    }

    pub(super) fn list(messages: &Value) -> Result<Vec<Self>> {
        objects(messages, "messages")?.iter().map(Self::read).collect()
    }

    fn read(given: &Value) -> Result<Self> {
        let mut pairs = pairs(given);
        for key in ["role", "content", "from", "value", "weight", "tool_calls"] {
            crate::train::check_case(key, pairs.iter().map(|(key, _)| key.as_str()))?;
        }
        let is_sharegpt = field(given, "role").is_none();
        let [role_key, content_key] =
            if is_sharegpt { ["from", "value"] } else { ["role", "content"] };
        if field(given, "function_call").is_some_and(|it| it.is_true())
            && field(given, "tool_calls").is_none()
        {
            return Err(
                "function_call is an old form, which templates ignore; give it in tool_calls"
                    .to_owned(),
            );
        }
        let given_calls =
            field(given, "tool_calls").map_or(Ok(Vec::new()), |it| objects(&it, "tool_calls"))?;
        let calls = Vec::from_iter(given_calls.iter().map(with_parsed_arguments));
        let incomplete = || {
            let keys = format!("{:?}", Vec::from_iter(pairs.iter().take(20).map(|(key, _)| key)));
            format!(
                "each message needs a role and a content that are strings, and one has the keys {keys:.400}"
            )
        };
        let name = field(given, role_key).ok_or_else(incomplete)?;
        let role = role(name.as_str().ok_or_else(incomplete)?, is_sharegpt)?;
        let content = match field(given, content_key) {
            Some(text) if text.as_str().is_some() => Some(text),
            // A tool's result may be any value.
            Some(result) if ["tool", "ipython"].contains(&role) => {
                let mut parts = result.try_iter().into_iter().flatten();
                let has_parts = result.is_true() && parts.all(|it| field(&it, "type").is_some());
                Some(joined(&result).ok().filter(|_| has_parts).unwrap_or(result))
            }
            Some(parts) if parts.kind() == ValueKind::Seq => Some(joined(&parts)?),
            None if !calls.is_empty() => None,
            _ => return Err(incomplete()),
        };
        pairs.retain(|(key, _)| key != "tool_calls" || !calls.is_empty());
        for (key, value) in &mut pairs {
            match key.as_str() {
                it if it == role_key => (*key, *value) = ("role".to_owned(), role.into()),
                it if it == content_key => {
                    (*key, *value) = ("content".to_owned(), content.clone().unwrap_or_default());
                }
                "tool_calls" => *value = calls.clone().into(),
                _ => {}
            }
        }
        // Thoughts go by two names in templates.
        let thoughts = THOUGHT_KEYS.map(|key| field(given, key));
        if let Some(thoughts) = thoughts.into_iter().flatten().next() {
            let absent = ["thinking", "reasoning_content"]
                .into_iter()
                .filter(|key| field(given, key).is_none());
            pairs.extend(absent.map(|key| (key.to_owned(), thoughts.clone())));
        }
        let has_loss = field(given, "weight").map_or(Ok(true), |weight| has_loss(&weight))?;
        let value = Value::from_pairs(pairs);
        let with_given_calls = (!calls.is_empty())
            .then(|| replaced(&value, "tool_calls", |_| given_calls.clone().into()));
        Ok(Self { value, with_given_calls, role, has_loss })
    }
}

/// A template would print any role, but a reply under another name would have no loss.
fn role(name: &str, is_sharegpt: bool) -> Result<&'static str> {
    let aliases = SHAREGPT_ROLES.into_iter().filter(|_| is_sharegpt);
    let mut known = ROLES.into_iter().map(|role| (role, role)).chain(aliases);
    match known.find(|(known, _)| name.trim().eq_ignore_ascii_case(known)) {
        Some((known, role)) if known == name => Ok(role),
        Some((known, _)) => Err(format!("the role {name:.40?} must be written {known:?}")),
        None => Err(format!(
            "unknown role {:.40}; the roles are {}",
            name.escape_debug().to_string(),
            ROLES.join(", ")
        )),
    }
}

fn has_loss(weight: &Value) -> Result<bool> {
    let flag = serde_json::to_value(weight).ok().and_then(|it| super::ids::Flag::try_from(it).ok());
    flag.map(|it| it.0).ok_or_else(|| "a message's weight must be 0 or 1".to_owned())
}

/// The text of a content that is a list of parts.
fn joined(parts: &Value) -> Result<Value> {
    let text =
        |part: &Value| match (field(part, "type").map(|it| it.to_string()), field(part, "text")) {
            (Some(kind), _) if !["text", "input_text", "output_text"].contains(&kind.as_str()) => {
                Err(format!(
                    "a part of the type {:.40} cannot be trained on, only text",
                    kind.escape_debug().to_string()
                ))
            }
            (_, text) => {
                let text = text.as_ref().and_then(Value::as_str).map(str::to_owned);
                text.ok_or_else(|| {
                    "each part of a content needs a text that is a string".to_owned()
                })
            }
        };
    objects(parts, "a content that is no string")?
        .iter()
        .map(text)
        .collect::<Result<String>>()
        .map(Value::from)
}

/// Most templates print arguments with `tojson`, which would quote a string of JSON once more.
fn with_parsed_arguments(call: &Value) -> Value {
    let parsed = |call: Value| match call.kind() {
        ValueKind::Map => replaced(&call, "arguments", unquoted),
        _ => call,
    };
    replaced(&parsed(call.clone()), "function", parsed)
}
