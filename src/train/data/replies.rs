//! Where the replies of a conversation are in the text that a chat template makes of it. A reply reaches from
//! the end of the prompt that asks for it to the end of its turn.

use std::cell::Cell;
use std::ops::Range;

use minijinja::Value;

use super::message::has_role;
use crate::train::template::Template;

type Result<T> = std::result::Result<T, String>;

/// A reply is found by rendering all that is before it, so a long conversation is taken in stretches of this
/// many replies.
const STRETCH: usize = 8;
/// Rendering a message takes about as long as copying this many bytes.
const MESSAGE_COST: usize = 2 << 10;
/// Finding all replies may cost this many renderings of the whole, and `SPARE_COST` more.
const RENDERINGS: usize = 100;
const SPARE_COST: usize = 64 << 20;
/// No header of a turn is longer.
const HEADER_BYTES: usize = 1 << 10;

struct Search<'a> {
    template: &'a Template,
    tools: Option<&'a Value>,
    budget: Cell<usize>,
}

/// The text, and the bytes in it of the messages at `places`.
pub(super) fn render(
    template: &Template,
    messages: &[Value],
    tools: Option<&Value>,
    places: &[usize],
) -> Result<(String, Vec<Range<usize>>)> {
    let text = template.render(messages, tools, false)?;
    let budget = Cell::new(SPARE_COST + RENDERINGS * (text.len() + MESSAGE_COST * messages.len()));
    let search = Search { template, tools, budget };
    let turns =
        Vec::from_iter((1..messages.len()).filter(|&it| has_role(&messages[it], "assistant")));
    let is_long = turns.len() > 2 * STRETCH;
    let spans = match is_long.then(|| search.by_stretches(messages, &text, &turns)).flatten() {
        Some(all) => {
            let wanted =
                all.into_iter().zip(turns).filter(|(_, turn)| places.binary_search(turn).is_ok());
            wanted.map(|(span, _)| span).collect()
        }
        None => places
            .iter()
            .map(|&place| search.reply(messages, &text, place))
            .collect::<Result<_>>()?,
    };
    Ok((text, spans))
}

impl Search<'_> {
    fn render(&self, messages: &[Value], tools: Option<&Value>, asks: bool) -> Result<String> {
        if self.budget.get() == 0 {
            return Err(
                "the conversation is too long for a chat template in which a turn depends on all \
                        earlier ones; divide it"
                    .to_owned(),
            );
        }
        let text = self.template.render(messages, tools, asks)?;
        self.budget.update(|left| left.saturating_sub(text.len() + MESSAGE_COST * messages.len()));
        Ok(text)
    }

    /// Each stretch is rendered between the start of the conversation and a few later messages. It is `None`
    /// unless that gives each of them the text that it has in the whole.
    fn by_stretches(
        &self,
        messages: &[Value],
        text: &str,
        turns: &[usize],
    ) -> Option<Vec<Range<usize>>> {
        let (first, mut spans) = (turns[0], vec![self.reply(messages, text, turns[0]).ok()?]);
        let last_user = messages.iter().rposition(|it| has_role(it, "user"));
        let mut from = first + 1;
        for stretch in turns[1..].chunks(STRETCH) {
            let next = stretch.last()? + 1;
            // Templates treat the last message, and those after the user's last, in their own ways.
            let is_asked_next = messages.get(next).is_some_and(|it| has_role(it, "user"));
            let later_user = last_user.filter(|&it| it > next && !is_asked_next);
            let places = (0..=first).chain(from..messages.len().min(next + 1)).chain(later_user);
            let short = Vec::from_iter(places.map(|it| messages[it].clone()));
            let own = self.render(&short, self.tools, false).ok()?;
            let (own_start, start) = (self.reply(&short, &own, first).ok()?.end, spans.last()?.end);
            for turn in stretch {
                let span = self.reply(&short, &own, turn - from + first + 1).ok()?;
                spans
                    .push(start + span.start.checked_sub(own_start)?..start + span.end - own_start);
            }
            let end = spans.last()?.end;
            if text.get(start..end)? != own.get(own_start..own_start + end - start)? {
                return None;
            }
            from = next;
        }
        Some(spans)
    }

    fn reply(&self, messages: &[Value], text: &str, place: usize) -> Result<Range<usize>> {
        let asked = self.render(&messages[..place], self.tools, true)?;
        let mut upto = self.render(&messages[..=place], self.tools, false)?;
        let closing = self.template.closing(self.tools).filter(|_| place + 1 < messages.len());
        upto.truncate(closing.and_then(|it| upto.strip_suffix(it)).unwrap_or(&upto).len());
        let mut span = after_prompt(text, &asked, &upto);
        // Mistral's template shows the system message and the tools only before the last turn.
        let system = usize::from(place > 1 && has_role(&messages[0], "system"));
        let mut without = vec![(system, self.tools), (0, None), (system, None)];
        without.retain(|&(from, tools)| from > 0 || tools.is_none() && self.tools.is_some());
        for (from, tools) in without {
            span = span.or_else(|| {
                let asked = self.render(&messages[from..place], tools, true).ok()?;
                after_prompt(
                    text,
                    &asked,
                    &self.render(&messages[from..=place], tools, false).ok()?,
                )
            });
        }
        // Some templates drop the thoughts of a turn once others follow. Then its header shows it.
        if span.is_none() {
            let prompt =
                &asked[common_len(&asked, &self.render(&messages[..place], self.tools, false)?)..];
            span = after_header(text, &prompt[..prompt.floor_char_boundary(HEADER_BYTES)], &upto);
        }
        span.ok_or_else(|| {
            format!("the chat template does not show where message {} is", place + 1)
        })
    }
}

fn common_len(one: &str, other: &str) -> usize {
    one.floor_char_boundary(one.bytes().zip(other.bytes()).take_while(|(a, b)| a == b).count())
}

/// The place in `text` of the last reply of `upto`, if both begin with what has `asked` for it.
fn after_prompt(text: &str, asked: &str, upto: &str) -> Option<Range<usize>> {
    let len = turn_len(text.strip_prefix(asked)?, upto.strip_prefix(asked)?)?;
    Some(asked.len()..asked.len() + len)
}

/// The place in `text` of the last reply of `upto`. Its header is as much of the `prompt` as is there, since
/// that may end in what a finished turn lacks, such as the start of a thought.
fn after_header(text: &str, prompt: &str, upto: &str) -> Option<Range<usize>> {
    let mut starts = prompt.char_indices().map(|(at, last)| &prompt[..at + last.len_utf8()]).rev();
    let header = starts.find(|start| upto.contains(start))?;
    let (earlier, (own, _)) = upto.match_indices(header).enumerate().last()?;
    let start = text.match_indices(header).nth(earlier)?.0 + header.len();
    Some(start..start + turn_len(&text[start..], &upto[own + header.len()..])?)
}

/// Where a turn ends in `text`, which starts with it, or with what is left of it without its thoughts.
fn turn_len(text: &str, turn: &str) -> Option<usize> {
    let mut ends = turn.char_indices().map(|(start, _)| &turn[start..]);
    ends.find(|end| text.starts_with(end)).filter(|end| !end.trim().is_empty()).map(str::len)
}
