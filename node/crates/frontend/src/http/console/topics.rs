//! The list of topics, and one topic with its records.

use axum::extract::{Path, Query};
use axum::http::StatusCode;
use axum::response::Response;
use bytesize::ByteSize;
use maud::{Markup, html};
use raftlog_broker::types::Partition;
use raftlog_broker::{Figures, Overview, Start};
use raftlog_core::Offset;
use raftlog_proto::Failure;
use raftlog_runtime::error::Error;
use raftlog_runtime::format::{compression, counted, nearest, quoted, retention};
use raftlog_runtime::since;
use serde::Deserialize;

use crate::http::console::browse::{Found, RECORDS_PER_PAGE, Search, browse};
use crate::http::console::layout::{
    Page, Section, command, commands, next_page_link, number, topic_link, topic_url, url,
};
use crate::http::console::{Visit, status_of};

const TOPICS_PER_PAGE: usize = 100;

#[derive(Default, Deserialize)]
#[serde(default)]
pub struct ListFilter {
    contains: String,
    after: String,
}

pub async fn list(visit: Visit, Query(filter): Query<ListFilter>) -> Response {
    visit.answer(render_list(&visit, filter).await)
}

async fn render_list(
    visit: &Visit,
    ListFilter { contains, after }: ListFilter,
) -> Result<Page, Error> {
    let metadata = visit.broker.topics.metadata(&visit.caller).await?;
    let part = contains.trim().to_lowercase();
    let select = move || {
        let later = metadata
            .topics()
            .filter(|topic| *topic.name > *after && topic.name.to_lowercase().contains(&part));
        (Vec::from_iter(later.take(TOPICS_PER_PAGE + 1).cloned()), metadata)
    };
    let (mut topics, metadata) = visit.broker.budgets().work.spawn_listing(select).await;
    let has_more = topics.len() > TOPICS_PER_PAGE;
    topics.truncate(TOPICS_PER_PAGE);
    let totals = visit.broker.topics.totals(&metadata, topics.clone()).await?;
    let rows = totals.iter().map(figures);
    let body = html! {
        h1 { "Topics" }
        form class="filter" action="/topics" {
            label { "Name contains" input name="contains" value=(contains); }
            button { "Filter" }
        }
        @if topics.is_empty() { p { "There is no topic to show." } } @else {
            table class="wide" {
                tr { th { "topic" } th { "partitions" } (figure_names()) th class="text" { "settings" } }
                @for (topic, figures) in topics.iter().zip(rows) {
                    tr {
                        td { (topic_link(&topic.name)) }
                        td { (topic.settings.partitions) }
                        (figures)
                        td class="text" { (retention(&topic.settings.into())) }
                    }
                }
            }
        }
        @if let Some(last) = topics.last().filter(|_| has_more) {
            (next_page_link("/topics", &[("contains", &contains)], &last.name))
        }
        (commands(&[
            ("Append, and create the topic", "echo hello | raftlog append NAME".into()),
            ("Create one with settings", "raftlog topic create NAME --partitions 4 --max-age 7d".into()),
        ]))
    };
    Ok(Page::new(Section::Topics, "Topics", body))
}

fn figure_names() -> Markup {
    html! { th { "records" } th { "size" } th title="Over the last minute" { "records/s" } }
}

/// The cells under [`figure_names`].
fn figures(figures: &Figures) -> Markup {
    html! {
        td { @if figures.are_records_estimated { "about " } (number(figures.amount.records)) }
        td { @if figures.are_bytes_estimated { "about " } (ByteSize(figures.amount.bytes)) }
        td { (format!("{:.1}", figures.records_per_second)) }
    }
}

/// The fields of a topic's form. A field that is left empty does not count.
#[derive(Default, Deserialize)]
#[serde(default)]
pub struct RecordFilter {
    name: String,
    partition: String,
    /// With a key, the offset below which to search.
    offset: String,
    since: String,
    key: String,
    tag: String,
    live: Option<String>,
}

fn whole_number<T: std::str::FromStr>(field: &str, text: &str) -> Result<Option<T>, Failure> {
    let text = Some(text.trim()).filter(|text| !text.is_empty());
    text.map(str::parse).transpose().map_err(|_| Failure::invalid(field, "must be a whole number"))
}

