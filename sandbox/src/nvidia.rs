//! The files that NVIDIA's driver opens. NVIDIA publishes no list; the GPU kit checks this one.

use std::fs;
use std::path::{Path, PathBuf};

/// What it reads.
pub const READ: [&str; 18] = [
    "/dev/urandom",
    "/etc/nvidia",
    "/proc/cpuinfo",
    "/proc/devices",
    "/proc/driver/nvidia",
    "/proc/driver/nvidia-caps",
    "/proc/driver/nvidia-uvm",
    "/proc/meminfo",
    "/proc/modules",
    "/proc/sys/vm/mmap_min_addr",
    "/proc/sys/vm/overcommit_memory",
    "/sys/bus/pci/devices",
    // The PCI tree, NUMA nodes and the size of memory blocks.
    "/sys/devices",
    "/sys/kernel/mm/transparent_hugepage",
    "/sys/module/nvidia",
    "/sys/module/nvidia_uvm",
    "/usr/share/nvidia",
    // MIG's capabilities are proved by opening these for reading.
    "/dev/nvidia-caps",
];

/// The device nodes, under `root`, for the GPUs with these UUIDs. If there are none, or the driver
/// does not list one of them, as with MIG, it is the nodes of all GPUs.
pub fn devices(root: &Path, gpus: &[String]) -> Vec<PathBuf> {
    let listed: Vec<_> = fs::read_dir(root.join("proc/driver/nvidia/gpus"))
        .into_iter()
        .flatten()
        .flatten()
        .flat_map(|gpu| fs::read_to_string(gpu.path().join("information")))
        .collect();
    let minor_of = |uuid: &String| {
        let is_it = |text: &&String| field(text, "GPU UUID") == Some(uuid);
        field(listed.iter().find(is_it)?, "Device Minor")?
            .parse()
            .ok()
    };
    let minors: Option<Vec<u8>> = gpus.iter().map(minor_of).collect();
    let minors = minors.filter(|minors| !minors.is_empty());
    let gpu_nodes = minors
        .unwrap_or_else(|| every_minor(root))
        .into_iter()
        .map(|minor| format!("nvidia{minor}"));
    ["nvidiactl", "nvidia-uvm", "nvidia-uvm-tools"]
        .map(String::from)
        .into_iter()
        .chain(gpu_nodes)
        .map(|name| root.join("dev").join(name))
        .collect()
}

fn every_minor(root: &Path) -> Vec<u8> {
    let nodes = fs::read_dir(root.join("dev"))
        .into_iter()
        .flatten()
        .flatten();
    let minor = |node: fs::DirEntry| {
        let name = node.file_name();
        name.to_str()?.strip_prefix("nvidia")?.parse().ok()
    };
    nodes.filter_map(minor).collect()
}

fn field<'a>(text: &'a str, name: &str) -> Option<&'a str> {
    let value = |line: &'a str| line.strip_prefix(name)?.strip_prefix(':');
    text.lines().find_map(value).map(str::trim)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_tenant_gets_the_nodes_of_its_own_gpus_only() {
        let root = tempfile::tempdir().unwrap();
        fs::create_dir(root.path().join("dev")).unwrap();
        for (bus, uuid, minor) in [("0000:01", "GPU-aa", 3), ("0000:02", "GPU-bb", 0)] {
            let folder = root.path().join("proc/driver/nvidia/gpus").join(bus);
            let text = format!("Model: \t X\nGPU UUID: \t {uuid}\nDevice Minor: \t {minor}\n");
            fs::create_dir_all(&folder).unwrap();
            fs::write(folder.join("information"), text).unwrap();
            fs::write(root.path().join(format!("dev/nvidia{minor}")), "").unwrap();
        }
        let minors = |gpus: &[&str]| {
            let gpus: Vec<_> = gpus.iter().map(|&uuid| uuid.to_owned()).collect();
            let nodes = devices(root.path(), &gpus);
            let has = |minor: &u8| nodes.contains(&root.path().join(format!("dev/nvidia{minor}")));
            (0..8).filter(has).collect::<Vec<_>>()
        };
        assert_eq!(minors(&["GPU-aa"]), [3]);
        assert_eq!(minors(&["GPU-bb"]), [0]);
        assert_eq!(minors(&[]), [0, 3]);
        assert_eq!(minors(&["GPU-aa", "MIG-cc"]), [0, 3]);
    }
}
