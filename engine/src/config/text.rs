//! Reads files of `[headers]` and `name = value` lines as people write them.
//!
//! The syntax is TOML's, widened so that `64K` and `yes` need no quotes and `;` and `//` start
//! comments too. That also covers INI files and Open MPI's parameter files. No message here quotes
//! a value, since it may be a secret.

use std::fs::File;
use std::io::Read;
use std::path::Path;
use toml::de::DeValue;

const LARGEST_FILE_BYTES: u64 = 1 << 20;

/// Readers copy a name or a value for each of many others. These two limits keep a file's cost from
/// growing with the square of its size.
const LONGEST_STATEMENT_BYTES: usize = 16 << 10;
const LONGEST_TABLE_NAME_BYTES: usize = 128;

/// What a line says.
#[derive(Debug, PartialEq, Eq)]
pub enum Statement {
    /// `[name]` or `[[name]]`.
    Header(String),
    /// `name = value`, without quotes. An array's items are joined by commas.
    Pair(String, String),
    /// A line with no `=`, without its comment.
    Words(String),
    /// A line that cannot be read, and why.
    Malformed(String),
}

/// Reads a file of at most 1 MiB as text whose lines end in `\n`.
pub fn read(path: &Path) -> Result<String, String> {
    let mut bytes = Vec::new();
    File::open(path)
        .and_then(|file| file.take(LARGEST_FILE_BYTES + 1).read_to_end(&mut bytes))
        .map_err(|error| format!("cannot be read: {error}"))?;
    if bytes.len() as u64 > LARGEST_FILE_BYTES {
        return Err("is larger than 1 MiB, the limit for a file of settings".into());
    }
    decode(&bytes)
}

/// A file's bytes as text whose lines end in `\n`.
pub fn decode(bytes: &[u8]) -> Result<String, String> {
    // This follows a byte-order mark, so it also reads the UTF-16 that some editors write.
    let (text, ..) = encoding_rs::UTF_8.decode(bytes);
    if text.contains('\0') {
        return Err("is not a text file: save it as UTF-8".into());
    }
    Ok(text.replace("\r\n", "\n").replace('\r', "\n"))
}

/// The statements of `text`, each with the number of its first line.
pub fn statements(text: &str) -> Vec<(usize, Statement)> {
    let mut found = Vec::new();
    let (mut rest, mut line) = (text, 1);
    while !rest.is_empty() {
        let (statements, after) = next(rest);
        found.extend(statements.into_iter().map(|statement| (line, bounded(statement))));
        line += rest[..rest.len() - after.len()].matches('\n').count();
        rest = after;
    }
    found
}

/// The statement, or else that it is too long.
pub fn bounded(statement: Statement) -> Statement {
    let len = match &statement {
        Statement::Header(text) | Statement::Words(text) => text.len(),
        Statement::Pair(name, value) => name.len() + value.len(),
        Statement::Malformed(_) => 0,
    };
    if len > LONGEST_STATEMENT_BYTES {
        return Statement::Malformed("it is longer than 16 KiB, the limit for one setting".into());
    }
    statement
}

/// A name in the form of the table's: lower case, with `_` for `-` and no quotes or padding.
pub fn normal_name(name: &str) -> String {
    let parts = name.split('.').map(|part| part.trim().trim_matches(['"', '\'']));
    parts.collect::<Vec<_>>().join(".").to_ascii_lowercase().replace('-', "_")
}

/// `text` as a TOML value that reads back as `text`.
pub fn toml_value(text: &str) -> String {
    let is_integer = text.parse::<i64>().is_ok_and(|number| number.to_string() == text);
    if is_integer || text == "true" || text == "false" { text.into() } else { toml_string(text) }
}

/// `text` as a TOML string.
pub fn toml_string(text: &str) -> String {
    toml::Value::from(text).to_string()
}

fn split_line(text: &str) -> (&str, &str) {
    text.split_once('\n').unwrap_or((text, ""))
}

