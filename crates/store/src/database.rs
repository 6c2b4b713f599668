//! How records lie in sled.

use std::collections::HashMap;
use std::io;
use std::path::Path;

use crate::contents::unseal;
use crate::{Problem, Records};

pub(crate) const COMMITS_KEY: &str = "commits";
/// sled moves large tree nodes to files that it never syncs. Values of this size keep them all in its log.
const PART_BYTES: usize = 2000;

#[derive(Default)]
pub(crate) struct Found {
    pub records: Records,
    pub parts: HashMap<String, usize>,
    pub commits: u64,
}

pub(crate) fn open(path: &Path) -> sled::Result<sled::Db> {
    sled::Config::new().path(path).cache_capacity(16 << 20).flush_every_ms(None).open()
}

/// Replaces a record that had `old_parts` parts, and returns how many it has now.
pub(crate) fn write(batch: &mut sled::Batch, name: &str, sealed: Option<&[u8]>, old_parts: usize) -> usize {
    let key = |part: usize| format!("{name}/{part:03}").into_bytes();
    let parts: Vec<&[u8]> = sealed.unwrap_or_default().chunks(PART_BYTES).collect();
    parts.iter().enumerate().for_each(|(part, bytes)| batch.insert(key(part), *bytes));
    (parts.len()..old_parts).for_each(|part| batch.remove(key(part)));
    parts.len()
}

pub(crate) fn read(db: &sled::Db) -> Result<Found, Problem> {
    let mut found = Found::default();

    for pair in db.iter() {
        let (key, value) = pair?;
        match String::from_utf8_lossy(&key).rsplit_once('/') {
            Some((name, _)) => {
                found.records.entry(name.to_owned()).or_default().extend_from_slice(&value);
                *found.parts.entry(name.to_owned()).or_default() += 1;
            }
            None => found.commits = unseal("the count of commits", &value)?,
        }
    }

    Ok(found)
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
