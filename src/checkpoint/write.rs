//! One rank's files in a checkpoint's draft.

use std::collections::{BTreeMap, HashMap};
use std::io;
use std::ops::Range;
use std::path::{Path, PathBuf};

use rankwise_engine::error;

use super::Progress;
use super::check_in::CheckIn;
use super::manifest::{FileRecord, RESIDUALS, RangeRecord, RankRecord, USER, file_name, roles};
use super::tensors::Writer;
use crate::params::{ParamState, ParamStore, Residuals, Variable};
use crate::{DType, Error, Result, Slice};

const MAX_USER_BYTES: usize = 1 << 30;

/// Where a save takes each variable's values from, once.
pub(super) trait Values {
    fn state(&mut self, variable: usize) -> Result<ParamState>;
    fn residuals(&mut self, variable: usize) -> Result<Residuals>;
}

impl Values for ParamStore {
    fn state(&mut self, variable: usize) -> Result<ParamState> {
        self.state_dict(variable)
    }

    fn residuals(&mut self, variable: usize) -> Result<Residuals> {
        self.reducer().residuals(variable).ok_or(Error::Closed)
    }
}

/// A copy of a [`Share`]'s values, which shrinks as it is written.
#[derive(Default)]
pub(super) struct Copies {
    states: HashMap<usize, ParamState>,
    residuals: HashMap<usize, Residuals>,
}

impl Values for Copies {
    fn state(&mut self, variable: usize) -> Result<ParamState> {
        self.states.remove(&variable).ok_or(Error::Closed)
    }

    fn residuals(&mut self, variable: usize) -> Result<Residuals> {
        self.residuals.remove(&variable).ok_or(Error::Closed)
    }
}

/// Makes each state when it is written. It has no residuals.
#[cfg(feature = "train")]
pub(super) struct OnDemand<F>(pub(super) F);

#[cfg(feature = "train")]
impl<F: FnMut(usize) -> ParamState> Values for OnDemand<F> {
    fn state(&mut self, variable: usize) -> Result<ParamState> {
        Ok(self.0(variable))
    }

    fn residuals(&mut self, _: usize) -> Result<Residuals> {
        Err(Error::Closed)
    }
}

/// What one rank saves of a store.
pub(super) struct Share {
    rank: usize,
    moments: usize,
    ranges: Vec<(usize, Variable, Range<usize>)>,
    /// The variables that have residuals.
    owing: Vec<(usize, Variable)>,
    slices: BTreeMap<String, Slice>,
}

impl Share {
    pub(super) fn new(store: &ParamStore, rank: usize, variables: &[(usize, Variable)]) -> Self {
        let originals = variables.iter().filter(|(index, _)| !store.slicing.is_copy(*index));
        let ranges = originals
            .filter_map(|(index, it)| Some((*index, it.clone(), store.saved_range(*index)?)));
        let owing = variables.iter().filter(|(index, _)| store.reducer().has_residuals(*index));
        let slices = variables.iter().filter_map(|(_, it)| Some((it.name.clone(), it.slice()?)));
        Self {
            rank,
            moments: store.optimizer().1,
            ranges: ranges.collect(),
            owing: owing.cloned().collect(),
            slices: slices.collect(),
        }
    }

    /// Whole variables, at which the ranks of `group` take turns.
    #[cfg(feature = "train")]
    pub(super) fn in_turns(group: &crate::Group, moments: usize, variables: &[&Variable]) -> Self {
        let own = variables.iter().enumerate().skip(group.rank()).step_by(group.size());
        let ranges = own.map(|(index, &it)| (index, it.clone(), 0..it.size())).collect();
        Self { rank: group.rank(), moments, ranges, owing: Vec::new(), slices: BTreeMap::new() }
    }

    pub(super) fn copy(&self, store: &mut ParamStore) -> Result<Copies> {
        let mut copy = Copies::default();
        for &(index, ..) in &self.ranges {
            copy.states.insert(index, store.state(index)?);
        }
        for &(index, _) in &self.owing {
            copy.residuals.insert(index, store.residuals(index)?);
        }
        Ok(copy)
    }

