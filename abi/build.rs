//! Generates the methods of `Driver` from the call table.

fn main() {
    margay_table::generate("driver.rs", margay_table::emit::driver);
}
