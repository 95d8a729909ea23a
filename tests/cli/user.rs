//! Runs `tickwire config` in an empty home and environment.

use std::path::PathBuf;
use std::process::Command;
use tempfile::TempDir;

pub struct User {
    home: TempDir,
    variables: Vec<(String, String)>,
}

#[derive(Debug)]
pub struct Output {
    pub succeeded: bool,
    pub stdout: String,
    pub stderr: String,
}

impl User {
    pub fn new() -> Self {
        Self { home: TempDir::new().unwrap(), variables: Vec::new() }
    }

    pub fn export(&mut self, name: &str, value: &str) -> &mut Self {
        self.variables.push((name.into(), value.into()));
        self
    }

    pub fn write(&self, name: &str, content: impl AsRef<[u8]>) -> PathBuf {
        let path = self.home.path().join(name);
        std::fs::create_dir_all(path.parent().unwrap()).unwrap();
        std::fs::write(&path, content).unwrap();
        path
    }

    pub fn config(&self, args: &[&str]) -> Output {
        let output = Command::new(env!("CARGO_BIN_EXE_tickwire"))
            .current_dir(self.home.path())
            .env_clear()
            .env("HOME", self.home.path())
            .envs(self.variables.iter().cloned())
            .arg("config")
            .args(args)
            .output()
            .unwrap();
        let text = |bytes| String::from_utf8(bytes).unwrap();
        assert!(matches!(output.status.code(), Some(0 | 1)), "{output:?}");
        let succeeded = output.status.success();
        Output { succeeded, stdout: text(output.stdout), stderr: text(output.stderr) }
    }

    /// The value and origin of the one parameter that `args` select.
    pub fn show(&self, args: &[&str]) -> (String, String) {
        let output = self.config(&[&["show", "--json"], args].concat());
        assert!(output.succeeded, "{}", output.stderr);
        let row: serde_json::Value = serde_json::from_str(&output.stdout).unwrap();
        (row["value"].as_str().unwrap().into(), row["origin"].as_str().unwrap().into())
    }

    /// Runs a command that must fail, and checks that its report has each of `parts`.
    pub fn refused(&self, args: &[&str], parts: &[&str]) -> Output {
        let output = self.config(args);
        assert!(!output.succeeded, "{output:?}");
        for part in parts {
            assert!(output.stderr.contains(part), "{part:?} is not in:\n{}", output.stderr);
        }
        output
    }
}
