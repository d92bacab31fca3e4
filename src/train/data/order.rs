//! The order of rows. It follows from the seed alone, not from the number of ranks.

use rankwise_engine::mix::mix;
use serde::{Deserialize, Serialize};

use super::{Data, Result, Row, Source, problem};

/// Which row comes next.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Position {
    /// The passes over the data that are done.
    pub(crate) epoch: u64,
    /// The rows of this pass that are.
    pub(crate) rows: u64,
    /// Its items that are, and the rows of the next one.
    items: u64,
    within: usize,
}

impl Position {
    pub(crate) fn start_of(epoch: u64) -> Self {
        Self { epoch, ..Self::default() }
    }
}

/// A row whose turn has come.
#[derive(Clone)]
pub(crate) enum Drawn {
    /// The number of a record, which has not been read yet.
    Record(u64),
    /// A row of a pool, which is tokenized to learn where its rows start.
    Packed(Row),
}

/// One pass over the data after another, without end.
pub(crate) struct Stream {
    /// `None` keeps the files' order.
    seed: Option<u64>,
    position: Position,
    /// The rows of the next item, once it has been read.
    open: Option<Vec<Drawn>>,
}

/// Where a shuffle of `len` things puts one, with no list of them: a Feistel network, applied until its
/// result is among them.
fn shuffled(key: u64, len: u64, mut index: u64) -> u64 {
    let half = (len.max(256) - 1).ilog2() / 2 + 1;
    let mask = (1 << half) - 1;
    loop {
        let round = |(left, right), number| (right, left ^ (mix(mix(key, number), right) & mask));
        let (left, right) = (0..8).fold((index >> half, index & mask), round);
        index = left << half | right;
        if index < len {
            return index;
        }
    }
}

impl Stream {
    pub(crate) fn new(seed: Option<u64>, position: Position) -> Self {
        Self { seed, position, open: None }
    }

    pub(crate) fn position(&self) -> Position {
        self.position
    }

    /// The next `count` rows. If it `ends_with_epoch`, they are fewer once that is over.
    pub(crate) fn batch(
        &mut self,
        data: &Data,
        source: &Source,
        count: usize,
        ends_with_epoch: bool,
    ) -> Result<Vec<Drawn>> {
        let mut batch = Vec::new();
        while batch.len() < count {
            let Position { epoch, rows, items, within } = self.position;
            let key = self.seed.map(|seed| mix(mix(0, seed), epoch));
            let place =
                |key: Option<u64>, len, index| key.map_or(index, |key| shuffled(key, len, index));
            let open = match self.open.take() {
                Some(open) => open,
                None if items < data.items() => {
                    data.item(place(key, data.items(), items), source)?
                }
                None => Vec::new(),
            };
            if within < open.len() {
                let row = place(key.map(|key| mix(key, !items)), open.len() as u64, within as u64);
                batch.push(open[row as usize].clone());
                (self.position.rows, self.position.within) = (rows + 1, within + 1);
            }
            if within + 1 < open.len() {
                self.open = Some(open);
            } else if items + 1 < data.items() {
                (self.position.items, self.position.within) = (items + 1, 0);
            } else if self.position.rows == 0 {
                return Err(problem(
                    &data.index.files[0].path,
                    None,
                    "there is nothing to predict",
                ));
            } else {
                self.position = Position::start_of(epoch + 1);
                if ends_with_epoch && !batch.is_empty() {
                    break;
                }
            }
        }
        Ok(batch)
    }
}

#[cfg(test)]
mod tests {
    use super::shuffled;

    #[test]
    fn a_shuffle_takes_everything_once_and_follows_its_key() {
        for len in [1, 2, 50, 256, 257, 5000] {
            let [one, other] =
                [1, 2].map(|key| Vec::from_iter((0..len).map(|it| shuffled(key, len, it))));
            let mut sorted = one.clone();
            sorted.sort_unstable();
            assert!(
                sorted.iter().copied().eq(0..len) && (len < 50 || one != other && one != sorted)
            );
        }
    }
}
