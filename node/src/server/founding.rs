//! How empty nodes become exactly one cluster, wherever any of them crashes.
//!
//! Only the founder whose name sorts first founds, and only once every founder has told it that it
//! is in no cluster. It syncs the new cluster's id and its members' node ids before it tells
//! anyone. The others find their own node id in that record, and sync it in turn. So:
//!
//! - If the first founder crashes before its sync, nobody knows of the cluster, and it starts over.
//! - If it crashes after, it comes back with the same record.
//! - If it loses its folder, the others name their cluster, and it founds no second one.
//!
//! A node that lost its folder has a new node id, so it is never taken for the voter that it was.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Result, bail};
use futures_util::future::join_all;
use tonic::transport::Channel;
use tonic::{Request, Response, Status};

use super::Node;
use crate::pb::peer::discovery_client::DiscoveryClient;
use crate::pb::peer::discovery_server::Discovery;
use crate::pb::peer::{Empty, Introduction};
use crate::pb::stored::Founding;
use crate::peers;

const HELLO_TIMEOUT: Duration = Duration::from_millis(500);
const POLL_PAUSE: Duration = Duration::from_millis(25);
const COMPLAINT_PAUSE: Duration = Duration::from_secs(5);

pub struct DiscoveryService(pub Arc<Node>);

#[tonic::async_trait]
impl Discovery for DiscoveryService {
    async fn hello(&self, _: Request<Empty>) -> Result<Response<Introduction>, Status> {
        Ok(Response::new(self.0.introduction()))
    }
}

/// What each of the other listed nodes said, or why it said nothing, by its listed name.
pub type Answers = BTreeMap<String, Result<Introduction, String>>;

/// The other nodes in `--cluster`.
pub struct Listed(Vec<(String, Channel)>);

impl Listed {
    pub fn of(node: &Node) -> Self {
        let others = node.config.cluster.iter().filter(|(name, _)| **name != node.config.name);
        Self(others.map(|(name, address)| (name.clone(), peers::channel(address))).collect())
    }

    pub async fn ask(&self) -> Answers {
        let ask = |(name, channel): (String, Channel)| async move {
            let mut client = DiscoveryClient::new(channel);
            let answer = match tokio::time::timeout(HELLO_TIMEOUT, client.hello(Empty {})).await {
                Ok(answer) => answer.map(Response::into_inner).map_err(|it| peers::cause_of(&it)),
                Err(_) => Err("no answer".to_owned()),
            };
            (name, answer)
        };
        join_all(self.0.iter().cloned().map(ask)).await.into_iter().collect()
    }
}

#[derive(Debug, PartialEq)]
enum Step {
    /// The record to sync: a new one, or one that names this node.
    Enter(Founding),
    Wait(String),
    Refuse(String),
}

/// Waits until this node, which is in no cluster, has a founding record. The caller must sync it.
pub async fn find_cluster(node: &Node, listed: &Listed) -> Result<Founding> {
    let mut complain_at = Instant::now() + COMPLAINT_PAUSE / 5;
    loop {
        let new_id = format!("{:032x}", rand::random::<u128>());
        match decide(&node.introduction(), &listed.ask().await, new_id) {
            Step::Enter(founding) => return Ok(founding),
            Step::Refuse(problem) => bail!(problem),
            Step::Wait(problem) if Instant::now() >= complain_at => {
                tracing::warn!("the cluster cannot be founded yet: {problem}");
                complain_at = Instant::now() + COMPLAINT_PAUSE;
            }
            Step::Wait(_) => {}
        }
        tokio::time::sleep(POLL_PAUSE).await;
    }
}

fn decide(own: &Introduction, answers: &Answers, new_id: String) -> Step {
    let me = own.member.clone().unwrap_or_default();
    let mut foundings = answers.values().flatten().filter_map(|other| other.founding.as_ref());
    let names_me =
        |founding: &&Founding| founding.founders.iter().any(|it| it.node_id == me.node_id);
    if let Some(founding) = foundings.clone().find(names_me) {
        return Step::Enter(founding.clone());
    }
    if let Some(Founding { cluster_id, .. }) = foundings.next() {
        return Step::Refuse(format!(
            "the nodes in --cluster already form cluster {cluster_id}, which does not know this \
             data folder: start {} on the folder that it had, or fix --cluster",
            me.name
        ));
    }

    let mut founders = vec![me.clone()];
    for (name, answer) in answers {
        let (member, founder_names) = match answer {
            Ok(other) => (other.member.clone().unwrap_or_default(), &other.founder_names),
            Err(cause) => return Step::Wait(format!("{name} does not answer ({cause})")),
        };
        if member.name != *name {
            return Step::Wait(format!("the node at {name}'s address is {:?}", member.name));
        } else if *founder_names != own.founder_names {
            return Step::Wait(format!("{name} has other names in --cluster: {founder_names:?}"));
        }
        founders.push(member);
    }
    match answers.keys().next() {
        Some(first) if *first < me.name => Step::Wait(format!("{first} has yet to found it")),
        _ => Step::Enter(Founding { cluster_id: new_id, founders }),
    }
}

/// Fails if most of the listed nodes are in another cluster: this folder is then the odd one out.
pub fn check_belongs(cluster_id: &str, answers: &Answers) -> Result<()> {
    let ids =
        answers.values().flatten().filter_map(|other| Some(&other.founding.as_ref()?.cluster_id));
    let is_majority =
        |id: &&String| 2 * ids.clone().filter(|it| it == id).count() > answers.len() + 1;
    match ids.clone().filter(|id| *id != cluster_id).find(is_majority) {
        Some(other) => bail!(
            "this data folder is of cluster {cluster_id}, but most nodes in --cluster are of \
             cluster {other}: fix --data-dir or --cluster"
        ),
        None => Ok(()),
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::pb::stored::Member;

    fn member(number: u64) -> Member {
        Member { node_id: number, name: format!("n{}", number % 10), ..Member::default() }
    }

    fn founded(cluster_id: &str) -> Founding {
        Founding { cluster_id: cluster_id.into(), founders: [1, 2, 3].map(member).into() }
    }

    fn node(number: u64, cluster_id: Option<&str>) -> Introduction {
        let founder_names = ["n1", "n2", "n3"].map(String::from).into();
        Introduction {
            member: Some(member(number)),
            founder_names,
            founding: cluster_id.map(founded),
        }
    }

    fn answers(nodes: [Introduction; 2]) -> Answers {
        nodes.into_iter().map(|it| (it.member.clone().unwrap().name, Ok(it))).collect()
    }

    fn step(own: u64, answers: &Answers) -> Step {
        decide(&node(own, None), answers, "new".into())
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
        assert!(matches!(step(11, &others), Step::Refuse(_)));
    }

    #[test]
    fn it_takes_a_majority_to_call_a_folder_foreign() {
        assert!(check_belongs("a", &answers([node(2, Some("b")), node(3, Some("a"))])).is_ok());
        assert!(check_belongs("a", &answers([node(2, Some("b")), node(3, Some("c"))])).is_ok());
        assert!(check_belongs("a", &answers([node(2, Some("b")), node(3, Some("b"))])).is_err());
    }
}
