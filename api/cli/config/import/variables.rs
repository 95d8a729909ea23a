//! The variables that a script has set so far, and their expansion.

use std::collections::BTreeMap;

/// The most that expansions may add to one file. Each line could double a variable.
const MOST_EXPANDED_BYTES: usize = 2 << 20;

/// A shell variable.
pub struct Variable {
    pub value: String,
    /// Where it was last set.
    pub place: String,
    /// Whether it has been expanded since.
    pub is_used: bool,
}

/// A script's variables. Those of the importer's own environment are not among them, since the
/// script will run in another.
#[derive(Default)]
pub struct Variables {
    pub known: BTreeMap<String, Variable>,
    expanded_bytes: usize,
}

/// Whether `text` can name a shell variable.
pub fn is_name(text: &str) -> bool {
    !text.is_empty() && name_length(text) == text.len()
}

fn name_length(text: &str) -> usize {
    text.find(|c: char| !c.is_ascii_alphanumeric() && c != '_').unwrap_or(text.len())
}

impl Variables {
    pub fn set(&mut self, name: &str, value: String, place: &str) {
        self.known.insert(name.into(), Variable { value, place: place.into(), is_used: false });
    }

    /// Replaces `$NAME`, `${NAME}`, `${NAME[@]}` and `${NAME:-default}`. What only a run of the
    /// script could tell keeps its `$`.
    pub fn expand(&mut self, word: &str) -> Result<String, String> {
        let (mut expanded, mut rest) = (String::new(), word);
        while let Some((before, after)) = rest.split_once('$') {
            expanded += before;
            let braced = after.strip_prefix('{');
            let inner = braced.unwrap_or(after);
            let (name, tail) = inner.split_at(name_length(inner));
            // A nested expansion is not followed, and its `$` bounds the search for the brace.
            let (modifier, tail) = match (braced, tail.find(['}', '$'])) {
                (None, _) => ("", tail),
                (Some(_), Some(end)) if tail[end..].starts_with('}') => {
                    (&tail[..end], &tail[end + 1..])
                }
                (Some(_), _) => ("unknown", tail),
            };
            match self.value_of(name, modifier) {
                Some(value) => {
                    self.expanded_bytes += value.len();
                    expanded += &value;
                    rest = tail;
                }
                None => {
                    expanded.push('$');
                    rest = after;
                }
            }
            if self.expanded_bytes > MOST_EXPANDED_BYTES {
                return Err("the file's variables expand to more than 2 MiB".into());
            }
        }
        Ok(expanded + rest)
    }

    fn value_of(&mut self, name: &str, modifier: &str) -> Option<String> {
        let default = modifier.trim_start_matches(':').strip_prefix(['-', '=']);
        if default.is_none() && !["", "[@]", "[*]"].contains(&modifier) {
            return None;
        }
        let Some(variable) = self.known.get_mut(name) else { return default.map(String::from) };
        variable.is_used = true;
        let default = default.filter(|_| variable.value.is_empty() && modifier.starts_with(':'));
        Some(default.unwrap_or(&variable.value).into())
    }
}
