//! The kinds of value that settings take. None is ever rounded or guessed at.

use std::collections::BTreeMap;
use std::fmt::Debug;
use std::ops::RangeInclusive;
use std::path::Path;
use std::time::Duration;

use bytesize::ByteSize;
use rankwise_engine::transport::mesh::{Address, Token};
use toml::Value;

use super::{DeviceChoice, Fraction};

const YEAR: Duration = Duration::from_hours(365 * 24);

pub(crate) trait Rule {
    type Value: Debug;
    /// Whether a bad value must be kept out of the error.
    const IS_SECRET: bool = false;

    /// `base` is the folder that a relative path starts from.
    fn parse(&self, value: &Value, base: &Path) -> Option<Self::Value>;

    /// Also applies to values that were set in code.
    fn accepts(&self, _value: &Self::Value) -> bool {
        true
    }

    fn allowed(&self) -> String;

    /// The value as a file would have it, unless a run's record is to leave it out.
    fn show(&self, value: &Self::Value) -> Option<Value>;
}

pub(crate) fn plain_name(name: &str) -> String {
    name.trim().to_lowercase().replace(['-', '_'], "")
}

pub(crate) struct Whole(pub(crate) RangeInclusive<usize>);

impl Rule for Whole {
    type Value = usize;

    fn parse(&self, value: &Value, _: &Path) -> Option<usize> {
        value.as_integer()?.try_into().ok()
    }

    fn accepts(&self, value: &usize) -> bool {
        self.0.contains(value)
    }

    fn show(&self, value: &usize) -> Option<Value> {
        Some(i64::try_from(*value).ok()?.into())
    }

    fn allowed(&self) -> String {
        match (self.0.start(), self.0.end()) {
            (only, end) if only == end => only.to_string(),
            (start, end) => format!("a whole number from {start} to {end}"),
        }
    }
}

pub(crate) struct Seed;

impl Rule for Seed {
    type Value = u64;

    fn parse(&self, value: &Value, _: &Path) -> Option<u64> {
        // TOML's integers are signed, so the upper half of the seeds comes as text.
        value.as_str().map_or_else(|| value.as_integer()?.try_into().ok(), |text| text.parse().ok())
    }

    fn show(&self, value: &u64) -> Option<Value> {
        Some(i64::try_from(*value).map_or_else(|_| value.to_string().into(), Value::from))
    }

    fn allowed(&self) -> String {
        "a whole number that is not negative".to_owned()
    }
}

