//! Unpacks Debian's kernel package into `kernel/`.

use std::collections::HashMap;
use std::fs;
use std::io::{self, Read};
use std::path::{Path, PathBuf};
use std::process::Command;

use crate::SetupError::{self, UnpackKernel};
use crate::apt::{Mirror, PrivateApt};
use crate::layout::{BOOT_MODULES_DIR, KERNEL_ELF, MODULES_DIR};
use crate::tool::Tools;

const METAPACKAGE: &str = "linux-image-6.12-cloud-amd64";
/// The drivers of a microVM's devices, which this kernel does not have built in.
const BOOT_MODULES: [&str; 4] = ["virtio_mmio", "virtio_blk", "virtio_net", "virtio_balloon"];

pub(crate) fn fetch(tools: &Tools, out: &Path, progress: &mut dyn FnMut(&str)) -> Result<(), SetupError> {
    let mirror = Mirror::of_host(tools)?;
    progress("kernel: reading Debian's package lists");
    let apt = PrivateApt::update(tools, &mirror)?;
    let package = apt.dependency(METAPACKAGE)?.unwrap_or_default();
    let release = package
        .strip_prefix("linux-image-")
        .ok_or_else(|| UnpackKernel(format!("{METAPACKAGE} names no kernel")))?;

    progress(&format!("kernel: downloading {package}"));
    let archive = apt.download(&package)?;
    let tree = tools.dir.join("package");
    tools.output(Command::new("dpkg-deb").arg("-x").arg(archive).arg(&tree))?;

    progress("kernel: unpacking");
    let (vmlinuz, vmlinux) = (out.join("vmlinuz"), out.join(KERNEL_ELF));
    move_to(&tree.join(format!("boot/vmlinuz-{release}")), &vmlinuz)?;
    let image = fs::read(&vmlinuz).map_err(SetupError::file("read", &vmlinuz))?;
    fs::write(&vmlinux, extract_elf(&image)?).map_err(SetupError::file("write", &vmlinux))?;

    let merged_usr = tree.join("usr/lib/modules");
    let shipped = if merged_usr.is_dir() { merged_usr } else { tree.join("lib/modules") };
    let modules = out.join(MODULES_DIR);
    move_to(&shipped, &modules)?;
    write_boot_modules(tools, &modules, &out.join(BOOT_MODULES_DIR))
}

fn move_to(from: &Path, to: &Path) -> Result<(), SetupError> {
    fs::rename(from, to).map_err(SetupError::file("move", from))
}

/// Decompresses the payload of a bzImage, which the x86 boot protocol's header locates.
fn extract_elf(image: &[u8]) -> Result<Vec<u8>, SetupError> {
    const SETUP_SECTORS: usize = 0x1f1;
    const PAYLOAD_OFFSET: usize = 0x248;
    let payload = || {
        let setup = (usize::from(*image.get(SETUP_SECTORS)?) + 1) * 512;
        let offset = u32::from_le_bytes(*image.get(PAYLOAD_OFFSET..)?.first_chunk()?);
        image.get(setup + offset as usize..)
    };
    let payload = payload().ok_or_else(|| UnpackKernel("vmlinuz is not a bzImage".into()))?;
    let mut elf = Vec::new();
    zstd::Decoder::with_buffer(payload)
        .and_then(|decoder| decoder.single_frame().read_to_end(&mut elf))
        .map_err(|cause| UnpackKernel(format!("cannot decompress vmlinuz: {cause}")))?;
    if elf.starts_with(b"\x7fELF") {
        Ok(elf)
    } else {
        Err(UnpackKernel("vmlinuz does not hold an ELF file".into()))
    }
}

fn write_boot_modules(tools: &Tools, modules: &Path, out: &Path) -> Result<(), SetupError> {
    let mut files = HashMap::new();
    index_modules(modules, &mut files).map_err(SetupError::file("list", modules))?;
    let read = |name: &str| {
        let file = files.get(name).ok_or_else(|| UnpackKernel(format!("it has no module {name}")))?;
        // With `--force`, xz passes an uncompressed module through.
        tools.output(Command::new("xz").args(["-dc", "--force"]).arg(file))
    };
    let mut ordered = Vec::new();
    for name in BOOT_MODULES {
        add_in_load_order(name, &read, &mut ordered)?;
    }
    fs::create_dir(out).map_err(SetupError::file("create", out))?;
    for (position, (name, module)) in ordered.iter().enumerate() {
        let path = out.join(format!("{position:02}-{name}.ko"));
        fs::write(&path, module).map_err(SetupError::file("write", &path))?;
    }
    Ok(())
}

fn index_modules(dir: &Path, files: &mut HashMap<String, PathBuf>) -> io::Result<()> {
    for entry in fs::read_dir(dir)? {
        let entry = entry?;
        if entry.file_type()?.is_dir() {
            index_modules(&entry.path(), files)?;
        } else if let Some((name, _)) = entry.file_name().to_string_lossy().split_once(".ko") {
            files.insert(name.replace('-', "_"), entry.path());
        }
    }
    Ok(())
}

/// Appends module `name` after its dependencies, unless it is there.
fn add_in_load_order(
    name: &str,
    read: &impl Fn(&str) -> Result<Vec<u8>, SetupError>,
    ordered: &mut Vec<(String, Vec<u8>)>,
) -> Result<(), SetupError> {
    if ordered.iter().all(|(added, _)| added != name) {
        let module = read(name)?;
        for dependency in dependencies(&module) {
            add_in_load_order(&dependency, read, ordered)?;
        }
        ordered.push((name.to_owned(), module));
    }
    Ok(())
}

/// A module's `.modinfo` section is NUL-separated `key=value` strings.
fn dependencies(module: &[u8]) -> Vec<String> {
    let list =
        module.split(|&byte| byte == 0).find_map(|field| field.strip_prefix(b"depends=")).unwrap_or_default();
    String::from_utf8_lossy(list).split_terminator(',').map(|name| name.replace('-', "_")).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_module_comes_once_and_after_its_dependencies() {
        let read = |name: &str| {
            let depends = match name {
                "net" => "net-failover,ring",
                "net_failover" => "ring",
                _ => "",
            };
            Ok(format!("\x7fELF\0license=GPL\0depends={depends}\0").into_bytes())
        };
        let mut ordered = Vec::new();
        for name in ["net", "ring"] {
            add_in_load_order(name, &read, &mut ordered).unwrap();
        }
        let names: Vec<_> = ordered.into_iter().map(|(name, _)| name).collect();
        assert_eq!(names, ["ring", "net_failover", "net"]);
    }

    #[test]
    fn the_elf_file_is_found_by_the_boot_header() {
        let mut image = vec![0; 2 * 512 + 7];
        image[0x1f1] = 1;
        image[0x248] = 7;
        image.extend(zstd::encode_all(&b"\x7fELF kernel"[..], 1).unwrap());
        image.extend(b"the decompressor follows");
        assert_eq!(extract_elf(&image).unwrap(), b"\x7fELF kernel");
        assert!(extract_elf(&image[..0x249]).is_err());
    }
}
