//! Numbers as people write them: integers, byte sizes and durations.

use super::Value;
use std::fmt;
use std::time::Duration;

/// A number of bytes. `K`, `M`, `G` and `T` are powers of 1024.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Size(pub usize);

impl Size {
    /// The number of bytes.
    pub const fn bytes(self) -> usize {
        self.0
    }
}

impl fmt::Display for Size {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let units = [("T", 1 << 40), ("G", 1 << 30), ("M", 1 << 20), ("K", 1 << 10), ("", 1)];
        formatter.pad(&in_largest_unit(self.0 as u128, &units, ""))
    }
}

impl Value for Size {
    fn syntax() -> String {
        "size".into()
    }

    fn parse(text: &str) -> Result<Self, String> {
        let bytes = scaled(text, |unit| match unit {
            "b" | "byte" | "bytes" => Ok(1),
            "kb" | "mb" | "gb" | "tb" => {
                let prefix = unit[..1].to_ascii_uppercase();
                Err(format!("is ambiguous: write {prefix} or {prefix}iB for a power of 1024"))
            }
            _ => binary_prefix(unit.strip_suffix('b').unwrap_or(unit))
                .ok_or_else(|| "is not a size such as 512, 64K or 2 MiB".into()),
        })?;
        narrow(text, bytes, usize::MAX).map(Size)
    }

    fn show(&self) -> String {
        self.to_string()
    }

    fn magnitude(&self) -> Option<u128> {
        Some(self.0 as u128)
    }
}

macro_rules! integers {
    ($($Integer:ty),+) => {$(
        impl Value for $Integer {
            fn syntax() -> String {
                "integer".into()
            }

            fn parse(text: &str) -> Result<Self, String> {
                let unit = |unit: &str| binary_prefix(unit).ok_or_else(|| "is not an integer".into());
                narrow(text, scaled(text, unit)?, Self::MAX)
            }

            fn show(&self) -> String {
                self.to_string()
            }

            fn magnitude(&self) -> Option<u128> {
                u128::try_from(*self).ok()
            }
        }
    )+};
}
integers!(u8, u16, u32, u64, usize);

const SECOND_NANOS: u128 = 1_000_000_000;

impl Value for Duration {
    fn syntax() -> String {
        "duration".into()
    }

    fn parse(text: &str) -> Result<Self, String> {
        let nanos = scaled(text, |unit| match unit {
            "ns" | "nsec" => Ok(1),
            "us" | "µs" | "μs" | "usec" => Ok(1_000),
            "ms" | "msec" => Ok(1_000_000),
            "s" | "sec" | "secs" | "second" | "seconds" => Ok(SECOND_NANOS),
            "m" | "min" | "minute" | "minutes" => Ok(60 * SECOND_NANOS),
            "h" | "hour" | "hours" => Ok(3600 * SECOND_NANOS),
            "" if text == "0" => Ok(1),
            "" => Err("is ambiguous: add a unit (ns, us, ms, s, min or h)".into()),
            _ => Err("is not a duration such as 50us, 10ms or 2s".into()),
        })?;
        narrow(text, nanos, u64::MAX).map(Duration::from_nanos)
    }

    fn show(&self) -> String {
        let units = [
            ("h", 3600 * SECOND_NANOS),
            ("s", SECOND_NANOS),
            ("ms", 1_000_000),
            ("us", 1_000),
            ("ns", 1),
        ];
        in_largest_unit(self.as_nanos(), &units, "s")
    }

    fn magnitude(&self) -> Option<u128> {
        Some(self.as_nanos())
    }
}

fn in_largest_unit(number: u128, units: &[(&str, u128)], unit_of_zero: &str) -> String {
    match units.iter().find(|(_, scale)| number != 0 && number.is_multiple_of(*scale)) {
        Some((unit, scale)) => format!("{}{unit}", number / scale),
        None => format!("0{unit_of_zero}"),
    }
}

fn binary_prefix(unit: &str) -> Option<u128> {
    match unit {
        "" => Some(1),
        "k" | "ki" => Some(1 << 10),
        "m" | "mi" => Some(1 << 20),
        "g" | "gi" => Some(1 << 30),
        "t" | "ti" => Some(1 << 40),
        _ => None,
    }
}

fn narrow<T: TryFrom<u128> + fmt::Display>(text: &str, number: u128, most: T) -> Result<T, String> {
    T::try_from(number)
        .map_err(|_| format!("{text} is out of range: it does not fit in 0 to {most}"))
}

