//! Finds Open MPI's, MVAPICH's and UCX's settings in the environment and in files.

use super::script::{self, Script};
use super::shell;
use super::variables::is_name;
use std::fmt;
use std::path::Path;
use tickwire_engine::config::text::{self, Statement};

/// How deep scripts are followed into command substitutions and here-documents.
const MOST_NESTING: usize = 3;

/// One assignment, as its author wrote it.
pub struct Setting {
    pub name: String,
    pub value: String,
    /// "FILE:LINE", or "environment".
    pub place: String,
}

impl fmt::Display for Setting {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "{}: {}", self.place, self.name)
    }
}

/// A `[section]` of one of Open MPI's adapter files.
pub struct AdapterSection {
    pub name: String,
    pub place: String,
    pub settings: Vec<Setting>,
}

/// All that was found, in order.
#[derive(Default)]
pub struct Sources {
    pub settings: Vec<Setting>,
    pub adapters: Vec<AdapterSection>,
    pub errors: Vec<String>,
    pub notes: Vec<String>,
}

impl Sources {
    pub fn read_environment(&mut self) {
        let mut variables: Vec<_> = std::env::vars_os().collect();
        variables.sort();
        for (name, value) in variables {
            let name = name.to_string_lossy().into_owned();
            if !is_library_variable(&name) {
                continue;
            }
            match value.into_string() {
                Ok(value) => {
                    self.settings.push(Setting { name, value, place: "environment".into() })
                }
                Err(_) => self.errors.push(format!("environment: {name}: the value is not UTF-8")),
            }
        }
    }

    pub fn read_file(&mut self, path: &Path) {
        match text::read(path) {
            Ok(text) => self.read_text(&text, path),
            Err(cause) => self.errors.push(format!("{}: {cause}", path.display())),
        }
    }

    /// The kind of file shows in its lines, so its name does not matter.
    pub fn read_text(&mut self, text: &str, path: &Path) {
        let mut reader = Reader {
            path,
            is_script: is_script(text),
            earlier_sections: self.adapters.len(),
            script: Script::default(),
            sources: self,
        };
        reader.read(text, 1, 0);
        let settings = reader.script.finish(&mut self.notes);
        self.settings.extend(settings);
    }
}

/// Reads one file. People paste commands into parameter files and the reverse, so each line is
/// judged by itself, and the kind of file only settles what is ambiguous.
struct Reader<'a> {
    sources: &'a mut Sources,
    path: &'a Path,
    is_script: bool,
    /// How many adapter sections came from other files.
    earlier_sections: usize,
    script: Script,
}

