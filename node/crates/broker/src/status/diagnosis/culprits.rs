//! Names the nodes that share a trouble in one clause: "n2 and n3 take 310 ms to flush".

use raftlog_proto::v1::NodeStatus;
use raftlog_runtime::format::listed;

/// The names of the nodes that have one kind of trouble, each with its figure.
#[derive(Default)]
pub(super) struct Culprits<'a>(Vec<(&'a str, u64)>);

impl<'a> Culprits<'a> {
    /// The nodes that have a figure, if there are any.
    pub(super) fn among(
        nodes: &'a [NodeStatus],
        figure: impl Fn(&NodeStatus) -> Option<u64>,
    ) -> Option<Self> {
        let found = nodes.iter().filter_map(|node| Some((node.name.as_str(), figure(node)?)));
        let found = Vec::from_iter(found);
        (!found.is_empty()).then_some(Self(found))
    }

    /// Like [`Self::among`], for a trouble that has no figure.
    pub(super) fn matching(
        nodes: &'a [NodeStatus],
        test: impl Fn(&NodeStatus) -> bool,
    ) -> Option<Self> {
        Self::among(nodes, |node| test(node).then_some(0))
    }

    pub(super) fn add(&mut self, node: &'a NodeStatus, figure: u64) {
        self.0.push((&node.name, figure));
    }

    pub(super) fn contains(&self, node: &NodeStatus) -> bool {
        self.0.iter().any(|(name, _)| *name == node.name)
    }

    /// The names with a verb that agrees: "n2 takes", or "n2 and n3 take".
    pub(super) fn that(&self, one: &str, several: &str) -> String {
        let names: Vec<&str> = self.0.iter().map(|(name, _)| *name).collect();
        format!("{} {}", listed(&names), if names.len() == 1 { one } else { several })
    }

    /// The worst figure, with "up to" if the others are not near it.
    pub(super) fn figure(&self, show: impl Fn(u64) -> String) -> String {
        let worst = self.0.iter().map(|(_, figure)| *figure).max().unwrap_or(0);
        let differ = self.0.iter().any(|(_, figure)| *figure < worst - worst / 4);
        format!("{}{}", if differ { "up to " } else { "" }, show(worst))
    }
}
