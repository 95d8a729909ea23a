//! One item of `net.include` or `net.exclude`.

use std::fmt;
use std::net::IpAddr;

use ipnet::IpNet;

use crate::config::Value;

/// The longest name that Linux gives an interface.
const MAX_NAME_BYTES: usize = 15;

/// Picks addresses of interfaces.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Selector {
    /// Those of the interface with this name. A last `*` stands for any ending.
    Name(String),
    /// Those in this subnet.
    Subnet(IpNet),
}

impl Selector {
    /// Whether it picks `address` on the interface `name`.
    pub fn selects(&self, name: &str, address: IpAddr) -> bool {
        match self {
            Self::Name(pattern) => match pattern.strip_suffix('*') {
                Some(prefix) => name.starts_with(prefix),
                None => name == pattern,
            },
            Self::Subnet(subnet) => subnet.contains(&address),
        }
    }
}

impl fmt::Display for Selector {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Name(name) => name.fmt(f),
            Self::Subnet(subnet) => subnet.fmt(f),
        }
    }
}

impl Value for Selector {
    fn syntax() -> String {
        "interface or subnet".into()
    }

    fn parse(text: &str) -> Result<Self, String> {
        if let Ok(subnet) = text.parse().or_else(|_| text.parse::<IpAddr>().map(IpNet::from)) {
            return Ok(Self::Subnet(subnet));
        }
        let stem = text.strip_suffix('*').unwrap_or(text);
        let mistyped_address =
            text.contains('.') && text.chars().all(|c| c == '.' || c.is_ascii_digit());
        if mistyped_address
            || stem.len() > MAX_NAME_BYTES
            || stem.contains(|c: char| c == '/' || c == '*' || c.is_whitespace())
        {
            return Err(format!(
                "{text:?} is neither an interface (eth0, ib*) nor a subnet (10.1.0.0/16, fd00::/8)"
            ));
        }
        Ok(Self::Name(text.into()))
    }

    fn show(&self) -> String {
        self.to_string()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn slips_are_refused() {
        for text in ["10.1.0.0/33", "10.1.0", "eth0 eth1", "e*0", "a-name-that-is-too-long"] {
            assert!(Selector::parse(text).is_err(), "{text}");
        }
        assert_eq!(Selector::parse("eth0.100"), Ok(Selector::Name("eth0.100".into())));
    }
}
