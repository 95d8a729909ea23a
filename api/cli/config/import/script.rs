//! Finds the settings in a job script's commands: variables, and launchers' options.

use super::sources::{Setting, is_library_variable, is_mca_name};
use super::variables::{Variables, is_name};

/// Words that may stand before a command or an assignment.
const INTRODUCERS: [&str; 16] = [
    "export", "declare", "typeset", "readonly", "local", "env", "set", "time", "if", "then",
    "elif", "else", "do", "{", "!", "-x",
];

const LAUNCHERS: [&str; 9] =
    ["mpirun", "mpiexec", "srun", "orterun", "prterun", "oshrun", "aprun", "jsrun", "ibrun"];

/// What the commands of one file have done so far.
#[derive(Default)]
pub struct Script {
    pub variables: Variables,
    has_launched: bool,
}

/// A name and a value.
type Pair = (String, String);

/// Whether a word names a program that starts ranks, such as `/opt/bin/mpiexec.hydra`.
pub fn is_launcher(word: &str) -> bool {
    let program = word.rsplit('/').next().and_then(|name| name.split(['.', '_']).next());
    program.is_some_and(|program| LAUNCHERS.contains(&program))
}

/// What follows `#SBATCH`, `#PBS` or their like, if the line is such a directive.
pub fn directive(line: &str) -> Option<&str> {
    let (word, options) = line.split_once(char::is_whitespace)?;
    ["#SBATCH", "#PBS", "#BSUB", "#$"].contains(&word).then_some(options)
}

/// The settings in a directive's list of variables, as in `--export=ALL,UCX_TLS=rc`.
pub fn directive_settings(options: &str) -> Vec<Pair> {
    let words = shlex::split(options).unwrap_or_default();
    words.iter().flat_map(|word| listed(word.strip_prefix("--export=").unwrap_or(word))).collect()
}

impl Script {
    /// The settings that a simple command makes.
    pub fn command(&mut self, words: &[String], place: &str) -> Result<Vec<Pair>, String> {
        let is_introducer = |word: &String| {
            INTRODUCERS.iter().any(|known| word.eq_ignore_ascii_case(known)) || word == "-a"
        };
        let (mut words, mut pairs) = (words, Vec::new());
        loop {
            words = match words {
                [] => return Ok(pairs),
                [first, rest @ ..] if is_introducer(first) => rest,
                // The C shell's two forms.
                [first, name, value, rest @ ..] if first.eq_ignore_ascii_case("setenv") => {
                    pairs.extend(self.assign(name, value, place)?);
                    rest
                }
                [name, equals, value @ ..] if equals == "=" && is_name(name) => {
                    pairs.extend(self.assign(name, &value.join(" "), place)?);
                    &[]
                }
                [first, rest @ ..] => match assignment(first) {
                    Some((name, "(")) => {
                        pairs.extend(self.assign(name, &format!(" {}", rest.join(" ")), place)?);
                        &[]
                    }
                    Some((name, value)) => {
                        pairs.extend(self.assign(name, value, place)?);
                        rest
                    }
                    None => break,
                },
            };
        }
        match words[0].as_str() {
            // What is only shown or tested sets nothing.
            "echo" | "printf" | "test" | "[" | "[[" | "grep" | "sed" => {}
            "unset" => {
                let known = &mut self.variables.known;
                let names = words[1..].iter().filter(|name| known.remove(*name).is_some());
                pairs.extend(names.filter_map(|name| variable(name, "")));
            }
            // This is no program, but a parameter that lacks its `=`.
            name if words.len() > 1 && is_mca_name(name) && is_name(name) && name.contains('_') => {
                return Err("expected `name = value`, `--mca name value` or `[adapter]`".into());
            }
            _ => {
                let expanded = words.iter().map(|word| self.variables.expand(word));
                let words = split_options(expanded.collect::<Result<_, _>>()?);
                self.has_launched |= words.iter().any(|word| is_launcher(word));
                pairs.extend(options(&words)?);
            }
        }
        Ok(pairs)
    }

