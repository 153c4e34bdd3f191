//! Which node the client commands talk to, and `aenv auth`, which saves the answer.
//!
//! The file has the place and the two keys of AgentENV's, so either CLI reads the other's.

use std::io::{self, ErrorKind, Write};
use std::path::PathBuf;
use std::{env, fs};

use anyhow::{Context, Result, ensure};
use serde::{Deserialize, Serialize};

use super::api::Api;
use super::terminal::Mode;

const DEFAULT_URL: &str = "http://localhost:8000";

#[derive(Serialize, Deserialize)]
pub(super) struct Credentials {
    pub(super) url: String,
    pub(super) api_key: String,
}

/// `AENV_API_URL` and `AENV_API_KEY` each override their part of the file.
pub(super) fn load() -> Result<Credentials> {
    let (mut url, mut api_key) = (variable("AENV_API_URL"), variable("AENV_API_KEY"));
    if (url.is_none() || api_key.is_none())
        && let Some(saved) = read_file()?
    {
        url.get_or_insert(saved.url);
        api_key.get_or_insert(saved.api_key);
    }
    Ok(Credentials {
        url: url.unwrap_or_else(|| DEFAULT_URL.to_owned()),
        api_key: api_key.context("no API key: run `aenv auth`, or set AENV_API_KEY")?,
    })
}

pub(super) fn ask_and_save() -> Result<()> {
    let dir = directory().context("no place for credentials: set HOME or XDG_CONFIG_HOME")?;
    let url = ask(&format!("URL [{DEFAULT_URL}]: "))?;
    let url = if url.is_empty() { DEFAULT_URL.to_owned() } else { url };
    let api_key = {
        let _hidden = Mode::hidden_input()?;
        ask("API key: ")?
    };
    ensure!(!api_key.is_empty(), "the API key must not be empty");
    let credentials = Credentials { url, api_key };
    Api::new(&credentials)?;

    let path = dir.join("credentials");
    let save = || -> Result<()> {
        fs::create_dir_all(&dir)?;
        // A temporary file has mode 0600 from its creation on.
        let mut file = tempfile::NamedTempFile::new_in(&dir)?;
        file.write_all(toml::to_string(&credentials)?.as_bytes())?;
        file.persist(&path)?;
        Ok(())
    };
    save().with_context(|| format!("cannot write {}", path.display()))?;
    Ok(say!("Credentials saved.")?)
}

fn ask(prompt: &str) -> io::Result<String> {
    eprint!("{prompt}");
    let mut answer = String::new();
    io::stdin().read_line(&mut answer)?;
    Ok(answer.trim().to_owned())
}

fn read_file() -> Result<Option<Credentials>> {
    let Some(path) = directory().map(|dir| dir.join("credentials")) else { return Ok(None) };
    let text = match fs::read_to_string(&path) {
        Err(error) if error.kind() == ErrorKind::NotFound => return Ok(None),
        text => text.with_context(|| format!("cannot read {}", path.display()))?,
    };
    // The whole error would quote the offending line, which may be the key's.
    toml::from_str(&text).map(Some).map_err(|error| {
        let (path, why) = (path.display(), error.message());
        anyhow::anyhow!("{path} is malformed ({why}): run `aenv auth`")
    })
}

fn directory() -> Option<PathBuf> {
    let config = variable("XDG_CONFIG_HOME").map(PathBuf::from);
    let usual = if cfg!(target_os = "macos") { "Library/Application Support" } else { ".config" };
    let config = config.or_else(|| Some(env::home_dir()?.join(usual)))?;
    Some(config.join("aenv"))
}

fn variable(name: &str) -> Option<String> {
    env::var(name).ok().filter(|value| !value.is_empty())
}
