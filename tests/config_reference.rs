//! Keeps the reference in `docs/parameters.md` equal to the parameter table.

use tickwire::Config;
use tickwire_engine::config::Resolve;
use tickwire_engine::config::sections::SECTIONS;

const PAGE: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/docs/parameters.md");
const UPDATE: &str = "TICKWIRE_TEST_UPDATE=1 cargo test --test config_reference";

fn reference() -> String {
    let mut text = format!("## Reference\n\n<!-- Generated from here on, by: {UPDATE} -->\n");
    for section in SECTIONS {
        text += &format!("\n### {}\n\n{}\n\n", section.name, section.help());
        text += "| Name | Default | Takes | Level | Meaning |\n|---|---|---|---|---|\n";
        for row in section.parameters {
            let default =
                if row.default.is_empty() { "empty".into() } else { format!("`{}`", row.default) };
            let range = row.range.map_or(String::new(), |(low, high)| format!(", {low} to {high}"));
            let name = format!("`{}`", row.name);
            let cells = [name, default, row.syntax() + &range, row.level.to_string(), row.help()];
            text += &format!("| {} |\n", cells.map(|cell| cell.replace('|', "\\|")).join(" | "));
        }
    }
    text
}

#[test]
fn the_page_is_current_and_its_examples_are_valid() {
    let page = std::fs::read_to_string(PAGE).unwrap();
    let (manual, _) = page.split_once("## Reference\n").unwrap();
    let current = manual.to_owned() + &reference();
    if std::env::var_os("TICKWIRE_TEST_UPDATE").is_some() {
        std::fs::write(PAGE, current).unwrap();
    } else {
        assert!(page == current, "docs/parameters.md is out of date: run {UPDATE}");
    }
    let file = tempfile::NamedTempFile::new().unwrap();
    for rest in manual.split("```toml\n").skip(1) {
        std::fs::write(&file, rest.split_once("```").unwrap().0).unwrap();
        Config::new().file(&file).unwrap().resolve().unwrap();
    }
}
