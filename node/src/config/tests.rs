//! The file's rules.

use super::*;

const FILE: &str = r#"version = 1

[node]
gpus = ["cpu", "cpu,memory=2G"]
socket = "run/node"
metrics = 9465

[node.libraries]
12 = "/opt/cuda-12"

[defaults]
memory = "4G"
clients = 8

[tenant."Zoë"]
gpus = [1]
memory = "4096 MiB"
weight = 3
"#;

fn parse(bytes: impl AsRef<[u8]>) -> Result<Config, ConfigError> {
    Source::decode(Path::new("/etc/node.toml"), bytes.as_ref()).and_then(Config::parse)
}

#[test]
fn a_file_means_the_same_however_it_was_saved() {
    let windows = format!("\u{feff}{}", FILE.replace('\n', "\r\n"));
    let utf16: Vec<_> = windows.encode_utf16().flat_map(u16::to_le_bytes).collect();
    for bytes in [FILE.as_bytes(), windows.as_bytes(), &utf16] {
        let config = parse(bytes).unwrap();
        assert_eq!(
            config.node.socket.as_deref(),
            Some(Path::new("/etc/run/node"))
        );
        assert_eq!(config.node.metrics.unwrap().0.to_string(), "127.0.0.1:9465");
        assert_eq!(config.node.gpus[1].to_string(), "cpu,memory=2GiB");
        assert_eq!(config.node.libraries[&12], Path::new("/opt/cuda-12"));
        assert_eq!(
            config.limit("Zoë", |limits| limits.memory),
            config.defaults.memory
        );
        assert_eq!(
            config.limit("Zoë", |limits| limits.weight).unwrap().get(),
            3
        );
        assert_eq!(
            config.limit("Zoë", |limits| limits.clients).unwrap().get(),
            8
        );
    }
}

#[test]
fn a_mistake_is_named_with_its_line_and_cure() {
    #[rustfmt::skip]
    let mistakes = [
        ("version = 1", "version = 2\nnovelty = 1", 1, "upgrade Margay"),
        ("version = 1", "version = '1'", 1, "write version = 1"),
        ("\n", "\r", 1, "LF or CRLF"),
        ("memory = \"4G\"", "memory = 4G", 12, "write memory = \"4G\""),
        ("memory = \"4G\"", "memory = 4096", 12, "a number and a unit"),
        ("memory = \"4G\"", "memory = “4G”", 12, "straight quotes"),
        ("memory = \"4G\"", "memory: \"4G\"", 12, "key = value"),
        ("memory = \"4G\"", "Memory = \"4G\"", 12, "did you mean `memory`?"),
        ("clients = 8", "socket = \"a\"", 13, "the right heading"),
        ("clients = 8", "clients = 0", 13, "from 1 to 1024"),
        ("clients = 8", "memory = \"1G\"", 13, "only one"),
        ("weight = 3", "weight = 1.5", 18, "a whole number"),
        ("gpus = [1]", "gpus = 1", 16, "write gpus = [1]"),
        ("metrics = 9465", "sandbox = off", 6, "true or false"),
        ("\"cpu\", ", "\"gpu0\", ", 4, "nvidia:INDEX"),
        ("[tenant.\"Zoë\"]", "[tenants.zoe]", 15, "did you mean `tenant`?"),
        ("[tenant.\"Zoë\"]", "[tenant.my vm]", 15, "[tenant.\"any name\"]"),
        ("[tenant.\"Zoë\"]", "[tenant.\"a\\u001b\"]", 15, "no control"),
        ("[tenant.\"Zoë\"]", "[[tenant]]", 15, "[tenant.alice]"),
    ];
    for (right, wrong, line, cure) in mistakes {
        let error = parse(FILE.replace(right, wrong)).unwrap_err().to_string();
        let start = format!("/etc/node.toml, line {line} ");
        assert!(
            error.starts_with(&start) && error.contains(cure),
            "{wrong}: {error}"
        );
    }
    assert!(
        parse("\u{feff}\r\n")
            .unwrap_err()
            .to_string()
            .contains("empty")
    );
    let error = parse(b"\n[tenant.'Zo\xeb']").unwrap_err().to_string();
    assert!(
        error.contains("line 2") && error.contains("as UTF-8"),
        "{error}"
    );
}

#[test]
fn a_running_node_keeps_what_it_cannot_change() {
    let running = parse(FILE).unwrap().node;
    let mut new = parse(FILE.replace("2G", "1G").replace("9465", "9466"))
        .unwrap()
        .node;
    assert_eq!(new.keep_fixed(&running), ["metrics"]);
    assert_eq!(
        (new.metrics, new.gpus[1].to_string()),
        (running.metrics, "cpu,memory=1GiB".to_owned())
    );
}
