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
//! A node that lost its directory has a new node id, so it is never taken for the voter that it was.

use std::time::{Duration, Instant};

use anyhow::{Result, bail};

use super::Node;
use crate::seeds::{Answers, SeedNodes};
use crate::types::pb::peer::Introduction;
use crate::types::pb::stored::BootstrapRecord;
use crate::types::version::Version;

const POLL_INTERVAL: Duration = Duration::from_millis(25);
pub const WARNING_INTERVAL: Duration = Duration::from_secs(5);

#[derive(Debug, PartialEq)]
enum Step {
    /// The record to sync: a new one, or that of the cluster which the others are in.
    Enter(BootstrapRecord),
    Wait(String),
}

/// Waits until this node, which is in no cluster, has a founding record. If the record does not
/// name it, the node must enrol. Then the caller must sync the record.
pub async fn find_cluster(node: &Node, listed: &SeedNodes) -> BootstrapRecord {
    let mut complain_at = Instant::now() + WARNING_INTERVAL / 5;
    loop {
        let new = new_founding(node);
        let (cluster_id, is_joining) = (new.cluster_id.clone(), !node.config.join.is_empty());
        let answers = listed.ask().await;
        let step = match decide(&node.introduction(), &answers, new) {
            Step::Enter(founding) if is_joining && founding.cluster_id == cluster_id => {
                Step::Wait("the nodes in --join are in no cluster".to_owned())
            }
            step => step,
        };
        match step {
            Step::Enter(founding) => return founding,
            Step::Wait(problem) if Instant::now() >= complain_at => {
                let what = if is_joining { "joined" } else { "founded" };
                tracing::warn!("the cluster cannot be {what} yet: {problem}");
                complain_at = Instant::now() + WARNING_INTERVAL;
            }
            Step::Wait(_) => {}
        }
        tokio::time::sleep(POLL_INTERVAL).await;
    }
}

/// A new cluster, with this node alone and no version yet.
pub fn new_founding(node: &Node) -> BootstrapRecord {
    let cluster_id = format!("{:032x}", rand::random::<u128>());
    BootstrapRecord {
        cluster_id,
        founders: vec![node.member.clone()],
        in_memory: node.config.in_memory,
        version: 0,
    }
}

fn decide(own: &Introduction, answers: &Answers, new: BootstrapRecord) -> Step {
    let me = own.member.clone().unwrap_or_default();
    let foundings = answers.values().flatten().filter_map(|other| other.founding.as_ref());
    let names_me =
        |founding: &&BootstrapRecord| founding.founders.iter().any(|it| it.node_id == me.node_id);
    let followers = |it: &&BootstrapRecord| {
        foundings.clone().filter(|other| other.cluster_id == it.cluster_id).count()
    };
    if let Some(founding) =
        foundings.clone().find(names_me).or(foundings.clone().max_by_key(followers))
    {
        return Step::Enter(founding.clone());
    }

    let mut founders = vec![me.clone()];
    for (name, answer) in answers {
        let (member, founder_names) = match answer {
            Ok(other) => (other.member.clone().unwrap_or_default(), &other.founder_names),
            Err(cause) => return Step::Wait(format!("{name} does not answer ({cause})")),
        };
        if own.founder_names.is_empty() {
            continue;
        } else if member.name != *name {
            return Step::Wait(format!("the node at {name}'s address is {:?}", member.name));
        } else if *founder_names != own.founder_names {
            return Step::Wait(format!("{name} has other names in --cluster: {founder_names:?}"));
        }
        founders.push(member);
    }
    match answers.keys().next() {
        Some(first) if *first < me.name && !own.founder_names.is_empty() => {
            Step::Wait(format!("{first} has yet to found it"))
        }
        _ => {
            let introductions = answers.values().flatten().chain([own]);
            let common = introductions.map(|it| Version::from_field(it.max_version)).min();
            let version = common.unwrap_or_default().to_field();
            Step::Enter(BootstrapRecord { founders, version, ..new })
        }
    }
}

