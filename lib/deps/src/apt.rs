//! Finds Debian's archive in the host's apt configuration, and downloads from it without
//! touching the host's package lists or packages.

use std::env;
use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use crate::SetupError;
use crate::tool::{KEYRING, Tools};

/// The Debian release that guests are made from, whichever one the host runs.
pub(crate) const SUITE: &str = "bookworm";
/// Suites that mark a source as Debian's and not, say, Ubuntu's.
const DEBIAN_SUITES: [&str; 9] =
    ["bookworm", "bullseye", "trixie", "forky", "oldstable", "stable", "testing", "unstable", "sid"];

/// Where Debian's packages come from, and how the host reaches that place.
pub(crate) struct Mirror {
    pub(crate) sources: Vec<String>,
    /// Lines of an `apt.conf`: proxies, certificates and the like.
    pub(crate) options: Vec<String>,
}

impl Mirror {
    pub(crate) fn of_host(tools: &Tools) -> Result<Self, SetupError> {
        let sources = match env::var_os("AENV_APT_SOURCES").map(PathBuf::from) {
            Some(file) => {
                let file = fs::canonicalize(&file).map_err(SetupError::file("read", &file))?;
                debian_sources(&targets(tools, Some((&file, Path::new("-"))))?)?
            }
            None => {
                let own = targets(tools, None)?;
                debian_sources(&own).or_else(|_| debian_sources(&default_targets(tools)?))?
            }
        };
        let config = tools.text(Command::new("apt-config").args(["dump", "--no-empty"]))?;
        let options = config.lines().filter(|line| is_transport_option(line)).map(str::to_owned).collect();
        Ok(Self { sources, options })
    }
}

/// Lines of `URI SUITE`, from the host's sources or from this file and directory. apt itself reads them, so both
/// formats work.
fn targets(tools: &Tools, sources: Option<(&Path, &Path)>) -> Result<String, SetupError> {
    let mut targets = Command::new("apt-get");
    targets.args(["indextargets", "--no-release-info", "--format"]);
    targets.args(["$(REPO_URI) $(RELEASE)", "Component: main"]);
    if let Some((file, directory)) = sources {
        targets.arg(format!("-oDir::Etc::SourceList={}", file.display()));
        targets.arg(format!("-oDir::Etc::SourceParts={}", directory.display()));
    }
    tools.text(&mut targets)?.lines().map(|line| Ok(without_mirror_list(line)? + "\n")).collect()
}

/// Debian's cloud images name a file of mirrors, which a guest would not have. Its first is taken.
fn without_mirror_list(target: &str) -> Result<String, SetupError> {
    let Some((path, suite)) = target.strip_prefix("mirror+file:").and_then(|it| it.split_once(' ')) else {
        return Ok(target.into());
    };
    let path = Path::new(path.trim_end_matches('/'));
    let list = fs::read_to_string(path).map_err(SetupError::file("read", path))?;
    let first =
        list.lines().filter_map(|line| line.split_whitespace().next()).find(|it| !it.starts_with('#'));
    Ok(format!("{} {suite}", first.unwrap_or_default()))
}

/// What mmdebstrap takes when it is given no mirror. It is stopped once it has written that down, before any download.
fn default_targets(tools: &Tools) -> Result<String, SetupError> {
    let (tree, copy) = (tools.dir.join("default-root"), tools.dir.join("default-sources"));
    let mut command = Command::new("unshare");
    command.args(["--mount", "--propagation=private", "mmdebstrap", "--mode=root", "--format=directory"]);
    command.arg("--setup-hook=cp -r \"$1/etc/apt\" \"$AENV_COPY\"; false").env("AENV_COPY", &copy);
    let ran = tools.output(command.arg(SUITE).arg(tree));
    if !copy.exists() {
        ran?;
    }
    targets(tools, Some((&copy.join("sources.list"), &copy.join("sources.list.d"))))
}

fn is_transport_option(line: &str) -> bool {
    let line = line.to_ascii_lowercase();
    line.strip_prefix("acquire::").is_some_and(|option| {
        ["http", "check-", "force", "retries"].iter().any(|prefix| option.starts_with(prefix))
    })
}

/// Picks Debian's two archives from lines of `URI SUITE`.
///
/// Vendors name their suites after Debian's too, but only Debian's archive also has `-updates`.
/// A wrong pick cannot be used, since only Debian's keys are trusted.
fn debian_sources(targets: &str) -> Result<Vec<String>, SetupError> {
    let with_suffix = |suffix: &'static str| {
        targets.lines().filter_map(move |line| {
            let (uri, suite) = line.split_once(' ')?;
            DEBIAN_SUITES.contains(&suite.strip_suffix(suffix)?).then_some(uri)
        })
    };
    let archive = with_suffix("-updates")
        .chain(with_suffix("").filter(|uri| uri.trim_end_matches('/').ends_with("/debian")))
        .chain(with_suffix(""))
        .next()
        .ok_or(SetupError::NoMirror { archive: "archive" })?;
    let security = with_suffix("-security")
        .next()
        .ok_or(SetupError::NoMirror { archive: "security archive, which has the guest kernel" })?;
    Ok(vec![
        format!("deb [signed-by={KEYRING}] {archive} {SUITE} main"),
        format!("deb [signed-by={KEYRING}] {security} {SUITE}-security main"),
    ])
}

