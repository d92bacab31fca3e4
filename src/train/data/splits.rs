//! Which files of a data set's folder are of a split. It goes by their names, as `datasets` does.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};

use super::formats::{Format, Name};

#[derive(Clone, Copy, PartialEq, Eq)]
pub(in crate::train) enum Split {
    Train,
    Validation,
    Test,
}

const WORDS: [(&str, Split); 10] = [
    ("train", Split::Train),
    ("training", Split::Train),
    ("validation", Split::Validation),
    ("valid", Split::Validation),
    ("val", Split::Validation),
    ("dev", Split::Validation),
    ("test", Split::Test),
    ("testing", Split::Test),
    ("eval", Split::Test),
    ("evaluation", Split::Test),
];

/// Words that say nothing in a file's name.
const FILLERS: [&str; 8] = ["data", "dataset", "set", "split", "part", "shard", "text", "corpus"];

/// The files of one split, relative to the folder.
pub(super) struct Chosen<'a> {
    pub(super) paths: Vec<&'a Path>,
    /// Whether their names say so. Otherwise they are those of no split.
    pub(super) is_named: bool,
}

/// What a file's path says.
struct Place {
    split: Split,
    /// The folders before the split's name, such as a language's.
    subset: PathBuf,
}

fn words(name: &str) -> impl DoubleEndedIterator<Item = &str> {
    name.split(|it: char| !it.is_alphabetic()).filter(|&it| !it.is_empty() && it != "of")
}

fn split_of_word(word: &str) -> Option<Split> {
    WORDS.iter().find(|(known, _)| *known == word).map(|&(_, split)| split)
}

/// A name that has the words of several splits, such as `train_test_split`, is of none.
fn split_of_name(name: &str) -> Option<Split> {
    let mut splits = words(name).filter_map(split_of_word);
    let first = splits.next()?;
    splits.all(|it| (it == Split::Train) == (first == Split::Train)).then_some(first)
}

fn place(path: &Path) -> Option<Place> {
    let Name { stem, format, .. } = Name::of(path);
    // A document's title may have any word, as `dog-training.txt` and `testing.md` have.
    let title = Vec::from_iter(words(&stem).filter(|it| !FILLERS.contains(it)));
    let own = match (format, &title[..]) {
        _ if path.extension().is_some_and(|it| it.eq_ignore_ascii_case("md")) => None,
        (Some(Format::Text), [_, .., last]) => {
            split_of_word(last).filter(|_| !last.ends_with("ing"))
        }
        _ => split_of_name(&stem),
    };
    let folder = path.parent()?;
    let of_folder = |it: &Path| {
        let split = split_of_name(&it.file_name()?.to_string_lossy().to_lowercase())?;
        Some(Place { split, subset: it.parent()?.to_owned() })
    };
    let of_file = own.map(|split| {
        // The hub names shards as in `train_sft-00000-of-00003`, and each such name is a split of its own.
        let variant = stem
            .split_once("-0")
            .filter(|(name, rest)| rest.contains("-of-") && words(name).count() > 1);
        Place { split, subset: variant.map_or(folder.to_owned(), |(name, _)| folder.join(name)) }
    });
    // In a split's folder, only a file that is named after another split and nothing else is of that.
    match (of_file, folder.ancestors().find_map(of_folder)) {
        (Some(file), Some(folder)) if file.split == folder.split || title.len() > 1 => Some(folder),
        (file, folder) => file.or(folder),
    }
}

pub(super) fn is_of(path: &Path, split: Split) -> bool {
    place(path).is_some_and(|it| it.split == split)
}

pub(super) fn is_of_another(path: &Path, split: Split) -> bool {
    place(path).is_some_and(|it| it.split != split)
}

/// A data set that has no validation split is evaluated on its test split.
pub(super) fn choose<'a>(files: &[&'a Path], wanted: Split) -> Result<Chosen<'a>, String> {
    // Beside the hub's shards, a file such as `train_args.json` is no data.
    let is_shard = |path: &&&Path| path.starts_with("data") && Name::of(path).stem.contains("-of-");
    let shards = Vec::from_iter(files.iter().filter(is_shard).copied());
    let files = if shards.is_empty() { files } else { &shards };
    let places = Vec::from_iter(files.iter().map(|&path| (path, place(path))));
    let second = (wanted == Split::Validation).then_some(Split::Test);
    for split in [wanted].into_iter().chain(second) {
        let mut subsets = BTreeMap::<&Path, Vec<&Path>>::new();
        for (path, place) in &places {
            if let Some(place) = place.as_ref().filter(|it| it.split == split) {
                subsets.entry(&place.subset).or_default().push(path);
            }
        }
        if !subsets.is_empty() {
            return one_subset(subsets)
                .map(|paths| Chosen { paths: without_twins(paths), is_named: true });
        }
    }
    let mut paths = Vec::from_iter(places.iter().filter(|it| it.1.is_none()).map(|it| it.0));
    let depth = |path: &Path| path.components().count();
    let Some(least) = paths.iter().map(|path| depth(path)).min() else {
        let name = if wanted == Split::Train { "training" } else { "validation or test" };
        return Err(format!("it has no {name} split; name the files that are meant"));
    };
    if least == 1 {
        paths.retain(|path| depth(path) == 1);
    }
    Ok(Chosen { paths, is_named: false })
}

/// Subsets are often the same rows in other forms, so only the main one or the only one is taken unasked.
fn one_subset<'a>(mut subsets: BTreeMap<&Path, Vec<&'a Path>>) -> Result<Vec<&'a Path>, String> {
    let main = ["", "data"].into_iter().find_map(|name| subsets.remove(Path::new(name)));
    if main.is_none() && subsets.len() > 1 {
        let names = Vec::from_iter(subsets.keys().take(10));
        return Err(format!(
            "it has the subsets {names:?}; name one by its folder, or by a pattern with *"
        ));
    }
    Ok(main.or_else(|| subsets.into_values().next()).unwrap_or_default())
}

/// `train.jsonl` and `train.parquet` are the same rows.
fn without_twins(mut paths: Vec<&Path>) -> Vec<&Path> {
    let mut seen = BTreeSet::new();
    paths.sort_by_cached_key(|path| Name::of(path).format);
    paths.retain(|path| seen.insert((path.parent(), Name::of(path).stem)));
    paths.sort();
    paths
}
