//! What the kernel knows of a process and its descendants.

use std::fs;

/// The files of this name for all of a process's threads.
pub fn of_threads(process: u32, name: &str) -> impl Iterator<Item = String> {
    let threads = fs::read_dir(format!("/proc/{process}/task"))
        .into_iter()
        .flatten()
        .flatten();
    threads.flat_map(move |thread| fs::read_to_string(thread.path().join(name)))
}

/// A process, and after it all its descendants.
pub fn family(process: u32) -> Vec<u32> {
    let mut family = vec![process];
    for children in of_threads(process, "children") {
        let children = children.split_whitespace().flat_map(str::parse);
        family.extend(children.flat_map(self::family));
    }
    family
}

/// The sum of the numbers after these labels, in a file such as `status`.
fn sum_of(labels: &[&str], text: &str) -> u64 {
    let value = |line: &str| {
        let (_, rest) = (line.split_once(':')).filter(|(label, _)| labels.contains(label))?;
        rest.split_whitespace().next()?.parse::<u64>().ok()
    };
    text.lines().filter_map(value).sum()
}

/// How often a process's threads have left a processor.
pub fn switches(process: u32) -> u64 {
    let labels = ["voluntary_ctxt_switches", "nonvoluntary_ctxt_switches"];
    (of_threads(process, "status").map(|status| sum_of(&labels, &status))).sum()
}

/// The bytes that a process adds to the machine's use: its part of all memory that no file on
/// disk backs, and its page tables.
pub fn memory(process: u32) -> std::io::Result<u64> {
    let read = |name| fs::read_to_string(format!("/proc/{process}/{name}"));
    let pages = sum_of(&["Pss_Anon", "Pss_Shmem"], &read("smaps_rollup")?);
    Ok((pages + sum_of(&["VmPTE"], &read("status")?)) << 10)
}
