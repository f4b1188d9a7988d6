//! The shell script that every format carries.

use std::io::Write;

use base64::prelude::{BASE64_STANDARD, Engine};
use flate2::Compression;
use flate2::write::GzEncoder;

use super::Recipe;
use crate::config::Document;
use crate::delivery::parts::{self, Part};

use crate::types::shell_word;

const FUNCTIONS: &str = include_str!("../../../../packaging/cloud-init/nodeboot.sh");
/// A document up to this size stays readable.
const PLAIN_LIMIT: usize = 4 << 10;
const BASE64_LINE_BYTES: usize = 57;

pub fn write(recipe: &Recipe) -> String {
    let mut script = String::from(FUNCTIONS) + "\n";
    let mut arguments: Vec<_> = recipe.flags.iter().map(|flag| shell_word(flag)).collect();
    for (number, part) in recipe.parts.iter().enumerate() {
        let location = match part {
            Part::Referenced(pinned) => shell_word(&pinned.expose()),
            Part::Carried(documents) => {
                let dir = format!("\"$work\"/{number}");
                script += &format!("mkdir {dir}\n");
                for (index, document) in documents.iter().enumerate() {
                    let name = parts::file_name(index);
                    script += &format!("{} >{dir}/{name}\n", print(document));
                }
                dir
            }
        };
        arguments.push(format!("--config {location}"));
    }
    let mirrors: Vec<_> = (recipe.mirrors.iter().map(|url| shell_word(url.0.as_str()))).collect();
    format!(
        "{script}get_nodeboot {} {}\n\"$nodeboot\" install {}\n",
        recipe.sha256,
        mirrors.join(" "),
        arguments.join(" ")
    )
}

/// A command that prints the document. `printf` is built in, so no process has it as an argument.
fn print(document: &Document) -> String {
    let bytes = &document.bytes;
    let is_plain = |byte: &u8| byte.is_ascii_graphic() || b" \n".contains(byte);
    if bytes.len() <= PLAIN_LIMIT && bytes.iter().all(is_plain) {
        return format!("printf %s {}", shell_word(&String::from_utf8_lossy(bytes)));
    }
    // nodeboot tells gzip by content, so the node need not unpack it.
    let mut packer = GzEncoder::new(Vec::new(), Compression::best());
    let packed = packer
        .write_all(document.text().unwrap_or_default().as_bytes())
        .and_then(|()| packer.finish())
        .expect("writing to memory succeeds");
    let lines: Vec<_> = (packed.chunks(BASE64_LINE_BYTES))
        .map(|chunk| BASE64_STANDARD.encode(chunk))
        .collect();
    format!("printf %s '{}' | base64 -d", lines.join("\n"))
}
