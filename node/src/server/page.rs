//! The status page: the verdict, a chart of the stages, and the tables of `raftlog status`.
//!
//! It is rendered here, with no script and no outside asset, and reloads itself. Every name in it
//! goes through [`escaped`].

use std::collections::BTreeMap;

use raftlog_proto::v1::{Second, StatusResponse, Timings};

use crate::metrics::HISTORY_SECONDS;
use crate::types::format::{NODE_COLUMNS, STAGE_COLUMNS, counted, node_row, stage_rows, time};
use crate::types::trace::Stage;

/// The plot's place in the chart.
const LEFT: f64 = 64.0;
const TOP: f64 = 10.0;
const WIDTH: f64 = 900.0;
const HEIGHT: f64 = 200.0;

pub fn render(own_name: &str, status: &StatusResponse) -> String {
    let StatusResponse { cluster_id, term, nodes, verdict, .. } = status;
    let state = verdict.split(':').next().unwrap_or_default();
    let [own_name, cluster_id, verdict, state] =
        [own_name, cluster_id, verdict, state].map(escaped);
    let mut tables = table("Nodes", NODE_COLUMNS, nodes.iter().map(node_row));
    for node in nodes.iter().filter(|node| node.appends > 0) {
        let caption = format!("{} lately on {}", counted(node.appends, "append"), node.name);
        tables += &table(&caption, STAGE_COLUMNS, stage_rows(node));
    }
    let legend =
        Stage::ALL.map(|stage| format!(r#"<span class="{0}">{0}</span>"#, stage.name())).concat();
    let (style, chart) =
        (include_str!("page.css"), chart(nodes.iter().flat_map(|node| &node.history)));
    format!(
        r#"<!doctype html>
<html lang="en">
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="refresh" content="2">
<link rel="icon" href="data:,">
<title>{state} - raftlog</title>
<style>{style}</style>
<header><b>raftlog</b> cluster {cluster_id}, term {term}, as {own_name} sees it</header>
<h1 class="{state}">{verdict}</h1>
<h2>Where an append's time went, averaged over each second</h2>
<div class="legend">{legend}</div>
{chart}
<main>{tables}</main>
"#
    )
}

fn escaped(text: &str) -> String {
    let entities = [('&', "&amp;"), ('<', "&lt;"), ('>', "&gt;"), ('"', "&quot;"), ('\'', "&#39;")];
    entities.iter().fold(text.to_owned(), |text, (letter, entity)| text.replace(*letter, entity))
}

fn table<const N: usize>(
    caption: &str,
    header: [&str; N],
    rows: impl Iterator<Item = [String; N]>,
) -> String {
    let row = |tag, cells: [&str; N]| {
        format!(
            "<tr>{}</tr>",
            cells.map(|cell| format!("<{tag}>{}</{tag}>", escaped(cell))).concat()
        )
    };
    let rows: String = rows.map(|cells| row("td", cells.each_ref().map(String::as_str))).collect();
    format!("<table><caption>{}</caption>{}{rows}</table>", escaped(caption), row("th", header))
}

/// One stacked bar for each second, over as many minutes as have seen appends.
fn chart<'a>(history: impl Iterator<Item = &'a Second>) -> String {
    // In the second of a failover two nodes have a point, and the slower one tells more.
    let mut points: Vec<(u32, Timings)> =
        history.filter_map(|it| Some((it.seconds_ago, it.mean?))).collect();
    points.sort_by_key(|(_, mean)| Stage::total_micros(mean));
    let top_us = round_up(points.last().map_or(1000, |(_, mean)| Stage::total_micros(mean)));
    let points = BTreeMap::from_iter(points);
    let oldest = points.last_key_value().map_or(0, |(&ago, _)| u64::from(ago));
    let span = (oldest + 1).next_multiple_of(60).min(HISTORY_SECONDS);

    let (step, bottom) = (WIDTH / span as f64, TOP + HEIGHT);
    let mut svg = String::new();
    for half in 0..=2 {
        let (y, label) = (
            bottom - HEIGHT * half as f64 / 2.0,
            if half == 0 { "0".to_owned() } else { time(top_us * half / 2) },
        );
        svg += &format!(r#"<line x1="{LEFT}" x2="{}" y1="{y}" y2="{y}"/>"#, LEFT + WIDTH);
        svg += &format!(
            r#"<text x="{}" y="{}" text-anchor="end">{label}</text>"#,
            LEFT - 8.0,
            y + 4.0
        );
    }
    for ago in (0..=span).step_by(if span == 60 { 15 } else { 60 }) {
        let label = if ago == 0 { "now".to_owned() } else { format!("{ago} s ago") };
        let (x, y) = (LEFT + WIDTH - step * ago as f64, bottom + 18.0);
        svg += &format!(r#"<text x="{x}" y="{y}" text-anchor="middle">{label}</text>"#);
    }
    let height = |stage: &Stage, mean| HEIGHT * stage.micros(mean) as f64 / top_us as f64;
    for stage in Stage::ALL {
        let bars = points.iter().map(|(&ago, mean)| {
            let below: f64 =
                Stage::ALL[..stage as usize].iter().map(|lower| height(lower, mean)).sum();
            let (x, width) = (LEFT + WIDTH - step * f64::from(ago + 1), step * 0.85);
            format!(
                "M{x:.1} {:.1}h{width:.1}v-{:.1}h-{width:.1}z",
                bottom - below,
                height(&stage, mean)
            )
        });
        svg += &format!(r#"<path class="{}" d="{}"/>"#, stage.name(), bars.collect::<String>());
    }
    let label = "The mean time of each stage, second by second";
    format!(r#"<svg viewBox="0 0 980 236" role="img" aria-label="{label}">{svg}</svg>"#)
}

/// The next of 1, 2, 4, 6, 10, 20 and so on, whose halves are round too.
fn round_up(micros: u64) -> u64 {
    let magnitude = 10_u64.pow(micros.max(100).ilog10());
    [1, 2, 4, 6, 10]
        .map(|step| step * magnitude)
        .into_iter()
        .find(|&top| top >= micros)
        .unwrap_or(micros)
}
