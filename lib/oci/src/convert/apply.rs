//! What one entry of a layer does to the tree. The rules are those of `umoci unpack`.
//!
//! A name that this layer wrote, or wrote beneath, is *claimed*. Whiteouts spare claimed names, so
//! their place in the archive does not matter.

use std::io::Read;

use super::archive::{Archive, Content, Entry};
use super::error::{Result, quoted, refused};
use super::ext4::{Child, Dir, Filesystem, Kind};
use super::resolve::{self, Place};

const WHITEOUT: &[u8] = b".wh.";
/// What follows [`WHITEOUT`] in the name that hides all that lower layers put in a directory.
const OPAQUE: &[u8] = b".wh..opq";

pub(super) fn entry(fs: &mut Filesystem, entry: &Entry, archive: &mut Archive<impl Read>) -> Result<()> {
    let path = resolve::components(&entry.path)?;
    let Some((&name, parents)) = path.split_last() else {
        return match entry.content {
            Content::Directory => fs.set_attributes(Dir::ROOT, &entry.attributes),
            _ => Err(refused("the root must be a directory")),
        };
    };
    let place = resolve::directory(fs, parents)?;
    if let Some(hidden) = name.strip_prefix(WHITEOUT) {
        return place.dir.map_or(Ok(()), |dir| white_out(fs, dir, hidden));
    }

    let dir = claim_parents(fs, &place)?;
    let attributes = &entry.attributes;
    if let Some(existing) = fs.lookup(dir, name)? {
        if let (Content::Directory, Some(kept)) = (&entry.content, dir.enter(existing)) {
            fs.claim(dir, name)?;
            return fs.set_attributes(kept, attributes);
        }
        fs.remove(dir, name)?;
    }
    let child = match &entry.content {
        Content::File { size, regions } => {
            fs.create_file(attributes, *size, regions, |buf| archive.read_data(buf))?
        }
        Content::Directory => fs.create_directory(dir, attributes)?,
        Content::HardLink(target) => {
            let target = link_target(fs, target)?;
            fs.add_link(target)?
        }
        Content::Symlink(target) => {
            resolve::check_path(target)?;
            fs.create_symlink(attributes, target)?
        }
        Content::Node(kind, major, minor) => fs.create_node(*kind, attributes, *major, *minor)?,
    };
    fs.insert(dir, name, child)
}

/// Claims each directory down to `place`, and creates those that are missing.
fn claim_parents(fs: &mut Filesystem, place: &Place) -> Result<Dir> {
    place.names.iter().try_fold(Dir::ROOT, |dir, name| {
        let child = match fs.claim(dir, name)? {
            Some(child) => child,
            None => {
                let child = fs.create_implied_directory(dir)?;
                fs.insert(dir, name, child)?;
                child
            }
        };
        dir.enter(child).ok_or_else(|| refused(format!("its parent {} is not a directory", quoted(name))))
    })
}

/// The last component is not followed, so that a symbolic link can have several names.
fn link_target(fs: &mut Filesystem, target: &[u8]) -> Result<Child> {
    let unusable = |why| refused(format!("it is a hard link to {}, which {why}", quoted(target)));
    let path = resolve::components(target)?;
    let (name, parents) = path.split_last().ok_or_else(|| unusable("is a directory"))?;
    let dir = resolve::directory(fs, parents)?.dir;
    match dir.map(|dir| fs.lookup(dir, name)).transpose()?.flatten() {
        None => Err(unusable("does not exist")),
        Some(child) if child.kind == Kind::Directory => Err(unusable("is a directory")),
        Some(child) => Ok(child),
    }
}

fn white_out(fs: &mut Filesystem, dir: Dir, name: &[u8]) -> Result<()> {
    match name {
        OPAQUE => fs.remove_unclaimed(dir),
        b"" | b"." | b".." => Err(refused("it is a whiteout that names no entry of its directory")),
        _ => match fs.lookup(dir, name)? {
            None => Ok(()),
            Some(child) if child.claimed => dir.enter(child).map_or(Ok(()), |dir| fs.remove_unclaimed(dir)),
            Some(_) => fs.remove(dir, name),
        },
    }
}
