//! An operator's calls about the archive, which holds the records that have left the log.

use std::sync::Arc;

use raftlog_proto::v1::{GiveUpFileRequest, ListArchiveFilesRequest, ReleaseClusterRequest};

use crate::connection::PING_INTERVAL;
use crate::endpoints::Node;
use crate::{ArchiveFile, Client, Error, Outcome, ReleaseClusterResponse};

/// A node that works on a release is given up once it has left so many pings unanswered.
const MAX_MISSED_PINGS: u32 = 3;

impl Client {
    /// The files of one topic, or of all that the caller may know of. A partition's files come together,
    /// in the order of their offsets.
    pub async fn archive_files(&self, topic: Option<&str>) -> Result<Vec<ArchiveFile>, Error> {
        let topic = topic.unwrap_or_default().to_owned();
        self.list_files(ListArchiveFilesRequest { topic, ..Default::default() }).await
    }

    /// The file of a name, such as a verdict or an error gives.
    pub async fn archive_file(&self, name: &str) -> Result<Option<ArchiveFile>, Error> {
        let filter = ListArchiveFilesRequest { name: name.to_owned(), ..Default::default() };
        Ok(self.list_files(filter).await?.into_iter().find(|file| file.name == name))
    }

    async fn list_files(&self, filter: ListArchiveFilesRequest) -> Result<Vec<ArchiveFile>, Error> {
        let request = |page_token| ListArchiveFilesRequest { page_token, ..filter.clone() };
        let call = |node: Arc<Node>, request| async move {
            node.cluster().list_archive_files(request).await
        };
        self.list_all(request, call, |page| (page.files, page.next_page_token)).await
    }

    /// What [`Client::give_up_file`] would lose. It is refused whenever that call would be.
    pub async fn describe_lost_file(&self, name: &str) -> Result<ArchiveFile, Error> {
        self.send_give_up(GiveUpFileRequest { name: name.to_owned(), dry_run: true }).await
    }

    /// Takes a file that a node reports as lost or bad out of the archive, for good. Its offsets become
    /// a gap that readers pass.
    pub async fn give_up_file(&self, name: &str) -> Result<(), Error> {
        match self.send_give_up(GiveUpFileRequest { name: name.to_owned(), dry_run: false }).await {
            // An earlier attempt may have given the file up, and its answer been lost.
            Err(Error::Refused(failure))
                if failure.outcome() == Outcome::Unknown
                    && self.archive_file(name).await?.is_none() =>
            {
                Ok(())
            }
            answer => answer.map(drop),
        }
    }

    async fn send_give_up(&self, request: GiveUpFileRequest) -> Result<ArchiveFile, Error> {
        let call =
            |node: Arc<Node>, request| async move { node.cluster().give_up_file(request).await };
        Ok(self.call(request, call).await?.file.unwrap_or_default())
    }

    /// What [`Client::release_cluster`] would delete. It is refused whenever that call would be.
    pub async fn measure_release(&self, cluster_id: &str) -> Result<ReleaseClusterResponse, Error> {
        self.send_release(ReleaseClusterRequest {
            cluster_id: cluster_id.to_owned(),
            dry_run: true,
        })
        .await
    }

    /// Deletes all that a cluster which this one was restored from has in the bucket. That cluster must
    /// be gone for good.
    ///
    /// A large bucket takes long, so the timeout does not end the call while its node is alive. It is
    /// safe to repeat.
    pub async fn release_cluster(&self, cluster_id: &str) -> Result<ReleaseClusterResponse, Error> {
        self.send_release(ReleaseClusterRequest {
            cluster_id: cluster_id.to_owned(),
            dry_run: false,
        })
        .await
    }

    async fn send_release(
        &self,
        request: ReleaseClusterRequest,
    ) -> Result<ReleaseClusterResponse, Error> {
        let mut retry = self.retry();
        loop {
            let node = self.endpoints.current();
            let mut service = node.cluster();
            let answer = service.release_cluster(request.clone());
            let answer =
                node.connection.wait_while_alive(MAX_MISSED_PINGS * PING_INTERVAL, answer).await;
            let answer = answer.ok_or_else(|| node.silent());
            match answer.and_then(|answer| self.endpoints.accept(&node, answer)) {
                Ok(amount) => return Ok(amount),
                Err(error) => {
                    self.endpoints.failed(&node, &error);
                    retry.after(error).await?;
                }
            }
        }
    }
}
