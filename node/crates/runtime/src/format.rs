//! Numbers and names as they are shown to people.

use std::collections::BTreeMap;
use std::time::Duration;

use bytesize::ByteSize;
use raftlog_proto::limits::FOR_EVER_MS;
use raftlog_proto::v1::{Compression, NodeStatus, Role, TopicSettings};

use crate::disk::flush_micros;

/// "1 record", "2 records".
pub fn counted(count: u64, noun: &str) -> String {
    let plural = if noun.ends_with("ch") { "es" } else { "s" };
    format!("{count} {noun}{}", if count == 1 { "" } else { plural })
}

pub fn millis(micros: u64) -> f64 {
    micros as f64 / 1e3
}

pub(crate) fn seconds(micros: u64) -> f64 {
    micros as f64 / 1e6
}

/// "0.25 ms", "4.2 ms", "310 ms", "2.5 s".
pub fn time(micros: u64) -> String {
    match micros {
        0..1_000 => format!("{:.2} ms", millis(micros)),
        1_000..10_000 => format!("{:.1} ms", millis(micros)),
        10_000..1_000_000 => format!("{:.0} ms", millis(micros)),
        _ => format!("{:.1} s", millis(micros) / 1e3),
    }
}

/// "n1", "n1 and n2", "n1, n2 and n3".
pub fn listed(names: &[impl AsRef<str>]) -> String {
    let names: Vec<&str> = names.iter().map(AsRef::as_ref).collect();
    match names.split_last() {
        Some((last, earlier)) if !earlier.is_empty() => {
            format!("{} and {last}", earlier.join(", "))
        }
        _ => names.concat(),
    }
}

/// The name that `wrong` is most likely a slip for, if any is close.
pub fn nearest<T: AsRef<str>>(wrong: &str, names: impl IntoIterator<Item = T>) -> Option<T> {
    let wrong = wrong.to_lowercase();
    let letters = wrong.chars().count();
    let max_slips = letters.div_ceil(3);
    let distance_if_near = |name: T| {
        let lower = name.as_ref().to_lowercase();
        let is_part = wrong.len() > 2 && lower.contains(&wrong);
        if !is_part && lower.chars().count().abs_diff(letters) > max_slips {
            return None;
        }
        let distance = strsim::osa_distance(&lower, &wrong);
        let is_near = distance <= max_slips && distance < letters;
        (is_part || is_near).then_some((distance, name))
    };
    let near = names.into_iter().filter_map(distance_if_near);
    near.min_by_key(|(distance, _)| *distance).map(|(_, name)| name)
}

/// "kept for 7days, trimmed to no less than 1.0 GiB each".
pub fn retention(settings: &TopicSettings) -> String {
    let time = |millis| humantime::format_duration(Duration::from_millis(millis));
    let age = settings.max_age_ms.filter(|&age| age > 0);
    let size = settings.max_bytes.filter(|&size| size > 0);
    let is_unlimited = (settings.max_age_ms, settings.max_bytes) == (Some(0), Some(0));
    let inherited = |own: Option<u64>, what| {
        (own.is_none() && !settings.node_retention)
            .then(|| format!("within the nodes' {what} limit"))
    };
    let each = if settings.partitions() > 1 { " each" } else { "" };
    let facts = [
        settings.node_retention.then(|| "kept as the nodes' retention says".to_owned()),
        is_unlimited.then(|| "kept for ever".to_owned()),
        age.map(|age| format!("kept for {}", time(age))),
        size.map(|size| format!("trimmed to no less than {}{each}", ByteSize(size))),
        inherited(settings.max_age_ms, "age"),
        inherited(settings.max_bytes, "size"),
        settings
            .keep_tombstones_ms
            .map(|keep| format!("compacted, with tombstones kept for {}", time(keep))),
        settings
            .compact_within_ms
            .map(|within| format!("superseded records gone within {}", time(within))),
        settings.local_age_ms.map(|age| match age {
            FOR_EVER_MS.. => "local while the disks have room".to_owned(),
            _ => format!("local for {}", time(age)),
        }),
    ];
    Vec::from_iter(facts.into_iter().flatten()).join(", ")
}

/// "producer", "lz4". A node that is too old to have the setting packs nothing.
pub fn compression(settings: &TopicSettings) -> String {
    let setting = match settings.compression() {
        Compression::Unspecified => Compression::Producer,
        setting => setting,
    };
    setting.as_str_name().trim_start_matches("COMPRESSION_").to_lowercase()
}

/// One word for a shell.
pub fn quoted(word: &str) -> String {
    let is_plain = |letter: char| letter.is_alphanumeric() || "-_./:=,".contains(letter);
    if !word.is_empty() && word.chars().all(is_plain) {
        word.to_owned()
    } else {
        format!("'{}'", word.replace('\'', r"'\''"))
    }
}

pub fn role(role: Role) -> String {
    role.as_str_name().trim_start_matches("ROLE_").to_lowercase()
}

pub const NODE_COLUMNS: [&str; 9] =
    ["node", "role", "address", "written", "flushed", "committed", "applied", "lag", "flush time"];

/// One row under [`NODE_COLUMNS`].
pub fn node_row(node: &NodeStatus) -> [String; 9] {
    let or_dash = |text: Option<String>| text.unwrap_or_else(|| "-".to_owned());
    let number = |number: Option<u64>| or_dash(number.map(|number| number.to_string()));
    [
        node.name.clone(),
        role(node.role()),
        node.address.clone(),
        number(node.written_index),
        number(node.flushed_index),
        number(node.committed_index),
        number(node.applied_index),
        number(node.lag),
        or_dash(node.disk.as_ref().and_then(flush_micros).map(time)),
    ]
}

pub const STAGE_COLUMNS: [&str; 4] = ["stage", "p50", "p99", "p99.9"];

/// The rows under [`STAGE_COLUMNS`].
pub fn stage_rows(node: &NodeStatus) -> impl Iterator<Item = [String; 4]> {
    node.stages.iter().map(|stage| {
        [stage.name.clone(), time(stage.p50_us), time(stage.p99_us), time(stage.p999_us)]
    })
}

/// "the setting KEY differs: 2s on n2, none on n1 and n3", from each node's name and value. `None` if they agree.
pub fn difference<'a>(
    key: &str,
    values: impl IntoIterator<Item = (&'a str, String)>,
) -> Option<String> {
    let mut names_by_value = BTreeMap::<String, Vec<&str>>::new();
    for (name, value) in values {
        names_by_value.entry(value).or_default().push(name);
    }
    let values =
        names_by_value.iter().map(|(value, names)| format!("{value} on {}", listed(names)));
    let values = Vec::from_iter(values);
    (values.len() > 1).then(|| format!("the setting {key} differs: {}", values.join(", ")))
}

#[cfg(test)]
mod tests {
    use super::*;

    const NAMES: [&str; 4] = ["orders", "orders-1", "app.payments", "t"];

    #[test]
    fn a_slip_finds_its_name() {
        for (wrong, meant) in [
            ("ordres", "orders"),
            ("ORDERS", "orders"),
            ("order", "orders"),
            ("payments", "app.payments"),
        ] {
            assert_eq!(nearest(wrong, NAMES), Some(meant), "{wrong}");
        }
    }

    #[test]
    fn another_word_finds_no_name() {
        for other in ["invoices", "u"] {
            assert_eq!(nearest(other, NAMES), None, "{other}");
        }
    }
}