impl Reader<'_> {
    /// Reads `text`, which starts in line `number` and is inside so many other commands.
    fn read(&mut self, text: &str, mut number: usize, depth: usize) {
        let mut rest = text;
        while !rest.is_empty() {
            let place = format!("{}:{number}", self.path.display());
            let start = rest.trim_start_matches([' ', '\t', '\u{a0}', '\u{feff}']);
            let (line, next_line) = start.split_once('\n').unwrap_or((start, ""));
            let after = if let Some(options) = script::directive(line) {
                self.add_all(Ok(script::directive_settings(options)), &place);
                next_line
            } else if is_parameter_line(line, self.is_script) {
                let (statements, after) = text::next(start);
                statements.into_iter().for_each(|statement| self.statement(statement, &place));
                after
            } else {
                // A here-document may hold any text, so nothing in one spans lines by a `'`, and
                // what makes no sense there is passed over.
                match shell::line(start, self.is_script && depth == 0) {
                    Ok((commands, after)) => {
                        for nested in commands.nested.iter().filter(|_| depth < MOST_NESTING) {
                            let offset = nested.as_ptr().addr() - start.as_ptr().addr();
                            let first = number + start[..offset].matches('\n').count();
                            self.read(nested, first, depth + 1);
                        }
                        for words in commands.commands {
                            let pairs = self.script.command(&words, &place);
                            self.add_all(pairs, &place);
                        }
                        after
                    }
                    Err(cause) if depth == 0 => return self.add_all(Err(cause.into()), &place),
                    Err(_) => next_line,
                }
            };
            number += rest[..rest.len() - after.len()].matches('\n').count();
            rest = after;
        }
    }

    fn statement(&mut self, statement: Statement, place: &str) {
        match text::bounded(statement) {
            Statement::Header(name) => {
                // The name is only a label, so bytes that are not UTF-8 need not stop the import.
                let name = name.replace(char::REPLACEMENT_CHARACTER, "?");
                let section = AdapterSection { name, place: place.into(), settings: Vec::new() };
                self.sources.adapters.push(section);
            }
            Statement::Pair(name, value) => {
                // A later command may use it as a shell variable.
                self.script.variables.set(&name, value.clone(), place);
                self.add(name, value, place);
            }
            Statement::Words(_) => self.add_all(Err("expected `name = value`".into()), place),
            Statement::Malformed(cause) => self.add_all(Err(cause), place),
        }
    }

    fn add_all(&mut self, pairs: Result<Vec<(String, String)>, String>, place: &str) {
        let pairs = match pairs {
            Ok(pairs) => pairs,
            Err(cause) => return self.sources.errors.push(format!("{place}: {cause}")),
        };
        for (name, value) in pairs {
            match text::bounded(Statement::Pair(name, value)) {
                Statement::Pair(name, value) => self.add(name, value, place),
                refusal => self.statement(refusal, place),
            }
        }
    }

    fn add(&mut self, name: String, value: String, place: &str) {
        let is_global = is_library_variable(&name) || is_mca_name(&name);
        let list = match self.sources.adapters[self.earlier_sections..].last_mut() {
            Some(section) if !is_global => &mut section.settings,
            _ => &mut self.sources.settings,
        };
        list.push(Setting { name, value, place: place.into() });
    }
}

fn has_prefix(name: &str, prefixes: &[&str]) -> bool {
    let starts =
        |prefix: &&str| name.get(..prefix.len()).is_some_and(|s| s.eq_ignore_ascii_case(prefix));
    prefixes.iter().any(starts)
}

/// Whether Open MPI, MVAPICH or UCX would read an environment variable of this name.
pub fn is_library_variable(name: &str) -> bool {
    has_prefix(name, &["MV2_", "MVP_", "OMPI_MCA_", "UCX_"])
}

/// Whether a name belongs to one of Open MPI's frameworks that move messages.
pub fn is_mca_name(name: &str) -> bool {
    has_prefix(name, &["btl", "pml", "mtl", "smsc"])
}

/// Whether a file is for a shell: it names one, has a scheduler's directive, or starts ranks.
fn is_script(text: &str) -> bool {
    let shows_it = |line: &str| {
        script::directive(line).is_some()
            || line.split_whitespace().next().is_some_and(script::is_launcher)
    };
    text.trim_start().starts_with("#!") || text.lines().any(shows_it)
}

/// Whether a line is a parameter file's, and not a shell command.
fn is_parameter_line(line: &str, is_script: bool) -> bool {
    if line.starts_with(['#', ';', '[']) || line.starts_with("//") || line.starts_with("/*") {
        return !is_script;
    }
    let Some((before, value)) = line.split_once('=') else { return false };
    let name = before.trim_end().trim_matches(['"', '\'']);
    let is_spaced = before.ends_with(char::is_whitespace);
    if !is_name(&name.replace(['-', '.'], "_")) || name.starts_with('-') {
        return false;
    }
    if is_script {
        // No shell takes this for an assignment, but a script may write a parameter file.
        return is_spaced && is_mca_name(name);
    }
    let value = value.split(" #").next().unwrap_or(value).trim_end();
    let is_option = |word: &str| {
        let word = word.trim_start_matches(['"', '\'']);
        word.strip_prefix('-').is_some_and(|rest| !rest.starts_with(|c: char| c.is_ascii_digit()))
    };
    let words = || value.split_whitespace();
    let is_for_shell = value.contains(['$', '`', '=', '('])
        || value.ends_with('\\')
        || words().any(|word| is_option(word) || word.len() > 1 && word.ends_with(';'))
        || words().skip(1).any(|word| word.starts_with("./") || script::is_launcher(word));
    is_spaced || !is_for_shell || is_mca_name(name) && !value.contains('=')
}