/// Also skips the byte-order marks that joining files leaves inside.
fn skip_blanks(text: &str) -> &str {
    text.trim_start_matches(|c: char| c != '\n' && (c.is_whitespace() || c == '\u{feff}'))
}

/// `#` starts a comment anywhere; `;` and `//` only at the start or after a space.
fn before_comment(line: &str) -> &str {
    let start = line.char_indices().map(|(index, _)| index).find(|&index| {
        let (before, rest) = line.split_at(index);
        let begins_word = before.is_empty() || before.ends_with(char::is_whitespace);
        rest.starts_with('#') || (begins_word && (rest.starts_with(';') || rest.starts_with("//")))
    });
    &line[..start.unwrap_or(line.len())]
}

fn malformed(cause: impl Into<String>) -> Vec<Statement> {
    vec![Statement::Malformed(cause.into())]
}

/// Reads the line, or the lines of one value, that `text` starts with. Returns what follows.
pub fn next(text: &str) -> (Vec<Statement>, &str) {
    let text = skip_blanks(text);
    if let Some(comment) = text.strip_prefix("/*") {
        return match comment.split_once("*/") {
            Some((_, after)) => (Vec::new(), after),
            None => (malformed("the comment is never closed"), ""),
        };
    }
    let (line, after) = split_line(text);
    let content = before_comment(line).trim_end();
    if content.is_empty() {
        return (Vec::new(), after);
    }
    if line.starts_with('[') {
        return (vec![header(line)], after);
    }
    let Some((name, _)) = content.split_once('=') else {
        return (vec![Statement::Words(content.into())], after);
    };
    let value = skip_blanks(&text[name.len() + 1..]);
    if value.starts_with(['"', '\'', '[', '{']) {
        return delimited(name.trim(), value);
    }
    (vec![bare(name.trim(), split_line(value).0)], after)
}

fn header(line: &str) -> Statement {
    let Some((name, rest)) = line.trim_start_matches('[').split_once(']') else {
        return Statement::Malformed("the section's name lacks its closing ]".into());
    };
    if !before_comment(rest.trim_start_matches(']')).trim().is_empty() {
        return Statement::Malformed("text follows the section's name".into());
    }
    Statement::Header(name.trim().into())
}

fn bare(name: &str, line: &str) -> Statement {
    let value = before_comment(line);
    // In `8#eight` the rest is a comment, as in TOML. In `pass#word` it may be part of a secret.
    let cut_mid_word = value.len() < line.len() && value.ends_with(|c: char| !c.is_whitespace());
    if cut_mid_word && DeValue::parse(value).is_err() {
        let cause = "the # is ambiguous: put a space before a comment, or quote the value";
        return Statement::Malformed(format!("{name}: {cause}"));
    }
    if value.starts_with(['“', '”', '„', '‘', '’']) {
        return Statement::Malformed(format!("{name}: the quotes are typographic: use plain ones"));
    }
    pair(name, value.trim())
}

fn pair(name: &str, value: &str) -> Statement {
    if value.contains(char::REPLACEMENT_CHARACTER) {
        return Statement::Malformed(format!("{name}: the value is not UTF-8"));
    }
    Statement::Pair(name.into(), value.into())
}

/// Reads a string, an array or an inline table, which may run over several lines.
fn delimited<'a>(name: &str, text: &'a str) -> (Vec<Statement>, &'a str) {
    let Some(length) = delimited_length(text.as_bytes()) else {
        // There is no telling where a value that may span lines was meant to end.
        let spans_lines = ["[", "{", "\"\"\"", "'''"].iter().any(|start| text.starts_with(start));
        let after = if spans_lines { "" } else { split_line(text).1 };
        return (malformed(format!("{name}: a quote or bracket is never closed")), after);
    };
    let (source, rest) = text.split_at(length);
    let (rest, after) = split_line(rest);
    let statements = match DeValue::parse(source) {
        Err(error) => malformed(format!("{name}: {}", error.message())),
        Ok(_) if !before_comment(rest).trim().is_empty() => {
            malformed(format!("{name}: text follows the value"))
        }
        Ok(value) => flatten(name, &value, source),
    };
    (statements, after)
}

