//! The manual stays true.

use std::process::Command;

const ROOT: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../..");

#[test]
fn every_guarantee_names_a_test_that_exists() {
    let page = std::fs::read_to_string(format!("{ROOT}/docs/guarantees.md")).unwrap();
    let sources =
        Command::new("grep").args(["-rh", "--include=*.rs", "fn ", "crates", "tests"]).current_dir(ROOT).output();
    let sources = String::from_utf8(sources.unwrap().stdout).unwrap();
    let rows: Vec<&str> =
        page.lines().filter(|line| line.starts_with("| ") && !line.starts_with("| Guarantee")).collect();
    assert!(rows.len() > 30);
    for row in rows {
        let test = row.trim_end_matches("` |").rsplit('`').next().unwrap();
        assert!(sources.contains(&format!("fn {test}(")), "{row}");
    }
}
