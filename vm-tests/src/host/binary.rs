//! The nodeboot binary under test.

use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, ensure};

/// Builds the release binary, and checks that it is static.
pub fn build_release() -> Result<PathBuf> {
    let checkout = Path::new(env!("CARGO_MANIFEST_DIR"))
        .parent()
        .context("the lab is not in a checkout")?;
    eprintln!("Building the release binary. To test another, set NODEBOOT_BINARY.");
    let mut release = Command::new(checkout.join("packaging/release"));
    // `cargo run` describes the lab in these. ring's build watches them, and would start over.
    let describes_lab =
        |name: &str| name.starts_with("CARGO_PKG_") || name.starts_with("CARGO_MANIFEST_");
    for (name, _) in
        std::env::vars_os().filter(|(name, _)| name.to_str().is_some_and(describes_lab))
    {
        release.env_remove(name);
    }
    let status = release
        .current_dir(checkout)
        .stdout(std::io::stderr())
        .status()
        .context("cannot start packaging/release")?;
    ensure!(status.success(), "packaging/release failed");
    let binary = checkout.join("dist/nodeboot-linux-amd64");
    let elf =
        std::fs::read(&binary).with_context(|| format!("cannot read {}", binary.display()))?;
    ensure!(
        is_static(&elf) == Some(true),
        "{} is not a static executable",
        binary.display()
    );
    Ok(binary)
}

/// Whether a 64-bit little-endian ELF file asks for no dynamic loader. `None` if it is no such file.
fn is_static(elf: &[u8]) -> Option<bool> {
    const PT_INTERP: u32 = 3;
    fn field<const N: usize>(elf: &[u8], offset: usize) -> Option<[u8; N]> {
        elf.get(offset..)?.first_chunk().copied()
    }
    elf.strip_prefix(b"\x7fELF\x02\x01")?;
    let table = usize::try_from(u64::from_le_bytes(field(elf, 0x20)?)).ok()?;
    let size = usize::from(u16::from_le_bytes(field(elf, 0x36)?));
    let count = usize::from(u16::from_le_bytes(field(elf, 0x38)?));
    for index in 0..count {
        if u32::from_le_bytes(field(elf, table.checked_add(index * size)?)?) == PT_INTERP {
            return Some(false);
        }
    }
    Some(true)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn elf_with_segments(types: &[u8]) -> Vec<u8> {
        let mut elf = vec![0; 64 + 56 * types.len()];
        elf[..6].copy_from_slice(b"\x7fELF\x02\x01");
        (elf[0x20], elf[0x36], elf[0x38]) = (64, 56, types.len() as u8);
        for (index, kind) in types.iter().enumerate() {
            elf[64 + 56 * index] = *kind;
        }
        elf
    }

    #[test]
    fn only_a_binary_without_a_loader_is_static() {
        assert_eq!(is_static(&elf_with_segments(&[1, 2])), Some(true));
        assert_eq!(is_static(&elf_with_segments(&[6, 3, 1])), Some(false));
        assert_eq!(is_static(&elf_with_segments(&[1, 2])[..100]), None);
        assert_eq!(is_static(b"#!/bin/sh\n"), None);
    }
}