impl RecordFilter {
    /// The partition that the form names, or else all of them.
    fn select<'a>(&self, all: &'a [Partition]) -> Result<&'a [Partition], Failure> {
        let Some(number) = whole_number::<usize>("partition", &self.partition)? else {
            if all.len() > 1 && !self.offset.trim().is_empty() {
                return Err(Failure::invalid("partition", "is needed with an offset"));
            }
            return Ok(all);
        };
        let partition = all.get(number).map(std::slice::from_ref);
        partition
            .ok_or_else(|| Failure::invalid("partition", format!("must be below {}", all.len())))
    }

    fn search(&self, now_ms: i64) -> Result<Search, Failure> {
        let offset = whole_number("offset", &self.offset)?.map(Offset);
        let since = Some(self.since.trim()).filter(|text| !text.is_empty());
        let since = since.map(|text| since::parse(text, now_ms)).transpose();
        let since =
            since.map_err(|problem| Failure::invalid("since", format!("is no time: {problem}")))?;
        Ok(match (offset, since) {
            (_, Some(_)) if offset.is_some() || !self.key.is_empty() => {
                return Err(Failure::invalid("since", "cannot go with an offset or a key"));
            }
            (before, _) if !self.key.is_empty() => Search::Key { key: self.key.clone(), before },
            (Some(offset), _) => Search::From(Start::Offset(offset)),
            (_, Some(time_ms)) => Search::From(Start::TimestampMs(time_ms)),
            _ if self.tag.is_empty() || self.live.is_some() => Search::Newest,
            _ => Search::From(Start::Earliest),
        })
    }

    /// The same partition, key and tag, at another place.
    fn link(&self, place: &[(&str, &str)]) -> String {
        let kept = [("partition", &*self.partition), ("key", &*self.key), ("tag", &*self.tag)];
        url(&url(&topic_url(&self.name), &kept), place)
    }
}

pub async fn by_path(
    visit: Visit,
    Path(name): Path<String>,
    Query(filter): Query<RecordFilter>,
) -> Response {
    by_query(visit, Query(RecordFilter { name, ..filter })).await
}

pub async fn by_query(visit: Visit, Query(filter): Query<RecordFilter>) -> Response {
    visit.answer(render_topic(&visit, filter).await)
}

async fn render_topic(visit: &Visit, mut filter: RecordFilter) -> Result<Page, Error> {
    let metadata = visit.broker.topics.metadata(&visit.caller).await?;
    let overviews = match visit.broker.topics.overview(&metadata, &filter.name).await {
        Err(Error::TopicNotFound(name)) => {
            let page =
                move || missing(&name, nearest(&name, metadata.topics().map(|topic| &*topic.name)));
            return Ok(visit.broker.budgets().work.spawn_listing(page).await);
        }
        overviews => overviews?,
    };
    let partitions = Vec::from_iter(overviews.iter().map(|overview| overview.partition.clone()));
    // A link to `orders#3` opens the page of `orders`, with partition 3 picked.
    if let Some(named) = partitions[1..].iter().find(|partition| *partition.name == filter.name) {
        filter.partition = named.number.to_string();
    }
    let name = &*partitions[0].name;
    filter.name = name.to_owned();
    // The settings are worth showing even to a token that may not read the records.
    let (status, records) = match render_records(visit, &partitions, &filter).await {
        Ok(records) => (StatusCode::OK, records),
        Err(error) => (status_of(&error), html! { p class="problem" { (error) } }),
    };
    let key = if filter.key.is_empty() { "KEY".into() } else { quoted(&filter.key) };
    let truncation =
        if partitions.len() > 1 { "--partition P --before OFFSET" } else { "--before OFFSET" };
    let body = html! {
        h1 { (name) }
        p { (counted(partitions.len() as u64, "partition")) ", " (retention(&partitions[0].topic.settings.into())) ", compression: " (compression(&partitions[0].topic.settings.into())) }
        div class="scrolls" { table {
            tr { th { "partition" } (figure_names()) th { "first offset" } th { "end offset" } th title="On each node's disk" { "local" } th { "in the bucket" } }
            @for overview @ Overview { partition, .. } in &overviews {
                tr {
                    td { a href=(url(&topic_url(name), &[("partition", &partition.number.to_string())])) { (partition.number) } }
                    (figures(&overview.figures))
                    td { (partition.first) }
                    td { (partition.end) }
                    td { @if overview.figures.are_bytes_estimated { "about " } (ByteSize(overview.stored.local_bytes)) }
                    td { (ByteSize(overview.stored.bucket_bytes)) }
                }
            }
        } }
        (form(&filter, partitions.len()))
        (records)
        (commands(&[
            ("Read it", command("read", &[name], "--follow")),
            ("Change its settings", command("topic update", &[name], "--max-age 7d")),
            ("Delete old records", command("topic truncate", &[name], truncation)),
            ("Erase a key", command("topic erase", &[name], &format!("--key={key}"))),
            ("Delete it", command("topic delete", &[name], "")),
        ]))
    };
    Ok(Page { status, reloads: filter.live.is_some(), ..Page::new(Section::Topics, name, body) })
}

