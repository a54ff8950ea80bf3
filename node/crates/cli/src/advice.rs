//! What to do after an error, and which name may have been meant.

use std::time::Duration;

use clap::ArgMatches;
use raftlog_client::{Client, Error, Reason};
use raftlog_runtime::format::nearest;

use crate::output::say;

/// A suggestion is not worth a long wait.
const LOOKUP_TIMEOUT: Duration = Duration::from_secs(2);

/// The next step after an error that comes with no advice of its own.
pub fn next_step(error: &anyhow::Error) -> &'static str {
    let cause = error.downcast_ref().map(|error| match error {
        Error::TimedOut { last, .. } => last,
        other => other,
    });
    match cause {
        Some(Error::Transport { code: tonic::Code::DeadlineExceeded, .. }) => {
            ". It may be frozen, or waiting for a leader: see `raftlog status`"
        }
        Some(Error::Transport { .. }) => {
            ". Is a node's client port there? Check --endpoints, or start one with `raftlog dev`"
        }
        Some(Error::Handshake { .. }) => {
            ". Give --ca if, and only if, the node has TLS. Check that --ca is the authority of its \
             certificate, that the certificate names this host, and that this is its client port"
        }
        Some(error) => error.reason().map_or("", after_refusal),
        None => "",
    }
}

fn after_refusal(reason: Reason) -> &'static str {
    match reason {
        Reason::Unauthenticated => ". It comes from --token-file, or else RAFTLOG_TOKEN",
        Reason::PermissionDenied => {
            ". Use another token, or add the right to the nodes' auth.tokens"
        }
        Reason::PageCacheTimeout
        | Reason::FlushTimeout
        | Reason::QuorumTimeout
        | Reason::ApplyTimeout
        | Reason::LeaderChanged => ". `raftlog status` names the node that is slow or down",
        Reason::DataDamaged | Reason::StorageFailed => {
            ". Try another node with --endpoints, and see `raftlog status` and the node's log"
        }
        Reason::OffsetOutOfRange => ". `raftlog topic describe` shows each partition's offsets",
        Reason::OffsetMismatch => ". Read what has been appended since, and decide again",
        Reason::SequenceMismatch | Reason::SequenceTooOld => {
            ". Let only one load at a time use a --producer"
        }
        Reason::TopicExists => ". Pick another name, or change it with `raftlog topic update`",
        Reason::TopicChanged => ". Look at it again, and repeat the command",
        Reason::LimitReached => ". Delete some that are no longer needed",
        Reason::TooLarge => ". Make it smaller, or split it",
        _ => "",
    }
}

/// The name that the command was probably meant for, if it failed for a name that does not exist.
pub async fn meant_name(
    client: Client,
    arguments: &ArgMatches,
    error: &anyhow::Error,
) -> Option<String> {
    let mut arguments = arguments;
    while let Some((_, of_subcommand)) = arguments.subcommand() {
        arguments = of_subcommand;
    }
    let given = |id| arguments.try_get_one::<String>(id).ok().flatten();
    let client = client.with_timeout(LOOKUP_TIMEOUT);
    let topic = given("topic").or(given("name"));
    let other_than =
        |wrong: &str, names: Vec<String>| nearest(wrong, names).filter(|name| name != wrong);
    match error.downcast_ref::<Error>()?.reason()? {
        Reason::TopicNotFound => meant_topic(&client, topic?).await,
        Reason::SubscriptionNotFound => {
            if let Some(topic) = meant_topic(&client, topic?).await {
                return Some(topic);
            }
            let subscriptions = client.subscriptions(topic.map(String::as_str)).await.ok()?;
            let names =
                subscriptions.into_iter().filter_map(|details| Some(details.settings?.name));
            other_than(given("subscription")?, names.collect())
        }
        Reason::GroupNotFound => {
            let wrong = given("group")?;
            let positions = client.groups().await.ok()?;
            other_than(wrong, positions.into_iter().map(|position| position.group).collect())
        }
        Reason::MemberNotFound => {
            let wrong = given("name")?;
            let members = client.members().await.ok()?;
            other_than(wrong, members.into_iter().map(|member| member.name).collect())
        }
        _ => None,
    }
}

async fn meant_topic(client: &Client, wrong: &str) -> Option<String> {
    let names = Vec::from_iter(client.topics().await.ok()?.into_iter().map(|topic| topic.name));
    nearest(wrong, &names).filter(|_| names.iter().all(|name| name != wrong)).cloned()
}

/// Says so if the topic does not exist, since a typo would look like a quiet topic to a command that
/// waits. Never returns, so that it can run in a `select!` beside the command.
pub async fn tell_if_missing(client: Client, topic: &str) {
    let client = client.with_timeout(LOOKUP_TIMEOUT);
    let described = client.describe_topic(topic).await;
    if described.is_err_and(|error| error.reason() == Some(Reason::TopicNotFound)) {
        let meant = meant_topic(&client, topic).await;
        say!("waiting for topic {topic:?}, which does not exist yet{}", question(meant));
    }
    std::future::pending().await
}

pub fn question(meant: Option<String>) -> String {
    meant.map(|name| format!(". Did you mean {name:?}?")).unwrap_or_default()
}
