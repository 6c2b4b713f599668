//! The store in a state folder, which holds:
//!
//! | Name | What |
//! |---|---|
//! | `lock` | Held by the one process that uses the folder |
//! | `db/` | sled. Keys are `commits` and `KIND/NAME/PART`; each record is a [`gpulease_core::envelope`] |
//! | `commits` | How many commits were acknowledged, kept apart so that a database that has lost some is noticed |
//!
//! The daemons add `admin.sock`, `node` (the name that `serve` last had), `agent/` (the agent's records) and
//! `state-is-in-etcd`.

use std::collections::{BTreeMap, HashMap};
use std::fs::File;
use std::os::unix::fs::FileExt;
use std::path::Path;

use gpulease_core::envelope;

use crate::{Contents, FORMAT_VERSION, Problem, Records, database, folder};

pub(crate) struct Disk {
    db: sled::Db,
    /// sled's own log. Its `flush` does not sync on Linux, so this handle does.
    log: File,
    tally: File,
    commits: u64,
    /// The number of parts of each record.
    parts: HashMap<String, usize>,
    _lock: File,
}

impl Disk {
    pub fn open(dir: &Path) -> Result<(Disk, Contents), Problem> {
        let lock = folder::lock(dir)?;
        let found = folder::inspect(dir)?;
        let contents = Contents::of(&found.records)?;
        let (db, tally) = folder::open(dir)?;
        let log = File::open(dir.join("db/db"))?;
        Ok((Disk { db, log, tally, commits: found.commits, parts: found.parts, _lock: lock }, contents))
    }

    /// All or nothing.
    pub fn commit(&mut self, changes: BTreeMap<String, Option<Vec<u8>>>) -> Result<(), Problem> {
        if changes.is_empty() {
            return Ok(());
        }
        let mut batch = sled::Batch::default();
        for (key, sealed) in changes {
            let parts = database::write(&mut batch, &key, sealed.as_deref(), self.parts.remove(&key).unwrap_or(0));
            if parts > 0 {
                self.parts.insert(key, parts);
            }
        }
        self.commits += 1;
        let count = envelope::seal(FORMAT_VERSION, &self.commits);
        batch.insert(database::COMMITS_KEY, count.as_slice());
        self.db.apply_batch(batch).and_then(|()| self.db.flush()).map_err(std::io::Error::from)?;
        self.log.sync_data()?;
        // Not synced: a tally that lags behind the database only makes the check less strict.
        Ok(self.tally.write_all_at(&count, 0)?)
    }

    pub fn records(&self) -> Result<Records, Problem> {
        Ok(database::read(&self.db)?.records)
    }
}
