//! The part of the data that `data.eval_fraction` holds out. It follows from the data alone, not from the seed.

use rankwise_engine::mix::mix;

/// Text is cut at white space if there is some within so many bytes.
const WORD_BYTES: usize = 64;

/// Which of some rows or documents are meant. They are divided into even stretches, and one of each is held out.
#[derive(Clone, Copy)]
pub(super) struct Part {
    len: u64,
    held: u64,
    is_held_out: bool,
}

impl Part {
    /// Of two or more, a `fraction` above 0 holds at least one out, and leaves at least one.
    pub(super) fn new(len: u64, fraction: f64, is_held_out: bool) -> Self {
        Self {
            len,
            held: ((len as f64 * fraction).ceil() as u64).min(len.saturating_sub(1)),
            is_held_out,
        }
    }

    pub(super) fn count(self) -> u64 {
        if self.is_held_out { self.held } else { self.len - self.held }
    }

    /// Where a stretch starts, and which of it is held out. The first stretches have one more.
    fn stretch(self, number: u64) -> (u64, u64) {
        let (short, long) = (self.len / self.held, self.len % self.held);
        (number * short + number.min(long), mix(0, number) % (short + u64::from(number < long)))
    }

    /// The stretch of a thing and its place there, if each stretch `lacks` so many.
    fn locate(self, index: u64, lacks: u64) -> (u64, u64) {
        let (short, long) = (self.len / self.held - lacks, self.len % self.held);
        match index.checked_sub(long * (short + 1)) {
            None => (index / (short + 1), index % (short + 1)),
            Some(rest) => (long + rest / short, rest % short),
        }
    }

    /// The number among all of the one with this number in the part.
    pub(super) fn nth(self, index: u64) -> u64 {
        if self.held == 0 {
            return index;
        } else if self.is_held_out {
            let (start, held) = self.stretch(index);
            return start + held;
        }
        let (stretch, place) = self.locate(index, 1);
        let (start, held) = self.stretch(stretch);
        start + place + u64::from(place >= held)
    }

    pub(super) fn contains(self, number: u64) -> bool {
        let is_held = self.held > 0 && {
            let (stretch, place) = self.locate(number, 0);
            self.stretch(stretch).1 == place
        };
        is_held == self.is_held_out
    }
}

/// The start of a text, and the `fraction` of it that is held out.
pub(super) fn split_text(text: &str, fraction: f64) -> (&str, &str) {
    let edge = text.floor_char_boundary((text.len() as f64 * (1.0 - fraction)) as usize);
    let space =
        text[..edge].rfind(char::is_whitespace).filter(|&at| at > 0 && edge - at <= WORD_BYTES);
    text.split_at(space.unwrap_or(edge))
}

#[cfg(test)]
mod tests {
    use super::Part;

    #[test]
    fn the_two_parts_have_everything_once_and_in_order() {
        for len in 0..70 {
            for fraction in [0.0, 0.01, 0.1, 0.34, 0.5, 0.7, 0.99] {
                let parts = [false, true].map(|is_held_out| Part::new(len, fraction, is_held_out));
                for part in parts {
                    let members = (0..len).filter(|&it| part.contains(it));
                    assert!(
                        members.eq((0..part.count()).map(|it| part.nth(it))),
                        "{len} {fraction}"
                    );
                }
                assert!((0..len).all(|it| parts[0].contains(it) != parts[1].contains(it)));
            }
        }
    }
}
