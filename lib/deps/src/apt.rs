//! Finds Debian's archive in the host's apt configuration, and downloads from it without
//! touching the host's package lists or packages.

use std::env;
use std::fs;
use std::path::PathBuf;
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
    /// apt itself reads the configuration, so both formats of source file work.
    pub(crate) fn of_host(tools: &Tools) -> Result<Self, SetupError> {
        let mut targets = Command::new("apt-get");
        targets.args(["indextargets", "--no-release-info", "--format"]);
        targets.args(["$(REPO_URI) $(RELEASE)", "Component: main"]);
        if let Some(file) = env::var_os("AENV_APT_SOURCES").map(PathBuf::from) {
            let file = fs::canonicalize(&file).map_err(SetupError::file("read", &file))?;
            targets.arg(format!("-oDir::Etc::SourceList={}", file.display()));
            targets.arg("-oDir::Etc::SourceParts=-");
        }
        let sources = debian_sources(&tools.text(&mut targets)?)?;
        let config = tools.text(Command::new("apt-config").args(["dump", "--no-empty"]))?;
        let options = config.lines().filter(|line| is_transport_option(line)).map(str::to_owned).collect();
        Ok(Self { sources, options })
    }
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

    #[test]
    fn proxies_carry_over_and_hooks_do_not() {
        assert!(is_transport_option("Acquire::https::Proxy \"http://p\";"));
        assert!(is_transport_option("Acquire::Check-Valid-Until \"false\";"));
        assert!(!is_transport_option("APT::Update::Post-Invoke:: \"rm\";"));
        assert!(!is_transport_option("Acquire::AllowWeakRepositories \"1\";"));
    }
}
