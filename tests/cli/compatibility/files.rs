//! A configuration file and a file of profiles that set every parameter, and keep their meaning.

use std::collections::BTreeMap;

use serde_json::Value;

use crate::user::User;

/// The `name = value` lines of a file or of one profile, with values as `config show` prints them.
fn written(text: &str) -> BTreeMap<String, String> {
    let (mut section, mut values) = (String::new(), BTreeMap::new());
    for line in text.lines() {
        if let Some(name) = line.strip_prefix('[') {
            section = name.replace(']', ".");
        } else if let Some((name, value)) = line.split_once(" = ") {
            let value = value.trim_matches(['[', ']']).replace(", ", ",").replace('"', "");
            values.insert(format!("{section}{name}"), value);
        }
    }
    values.retain(|name, _| name.contains('.'));
    values
}

/// Checks that every parameter has the value that is written, and has it from `file`. A secret is
/// masked, and no profile may have one.
#[track_caller]
fn assert_read(user: &User, file: &str, mut written: BTreeMap<String, String>) {
    let shown = user.config(&["show", "--json"]);
    assert!(shown.succeeded && user.config(&["check"]).succeeded, "{shown:?}");
    for line in shown.stdout.lines() {
        let row: Value = serde_json::from_str(line).unwrap();
        let [name, value, origin] =
            ["name", "value", "origin"].map(|key| row[key].as_str().unwrap());
        if name != "job.key" {
            let expected = written.remove(name);
            assert!(expected.is_some(), "add {name} to tests/cli/compatibility/{file}");
            assert_eq!(Some(value), expected.as_deref(), "{name}");
            assert!(origin.contains(file), "{name} comes from {origin}");
        }
    }
    written.remove("job.key");
    assert!(written.is_empty(), "no longer parameters: {written:?}");
}

#[test]
fn the_recorded_configuration_file_keeps_its_meaning() {
    let (mut user, text) = (User::new(), include_str!("job.toml"));
    user.write("job.toml", text);
    user.export("TICKWIRE_CONFIG", "job.toml");
    assert_read(&user, "job.toml", written(text));
    assert!(user.show(&["job.key"]).1.starts_with("job.toml:"));
}

#[test]
fn the_recorded_profiles_keep_their_meaning() {
    let (user, text) = (User::new(), include_str!("profiles.toml"));
    user.write(".config/tickwire/profiles/profiles.toml", text);
    assert_read(&user, "profiles.toml", written(text.split("[[profile]]").nth(1).unwrap()));
    assert_eq!(user.show(&["verbs.send_depth", "--adapter", "0x2c9:4121"]).0, "256");
}
