//! Has the C compiler check the module's headers against this crate.

use std::io::Write;
use std::mem::offset_of;
use std::process::{Command, Stdio};

use margay_device_abi::ioctl::{self, Hello, Range, Transfer};
use margay_device_abi::virtio::{self, Event, Events, Header, Reply, Run, op, status};

const HEADERS: &str = concat!(
    include_str!("../../guest-driver/kernel/margay_ioctl.h"),
    include_str!("../../guest-driver/kernel/virtio_margay.h"),
);

/// C expressions, each with the value that it must have.
fn expectations() -> Vec<(String, String)> {
    let mut all = vec![(
        "MARGAY_IOCTL_VERSION".into(),
        ioctl::INTERFACE_VERSION.to_string(),
    )];
    macro_rules! constants {
        ($prefix:literal, $module:ident: $($name:ident)*) => {
            $(all.push((concat!($prefix, stringify!($name)).into(), $module::$name.to_string()));)*
        };
    }
    macro_rules! layout {
        ($c:literal, $rust:ty: $($field:ident)*) => {
            all.push((format!("sizeof(struct {})", $c), size_of::<$rust>().to_string()));
            $(all.push((
                format!("offsetof(struct {}, {})", $c, stringify!($field)),
                offset_of!($rust, $field).to_string(),
            ));)*
        };
    }
    constants!("MARGAY_IOC_", ioctl:
        VERSION HELLO SHARE LEND RELEASE OPEN_QUEUE RING WAIT EXPORT IMPORT GRANULE);
    constants!("VIRTIO_MARGAY_", virtio: VERSION MAGIC MAGIC_OFFSET VQ_REQUEST VQ_DOORBELL VQ_EVENT
        VQ_COUNT MAX_TEXT MAX_RUNS MAX_QUEUES MAX_EVENTS EVENT_GONE);
    constants!("VIRTIO_MARGAY_OP_", op:
        START OPEN CLOSE MAP UNMAP OPEN_QUEUE EXPORT IMPORT FORGET RING LISTEN);
    constants!("VIRTIO_MARGAY_S_", status: OK INVALID UNSUPPORTED LIMIT REFUSED GONE VERSION);
    layout!("margay_hello", Hello: message reply message_len reply_len);
    layout!("margay_range", Range: address len source);
    layout!("margay_transfer", Transfer: ticket fd reserved);
    layout!("virtio_margay_header", Header: magic op epoch client object address value);
    layout!("virtio_margay_run", Run: address len);
    layout!("virtio_margay_reply", Reply: status text_len value);
    layout!("virtio_margay_event", Event: client queue);
    layout!("virtio_margay_events", Events: instance count reserved events);
    all
}

#[test]
fn constants_and_layouts_agree() {
    let mut compiler = Command::new("cc")
        .args(["-fsyntax-only", "-x", "c", "-"])
        .stdin(Stdio::piped())
        .spawn()
        .unwrap();
    let mut source = compiler.stdin.take().unwrap();
    writeln!(source, "#include <stddef.h>\n{HEADERS}").unwrap();
    for (expression, value) in expectations() {
        writeln!(
            source,
            "_Static_assert({expression} == {value}, \"{expression}\");"
        )
        .unwrap();
    }
    drop(source);
    assert!(compiler.wait().unwrap().success());
}

#[test]
fn no_constant_is_left_out() {
    let checked = expectations();
    let defined = HEADERS
        .lines()
        .filter_map(|line| line.strip_prefix("#define "));
    let missing: Vec<_> = defined
        .filter_map(|line| line.split_whitespace().next())
        .filter(|name| !name.starts_with('_') && !checked.iter().any(|(c, _)| c == name))
        .collect();
    // The first is part of every ioctl's number, and only the hypervisor needs the second.
    assert_eq!(missing, ["MARGAY_IOC_TYPE", "VIRTIO_ID_MARGAY"]);
}
