//! Groups and subscriptions with their lag, and a subscription's dead letters.

use axum::extract::Query;
use axum::response::Response;
use maud::{Markup, html};
use raftlog_broker::Listing;
use raftlog_broker::types::{Consistency, Details};
use raftlog_proto::Reason;
use raftlog_runtime::error::Error;
use serde::Deserialize;

use crate::http::console::Visit;
use crate::http::console::browse::{Search, browse};
use crate::http::console::layout::{
    Page, Section, command, commands, duration, next_page_link, number, topic_link, url,
};

const ROWS_PER_PAGE: u32 = 200;

#[derive(Deserialize)]
pub struct Paging {
    #[serde(default)]
    after: String,
}

pub async fn groups(visit: Visit, Query(Paging { after }): Query<Paging>) -> Response {
    let only_group = None;
    let listing =
        visit.broker.groups.list_positions(&visit.caller, only_group, &after, ROWS_PER_PAGE).await;
    visit.answer(listing.map(|Listing { items, next_page_token }| {
        let body = html! {
            h1 { "Consumer groups" }
            @if items.is_empty() { p { "There is no group to show." } } @else {
                table class="wide" {
                    tr {
                        th { "group" } th class="text" { "topic" } th { "position" } th { "end offset" } th { "lag" }
                        th title="Deleted before the group had read them" { "missed" }
                    }
                    @for position in &items {
                        tr {
                            td { (position.group) }
                            td class="text" { (topic_link(&position.partition)) }
                            td { (position.offset) }
                            td { (position.end_offset) }
                            td { (number(position.lag)) }
                            (trouble(position.missed))
                        }
                    }
                }
            }
            (next_page_link("/groups", &[], &next_page_token))
            (commands(&[
                ("Read as a group", "raftlog read TOPIC --group GROUP".into()),
                ("Move its position", "raftlog group reset GROUP TOPIC --to earliest".into()),
                ("Delete it", "raftlog group delete GROUP".into()),
            ]))
        };
        Page::new(Section::Groups, "Groups", body)
    }))
}

/// The cell of a count that should be zero.
fn trouble(count: u64) -> Markup {
    html! { td class=[(count > 0).then_some("problem")] { (number(count)) } }
}

fn progress_table(visit: &Visit, subscriptions: &[Details]) -> Markup {
    let now_ms = visit.broker.env().unix_ms();
    let age = |time_ms: i64| duration(now_ms.saturating_sub(time_ms).max(0) as u64 / 1000 * 1000);
    html! {
        table class="wide" {
            tr {
                th { "subscription" } th class="text" { "topic" }
                @for name in ["backlog", "in flight", "retrying", "oldest", "dead letters", "missed"] { th { (name) } }
            }
            @for Details { subscription, figures, oldest_timestamp_ms, .. } in subscriptions {
                tr {
                    td {
                        @let parameters = [("topic", &*subscription.topic), ("name", &*subscription.name)];
                        a href=(url("/subscription", &parameters)) { (subscription.name) }
                        @if figures.is_full { " " span class="problem" { "full" } }
                    }
                    td class="text" { (topic_link(&subscription.topic)) }
                    @for count in [figures.backlog, figures.in_flight, figures.retrying] { td { (number(count)) } }
                    td { (oldest_timestamp_ms.map_or("-".into(), age)) }
                    (trouble(figures.dead_letters))
                    (trouble(figures.missed))
                }
            }
        }
    }
}

pub async fn subscriptions(visit: Visit, Query(Paging { after }): Query<Paging>) -> Response {
    let all_topics = String::new();
    let listing =
        visit.broker.subscriptions.list(&visit.caller, all_topics, &after, ROWS_PER_PAGE).await;
    visit.answer(listing.map(|Listing { items, next_page_token }| {
        let body = html! {
            h1 { "Subscriptions" }
            @if items.is_empty() { p { "There is no subscription to show." } } @else { (progress_table(&visit, &items)) }
            (next_page_link("/subscriptions", &[], &next_page_token))
            (commands(&[
                ("Create one", "raftlog subscription create TOPIC NAME".into()),
                ("Run a worker", "raftlog work TOPIC NAME -- COMMAND".into()),
            ]))
        };
        Page::new(Section::Subscriptions, "Subscriptions", body)
    }))
}

#[derive(Deserialize)]
pub struct Name {
    topic: String,
    name: String,
}

pub async fn subscription(visit: Visit, Query(name): Query<Name>) -> Response {
    visit.answer(render_subscription(&visit, name).await)
}

async fn render_subscription(visit: &Visit, Name { topic, name }: Name) -> Result<Page, Error> {
    let details = visit.broker.subscriptions.describe(&visit.caller, &topic, &name).await?;
    let settings = &details.subscription.settings;
    let dead_letters = match dead_letters(visit, &settings.dead_letter_topic).await {
        Ok(records) => records,
        Err(error) if error.reason() == Reason::TopicNotFound => html! { p { "There are none." } },
        Err(error) => html! { p class="problem" { (error) } },
    };
    let pauses =
        Vec::from_iter(settings.backoff_ms.iter().map(|&pause_ms| duration(pause_ms.into())));
    let body = html! {
        h1 { (name) }
        (progress_table(visit, std::slice::from_ref(&details)))
        dl {
            dt { "Order" } dd { @if settings.ordered_by_key { "by key" } @else { "none" } }
            dt { "Tags" } dd { @if settings.tags.is_empty() { "all" } @else { (settings.tags.join(", ")) } }
            dt { "Lease" } dd { (duration(settings.lease_ms.into())) }
            dt { "Attempts" } dd { (settings.max_attempts) }
            dt { "Pauses" } dd { (pauses.join(", ")) }
        }
        @if !details.stuck_keys.is_empty() {
            h2 { "Keys that hold records up" }
            table class="wide" {
                tr {
                    th { "key" } th { "partition" } th { "offset" } th { "attempts" } th { "waiting" }
                    th class="text" { "last reason" }
                }
                @for stuck in &details.stuck_keys {
                    tr {
                        td { (String::from_utf8_lossy(&stuck.key)) }
                        td { (stuck.partition) }
                        td { (stuck.offset) }
                        td { (stuck.attempts) }
                        td { (number(stuck.waiting)) }
                        td class="text" { (stuck.reason.as_deref().unwrap_or_default()) }
                    }
                }
            }
        }
        h2 { "The newest dead letters in " (topic_link(&settings.dead_letter_topic)) }
        (dead_letters)
        (commands(&[
            ("Try the dead letters again", command("subscription redrive", &[&topic, &name], "")),
            ("Move its position", command("subscription reset", &[&topic, &name], "--to earliest")),
            ("Replace all its settings", command("subscription create", &[&topic, &name], "--max-attempts 5")),
            ("Delete it", command("subscription delete", &[&topic, &name], "")),
        ]))
    };
    Ok(Page::new(Section::Subscriptions, &name, body))
}

async fn dead_letters(visit: &Visit, topic: &str) -> Result<Markup, Error> {
    let partitions =
        visit.broker.topics.partitions(&visit.caller, topic, Consistency::Local).await?;
    let any_tag = "";
    let records = browse(visit, &partitions, &Search::Newest, any_tag).await?.records;
    Ok(html! {
        @if records.is_empty() { p { "There are none." } }
        @for (number, record) in &records {
            (record.render(&partitions[0].name, (partitions.len() > 1).then_some(*number)))
        }
    })
}