fn delimited_length(text: &[u8]) -> Option<usize> {
    let (mut index, mut depth) = (0, 0usize);
    loop {
        match text.get(index)? {
            b'"' | b'\'' => index += string_length(&text[index..])? - 1,
            b'#' => index += text[index..].iter().position(|&byte| byte == b'\n')?,
            b'[' | b'{' => depth += 1,
            b']' | b'}' => depth -= 1,
            _ => {}
        }
        index += 1;
        if depth == 0 {
            return Some(index);
        }
    }
}

fn string_length(text: &[u8]) -> Option<usize> {
    let quote = text[0];
    let triple = text.starts_with(&[quote; 3]);
    let mut index = if triple { 3 } else { 1 };
    loop {
        match *text.get(index)? {
            b'\\' if quote == b'"' => index += 1,
            b'\n' if !triple => return None,
            byte if byte == quote && !triple => return Some(index + 1),
            _ if text[index..].starts_with(&[quote; 3]) => {
                // TOML lets the string itself end in quotes, so the last three of the run close it.
                return Some(
                    index + text[index..].iter().take_while(|&&byte| byte == quote).count(),
                );
            }
            _ => {}
        }
        index += 1;
    }
}

fn flatten(name: &str, value: &toml::Spanned<DeValue<'_>>, source: &str) -> Vec<Statement> {
    // Numbers keep their spelling, so that they are read as anywhere else.
    let scalar = |value: &toml::Spanned<DeValue<'_>>| match value.get_ref() {
        DeValue::String(text) => Some(text.to_string()),
        DeValue::Array(_) | DeValue::Table(_) => None,
        _ => source.get(value.span()).map(str::to_owned),
    };
    let text = match value.get_ref() {
        DeValue::Table(_) if name.len() > LONGEST_TABLE_NAME_BYTES => {
            return malformed(format!("a table's name is over {LONGEST_TABLE_NAME_BYTES} bytes"));
        }
        DeValue::Table(table) => {
            let rows = table.iter().map(|(key, row)| (format!("{name}.{}", key.get_ref()), row));
            return rows.flat_map(|(name, row)| flatten(&name, row, source)).collect();
        }
        DeValue::Array(items) => {
            let items = items.iter().map(|item| scalar(item).filter(|text| !text.contains(',')));
            items.collect::<Option<Vec<_>>>().map(|items| items.join(","))
        }
        _ => scalar(value),
    };
    match text {
        Some(text) => vec![pair(name, &text)],
        None => malformed(format!("{name}: a list's items must be plain values without commas")),
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use proptest::prelude::*;
    use proptest::test_runner::{Config, RngSeed};

    #[test]
    fn a_value_over_several_lines_keeps_the_count() {
        let found = statements("a = [\n 'x]', # ]\n 0x10,\n]\n/* \n */\nb = { c.d = 1 } ; e\n");
        assert_eq!(found, [(1, pair("a", "x],0x10")), (7, pair("b.c.d", "1"))]);
    }

    proptest! {
        #![proptest_config(Config {
            rng_seed: RngSeed::Fixed(7), cases: 2000, failure_persistence: None, ..Config::default()
        })]

        #[test]
        fn no_text_panics(text in r#"(a=|"""|'''|/\*|\*/|[\[\]{}"'#;/\\=,.\n aé1\u{a0}]){0,30}"#) {
            let lines = text.lines().count();
            prop_assert!(statements(&text).iter().all(|(line, _)| (1..=lines).contains(line)));
        }

        #[test]
        fn written_values_read_back(text in r#"[\[\]"'#;\\=\n\r\t\x01 aé01+-]{0,12}"#) {
            let line = format!("a = {} # comment\n", toml_value(&text));
            prop_assert!(line.parse::<toml::Table>().is_ok());
            prop_assert_eq!(statements(&line), [(1, pair("a", &text))]);
        }
    }
}
