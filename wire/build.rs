//! Generates the calls' numbers and names from the call table.

fn main() {
    margay_table::generate("calls.rs", margay_table::emit::calls);
}
