//! The front page: the verdict, a chart of the stages, and the tables of `raftlog status`.

use std::collections::BTreeMap;

use axum::response::Response;
use maud::{Markup, html};
use raftlog_proto::v1::{Second, StatusResponse, Timings};
use raftlog_runtime::archive::archive_sizes;
use raftlog_runtime::format::{NODE_COLUMNS, STAGE_COLUMNS, counted, node_row, stage_rows, time};
use raftlog_runtime::metrics::HISTORY_SECONDS;
use raftlog_runtime::stage::Stage;

use crate::http::console::Visit;
use crate::http::console::layout::{Page, Section};

/// The plot's place in the chart.
const LEFT: f64 = 64.0;
const TOP: f64 = 10.0;
const WIDTH: f64 = 900.0;
const HEIGHT: f64 = 200.0;
const RIGHT: f64 = LEFT + WIDTH;
const BOTTOM: f64 = TOP + HEIGHT;

/// The front page needs no token.
pub async fn front_page(visit: Visit) -> Response {
    let with_history = true;
    let status = visit.broker.status.public_report(with_history).await;
    visit.answer(Ok(render(&status)))
}

fn render(status: &StatusResponse) -> Page {
    let StatusResponse { cluster_id, term, nodes, verdict, .. } = status;
    let first_word = verdict.split(':').next().unwrap_or_default();
    let body = html! {
        h1 class=(first_word) { (verdict) }
        h2 { "Where an append's time went, averaged over each second" }
        div class="legend" {
            @for stage in Stage::ALL { span class=(stage.name()) { (stage.name()) } }
        }
        (Chart::of(nodes.iter().flat_map(|node| &node.history)).render())
        div class="beside" {
            @let caption = format!("The nodes of cluster {cluster_id}, in term {term}");
            (table(&caption, NODE_COLUMNS, nodes.iter().map(node_row)))
            @for node in nodes.iter().filter(|node| node.appends > 0) {
                @let caption = format!("{} lately on {}", counted(node.appends, "append"), node.name);
                (table(&caption, STAGE_COLUMNS, stage_rows(node)))
            }
        }
        @if let Some(sizes) = archive_sizes(nodes) { p { "The archive takes " (sizes) "." } }
    };
    Page { reloads: true, ..Page::new(Section::Status, first_word, body) }
}

fn table<const N: usize>(
    caption: &str,
    header: [&str; N],
    rows: impl Iterator<Item = [String; N]>,
) -> Markup {
    html! {
        table {
            caption { (caption) }
            tr { @for name in header { th { (name) } } }
            @for row in rows { tr { @for cell in row { td { (cell) } } } }
        }
    }
}

/// One stacked bar for each second, over as many minutes as have seen appends.
struct Chart {
    /// The mean timings of each second, by how many seconds ago that was.
    means: BTreeMap<u32, Timings>,
    span_seconds: u64,
    top_us: u64,
}

impl Chart {
    fn of<'a>(history: impl Iterator<Item = &'a Second>) -> Self {
        let mut points: Vec<(u32, Timings)> =
            history.filter_map(|second| Some((second.seconds_ago, second.mean?))).collect();
        // In the second of a failover two nodes have a point. The slower point tells more, and wins.
        points.sort_by_key(|(_, mean)| Stage::total_micros(mean));
        let top_us = round_up(points.last().map_or(1000, |(_, mean)| Stage::total_micros(mean)));
        let means = BTreeMap::from_iter(points);
        let oldest = means.last_key_value().map_or(0, |(&ago, _)| u64::from(ago));
        Self { means, span_seconds: (oldest + 1).next_multiple_of(60).min(HISTORY_SECONDS), top_us }
    }

    fn render(&self) -> Markup {
        let seconds_between_labels = if self.span_seconds == 60 { 15 } else { 60 };
        html! {
            svg viewBox="0 0 980 236" role="img" aria-label="The mean time of each stage, second by second" {
                @for micros in [0, self.top_us / 2, self.top_us] {
                    @let y = BOTTOM - self.height(micros);
                    line x1=(LEFT) x2=(RIGHT) y1=(y) y2=(y) {}
                    text x=(LEFT - 8.0) y=(y + 4.0) text-anchor="end" {
                        @if micros == 0 { "0" } @else { (time(micros)) }
                    }
                }
                @for ago in (0..=self.span_seconds).step_by(seconds_between_labels) {
                    text x=(RIGHT - self.width(ago)) y=(BOTTOM + 18.0) text-anchor="middle" {
                        @if ago == 0 { "now" } @else { (ago) " s ago" }
                    }
                }
                @for stage in Stage::ALL { path class=(stage.name()) d=(self.bars(stage)) {} }
            }
        }
    }

    /// The outline of one stage's part of every bar.
    fn bars(&self, stage: Stage) -> String {
        let width = self.width(1) * 0.85;
        let bar = |(&ago, mean): (&u32, &Timings)| {
            let below_us =
                Stage::ALL[..stage as usize].iter().map(|lower| lower.micros(mean)).sum();
            let x = RIGHT - self.width(u64::from(ago) + 1);
            let y = BOTTOM - self.height(below_us);
            let height = self.height(stage.micros(mean));
            format!("M{x:.1} {y:.1}h{width:.1}v-{height:.1}h-{width:.1}z")
        };
        self.means.iter().map(bar).collect()
    }

    fn width(&self, seconds: u64) -> f64 {
        WIDTH * seconds as f64 / self.span_seconds as f64
    }

    fn height(&self, micros: u64) -> f64 {
        HEIGHT * micros as f64 / self.top_us as f64
    }
}

/// The next of 1, 2, 4, 6, 10, 20 and so on, whose halves are round too.
fn round_up(micros: u64) -> u64 {
    let magnitude = 10_u64.pow(micros.max(100).ilog10());
    let tops = [1, 2, 4, 6, 10].map(|step| step * magnitude);
    tops.into_iter().find(|&top| top >= micros).unwrap_or(micros)
}
