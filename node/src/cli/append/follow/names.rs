//! What a file's name says about its relation to a log.

use std::path::Path;

/// Only the first two can be read. The others are known so that they are named, and not overlooked.
const PACKED_EXTENSIONS: [&str; 12] =
    ["gz", "zst", "bz2", "xz", "zip", "lz4", "lzma", "lz", "lzo", "br", "Z", "7z"];
/// A higher number is a date.
const MAX_NUMBER: u32 = 999;

/// The closest comes first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Kinship {
    /// It has the log's own name.
    Live,
    /// A number or a date follows the log's name, as in `app.log.1` or `app.log-20260301.gz`.
    Suffixed(Option<u32>),
    /// A number or a date is inside the name, as in `app-1.log`. It may be another program's log.
    Infixed(Option<u32>),
    /// Its name only begins with the log's, as `app.log.old` does. It is read only if it was begun before.
    Related,
    None,
}

impl Kinship {
    /// Whether rotation gives such names.
    pub fn is_rotated(self) -> bool {
        matches!(self, Self::Suffixed(_) | Self::Infixed(_))
    }

    pub fn number(self) -> Option<u32> {
        match self {
            Self::Suffixed(number) | Self::Infixed(number) => number,
            _ => None,
        }
    }

    /// Orders files of one time, oldest first. logrotate counts down, and most loggers count up.
    pub fn rank(self) -> i64 {
        match self {
            Self::Suffixed(Some(number)) => -i64::from(number),
            _ => self.number().map_or(0, i64::from),
        }
    }
}

pub fn is_packed(path: &Path) -> bool {
    path.extension().is_some_and(|found| PACKED_EXTENSIONS.iter().any(|known| found == *known))
}

/// With `is_link_target`, a link leads to `log`. The next file then often has another number in place
/// of its own, as `1.log` follows `0.log`.
pub fn kinship(log: &Path, path: &Path, is_link_target: bool) -> Kinship {
    if log.parent() != path.parent() || log == path {
        return Kinship::None;
    }
    let unpacked = if is_packed(path) { path.with_extension("") } else { path.to_owned() };
    let (name, own) = (name_of(&unpacked), name_of(log));
    match kinship_of_names(own, name) {
        Kinship::None if is_link_target => {
            let (own, name) = (without_digits(own), without_digits(name));
            let is_alike = own == name || kinship_of_names(&own, &name).is_rotated();
            if is_alike { Kinship::Infixed(None) } else { Kinship::None }
        }
        kinship => kinship,
    }
}

fn kinship_of_names(own: &[u8], name: &[u8]) -> Kinship {
    let (stem, extension) =
        own.split_at(own.iter().rposition(|&byte| byte == b'.').unwrap_or(own.len()));
    let infix = name.strip_prefix(stem).and_then(|rest| rest.strip_suffix(extension));
    if let Some(number) = name.strip_prefix(own).and_then(stamp) {
        Kinship::Suffixed(number)
    } else if let Some(number) = infix.and_then(stamp) {
        Kinship::Infixed(number)
    } else if name.starts_with(own) {
        Kinship::Related
    } else {
        Kinship::None
    }
}

fn name_of(path: &Path) -> &[u8] {
    path.file_name().unwrap_or_default().as_encoded_bytes()
}

/// `Some` for a separator and a number or a date, with the number if it is one.
fn stamp(text: &[u8]) -> Option<Option<u32>> {
    let [b'.' | b'-' | b'_', rest @ ..] = text else { return None };
    let is_stamp = rest.first().is_some_and(u8::is_ascii_digit)
        && rest.iter().all(|byte| byte.is_ascii_digit() || b".-_:TZ".contains(byte));
    let number = str::from_utf8(rest).ok().and_then(|digits| digits.parse().ok());
    is_stamp.then_some(number.filter(|&number| number <= MAX_NUMBER))
}

/// Each run of digits becomes one zero.
fn without_digits(name: &[u8]) -> Vec<u8> {
    let mut shape =
        Vec::from_iter(name.iter().map(|&byte| if byte.is_ascii_digit() { b'0' } else { byte }));
    shape.dedup_by(|a, b| (*a, *b) == (b'0', b'0'));
    shape
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_number_or_a_date_makes_a_rotated_file_wherever_loggers_put_it() {
        for (name, expected) in [
            ("d/app.log.1", Kinship::Suffixed(Some(1))),
            ("d/app.log-20260301.gz", Kinship::Suffixed(None)),
            ("d/app.log.2026-03-01_14.zst", Kinship::Suffixed(None)),
            ("d/app-12.log", Kinship::Infixed(Some(12))),
            ("d/app.2026-03-01.0.log.gz", Kinship::Infixed(None)),
            ("d/app-2026-03-01T14-30-00.000.log", Kinship::Infixed(None)),
            ("d/app.log.lock", Kinship::Related),
            ("d/app.log2", Kinship::Related),
            ("d/app.log.gz", Kinship::Related),
            ("d/app-errors.log", Kinship::None),
            ("d/app.log", Kinship::None),
            ("e/app.log.1", Kinship::None),
        ] {
            assert_eq!(kinship(Path::new("d/app.log"), Path::new(name), false), expected, "{name}");
        }
    }

    #[test]
    fn only_a_links_target_is_followed_by_the_next_number() {
        let next =
            |is_link_target| kinship(Path::new("9.log"), Path::new("10.log"), is_link_target);
        assert_eq!([next(true), next(false)], [Kinship::Infixed(None), Kinship::None]);
    }
}
