//! Jinja as `transformers` sets it up, with limits on what a template may cost.

use std::io;

use minijinja::machinery::{Token, tokenize};
use minijinja::syntax::SyntaxConfig;
use minijinja::value::{Kwargs, ValueKind};
use minijinja::{AutoEscape, Environment, Error, ErrorKind, Value};
use serde_json::ser::Formatter;

const NAME: &str = "chat template";
/// For one rendering. An instruction costs 1, and so do 64 bytes that are printed or joined.
const FUEL: u64 = 4_000_000;
const MAX_BYTES: usize = 64 * FUEL as usize;
/// Of a value for `tojson`, which may even contain itself.
const MAX_DEPTH: usize = 128;
/// The compiler recurses for each operator of a tag, and for each `elif`. Real templates have a few thousand
/// terms in all, and about a hundred in one tag.
const MAX_TERMS: usize = 50_000;
const MAX_TERMS_OF_A_TAG: usize = 2_000;
/// Enough for those limits, whatever the caller's thread has.
const COMPILER_STACK_BYTES: usize = 128 << 20;

pub(super) struct Jinja(Environment<'static>);

impl Jinja {
    pub(super) fn compile(text: &str) -> Result<Self, String> {
        let compiler = std::thread::Builder::new().stack_size(COMPILER_STACK_BYTES);
        let compiled = std::thread::scope(|scope| {
            compiler.spawn_scoped(scope, || compile(text)).map(|thread| thread.join())
        });
        match compiled.map_err(|error| format!("the chat template cannot be compiled: {error}"))? {
            Ok(environment) => environment.map(Self).map_err(explain),
            Err(_) => Err("the chat template cannot be compiled".to_owned()),
        }
    }

    pub(super) fn render(&self, context: Value) -> Result<String, String> {
        let (template, mut text) =
            (self.0.get_template(NAME).map_err(explain)?, Bounded::default());
        template.render_captured_to(context, &mut text).map_err(explain)?;
        Ok(text.into_string())
    }
}

/// Fuel is charged only once a value has been printed, and a repeated list can be of any size.
#[derive(Default)]
struct Bounded(Vec<u8>);

impl Bounded {
    fn into_string(self) -> String {
        String::from_utf8_lossy(&self.0).into_owned()
    }
}

impl io::Write for Bounded {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        match self.0.len() + bytes.len() <= MAX_BYTES {
            true => self.0.write(bytes),
            false => Err(io::Error::other("it makes over 256 MB of text")),
        }
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

fn explain(error: Error) -> String {
    match error.kind() {
        ErrorKind::OutOfFuel | ErrorKind::WriteFailure => {
            "the chat template runs out of fuel: it loops too long, or makes over 256 MB of text"
                .to_owned()
        }
        _ => format!("the chat template fails: {error}"),
    }
}

fn check_size(text: &str, syntax: SyntaxConfig) -> Result<(), Error> {
    let mut in_tag = 0;
    // The compiler names an error of syntax.
    for (before, (token, _)) in tokenize(text, false, syntax).map_while(Result::ok).enumerate() {
        in_tag =
            if matches!(token, Token::VariableStart | Token::BlockStart) { 0 } else { in_tag + 1 };
        if before >= MAX_TERMS || in_tag > MAX_TERMS_OF_A_TAG {
            let limit =
                format!("it may have {MAX_TERMS} terms, and {MAX_TERMS_OF_A_TAG} in one tag");
            return Err(Error::new(ErrorKind::InvalidOperation, limit));
        }
    }
    Ok(())
}

/// `strftime_now` stays undefined, since a date would differ between a run and its resumption.
fn compile(text: &str) -> Result<Environment<'static>, Error> {
    let mut environment = Environment::new();
    let syntax = SyntaxConfig::builder().trim_blocks(true).lstrip_blocks(true).build()?;
    check_size(text, syntax.clone())?;
    environment.set_syntax(syntax);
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

fn is_deeper(value: &Value, depth: usize) -> bool {
    let is_map = value.kind() == ValueKind::Map;
    let items = value.try_iter().ok().filter(|_| value.as_object().is_some()).into_iter().flatten();
    let mut items =
        items.map(|it| if is_map { value.get_item(&it).unwrap_or_default() } else { it });
    items.any(|it| depth == 0 || is_deeper(&it, depth - 1))
}

fn to_json(value: &Value, options: Kwargs) -> Result<String, Error> {
    use serde::Serialize;
    use serde_json::ser::{PrettyFormatter, Serializer};
    let failed = |problem: String| Error::new(ErrorKind::InvalidOperation, problem);
    let (indent, mut bytes) = (options.get::<Option<u8>>("indent")?, Bounded::default());
    if options.get::<Option<bool>>("ensure_ascii")? == Some(true)
        || value.kind() == ValueKind::Undefined
    {
        return Err(failed("tojson needs a value, and does not take ensure_ascii".to_owned()));
    }
    options.assert_all_used()?;
    if is_deeper(value, MAX_DEPTH) {
        return Err(failed("a value is too deep for tojson".to_owned()));
    }
    let written = match indent.map(|len| vec![b' '; len.into()]) {
        Some(indent) => value.serialize(&mut Serializer::with_formatter(
            &mut bytes,
            PrettyFormatter::with_indent(&indent),
        )),
        None => value.serialize(&mut Serializer::with_formatter(&mut bytes, Spaced)),
    };
    written.map_err(|error| failed(error.to_string()))?;
    Ok(bytes.into_string())
}
