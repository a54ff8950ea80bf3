"""The calls that manage topics, groups, subscriptions and the cluster. They answer with API messages."""

import math
from collections.abc import Sequence
from typing import Literal, get_args

from google.protobuf.message import Message

from . import _v2
from ._durations import Duration, milliseconds, optional_milliseconds
from ._errors import Error, Reason
from ._nodes import Answer, Attempts, Nodes
from ._records import Start
from .v1 import admin_pb2, cluster_pb2, log_pb2, subscription_pb2, topics_pb2

Compression = Literal["producer", "none", "lz4", "zstd"]

_FOR_EVER_MS = 2**63 - 1

_TopicChange = (
    topics_pb2.UpdateTopicRequest
    | topics_pb2.TruncateTopicRequest
    | topics_pb2.EraseKeyRequest
    | topics_pb2.DeleteTopicRequest
)
_Reset = topics_pb2.ResetGroupRequest | subscription_pb2.ResetSubscriptionRequest


def _compression_name(setting: Compression | int | None) -> str | None:
    """The name that the API has for it."""
    if setting is None:
        return None
    if isinstance(setting, int):
        # As a topic's settings have it.
        return topics_pb2.Compression.Name(setting)
    if setting not in get_args(Compression):
        raise ValueError(f"compression is one of {', '.join(get_args(Compression))}, and not {setting!r}")
    return f"COMPRESSION_{setting.upper()}"


def _local_age_ms(age: Duration | None) -> int | None:
    return _FOR_EVER_MS if age == math.inf else optional_milliseconds(age)


def _aim(request: _Reset, to: Start) -> None:
    if to.offset is not None:
        request.offset = to.offset
    elif to.timestamp_ms is not None:
        request.timestamp_ms = to.timestamp_ms
    elif to.last is None:
        request.earliest = True
    elif to.last == 0:
        request.latest = True
    else:
        raise ValueError("a reset goes to an offset, a time, the oldest record or the end")


