//! Checks a checkpoint, and has each rank take its part.

use std::fs::File;
use std::os::unix::fs::FileExt;
use std::path::Path;

use rankwise_engine::error;

use super::Progress;
use super::manifest::{Manifest, Model, RESIDUALS, RankEntry, USER, file_name, roles};
use super::source::Source;
use super::tensors::Extent;
use crate::group::agreement::{agree_on, all_gather_object};
use crate::params::{ParamStore, Variable};
use crate::{Group, Result};

/// A file is checked in pieces of this size.
const PIECE: u64 = 1 << 20;

pub(super) fn load(folder: &Path, store: &mut ParamStore) -> Result<Vec<Progress>> {
    let (group, variables) = super::begin(store)?;
    let checked = Manifest::read(folder).and_then(|manifest| {
        check_fit(&manifest, store, &variables)
            .map_err(|problem| error::checkpoint(folder, problem))?;
        check_files(folder, &manifest, &group)?;
        let wanted = variables.iter().map(|(index, it)| (it, store.loaded_range(*index)));
        Source { folder, manifest: &manifest }.check_sizes(wanted)?;
        Ok((progress(folder, &manifest)?, manifest))
    });
    let outcome = checked.as_ref().map(drop).map_err(Clone::clone);
    all_gather_object(&group, "a checkpoint is checked", outcome)?;
    let (progress, manifest) = checked?;

    let mut replace = || {
        agree_on(&group, "their checkpoints", "checksum", Ok(manifest.checksum().to_string()))?;
        let source = Source { folder, manifest: &manifest };
        for (index, variable) in &variables {
            store.load_state_dict(*index, source.part(variable, store.loaded_range(*index))?)?;
            if store.reducer().has_residuals(*index) {
                store.set_residuals(*index, &source.residuals(variable, &store.slicing.mesh)?)?;
            }
        }
        all_gather_object(&group, "a checkpoint is read", Ok(()))?;
        store.finish_loading(progress.first().map_or(0, |it| it.step))?;
        // No worker may change the values before all have them.
        group.blocking().barrier()
    };
    let replaced = replace();
    store.or_fail(replaced)?;
    if group.rank() > 0 {
        return Ok(progress);
    }
    let owed = manifest.record(folder, 0)?.files.get(RESIDUALS[0]).map(|file| &file.tensors);
    let is_dropped = |(index, it): &&(usize, Variable)| {
        owed.is_some_and(|owed| owed.contains_key(&it.name))
            && !store.reducer().has_residuals(*index)
    };
    if let dropped @ 1.. = variables.iter().filter(is_dropped).count() {
        tracing::warn!(
            "{dropped} variables no longer have error feedback, so their residuals are dropped"
        );
    }
    Ok(progress)
}

fn check_fit(
    manifest: &Manifest,
    store: &ParamStore,
    variables: &[(usize, Variable)],
) -> Result<(), String> {
    let ((name, moments), Model { optimizer, moments: saved, .. }) =
        (store.optimizer(), &manifest.model);
    if (name, moments) != (optimizer, *saved) {
        return Err(format!(
            "its optimizer is {optimizer:.20} with {saved} moments, and this one is {name} with {moments}"
        ));
    }
    check_variables(manifest, &super::of_all_stages(store, variables))
}

/// Checks that it has all of each of these variables, and no other.
pub(super) fn check_variables(manifest: &Manifest, variables: &[&Variable]) -> Result<(), String> {
    let shapes = &manifest.model.shapes;
    for variable @ Variable { name, .. } in variables {
        let shape = &variable.whole_shape();
        match shapes.get(name) {
            None => return Err(format!("it has no variable {name:?}")),
            Some(saved) if saved != shape => {
                return Err(format!("{name:?} has the shape {saved:?} there, and {shape:?} here"));
            }
            Some(_) => {}
        }
        if !manifest.parts.get(name).is_some_and(|it| it.make_up(shape, manifest.ranks.len())) {
            return Err(format!("its ranks' parts do not make up {name:?}"));
        }
    }
    let extra = shapes.keys().find(|saved| variables.iter().all(|it| it.name != **saved));
    extra.map_or(Ok(()), |name| Err(format!("the model has no variable {name:?} to train")))
}

/// Reads an extent piece by piece, and then checks its sum.
pub(super) fn read(
    path: &Path,
    Extent { offset, bytes, crc32 }: Extent,
    mut take: impl FnMut(&[u8]),
) -> Result<()> {
    let mut read = || {
        let (file, mut sum) = (File::open(path)?, crc32fast::Hasher::new());
        let mut buffer = vec![0; bytes.min(PIECE) as usize];
        for start in (0..bytes).step_by(PIECE as usize) {
            let piece = &mut buffer[..(bytes - start).min(PIECE) as usize];
            file.read_exact_at(piece, offset.saturating_add(start))?;
            sum.update(piece);
            take(piece);
        }
        match sum.finalize() == crc32 {
            true => Ok(()),
            false => Err(std::io::Error::other("it is damaged: a checksum is wrong")),
        }
    };
    read().map_err(|cause| error::checkpoint(path, cause))
}

/// The ranks take turns at the files, so each reads few records.
fn check_files(folder: &Path, manifest: &Manifest, group: &Group) -> Result<()> {
    let roles = roles(manifest.model.moments);
    let roles = roles.iter().map(String::as_str).chain(RESIDUALS).chain([USER]);
    for (turn, role) in roles.enumerate() {
        let ranks = 0..manifest.ranks.len();
        for rank in ranks.filter(|rank| (rank + turn) % group.size() == group.rank()) {
            let Some(file) = manifest.record(folder, rank)?.files.get(role) else { continue };
            let path = folder.join(file_name(role, rank));
            file.check_size(&path)?;
            let mut extents = [&file.header].into_iter().chain(file.tensors.values());
            extents.try_for_each(|&extent| read(&path, extent, |_| ()))?;
        }
    }
    Ok(())
}

pub(super) fn progress(folder: &Path, manifest: &Manifest) -> Result<Vec<Progress>> {
    let of_rank = |(rank, entry): (usize, &RankEntry)| {
        let mut progress = Progress::new(entry.step, entry.data_position);
        if let Some(extent) = entry.user {
            read(&folder.join(file_name(USER, rank)), extent, |it| progress.user_bytes.extend(it))?;
        }
        Ok(progress)
    };
    manifest.ranks.iter().enumerate().map(of_rank).collect()
}
