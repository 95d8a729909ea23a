//! The types that a parameter can have.

use std::fmt;

/// A type that parameters can have. Implement it to give a parameter a syntax of its own.
pub trait Value: Sized {
    /// Whether the text is taken verbatim and never shown.
    const SECRET: bool = false;

    /// Names the kind of value, for help: "size", "read | write".
    fn syntax() -> String;

    /// Reads trimmed text. The error says what is wrong with it; the caller adds name and place.
    fn parse(text: &str) -> Result<Self, String>;

    /// Text that [`parse`](Self::parse) reads back as this value.
    fn show(&self) -> String;

    /// The number that a row's range bounds, for a type that has one.
    fn magnitude(&self) -> Option<u128> {
        None
    }
}

impl Value for bool {
    fn syntax() -> String {
        "boolean".into()
    }

    fn parse(text: &str) -> Result<Self, String> {
        match text.to_ascii_lowercase().as_str() {
            "true" | "yes" | "on" | "1" | "enabled" => Ok(true),
            "false" | "no" | "off" | "0" | "disabled" => Ok(false),
            _ => Err(format!("{text:?} is not a boolean: write true/false, yes/no, on/off or 1/0")),
        }
    }

    fn show(&self) -> String {
        self.to_string()
    }
}

impl Value for String {
    fn syntax() -> String {
        "text".into()
    }

    fn parse(text: &str) -> Result<Self, String> {
        Ok(text.to_owned())
    }

    fn show(&self) -> String {
        self.clone()
    }
}

/// A string that neither `Debug` nor any report shows.
#[derive(Clone, PartialEq, Eq)]
pub struct Secret(String);

impl Secret {
    /// The text, exactly as it was given.
    pub fn expose(&self) -> &str {
        &self.0
    }
}

impl From<String> for Secret {
    fn from(text: String) -> Self {
        Self(text)
    }
}

impl fmt::Debug for Secret {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(&self.show())
    }
}

impl Value for Secret {
    const SECRET: bool = true;

    fn syntax() -> String {
        "secret text".into()
    }

    fn parse(text: &str) -> Result<Self, String> {
        Ok(Self(text.to_owned()))
    }

    fn show(&self) -> String {
        "(hidden)".into()
    }
}

/// `none` and `auto` are `None`. A secret may be any word, so only the empty one is `None`.
impl<T: Value> Value for Option<T> {
    const SECRET: bool = T::SECRET;

    fn syntax() -> String {
        format!("optional {}", T::syntax())
    }

    fn parse(text: &str) -> Result<Self, String> {
        let words: &[&str] = if T::SECRET { &[""] } else { &["none", "auto"] };
        if words.iter().any(|word| text.eq_ignore_ascii_case(word)) {
            return Ok(None);
        }
        T::parse(text).map(Some)
    }

    fn show(&self) -> String {
        match self {
            Some(value) => value.show(),
            None if T::SECRET => String::new(),
            None => "none".into(),
        }
    }

    fn magnitude(&self) -> Option<u128> {
        self.as_ref().and_then(T::magnitude)
    }
}

/// Items are separated by commas. The empty text is the empty list.
impl<T: Value> Value for Vec<T> {
    fn syntax() -> String {
        format!("list of {}", T::syntax())
    }

    fn parse(text: &str) -> Result<Self, String> {
        text.split(',').map(str::trim).filter(|item| !item.is_empty()).map(T::parse).collect()
    }

    fn show(&self) -> String {
        self.iter().map(T::show).collect::<Vec<_>>().join(",")
    }
}

/// Makes a field-less enum a [`Value`]. Words after a `|` are accepted aliases.
///
/// `choice!(Protocol { Read = "read" | "rget", Write = "write" });`
macro_rules! choice {
    ($Enum:ty { $($Variant:ident = $word:literal $(| $alias:literal)*),+ $(,)? }) => {
        impl $crate::config::Value for $Enum {
            fn syntax() -> String {
                [$($word),+].join(" | ")
            }

            fn parse(text: &str) -> Result<Self, String> {
                let fold = |word: &str| word.to_ascii_lowercase().replace('-', "_");
                $(if [$word $(, $alias)*].map(fold).contains(&fold(text)) {
                    return Ok(Self::$Variant);
                })+
                Err(format!("{text:?} is not one of {}", [$($word),+].join(", ")))
            }

            fn show(&self) -> String {
                match self { $(Self::$Variant => $word),+ }.to_owned()
            }
        }
    };
}
pub(crate) use choice;
