//! How empty nodes become exactly one cluster, wherever any of them crashes.
//!
//! Only the founder whose name sorts first founds, and only once every founder has told it that it
//! is in no cluster. It syncs the new cluster's id and its members' node ids before it tells
//! anyone. The others find their own node id in that record, and sync it in turn. So:
//!
//! - If the first founder crashes before its sync, nobody knows of the cluster, and it starts over.
//! - If it crashes after, it comes back with the same record.
//! - If it loses its directory, the others name their cluster, and it founds no second one.
//!
//! A node that lost its directory has a new node id, so it is never taken for the voter that it
//! was.

use std::time::Duration;

use anyhow::{Result, bail};
use raftlog_runtime::env::Instant;
use raftlog_shard::peer_api::Introduction;
use raftlog_state::size::Size;
use raftlog_state::stored::{BootstrapRecord, Member};
use raftlog_state::version::Version;

use crate::Node;
use crate::seeds::{Answers, Introduced, SeedNodes};

const MAX_FOUNDING_VERSION: Size = Size::new(
    "founding version",
    Version::MAX.number() as usize,
    Version::OLDEST_SERVED.number() as usize,
);

const POLL_INTERVAL: Duration = Duration::from_millis(25);

/// Paces the warnings of a node that is waiting. Short waits are normal, and get none.
pub(crate) struct Reminder {
    due_at: Instant,
}

impl Reminder {
    const FIRST_AFTER: Duration = Duration::from_secs(1);
    const INTERVAL: Duration = Duration::from_secs(5);

    pub(crate) fn new() -> Self {
        Self { due_at: Instant::now() + Self::FIRST_AFTER }
    }

    pub(crate) fn is_due(&mut self) -> bool {
        let is_due = Instant::now() >= self.due_at;
        if is_due {
            self.due_at = Instant::now() + Self::INTERVAL;
        }
        is_due
    }
}

#[derive(Debug, PartialEq)]
enum Step {
    /// The record to sync: a new one, or that of the cluster which the others are in.
    Enter(BootstrapRecord),
    Wait(String),
}

/// Waits until this node, which is in no cluster, has a bootstrap record. If the record does not
/// name it, the node must ask to join. Then the caller must sync the record.
pub(crate) async fn find_cluster(node: &Node, seeds: &SeedNodes) -> BootstrapRecord {
    let is_joining = !node.config.join.is_empty();
    let own = Introduced { member: node.member(), introduction: node.introduction() };
    let mut reminder = Reminder::new();
    loop {
        let proposed = new_record(node);
        let problem = match decide(&own, &seeds.ask().await, proposed.clone()) {
            Step::Enter(record) if is_joining && record.cluster_id == proposed.cluster_id => {
                "the nodes in --join are in no cluster".to_owned()
            }
            Step::Enter(record) => return record,
            Step::Wait(problem) => problem,
        };
        if reminder.is_due() {
            let what = if is_joining { "joined" } else { "founded" };
            tracing::warn!("the cluster cannot be {what} yet: {problem}");
        }
        tokio::time::sleep(POLL_INTERVAL).await;
    }
}

/// A new cluster, with this node alone and no version yet.
pub(crate) fn new_record(node: &Node) -> BootstrapRecord {
    BootstrapRecord {
        cluster_id: format!("{:016x}{:016x}", node.env().random(), node.env().random()),
        initial_members: vec![node.member()],
        in_memory: node.config.in_memory,
        version: Version::FIRST.to_field(),
    }
}

/// A node enters a cluster that exists before it founds one, and prefers a cluster that names it.
fn decide(own: &Introduced, answers: &Answers, proposed: BootstrapRecord) -> Step {
    let names_this_node = |record: &&BootstrapRecord| {
        record.initial_members.iter().any(|member| member.node_id == own.member.node_id)
    };
    let most_common = records(answers).max_by_key(|record| seeds_in(answers, &record.cluster_id));
    if let Some(record) = records(answers).find(names_this_node).or(most_common) {
        return Step::Enter(record.clone());
    }
    match founders(own, answers) {
        Ok(initial_members) => {
            let version = founding_version(own, answers).to_field();
            Step::Enter(BootstrapRecord { initial_members, version, ..proposed })
        }
        Err(problem) => Step::Wait(problem),
    }
}

/// The members that this node may found a cluster with, or the reason why it must wait.
fn founders(own: &Introduced, answers: &Answers) -> Result<Vec<Member>, String> {
    let own_names = &own.introduction.initial_names;
    let has_cluster_flag = !own_names.is_empty();
    let mut founders = vec![own.member.clone()];
    for (name, answer) in answers {
        let Introduced { member, introduction } =
            answer.as_ref().map_err(|cause| format!("{name} does not answer ({cause})"))?;
        if !has_cluster_flag {
            continue;
        }
        if member.name != *name {
            return Err(format!("the node at {name}'s address is {:?}", member.name));
        }
        let their_names = &introduction.initial_names;
        if their_names != own_names {
            return Err(format!("{name} has other names in --cluster: {their_names:?}"));
        }
        founders.push(member.clone());
    }
    match answers.keys().next() {
        Some(first) if has_cluster_flag && *first < own.member.name => {
            Err(format!("{first} has yet to found it"))
        }
        _ => Ok(founders),
    }
}

/// The newest version that every founder supports.
fn founding_version(own: &Introduced, answers: &Answers) -> Version {
    let everyone = introductions(answers).chain([&own.introduction]);
    let supported = everyone.map(|introduction| Version::from_field(introduction.max_version));
    let common = supported.min().unwrap_or_default();
    common.min(Version::from_field(MAX_FOUNDING_VERSION.get() as u32))
}

