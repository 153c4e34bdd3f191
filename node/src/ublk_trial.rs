//! Whether this kernel survives a ublk device. Some crash at the first, and a service that tried again at each
//! start would keep its host rebooting.
//!
//! The first is added by a process of its own, since an oops can leave that one stuck for good. It keeps a
//! durable marker in the home:
//!
//! | The marker | Means |
//! |---|---|
//! | Is missing, or names another kernel | This one is untried |
//! | Begins with `trying` | The device never came: ublk is left alone until the kernel changes |
//! | Begins with `refused` | The kernel gave no device: the next start asks again |
//! | Begins with `survived` | ublk is safe |

use std::{
    fs, io,
    path::{Path, PathBuf},
    process::Stdio,
    time::Duration,
};

use aenv_fs::write_durably;

use crate::{DaemonKind, SpawnDaemon, blocking, failpoint};

const MARKER: &str = "ublk-trial";
const TRYING: &str = "trying";
const SURVIVED: &str = "survived";
const REFUSED: &str = "refused";
const PATIENCE: Duration = Duration::from_secs(30);

#[derive(Debug, thiserror::Error)]
pub(crate) enum Hazard {
    #[error("Linux {0} may crash at its first ublk device")]
    Known(String),
    #[error("this kernel crashed or hung at its first ublk device. To try again, remove {}", .0.display())]
    Crashed(PathBuf),
    #[error("cannot try a first ublk device: {0}")]
    Untried(#[from] io::Error),
}

/// Refuses the kernels that have ublk's NUMA-aware allocation without the fix that it depends on.
pub(crate) fn check_release() -> Result<(), Hazard> {
    let release = rustix::system::uname().release().to_string_lossy().into_owned();
    if is_known_to_crash(&release) { Err(Hazard::Known(release)) } else { Ok(()) }
}

fn is_known_to_crash(release: &str) -> bool {
    let version = release.split(|it: char| it != '.' && !it.is_ascii_digit()).next().unwrap_or_default();
    // Ubuntu calls each of its 6.17 kernels 6.17.0-BUILD-FLAVOUR. Those for Azure and AWS are seen to crash,
    // and the other flavours take the same patches.
    let is_ubuntus = |build: &str| build.split_once('-').is_some_and(|(it, _)| it.parse::<u32>().is_ok());
    ["6.18.4", "6.18.5"].contains(&version) || release.strip_prefix("6.17.0-").is_some_and(is_ubuntus)
}

/// A distribution may rebuild a kernel under the same release, so its build is named too.
fn marked(stage: &str) -> String {
    let kernel = rustix::system::uname();
    format!("{stage} {} {}\n", kernel.release().to_string_lossy(), kernel.version().to_string_lossy())
}

/// Whether this kernel has been tried, by the marker in `home`.
pub(crate) fn is_tried(home: &Path) -> Result<bool, Hazard> {
    let marker = fs::read_to_string(home.join(MARKER)).unwrap_or_default();
    if marker == marked(TRYING) {
        Err(Hazard::Crashed(home.join(MARKER)))
    } else {
        Ok(marker == marked(SURVIVED))
    }
}

/// Tries this kernel, unless that has been done.
pub(crate) async fn pass(home: &Path, spawn: SpawnDaemon) -> Result<(), Hazard> {
    if is_tried(home)? {
        return Ok(());
    }
    let mut trial = spawn(DaemonKind::UblkTrial, home);
    // It is never killed: one that is only slow leaves its answer for the next start.
    let trial = blocking(move || trial.stdin(Stdio::null()).stdout(Stdio::null()).status());
    let ended = tokio::time::timeout(PATIENCE, trial).await;
    if is_tried(home)? {
        return Ok(());
    }
    Err(io::Error::other(format!("it ended with {}", ended.map_err(io::Error::from)??)).into())
}

/// What the process of [`DaemonKind::UblkTrial`] does.
pub fn try_ublk(home: &Path) -> io::Result<()> {
    let mark = |stage| write_durably(&home.join(MARKER), marked(stage).as_bytes(), 0o644);
    mark(TRYING)?;
    failpoint::reached("ublk-trying");
    match aenv_ublkd::add_and_remove_ublk() {
        Ok(()) => mark(SURVIVED),
        Err(refusal) => mark(REFUSED).and(Err(io::Error::other(refusal))),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn kernels_that_crash_are_known_by_their_release() {
        let bad = [
            "6.17.0-1015-azure",
            "6.17.0-1018-azure",
            "6.17.0-1017-aws",
            "6.18.4",
            "6.18.4-arch1-1",
            "6.18.5+deb14-amd64",
        ];
        let good =
            ["6.8.0-1052-azure", "6.17.0", "6.17.0-rc3", "6.18.3", "6.18.6-arch1-1", "6.18.44", "6.18.50+"];
        assert_eq!(Vec::from_iter(bad.into_iter().chain(good).filter(|it| is_known_to_crash(it))), bad);
    }

    #[test]
    fn marker_holds_only_for_the_kernel_that_left_it() {
        let home = tempfile::tempdir().unwrap();
        let with = |marker: &str| {
            fs::write(home.path().join(MARKER), marker).unwrap();
            is_tried(home.path()).ok()
        };
        assert_eq!(
            [TRYING, REFUSED, SURVIVED].map(|stage| with(&marked(stage))),
            [None, Some(false), Some(true)]
        );
        assert_eq!([with("trying 0.1 #1\n"), with("survived 0.1 #1\n")], [Some(false); 2]);
    }
}
