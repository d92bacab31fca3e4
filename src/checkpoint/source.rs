//! Each rank reads the ranges that it now owns, whoever wrote them.

use std::collections::BTreeSet;
use std::ops::Range;
use std::path::Path;

use rankwise_engine::error;

use super::load::read;
use super::manifest::{Manifest, RESIDUALS, RangeRecord, file_name, roles};
use super::parts::Parts;
use crate::mesh::Window;
use crate::params::{ParamState, Residuals, Variable};
use crate::{Mesh, Result, Slice};

/// A checkpoint that is known to fit.
pub(super) struct Source<'a> {
    pub(super) folder: &'a Path,
    pub(super) manifest: &'a Manifest,
}

impl Source<'_> {
    /// The slice that a rank held, which must be one of those that were checked.
    fn slice(&self, rank: usize, Variable { name, .. }: &Variable) -> Result<Option<Slice>> {
        let slice = self.manifest.record(self.folder, rank)?.slices.get(name).copied();
        match self.manifest.parts.get(name).is_some_and(|parts| parts.has(slice)) {
            true => Ok(slice),
            false => {
                let problem = format!("rank {rank} has an unknown slice of {name:?}");
                Err(error::checkpoint(self.folder, problem))
            }
        }
    }

    /// Goes through what one rank's tensor, which is the `saved` range of its slice, has of the
    /// `wanted` range of `variable`. It calls `take` with each value and its place in that range.
    fn scan(
        &self,
        (rank, role, slice): (usize, &str, Option<Slice>),
        variable: &Variable,
        [saved, wanted]: [Range<usize>; 2],
        mut take: impl FnMut(usize, f32),
    ) -> Result<()> {
        let (name, bytes) = (&variable.name, (saved.len() * size_of::<f32>()) as u64);
        let window = Window::new(&variable.whole_shape(), slice);
        let runs = window.overlaps(saved, (&variable.window(), wanted));
        if runs.is_empty() {
            return Ok(());
        }
        let path = self.folder.join(file_name(role, rank));
        let record = self.manifest.record(self.folder, rank)?;
        let extent = record.files.get(role).and_then(|file| file.tensors.get(name));
        let extent = extent.filter(|extent| extent.bytes == bytes).ok_or_else(|| {
            error::checkpoint(&path, format!("the manifest gives it no {name:?}"))
        })?;
        let (mut index, mut runs) = (0_usize, runs.into_iter().peekable());
        read(&path, *extent, |bytes| {
            for &word in bytes.as_chunks().0 {
                if let Some(&(from, to, len)) = runs.peek().filter(|(from, ..)| index >= *from) {
                    take(to + index - from, f32::from_le_bytes(word));
                    runs.next_if(|_| index + 1 == from + len);
                }
                index += 1;
            }
        })
    }

    fn saved(
        &self,
        variable: &Variable,
    ) -> impl Iterator<Item = (usize, Option<Slice>, RangeRecord)> {
        self.manifest.parts.get(&variable.name).into_iter().flat_map(Parts::saved)
    }

    /// Checks that this host sees, at their full size, the files of the ranks that have saved any of these ranges.
    pub(super) fn check_sizes<'v>(
        &self,
        wanted: impl Iterator<Item = (&'v Variable, Range<usize>)>,
    ) -> Result<()> {
        let mut ranks = BTreeSet::new();
        for (variable, wanted) in wanted {
            for (rank, slice, it) in self.saved(variable) {
                let window = Window::new(&variable.whole_shape(), slice);
                let theirs = (&variable.window(), wanted.clone());
                if !ranks.contains(&rank)
                    && !window.overlaps(it.start..it.start + it.len, theirs).is_empty()
                {
                    ranks.insert(rank);
                }
            }
        }
        ranks.into_iter().try_for_each(|rank| {
            self.manifest.record(self.folder, rank)?.check_sizes(self.folder, rank)
        })
    }

    /// A range of the variable's weights, or of one of its moments.
    pub(super) fn array(
        &self,
        role: &str,
        variable: &Variable,
        wanted: Range<usize>,
    ) -> Result<Vec<f32>> {
        let mut values = vec![0.0; wanted.len()];
        for (rank, slice, it) in self.saved(variable) {
            let ranges = [it.start..it.start + it.len, wanted.clone()];
            self.scan((rank, role, slice), variable, ranges, |index, value| values[index] = value)?;
        }
        Ok(values)
    }

    pub(super) fn part(&self, variable: &Variable, wanted: Range<usize>) -> Result<ParamState> {
        let arrays = roles(self.manifest.model.moments).into_iter();
        let mut moments = arrays
            .map(|role| self.array(&role, variable, wanted.clone()))
            .collect::<Result<Vec<_>>>()?;
        let steps = self.saved(variable).map(|(.., range)| range.updates).max().unwrap_or(0);
        Ok(ParamState { steps, weights: moments.remove(0), moments })
    }

    /// The residuals of the old data ranks are dealt out to the new ones. They belong to the sum over
    /// those ranks, so they grow with that number.
    pub(super) fn residuals(&self, variable: &Variable, mesh: &Mesh) -> Result<Residuals> {
        // A pipeline saves none, and its first ranks know only their own stage's slices.
        if !self.manifest.record(self.folder, 0)?.files.contains_key(RESIDUALS[0]) {
            return Ok(Residuals {
                own: vec![0.0; variable.size()],
                summed: vec![0.0; variable.size()],
            });
        }
        let (saved, data) = (&self.manifest.ranks, mesh.data_and_context());
        let tp_size = self.manifest.tp_size.unwrap_or(1).clamp(1, saved.len());
        let groups = saved.len() / tp_size;
        let slices = (0..tp_size).map(|place| self.slice(place, variable));
        let slices = slices.collect::<Result<Vec<_>>>()?;
        let places = match mesh.tp_rank() {
            own if tp_size == mesh.tp_size() && slices[own] == variable.slice() => vec![own],
            _ => (0..tp_size).filter(|&it| !slices[..it].contains(&slices[it])).collect(),
        };
        let scale = data.size() as f32 / groups as f32;
        let [own, summed] = RESIDUALS.map(|role| {
            let mut sums = vec![0.0; variable.size()];
            let dealt = (data.rank()..groups).step_by(data.size());
            let ranks = dealt.flat_map(|group| places.iter().map(move |it| group * tp_size + it));
            for rank in ranks {
                let file = self.manifest.record(self.folder, rank)?.files.get(role);
                if !file.is_some_and(|it| it.tensors.contains_key(&variable.name)) {
                    continue;
                }
                let slice = self.slice(rank, variable)?;
                let ranges =
                    [0..Window::new(&variable.whole_shape(), slice).len(), 0..variable.size()];
                self.scan((rank, role, slice), variable, ranges, |index, value| {
                    sums[index] += value * scale
                })?;
            }
            Ok::<_, crate::Error>(sums)
        });
        Ok(Residuals { own: own?, summed: summed? })
    }
}
