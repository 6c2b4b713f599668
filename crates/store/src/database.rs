//! How records lie in sled.

use std::collections::{BTreeMap, HashMap};
use std::io;
use std::path::Path;

use gpulease_core::LeaseId;
use gpulease_core::envelope::{self, Unreadable};

use crate::{FORMAT_VERSION, Problem, Record};

pub(crate) const COMMITS_KEY: &str = "commits";
/// sled moves large tree nodes to files that it never syncs. Values of this size keep them all in its log.
const PART_BYTES: usize = 2000;

#[derive(Default)]
pub(crate) struct Contents {
    pub records: Vec<Record>,
    pub parts: HashMap<LeaseId, usize>,
    pub commits: u64,
}

pub(crate) fn open(path: &Path) -> sled::Result<sled::Db> {
    sled::Config::new().path(path).cache_capacity(16 << 20).flush_every_ms(None).open()
}

/// Replaces a lease that had `old_parts` parts, and returns how many it has now.
pub(crate) fn write(batch: &mut sled::Batch, id: LeaseId, sealed: Option<&[u8]>, old_parts: usize) -> usize {
    let key = |part: usize| format!("lease/{id}/{part:03}").into_bytes();
    let parts: Vec<&[u8]> = sealed.unwrap_or_default().chunks(PART_BYTES).collect();
    parts.iter().enumerate().for_each(|(part, bytes)| batch.insert(key(part), *bytes));
    (parts.len()..old_parts).for_each(|part| batch.remove(key(part)));
    parts.len()
}

pub(crate) fn read(db: &sled::Db) -> Result<Contents, Problem> {
    let mut contents = Contents::default();
    if let Some(count) = db.get(COMMITS_KEY)? {
        contents.commits = unseal("the count of commits", &count)?;
    }
    let mut sealed: BTreeMap<LeaseId, Vec<u8>> = BTreeMap::new();
    for pair in db.scan_prefix("lease/") {
        let (key, value) = pair?;
        let id = String::from_utf8_lossy(&key).split('/').nth(1).and_then(|id| id.parse().ok());
        let id = id.ok_or_else(|| Problem::Damaged("a key names no lease".into()))?;
        sealed.entry(id).or_default().extend_from_slice(&value);
        *contents.parts.entry(id).or_default() += 1;
    }
    for (id, bytes) in sealed {
        contents.records.push(unseal(&format!("the record of lease {id}"), &bytes)?);
    }
    Ok(contents)
}

fn unseal<T: serde::de::DeserializeOwned>(what: &str, sealed: &[u8]) -> Result<T, Problem> {
    envelope::open(FORMAT_VERSION, sealed).map_err(|error| match error {
        Unreadable::TooNew(version) => Problem::TooNew(version),
        Unreadable::Damaged(how) => Problem::Damaged(format!("{what} is unreadable ({how})")),
    })
}

impl From<sled::Error> for Problem {
    fn from(error: sled::Error) -> Problem {
        match error {
            sled::Error::Io(error)
                if !matches!(error.kind(), io::ErrorKind::UnexpectedEof | io::ErrorKind::InvalidData) =>
            {
                Problem::Io(error)
            }
            _ => Problem::Damaged("the database's files are unreadable".into()),
        }
    }
}
