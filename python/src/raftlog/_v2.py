"""What it takes to work with nodes of cluster version 2."""

from ._errors import Error, NodeTooOld, Outcome, Reason
from ._nodes import Nodes
from ._streams import Follow, Follower, FollowPartitions
from ._tasks import run_all
from .v1 import cluster_pb2, topics_pb2

# The first cluster version whose nodes all know a topic's `compression`, `compact_within` and `local_age`.
_WITH_ALL_SETTINGS = 3


async def follow_together_or_each(follower: Follower, stream: FollowPartitions) -> None:
    """If no node has `FollowPartitions`, each partition gets a stream of its own, and `stream` is emptied."""
    try:
        await follower.run(stream)
    except NodeTooOld:
        partitions, stream.partitions = stream.partitions, []
    await run_all(follower.run(Follow(follower.source, partition)) for partition in partitions)


def _newer_setting(settings: topics_pb2.TopicSettings) -> str | None:
    """The name of a setting that asks for more than version 2 does."""
    if settings.compression not in (topics_pb2.COMPRESSION_UNSPECIFIED, topics_pb2.COMPRESSION_PRODUCER):
        return "compression"
    if settings.compact_within_ms:
        return "compact_within"
    if settings.local_age_ms:
        return "local_age"
    return None


async def check_settings_are_known(nodes: Nodes, settings: topics_pb2.TopicSettings) -> None:
    """An older node would ignore a setting that it does not know, and make the rest of the change."""
    if (setting := _newer_setting(settings)) is None:
        return
    request = cluster_pb2.DescribeClusterRequest()
    answer = await nodes.call("ClusterService/DescribeCluster", request, cluster_pb2.DescribeClusterResponse)
    if (version := answer.cluster_version) < _WITH_ALL_SETTINGS:
        message = (
            f"{setting} needs cluster version {_WITH_ALL_SETTINGS}, and the cluster has version {version}"
        )
        raise Error(message, Reason.UPGRADE_REQUIRED, Outcome.NOT_WRITTEN)