/// Before a rescued directory founds its cluster. The same backup on several nodes would found several.
pub fn check_is_alone(former: &str, answers: &Answers) -> Result<()> {
    let is_rival = |other: &Introduction| {
        other.founding.as_ref().map_or(other.is_rescued, |it| it.cluster_id != former)
    };
    match answers.iter().find(|(_, answer)| answer.as_ref().is_ok_and(is_rival)) {
        Some((name, _)) => bail!(
            "this folder would start a new cluster of one, beside that of {name}: restore or recover \
             only one node, and start the others with --join on empty folders"
        ),
        None => Ok(()),
    }
}

/// Fails if most of the listed nodes are in another cluster: this directory is then the odd one out.
/// The cluster that it was rescued from does not count, since its flags may still list that.
pub fn check_belongs(
    cluster_id: &str,
    former: Option<&str>,
    is_founder: bool,
    answers: &Answers,
) -> Result<()> {
    let ids =
        answers.values().flatten().filter_map(|other| Some(&other.founding.as_ref()?.cluster_id));
    let is_majority = |id: &&String| {
        2 * ids.clone().filter(|it| it == id).count() > answers.len() + usize::from(is_founder)
    };
    match ids
        .clone()
        .filter(|id| *id != cluster_id && Some(id.as_str()) != former)
        .find(is_majority)
    {
        Some(other) => bail!(
            "this data folder is of cluster {cluster_id}, but most of the listed nodes are of \
             cluster {other}: fix --data-dir, --cluster or --join. To join that one, use an empty folder"
        ),
        None => Ok(()),
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::types::pb::stored::Member;

    fn member(number: u64) -> Member {
        Member { node_id: number, name: format!("n{}", number % 10), ..Member::default() }
    }

    fn founded(cluster_id: &str) -> BootstrapRecord {
        BootstrapRecord {
            cluster_id: cluster_id.into(),
            founders: [1, 2, 3].map(member).into(),
            in_memory: false,
            version: 2,
        }
    }

    fn node(number: u64, cluster_id: Option<&str>) -> Introduction {
        let founder_names = ["n1", "n2", "n3"].map(String::from).into();
        Introduction {
            member: Some(member(number)),
            founder_names,
            founding: cluster_id.map(founded),
            is_rescued: false,
            max_version: 2,
        }
    }

    fn answers(nodes: [Introduction; 2]) -> Answers {
        nodes.into_iter().map(|it| (it.member.clone().unwrap().name, Ok(it))).collect()
    }

    fn step(own: u64, answers: &Answers) -> Step {
        decide(
            &node(own, None),
            answers,
            BootstrapRecord { founders: Vec::new(), ..founded("new") },
        )
    }

    #[test]
    fn only_the_first_founder_founds_and_only_with_everyone_present() {
        let mut others = answers([node(2, None), node(3, None)]);
        assert_eq!(step(1, &others), Step::Enter(founded("new")));
        assert!(matches!(step(2, &answers([node(1, None), node(3, None)])), Step::Wait(_)));
        others.insert("n3".into(), Err("refused".into()));
        assert_eq!(step(1, &others), Step::Wait("n3 does not answer (refused)".into()));
    }

    #[test]
    fn one_founder_with_an_old_binary_makes_it_a_cluster_of_version_1() {
        let old = Introduction { max_version: 0, ..node(3, None) };
        let of_version_1 = BootstrapRecord { version: 0, ..founded("new") };
        assert_eq!(step(1, &answers([node(2, None), old])), Step::Enter(of_version_1));
    }

    #[test]
    fn founders_must_agree_on_their_names() {
        let mut other = node(3, None);
        other.founder_names.pop();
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
        assert!(
            check_belongs("a", None, true, &answers([node(2, Some("b")), node(3, Some("a"))]))
                .is_ok()
        );
        assert!(
            check_belongs("a", None, true, &answers([node(2, Some("b")), node(3, Some("c"))]))
                .is_ok()
        );
        assert!(
            check_belongs("a", None, true, &answers([node(2, Some("b")), node(3, Some("b"))]))
                .is_err()
        );
    }
}
