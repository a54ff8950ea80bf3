//! Numbers and names as they are shown to people.

use raftlog_proto::v1::{NodeStatus, Role};

use super::disk::flush_micros;

/// "1 record", "2 records".
pub fn counted(count: u64, noun: &str) -> String {
    let plural = if noun.ends_with("ch") { "es" } else { "s" };
    format!("{count} {noun}{}", if count == 1 { "" } else { plural })
}

pub fn millis(micros: u64) -> f64 {
    micros as f64 / 1e3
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

pub fn role(role: Role) -> String {
    role.as_str_name().trim_start_matches("ROLE_").to_lowercase()
}

pub const NODE_COLUMNS: [&str; 9] =
    ["node", "role", "address", "written", "flushed", "committed", "applied", "lag", "flush time"];

/// One row under [`NODE_COLUMNS`].
pub fn node_row(node: &NodeStatus) -> [String; 9] {
    let or_dash = |text: Option<String>| text.unwrap_or_else(|| "-".to_owned());
    let [written, flushed, committed, applied, lag] = [
        node.written_index,
        node.flushed_index,
        node.committed_index,
        node.applied_index,
        node.lag,
    ]
    .map(|number| or_dash(number.map(|number| number.to_string())));
    let flush = or_dash(node.disk.as_ref().and_then(flush_micros).map(time));
    [
        node.name.clone(),
        role(node.role()),
        node.address.clone(),
        written,
        flushed,
        committed,
        applied,
        lag,
        flush,
    ]
}

pub const STAGE_COLUMNS: [&str; 4] = ["stage", "p50", "p99", "p99.9"];

/// The rows under [`STAGE_COLUMNS`].
pub fn stage_rows(node: &NodeStatus) -> impl Iterator<Item = [String; 4]> {
    node.stages
        .iter()
        .map(|it| [it.name.clone(), time(it.p50_us), time(it.p99_us), time(it.p999_us)])
}
