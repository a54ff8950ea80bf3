//! What a file's name says about its relation to a log.

use std::path::Path;

const READABLE_PACKINGS: [&str; 4] = ["gz", "gzip", "zst", "zstd"];
/// These cannot be unpacked. They are listed so that such a file gets a warning, and is neither
/// overlooked nor sent as lines.
const OTHER_PACKINGS: [&str; 10] =
    ["bz2", "xz", "zip", "lz4", "lzma", "lz", "lzo", "br", "Z", "7z"];
/// A file has one of these while it is being packed, copied or edited.
const TEMPORARY: [&str; 4] = ["tmp", "temp", "part", "swp"];
const SEPARATORS: &[u8] = b".-_";
/// A higher number is a date.
const MAX_NUMBER: u32 = 999;
/// A date with no separator before it has at least so many digits.
const DATE_DIGITS: usize = 6;

/// The closest relation comes first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Relation {
    /// The file has the log's own name.
    Live,
    /// A number or a date follows the log's name, as in `app.log.1` or `app.log-20260301.gz`.
    Rotated(Stamp),
    /// The number or date is in another place, as in `app-1.log`. The file may be another program's log.
    Likely(Stamp),
    /// The name only begins with the log's, as `app.log.old` does. The file is read only to resume a load.
    Related,
    None,
}

/// What rotation has added to a name.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Stamp {
    Number(u32),
    /// All digits, with the year first, so that such names sort by age.
    Date,
    Other,
}

impl Relation {
    /// `None` unless rotation gives such names.
    pub fn stamp(self) -> Option<Stamp> {
        match self {
            Self::Rotated(stamp) | Self::Likely(stamp) => Some(stamp),
            _ => None,
        }
    }

    pub fn is_rotated(self) -> bool {
        self.stamp().is_some()
    }

    pub fn number(self) -> Option<u32> {
        if let Some(Stamp::Number(number)) = self.stamp() { Some(number) } else { None }
    }

    /// Orders files of one time, oldest first. logrotate counts down, and most loggers count up.
    pub fn rank(self) -> i64 {
        let number = self.number().map_or(0, i64::from);
        if matches!(self, Self::Rotated(_)) { -number } else { number }
    }
}

fn has_extension(path: &Path, extensions: &[&str]) -> bool {
    path.extension().is_some_and(|found| extensions.iter().any(|known| found == *known))
}

pub fn is_packed(path: &Path) -> bool {
    has_extension(path, &READABLE_PACKINGS) || is_unreadable(path)
}

/// Whether the file is packed in a way that cannot be unpacked here.
pub fn is_unreadable(path: &Path) -> bool {
    has_extension(path, &OTHER_PACKINGS)
}

pub fn is_temporary(path: &Path) -> bool {
    has_extension(path, &TEMPORARY)
}

/// The file's name with no folder, as it was before packing.
pub fn unpacked_name(path: &Path) -> &[u8] {
    let name = if is_packed(path) { path.file_stem() } else { path.file_name() };
    name.unwrap_or_default().as_encoded_bytes()
}

/// How the shipper came by a name of the log.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum NameKind {
    /// From the command line.
    Given,
    /// By following a symbolic link. The log's next file then often has another number in place of this
    /// name's, as `1.log` follows `0.log`.
    LinkTarget,
}

/// What the file at `path` is to the log at `log`, going by their names alone.
pub fn relation(log: &Path, path: &Path, kind: NameKind) -> Relation {
    if log.parent() != path.parent() || log == path {
        return Relation::None;
    }
    let own = log.file_name().unwrap_or_default().as_encoded_bytes();
    let name = unpacked_name(path);
    match relation_of_names(own, name) {
        Relation::None if kind == NameKind::LinkTarget && !is_temporary(path) => {
            let shape = without_numbers(own);
            let found = without_numbers(name);
            let is_alike = shape == found || relation_of_names(&shape, &found).is_rotated();
            if is_alike { Relation::Likely(Stamp::Other) } else { Relation::None }
        }
        relation if is_temporary(path) => relation.max(Relation::Related),
        relation => relation,
    }
}

