//! `RUN --mount`.

use std::collections::BTreeMap;

use aenv_protocol::{api::Mount, templates::Access};
use anyhow::{Context, Result, bail, ensure};

use super::stage::{StageReader, check_words};
use super::{flags, words};

/// The `name=value` fields that have not been taken yet, each under its main name.
struct Fields<'a>(BTreeMap<String, &'a str>);

impl<'a> Fields<'a> {
    fn new(text: &'a str) -> Self {
        let field = |field: &'a str| {
            let (name, value) = field.split_once('=').unwrap_or((field, ""));
            let name = name.to_ascii_lowercase();
            let main = match &*name {
                "src" => "source",
                "dst" | "destination" => "target",
                "readonly" => "ro",
                "readwrite" => "rw",
                name => name,
            };
            (main.to_owned(), value)
        };
        Self(text.split(',').map(field).collect())
    }

    fn take(&mut self, name: &str) -> Option<&'a str> {
        self.0.remove(name)
    }

    fn flag(&mut self, name: &str) -> Result<Option<bool>> {
        self.take(name).map(|value| flags::boolean(name, value)).transpose()
    }

    /// A word whose variables the node replaces.
    fn word(&mut self, name: &str) -> Result<Option<String>> {
        let word = self.take(name).filter(|it| !it.is_empty()).map(words::one).transpose()?;
        check_words(&word).map(|()| word)
    }

    fn target(&mut self) -> Result<String> {
        self.word("target")?.context("it needs a target")
    }

    fn writable(&mut self) -> Result<Option<bool>> {
        let read_only = self.flag("ro")?;
        Ok(self.flag("rw")?.or(read_only.map(|it| !it)))
    }
}

/// As in `512`, `64m` or `1.5GiB`, where each unit is a power of 1024.
fn bytes(size: &str) -> Option<u64> {
    let size = size.to_ascii_lowercase();
    let number = size.trim_end_matches('b').trim_end_matches('i');
    let power = number.chars().last().and_then(|unit| "kmgt".find(unit)).map_or(0, |index| index + 1);
    let number: f64 = number.trim_end_matches(['k', 'm', 'g', 't', ' ']).parse().ok()?;
    format!("{:.0}", (0..power).fold(number, |it, _| it * 1024.0)).parse().ok()
}

impl StageReader<'_, '_> {
    /// Nothing, for a secret or an SSH agent that is neither given nor required.
    pub(super) fn mount(&mut self, text: &str) -> Result<Option<Mount>> {
        let mut fields = Fields::new(text);
        let kind = self.known(fields.take("type").unwrap_or("bind"))?.to_ascii_lowercase();
        let mount = match &*kind {
            "bind" => Some(self.bind(&mut fields, false)?),
            "cache" => Some(self.cache(&mut fields)?),
            "tmpfs" => {
                let size = fields.take("size").map(|size| self.known(size)).transpose()?;
                let size =
                    size.map_or(Some(0), |it| bytes(&it)).context("size is a number of bytes, as 64m is")?;
                fields.writable()?;
                Some(Mount::Tmpfs { target: fields.target()?, size })
            }
            "secret" => self.secret(&mut fields)?,
            "ssh" => {
                ensure!(
                    fields.flag("required")? != Some(true),
                    "aenv forwards no SSH agent: mount a key as a secret"
                );
                return Ok(None);
            }
            _ => bail!("its type is bind, cache, tmpfs or secret, not {kind:?}"),
        };
        match fields.0.keys().next() {
            Some(name) => bail!("a mount of type {kind} takes no {name:?}"),
            None => Ok(mount),
        }
    }

    fn bind(&mut self, fields: &mut Fields, usually_writable: bool) -> Result<Mount> {
        let stage = fields.take("from").map(|from| self.source(from)).transpose()?;
        let source = fields.word("source")?.unwrap_or_else(|| ".".into());
        let source = if stage.is_some() { source } else { self.settings.variables.expand_known(&source)? };
        let writable = fields.writable()?.unwrap_or(usually_writable);
        Ok(Mount::Bind { target: fields.target()?, source, stage, files_hash: None, writable })
    }

    fn cache(&mut self, fields: &mut Fields) -> Result<Mount> {
        // Each build has a copy of its own, which satisfies all three.
        let sharing = self.known(fields.take("sharing").unwrap_or("shared"))?.to_ascii_lowercase();
        ensure!(["shared", "private", "locked"].contains(&&*sharing), "sharing is shared, private or locked");
        let (id, access) = (fields.word("id")?, self.access(fields, 0o755)?);
        if fields.0.contains_key("from") {
            // It starts with the stage's files each time, as it would after Docker had dropped it.
            return self.bind(fields, true);
        }
        fields.take("source");
        let (target, writable) = (fields.target()?, fields.writable()?.unwrap_or(true));
        Ok(Mount::Cache { id: id.unwrap_or_else(|| target.clone()), target, access, writable })
    }

    fn secret(&mut self, fields: &mut Fields) -> Result<Option<Mount>> {
        let last_name =
            |path: &str| path.trim_end_matches('/').rsplit('/').next().unwrap_or_default().to_owned();
        let (source, id, target) = (fields.word("source")?, fields.word("id")?, fields.word("target")?);
        let id = source.or(id).or(target.as_deref().map(last_name)).context("it needs an id or a target")?;
        let id = self.settings.variables.expand_known(&id)?;
        let env = fields.take("env").map(|name| self.known(name)).transpose()?;
        let env = env.map(|name| if name.is_empty() { id.clone() } else { name });
        let usual = env.is_none().then(|| words::literal(&format!("/run/secrets/{}", last_name(&id))));
        let (access, is_given) = (self.access(fields, 0o400)?, self.file.given.secrets.contains(&id));
        fields.writable()?;
        let is_required = fields.flag("required")? == Some(true);
        ensure!(is_given || !is_required, "the secret {id} is required: give --secret id={id},src=FILE");
        Ok(is_given.then(|| Mount::Secret { id, target: target.or(usual), env, access }))
    }

    fn access(&self, fields: &mut Fields, mode: u32) -> Result<Access> {
        let mut number = |name, radix, default| match fields.take(name) {
            Some(text) => {
                u32::from_str_radix(&self.known(text)?, radix).with_context(|| format!("{name}={text}"))
            }
            None => Ok(default),
        };
        Ok(Access { uid: number("uid", 10, 0)?, gid: number("gid", 10, 0)?, mode: number("mode", 8, mode)? })
    }
}
