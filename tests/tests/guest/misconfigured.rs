//! Guests whose RAM the backend cannot see.

use std::ffi::OsString;

use crate::rig::{Host, Vm};

fn both_sides_name_the_cause(host: &Host, arguments: Vec<OsString>) {
    let mut vm = Vm::boot(host, "6.1", arguments);
    let said = vm.run("! $CLIENT works");
    assert!(said.contains("guest's RAM must be shared"), "{said}");
    assert_eq!(host.log().matches("share=on").count(), 1);
}

#[test]
fn with_plain_ram() {
    let host = Host::new();
    let mut arguments = host.attach_options();
    // What is left of them is -m, -chardev and -device.
    arguments.drain(2..6);
    both_sides_name_the_cause(&host, arguments);
}

#[test]
fn with_a_private_mapping_of_a_file() {
    let host = Host::new();
    let unshare = |text: String| text.replace(r#"share = "on""#, r#"share = "off""#);
    both_sides_name_the_cause(&host, host.config_options("margay.cfg", unshare));
}