fn missing(name: &str, meant: Option<&str>) -> Page {
    let body = html! {
        h1 { "There is no topic " (name) }
        @if let Some(meant) = meant { p { "Did you mean " (topic_link(meant)) "?" } }
        (commands(&[("Create it", command("topic create", &[name], ""))]))
    };
    Page { status: StatusCode::NOT_FOUND, ..Page::new(Section::Topics, name, body) }
}

fn form(filter: &RecordFilter, partitions: usize) -> Markup {
    let path = topic_url(&filter.name);
    html! {
        // Each reload would empty what is being typed.
        @if filter.live.is_some() {
            p class="filter" { b class="live" { "Live" } a href=(filter.link(&[])) { "Stop" } }
        } @else {
            form class="filter" action=(path) {
                @if path.contains('?') { input type="hidden" name="name" value=(filter.name); }
                @if partitions > 1 {
                    label { "Partition" input name="partition" size="4" placeholder="all" value=(filter.partition); }
                }
                label { "Offset" input name="offset" size="8" value=(filter.offset); }
                label { "Since" input name="since" size="20" placeholder="15m, or 2026-03-01" value=(filter.since); }
                label { "Key" input name="key" size="16" value=(filter.key); }
                label { "Tag" input name="tag" size="10" value=(filter.tag); }
                button { "Show" }
                a href=(filter.link(&[("live", "on")])) { "Live tail" }
            }
        }
    }
}

async fn render_records(
    visit: &Visit,
    all: &[Partition],
    filter: &RecordFilter,
) -> Result<Markup, Error> {
    let partitions = filter.select(all)?;
    let search = filter.search(visit.broker.env().unix_ms())?;
    let Found { records, next, is_out_of_time } =
        browse(visit, partitions, &search, &filter.tag).await?;
    let heading = match search {
        Search::Newest => "Records, newest first",
        Search::From(_) => "Records, oldest first",
        Search::Key { .. } => "Records of the key, newest first",
    };
    let from = |offset: Offset| filter.link(&[("offset", &offset.to_string())]);
    let lowest = records.iter().map(|(_, record)| record.offset).min();
    let is_unfiltered = filter.key.is_empty() && filter.tag.is_empty();
    Ok(html! {
        h2 { (heading) }
        @if is_out_of_time {
            p class="problem" { "The search took too long, and stopped early. Narrow it to a partition, an offset or a time." }
        } @else if records.is_empty() { p { "There are none." } }
        @for (number, record) in &records { (record.render(&filter.name, (all.len() > 1).then_some(*number))) }
        p class="filter" {
            @if let [only] = partitions {
                @if let Some(lowest) = lowest.filter(|&lowest| lowest > only.first && is_unfiltered) {
                    a href=(from(Offset(lowest.0.saturating_sub(RECORDS_PER_PAGE as u64)))) { "Earlier records" }
                }
                @if let Some(next) = next { a href=(from(next)) { "More records" } }
            } @else if records.len() == RECORDS_PER_PAGE {
                "Pick a partition to page through its records."
            }
        }
    })
}
