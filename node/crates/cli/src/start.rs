//! The flags that say where in a topic a reader is to start.

use clap::Args;
use raftlog_client::Start;

// The flags of `group reset` and `subscription reset`. A doc comment here could reach their help.
#[derive(Args)]
pub struct ResetTarget {
    #[command(flatten)]
    place: Place,
    /// Only this partition. Required with an offset, if the topic has more than one
    #[arg(long, value_name = "P")]
    pub partition: Option<u32>,
}

#[derive(Args)]
#[group(required = true, multiple = false)]
struct Place {
    /// An offset, earliest or latest
    #[arg(long, value_name = "OFFSET", value_parser = place)]
    to: Option<Start>,
    /// The first record of this time or later: 2026-03-01T14:30:00Z, 2026-03-01 (UTC), or 15m ago
    #[arg(long, value_name = "TIME", value_parser = since)]
    since: Option<i64>,
}

impl ResetTarget {
    pub fn start(&self) -> Start {
        let Place { to, since } = self.place;
        to.or(since.map(Start::TimestampMs)).unwrap_or(Start::Oldest)
    }
}

fn place(text: &str) -> Result<Start, &'static str> {
    match text.trim().to_lowercase().as_str() {
        "earliest" => Ok(Start::Oldest),
        "latest" => Ok(Start::Last(0)),
        offset => {
            offset.parse().map(Start::Offset).map_err(|_| "write an offset, earliest or latest")
        }
    }
}

/// The value of a flag that takes a time, in milliseconds since the Unix epoch.
pub fn since(text: &str) -> Result<i64, String> {
    raftlog_runtime::since::parse(text, jiff::Timestamp::now().as_millisecond())
}
