//! A snapshot as the repository keeps it. This is a stored format: see `fixtures/description-v1.json`.

use std::{collections::BTreeMap, fs, io, path::PathBuf};

use aenv_layerstore::{
    Pointer, packed,
    repository::{Outline, StoredSnapshot},
};
use aenv_statemachine::{
    Context, Disk, Image, LayerId, Machine, Memory, NetworkPolicy, Part, Snapshot, SnapshotName, Timestamp,
    VmmStamp,
};
use serde::{Deserialize, Serialize, de::DeserializeOwned};
use serde_json::Value;

use super::{Incoming, SnapshotStore, StorageError};
use crate::variables::{Environment, Variables};

const VERSION: u32 = 1;
pub(super) const MANIFEST: &str = "manifest.json";
const VM_STATE: &str = "vmstate";
/// A file of its own, so that `snapshot.json` holds no secret.
const ENVIRONMENT: &str = "environment";
/// Those of the variables that may be published. The previous release's records have none.
const IMAGE_ENVIRONMENT: &str = "image-environment";
/// A template's start and ready commands, which may hold secrets too.
const STARTUP: &str = "startup";
/// A repository's limit. A snapshot with a longer name is known to other nodes by its ID alone.
const LONGEST_NAME: usize = 255;
const MEMORY: &str = "memory";

#[derive(Debug, PartialEq, Serialize, Deserialize)]
struct Description {
    version: u32,
    source: String,
    build: Option<String>,
    disk_bytes: Vec<u64>,
    #[serde(with = "crate::portable")]
    context: Option<Box<Context>>,
    #[serde(with = "crate::portable", default, skip_serializing_if = "crate::portable::is_default")]
    network: NetworkPolicy,
}

/// What the VMM needs, besides its saved state.
#[derive(Debug, PartialEq, Serialize, Deserialize)]
struct Manifest {
    version: u32,
    #[serde(with = "crate::portable")]
    machine: Machine,
    #[serde(with = "crate::portable")]
    vmm: Option<VmmStamp>,
}

/// The chains of an image, under the repository's names for them.
pub(super) fn chains(image: &Image) -> impl Iterator<Item = (String, &[LayerId])> {
    let disks = image.disks.iter().enumerate().map(|(index, disk)| (disk_chain(index), &disk.layers[..]));
    disks.chain(image.memory.iter().map(|memory| (MEMORY.into(), &memory.layers[..])))
}

fn disk_chain(index: usize) -> String {
    format!("disk{index}")
}

fn versioned<T: DeserializeOwned>(json: Value) -> Result<T, String> {
    match json["version"].as_u64() {
        Some(newer) if newer > VERSION.into() => Err(format!("it is of version {newer}: upgrade aenv")),
        _ => serde_json::from_value(json).map_err(|error| error.to_string()),
    }
}

fn parse_name(text: &str) -> Option<SnapshotName> {
    text.split_once(':').map(|(name, tag)| SnapshotName { name: name.into(), tag: tag.into() })
}

/// As much of a snapshot as lists show, from an outline with its [`MANIFEST`]. It has no layers.
pub(super) fn outlined(id: &str, outline: Outline) -> Result<Snapshot, String> {
    let Description { source, build, disk_bytes, .. } = versioned(outline.description)?;
    let manifest = outline.file.and_then(|file| serde_json::from_slice(&file).ok());
    let Manifest { machine, .. } = versioned(manifest.ok_or(format!("it has no valid {MANIFEST}"))?)?;
    let disks = disk_bytes.into_iter().map(|bytes| Disk { bytes, layers: Vec::new() }).collect();
    let (image, bad_id) = (Image { machine, disks, memory: None }, |_| "it has no valid ID");
    let (id, source) = (id.parse().map_err(bad_id)?, source.parse().map_err(bad_id)?);
    let mut snapshot = Snapshot::new(id, source, Timestamp(outline.created_at_ms), image);
    snapshot.name = outline.name.as_deref().and_then(parse_name);
    snapshot.build = build.map(|build| build.parse()).transpose().map_err(bad_id)?;
    Ok(snapshot)
}

/// Refuses a record that a newer release wrote, without taking it in.
pub(super) fn check_versions(record: &StoredSnapshot<Pointer>) -> Result<(), StorageError> {
    let manifest = record.files.get(MANIFEST).and_then(|file| serde_json::from_slice(file).ok());
    let checked = versioned::<Description>(record.description.clone())
        .and_then(|_| versioned::<Manifest>(manifest.unwrap_or_default()));
    checked.map(drop).map_err(|problem| StorageError::Record { id: record.id.clone(), problem })
}

