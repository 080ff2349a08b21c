//! Generates the stubs of forwarded calls from the call table.

fn main() {
    margay_table::generate("stubs.rs", margay_table::emit::stubs);
}
