//! What happened and when: the faults, and every line that a node logged.

use std::cell::Cell;
use std::fmt::{self, Write};

use parking_lot::Mutex;
use tracing::field::Field;
use tracing::{Event, Level, Subscriber};
use tracing_subscriber::Layer;
use tracing_subscriber::filter::Targets;
use tracing_subscriber::layer::{Context, SubscriberExt};
use tracing_subscriber::util::SubscriberInitExt;

use super::clock;

/// Another thread prints it if the simulation hangs.
static TIMELINE: Mutex<String> = Mutex::new(String::new());

thread_local! {
    /// The machine whose turn it is.
    static SPEAKER: Cell<Option<usize>> = const { Cell::new(None) };
}

/// The name of the node on a machine.
pub fn name(host: usize) -> String {
    format!("n{}", host + 1)
}

pub fn names(hosts: &[usize]) -> String {
    Vec::from_iter(hosts.iter().copied().map(name)).join(",")
}

pub fn enter(host: Option<usize>) {
    SPEAKER.set(host);
}

/// From now on, what the nodes log goes to the timeline.
pub fn listen() {
    let ours = Targets::new().with_target("raftlog", Level::DEBUG);
    // Every pass of the scrub would leave a line.
    let ours = ours.with_target("raftlog_core::log::segment", Level::INFO);
    tracing_subscriber::registry().with(Listener).with(ours).init();
}

pub fn note(text: impl fmt::Display) {
    let speaker = SPEAKER.get().map_or("==".to_owned(), name);
    writeln!(TIMELINE.lock(), "{:9.4} {speaker} {text}", clock::now().as_secs_f64()).unwrap();
}

pub fn text() -> String {
    TIMELINE.lock().clone()
}

struct Listener;

impl<S: Subscriber> Layer<S> for Listener {
    fn on_event(&self, event: &Event<'_>, _: Context<'_, S>) {
        let mut line = String::new();
        event.record(&mut |field: &Field, value: &dyn fmt::Debug| match field.name() {
            "message" => write!(line, "{value:?}").unwrap(),
            name => write!(line, " {name}={value:?}").unwrap(),
        });
        note(line);
    }
}
