//! Pulls and pushes, against `docker-registry` and a mock that misbehaves, both on loopback.

mod archives;
mod cache;
mod environment;
mod faults;
mod hosted;
mod layout;
mod manifests;
mod mirrors;
mod mock;
mod native;
mod peers;
mod proxy;
mod quota;
mod real;

use std::{
    fs,
    path::{Path, PathBuf},
    process::Command,
};

use aenv_layerstore::pull::{ImageSource, Images, Progress, Pulled, Stage};
use aenv_oci::{
    image::{PullError, PullErrorKind},
    registry::{Login, RegistrySettings},
};
use tempfile::TempDir;
use tokio::sync::watch;

/// An image cache in a directory of its own.
struct Node {
    dir: TempDir,
    settings: RegistrySettings,
    images: Images,
}

impl Node {
    fn new() -> Self {
        Self::with(|_| ())
    }

    fn with(change: impl FnOnce(&mut RegistrySettings)) -> Self {
        let (dir, mut settings) = (TempDir::new().unwrap(), RegistrySettings::default());
        change(&mut settings);
        Self { images: Images::open(dir.path(), settings.clone()).unwrap(), settings, dir }
    }

    fn restart(&mut self) {
        self.images = Images::open(self.dir.path(), self.settings.clone()).unwrap();
    }

    async fn try_pull(&self, source: &ImageSource) -> Result<(Pulled, Vec<Stage>), PullError> {
        let (sender, progress) = watch::channel(Progress::default());
        let pulled = self.images.pull(source, sender).await?;
        let progress = progress.borrow();
        assert!(progress.layers.iter().all(|it| it.done == it.total), "{progress:?}");
        Ok((pulled, progress.layers.iter().map(|it| it.stage).collect()))
    }

    async fn pull(&self, source: &ImageSource) -> Pulled {
        self.try_pull(source).await.unwrap().0
    }

    async fn stages(&self, source: &ImageSource) -> Vec<Stage> {
        self.try_pull(source).await.unwrap().1
    }

    /// Checks that a pull fails as `kind`, saying `words`, and returns the message.
    async fn refuses(&self, source: &ImageSource, kind: PullErrorKind, words: &str) -> String {
        let error = self.try_pull(source).await.expect_err(words);
        assert!(error.kind() == kind && error.to_string().contains(words), "{:?}: {error}", error.kind());
        error.to_string()
    }

    fn count(&self, part: &str) -> usize {
        fs::read_dir(self.dir.path().join(part)).unwrap().count()
    }
}

fn named(name: impl Into<String>) -> ImageSource {
    ImageSource::Registry { name: name.into(), login: None }
}

fn with_login(name: &str, username: &str, password: &str) -> ImageSource {
    ImageSource::Registry { name: name.into(), login: Some(Login::new(username, password)) }
}

fn archive(path: impl AsRef<Path>, tag: Option<&str>) -> ImageSource {
    ImageSource::Archive { path: path.as_ref().into(), tag: tag.map(Into::into) }
}

/// Runs a shell script in `dir`, and returns its output.
fn sh(dir: &Path, script: &str) -> String {
    let script = format!("PATH=$PATH:/usr/sbin:/sbin\n{script}");
    let output = Command::new("sh").args(["-ec", &script]).current_dir(dir).output().unwrap();
    assert!(output.status.success(), "{script}: {}", String::from_utf8_lossy(&output.stderr));
    String::from_utf8(output.stdout).unwrap()
}

/// What `debugfs` answers about the filesystem that `layers` hold.
fn debugfs(layers: &[PathBuf], request: &str) -> String {
    let dir = TempDir::new().unwrap();
    aenv_overlaybd::Stack::open(layers).unwrap().flatten(&dir.path().join("disk")).unwrap();
    sh(dir.path(), &format!("debugfs -R '{request}' disk"))
}

async fn wait_until(what: &str, mut condition: impl FnMut() -> bool) {
    let poll = async {
        while !condition() {
            tokio::time::sleep(std::time::Duration::from_millis(5)).await;
        }
    };
    tokio::time::timeout(std::time::Duration::from_secs(120), poll).await.expect(what);
}
