//! The name of this host's CPU, which profiles are matched against.

use std::fs::File;
use std::io::{BufRead, BufReader};
use std::sync::LazyLock;

/// This host's CPU, such as "AMD EPYC 7763 64-Core Processor (family 25, model 1)".
pub fn cpu_name() -> &'static str {
    static NAME: LazyLock<String> = LazyLock::new(|| {
        let lines = File::open("/proc/cpuinfo").into_iter().flat_map(|f| BufReader::new(f).lines());
        name_in(lines.map_while(Result::ok))
    });
    &NAME
}

/// Stops after the first core, since the kernel is slow to describe hundreds.
fn name_in(lines: impl Iterator<Item = String>) -> String {
    let lines: Vec<_> = lines.take_while(|line| !line.is_empty()).collect();
    let field = |name: &str| {
        let mut fields = lines.iter().filter_map(|line| line.split_once(':'));
        let (_, value) = fields.find(|(key, _)| key.trim() == name)?;
        Some(value.split_whitespace().collect::<Vec<_>>().join(" "))
    };
    let x86 = || {
        let (family, model) = (field("cpu family")?, field("model")?);
        Some(format!("{} (family {family}, model {model})", field("model name")?))
    };
    let arm = || {
        Some(format!(
            "Arm (implementer {}, part {})",
            field("CPU implementer")?,
            field("CPU part")?
        ))
    };
    x86().or_else(arm).unwrap_or_else(|| "unknown".into())
}

#[cfg(test)]
mod tests {
    #[test]
    fn both_architectures_are_named() {
        let name = |text: &str| super::name_in(text.lines().map(String::from));
        let x86 = "cpu family\t: 6\nmodel\t\t: 44\nmodel name\t: Intel(R) Xeon(R)    X5670\n";
        assert_eq!(name(x86), "Intel(R) Xeon(R) X5670 (family 6, model 44)");
        let arm = "CPU implementer\t: 0x41\nCPU part\t: 0xd0c\n\nCPU part\t: 0xd05\n";
        assert_eq!(name(arm), "Arm (implementer 0x41, part 0xd0c)");
        assert_eq!(name(""), "unknown");
    }
}
