//! A TOML file's text, and errors that point into it.

use std::borrow::Cow;
use std::fmt::Display;

use schemars::{JsonSchema, Schema, SchemaGenerator};
use serde::Deserialize;
use serde::de::DeserializeOwned;
use toml::Spanned;
use toml::de::{DeTable, DeValue};

use super::listing::Origins;
use crate::error::{Error, Result};
use crate::text::nearest;

/// A value that knows where it is written.
#[derive(Deserialize, PartialEq, Eq, PartialOrd, Ord)]
#[serde(transparent)]
pub struct At<T>(Spanned<T>);

impl<T> std::ops::Deref for At<T> {
    type Target = T;

    fn deref(&self) -> &T {
        self.0.get_ref()
    }
}

impl<T: JsonSchema> JsonSchema for At<T> {
    fn inline_schema() -> bool {
        true
    }

    fn schema_name() -> Cow<'static, str> {
        T::schema_name()
    }

    fn json_schema(generator: &mut SchemaGenerator) -> Schema {
        generator.subschema_for::<T>()
    }
}

pub struct Document<'a> {
    /// What messages call it.
    pub(super) name: &'a str,
    text: String,
    line_ends: Vec<usize>,
}

impl<'a> Document<'a> {
    pub fn new(name: &'a str, text: &str) -> Self {
        // The parser keeps the carriage returns in a multi-line string, and a shell takes them for part of a word.
        let text = text.replace(if text.contains('\n') { "\r\n" } else { "\r" }, "\n");
        let line_ends = text.match_indices('\n').map(|(at, _)| at).collect();
        Self { name, text, line_ends }
    }

    pub fn parse<T: DeserializeOwned>(&self) -> Result<T> {
        toml::from_str(&self.text).map_err(|error| {
            let (start, message) = (error.span().map_or(0, |span| span.start), error.message());
            // Serde lists the unknown key and then the known ones, each in backticks.
            let mut keys = message.split('`').skip(1).step_by(2);
            match keys.next().filter(|_| message.starts_with("unknown field")) {
                Some(key) => {
                    let guess = nearest(key, keys.clone()).unwrap_or_default();
                    self.error_at(start, format!("unknown key `{key}`; the nearest is `{guess}`"))
                        .hint(format!("the keys here are {}", keys.collect::<Vec<_>>().join(", ")))
                }
                None => {
                    let line: String = self
                        .text
                        .lines()
                        .nth(self.line(start) - 1)
                        .unwrap_or_default()
                        .trim()
                        .chars()
                        .take(100)
                        .collect();
                    let message = message.replace("u64", "a whole number, 0 or more").replace("f64", "a number");
                    self.error_at(start, format!("{message}, in `{line}`"))
                }
            }
        })
    }

    pub fn origins(&self) -> Origins {
        let mut origins = Origins::new();
        DeTable::parse(&self.text).iter().for_each(|table| self.add_origins("", table.get_ref(), &mut origins));
        origins
    }

    /// `team.toml:4`.
    pub fn place<T>(&self, value: &At<T>) -> String {
        self.place_at(value.0.span().start)
    }

    pub fn error<T>(&self, value: &At<T>, message: impl Display) -> Error {
        self.error_at(value.0.span().start, message)
    }

    fn add_origins(&self, prefix: &str, table: &DeTable, origins: &mut Origins) {
        for (name, value) in table {
            let key = format!("{prefix}{}", name.get_ref());
            match value.get_ref() {
                DeValue::Table(inner) => self.add_origins(&format!("{key}."), inner, origins),
                DeValue::Array(items) => {
                    let texts = items.iter().filter_map(|item| Some((item.get_ref().as_str()?, item.span().start)));
                    origins.extend(texts.map(|(text, start)| (format!("{key}={text}"), self.place_at(start))));
                }
                _ => {}
            }
            origins.insert(key, self.place_at(name.span().start));
        }
    }

    fn error_at(&self, offset: usize, message: impl Display) -> Error {
        Error::new(format!("{}: {message}", self.place_at(offset)))
    }

    fn place_at(&self, offset: usize) -> String {
        format!("{}:{}", self.name, self.line(offset))
    }

    fn line(&self, offset: usize) -> usize {
        self.line_ends.partition_point(|&end| end < offset) + 1
    }
}
