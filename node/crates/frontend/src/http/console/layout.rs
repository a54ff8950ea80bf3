//! What all pages share: their frame, links, numbers, and the commands that they show.

use std::time::Duration;

use axum::http::StatusCode;
use maud::{DOCTYPE, Markup, PreEscaped, html};
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};
use raftlog_runtime::format::quoted;

const ESCAPED_IN_URL: &AsciiSet = &NON_ALPHANUMERIC.remove(b'-').remove(b'.').remove(b'_');

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Section {
    None,
    Status,
    Topics,
    Groups,
    Subscriptions,
}

const NAVIGATION: [(Section, &str, &str); 4] = [
    (Section::Status, "/", "Status"),
    (Section::Topics, "/topics", "Topics"),
    (Section::Groups, "/groups", "Groups"),
    (Section::Subscriptions, "/subscriptions", "Subscriptions"),
];

pub struct Page {
    pub section: Section,
    pub title: String,
    pub body: Markup,
    pub status: StatusCode,
    /// The browser loads the page again every two seconds.
    pub reloads: bool,
}

impl Page {
    pub fn new(section: Section, title: &str, body: Markup) -> Self {
        Self { section, title: title.to_owned(), body, status: StatusCode::OK, reloads: false }
    }

    pub fn render(&self, node_name: &str, token_name: Option<&str>) -> String {
        let document = html! {
            (DOCTYPE)
            html lang="en" {
                meta charset="utf-8";
                meta name="viewport" content="width=device-width, initial-scale=1";
                @if self.reloads { meta http-equiv="refresh" content="2"; }
                link rel="icon" href="data:,";
                title { (self.title) " - raftlog" }
                style { (PreEscaped(include_str!("style.css"))) }
                header {
                    b { "raftlog" }
                    nav {
                        @for (section, path, label) in NAVIGATION {
                            a href=(path) aria-current=[(section == self.section).then_some("page")] { (label) }
                        }
                    }
                    span { "as " (node_name) " sees it" }
                    @if let Some(name) = token_name {
                        form method="post" action="/sign-out" { button { "Sign out " (name) } }
                    }
                }
                main { (self.body) }
            }
        };
        document.into_string()
    }
}

/// Parameters with no value are left out.
pub fn url(path: &str, parameters: &[(&str, &str)]) -> String {
    let mut url = path.to_owned();
    for (name, value) in parameters.iter().filter(|(_, value)| !value.is_empty()) {
        let separator = if url.contains('?') { '&' } else { '?' };
        url += &format!("{separator}{name}={}", utf8_percent_encode(value, ESCAPED_IN_URL));
    }
    url
}

pub fn topic_url(name: &str) -> String {
    match name {
        // A browser would resolve these in a path, however they are escaped.
        "." | ".." => url("/topic", &[("name", name)]),
        _ => format!("/topics/{}", utf8_percent_encode(name, ESCAPED_IN_URL)),
    }
}

pub fn topic_link(name: &str) -> Markup {
    html! { a href=(topic_url(name)) { (name) } }
}

pub fn next_page_link(path: &str, parameters: &[(&str, &str)], after: &str) -> Markup {
    html! {
        @if !after.is_empty() {
            p { a href=(url(&url(path, parameters), &[("after", after)])) { "Next page" } }
        }
    }
}

/// "1,234,567".
pub fn number(number: u64) -> String {
    let digits = number.to_string();
    let groups = digits.as_bytes().rchunks(3).rev().map(String::from_utf8_lossy);
    Vec::from_iter(groups).join(",")
}

pub fn duration(millis: u64) -> String {
    humantime::format_duration(Duration::from_millis(millis)).to_string()
}

/// A command line that can be pasted into a shell, whatever the names in it.
pub fn command(verb: &str, names: &[&str], flags: &str) -> String {
    let quoted = names.iter().map(|name| quoted(name));
    let quoted = Vec::from_iter(quoted).join(" ");
    let words = if names.iter().any(|name| name.starts_with('-')) {
        vec!["raftlog", verb, flags, "--", &quoted]
    } else {
        vec!["raftlog", verb, &quoted, flags]
    };
    Vec::from_iter(words.into_iter().filter(|word| !word.is_empty())).join(" ")
}

/// How to do what the console does not.
pub fn commands(purposes: &[(&str, String)]) -> Markup {
    html! {
        h2 { "From the command line" }
        dl class="commands" {
            @for (purpose, command) in purposes { dt { (purpose) } dd { code { (command) } } }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const NAME: &str = "a'; $(b) ?c/#";

    #[test]
    fn a_name_stays_one_word_of_a_command() {
        assert_eq!(
            command("topic delete", &[NAME], "--yes"),
            r"raftlog topic delete 'a'\''; $(b) ?c/#' --yes"
        );
        assert_eq!(command("read", &["-x"], "--follow"), "raftlog read --follow -- -x");
    }

    #[test]
    fn a_name_stays_one_part_of_a_link() {
        assert_eq!(topic_url(NAME), "/topics/a%27%3B%20%24%28b%29%20%3Fc%2F%23");
        assert_eq!(
            url(&topic_url(".."), &[("key", "a&b"), ("tag", "")]),
            "/topic?name=..&key=a%26b"
        );
    }
}