    /// Sets a shell variable, which may be a setting too. A name that ends in `+` appends.
    fn assign(&mut self, name: &str, value: &str, place: &str) -> Result<Option<Pair>, String> {
        let (name, value) = match name.strip_suffix('+') {
            Some(name) => (name, self.variables.expand(&format!("${{{name}-}}{value}"))?),
            None => (name, self.variables.expand(value)?),
        };
        let pair = variable(name, &value);
        self.variables.set(name, value, place);
        Ok(pair)
    }

    /// The options in variables that no command has used. A file that launches nothing is taken to
    /// be read by one that does, so they count. Otherwise they get a line in `notes`.
    pub fn finish(self, notes: &mut Vec<String>) -> Vec<Setting> {
        let mut settings = Vec::new();
        for (holder, variable) in self.variables.known {
            if variable.is_used {
                continue;
            }
            let place = variable.place;
            let pairs = options(&split_options(vec![variable.value])).unwrap_or_default();
            if !self.has_launched {
                let setting = |(name, value)| Setting { name, value, place: place.clone() };
                settings.extend(pairs.into_iter().map(setting));
            } else if !pairs.is_empty() {
                notes.push(format!("{place}: {holder} has no effect here: no command uses it"));
            }
        }
        settings
    }
}

/// The two sides of `NAME=value` or `NAME+=value`.
fn assignment(word: &str) -> Option<(&str, &str)> {
    word.split_once('=').filter(|(name, _)| is_name(name.strip_suffix('+').unwrap_or(name)))
}

/// The setting that a variable is, if it is one. Container runtimes strip their own prefix.
fn variable(name: &str, value: &str) -> Option<Pair> {
    let prefixes = ["APPTAINERENV_", "SINGULARITYENV_"];
    let name = prefixes.iter().find_map(|prefix| name.strip_prefix(prefix)).unwrap_or(name);
    is_library_variable(name).then(|| (name.into(), value.into()))
}

/// Splits the words that hold several options: expanded variables, and commands for another shell.
fn split_options(words: Vec<String>) -> Vec<String> {
    let split = |word: String| {
        let is_option = |part: &str| part.starts_with('-') || assignment(part).is_some();
        let holds_options = word.contains(char::is_whitespace)
            && word.split_whitespace().any(|part| is_option(part) || is_launcher(part));
        shlex::split(&word).filter(|_| holds_options).unwrap_or_else(|| vec![word])
    };
    words.into_iter().flat_map(split).collect()
}

/// The settings among a command's words. Those after `-x`, `-e` or `env` are plain assignments.
fn options(words: &[String]) -> Result<Vec<Pair>, String> {
    let (mut words, mut pairs) = (words.iter().map(String::as_str), Vec::new());
    while let Some(word) = words.next() {
        match word.to_ascii_lowercase().strip_prefix('-').map(|word| word.trim_start_matches('-')) {
            Some("mca" | "gmca" | "omca" | "gomca") => {
                let pair = words.next().zip(words.next());
                let (name, value) = pair.ok_or_else(|| format!("expected `{word} name value`"))?;
                pairs.push((name.into(), value.into()));
            }
            Some("genv" | "env") => match words.next() {
                Some(name) if is_name(name) => {
                    pairs.extend(words.next().and_then(|value| variable(name, value)));
                }
                next => pairs.extend(next.into_iter().flat_map(listed)),
            },
            Some("export") => pairs.extend(words.next().into_iter().flat_map(listed)),
            Some(_) => {
                pairs.extend(word.split_once('=').into_iter().flat_map(|(_, list)| listed(list)))
            }
            None => pairs.extend(listed(word)),
        }
    }
    Ok(pairs)
}

/// The settings in `ALL,A=1,B=x,y`. An item without a `=` goes on with the value before it.
fn listed(list: &str) -> Vec<Pair> {
    let mut pairs = Vec::<Pair>::new();
    for item in list.split(',') {
        match (assignment(item), pairs.last_mut()) {
            (Some((name, value)), _) => pairs.push((name.into(), value.into())),
            // A capitalised name is a variable that is passed on as it is.
            (None, _) if is_name(item) && item.starts_with(char::is_uppercase) => {}
            (None, Some((_, value))) => *value += &format!(",{item}"),
            (None, None) => {}
        }
    }
    let setting = |(name, value): &Pair| variable(name, value.trim_matches(['"', '\'']));
    pairs.iter().filter_map(setting).collect()
}
