//! The QEMU arguments that give a guest the device.

use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::path::Path;

/// One of QEMU's options, and its value.
pub type QemuOption = (&'static str, OsString);

/// A guest's RAM, all of which its backend must be able to map.
#[derive(Clone, Copy, Debug)]
pub struct Ram {
    /// The size of each NUMA node.
    pub node_mib: u64,
    /// How many nodes there are.
    pub nodes: u64,
    /// Whether it comes from the host's pool of 2 MiB pages.
    pub huge_pages: bool,
}

impl Ram {
    /// One node of ordinary pages.
    pub fn plain(mib: u64) -> Self {
        Self {
            node_mib: mib,
            nodes: 1,
            huge_pages: false,
        }
    }

    /// Its whole size.
    pub fn mib(self) -> u64 {
        self.node_mib * self.nodes
    }

    /// The options that define it, of which `-m` is the first.
    pub fn qemu_options(self) -> Vec<QemuOption> {
        let object = |id: &str| {
            let size = self.node_mib;
            let pages = match self.huge_pages {
                true => ",hugetlb=on,hugetlbsize=2M",
                false => "",
            };
            let value = format!("memory-backend-memfd,id={id},size={size}M,share=on{pages}");
            ("-object", value.into())
        };
        let mut options = vec![("-m", format!("{}M", self.mib()).into())];
        if self.nodes == 1 {
            let machine = ("-machine", "memory-backend=margay-ram".into());
            options.extend([object("margay-ram"), machine]);
        } else {
            for id in (0..self.nodes).map(|node| format!("margay-ram{node}")) {
                options.extend([object(&id), ("-numa", format!("node,memdev={id}").into())]);
            }
        }
        options
    }
}

/// One VM's connection to its backend.
#[derive(Clone, Copy, Debug)]
pub struct Attachment<'a> {
    /// The backend's socket.
    pub socket: &'a Path,
    /// Whether QEMU is 9.2 or later, which renamed the option to reconnect. `None` does without.
    pub modern_qemu: Option<bool>,
}

impl Attachment<'_> {
    /// `-chardev` and `-device`. The monitor's commands for plugging them in take the same values.
    pub fn qemu_options(&self) -> [QemuOption; 2] {
        let mut chardev = property("socket,id=margay,path=", self.socket);
        chardev.push(match self.modern_qemu {
            Some(true) => ",reconnect-ms=1000",
            Some(false) => ",reconnect=1",
            None => "",
        });
        let device = "vhost-user-blk-pci,id=margay,chardev=margay,num-queues=3,queue-size=256";
        [
            ("-chardev", chardev),
            ("-device", format!("{device},disable-legacy=on").into()),
        ]
    }
}

/// `prefix`, then `value` with its commas doubled, so that QEMU reads it as one property.
pub(crate) fn property(prefix: &str, value: impl AsRef<OsStr>) -> OsString {
    let mut text = prefix.as_bytes().to_vec();
    for &byte in value.as_ref().as_bytes() {
        text.push(byte);
        if byte == b',' {
            text.push(byte);
        }
    }
    OsString::from_vec(text)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_path_cannot_add_properties() {
        assert_eq!(
            property("a=b,path=", "/x,server=on"),
            "a=b,path=/x,,server=on"
        );
    }
}
