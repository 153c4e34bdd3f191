//! What the fuzzer checks of manifests, OCI configs, layouts and `docker save` archives.

use std::{io::Read, path::Path, sync::Arc, sync::LazyLock};

use tokio::runtime::{Builder, Runtime};

use super::{
    PullError, RunConfig,
    archive::Archive,
    config::{self, Config},
    layout,
    manifest::{Descriptor, Manifest},
    resolve::{Blob, Layers},
};
use crate::Digest;

/// What an image says reaches the user's terminal through errors.
fn printable(error: PullError) {
    let message = error.to_string();
    assert!(!message.contains(char::is_control), "an error has control characters: {message:?}");
}

/// A manifest or an index means the same after a BOM, and no other platform's entry is ranked.
pub fn manifest(text: &str) {
    let read = |text: &str| {
        let manifest = Manifest::parse(text.as_bytes(), "input").map_err(printable).ok()?;
        let meaning = |it: &Descriptor| {
            let foreign = it.platform.as_ref().is_some_and(|platform| platform.os != "linux");
            assert!(!foreign || it.rank().is_none());
            (it.digest, it.size, it.is_image(), it.is_image_config(), it.rank(), it.layer_kind())
        };
        let all = manifest.manifests.iter().chain(&manifest.config).chain(&manifest.layers);
        Some(Vec::from_iter(all.map(meaning)))
    };
    let text = text.trim_start_matches('\u{feff}');
    assert!(read(text) == read(&format!("\u{feff}{text}")));
}

/// An image's settings and chunk hashes are the same after it is pushed and pulled again.
pub fn image_config(text: &str) {
    let read = |bytes: &[u8]| {
        let config = Config::parse(bytes, "input")?;
        Ok((config.chunks("input")?, config.into_run_config()))
    };
    let Ok((chunks, run)) = read(text.as_bytes()).map_err(printable) else { return };
    assert_eq!(read(&config::write(&run, &[], &chunks)).unwrap(), (chunks, run));
}

/// The image that `tag` chooses in an archive: its manifest's digest, its settings, and each
/// layer's digest with the bytes that stand for it.
#[allow(clippy::type_complexity, reason = "it is only compared")]
pub fn image_in(
    path: &Path,
    tag: Option<&str>,
) -> Option<(Digest, RunConfig, Vec<(Digest, Option<Vec<u8>>)>)> {
    static RUNTIME: LazyLock<Runtime> = LazyLock::new(|| Builder::new_current_thread().build().unwrap());
    let archive = Arc::new(Archive::open(path, path.parent()?).map_err(printable).ok()?);
    let image =
        RUNTIME.block_on(layout::load(archive.clone(), tag.map(Into::into))).map_err(printable).ok()?;
    let read = |blob: Blob| {
        let bytes = archive.blob(&blob).ok().and_then(|mut member| {
            let mut bytes = Vec::new();
            member.read_to_end(&mut bytes).ok().map(|_| bytes)
        });
        (blob.digest, bytes)
    };
    let layers = match image.layers {
        Layers::Ordinary(layers) => layers.into_iter().map(|(blob, _)| read(blob)).collect(),
        Layers::Native(layers) => layers.into_iter().map(|(blob, _)| read(blob)).collect(),
    };
    Some((image.manifest, image.config, layers))
}