class Admin:
    _nodes: Nodes

    async def status(self) -> admin_pb2.StatusResponse:
        """The leader, each node's progress and stage latencies, and the verdict."""
        request = admin_pb2.StatusRequest()
        return await self._nodes.call("AdminService/Status", request, admin_pb2.StatusResponse)

    async def members(self) -> list[admin_pb2.Member]:
        request = admin_pb2.ListMembersRequest()
        answer = await self._nodes.call("AdminService/ListMembers", request, admin_pb2.ListMembersResponse)
        return list(answer.members)

    async def remove_member(self, name: str) -> None:
        request = admin_pb2.RemoveMemberRequest(name=name)
        await self._nodes.call("AdminService/RemoveMember", request, admin_pb2.RemoveMemberResponse)

    async def transfer_leader(self, to: str) -> None:
        request = admin_pb2.TransferLeaderRequest(name=to)
        await self._nodes.call("AdminService/TransferLeader", request, admin_pb2.TransferLeaderResponse)

    async def start_cleaning(self) -> None:
        """Begins to take erased and deleted records off every node's disk."""
        request = cluster_pb2.StartCleaningRequest()
        await self._nodes.call("ClusterService/StartCleaning", request, cluster_pb2.StartCleaningResponse)

    async def topics(self) -> list[log_pb2.Topic]:
        """Each partition is one item, named `orders`, `orders#1` and so on."""
        request = log_pb2.ListTopicsRequest()
        topics: list[log_pb2.Topic] = []
        while True:
            page = await self._nodes.call_for_page(
                "LogService/ListTopics", request, log_pb2.ListTopicsResponse
            )
            topics += page.topics
            if not page.next_page_token:
                return topics
            request.page_token = page.next_page_token

    async def topic(self, topic: str) -> topics_pb2.TopicDetails:
        request = topics_pb2.GetTopicRequest(topic=topic)
        return await self._nodes.call("TopicService/GetTopic", request, topics_pb2.TopicDetails)

    async def measure_topic(self, topic: str, *, partition: int | None = None) -> topics_pb2.Amount:
        """The records of a topic or a partition, and what they take on each node's disk and in the bucket."""
        request = topics_pb2.MeasureTopicRequest(topic=topic, partition=partition, with_stored_bytes=True)
        return await self._nodes.call("TopicService/MeasureTopic", request, topics_pb2.Amount)

    async def partition_count(self, topic: str) -> int:
        """That is 1 for a topic that does not exist yet, and for the name of a further partition."""
        try:
            details = await self.topic(topic)
        except Error as error:
            if error.reason != Reason.TOPIC_NOT_FOUND:
                raise
            return 1
        return len(details.partitions) if details.name == topic else 1

    async def create_topic(
        self,
        topic: str,
        *,
        partitions: int = 1,
        max_age: Duration | None = None,
        max_bytes: int | None = None,
        compact: bool | None = None,
        compression: Compression | int | None = None,
        compact_within: Duration | None = None,
        local_age: Duration | None = None,
    ) -> None:
        """Each partition is trimmed to no less than `max_bytes`. With `max_age=0`, age is no limit.

        In a compacted topic, a superseded record is gone within `compact_within`. With a bucket, records
        older than `local_age` are kept only there, and `math.inf` keeps them local while the disks have room.
        """
        settings = topics_pb2.TopicSettings(
            partitions=partitions,
            max_age_ms=optional_milliseconds(max_age),
            max_bytes=max_bytes,
            compact=compact,
            compression=_compression_name(compression),
            compact_within_ms=optional_milliseconds(compact_within),
            local_age_ms=_local_age_ms(local_age),
        )
        await _v2.check_settings_are_known(self._nodes, settings)
        request = topics_pb2.CreateTopicRequest(topic=topic, settings=settings)
        await self._once(
            "TopicService/CreateTopic", request, topics_pb2.CreateTopicResponse, Reason.TOPIC_EXISTS
        )

    async def update_topic(
        self,
        topic: str,
        *,
        partitions: int | None = None,
        max_age: Duration | None = None,
        max_bytes: int | None = None,
        compact: bool | None = None,
        compression: Compression | int | None = None,
        compact_within: Duration | None = None,
        local_age: Duration | None = None,
    ) -> None:
        """Changes the settings that are given. A `compact_within` or `local_age` of 0 is the nodes'."""
        settings = topics_pb2.TopicSettings(
            partitions=partitions,
            max_age_ms=optional_milliseconds(max_age),
            max_bytes=max_bytes,
            compact=compact,
            compression=_compression_name(compression),
            compact_within_ms=optional_milliseconds(compact_within),
            local_age_ms=_local_age_ms(local_age),
        )
        await _v2.check_settings_are_known(self._nodes, settings)
        request = topics_pb2.UpdateTopicRequest(topic=topic, settings=settings)
        await self._change_topic("UpdateTopic", request, topics_pb2.UpdateTopicResponse)

    async def truncate_topic(self, topic: str, before: int, *, partition: int | None = None) -> None:
        """Removes the records below an offset. It needs a partition if the topic has several."""
        request = topics_pb2.TruncateTopicRequest(topic=topic, partition=partition, before_offset=before)
        await self._change_topic("TruncateTopic", request, topics_pb2.TruncateTopicResponse)

    async def erase_key(self, topic: str, key: bytes) -> None:
        """Removes every record that has the key now. `start_cleaning` takes them off the disks."""
        request = topics_pb2.EraseKeyRequest(topic=topic, key=key)
        await self._change_topic("EraseKey", request, topics_pb2.EraseKeyResponse)

    async def delete_topic(self, topic: str) -> None:
        request = topics_pb2.DeleteTopicRequest(topic=topic)
        await self._change_topic(
            "DeleteTopic", request, topics_pb2.DeleteTopicResponse, Reason.TOPIC_NOT_FOUND
        )

    async def groups(self) -> list[admin_pb2.GroupPosition]:
        """Every group's position and lag in each partition."""
        request = admin_pb2.ListGroupsRequest()
        positions: list[admin_pb2.GroupPosition] = []
        while True:
            page = await self._nodes.call_for_page(
                "AdminService/ListGroups", request, admin_pb2.ListGroupsResponse
            )
            positions += page.positions
            if not page.next_page_token:
                return positions
            request.page_token = page.next_page_token

    async def position(self, group: str, topic: str) -> int | None:
        """The next offset that a group will read in one partition, if it has committed any."""
        request = log_pb2.FetchOffsetRequest(group=group, topic=topic)
        answer = await self._nodes.call("LogService/FetchOffset", request, log_pb2.FetchOffsetResponse)
        return answer.offset if answer.HasField("offset") else None

    async def reset_group(self, group: str, topic: str, to: Start, *, partition: int | None = None) -> None:
        request = topics_pb2.ResetGroupRequest(group=group, topic=topic, partition=partition)
        _aim(request, to)
        await self._nodes.call("GroupService/ResetGroup", request, topics_pb2.ResetGroupResponse)

    async def delete_group(self, group: str) -> None:
        request = topics_pb2.DeleteGroupRequest(group=group)
        await self._once(
            "GroupService/DeleteGroup", request, topics_pb2.DeleteGroupResponse, Reason.GROUP_NOT_FOUND
        )

    async def put_subscription(
        self,
        topic: str,
        name: str,
        *,
        tags: Sequence[str] = (),
        ordered_by_key: bool = False,
        lease: Duration | None = None,
        max_attempts: int | None = None,
        backoff: Sequence[Duration] = (),
        dead_letter_topic: str | None = None,
    ) -> subscription_pb2.Subscription:
        """Creates a subscription, or replaces all its settings."""
        request = subscription_pb2.Subscription(
            topic=topic,
            name=name,
            tags=[tags] if isinstance(tags, str) else tags,
            ordered_by_key=ordered_by_key,
            lease_ms=optional_milliseconds(lease),
            max_attempts=max_attempts,
            backoff_ms=[milliseconds(pause) for pause in backoff],
            dead_letter_topic=dead_letter_topic,
        )
        return await self._nodes.call("SubscriptionService/PutSubscription", request, type(request))

    async def subscription(self, topic: str, name: str) -> subscription_pb2.SubscriptionDetails:
        request = subscription_pb2.SubscriptionName(topic=topic, name=name)
        answer = subscription_pb2.SubscriptionDetails
        return await self._nodes.call("SubscriptionService/DescribeSubscription", request, answer)

    async def subscriptions(self, topic: str = "") -> list[subscription_pb2.SubscriptionDetails]:
        """Those of one topic, or of all."""
        request = subscription_pb2.ListSubscriptionsRequest(topic=topic)
        answer = subscription_pb2.ListSubscriptionsResponse
        subscriptions: list[subscription_pb2.SubscriptionDetails] = []
        while True:
            page = await self._nodes.call_for_page("SubscriptionService/ListSubscriptions", request, answer)
            subscriptions += page.subscriptions
            if not page.next_page_token:
                return subscriptions
            request.page_token = page.next_page_token

    async def reset_subscription(
        self, topic: str, name: str, to: Start, *, partition: int | None = None
    ) -> None:
        request = subscription_pb2.ResetSubscriptionRequest(topic=topic, name=name, partition=partition)
        _aim(request, to)
        answer = subscription_pb2.ResetSubscriptionResponse
        await self._nodes.call("SubscriptionService/ResetSubscription", request, answer)

    async def redrive(self, topic: str, name: str) -> int:
        """Gives a subscription its dead letters again, and returns their number."""
        request = subscription_pb2.SubscriptionName(topic=topic, name=name)
        answer = await self._nodes.call(
            "SubscriptionService/Redrive", request, subscription_pb2.RedriveResponse
        )
        return answer.records

    async def delete_subscription(self, topic: str, name: str) -> None:
        request = subscription_pb2.SubscriptionName(topic=topic, name=name)
        answer = subscription_pb2.DeleteSubscriptionResponse
        await self._once(
            "SubscriptionService/DeleteSubscription", request, answer, Reason.SUBSCRIPTION_NOT_FOUND
        )

    async def _once(
        self, method: str, request: Message, answer: type[Answer], once_done: Reason | None
    ) -> None:
        """A retry that is refused with `once_done` has met the effect of an earlier attempt."""
        attempts = Attempts(self._nodes)
        try:
            await self._nodes.call(method, request, answer, attempts=attempts)
        except Error as error:
            if not (once_done and error.reason == once_done and attempts.has_lost_an_answer):
                raise

    async def _change_topic(
        self, method: str, request: _TopicChange, answer: type[Answer], once_done: Reason | None = None
    ) -> None:
        """Each attempt names a revision, so an attempt that arrives late has no effect."""
        details = await self.topic(request.topic)
        topic_id = details.id
        while details.id == topic_id:
            request.revision = details.revision
            try:
                return await self._once(f"TopicService/{method}", request, answer, once_done)
            except Error as error:
                if error.reason != Reason.TOPIC_CHANGED:
                    raise
            details = await self.topic(request.topic)
        if once_done is not Reason.TOPIC_NOT_FOUND:
            raise Error(f"topic {request.topic!r} has been deleted", Reason.TOPIC_NOT_FOUND)
