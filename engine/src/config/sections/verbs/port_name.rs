//! Names of adapters and their ports.

use crate::config::Value;

/// An adapter, or one port of it: `mlx5_0` or `mlx5_0:1`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct PortName {
    adapter: String,
    port: Option<u8>,
}

impl PortName {
    /// Whether the name covers this port of this adapter.
    pub fn covers(&self, adapter: &str, port: u8) -> bool {
        self.adapter == adapter && self.port.is_none_or(|named| named == port)
    }
}

impl Value for PortName {
    fn syntax() -> String {
        "adapter[:port]".into()
    }

    fn parse(text: &str) -> Result<Self, String> {
        let (adapter, port) = match text.split_once(':') {
            Some((adapter, port)) => (adapter.trim(), Some(port.trim().parse().unwrap_or(0))),
            None => (text, None),
        };
        if adapter.is_empty() || adapter.contains(char::is_whitespace) || port == Some(0) {
            return Err(format!(
                "{text:?} is not an adapter such as mlx5_0 or a port such as mlx5_0:1"
            ));
        }
        Ok(Self { adapter: adapter.to_owned(), port })
    }

    fn show(&self) -> String {
        match self.port {
            Some(port) => format!("{}:{port}", self.adapter),
            None => self.adapter.clone(),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_name_covers_an_adapter_or_one_port() {
        let [adapter, port] = ["mlx5_1", "mlx5_1:2"].map(|text| PortName::parse(text).unwrap());
        assert!(adapter.covers("mlx5_1", 1) && !adapter.covers("mlx5_10", 1));
        assert!(port.covers("mlx5_1", 2) && !port.covers("mlx5_1", 1));
        for text in ["mlx5_0:0", "mlx5_0:x", ":1", "mlx5_0 mlx5_1"] {
            assert!(PortName::parse(text).is_err(), "{text}");
        }
    }
}