    pub(super) fn write(
        self,
        draft: &Path,
        values: &mut impl Values,
        Progress { step, data_position, user_bytes }: &Progress,
        check_in: &mut CheckIn,
    ) -> Result<RankRecord> {
        let Self { rank, moments, ranges: own, owing, slices } = self;
        let lens = Vec::from_iter(own.iter().map(|(_, variable, range)| (variable, range.len())));
        let files = roles(moments).into_iter().filter(|_| !own.is_empty());
        let mut files = files
            .map(|role| OpenFile::create(draft, rank, &role, &lens))
            .collect::<Result<Vec<_>>>()?;
        let mut ranges = BTreeMap::new();
        for (index, Variable { name, .. }, range) in own {
            let ParamState { steps, weights, moments } = values.state(index)?;
            // It would take the place of a checkpoint that can be used.
            if !weights.iter().all(|weight| weight.is_finite()) {
                return Err(error::checkpoint(draft, format!("{name:?} is not finite")));
            }
            for (file, array) in files.iter_mut().zip([weights].into_iter().chain(moments)) {
                file.write(&name, &array).and_then(|()| check_in.if_due())?;
            }
            ranges
                .insert(name, RangeRecord { start: range.start, len: range.len(), updates: steps });
        }

        if !owing.is_empty() {
            let lens =
                Vec::from_iter(owing.iter().map(|(_, variable)| (variable, variable.size())));
            let [own, summed] = RESIDUALS.map(|role| OpenFile::create(draft, rank, role, &lens));
            let (mut own, mut summed) = (own?, summed?);
            for (index, Variable { name, .. }) in &owing {
                let residuals = values.residuals(*index)?;
                own.write(name, &residuals.own)?;
                summed.write(name, &residuals.summed).and_then(|()| check_in.if_due())?;
            }
            files.extend([own, summed]);
        }

        let path = draft.join(file_name(USER, rank));
        if user_bytes.len() > MAX_USER_BYTES {
            return Err(error::checkpoint(&path, "a rank may give at most 1 GiB of its own"));
        }
        if !user_bytes.is_empty() {
            let mut writer = Writer::raw(&path).map_err(failed(&path))?;
            let header = writer.append(user_bytes).map_err(failed(&path))?;
            let record = FileRecord { bytes: 0, header, tensors: BTreeMap::new() };
            files.push(OpenFile { path, role: USER.to_owned(), writer, record });
        }
        let files = files.into_iter().map(|file| check_in.if_due().and_then(|()| file.finish()));
        let files = files.collect::<Result<_>>()?;
        Ok(RankRecord { step: *step, data_position: *data_position, ranges, files, slices })
    }
}

/// One of this rank's files, while it is written.
struct OpenFile {
    path: PathBuf,
    role: String,
    writer: Writer,
    record: FileRecord,
}

pub(super) fn failed(path: &Path) -> impl Fn(io::Error) -> crate::Error {
    move |cause| match cause.kind() {
        io::ErrorKind::NotFound => {
            error::checkpoint(path, format!("{cause}; all ranks must see one folder"))
        }
        _ => error::checkpoint(path, cause),
    }
}

impl OpenFile {
    /// A range that is not all of its variable is flat.
    fn create(
        draft: &Path,
        rank: usize,
        role: &str,
        tensors: &[(&Variable, usize)],
    ) -> Result<Self> {
        let path = draft.join(file_name(role, rank));
        let shapes = tensors.iter().map(|&(it, len)| {
            (&*it.name, if len == it.size() { it.shape.clone() } else { vec![len] }, DType::F32)
        });
        let (writer, header) = Writer::create(&path, shapes).map_err(failed(&path))?;
        Ok(Self {
            role: role.to_owned(),
            writer,
            record: FileRecord { bytes: 0, header, tensors: BTreeMap::new() },
            path,
        })
    }

    fn write(&mut self, name: &str, values: &[f32]) -> Result<()> {
        self.record
            .tensors
            .insert(name.to_owned(), self.writer.tensor(values).map_err(failed(&self.path))?);
        self.writer.limit_unflushed().map_err(failed(&self.path))
    }

    fn finish(self) -> Result<(String, FileRecord)> {
        Ok((
            self.role,
            FileRecord { bytes: self.writer.finish().map_err(failed(&self.path))?, ..self.record },
        ))
    }
}
