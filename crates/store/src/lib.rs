//! Durable commits of the coordinator's records, in sled. It decides nothing.
//!
//! A state folder holds:
//!
//! | Name | What |
//! |---|---|
//! | `lock` | Held by the one process that uses the folder |
//! | `db/` | sled. Keys are `commits` and `KIND/NAME/PART`; each record is a [`gpulease_core::envelope`] |
//! | `commits` | How many commits were acknowledged, kept apart so that a database that has lost some is noticed |
//!
//! The daemons add `admin.sock`, `node` (the name that `serve` last had) and `agent/` (the agent's records).

mod contents;
mod database;
mod folder;

use std::collections::HashMap;
use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

use gpulease_core::envelope;

pub use contents::{Authority, Change, Contents, StoredToken};

/// The format of the records that this build writes.
pub const FORMAT_VERSION: u32 = 1;

#[derive(Debug, thiserror::Error)]
#[error("the state folder {} {problem}", dir.display())]
pub struct StoreError {
    pub dir: PathBuf,
    pub problem: Problem,
}

#[derive(Debug, thiserror::Error)]
pub enum Problem {
    #[error("is locked by another gpulease server")]
    Locked,
    #[error("is damaged: {0}")]
    Damaged(String),
    #[error("has format version {0}, from a newer gpulease")]
    TooNew(u32),
    #[error("cannot be used: {0}")]
    Io(#[from] io::Error),
}

impl StoreError {
    pub fn hint(&self) -> &'static str {
        match self.problem {
            Problem::Locked => "use the running server, or give this one its own --state-dir",
            Problem::Damaged(_) => {
                "nothing in it was changed. Move it aside and start again: running jobs report their leases anew"
            }
            Problem::TooNew(_) => "nothing in it was changed. Upgrade gpulease, or use another --state-dir",
            Problem::Io(_) => "check the folder's owner and the free space on its disk, or use another --state-dir",
        }
    }
}

pub struct Store {
    dir: PathBuf,
    db: sled::Db,
    /// sled's own log. Its `flush` does not sync on Linux, so this handle does.
    log: File,
    tally: File,
    commits: u64,
    /// The number of parts of each record.
    parts: HashMap<String, usize>,
    _lock: File,
}

impl Store {
    /// Opens the folder, making it if need be, and reads every record. A folder that is refused is left as it was.
    pub fn open(dir: &Path) -> Result<(Store, Contents), StoreError> {
        Self::try_open(dir).map_err(|problem| StoreError { dir: dir.to_owned(), problem })
    }

    fn try_open(dir: &Path) -> Result<(Store, Contents), Problem> {
        let lock = folder::lock(dir)?;
        let found = folder::inspect(dir)?;
        let (db, tally) = folder::open(dir)?;
        let log = File::open(dir.join("db/db"))?;
        let store =
            Store { dir: dir.to_owned(), db, log, tally, commits: found.commits, parts: found.parts, _lock: lock };
        Ok((store, found.contents))
    }

    /// Makes the changes, all or nothing. On return the disk has it.
    ///
    /// After an error nothing is known about the disk, and the store must not be used again.
    pub fn commit(&mut self, changes: impl IntoIterator<Item = Change>) -> Result<(), StoreError> {
        let mut batch = sled::Batch::default();
        for Change { key, sealed } in changes {
            let parts = database::write(&mut batch, &key, sealed.as_deref(), self.parts.remove(&key).unwrap_or(0));
            if parts > 0 {
                self.parts.insert(key, parts);
            }
        }
        self.commits += 1;
        let count = envelope::seal(FORMAT_VERSION, &self.commits);
        batch.insert(database::COMMITS_KEY, count.as_slice());
        self.sync(batch, &count).map_err(|error| StoreError { dir: self.dir.clone(), problem: error.into() })
    }

    fn sync(&self, batch: sled::Batch, count: &[u8]) -> io::Result<()> {
        self.db.apply_batch(batch)?;
        self.db.flush()?;
        self.log.sync_data()?;
        // Not synced: a tally that lags behind the database only makes the check less strict.
        self.tally.write_all_at(count, 0)
    }
}
