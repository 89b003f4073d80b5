//! Sizes and lengths of time, as people write them.

use std::fmt::{self, Display};
use std::str::FromStr;
use std::time::Duration;

use serde::de::{self, Visitor};
use serde::{Deserialize, Deserializer, Serialize, Serializer};

/// A number of bytes: `512M`, `512 MB`, `4GiB`, or a plain number.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, Serialize)]
pub struct Size(pub u64);

impl FromStr for Size {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let text = text.trim();
        // A lone letter is a power of 1024, as it is for Docker and systemd.
        let lone_letter = text.ends_with(['k', 'K', 'm', 'M', 'g', 'G', 't', 'T']);
        let size = if lone_letter { format!("{text}iB").parse() } else { text.parse::<bytesize::ByteSize>() };
        size.map(|size| Self(size.0)).map_err(|_| format!("`{text}` is not a size, such as \"512M\" or \"4GiB\""))
    }
}

impl Display for Size {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        // Not bytesize's own, whose logarithm would make every start load the maths library.
        let power = self.0.checked_ilog2().unwrap_or(0) / 10;
        let number = format!("{:.1}", self.0 as f64 / (1u64 << (10 * power)) as f64);
        f.pad(&format!(
            "{} {}",
            number.trim_end_matches(".0"),
            ["B", "KiB", "MiB", "GiB", "TiB", "PiB", "EiB"][power as usize]
        ))
    }
}

/// A length of time: `30s`, `1h30m`, `1.5 hours`, or a plain number of seconds, which is its JSON form.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Span(pub Duration);

impl Span {
    /// Long enough to mean "never", and short enough to add to any instant.
    const LONGEST: Duration = Duration::from_secs(100 * 365 * 86_400);

    pub fn from_millis(millis: u64) -> Self {
        Self(Duration::from_millis(millis).min(Self::LONGEST))
    }

    pub fn millis(self) -> u64 {
        self.0.as_millis() as u64
    }
}

impl FromStr for Span {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let text = text.trim();
        let duration = match text.parse() {
            Ok(seconds) => Duration::try_from_secs_f64(seconds).ok(),
            // In lower case, `10M` is minutes rather than months.
            Err(_) => humantime::parse_duration(&text.to_lowercase()).ok(),
        };
        duration
            .map(|duration| Self(duration.min(Self::LONGEST)))
            .ok_or_else(|| format!("`{text}` is not a length of time, such as \"30s\" or \"1h30m\""))
    }
}

impl Display for Span {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let shown = if self.0.as_secs() < 10 {
            Duration::from_millis(self.millis())
        } else {
            Duration::from_secs(self.0.as_secs())
        };
        f.pad(&humantime::format_duration(shown).to_string())
    }
}

impl Serialize for Span {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.serialize_f64(self.millis() as f64 / 1000.0)
    }
}

impl<'de> Deserialize<'de> for Size {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_any(Spelling("a size"))?.parse().map_err(de::Error::custom)
    }
}

impl<'de> Deserialize<'de> for Span {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_any(Spelling("a length of time"))?.parse().map_err(de::Error::custom)
    }
}

/// Takes a string or a number, as text.
struct Spelling(&'static str);

impl Visitor<'_> for Spelling {
    type Value = String;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.0)
    }

    fn visit_str<E>(self, text: &str) -> Result<String, E> {
        Ok(text.to_owned())
    }

    fn visit_u64<E>(self, number: u64) -> Result<String, E> {
        Ok(number.to_string())
    }

    fn visit_i64<E>(self, number: i64) -> Result<String, E> {
        Ok(number.to_string())
    }

    fn visit_f64<E>(self, number: f64) -> Result<String, E> {
        Ok(number.to_string())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn sizes_are_read_as_people_write_them() {
        for (text, bytes) in
            [("512M", 512 << 20), ("512 MB", 512_000_000), ("1.5GiB", 3 << 29), ("2g", 2 << 30), ("7", 7)]
        {
            assert_eq!(text.parse(), Ok(Size(bytes)), "{text}");
        }
        for text in ["lots", "-1", "", "4 XB"] {
            assert!(text.parse::<Size>().is_err(), "{text}");
        }
    }

    #[test]
    fn times_are_read_as_people_write_them() {
        for (text, millis) in
            [("1h30m", 5_400_000), ("1h 30m", 5_400_000), ("1.5h", 5_400_000), ("10M", 600_000), ("2", 2000)]
        {
            assert_eq!(text.parse(), Ok(Span::from_millis(millis)), "{text}");
        }
        for text in ["soon", "-1", "", "inf"] {
            assert!(text.parse::<Span>().is_err(), "{text}");
        }
    }
}