/// Reads a number and a unit, which `scale_of` gets in lower case. The product must be whole.
fn scaled(text: &str, scale_of: impl Fn(&str) -> Result<u128, String>) -> Result<u128, String> {
    let refuse = |cause: &str| format!("{text:?} {cause}");
    let plain = text.strip_prefix('+').unwrap_or(text).to_lowercase().replace('_', "");
    if plain.starts_with('-') {
        return Err(refuse("is out of range: it is negative"));
    }
    let radixes = [("0x", 16), ("0o", 8), ("0b", 2)];
    // `0b` with nothing after it is zero bytes, not the start of a binary number.
    let prefixed = radixes.iter().find_map(|(prefix, radix)| {
        Some((plain.strip_prefix(prefix).filter(|rest| !rest.is_empty())?, *radix))
    });
    let (rest, radix) = prefixed.unwrap_or((&plain, 10));
    let end = rest.find(|c: char| !c.is_digit(radix) && c != '.').unwrap_or(rest.len());
    let (number, unit) = (&rest[..end], rest[end..].trim_start());
    let (whole, fraction) = number.split_once('.').unwrap_or((number, ""));
    if !number.contains(|c: char| c.is_digit(radix)) || fraction.contains('.') {
        return Err(refuse("is not a number"));
    }
    // Both `4,096` and `4.096` mean thousands to some people, and a fraction to others.
    if unit.starts_with(',') || (unit.is_empty() && fraction.len() == 3) {
        return Err(refuse("is ambiguous: write one number, without separators"));
    }
    if radix == 10 && whole.len() > 1 && whole.starts_with('0') {
        return Err(refuse(
            "is ambiguous: a leading zero means octal to some programs, so drop it",
        ));
    }
    let scale = scale_of(unit).map_err(|cause| refuse(&cause))?;
    // The digits are scaled as an integer and divided last, so that nothing is rounded.
    let digits = u128::from_str_radix(&format!("{whole}{fraction}"), radix).ok();
    let product = digits.and_then(|digits| digits.checked_mul(scale));
    let divisor = u32::try_from(fraction.len()).ok().and_then(|n| u128::from(radix).checked_pow(n));
    match product.zip(divisor) {
        None => Err(refuse("is out of range: it has too many digits")),
        Some((product, divisor)) if product.is_multiple_of(divisor) => Ok(product / divisor),
        Some(_) => Err(refuse("does not come to a whole number")),
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use proptest::prelude::*;
    use proptest::test_runner::{Config, RngSeed};

    #[test]
    fn sizes_are_read_as_people_write_them() {
        for text in
            ["65536", "64K", "64k", "64 KiB", "64kib", "64Ki", "0x10000", "65_536 B", "+64K"]
        {
            assert_eq!(Size::parse(text), Ok(Size(65536)), "{text}");
        }
        assert_eq!(Size::parse("1.5M"), Ok(Size(3 << 19)));
        assert_eq!(Size::parse("0B"), Ok(Size(0)));
        assert_eq!(u16::parse("0X8001"), Ok(0x8001));
        assert_eq!(u32::parse("4K"), Ok(4096));
        assert_eq!(Duration::parse("1.5 S"), Ok(Duration::from_millis(1500)));
        assert_eq!(Duration::parse("50µs"), Ok(Duration::from_micros(50)));
    }

    #[test]
    fn what_could_mean_two_things_is_refused() {
        for text in ["64KB", "64 MB", "010", "65,536", "1,5K", "4.000"] {
            assert!(Size::parse(text).unwrap_err().contains("ambiguous"), "{text}");
        }
        assert!(Duration::parse("10").unwrap_err().contains("add a unit"));
    }

    #[test]
    fn nothing_wraps_or_rounds() {
        for text in ["256", "-1", "1K", &"9".repeat(50)] {
            assert!(u8::parse(text).unwrap_err().contains("out of range"), "{text}");
        }
        assert!(Size::parse("99999999999T").unwrap_err().contains("out of range"));
        assert!(Size::parse("0.3K").unwrap_err().contains("whole number"));
    }

    proptest! {
        #![proptest_config(Config {
            rng_seed: RngSeed::Fixed(7), cases: 2000, failure_persistence: None, ..Config::default()
        })]

        #[test]
        fn any_text_is_refused_or_reads_back(text in "(0x|0b|[0-9]{1,20}|[._, +µİkKmMibBsh-]){0,5}") {
            if let Ok(size) = Size::parse(&text) {
                prop_assert_eq!(Size::parse(&size.show()), Ok(size));
            }
            if let Ok(duration) = Duration::parse(&text) {
                prop_assert_eq!(Duration::parse(&duration.show()), Ok(duration));
            }
        }
    }
}
