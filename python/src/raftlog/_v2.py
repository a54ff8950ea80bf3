"""What it takes to work with nodes of cluster version 2."""

from ._errors import Error, NodeTooOld, Outcome, Reason
from ._nodes import Nodes
from ._streams import Follow, Follower, FollowPartitions
from ._tasks import run_all
from .v1 import cluster_pb2

# The first cluster version whose nodes all know a topic's `compression`.
_WITH_COMPRESSION = 3


async def follow_together_or_each(follower: Follower, stream: FollowPartitions) -> None:
    """If no node has `FollowPartitions`, each partition gets a stream of its own, and `stream` is emptied."""
    try:
        await follower.run(stream)
    except NodeTooOld:
        partitions, stream.partitions = stream.partitions, []
    await run_all(follower.run(Follow(follower.source, partition)) for partition in partitions)


async def check_compression_is_known(nodes: Nodes, setting: str | None) -> None:
    """An older node would ignore the setting, and make the rest of the change."""
    if setting in (None, "COMPRESSION_UNSPECIFIED", "COMPRESSION_PRODUCER"):
        return
    request = cluster_pb2.DescribeClusterRequest()
    answer = await nodes.call("ClusterService/DescribeCluster", request, cluster_pb2.DescribeClusterResponse)
    if (version := answer.cluster_version) < _WITH_COMPRESSION:
        message = (
            f"compression needs cluster version {_WITH_COMPRESSION}, and the cluster has version {version}"
        )
        raise Error(message, Reason.UPGRADE_REQUIRED, Outcome.NOT_WRITTEN)
