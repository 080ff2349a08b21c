//! Each test that `docs/security.md` names exists.

use std::fs;
use std::process::Command;

use margay_tests::repository;

#[test]
fn each_promise_has_its_tests() {
    let page = fs::read_to_string(repository().join("docs/security.md")).unwrap();
    let (promises, _) = page.split_once("## What is not promised").unwrap();
    let tests = promises.lines().filter_map(|row| row.rsplit('|').nth(1));
    let names: Vec<_> = tests
        .flat_map(|cell| cell.split('`').skip(1).step_by(2))
        .collect();
    assert!(!names.is_empty());

    let mut grep = Command::new("grep");
    grep.args(["-rhoE", r"(fn |CASE\()[a-z0-9_]+", "--exclude-dir=target"]);
    grep.args(["--include=*.rs", "--include=*.c", "--include=*.cpp"]);
    let defined = String::from_utf8(grep.arg(repository()).output().unwrap().stdout).unwrap();
    let is_defined = |name: &&str| defined.split([' ', '(', '\n']).any(|word| word == *name);
    let missing: Vec<_> = names.into_iter().filter(|name| !is_defined(name)).collect();
    assert!(missing.is_empty(), "there are no tests {missing:?}");
}
