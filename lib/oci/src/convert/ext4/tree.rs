//! Names: looking them up, adding them and removing them.

use super::directory::Directory;
use super::inode::{self, Inode, Kind};
use super::{Filesystem, Ino, ROOT, extents};
use crate::convert::error::{Result, damaged, refused, within};
use crate::convert::limits;

/// A directory, and the one that it was reached from.
#[derive(Clone, Copy)]
pub(in crate::convert) struct Dir {
    pub(super) ino: Ino,
    parent: Ino,
}

impl Dir {
    pub(in crate::convert) const ROOT: Self = Self { ino: ROOT, parent: ROOT };

    /// Returns `None` unless `child` is a directory.
    pub(in crate::convert) fn enter(self, child: Child) -> Option<Self> {
        (child.kind == Kind::Directory).then_some(Self { ino: child.ino, parent: self.ino })
    }
}

/// What a name refers to.
#[derive(Clone, Copy)]
pub(in crate::convert) struct Child {
    pub(super) ino: Ino,
    pub(in crate::convert) kind: Kind,
    /// Whether this layer wrote the name, or something beneath it.
    pub(in crate::convert) claimed: bool,
}

impl Filesystem {
    pub(in crate::convert) fn lookup(&mut self, dir: Dir, name: &[u8]) -> Result<Option<Child>> {
        Ok(self.directory(dir)?.children.get(name).copied())
    }

    /// Looks a name up, and marks it as this layer's.
    pub(in crate::convert) fn claim(&mut self, dir: Dir, name: &[u8]) -> Result<Option<Child>> {
        Ok(self.directory(dir)?.children.get_mut(name).map(|child| {
            child.claimed = true;
            *child
        }))
    }

    /// Adds a name that `dir` does not have, claimed.
    pub(in crate::convert) fn insert(&mut self, dir: Dir, name: &[u8], child: Child) -> Result<()> {
        within("a name", name.len() as u64, limits::NAME as u64)?;
        self.names += 1;
        if self.names > limits::ENTRIES {
            return Err(refused(format!("the archive creates more than {} names", limits::ENTRIES)));
        }
        self.new_directories += usize::from(child.kind == Kind::Directory);
        if self.new_directories > limits::DIRECTORIES {
            return Err(refused(format!(
                "the archive creates more than {} directories",
                limits::DIRECTORIES
            )));
        }
        let directory = self.directory(dir)?;
        directory.children.insert(name.into(), Child { claimed: true, ..child });
        directory.changed = true;
        Ok(())
    }

    /// Removes a name and all beneath it.
    pub(in crate::convert) fn remove(&mut self, dir: Dir, name: &[u8]) -> Result<()> {
        let directory = self.directory(dir)?;
        directory.changed = true;
        let mut doomed = Vec::from_iter(directory.children.remove(name).map(|child| (dir, child)));
        while let Some((parent, child)) = doomed.pop() {
            if let Some(dir) = parent.enter(child) {
                doomed.extend(self.directory(dir)?.children.values().map(|&child| (dir, child)));
                self.directories.remove(&dir.ino);
            }
            self.drop_link(child)?;
        }
        Ok(())
    }

    /// Removes whatever is not claimed from `dir`, at any depth.
    pub(in crate::convert) fn remove_unclaimed(&mut self, dir: Dir) -> Result<()> {
        let mut pending = vec![dir];
        while let Some(dir) = pending.pop() {
            let directory = self.directory(dir)?;
            if std::mem::replace(&mut directory.all_claimed, true) {
                continue;
            }
            let mut unclaimed = Vec::new();
            for (name, &child) in &directory.children {
                match child.claimed {
                    true => pending.extend(dir.enter(child)),
                    false => unclaimed.push(name.clone()),
                }
            }
            unclaimed.iter().try_for_each(|name| self.remove(dir, name))?;
        }
        Ok(())
    }

    /// Counts one more name for a file. The caller inserts it.
    pub(in crate::convert) fn add_link(&mut self, child: Child) -> Result<Child> {
        let mut inode = Inode::read(self, child.ino, child.kind)?;
        if inode.get(inode::LINKS) >= limits::LINKS {
            return Err(refused(format!("its file would have more than {} names", limits::LINKS)));
        }
        inode.set(inode::LINKS, inode.get(inode::LINKS) + 1);
        inode.store(self, child.ino)?;
        Ok(child)
    }

    fn drop_link(&mut self, child: Child) -> Result<()> {
        let mut inode = Inode::read(self, child.ino, child.kind)?;
        let is_directory = child.kind == Kind::Directory;
        if !is_directory && inode.get(inode::LINKS) > 1 {
            inode.set(inode::LINKS, inode.get(inode::LINKS) - 1);
            return inode.store(self, child.ino);
        }
        let tree = extents::read(self, &inode)?;
        let attributes = Some(inode.get(inode::XATTR_BLOCK)).filter(|&block| block != 0);
        for block in tree.extents.iter().flat_map(extents::Extent::blocks).chain(tree.nodes).chain(attributes)
        {
            self.groups.free_block(&mut self.blocks, block)?;
        }
        self.groups.free_inode(&mut self.blocks, child.ino, is_directory)
    }

    /// Checking `..` on the way down keeps damage from turning the tree into a loop.
    fn directory(&mut self, dir: Dir) -> Result<&mut Directory> {
        if !self.directories.contains_key(&dir.ino) {
            let directory = Directory::read(self, dir.ino)?;
            self.directories.insert(dir.ino, directory);
        }
        let directory = self.directories.get_mut(&dir.ino).filter(|it| it.parent == dir.parent);
        directory.ok_or_else(|| damaged(format!("the directory at inode {} has the wrong parent", dir.ino)))
    }
}
