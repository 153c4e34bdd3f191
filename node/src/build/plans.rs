//! The plans of the builds that have not ended, so that the next node can carry them on.
//!
//! Each is a file, which is sealed since a request has secrets. It is durable before the journal has its
//! build as started.

use std::{
    collections::{BTreeMap, BTreeSet},
    fs, io,
    path::PathBuf,
    sync::Arc,
};

use aenv_fs::unless_missing;
use aenv_statemachine::{BuildId, Identity, SnapshotId, State};
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};

use super::{Plan, Recipe, Resize, Work, origin};
use crate::secrets::Secrets;

const VERSION: u8 = 1;

#[derive(Serialize, Deserialize)]
struct Stored {
    work: StoredWork,
    /// Its fingerprint, and whether it shares.
    identity: Option<([u8; 32], bool)>,
}

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
enum StoredWork {
    Steps(Box<Recipe>),
    Resize { source: SnapshotId, build: Option<BuildId> },
}

pub(super) struct Plans {
    dir: PathBuf,
    secrets: Arc<Secrets>,
    /// The names of the images that each starts from.
    images: Mutex<BTreeMap<BuildId, Vec<String>>>,
}

/// Every method blocks.
impl Plans {
    pub(super) fn new(dir: PathBuf, secrets: Arc<Secrets>) -> Self {
        Self { dir, secrets, images: Mutex::default() }
    }

    fn path(&self, build: BuildId) -> PathBuf {
        self.dir.join(build.to_string())
    }

    fn note_images(&self, build: BuildId, work: &Work) {
        if let Work::Steps(plan) = work {
            self.images.lock().insert(build, plan.images().map(String::from).collect());
        }
    }

    pub(super) fn write(&self, build: BuildId, work: &Work, identity: Option<Identity>) -> io::Result<()> {
        self.note_images(build, work);
        let work = match work {
            Work::Steps(plan) => StoredWork::Steps(Box::new(plan.recipe.clone())),
            Work::Resize(it) => StoredWork::Resize { source: it.source.id, build: it.source.build },
        };
        let identity = identity.map(|it| (it.fingerprint, it.shares));
        self.secrets.write_sealed(&self.path(build), VERSION, &Stored { work, identity })
    }

    pub(super) fn read(&self, build: BuildId, state: &State) -> io::Result<(Work, Option<Identity>)> {
        let Stored { work, identity } = self.secrets.read_sealed(&self.path(build), VERSION)?;
        let work = match work {
            StoredWork::Steps(recipe) => Plan::new(*recipe).map(|it| Work::Steps(Box::new(it))),
            StoredWork::Resize { source, build } => origin::by_id(state, source, build)
                .ok_or_else(|| "what it began from has been deleted".into())
                .and_then(|source| Resize::new(source.clone(), &self.secrets))
                .map(|it| Work::Resize(Box::new(it))),
        };
        let work = work.map_err(io::Error::other)?;
        self.note_images(build, &work);
        Ok((work, identity.map(|(fingerprint, shares)| Identity { fingerprint, shares })))
    }

    pub(super) fn images(&self) -> BTreeSet<String> {
        self.images.lock().values().flatten().cloned().collect()
    }

    /// Also removes what a write that was cut short has left.
    pub(super) fn remove(&self, has_ended: impl Fn(BuildId) -> bool) -> io::Result<()> {
        self.images.lock().retain(|build, _| !has_ended(*build));
        for entry in fs::read_dir(&self.dir)? {
            let path = entry?.path();
            if path.file_stem().and_then(|it| it.to_str()?.parse().ok()).is_some_and(&has_ended) {
                unless_missing(fs::remove_file(path))?;
            }
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use aenv_oci::registry::Login;
    use serde_json::json;

    use super::*;
    use crate::{build::Origin, secrets::tests::with_known_keys};

    const VERSION_1: &[u8] = include_bytes!("../../fixtures/build-plan-v1.bin");

    fn recipe() -> serde_json::Value {
        let id = SnapshotId::from(7);
        json!({
            "earlier": [{ "template": { "id": id, "name": "app:v1", "build": id } }, { "stage": 0 }],
            "origin": { "image": { "name": "example.test/app" } },
            "body": {
                "unmodified": true,
                "stages": [{ "fromTemplate": "app:v1", "steps": [] }, { "fromStage": 0, "steps": [] }],
                "fromImage": "example.test/app",
                "fromImageRegistry": { "type": "registry", "username": "me", "password": "hush-hush" },
                "steps": [{ "type": "ENV", "args": ["TOKEN", "hush-hush"] }],
                "secrets": { "token": "aHVzaA==" },
            },
        })
    }

    #[test]
    fn plan_is_sealed_and_version_1_is_read_and_a_damaged_or_newer_one_is_refused() {
        let (dir, build) = (tempfile::tempdir().unwrap(), 1.into());
        let plans = Plans::new(dir.path().into(), Arc::new(with_known_keys()));
        let read = |bytes: &[u8]| {
            fs::write(plans.path(build), bytes).and_then(|()| plans.read(build, &State::default()))
        };
        let work = Work::Steps(Box::new(Plan::new(serde_json::from_value(recipe()).unwrap()).unwrap()));
        let identity = Some(Identity { fingerprint: [7; 32], shares: true });
        plans.write(build, &work, identity).unwrap();
        let written = fs::read(plans.path(build)).unwrap();
        assert!(!written.windows(9).any(|it| it == b"hush-hush"));
        for bytes in [&written, VERSION_1] {
            let Ok((Work::Steps(plan), stored)) = read(bytes) else { panic!("it has no steps") };
            assert_eq!((json!(plan.recipe), stored), (recipe(), identity));
            assert!(
                matches!(plan.origin, Origin::Image { login, .. } if login == Some(Login::new("me", "hush-hush")))
            );
        }
        let refusal = |bytes: &[u8]| read(bytes).err().unwrap().kind();
        assert_eq!(refusal(&VERSION_1[..100]), io::ErrorKind::InvalidData);
        assert_eq!(refusal(&[&[2], &VERSION_1[1..]].concat()), io::ErrorKind::Unsupported);
    }

    #[test]
    fn ended_builds_leave_no_plan_and_no_draft() {
        let dir = tempfile::tempdir().unwrap();
        let plans = Plans::new(dir.path().into(), Arc::new(with_known_keys()));
        let paths =
            [plans.path(1.into()), plans.path(1.into()).with_extension("draft"), plans.path(2.into())];
        paths.iter().for_each(|it| fs::write(it, VERSION_1).unwrap());
        plans.remove(|build| build == 1.into()).unwrap();
        assert_eq!(paths.map(|it| it.exists()), [false, false, true]);
    }
}
