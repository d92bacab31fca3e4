//! A server's pieces: their values, their optimizers, and the sums of a lockstep step.

use rankwise_engine::Result;
use rankwise_engine::gradient::{Gradient, TreeSum};
use rankwise_engine::update::{Rates, Task, squares};

use super::Holding;
use super::protocol::{Payload, Reply, Selection, violation};

struct Piece {
    holding: Holding,
    values: Vec<f32>,
    /// The gradients of the round that is still open.
    arriving: TreeSum,
    /// Their sum in the round before, until it is applied.
    summed: Option<Gradient>,
}

impl Piece {
    fn apply(&mut self, gradient: &Gradient, rates: Rates) {
        self.holding.optimizer.step(&mut self.values, gradient.view(), rates).for_each(Task::run);
    }
}

pub(super) struct ServedPieces(Vec<Piece>);

impl ServedPieces {
    pub(super) fn new(holdings: Vec<Holding>) -> Self {
        let empty = |holding| Piece {
            holding,
            values: Vec::new(),
            arriving: TreeSum::default(),
            summed: None,
        };
        Self(holdings.into_iter().map(empty).collect())
    }

    pub(super) fn load(&mut self, piece: usize, values: Vec<f32>) -> Result<()> {
        let fits = |piece: &&mut Piece| piece.holding.rows * piece.holding.width == values.len();
        let piece = self.0.get_mut(piece).filter(fits);
        piece.ok_or_else(|| violation("first values fit no variable"))?.values = values;
        Ok(())
    }

    pub(super) fn save(&self, piece: usize) -> Result<Reply> {
        let Piece { values, holding, .. } = self.find(piece, None)?;
        let (steps, moments) = holding.optimizer.state();
        let arrays = [values].into_iter().chain(moments).map(|array| match array.is_empty() {
            true => vec![0.0; values.len()].into(),
            false => array.clone().into(),
        });
        Ok(Reply::State(steps, arrays.collect()))
    }

    pub(super) fn restore(&mut self, piece: usize, steps: u64, arrays: Vec<Payload>) -> Result<()> {
        let Piece { values, holding, .. } = self.find(piece, None)?;
        let lens = vec![values.len(); 1 + holding.optimizer.state().1.len()];
        if !arrays.iter().map(|array| array.values.len()).eq(lens) {
            return Err(violation("a state does not fit its variable"));
        }
        let mut arrays = arrays.into_iter().map(|array| array.values);
        self.0[piece].values = arrays.next().unwrap_or_default();
        self.0[piece].holding.optimizer.restore(steps, arrays);
        Ok(())
    }

    /// A piece that has its values and these rows.
    fn find(&self, piece: usize, rows: Option<&[usize]>) -> Result<&Piece> {
        let fits = |Piece { holding, values, .. }: &&Piece| {
            let rows = rows.unwrap_or_default();
            values.len() == holding.rows * holding.width
                && rows.is_sorted_by(|one, next| one < next)
                && rows.last().is_none_or(|&last| last < holding.rows)
        };
        self.0.get(piece).filter(fits).ok_or_else(|| violation("there is no such variable or row"))
    }

    pub(super) fn read(&self, (piece, rows): &Selection) -> Result<Payload> {
        let Piece { values, holding: Holding { width, .. }, .. } =
            self.find(*piece, rows.as_deref())?;
        let Some(rows) = rows else { return Ok(values.clone().into()) };
        let rows = Vec::from_iter(rows.iter().map(|row| &values[row * width..][..*width]));
        Ok(rows.concat().into())
    }

    /// Adds a worker's gradient to the open round, or gives it back if its piece has no rounds.
    pub(super) fn accept(
        &mut self,
        worker: usize,
        piece: usize,
        gradient: Gradient,
    ) -> Result<Option<Gradient>> {
        let Holding { rows, width, is_sparse, is_lockstep, .. } =
            self.find(piece, gradient.rows.as_deref())?.holding;
        let len = gradient.rows.as_ref().map_or(rows, Vec::len) * width;
        if is_sparse != gradient.rows.is_some() || gradient.values.len() != len {
            return Err(violation("a gradient does not fit its variable"));
        }
        if !is_lockstep {
            return Ok(Some(gradient));
        }
        self.0[piece].arriving.insert(worker, gradient);
        Ok(None)
    }

    /// Applies a gradient that [`accept`](Self::accept) gave back.
    pub(super) fn apply(&mut self, piece: usize, gradient: &Gradient, rates: Rates) {
        self.0[piece].apply(gradient, rates);
    }

    /// Ends the open round, and returns the sum of the squares of its sums.
    pub(super) fn close_round(&mut self) -> f64 {
        self.0.iter_mut().for_each(|piece| piece.summed = piece.arriving.take());
        let counted = self.0.iter().filter(|piece| piece.holding.is_counted);
        let sums = counted.filter_map(|piece| piece.summed.as_ref());
        sums.fold(0.0, |total, sum| total + squares(&sum.values))
    }

    /// Applies the closed round's sums, or with `None` drops them.
    pub(super) fn apply_round(&mut self, rates: Option<Rates>) {
        for piece in &mut self.0 {
            if let Some((sum, rates)) = piece.summed.take().zip(rates) {
                piece.apply(&sum, rates);
            }
        }
    }
}
