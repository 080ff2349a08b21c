//! The QEMU arguments that give a guest the device.

use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::path::Path;

/// One VM's connection to its backend.
#[derive(Clone, Copy, Debug)]
pub struct Attachment<'a> {
    /// The backend's socket.
    pub socket: &'a Path,
    /// The guest's RAM, as QEMU spells sizes.
    pub memory: &'a str,
    /// Whether QEMU is 9.2 or later, which renamed the option to reconnect. `None` does without.
    pub modern_qemu: Option<bool>,
}

impl Attachment<'_> {
    /// Pairs of an option and its value.
    pub fn qemu_options(&self) -> [(&'static str, OsString); 5] {
        let memory = self.memory;
        let mut chardev = property("socket,id=margay,path=", self.socket);
        chardev.push(match self.modern_qemu {
            Some(true) => ",reconnect-ms=1000",
            Some(false) => ",reconnect=1",
            None => "",
        });
        let ram = format!("memory-backend-memfd,id=margay-ram,size={memory},share=on");
        let device = "vhost-user-blk-pci,id=margay,chardev=margay,num-queues=3,queue-size=256";
        [
            ("-m", memory.into()),
            ("-object", ram.into()),
            ("-machine", "memory-backend=margay-ram".into()),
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
