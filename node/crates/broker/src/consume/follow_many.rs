//! Follows many partitions of a topic in one stream.
//!
//! The stream is a series of polls of one [`PollSet`], in which the node itself moves the reader on.

use std::sync::Arc;

use futures_util::{Stream, stream};
use raftlog_cluster::router::{Consistency, Target};
use raftlog_core::{Offset, PartitionId};
use raftlog_proto::{Failure, limits, partition_name};
use raftlog_runtime::auth::{Caller, Right};
use raftlog_runtime::budgets::PagePermit;
use raftlog_runtime::error::Error;
use raftlog_runtime::net::Meter;
use raftlog_store::read::page::{Limits, Page};

use crate::consume::fetch::PageFormat;
use crate::consume::poll::{Poll, Polled};
use crate::consume::poll_set::{PollSet, Wanted};
use crate::consume::seek::{Start, resolve_start};
use crate::consume::{IDLE_PAGE_INTERVAL, Reader, check_is_same_topic, tag_filter};
use crate::metadata::{MetadataView, TopicPartition, TopicPin};

pub struct FollowManyRequest {
    pub topic: String,
    /// Each partition's number, where to begin there, and which partition of that name is meant.
    pub partitions: Vec<(u32, Start, TopicPin)>,
    pub tags: Vec<String>,
    /// For all the pages that are sent together.
    pub limits: Limits,
    pub consistency: Consistency,
}

pub struct PartitionPage<E> {
    pub number: u32,
    pub id: Option<PartitionId>,
    pub page: E,
}

struct Following {
    reader: Reader,
    caller: Caller,
    topic: Arc<str>,
    consistency: Consistency,
    set: PollSet,
    poll: Poll,
    /// The last poll found nothing.
    was_idle: bool,
    /// A partition's error, which ends the stream once the other partitions' pages have gone out.
    failure: Option<Error>,
}

impl Reader {
    /// Each item has the pages that were ready together, and is empty while all partitions are idle. The first item
    /// has a page for every partition, so that the reader knows where to resume each.
    pub async fn follow_many<F: PageFormat<Encoded: AsRef<[u8]>>>(
        &self,
        caller: Caller,
        request: FollowManyRequest,
        meter: Arc<Meter>,
    ) -> Result<impl Stream<Item = Result<Vec<PartitionPage<F::Encoded>>, Error>> + use<F>, Error>
    {
        let FollowManyRequest { topic, partitions, tags, limits, consistency } = request;
        self.node.require(&caller, Right::Read(&topic))?;
        limits::check_name("topic", &topic)?;
        limits::check_size("partitions", partitions.len(), limits::PARTITIONS, "partitions")?;
        if partitions.is_empty() {
            return Err(Failure::invalid("partitions", "is empty").into());
        }
        let query = tag_filter(&tags)?;
        let topic = Arc::<str>::from(topic);
        let shard = self.router.for_read(Target::Partition(&topic), consistency).await?;
        let mut set = PollSet::new(meter.charge(0));
        for (count, (number, start, pin)) in (1..).zip(partitions) {
            let name = partition_name(&topic, number);
            let partition = shard.state().topics.partition(&topic, number).cloned();
            let from = match &partition {
                Some(partition) => resolve_start(&shard, partition, start).await?,
                None => Offset(0),
            };
            check_is_same_topic(&shard, &name, consistency, pin, partition.as_ref(), from)?;
            let partition = partition.ok_or(match consistency {
                Consistency::Linearizable => Error::TopicNotFound(name),
                Consistency::Local => Error::CatchingUp,
            })?;
            let clamps_to_start = start.offset().is_none();
            let wanted = Wanted {
                from,
                max_bytes: limits.bytes,
                clamps_to_start,
                pinned: Some(partition.id),
            };
            set.set(&TopicPartition { topic: topic.clone(), number }, wanted);
            if set.len() < count {
                return Err(Failure::invalid("partitions", format!("has {number} twice")).into());
            }
        }
        let poll = Poll {
            query,
            // The first poll does not wait.
            min_bytes: 0,
            max_bytes: limits.bytes,
            max_wait: IDLE_PAGE_INTERVAL,
            reports_gaps: true,
            waits_past_the_end: true,
            has_other_format: |_| false,
            meter,
        };
        let reader = self.clone();
        let following = Following {
            reader,
            caller,
            topic,
            consistency,
            set,
            poll,
            was_idle: false,
            failure: None,
        };
        Ok(stream::try_unfold(following, |mut following| async move {
            Ok(Some((following.next_pages::<F>().await?, following)))
        }))
    }
}

impl Following {
    async fn next_pages<F: PageFormat<Encoded: AsRef<[u8]>>>(
        &mut self,
    ) -> Result<Vec<PartitionPage<F::Encoded>>, Error> {
        let Self { reader, caller, topic, set, poll, .. } = self;
        if let Some(error) = self.failure.take() {
            return Err(error);
        }
        // Only an idle stream has to ask whether this node is cut off.
        let consistency = if self.was_idle { self.consistency } else { Consistency::Local };
        let shard = reader.router.for_read(Target::Partition(topic), consistency).await?;
        let metadata = MetadataView::new(shard, reader.node.authenticate(caller)?);
        let result = reader.poll::<F, F>(caller, metadata, set, poll).await?;
        // A token may lose its rights while the stream is open.
        reader.node.require(caller, Right::Read(topic))?;
        let is_first = std::mem::replace(&mut poll.min_bytes, 1) == 0;

        let mut pages = Vec::new();
        for (named, polled) in result {
            let wanted = set.wanted(&named);
            let page = match polled {
                Ok(Polled { page: Some(page), next, .. }) => {
                    set.set(&named, Wanted { from: next, clamps_to_start: false, ..wanted });
                    page
                }
                Ok(Polled { next, end, .. }) if is_first || next >= end => {
                    // The reader now knows its offset, and must hear of it if retention passes that.
                    if wanted.clamps_to_start {
                        set.set(&named, Wanted { from: next, clamps_to_start: false, ..wanted });
                    }
                    F::encode(Page { next, end, ..Page::default() }, PagePermit::default())
                }
                Ok(_) => continue,
                Err(error) => {
                    self.failure = Some(error);
                    continue;
                }
            };
            pages.push(PartitionPage { number: named.number, id: wanted.pinned, page });
        }
        self.was_idle = pages.is_empty();
        self.failure.take_if(|_| pages.is_empty()).map_or(Ok(pages), Err)
    }
}
