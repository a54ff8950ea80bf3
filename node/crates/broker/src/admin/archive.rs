//! An operator's calls about the archive: listing its files, giving up one that is lost, and
//! deleting the objects of a cluster that this one was restored from.
//!
//! The last two destroy data, so each has a dry run that makes the same checks and says how much.

use std::sync::Arc;

use raftlog_cluster::router::ShardId;
use raftlog_core::{Offset, PartitionId};
use raftlog_runtime::auth::{Caller, Right};
use raftlog_runtime::error::Error;
use raftlog_shard::Shard;
use raftlog_shard::peer_api::DescribeRequest;
use raftlog_state::stored::{ArchiveFile, FileId, control};
use raftlog_state::{Partition, ShardState};

use crate::admin::ClusterAdmin;
use crate::changes::administer;
use crate::descriptions::describe_members;
use crate::listing::{Listing, bad_page_token};

/// `None` takes any.
pub struct FileFilter {
    pub topic: Option<String>,
    pub name: Option<String>,
}

pub struct FileInfo {
    pub file: Arc<ArchiveFile>,
    pub partition: Partition,
}

impl FileInfo {
    fn named(state: &ShardState, name: &str) -> Option<Self> {
        Self::of(state, state.archive.get(FileId::parse(name)?)?)
    }

    fn of(state: &ShardState, file: &Arc<ArchiveFile>) -> Option<Self> {
        Some(Self { file: file.clone(), partition: state.topics.get(file.partition())?.clone() })
    }

    fn page_token(&self) -> String {
        format!("{}:{}", self.file.partition, self.file.end_offset)
    }
}

impl ClusterAdmin {
    /// By partition, and then by offset.
    pub async fn list_files(
        &self,
        caller: &Caller,
        filter: FileFilter,
        page_token: &str,
        page_size: u32,
    ) -> Result<Listing<FileInfo>, Error> {
        let access = self.node.authenticate(caller)?;
        if let Some(topic) = &filter.topic {
            access.require(Right::See(topic))?;
        }
        let last = parse_page_token(page_token).ok_or_else(bad_page_token)?;
        let state = self.router.latest(ShardId::Catalog).await?.state().clone();
        if let Some(topic) = filter.topic.as_ref().filter(|topic| state.topic(topic).is_none()) {
            return Err(Error::TopicNotFound(topic.clone()));
        }
        let list = move || {
            let is_shown = |FileInfo { partition, .. }: &FileInfo| {
                filter.topic.as_ref().is_none_or(|topic| **topic == *partition.topic.name)
                    && access.allows(Right::See(&partition.name))
            };
            if let Some(name) = &filter.name {
                let named = FileInfo::named(&state, name).filter(is_shown);
                return Listing::take(named.into_iter(), page_size, FileInfo::page_token);
            }
            let later = state
                .archive
                .files()
                .skip_while(|file| (file.partition(), file.offsets().end) <= last);
            let shown = later.filter_map(|file| FileInfo::of(&state, file)).filter(is_shown);
            Listing::take(shown, page_size, FileInfo::page_token)
        };
        Ok(self.node.budgets().work.spawn_listing(list).await)
    }

    /// Makes a gap of a file's offsets, if a member reports that file as lost or bad, and none can read it.
    pub async fn give_up_file(
        &self,
        caller: &Caller,
        name: &str,
        is_dry_run: bool,
    ) -> Result<FileInfo, Error> {
        self.node.require(caller, Right::Admin)?;
        let refused =
            |problem: &str| Error::ChangeRefused(format!("cannot give up {name:.64}: {problem}"));
        let shard = self.router.latest(ShardId::Catalog).await?;
        let info = FileInfo::named(&shard.state(), name)
            .ok_or_else(|| refused("the archive has no such file"))?;
        if !self.is_reported_lost(&shard, name).await {
            return Err(refused(
                "no node reports it as lost or bad. `raftlog status` names such files",
            ));
        }
        let is_in_bucket = shard.state().archive.in_bucket().contains_key(&info.file.id());
        if is_in_bucket && let Some(node) = shard.node_with_object(*info.file).await {
            return Err(refused(&format!(
                "{node} finds a good copy in the bucket. Give all nodes the same bucket settings"
            )));
        }
        if !is_dry_run {
            let change = control::Kind::GiveUpFile(info.file.id());
            administer(&self.router, ShardId::Catalog, change).await?;
        }
        Ok(info)
    }

    async fn is_reported_lost(&self, shard: &Shard, name: &str) -> bool {
        let members = shard.report().members;
        let descriptions =
            describe_members(&self.router, shard, &members, DescribeRequest::default()).await;
        let archives =
            descriptions.into_iter().filter_map(|description| description.status?.archive);
        archives
            .flat_map(|archive| [archive.lost_files, archive.bad_objects].concat())
            .any(|reported| reported == name)
    }

    /// Deletes a former cluster's objects, and returns how many objects and bytes that was. The
    /// release is logged last, so the verdict goes on asking for it if the call is interrupted.
    pub async fn release_cluster(
        &self,
        caller: &Caller,
        cluster_id: &str,
        is_dry_run: bool,
    ) -> Result<(u64, u64), Error> {
        self.node.require(caller, Right::Admin)?;
        let shard = self.router.latest(ShardId::Catalog).await?;
        let amount = shard.release_cluster(cluster_id, is_dry_run).await?;
        if !is_dry_run {
            let change = control::Kind::ReleaseCluster(cluster_id.to_owned());
            administer(&self.router, ShardId::Catalog, change).await?;
        }
        Ok(amount)
    }
}

/// The partition and the end offset of the last file of the previous page.
fn parse_page_token(token: &str) -> Option<(PartitionId, Offset)> {
    if token.is_empty() {
        return Some((PartitionId(0), Offset(0)));
    }
    let (partition, end) = token.split_once(':')?;
    Some((PartitionId(partition.parse().ok()?), Offset(end.parse().ok()?)))
}
