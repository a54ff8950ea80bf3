//! `raftlog groups`: lists each consumer group's position and lag.

use anyhow::Result;
use clap::Args;
use raftlog_client::{Client, GroupPosition};
use raftlog_runtime::format::counted;
use serde_json::{Value, json};

use crate::output::{print, say, table};

#[derive(Args)]
pub struct Options {
    /// Print JSON
    #[arg(long)]
    json: bool,
}

pub async fn run(client: Client, options: Options) -> Result<()> {
    let positions = client.groups().await?;
    if options.json {
        let as_json = |it: &GroupPosition| {
            let mut fields = json!({ "group": it.group, "topic": it.topic, "offset": it.offset, "end_offset": it.end_offset, "lag": it.lag });
            if missed(it) > 0 {
                fields["missed"] = missed(it).into();
            }
            fields
        };
        return Ok(print(positions.iter().map(as_json).collect::<Value>())?);
    }
    let rows = positions.iter().map(|it| {
        let [offset, end, lag] = [it.offset, it.end_offset, it.lag].map(|it| it.to_string());
        [it.group.clone(), it.topic.clone(), offset, end, lag]
    });
    print(table(["GROUP", "TOPIC", "OFFSET", "END", "LAG"], 2, rows))?;
    for it @ GroupPosition { group, topic, .. } in positions.iter().filter(|it| missed(it) > 0) {
        let records = counted(missed(it), "record");
        say!("warning: retention has deleted {records} that {group} had not read in {topic}");
    }
    Ok(())
}

/// The records that were deleted before the group had read them. The lag counts only retained ones.
fn missed(position: &GroupPosition) -> u64 {
    position.end_offset.saturating_sub(position.offset + position.lag)
}