impl SnapshotStore {
    /// Blocks.
    pub(super) fn describe(&self, snapshot: &Snapshot) -> Result<StoredSnapshot<PathBuf>, StorageError> {
        const IS_JSON: &str = "strings and numbers are JSON";
        let image = &snapshot.image;
        let description = Description {
            version: VERSION,
            source: snapshot.source.to_string(),
            build: snapshot.build.map(|build| build.to_string()),
            disk_bytes: image.disks.iter().map(|disk| disk.bytes).collect(),
            context: snapshot.context.clone(),
            network: snapshot.network.clone(),
        };
        let vmm = image.memory.as_ref().map(|memory| memory.vmm.clone());
        let manifest = Manifest { version: VERSION, machine: image.machine, vmm };
        let mut files = BTreeMap::from([(MANIFEST.into(), serde_json::to_vec(&manifest).expect(IS_JSON))]);
        if let Some(memory) = &image.memory {
            let read = if self.is_shared { packed::read } else { packed::read_packed };
            let state = read(&self.layers.home.layer(memory.vm_state));
            files.insert(VM_STATE.into(), state.map_err(StorageError::at("read a VMM's saved state"))?);
        }
        if snapshot.env.is_some() {
            let Variables { all, of_image } = self.secrets.variables_of(snapshot)?;
            for (name, env) in [(ENVIRONMENT, all), (IMAGE_ENVIRONMENT, of_image)] {
                files.insert(name.into(), serde_json::to_vec(&env).expect(IS_JSON));
            }
            let startup = self.secrets.unseal_startup(snapshot.env.as_ref())?;
            files.extend(startup.map(|text| (STARTUP.into(), text.into_bytes())));
        }
        let mut record = StoredSnapshot::default();
        (record.id, record.created_at_ms) = (snapshot.id.to_string(), snapshot.created_at.0);
        record.name =
            snapshot.name.as_ref().map(ToString::to_string).filter(|name| name.len() <= LONGEST_NAME);
        record.chains = chains(image).map(|(name, layers)| (name, self.layers.home.chain(layers))).collect();
        (record.description, record.files) = (serde_json::to_value(description).expect(IS_JSON), files);
        Ok(record)
    }

    /// Makes a snapshot of a record, with a pointer for each layer, unless `reuse` has a layer that reads
    /// the same. Blocks.
    pub(super) fn take_in(
        &self,
        record: &StoredSnapshot<Pointer>,
        mut reuse: impl FnMut(&Pointer, Part) -> Option<LayerId>,
    ) -> Result<(Snapshot, Incoming), StorageError> {
        let unusable = |problem: String| StorageError::Record { id: record.id.clone(), problem };
        let lacks = |name: &str| unusable(format!("it has no {name}"));
        let file = |name| record.files.get(name).ok_or_else(|| lacks(name));
        let json = |name| serde_json::from_slice(file(name)?).map_err(|_| lacks(&format!("valid {name}")));
        let description: Description = versioned(record.description.clone()).map_err(unusable)?;
        let Manifest { machine, vmm, .. } = versioned(json(MANIFEST)?).map_err(unusable)?;
        let bad_id = |_| lacks("valid ID");

        let unwritten = StorageError::at("write the snapshot's pointers");
        let (mut incoming, mut pointers) = (self.layers.incoming(), Vec::new());
        let mut chain = |name: &str, part| -> Result<Vec<_>, StorageError> {
            let layers = record.chains.get(name).ok_or_else(|| lacks(name))?.iter().map(|pointer| {
                if let Some(layer) = reuse(pointer, part) {
                    return Ok(layer);
                }
                let layer = incoming.add(part, |path| pointer.write(path))?;
                pointers.push((layer, pointer));
                Ok(layer)
            });
            layers.collect::<io::Result<_>>().map_err(&unwritten)
        };
        let mut disks = Vec::new();
        for (index, &bytes) in (0..=u8::MAX).zip(&description.disk_bytes) {
            disks.push(Disk { bytes, layers: chain(&disk_chain(index.into()), Part::Disk(index))? });
        }
        let mut memory = None;
        if let Some(vmm) = vmm {
            let (layers, state) = (chain(MEMORY, Part::Memory)?, file(VM_STATE)?);
            let vm_state = incoming.add(Part::VmState, |path| fs::write(path, state)).map_err(&unwritten)?;
            memory = Some(Memory { layers, vm_state, vmm });
        }
        incoming.place().map_err(&unwritten)?;
        pointers.into_iter().for_each(|(layer, pointer)| self.layers.note_pointer(layer, pointer));

        let (id, source) = (record.id.parse().map_err(bad_id)?, description.source.parse().map_err(bad_id)?);
        let mut snapshot =
            Snapshot::new(id, source, Timestamp(record.created_at_ms), Image { machine, disks, memory });
        snapshot.name = record.name.as_deref().and_then(parse_name);
        snapshot.build = description.build.map(|build| build.parse()).transpose().map_err(bad_id)?;
        (snapshot.context, snapshot.network) = (description.context, description.network);
        let environment = |name: &str| {
            let read = record.files.get(name).map(|file| serde_json::from_slice::<Environment>(file));
            read.transpose().map_err(|_| lacks(&format!("valid {name}")))
        };
        if let Some(all) = environment(ENVIRONMENT)? {
            let env = Variables { all, of_image: environment(IMAGE_ENVIRONMENT)?.unwrap_or_default() };
            let startup = record.files.get(STARTUP).map(|file| String::from_utf8_lossy(file).into());
            snapshot.env = self.secrets.seal(env, startup);
        }
        Ok((snapshot, incoming))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn version_1_is_read_whole_and_a_newer_one_is_refused() {
        let mut fixture: Value =
            serde_json::from_str(include_str!("../../fixtures/description-v1.json")).unwrap();
        let description: Description = versioned(fixture["description"].clone()).unwrap();
        let manifest: Manifest = versioned(fixture["manifest"].clone()).unwrap();
        assert_eq!(serde_json::json!({ "description": description, "manifest": manifest }), fixture);
        fixture["manifest"]["version"] = 2.into();
        assert!(versioned::<Manifest>(fixture["manifest"].take()).unwrap_err().contains("upgrade aenv"));
    }
}
