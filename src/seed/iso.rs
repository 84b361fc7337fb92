//! The ISO 9660 image, with Joliet and Rock Ridge names as in Proxmox's own seeds.

use std::fmt::Display;

use hadris_fs::{Content, Node, Tree};
use hadris_iso::{IsoId, IsoOptions};

use super::Error;

/// Ignition and Afterburn look for the label in lower case only.
const LABEL: &str = "cidata";

/// A little more than the descriptors, directories and customary padding take.
const OVERHEAD: usize = 184 * 2048;

pub(super) fn write(files: &[(&str, &[u8])]) -> Result<Vec<u8>, Error> {
    let mut tree = Tree::new();
    for &(name, content) in files {
        tree.insert(name, Node::file(Content::bytes(content))).map_err(failed)?;
    }
    let options = IsoOptions::new().with_id(IsoId::Volume, LABEL).with_joliet().with_rock_ridge();
    // Room in advance: growing the image block by block would take most of the time in a debug build.
    let mut image = vec![0; OVERHEAD + files.iter().map(|(_, content)| content.len()).sum::<usize>()];
    let report = hadris_iso::sync::write(&mut image, &tree, &options).map_err(failed)?;
    image.truncate(usize::try_from(report.size()).map_err(failed)?);
    Ok(image)
}

fn failed(error: impl Display) -> Error {
    Error::Iso(error.to_string())
}