/// Call this before a restored directory founds its cluster. The same backup on several nodes would
/// found several clusters.
pub(crate) fn check_is_alone(former_cluster_id: &str, answers: &Answers) -> Result<()> {
    for (name, answer) in answers {
        let Ok(Introduced { introduction: other, .. }) = answer else { continue };
        let is_rival = match &other.bootstrap {
            Some(record) => record.cluster_id != former_cluster_id,
            None => other.is_restored,
        };
        if is_rival {
            bail!(
                "this folder would start a new cluster of one, beside that of {name}: restore or \
                 recover only one node, and start the others with --join on empty folders"
            );
        }
    }
    Ok(())
}

/// Fails if most of the listed nodes are in another cluster, since this directory is then the wrong
/// one. The cluster that the directory was restored from does not count, because the node's flags
/// may still list that.
pub(crate) fn check_belongs(
    cluster_id: &str,
    former_cluster_id: Option<&str>,
    is_listed_itself: bool,
    answers: &Answers,
) -> Result<()> {
    let listed = answers.len() + usize::from(is_listed_itself);
    for BootstrapRecord { cluster_id: other, .. } in records(answers) {
        let is_foreign = other != cluster_id && Some(other.as_str()) != former_cluster_id;
        if is_foreign && 2 * seeds_in(answers, other) > listed {
            bail!(
                "this data folder is of cluster {cluster_id}, but most of the listed nodes are of \
                 cluster {other}: fix --data-dir, --cluster or --join. To join that one, use an \
                 empty folder"
            );
        }
    }
    Ok(())
}

fn introductions(answers: &Answers) -> impl Iterator<Item = &Introduction> + Clone {
    answers.values().flatten().map(|answer| &answer.introduction)
}

/// The record of each seed that is in a cluster.
fn records(answers: &Answers) -> impl Iterator<Item = &BootstrapRecord> + Clone {
    introductions(answers).filter_map(|introduction| introduction.bootstrap.as_ref())
}

fn seeds_in(answers: &Answers, cluster_id: &str) -> usize {
    records(answers).filter(|record| record.cluster_id == cluster_id).count()
}

#[cfg(test)]
mod tests {

    use super::*;

    /// Nodes 1 and 11 are both named n1: the second has lost the directory of the first.
    fn member(number: u64) -> Member {
        Member { node_id: number, name: format!("n{}", number % 10), ..Member::default() }
    }

    fn founded(cluster_id: &str) -> BootstrapRecord {
        BootstrapRecord {
            cluster_id: cluster_id.into(),
            initial_members: [1, 2, 3].map(member).into(),
            in_memory: false,
            version: 2,
        }
    }

    fn node(number: u64, cluster_id: Option<&str>) -> Introduction {
        let initial_names = ["n1", "n2", "n3"].map(String::from).into();
        Introduction {
            member: Some(member(number)),
            initial_names,
            bootstrap: cluster_id.map(founded),
            is_restored: false,
            max_version: 2,
            ..Introduction::default()
        }
    }

    fn answers(nodes: [Introduction; 2]) -> Answers {
        nodes.into_iter().map(introduced).map(|seed| (seed.member.name.clone(), Ok(seed))).collect()
    }

    fn introduced(introduction: Introduction) -> Introduced {
        Introduced { member: introduction.member.clone().unwrap(), introduction }
    }

    fn step(own: u64, answers: &Answers) -> Step {
        let proposed = BootstrapRecord { initial_members: Vec::new(), ..founded("new") };
        decide(&introduced(node(own, None)), answers, proposed)
    }

    #[test]
    fn only_the_first_founder_founds() {
        assert_eq!(step(1, &answers([node(2, None), node(3, None)])), Step::Enter(founded("new")));
        assert!(matches!(step(2, &answers([node(1, None), node(3, None)])), Step::Wait(_)));
    }

    #[test]
    fn the_first_founder_waits_until_everyone_answers() {
        let mut others = answers([node(2, None), node(3, None)]);
        others.insert("n3".into(), Err("refused".into()));
        assert_eq!(step(1, &others), Step::Wait("n3 does not answer (refused)".into()));
    }

    #[test]
    fn a_cluster_is_founded_at_the_newest_version_that_all_founders_support() {
        let newer = |number| Introduction { max_version: 3, ..node(number, None) };
        assert_eq!(step(1, &answers([newer(2), newer(3)])), Step::Enter(founded("new")));
    }

    #[test]
    fn founders_must_agree_on_their_names() {
        let mut other = node(3, None);
        other.initial_names.pop();
        assert!(matches!(step(1, &answers([node(2, None), other])), Step::Wait(_)));
    }

    #[test]
    fn a_founder_takes_the_record_from_any_node_that_has_it() {
        let mut others = answers([node(1, None), node(3, Some("old"))]);
        others.insert("n1".into(), Err("refused".into()));
        assert_eq!(step(2, &others), Step::Enter(founded("old")));
    }

    #[test]
    fn a_wiped_first_founder_founds_no_second_cluster() {
        let others = answers([node(2, Some("old")), node(3, None)]);
        assert_eq!(step(11, &others), Step::Enter(founded("old")));
    }

    #[test]
    fn it_takes_a_majority_to_call_a_folder_foreign() {
        let check_beside = |second, third| {
            let others = answers([node(2, Some(second)), node(3, Some(third))]);
            let is_listed_itself = true;
            check_belongs("a", None, is_listed_itself, &others)
        };
        assert!(check_beside("b", "a").is_ok());
        assert!(check_beside("b", "c").is_ok());
        assert!(check_beside("b", "b").is_err());
    }
}
