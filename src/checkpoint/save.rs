//! Each rank writes its part into a draft, and rank 0 makes that a checkpoint.

use std::collections::BTreeMap;
use std::io;
use std::path::{Path, PathBuf};

use rankwise_engine::error;

use super::manifest::{
    FileRecord, Manifest, Model, RESIDUALS, RangeRecord, RankRecord, USER, file_name, roles,
};
use super::tensors::Writer;
use super::{Checkpoints, Progress, folder};
use crate::group::agreement::all_gather_object;
use crate::params::{ParamState, ParamStore, Variable};
use crate::{DType, Result};

const MAX_USER_BYTES: usize = 1 << 30;

pub(super) fn save(
    Checkpoints { folder, kept, spared }: &Checkpoints,
    store: &mut ParamStore,
    progress: &Progress,
) -> Result<PathBuf> {
    let (group, variables) = super::begin(store)?;
    let is_first = group.rank() == 0;
    // This also waits for all ranks' steps, so that the servers stand still.
    let begun = all_gather_object(
        &group,
        "a checkpoint is begun",
        if is_first { folder::begin(folder) } else { Ok(0) },
    )?;
    let checkpoint = folder.join(folder::name(begun[0]));
    let draft = folder::draft_of(&checkpoint);

    let own = write_own(&draft, group.rank(), store, &variables, progress);
    let own = own.and_then(|record| record.write(&draft, group.rank()));
    let committed = all_gather_object(&group, "a checkpoint is written", own).and_then(|ranks| {
        let (optimizer, moments) = store.optimizer();
        let shapes = variables.iter().map(|(_, it)| (it.name.clone(), it.whole_shape())).collect();
        let tp_size = store.slicing.mesh.tensor().map(crate::Group::size);
        let model = Model { optimizer: optimizer.to_owned(), moments, shapes };
        let commit = || {
            Manifest::of_draft(&draft, model, tp_size, ranks)?.write(&draft)?;
            folder::commit(&checkpoint, folder)?;
            folder::prune(folder, *kept, spared.as_deref())
        };
        all_gather_object(&group, "a checkpoint is whole", if is_first { commit() } else { Ok(()) })
    });
    if is_first && committed.is_err() {
        // The disk may be full of it. If this fails, the next save clears it away.
        let _ = std::fs::remove_dir_all(draft);
    }
    committed.map(|_| checkpoint)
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
        Ok(())
    }

    fn finish(self) -> Result<(String, FileRecord)> {
        Ok((
            self.role,
            FileRecord { bytes: self.writer.finish().map_err(failed(&self.path))?, ..self.record },
        ))
    }
}

fn write_own(
    draft: &Path,
    rank: usize,
    store: &mut ParamStore,
    variables: &[(usize, Variable)],
    Progress { step, data_position, user_bytes }: &Progress,
) -> Result<RankRecord> {
    let originals = variables.iter().filter(|(index, _)| !store.slicing.is_copy(*index));
    let own = Vec::from_iter(
        originals.filter_map(|(index, it)| Some((*index, it, store.saved_range(*index)?))),
    );
    let lens = Vec::from_iter(own.iter().map(|(_, variable, range)| (*variable, range.len())));
    let files = roles(store.optimizer().1).into_iter().filter(|_| !own.is_empty());
    let mut files = files
        .map(|role| OpenFile::create(draft, rank, &role, &lens))
        .collect::<Result<Vec<_>>>()?;
    let mut ranges = BTreeMap::new();
    for (index, Variable { name, .. }, range) in own {
        let ParamState { steps, weights, moments } = store.state_dict(index)?;
        // It would take the place of a checkpoint that can be used.
        if !weights.iter().all(|weight| weight.is_finite()) {
            return Err(error::checkpoint(draft, format!("{name:?} is not finite")));
        }
        let arrays = [weights].into_iter().chain(moments);
        files.iter_mut().zip(arrays).try_for_each(|(file, values)| file.write(name, &values))?;
        ranges.insert(
            name.clone(),
            RangeRecord { start: range.start, len: range.len(), updates: steps },
        );
    }

    let owing =
        Vec::from_iter(variables.iter().filter(|(index, _)| store.reducer().has_residuals(*index)));
    if !owing.is_empty() {
        let lens = Vec::from_iter(owing.iter().map(|(_, variable)| (variable, variable.size())));
        let [own, summed] = RESIDUALS.map(|role| OpenFile::create(draft, rank, role, &lens));
        let (mut own, mut summed) = (own?, summed?);
        for (index, Variable { name, .. }) in owing {
            let residuals = store.reducer().residuals(*index).ok_or(crate::Error::Closed)?;
            own.write(name, &residuals.own).and_then(|()| summed.write(name, &residuals.summed))?;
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
    let files = files.into_iter().map(OpenFile::finish).collect::<Result<_>>()?;
    let slices =
        variables.iter().filter_map(|(_, it)| Some((it.name.clone(), it.slice()?))).collect();
    Ok(RankRecord { step: *step, data_position: *data_position, ranges, files, slices })
}
