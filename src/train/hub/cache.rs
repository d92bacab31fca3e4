//! One model's folder in the cache of `huggingface_hub`. `blobs` has each content once, `snapshots` has links
//! to them for each commit, `refs` has the commit of each revision, and `.no_exist` marks absent files.

use std::fs::{self, File, TryLockError};
use std::io;
use std::path::{Path, PathBuf};

use super::client::{Client, Entry, Metadata};
use crate::checkpoint::pretrained::{INDEX_FILE, WEIGHTS_FILE, shard_names};
use crate::train::source::{CONFIG_FILE, TOKENIZER_COMPANIONS, TOKENIZER_FILE};

pub(super) struct Repository {
    pub(super) folder: PathBuf,
    locks: PathBuf,
}

fn create(path: &Path) -> io::Result<File> {
    path.parent().map_or(Ok(()), fs::create_dir_all)?;
    File::options().append(true).create(true).open(path)
}

/// Waits for the lock. It is `None` on a file system that has no locks.
fn lock(path: &Path) -> io::Result<Option<File>> {
    let file = create(path)?;
    match file.try_lock() {
        Ok(()) => Ok(Some(file)),
        Err(TryLockError::WouldBlock) => file.lock().map(|()| Some(file)),
        Err(TryLockError::Error(_)) => Ok(None),
    }
}

impl Repository {
    pub(super) fn new(cache: &Path, name: &str) -> Self {
        let name = format!("models--{}", name.replace('/', "--"));
        Self { folder: cache.join(&name), locks: cache.join(".locks").join(name) }
    }

    /// Ranks that share the cache take turns, and all but the first find the files there.
    pub(super) fn lock(&self) -> io::Result<Option<File>> {
        lock(&self.folder.join("rankwise.lock"))
    }

    pub(super) fn snapshot(&self, commit: &str) -> PathBuf {
        self.folder.join("snapshots").join(commit)
    }

    fn reference(&self, revision: &str) -> PathBuf {
        self.folder.join("refs").join(revision)
    }

    /// The snapshot that the revision had when it was last downloaded, if it has a config and all weights.
    pub(super) fn cached(&self, revision: &str) -> Option<PathBuf> {
        let commit = fs::read_to_string(self.reference(revision)).unwrap_or(revision.to_owned());
        let snapshot = self.snapshot(commit.trim());
        let has = |file: &str| snapshot.join(file).exists();
        let has_shards = || {
            shard_names(&snapshot.join(INDEX_FILE)).is_ok_and(|all| all.iter().all(|it| has(it)))
        };
        (has(CONFIG_FILE) && (has(WEIGHTS_FILE) || has_shards())).then_some(snapshot)
    }

    /// Whether a snapshot has its tokenizer, or is known to lack one. `from_pretrained` of a model alone leaves
    /// neither.
    pub(super) fn knows_tokenizer(&self, snapshot: &Path) -> bool {
        let absent = self.folder.join(".no_exist").join(snapshot.file_name().unwrap_or_default());
        [TOKENIZER_FILE, TOKENIZER_COMPANIONS[0]]
            .iter()
            .all(|file| snapshot.join(file).exists() || absent.join(file).exists())
    }

    /// Other ranks read the reference meanwhile, so one rename replaces it.
    pub(super) fn remember(&self, revision: &str, commit: &str) -> io::Result<()> {
        let path = self.reference(revision);
        if revision == commit || fs::read_to_string(&path).is_ok_and(|it| it.trim() == commit) {
            return Ok(());
        }
        let new = self.folder.join(format!("{:016x}.ref", rand::random::<u64>()));
        path.parent().map_or(Ok(()), fs::create_dir_all)?;
        fs::write(&new, commit).and_then(|()| fs::rename(new, path))
    }

    /// Puts a file in the commit's snapshot, and says whether the model has it.
    pub(super) fn get(&self, client: &Client, commit: &str, file: &str) -> io::Result<bool> {
        let (link, absence) = (
            self.snapshot(commit).join(file),
            self.folder.join(".no_exist").join(commit).join(file),
        );
        if link.exists() || absence.exists() {
            return Ok(link.exists());
        }
        let Metadata { etag, size, .. } = match client.entry(commit, file)? {
            Entry::Present(metadata) => metadata,
            Entry::Absent { is_certain: true } => return create(&absence).map(|_| false),
            Entry::Absent { is_certain: false } => return Ok(false),
        };
        // A mirror may give no name for the content.
        let name = etag.unwrap_or_else(|| format!("{commit}-{}", file.replace('/', "-")));
        let blob = self.folder.join("blobs").join(&name);
        let lock = lock(&self.locks.join(format!("{name}.lock")))?;
        if !blob.exists() {
            // On some shared file systems a lock holds only within a host, so each has a file of its own.
            let host = || rankwise_engine::call::digest(&rankwise_engine::host::name());
            let owner = lock.as_ref().map_or_else(rand::random, |_| host());
            let partial = blob.with_file_name(format!("{name}.{owner:016x}.incomplete"));
            let target = create(&partial)?;
            client.download(commit, file, size, &target)?;
            target.sync_all().and_then(|()| fs::rename(partial, &blob))?;
        }
        link.parent().map_or(Ok(()), fs::create_dir_all)?;
        if link.is_symlink() && !link.exists() {
            fs::remove_file(&link)?;
        }
        let relative = format!("{}blobs/{name}", "../".repeat(1 + file.split('/').count()));
        match std::os::unix::fs::symlink(relative, &link) {
            // On a file system that has no links, `huggingface_hub` too keeps the content in the snapshot.
            Err(_) if !link.exists() => fs::rename(blob, link).map(|()| true),
            _ => Ok(true),
        }
    }
}
