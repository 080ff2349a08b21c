//! Generates the methods that call NVML from the call table.

fn main() {
    margay_table::generate("methods.rs", margay_table::emit::nvml::methods);
}
