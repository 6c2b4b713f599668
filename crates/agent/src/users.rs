//! Names for uids, looked up once, since a directory service can be slow.

use std::collections::BTreeMap;
use std::sync::Mutex;

use gpulease_core::User;

static KNOWN: Mutex<BTreeMap<u32, User>> = Mutex::new(BTreeMap::new());

fn known(uid: u32) -> Option<User> {
    KNOWN.lock().ok()?.get(&uid).cloned()
}

pub(crate) fn blocking(uid: u32) -> User {
    known(uid).unwrap_or_else(|| {
        let user = gpulease_host::user(uid);
        KNOWN.lock().map(|mut known| known.insert(uid, user.clone())).ok();
        user
    })
}

pub(crate) async fn named(uid: u32) -> User {
    match known(uid) {
        Some(user) => user,
        None => tokio::task::spawn_blocking(move || blocking(uid)).await.unwrap_or(User { name: uid.to_string(), uid }),
    }
}
