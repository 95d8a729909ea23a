//! Cuts a shell script into simple commands. Nothing is run.
//!
//! `shlex` splits a command into words and takes their quotes off. It knows nothing of where a
//! command ends, of command substitution or of here-documents, which are found here.

/// Stands in a word for the output of a command.
const OUTPUT: &str = "$(...)";

/// A line of a script, with the lines that continue it.
#[derive(Default)]
pub struct Line<'a> {
    /// The words of each of its commands. Variables are not expanded.
    pub commands: Vec<Vec<String>>,
    /// Its command substitutions and here-documents, which may be scripts themselves.
    pub nested: Vec<&'a str>,
}

const UNCLOSED: &str = "a quote or bracket is never closed";

/// Reads the line that `text` starts with, and returns what follows. Unless the text `is_script`,
/// a `'` does not reach past its line, since it may be an apostrophe in a stray remark.
pub fn line(text: &str, is_script: bool) -> Result<(Line<'_>, &str), &'static str> {
    let (mut line, mut command, mut rest) = (Line::default(), String::new(), text);
    let (mut in_quotes, mut in_array, mut delimiter) = (false, false, None);
    while let Some(next) = rest.chars().next() {
        let here = rest;
        rest = &rest[next.len_utf8()..];
        match next {
            '\\' => {
                // Blanks after a backslash are invisible, and were not meant to end the line.
                let continued = rest.trim_start_matches([' ', '\t']).strip_prefix('\n');
                let escaped = rest.chars().next().map_or(0, char::len_utf8);
                if continued.is_none() && escaped > 0 {
                    command += &here[..1 + escaped];
                }
                rest = continued.unwrap_or(&rest[escaped..]);
            }
            '`' | '$' if next == '`' || rest.starts_with('(') => {
                let inner;
                (inner, rest) = substitution(here).ok_or(UNCLOSED)?;
                line.nested.push(inner);
                command += OUTPUT;
            }
            // Quotes inside `${NAME:-"..."}` are its own, whatever surrounds it.
            '$' if rest.starts_with('{') => {
                let taken = quoting_expansion(rest).map_or(0, |end| end + 1);
                command.extend(here[..=taken].chars().filter(|c| !['"', '\''].contains(c)));
                rest = &rest[taken..];
            }
            '"' => {
                in_quotes = !in_quotes;
                command.push(next);
            }
            _ if in_quotes => command.push(next),
            // In `$'...'`, unlike in `'...'`, a backslash can escape the quote.
            '$' if rest.starts_with('\'') => {
                let inner;
                (inner, rest) = escaped_quote(&rest[1..]).ok_or(UNCLOSED)?;
                command += &format!("'{}'", inner.replace('\'', ""));
            }
            '\'' => {
                let end = rest.find('\'').filter(|&end| is_script || !rest[..end].contains('\n'));
                let end = end.ok_or(UNCLOSED)? + 1;
                command += &here[..=end];
                rest = &rest[end..];
            }
            '#' if command.is_empty() || command.ends_with([' ', '\t']) => {
                rest = &rest[rest.find('\n').unwrap_or(rest.len())..];
            }
            '<' if rest.starts_with("<<") => rest = &rest[2..],
            '<' if rest.starts_with('<') => {
                let word = rest[1..].trim_start_matches(['-', ' ', '\t', '\\', '"', '\'']);
                let is_end = |c: char| c.is_whitespace() || "\"';&|<>)".contains(c);
                let word = word.split(is_end).next();
                // With a number after it, it is a shift in an arithmetic expression.
                delimiter = word.filter(|word| word.starts_with(|c: char| !c.is_ascii_digit()));
                rest = &rest[1..];
            }
            '<' | '>' => command.push(' '),
            // An array's items follow the word `NAME=(`.
            '(' if command.ends_with('=') => {
                in_array = true;
                command += "( ";
            }
            '\n' if in_array => command.push(' '),
            '\n' => break,
            ';' | '&' | '|' | '(' | ')' => {
                in_array = false;
                line.commands.push(shlex::split(&std::mem::take(&mut command)).ok_or(UNCLOSED)?);
            }
            _ => command.push(next),
        }
    }
    line.commands.push(shlex::split(&command).filter(|_| !in_array).ok_or(UNCLOSED)?);
    if let Some(delimiter) = delimiter {
        let lines = rest.split_inclusive('\n').take_while(|line| line.trim() != delimiter);
        let (body, after) = rest.split_at(lines.map(str::len).sum());
        line.nested.push(body);
        rest = after.split_once('\n').map_or("", |(_, after)| after);
    }
    Ok((line, rest))
}

/// Where the `}` is, if `text` starts with a `{...}` that has double quotes inside.
fn quoting_expansion(text: &str) -> Option<usize> {
    // Stopping at the next `{` keeps a line of unclosed ones from costing its square.
    let end = 1 + text.strip_prefix('{')?.find(['}', '{', '\n'])?;
    let quotes = text[..end].matches('"').count();
    (text[end..].starts_with('}') && quotes > 0 && quotes.is_multiple_of(2)).then_some(end)
}

/// What comes before the first `'` that no backslash escapes, and what follows it.
fn escaped_quote(text: &str) -> Option<(&str, &str)> {
    let mut characters = text.char_indices();
    loop {
        match characters.next()? {
            (_, '\\') => drop(characters.next()),
            (end, '\'') => return Some((&text[..end], &text[end + 1..])),
            _ => {}
        }
    }
}

/// What is inside the `$(...)` or the backquotes that `text` starts with, and what follows them.
fn substitution(text: &str) -> Option<(&str, &str)> {
    let Some(text) = text.strip_prefix("$(") else { return text[1..].split_once('`') };
    let (mut depth, mut quote, mut characters) = (1, None, text.char_indices());
    loop {
        match (characters.next()?, quote) {
            ((_, '\\'), None | Some('"')) => drop(characters.next()),
            ((_, mark @ ('"' | '\'')), None) => quote = Some(mark),
            ((_, mark), Some(open)) if mark == open => quote = None,
            ((_, '('), None) => depth += 1,
            ((end, ')'), None) if depth == 1 => return Some((&text[..end], &text[end + 1..])),
            ((_, ')'), None) => depth -= 1,
            _ => {}
        }
    }
}
