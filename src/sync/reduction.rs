//! Gradients that are reduced together, and the calls that do it.

use half::f16;
use rankwise_engine::error;
use rankwise_engine::gradient::{Gradient, TreeSum};
use rankwise_engine::kernel::compress::{ABSENT, accumulate, pack, packed_len, unpack};

use super::Compressor;
use crate::{Group, ReduceOp, Result};

/// What goes to the lane with a reduction, and comes back.
#[derive(Default)]
pub(super) struct Contents {
    /// This rank's before the reduction, and the result after it.
    pub(super) gradient: Gradient,
    /// What rounding has lost of this rank's gradients, and of the sums of its slice.
    pub(super) residuals: [Vec<f32>; 2],
    packed: [Vec<f16>; 3],
}

/// How a bucket is reduced.
#[derive(Clone)]
pub(super) struct Reduction {
    pub(super) group: Group,
    pub(super) op: ReduceOp,
    pub(super) compressor: Compressor,
    /// The length of a row, if the bucket is one sparse piece.
    pub(super) row_width: Option<usize>,
    /// The number of its values when it is dense.
    pub(super) len: usize,
}

impl Reduction {
    /// Compressed, each rank sums a slice of this length.
    pub(super) fn slice_len(&self) -> usize {
        self.len.div_ceil(self.group.size())
    }

    fn padded_len(&self) -> usize {
        match self.compressor {
            Compressor::NoneCompressor => self.len,
            _ => self.slice_len() * self.group.size(),
        }
    }

    pub(super) fn has_feedback(&self) -> bool {
        self.compressor == Compressor::HorovodCompressorEF
    }

    /// Its dense values take up memory only once they are [used](Self::values).
    pub(super) fn allocate(&self) -> Result<Contents> {
        let mut contents = Contents::default();
        let dense_len = if self.row_width.is_some() { 0 } else { self.padded_len() };
        let reserved = contents.gradient.values.try_reserve_exact(dense_len);
        reserved.map_err(|error| error::system("allocate the gradients", error))?;
        if self.has_feedback() {
            contents.residuals =
                [self.padded_len(), dense_len.min(self.slice_len())].map(|len| vec![0.0; len]);
        }
        Ok(contents)
    }

    pub(super) fn values<'a>(&self, contents: &'a mut Contents) -> &'a mut [f32] {
        contents.gradient.values.resize(self.padded_len(), ABSENT);
        &mut contents.gradient.values
    }

    pub(super) async fn run(self, mut contents: Contents) -> Result<Contents> {
        let values = &mut contents.gradient.values;
        match (self.row_width, self.compressor) {
            (None, Compressor::NoneCompressor) => {
                let group = self.group.room(size_of_val(&values[..])).await;
                *values = group.all_reduce(std::mem::take(values), self.op).await?;
                return Ok(contents);
            }
            (None, _) => self.sum_packed(&mut contents).await?,
            (Some(width), _) => self.sum_rows(&mut contents, width).await?,
        }
        if self.op == ReduceOp::Average {
            let ranks = self.group.size() as f32;
            contents.gradient.values.iter_mut().for_each(|sum| *sum /= ranks);
        }
        Ok(contents)
    }

    /// Each rank gets all ranks' share of its slice, and sends their sum to all.
    async fn sum_packed(&self, contents: &mut Contents) -> Result<()> {
        let Contents { gradient: Gradient { values, .. }, residuals: [own, summed], packed } =
            contents;
        let (slice, ranks) = (self.slice_len(), self.group.size());
        if slice == 0 {
            return Ok(());
        }
        let ([mut sent, mut received, mut sum], part) = (std::mem::take(packed), packed_len(slice));
        for (buffer, parts) in [(&mut sent, ranks), (&mut received, ranks), (&mut sum, 1)] {
            buffer.resize(parts * part, f16::ZERO);
        }
        let mut residuals = own.chunks_mut(slice);
        for (values, packed) in values.chunks(slice).zip(sent.chunks_mut(part)) {
            pack(values, residuals.next(), packed);
        }
        let bytes = 2 * size_of_val(&sent[..]);
        (sent, received) = self.group.room(bytes).await.all_to_all(sent, received).await?;

        let sums = &mut values[..slice];
        sums.fill(ABSENT);
        received.chunks(part).for_each(|packed| accumulate(packed, sums));
        pack(sums, self.has_feedback().then_some(summed), &mut sum);
        (sum, received) = self.group.room(bytes).await.all_gather(sum, received).await?;

        received.chunks(part).zip(values.chunks_mut(slice)).for_each(|(from, to)| unpack(from, to));
        *packed = [sent, received, sum];
        Ok(())
    }

    /// Every rank gets all ranks' rows, and sums them as a dense all-reduce would.
    async fn sum_rows(&self, contents: &mut Contents, width: usize) -> Result<()> {
        let Gradient { rows, values } = std::mem::take(&mut contents.gradient);
        let (rows, ranks) = (rows.unwrap_or_default(), self.group.size());
        let counts = self.gather(vec![rows.len() as u64], &vec![1; ranks]).await?;
        let counts = Vec::from_iter(counts.iter().map(|count| count[0] as usize));
        let all_rows = self.gather(rows.iter().map(|&row| row as u64).collect(), &counts).await?;

        let lens = Vec::from_iter(counts.iter().map(|count| count * width));
        let all_values = if self.compressor == Compressor::NoneCompressor {
            self.gather(values, &lens).await?
        } else {
            let packed = self.pack_rows(&rows, &values, &mut contents.residuals[0], width);
            let packed_lens = Vec::from_iter(lens.iter().copied().map(packed_len));
            let unpacked = |(packed, len): (Vec<f16>, usize)| {
                let mut values = vec![0.0; len];
                unpack(&packed, &mut values);
                values
            };
            self.gather(packed, &packed_lens).await?.into_iter().zip(lens).map(unpacked).collect()
        };
        let mut sum = TreeSum::default();
        for (rank, (rows, values)) in all_rows.into_iter().zip(all_values).enumerate() {
            let rows = Some(rows.into_iter().map(|row| row as usize).collect());
            sum.insert(rank, Gradient { rows, values });
        }
        contents.gradient = sum.take().unwrap_or_default();
        Ok(())
    }

    /// A row's residual waits in `table` until that row is next sent.
    fn pack_rows(
        &self,
        rows: &[usize],
        values: &[f32],
        table: &mut [f32],
        width: usize,
    ) -> Vec<f16> {
        let mut packed = vec![f16::ZERO; packed_len(values.len())];
        if !self.has_feedback() {
            pack(values, None, &mut packed);
            return packed;
        }
        let mut residuals =
            Vec::from_iter(rows.iter().map(|row| &table[row * width..][..width])).concat();
        pack(values, Some(&mut residuals), &mut packed);
        for (row, residuals) in rows.iter().zip(residuals.chunks(width.max(1))) {
            table[row * width..][..width].copy_from_slice(residuals);
        }
        packed
    }

    /// Each rank's `own`, whose lengths are `lens`.
    async fn gather<T: crate::Element>(&self, own: Vec<T>, lens: &[usize]) -> Result<Vec<Vec<T>>> {
        let all = vec![T::default(); lens.iter().sum()];
        let group = self.group.room(size_of_val(&own[..]) + size_of_val(&all[..])).await;
        let mut all = group.all_gather_uneven(own, all, lens).await?.1.into_iter();
        Ok(lens.iter().map(|&len| all.by_ref().take(len).collect()).collect())
    }
}