fn relation_of_names(own: &[u8], name: &[u8]) -> Relation {
    let dot = own.iter().rposition(|&byte| byte == b'.').unwrap_or(own.len());
    let (stem, extension) = own.split_at(dot);
    let infix = name.strip_prefix(stem).and_then(|rest| rest.strip_suffix(extension));
    let infix = infix.and_then(after_separator).filter(|infix| begins_with_digit(infix));
    let prefix = name.strip_suffix(own).and_then(<[u8]>::split_last);
    if let Some(suffix) = name.strip_prefix(own) {
        let digits = suffix.iter().filter(|byte| byte.is_ascii_digit()).count();
        match after_separator(suffix) {
            Some(stamp) if is_numeric(stamp) => Relation::Rotated(stamp_of(stamp)),
            Some(_) if digits > 0 => Relation::Likely(Stamp::Other),
            None if digits >= DATE_DIGITS => Relation::Likely(stamp_of(suffix)),
            _ => Relation::Related,
        }
    } else if let Some(infix) = infix {
        Relation::Likely(stamp_of(infix))
    } else if let Some((separator, stamp)) = prefix
        && SEPARATORS.contains(separator)
        && is_numeric(stamp)
    {
        Relation::Likely(stamp_of(stamp))
    } else {
        Relation::None
    }
}

fn after_separator(text: &[u8]) -> Option<&[u8]> {
    text.split_first().filter(|(first, _)| SEPARATORS.contains(first)).map(|(_, rest)| rest)
}

fn begins_with_digit(text: &[u8]) -> bool {
    text.first().is_some_and(u8::is_ascii_digit)
}

fn is_numeric(text: &[u8]) -> bool {
    begins_with_digit(text)
        && text.iter().all(|byte| byte.is_ascii_digit() || b".-_:TZ".contains(byte))
}

fn stamp_of(text: &[u8]) -> Stamp {
    let leading_digits = text.iter().take_while(|byte| byte.is_ascii_digit()).count();
    match str::from_utf8(text).ok().and_then(|digits| digits.parse().ok()) {
        Some(number) if number <= MAX_NUMBER => Stamp::Number(number),
        _ if is_numeric(text) && leading_digits >= 4 && text.starts_with(b"20") => Stamp::Date,
        _ => Stamp::Other,
    }
}

/// Each number becomes one zero. A number that is part of a word, as in `web1`, stays.
fn without_numbers(name: &[u8]) -> Vec<u8> {
    let mut shape = Vec::new();
    for run in name.chunk_by(|byte, next| byte.is_ascii_digit() == next.is_ascii_digit()) {
        let is_in_word = run.len() < 4 && shape.last().is_some_and(u8::is_ascii_lowercase);
        shape.extend(if begins_with_digit(run) && !is_in_word { b"0" } else { run });
    }
    shape
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_number_or_a_date_makes_a_rotated_file_wherever_loggers_put_it() {
        for (name, expected) in [
            ("d/app.log.1", Relation::Rotated(Stamp::Number(1))),
            ("d/app.log-20260301.gz", Relation::Rotated(Stamp::Date)),
            ("d/app.log.2026-03-01_14.zstd", Relation::Rotated(Stamp::Date)),
            ("d/app.log.01-03-2026", Relation::Rotated(Stamp::Other)),
            ("d/app-12.log", Relation::Likely(Stamp::Number(12))),
            ("d/app.2026-03-01.0.log.gz", Relation::Likely(Stamp::Date)),
            ("d/app-2026-03-01T14-30-00.000-size.log", Relation::Likely(Stamp::Other)),
            ("d/app.log20260301", Relation::Likely(Stamp::Date)),
            ("d/app.log.1.old", Relation::Likely(Stamp::Other)),
            ("d/app.log.01-Mar-2026", Relation::Likely(Stamp::Other)),
            ("d/20260301-app.log", Relation::Likely(Stamp::Date)),
            ("d/app.log.1.gz.tmp", Relation::Related),
            ("d/app.log.lock", Relation::Related),
            ("d/app.log2", Relation::Related),
            ("d/app.log.gz", Relation::Related),
            ("d/app-errors.log", Relation::None),
            ("d/web-app.log", Relation::None),
            ("d/app.log", Relation::None),
            ("e/app.log.1", Relation::None),
        ] {
            assert_eq!(
                relation(Path::new("d/app.log"), Path::new(name), NameKind::Given),
                expected,
                "{name}"
            );
        }
    }

    #[test]
    fn only_a_links_target_is_followed_by_the_next_number() {
        let is_next =
            |log, name, kind| relation(Path::new(log), Path::new(name), kind).is_rotated();
        assert!(is_next("9.log", "10.log", NameKind::LinkTarget));
        assert!(!is_next("9.log", "10.log", NameKind::Given));
        assert!(is_next("web1-20260301.log", "web1-20260302.log", NameKind::LinkTarget));
        assert!(!is_next("web1-20260301.log", "web2-20260301.log", NameKind::LinkTarget));
    }
}