/// An apt with package lists of its own, in the tools' directory.
pub(crate) struct PrivateApt<'a> {
    tools: &'a Tools<'a>,
    config: PathBuf,
}

impl<'a> PrivateApt<'a> {
    /// Downloads the package lists.
    pub(crate) fn update(tools: &'a Tools, mirror: &Mirror) -> Result<Self, SetupError> {
        let root = tools.dir.join("apt");
        for dir in ["var/lib/apt/lists/partial", "var/cache/apt", "etc/apt"] {
            let dir = root.join(dir);
            fs::create_dir_all(&dir).map_err(SetupError::file("create", &dir))?;
        }
        let sources = root.join("etc/apt/sources.list");
        fs::write(&sources, mirror.sources.join("\n") + "\n").map_err(SetupError::file("write", &sources))?;
        // With `Dir` moved, apt reads none of the host's settings, and so runs none of its hooks.
        let settings = format!(
            "Dir \"{}/\";\nDir::State::status \"/dev/null\";\nAPT::Architecture \"amd64\";\n\
             APT::Architectures \"amd64\";\nAPT::Sandbox::User \"root\";\n\
             Acquire::Languages \"none\";\nAcquire::Retries \"3\";\n{}\n",
            root.display(),
            mirror.options.join("\n"),
        );
        let config = root.join("apt.conf");
        fs::write(&config, settings).map_err(SetupError::file("write", &config))?;
        let apt = Self { tools, config };
        apt.run("apt-get", &["update", "--error-on=any"])?;
        Ok(apt)
    }

    /// The first package that `package` depends on.
    pub(crate) fn dependency(&self, package: &str) -> Result<Option<String>, SetupError> {
        let listing = self.run("apt-cache", &["depends", package])?;
        Ok(listing.lines().find_map(|line| line.trim().strip_prefix("Depends: ")).map(str::to_owned))
    }

    /// Downloads `package` and returns its file.
    pub(crate) fn download(&self, package: &str) -> Result<PathBuf, SetupError> {
        // The line is `'URI' FILE SIZE HASH`.
        let line = self.run("apt-get", &["download", "--print-uris", package])?;
        self.run("apt-get", &["download", package])?;
        let file = line.split(' ').nth(1).unwrap_or(package);
        Ok(self.tools.dir.join(file))
    }

    fn run(&self, program: &str, args: &[&str]) -> Result<String, SetupError> {
        self.tools.text(Command::new(program).env("APT_CONFIG", &self.config).args(args))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_vendor_that_uses_debians_suite_name_is_passed_over() {
        let sources = debian_sources(
            "https://vendor.test/debian/ trixie\n\
             https://other.test/ nodistro\n\
             http://mirror.test/pub/ trixie\n\
             http://mirror.test/pub/ trixie-updates\n\
             http://security.test/ trixie-security\n",
        )
        .unwrap();
        assert!(sources[0].ends_with("] http://mirror.test/pub/ bookworm main"));
        assert!(sources[1].ends_with("] http://security.test/ bookworm-security main"));
    }

    #[test]
    fn a_host_without_debians_archive_is_told_how_to_name_one() {
        let error = debian_sources("http://mirror.test/ubuntu/ noble-updates\n").unwrap_err();
        assert!(error.to_string().contains("AENV_APT_SOURCES"));
    }

    fn with_tools(test: impl FnOnce(&Tools)) {
        let dir = tempfile::tempdir().unwrap();
        test(&Tools { dir: dir.path(), lock: &tempfile::tempfile().unwrap() });
    }

    #[test]
    fn list_of_mirrors_in_a_file_gives_way_to_its_first() {
        with_tools(|tools| {
            let (list, sources) = (tools.dir.join("mirrors"), tools.dir.join("debian.sources"));
            fs::write(&list, "# Near\r\n\r\nhttp://mirror.test/debian\tpriority:1\r\nhttp://far.test\r\n")
                .unwrap();
            let suites = "Suites: trixie trixie-updates trixie-security\nComponents: main";
            fs::write(&sources, format!("Types: deb\nURIs: mirror+file://{}\n{suites}\n", list.display()))
                .unwrap();
            let found = debian_sources(&targets(tools, Some((&sources, Path::new("-")))).unwrap()).unwrap();
            assert!(found.iter().all(|it| it.contains("] http://mirror.test/debian bookworm")), "{found:?}");
        });
    }

    #[test]
    fn mmdebstraps_default_has_both_of_debians_archives() {
        with_tools(|tools| {
            let found = debian_sources(&default_targets(tools).unwrap()).unwrap();
            assert!(
                found[1].ends_with(" bookworm-security main") && found.iter().all(|it| it.contains("] http"))
            );
        });
    }

    #[test]
    fn proxies_carry_over_and_hooks_do_not() {
        assert!(is_transport_option("Acquire::https::Proxy \"http://p\";"));
        assert!(is_transport_option("Acquire::Check-Valid-Until \"false\";"));
        assert!(!is_transport_option("APT::Update::Post-Invoke:: \"rm\";"));
        assert!(!is_transport_option("Acquire::AllowWeakRepositories \"1\";"));
    }
}