#[derive(Clone, Copy)]
pub(crate) struct Real(pub(crate) fn(f64) -> bool, pub(crate) &'static str);

impl Rule for Real {
    type Value = f64;

    fn parse(&self, value: &Value, _: &Path) -> Option<f64> {
        match value {
            // TOML has no `.5`, which people type on a command line.
            Value::String(text) => text.parse().ok(),
            _ => value.as_float().or_else(|| Some(value.as_integer()? as f64)),
        }
    }

    fn accepts(&self, value: &f64) -> bool {
        self.0(*value)
    }

    fn show(&self, value: &f64) -> Option<Value> {
        Some((*value).into())
    }

    fn allowed(&self) -> String {
        self.1.to_owned()
    }
}

/// A number between 0 and 1.
pub(crate) struct Share;

impl Rule for Share {
    type Value = Fraction;

    fn parse(&self, value: &Value, base: &Path) -> Option<Fraction> {
        Fraction::new(Real(|_| true, "").parse(value, base)?)
    }

    fn show(&self, value: &Fraction) -> Option<Value> {
        Some(value.get().into())
    }

    fn allowed(&self) -> String {
        "a number above 0 and below 1".to_owned()
    }
}

/// A count, or "all" for `usize::MAX`.
pub(crate) struct OrAll(pub(crate) Whole);

impl Rule for OrAll {
    type Value = usize;

    fn parse(&self, value: &Value, base: &Path) -> Option<usize> {
        let is_all = value.as_str().is_some_and(|text| super::same_name(text, "all"));
        if is_all { Some(usize::MAX) } else { self.0.parse(value, base) }
    }

    fn accepts(&self, value: &usize) -> bool {
        *value == usize::MAX || self.0.accepts(value)
    }

    fn show(&self, value: &usize) -> Option<Value> {
        if *value == usize::MAX { Some("all".into()) } else { self.0.show(value) }
    }

    fn allowed(&self) -> String {
        format!("{}, or \"all\"", self.0.allowed())
    }
}

pub(crate) struct Flag;

impl Rule for Flag {
    type Value = bool;

    fn parse(&self, value: &Value, _: &Path) -> Option<bool> {
        value.as_bool().or_else(|| value.as_str()?.to_lowercase().parse().ok())
    }

    fn show(&self, value: &bool) -> Option<Value> {
        Some((*value).into())
    }

    fn allowed(&self) -> String {
        "true or false".to_owned()
    }
}

pub(crate) struct Size(pub(crate) RangeInclusive<usize>);

impl Rule for Size {
    type Value = usize;

    fn parse(&self, value: &Value, _: &Path) -> Option<usize> {
        value.as_str().map_or_else(|| value.as_integer()?.try_into().ok(), super::parse_size)
    }

    fn accepts(&self, value: &usize) -> bool {
        self.0.contains(value)
    }

    fn show(&self, value: &usize) -> Option<Value> {
        Some(i64::try_from(*value).ok()?.into())
    }

    fn allowed(&self) -> String {
        let [start, end] = [self.0.start(), self.0.end()].map(|&bytes| ByteSize(bytes as u64));
        format!("a size from {start} to {end}, in bytes or with a unit as in \"64MiB\"")
    }
}

pub(crate) struct Time;

impl Rule for Time {
    type Value = Duration;

    fn parse(&self, value: &Value, _: &Path) -> Option<Duration> {
        match value {
            Value::String(text) => humantime::parse_duration(text).ok(),
            Value::Integer(seconds) => Some(Duration::from_secs((*seconds).try_into().ok()?)),
            _ => Duration::try_from_secs_f64(value.as_float()?).ok(),
        }
    }

    fn accepts(&self, value: &Duration) -> bool {
        (Duration::from_millis(1)..=YEAR).contains(value)
    }

    fn show(&self, value: &Duration) -> Option<Value> {
        Some(humantime::format_duration(*value).to_string().into())
    }

    fn allowed(&self) -> String {
        "a time from 1 ms to a year, in seconds or with a unit as in \"30s\"".to_owned()
    }
}

/// A time in a simulation, which may be far below a millisecond.
pub(crate) struct Delay;

impl Rule for Delay {
    type Value = Duration;

    fn parse(&self, value: &Value, base: &Path) -> Option<Duration> {
        Time.parse(value, base)
    }

    fn accepts(&self, value: &Duration) -> bool {
        *value <= YEAR
    }

    fn show(&self, value: &Duration) -> Option<Value> {
        Time.show(value)
    }

    fn allowed(&self) -> String {
        "a time from 0 to a year, in seconds or with a unit as in \"20us\"".to_owned()
    }
}

/// In bits a second. A bare number could mean bits or bytes, so it is refused.
pub(crate) struct Bandwidth;

impl Rule for Bandwidth {
    type Value = u64;

    fn parse(&self, value: &Value, _: &Path) -> Option<u64> {
        let text = value.as_str()?.trim();
        let text = text.strip_suffix("/s").or_else(|| text.strip_suffix("ps")).unwrap_or(text);
        let units = [("bits", 1), ("bit", 1), ("b", 1), ("B", 8)];
        let (amount, bits) =
            units.into_iter().find_map(|(unit, bits)| Some((text.strip_suffix(unit)?, bits)))?;
        (super::parse_size(&format!("{amount}B"))? as u64).checked_mul(bits)
    }

    fn accepts(&self, value: &u64) -> bool {
        (1000..=10_u64.pow(15)).contains(value)
    }

    fn show(&self, value: &u64) -> Option<Value> {
        Some(format!("{value}bit/s").into())
    }

    fn allowed(&self) -> String {
        "a rate from 1 kbit/s to 1 Pbit/s, with a unit as in \"25Gbit/s\" or \"3GB/s\"".to_owned()
    }
}

pub(crate) fn one_or_many(value: &Value) -> &[Value] {
    value.as_array().map_or(std::slice::from_ref(value), Vec::as_slice)
}

pub(crate) struct Choice<T: 'static>(pub(crate) &'static [(&'static str, T)]);

impl<T: PartialEq> Choice<T> {
    pub(crate) fn name_of(&self, value: T) -> &'static str {
        self.0.iter().find(|(_, choice)| *choice == value).map_or("", |(name, _)| name)
    }
}

impl<T: Copy + Debug + PartialEq> Rule for Choice<T> {
    type Value = T;

    fn parse(&self, value: &Value, _: &Path) -> Option<T> {
        let given = value.as_str()?;
        self.0.iter().find(|(name, _)| super::same_name(name, given)).map(|&(_, choice)| choice)
    }

    fn show(&self, value: &T) -> Option<Value> {
        self.0.iter().find(|(_, choice)| choice == value).map(|(name, _)| (*name).into())
    }

    fn allowed(&self) -> String {
        let names: Vec<_> = self.0.iter().map(|(name, _)| *name).collect();
        format!("one of {}", names.join(", "))
    }
}

pub(crate) struct DeviceName;

impl Rule for DeviceName {
    type Value = DeviceChoice;

    fn parse(&self, value: &Value, _: &Path) -> Option<DeviceChoice> {
        match value.as_str()?.trim().to_lowercase().as_str() {
            "auto" => Some(DeviceChoice::Auto),
            "host" | "cpu" => Some(DeviceChoice::Host),
            "cuda" => Some(DeviceChoice::Cuda(None)),
            name => Some(DeviceChoice::Cuda(Some(name.strip_prefix("cuda:")?.parse().ok()?))),
        }
    }

    fn show(&self, value: &DeviceChoice) -> Option<Value> {
        Some(match value {
            DeviceChoice::Auto => "auto".into(),
            DeviceChoice::Host => "host".into(),
            DeviceChoice::Cuda(None) => "cuda".into(),
            DeviceChoice::Cuda(Some(ordinal)) => format!("cuda:{ordinal}").into(),
        })
    }

    fn allowed(&self) -> String {
        "one of auto, host, cuda, or a GPU as in cuda:1".to_owned()
    }
}

pub(crate) struct HostAndPort;

impl Rule for HostAndPort {
    type Value = String;

    fn parse(&self, value: &Value, _: &Path) -> Option<String> {
        value.as_str().map(str::to_owned)
    }

    fn accepts(&self, value: &String) -> bool {
        value.parse::<Address>().is_ok()
    }

    fn show(&self, value: &String) -> Option<Value> {
        Text.show(value)
    }

    fn allowed(&self) -> String {
        "a host and perhaps a port, as in \"node-1:29500\" or \"[::1]\"".to_owned()
    }
}

pub(crate) struct Secret;

impl Rule for Secret {
    type Value = Token;
    const IS_SECRET: bool = true;

    fn parse(&self, value: &Value, _: &Path) -> Option<Token> {
        value.as_str().map(|text| text.trim().into())
    }

    fn accepts(&self, value: &Token) -> bool {
        *value != Token::from("")
    }

    fn show(&self, _: &Token) -> Option<Value> {
        None
    }

    fn allowed(&self) -> String {
        "text that is not empty".to_owned()
    }
}

pub(crate) struct Pair<R>(pub(crate) R);

impl<R: Rule> Rule for Pair<R> {
    type Value = [R::Value; 2];

    fn parse(&self, value: &Value, base: &Path) -> Option<Self::Value> {
        let [first, second] = value.as_array()?.as_slice() else { return None };
        Some([self.0.parse(first, base)?, self.0.parse(second, base)?])
    }

    fn accepts(&self, values: &Self::Value) -> bool {
        values.iter().all(|value| self.0.accepts(value))
    }

    fn show(&self, value: &Self::Value) -> Option<Value> {
        value.iter().map(|it| self.0.show(it)).collect::<Option<_>>().map(Value::Array)
    }

    fn allowed(&self) -> String {
        format!("a list of two, each {}", self.0.allowed())
    }
}

/// A setting that may be absent. TOML has no null, so a later source unsets it with "none".
pub(crate) struct OrNone<R>(pub(crate) R);

impl<R: Rule> Rule for OrNone<R> {
    type Value = Option<R::Value>;
    const IS_SECRET: bool = R::IS_SECRET;

    fn parse(&self, value: &Value, base: &Path) -> Option<Self::Value> {
        if value.as_str().is_some_and(|text| text.eq_ignore_ascii_case("none")) {
            return Some(None);
        }
        self.0.parse(value, base).map(Some)
    }

    fn accepts(&self, value: &Self::Value) -> bool {
        value.as_ref().is_none_or(|value| self.0.accepts(value))
    }

    fn show(&self, value: &Self::Value) -> Option<Value> {
        self.0.show(value.as_ref()?)
    }

    fn allowed(&self) -> String {
        format!("{}, or \"none\"", self.0.allowed())
    }
}

pub(crate) struct Text;

impl Rule for Text {
    type Value = String;

    fn parse(&self, value: &Value, _: &Path) -> Option<String> {
        value.as_str().map(str::to_owned)
    }

    fn show(&self, value: &String) -> Option<Value> {
        Some(value.as_str().into())
    }

    fn allowed(&self) -> String {
        "text".to_owned()
    }
}

/// A table that gives another name to some of these keys, which have spaces between them.
pub(crate) struct Names(pub(crate) &'static str);

impl Rule for Names {
    type Value = BTreeMap<String, String>;

    fn parse(&self, value: &Value, _: &Path) -> Option<Self::Value> {
        let names = value.as_table()?.iter();
        names.map(|(key, name)| Some((key.to_lowercase(), name.as_str()?.to_owned()))).collect()
    }

    fn accepts(&self, names: &Self::Value) -> bool {
        names.keys().all(|key| self.0.split(' ').any(|known| known == key))
    }

    fn show(&self, value: &Self::Value) -> Option<Value> {
        (!value.is_empty()).then(|| value.clone().into())
    }

    fn allowed(&self) -> String {
        format!("a table that gives the data's name for some of {}", self.0.replace(' ', ", "))
    }
}

/// One value, or a list of them.
pub(crate) struct Many<R>(pub(crate) R);

impl<R: Rule> Rule for Many<R> {
    type Value = Vec<R::Value>;

    fn parse(&self, value: &Value, base: &Path) -> Option<Self::Value> {
        one_or_many(value).iter().map(|value| self.0.parse(value, base)).collect()
    }

    fn accepts(&self, values: &Self::Value) -> bool {
        values.iter().all(|value| self.0.accepts(value))
    }

    fn show(&self, value: &Self::Value) -> Option<Value> {
        let all = value.iter().map(|it| self.0.show(it)).collect::<Option<Vec<_>>>()?;
        (!all.is_empty()).then_some(Value::Array(all))
    }

    fn allowed(&self) -> String {
        format!("{}, or a list of them", self.0.allowed())
    }
}
