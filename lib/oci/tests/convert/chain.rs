//! An image under test: its archives, and the layers converted from them.

use std::fs;
use std::path::PathBuf;
use std::process::Command;

use aenv_oci::convert::{ConvertError, convert};
use aenv_overlaybd::Stack;
use tempfile::TempDir;

use crate::tree::{self, Tree};

pub(crate) struct Chain {
    pub(crate) dir: TempDir,
    pub(crate) layers: Vec<PathBuf>,
    archives: Vec<Vec<u8>>,
}

pub(crate) fn run(command: &mut Command) -> Vec<u8> {
    let path = format!("{}:/usr/sbin:/sbin", std::env::var("PATH").unwrap());
    let output = command.env("PATH", path).output().unwrap_or_else(|error| panic!("{command:?}: {error}"));
    let text = String::from_utf8_lossy(&[&output.stdout[..], &output.stderr].concat()).into_owned();
    assert!(output.status.success(), "{command:?}: {text}");
    output.stdout
}

impl Chain {
    pub(crate) fn new() -> Self {
        Self { dir: TempDir::new().unwrap(), layers: Vec::new(), archives: Vec::new() }
    }

    /// Converts each archive, and requires the tree that umoci has after each.
    pub(crate) fn like_umoci(archives: impl IntoIterator<Item = Vec<u8>>) -> Self {
        let mut chain = Self::new();
        for archive in archives {
            chain.add(&archive);
            tree::assert_same(&chain.tree(), &chain.unpack());
        }
        chain
    }

    pub(crate) fn try_add(&mut self, archive: &[u8]) -> Result<(), ConvertError> {
        let output = self.dir.path().join(format!("{}.lsmt", self.layers.len()));
        convert(&self.layers, archive, &output)?;
        self.layers.push(output);
        self.archives.push(archive.to_vec());
        Ok(())
    }

    /// Whether the archive would convert. Only the archive may be at fault.
    pub(crate) fn accepts(&self, archive: &[u8]) -> bool {
        let outcome = convert(&self.layers, archive, &self.dir.path().join("trial"));
        outcome.inspect_err(|error| assert!(error.is_bad_input(), "{error}")).is_ok()
    }

    /// Returns the size of the new layer.
    pub(crate) fn add(&mut self, archive: &[u8]) -> u64 {
        self.try_add(archive).unwrap();
        self.layers.last().unwrap().metadata().unwrap().len()
    }

    /// The raw disk, in which e2fsck must find nothing to ask about.
    pub(crate) fn checked(&self) -> PathBuf {
        let raw = self.dir.path().join("raw");
        Stack::open(&self.layers).unwrap().flatten(&raw).unwrap();
        let report = String::from_utf8(run(Command::new("e2fsck").arg("-fn").arg(&raw))).unwrap();
        assert_eq!(report.lines().filter(|line| !line.starts_with("Pass ")).count(), 1, "{report}");
        raw
    }

    pub(crate) fn tree(&self) -> Tree {
        tree::of_disk(&self.checked())
    }

    pub(crate) fn unpack(&self) -> Tree {
        tree::of_host(&umoci(self.archives.iter(), "").path().join("root"))
    }

    pub(crate) fn assert_umoci_refuses(&self, archive: &Vec<u8>) {
        umoci(self.archives.iter().chain([archive]), "!");
    }
}

/// Unpacks an image into `root`. `expectation` is `!` if that must fail.
fn umoci<'a>(archives: impl Iterator<Item = &'a Vec<u8>>, expectation: &str) -> TempDir {
    let dir = TempDir::new().unwrap();
    let mut script = "umask 022; umoci init --layout oci; umoci new --image oci:it".to_owned();
    for (index, archive) in archives.enumerate() {
        fs::write(dir.path().join(index.to_string()), archive).unwrap();
        script += &format!("; umoci raw add-layer --image oci:it {index}");
    }
    script += &format!("; {expectation} umoci raw unpack --image oci:it root");
    run(Command::new("sh").args(["-ec", &script]).current_dir(&dir));
    dir
}
