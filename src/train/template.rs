//! A tokenizer's chat template, rendered as `transformers` renders it.

use std::io;
use std::path::Path;

use minijinja::syntax::SyntaxConfig;
use minijinja::value::{Kwargs, ValueKind};
use minijinja::{AutoEscape, Environment, Error, ErrorKind, Value};
use serde_json::ser::Formatter;
use serde_json::{Map, Value as Json};

use super::source::{TOKENIZER_COMPANIONS, read_json};
use crate::config::read_at_most;

const NAME: &str = "chat template";
/// Instructions for one conversation. A template that needs more is taken to be in an endless loop.
const FUEL: u64 = 20_000_000;

pub(super) struct Template {
    environment: Environment<'static>,
    /// Such as `bos_token`, with their text.
    special_tokens: Vec<(String, String)>,
    pub(super) digest: u32,
}

impl Template {
    /// From the files beside a tokenizer.
    pub(super) fn open(folder: &Path) -> Result<Self, String> {
        let [config, tokens, file, ..] =
            TOKENIZER_COMPANIONS.map(|name| Some(folder.join(name)).filter(|it| it.exists()));
        let mut keys = Map::new();
        for path in [tokens, config].into_iter().flatten() {
            keys.extend(read_json::<Map<_, _>>(&path).map_err(|error| error.to_string())?);
        }
        let text = match (file, keys.get("chat_template")) {
            (Some(path), _) => {
                let text = String::from_utf8(read_at_most(&path, 1 << 20)?);
                Some(text.map_err(|_| format!("{} is not UTF-8", path.display()))?)
            }
            (_, Some(Json::Array(named))) => {
                let default = named.iter().find(|it| it["name"] == "default");
                default.and_then(|it| it["template"].as_str()).map(str::to_owned)
            }
            (_, given) => given.and_then(Json::as_str).map(str::to_owned),
        };
        let text = text.ok_or_else(Self::missing)?;
        let special = |(key, token): (&String, &Json)| {
            let text = token
                .get("content")
                .unwrap_or(token)
                .as_str()
                .filter(|_| key.ends_with("_token"))?;
            Some((key.clone(), text.to_owned()))
        };
        let special_tokens = Vec::from_iter(keys.iter().filter_map(special));
        let digest =
            crc32fast::hash(&serde_json::to_vec(&(&text, &special_tokens)).unwrap_or_default());
        Ok(Self { environment: compile(&text).map_err(explain)?, special_tokens, digest })
    }

    pub(super) fn missing() -> String {
        "messages need a chat template, and the tokenizer has none; choose an instruct model, or set \
         model.tokenizer to the tokenizer.json of one"
            .to_owned()
    }

    /// If it `asks`, the text ends in the prompt for a reply.
    pub(super) fn render(
        &self,
        messages: &[Value],
        tools: Option<&Value>,
        asks: bool,
    ) -> Result<String, String> {
        let special =
            self.special_tokens.iter().map(|(key, text)| (key.as_str(), text.as_str().into()));
        let context = Value::from_pairs(special.chain([
            ("messages", Value::from_iter(messages.iter().cloned())),
            ("tools", tools.cloned().unwrap_or_else(|| ().into())),
            ("documents", ().into()),
            ("add_generation_prompt", asks.into()),
        ]));
        self.environment.get_template(NAME).and_then(|it| it.render(context)).map_err(explain)
    }
}

fn explain(error: Error) -> String {
    format!("the chat template fails: {error}")
}

/// `strftime_now` stays undefined, since a date would differ between a run and its resumption.
fn compile(text: &str) -> Result<Environment<'static>, Error> {
    let mut environment = Environment::new();
    environment.set_syntax(SyntaxConfig::builder().trim_blocks(true).lstrip_blocks(true).build()?);
    environment.set_unknown_method_callback(minijinja_contrib::pycompat::unknown_method_callback);
    environment.set_auto_escape_callback(|_| AutoEscape::None);
    environment.set_fuel(Some(FUEL));
    environment.set_debug(false);
    environment.add_filter("tojson", to_json);
    environment.add_function("raise_exception", |message: String| -> Result<Value, Error> {
        Err(Error::new(ErrorKind::InvalidOperation, message))
    });
    // Python's Jinja reads any line end as a line feed.
    let text = text.trim_start_matches('\u{feff}').replace("\r\n", "\n").replace('\r', "\n");
    environment.add_template_owned(NAME, without_generation_tags(&text))?;
    Ok(environment)
}

/// `transformers` has a block of its own, which only marks replies.
fn without_generation_tags(text: &str) -> String {
    let tags = text.split("{%").map(|piece| {
        match piece.split("%}").next().unwrap_or_default().trim_matches(['-', '+', ' ']) {
            "generation" => piece.replacen("generation", "if true", 1),
            "endgeneration" => piece.replacen("endgeneration", "endif", 1),
            _ => piece.to_owned(),
        }
    });
    Vec::from_iter(tags).join("{%")
}

/// Python's `json.dumps` has a space after each comma and colon.
struct Spaced;

impl Formatter for Spaced {
    fn begin_array_value<W: ?Sized + io::Write>(
        &mut self,
        into: &mut W,
        first: bool,
    ) -> io::Result<()> {
        into.write_all(if first { b"" } else { b", " })
    }

    fn begin_object_key<W: ?Sized + io::Write>(
        &mut self,
        into: &mut W,
        first: bool,
    ) -> io::Result<()> {
        self.begin_array_value(into, first)
    }

    fn begin_object_value<W: ?Sized + io::Write>(&mut self, into: &mut W) -> io::Result<()> {
        into.write_all(b": ")
    }
}

fn to_json(value: &Value, options: Kwargs) -> Result<String, Error> {
    use serde::Serialize;
    use serde_json::ser::{PrettyFormatter, Serializer};
    let failed = |problem: String| Error::new(ErrorKind::InvalidOperation, problem);
    let (indent, mut bytes) = (options.get::<Option<u8>>("indent")?, Vec::new());
    if options.get::<Option<bool>>("ensure_ascii")? == Some(true)
        || value.kind() == ValueKind::Undefined
    {
        return Err(failed("tojson needs a value, and does not take ensure_ascii".to_owned()));
    }
    options.assert_all_used()?;
    let written = match indent.map(|len| vec![b' '; len.into()]) {
        Some(indent) => value.serialize(&mut Serializer::with_formatter(
            &mut bytes,
            PrettyFormatter::with_indent(&indent),
        )),
        None => value.serialize(&mut Serializer::with_formatter(&mut bytes, Spaced)),
    };
    written.map_err(|error| failed(error.to_string()))?;
    Ok(String::from_utf8_lossy(&bytes).into_owned())
}
