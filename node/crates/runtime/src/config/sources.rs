//! Gathers settings from the TOML file, the environment and the flags, weakest first.

use std::path::Path;

use serde::Deserialize;

use crate::config::{Config, UsageError};

#[derive(Clone, Debug)]
pub struct Setting {
    pub key: String,
    pub text: String,
    /// Completes "unknown setting X", such as "in raftlog.toml".
    pub origin: String,
}

impl Setting {
    pub fn new(key: &str, text: &str, origin: &str) -> Self {
        Self { key: key.trim().replace('-', "_"), text: text.into(), origin: origin.into() }
    }

    /// `KEY=VALUE`, where the value may be quoted as in TOML.
    pub fn assignment(assignment: &str, origin: &str) -> Result<Self, UsageError> {
        let bad = || UsageError(format!("bad setting {assignment:?} {origin}: write KEY=VALUE"));
        let (key, text) = assignment.split_once('=').ok_or_else(bad)?;
        Ok(Self::new(key, text.trim().trim_matches('"'), origin))
    }
}

/// A small text file, as any editor may have saved it.
pub fn read_text(path: &Path) -> std::io::Result<String> {
    let bytes = std::fs::read(path)?;
    let (text, _encoding, _had_errors) = encoding_rs::UTF_8.decode(&bytes);
    Ok(text.into_owned())
}

pub fn from_file(path: &Path) -> Result<Vec<Setting>, UsageError> {
    let bad = |problem: String| UsageError(format!("cannot read {}: {problem}", path.display()));
    let text = read_text(path).map_err(|error| bad(error.to_string()))?;
    from_toml(&text, &format!("in {}", path.display())).map_err(bad)
}

pub(super) fn from_toml(text: &str, origin: &str) -> Result<Vec<Setting>, String> {
    // The parser's own error would quote the line, and the file may be a secret given by mistake.
    let located = |error: toml::de::Error| {
        format!("line {}: {}", line_of(text, &error), error.message().trim_end())
    };
    let table =
        toml::Deserializer::parse(text).and_then(toml::Table::deserialize).map_err(located)?;
    let has_tokens = |auth: &toml::Value| auth.get("tokens").is_some_and(|tokens| !tokens.is_str());
    if table.contains_key("token") || table.get("auth").is_some_and(has_tokens) {
        return Err("tokens go in a file of their own, which auth.tokens names".into());
    }
    let mut pairs = Vec::new();
    flatten("", table, &mut pairs);
    let setting = |(key, text): (String, String)| match key.as_str() {
        "set" => Setting::assignment(&text, origin).map_err(|error| error.0),
        _ => Ok(Setting::new(&key, &text, origin)),
    };
    pairs.into_iter().map(setting).collect()
}

pub(crate) fn line_of(text: &str, error: &toml::de::Error) -> usize {
    let before = text.bytes().take(error.span().map_or(0, |span| span.start));
    1 + before.filter(|&byte| byte == b'\n').count()
}

/// Turns nested tables into dotted keys.
fn flatten(prefix: &str, table: toml::Table, pairs: &mut Vec<(String, String)>) {
    for (key, value) in table {
        let key = format!("{prefix}{key}");
        match value {
            toml::Value::Table(inner) if key != "cluster" => flatten(&(key + "."), inner, pairs),
            toml::Value::Array(assignments) if key == "set" => {
                pairs.extend(assignments.into_iter().map(|item| (key.clone(), text_of(item))));
            }
            value => pairs.push((key, text_of(value))),
        }
    }
}

/// A TOML value as a flag would give it.
fn text_of(value: toml::Value) -> String {
    let parts: Vec<String> = match value {
        toml::Value::String(text) => return text,
        toml::Value::Array(items) => items.into_iter().map(text_of).collect(),
        toml::Value::Table(table) => {
            table.into_iter().map(|(key, value)| format!("{key}={}", text_of(value))).collect()
        }
        other => return other.to_string(),
    };
    parts.join(",")
}

/// `RAFTLOG_DATA_DIR`, `RAFTLOG_TIMEOUTS_FLUSH` and so on, then the assignments in `RAFTLOG_SET`.
/// Other `RAFTLOG_*` variables are left alone: Kubernetes makes some for any service of that name.
pub fn from_variables(get: impl Fn(&str) -> Option<String>) -> Result<Vec<Setting>, UsageError> {
    let mut settings = Vec::new();
    for key in Config::keys() {
        let variable = format!("RAFTLOG_{}", key.replace('.', "_").to_uppercase());
        if let Some(text) = get(&variable) {
            settings.push(Setting::new(key, &text, &format!("in {variable}")));
        }
    }
    for assignment in get("RAFTLOG_SET").unwrap_or_default().split_whitespace() {
        settings.push(Setting::assignment(assignment, "in RAFTLOG_SET")?);
    }
    Ok(settings)
}
