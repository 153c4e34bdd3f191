//! Imported images, which cannot be fetched again, and so are kept on disk for the node that uses them.
//!
//! Each has a directory, with a link to each of its layers and a record. That is written last, and sealed
//! since it has the image's variables. The directory's modification time is when the image was last wanted.

use std::{
    collections::BTreeSet,
    fs::{self, File},
    io,
    path::PathBuf,
    sync::Arc,
    time::SystemTime,
};

use aenv_fs::{link_or_copy, sync, unless_missing};
use aenv_layerstore::pull::Pulled;
use aenv_oci::image::RunConfig;
use aenv_statemachine::OpId;
use serde::{Deserialize, Serialize};

use super::images::KEPT_FOR;
use crate::secrets::{Secrets, new_id};

/// What the name of an imported image begins with.
pub(super) const UPLOAD: &str = "upload:";
const VERSION: u8 = 1;
const RECORD: &str = "record";

#[derive(Serialize, Deserialize)]
struct Record {
    name: String,
    layers: usize,
    disk_bytes: u64,
    config: RunConfig,
}

pub(crate) struct Imports {
    dir: PathBuf,
    secrets: Arc<Secrets>,
}

/// Every method blocks.
impl Imports {
    pub(super) fn open(dir: PathBuf, secrets: Arc<Secrets>) -> io::Result<Self> {
        fs::create_dir_all(&dir).map(|()| Self { dir, secrets })
    }

    /// Returns the name under which it is kept.
    pub(super) fn keep(&self, image: &Pulled) -> io::Result<String> {
        let id: OpId = new_id();
        let dir = self.dir.join(id.to_string());
        fs::create_dir(&dir)?;
        for (index, layer) in image.layers.iter().enumerate() {
            link_or_copy(layer, &dir.join(index.to_string()))?;
        }
        let Pulled { name, layers, disk_bytes, config, .. } = image;
        let record = Record {
            name: name.clone(),
            layers: layers.len(),
            disk_bytes: *disk_bytes,
            config: config.clone(),
        };
        self.secrets.write_sealed(&dir.join(RECORD), VERSION, &record)?;
        sync(&self.dir).map(|()| format!("{UPLOAD}{id}"))
    }

    /// Its directory, if an image is kept under this name.
    pub(super) fn find(&self, name: &str) -> Option<PathBuf> {
        let id: OpId = name.strip_prefix(UPLOAD)?.parse().ok()?;
        Some(self.dir.join(id.to_string())).filter(|dir| dir.join(RECORD).exists())
    }

    /// This counts as wanting it.
    pub(super) fn get(&self, name: &str) -> io::Result<Option<Pulled>> {
        let Some(dir) = self.find(name) else { return Ok(None) };
        File::open(&dir)?.set_modified(SystemTime::now())?;
        let Record { name, layers, disk_bytes, config } =
            self.secrets.read_sealed(&dir.join(RECORD), VERSION)?;
        let layers = (0..layers).map(|index| dir.join(index.to_string())).collect();
        Ok(Some(Pulled::new(name, layers, disk_bytes, config)))
    }

    /// Removes those that have not been wanted lately, unless their names are `needed`.
    pub(crate) fn collect(&self, needed: &BTreeSet<String>) -> io::Result<()> {
        for entry in fs::read_dir(&self.dir)? {
            let entry = entry?;
            let is_old = entry.metadata()?.modified()?.elapsed().is_ok_and(|age| age > KEPT_FOR);
            if is_old && !needed.contains(&format!("{UPLOAD}{}", entry.file_name().display())) {
                unless_missing(fs::remove_file(entry.path().join(RECORD)))?;
                fs::remove_dir_all(entry.path())?;
            }
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{secrets::tests::with_known_keys, variables::environment};

    const VERSION_1: &[u8] = include_bytes!("../../fixtures/import-v1.bin");

    #[test]
    fn import_of_version_1_outlives_its_cached_layers_until_it_is_old_and_no_build_needs_it() {
        let dir = tempfile::tempdir().unwrap();
        let imports = Imports::open(dir.path().join("imports"), Arc::new(with_known_keys())).unwrap();
        let layer = dir.path().join("layer");
        let config = RunConfig { env: environment("A=b"), ..RunConfig::default() };
        fs::write(&layer, "contents").unwrap();
        let name = imports.keep(&Pulled::new("app".into(), vec![layer.clone()], 7, config.clone())).unwrap();
        fs::remove_file(layer).unwrap();
        let kept = imports.find(&name).unwrap();
        for record in [&fs::read(kept.join(RECORD)).unwrap(), VERSION_1] {
            fs::write(kept.join(RECORD), record).unwrap();
            let image = imports.get(&name).unwrap().unwrap();
            assert_eq!(fs::read(&image.layers[0]).unwrap(), b"contents");
            assert_eq!((&*image.name, image.disk_bytes, &image.config), ("app", 7, &config));
        }

        let stays =
            |needed: &[String]| imports.collect(&needed.iter().cloned().collect()).map(|()| kept.exists());
        assert!(stays(&[]).unwrap());
        File::open(&kept).unwrap().set_modified(SystemTime::now() - 2 * KEPT_FOR).unwrap();
        assert!(stays(&[name]).unwrap() && !stays(&[]).unwrap());
    }
}
