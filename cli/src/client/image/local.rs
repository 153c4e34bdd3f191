//! An image on this machine, as a tar stream. The node never opens a path that a client names.

use std::fs::File;
use std::io::{self, BufWriter, Write};
use std::path::{Path, PathBuf};
use std::thread;

use anyhow::{Context, Result, anyhow, ensure};
use bytes::Bytes;
use futures_util::stream;
use http_body_util::{BodyExt, StreamBody};
use hyper::body::Frame;
use tokio::sync::{mpsc, oneshot};

use crate::client::body::{Outgoing, PIECE};
use crate::progress;

pub(in crate::client) const TRANSPORTS: [&str; 3] = ["oci:", "oci-archive:", "docker-archive:"];
pub(in crate::client) const ARCHIVES: [&str; 4] = [".tar", ".tar.gz", ".tgz", ".tar.zst"];

#[derive(Debug, PartialEq)]
pub(super) struct Local {
    path: PathBuf,
    pub(super) tag: Option<String>,
}

impl Local {
    /// Skopeo's `oci:PATH[:TAG]` and its kin, or a path that could not be meant as a registry's name.
    pub(super) fn parse(image: &str) -> Option<Self> {
        let named = TRANSPORTS.iter().find_map(|transport| image.strip_prefix(transport));
        let text = named.unwrap_or(image);
        let (path, tag) = match text.split_once(':') {
            Some((path, tag)) if !Path::new(text).exists() => (path, Some(tag.to_owned())),
            _ => (text, None),
        };
        let is_local = named.is_some()
            || path.starts_with(['/', '.'])
            || Path::new(path).join("oci-layout").is_file()
            || (ARCHIVES.iter().any(|ending| path.ends_with(ending)) && Path::new(path).is_file());
        is_local.then(|| Self { path: path.into(), tag })
    }

    /// A pipe cannot.
    pub(super) fn can_be_read_again(&self) -> bool {
        self.path.is_file() || self.path.is_dir()
    }

    /// If reading fails, the receiver has the error before that breaks the request.
    pub(super) fn read(&self) -> Result<(Outgoing, oneshot::Receiver<anyhow::Error>)> {
        let path = self.path.clone();
        let file = File::open(&path).with_context(|| format!("cannot open {}", path.display()))?;
        let is_dir = file.metadata()?.is_dir();
        ensure!(
            !is_dir || path.join("oci-layout").is_file(),
            "{} is not an OCI layout: it has no file oci-layout",
            path.display()
        );
        let bar = progress::bar("archive", "sending");
        bar.set_length(if is_dir { 0 } else { file.metadata()?.len() });
        let (sender, mut pieces) = mpsc::channel(4);
        let (failed, reading) = oneshot::channel();
        thread::spawn(move || {
            let pipe = BufWriter::with_capacity(PIECE, bar.wrap_write(Pipe(sender.clone())));
            // A broken pipe is the node answering without having read it all.
            if let Err(error) = send(&path, file, is_dir, pipe)
                && error.kind() != io::ErrorKind::BrokenPipe
            {
                let kind = error.kind();
                let _ = failed.send(anyhow!(error).context(format!("cannot read {}", path.display())));
                let _ = sender.blocking_send(Err(kind.into()));
            }
        });
        let body = StreamBody::new(stream::poll_fn(move |context| pieces.poll_recv(context)));
        Ok((body.boxed_unsync(), reading))
    }
}

fn send(path: &Path, mut file: File, is_dir: bool, mut pipe: impl Write) -> io::Result<()> {
    if is_dir {
        let mut archive = tar::Builder::new(&mut pipe);
        archive.sparse(false);
        for name in ["oci-layout", "index.json"] {
            archive.append_path_with_name(path.join(name), name)?;
        }
        archive.append_dir_all("blobs", path.join("blobs"))?;
        archive.finish()?;
    } else {
        io::copy(&mut file, &mut pipe)?;
    }
    pipe.flush()
}

struct Pipe(mpsc::Sender<io::Result<Frame<Bytes>>>);

impl Write for Pipe {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let piece = Frame::data(Bytes::copy_from_slice(bytes));
        self.0.blocking_send(Ok(piece)).map_err(|_| io::ErrorKind::BrokenPipe)?;
        Ok(bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_what_cannot_be_a_registry_name_is_a_path() {
        let local =
            |path: &str, tag: Option<&str>| Some(Local { path: path.into(), tag: tag.map(String::from) });
        assert_eq!(Local::parse("oci:dir:v1"), local("dir", Some("v1")));
        assert_eq!(Local::parse("docker-archive:a.tar:app:v1"), local("a.tar", Some("app:v1")));
        assert_eq!(Local::parse("./saved"), local("./saved", None));
        for name in ["ubuntu:24.04", "src", "localhost:5000/app.tar", "docker://ubuntu"] {
            assert_eq!(Local::parse(name), None, "{name}");
        }
    }
}
