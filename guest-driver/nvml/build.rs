//! Generates the exports, and names the library as NVIDIA's is named.

use margay_table::emit::{join, nvml};
use margay_table::{Entry, generate};

fn main() {
    generate("exports.rs", nvml::exports);
    generate("stubs.rs", nvml::stubs);
    generate("refusals.rs", refusals);
    println!("cargo::rerun-if-changed=refused.txt");
    // `nodelete`, because threads' exit handlers of ours outlive a `dlclose`.
    println!("cargo::rustc-cdylib-link-arg=-Wl,-soname,libnvidia-ml.so.1,-Bsymbolic,-z,nodelete");
}

fn refusals(_: &[Entry]) -> String {
    let (mut source, mut reason) = (String::new(), None);
    for line in include_str!("refused.txt").lines() {
        match line.split_once(' ') {
            Some(("#", _)) => {}
            Some(("because", why)) => reason = Some(why),
            _ => {
                source += &join(line.split_whitespace(), "", |name| {
                    let body = format!("refuse({name:?}, {reason:?})");
                    format!("#[unsafe(no_mangle)] extern \"C\" fn {name}() -> u32 {{ {body} }}\n")
                });
            }
        }
    }
    source
}
