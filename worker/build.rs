//! Generates the dispatch of calls from the call table.

fn main() {
    margay_table::generate("dispatch.rs", margay_table::emit::dispatch);
    margay_table::generate("nvml.rs", margay_table::emit::nvml::hooks);
}
