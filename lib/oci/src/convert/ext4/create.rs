//! New inodes of each type. The caller gives each its name.

use std::ops::Range;

use super::directory::Directory;
use super::extents::{self, Extent};
use super::field::{Field, in_memory};
use super::inode::{self, Attributes, Inode, Kind};
use super::tree::{Child, Dir};
use super::{BLOCK, Block, Filesystem, ROOT, ZEROS, xattr};
use crate::convert::error::{Result, damaged, refused};

const SET_GROUP: u64 = 0o2000;

impl Filesystem {
    /// `read` supplies the bytes of `regions`, in order. Blocks of zeros become holes.
    pub(in crate::convert) fn create_file(
        &mut self,
        attributes: &Attributes,
        size: u64,
        regions: &[Range<u64>],
        mut read: impl FnMut(&mut [u8]) -> Result<()>,
    ) -> Result<Child> {
        let (mut list, mut block, mut logical) = (Vec::new(), ZEROS, 0);
        for region in regions {
            let mut offset = region.start;
            while offset < region.end {
                if offset / BLOCK != logical {
                    self.append(&mut list, logical, &block)?;
                    (block, logical) = (ZEROS, offset / BLOCK);
                }
                let len = (BLOCK - offset % BLOCK).min(region.end - offset);
                read(&mut block[in_memory(offset % BLOCK)..][..in_memory(len)])?;
                offset += len;
            }
        }
        self.append(&mut list, logical, &block)?;
        let mut inode = Inode::new(Kind::File);
        inode.set_size(size);
        extents::store(self, &mut inode, list)?;
        self.create(inode, attributes)
    }

    pub(in crate::convert) fn create_directory(
        &mut self,
        parent: Dir,
        attributes: &Attributes,
    ) -> Result<Child> {
        let child = self.create(Inode::new(Kind::Directory), attributes)?;
        self.directories.insert(child.ino, Directory::new(parent.ino));
        Ok(child)
    }

    /// A directory that the archive leaves out is what root's `mkdir` makes, but for its time.
    pub(in crate::convert) fn create_implied_directory(&mut self, parent: Dir) -> Result<Child> {
        let above = Inode::read(self, parent.ino, Kind::Directory)?;
        let mut attributes = Attributes { permissions: 0o755, ..Attributes::default() };
        if above.get(inode::MODE) & SET_GROUP != 0 {
            attributes.permissions |= SET_GROUP;
            attributes.group = above.group();
        }
        if let Some(acl) = xattr::default_acl(self, &above)? {
            attributes.extended.insert(xattr::ACCESS_ACL.into(), acl.clone());
            attributes.extended.insert(xattr::DEFAULT_ACL.into(), acl);
        }
        self.create_directory(parent, &attributes)
    }

    pub(super) fn create_root(&mut self) -> Result<()> {
        let mut inode = Inode::new(Kind::Directory);
        inode.set_attributes(self, &Attributes { permissions: 0o755, ..Attributes::default() })?;
        self.directories.insert(ROOT, Directory::new(ROOT));
        inode.store(self, ROOT)
    }

    pub(in crate::convert) fn set_attributes(&mut self, dir: Dir, attributes: &Attributes) -> Result<()> {
        let mut inode = Inode::read(self, dir.ino, Kind::Directory)?;
        inode.set_attributes(self, attributes)?;
        inode.store(self, dir.ino)
    }

    /// `target` is shorter than a block.
    pub(in crate::convert) fn create_symlink(
        &mut self,
        attributes: &Attributes,
        target: &[u8],
    ) -> Result<Child> {
        if target.is_empty() {
            return Err(refused("it is a symbolic link without a target"));
        }
        let mut inode = Inode::new(Kind::Symlink);
        inode.set_size(target.len() as u64);
        if target.len() < inode::MAP_LEN {
            inode.bytes[inode::MAP][..target.len()].copy_from_slice(target);
        } else {
            let start = self.groups.allocate_block(&mut self.blocks)?;
            let mut block = ZEROS;
            block[..target.len()].copy_from_slice(target);
            self.blocks.replace(start, block)?;
            extents::store(self, &mut inode, vec![Extent { logical: 0, start, len: 1 }])?;
        }
        self.create(inode, attributes)
    }

    pub(in crate::convert) fn read_symlink(&mut self, link: Child) -> Result<Vec<u8>> {
        let inode = Inode::read(self, link.ino, Kind::Symlink)?;
        let holder = match extents::read(self, &inode)?.extents.first() {
            Some(extent) => &self.blocks.read(extent.start)?[..],
            None => &inode.bytes[inode::MAP],
        };
        let target = holder.get(..in_memory(inode.size())).filter(|it| !it.is_empty() && !it.contains(&0));
        target
            .map(<[u8]>::to_vec)
            .ok_or_else(|| damaged(format!("the link at inode {} is damaged", link.ino)))
    }

    /// A device or a FIFO.
    pub(in crate::convert) fn create_node(
        &mut self,
        kind: Kind,
        attributes: &Attributes,
        major: u64,
        minor: u64,
    ) -> Result<Child> {
        let mut inode = Inode::new(kind);
        let (field, number) = match (major, minor) {
            (..0x100, ..0x100) => (Field(0, 4), major << 8 | minor),
            (..0x1000, ..0x10_0000) => (Field(4, 4), (minor & !0xff) << 12 | major << 8 | minor & 0xff),
            _ => return Err(refused(format!("its device number {major}:{minor} is out of Linux's range"))),
        };
        field.set(&mut inode.bytes[inode::MAP], number);
        self.create(inode, attributes)
    }

    fn create(&mut self, mut inode: Inode, attributes: &Attributes) -> Result<Child> {
        inode.set_attributes(self, attributes)?;
        let ino = self.groups.allocate_inode(&mut self.blocks, inode.kind == Kind::Directory)?;
        inode.store(self, ino)?;
        Ok(Child { ino, kind: inode.kind, claimed: true })
    }

    fn append(&mut self, list: &mut Vec<Extent>, logical: u64, block: &Block) -> Result<()> {
        if *block != ZEROS {
            let place = self.groups.allocate_block(&mut self.blocks)?;
            self.blocks.write_data(place, block)?;
            extents::push(list, logical, place);
        }
        Ok(())
    }
}
