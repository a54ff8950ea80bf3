"""Our own Python package on topics with many partitions, and with a compression or times of their own."""

import asyncio
import math
from itertools import islice

import pytest

import raftlog
import raftlog.aio
from raftlog import Reason, Record, Start
from raftlog._nodes import Nodes
from raftlog._streams import Follower, FollowPartitions
from raftlog.v1 import topics_pb2


def connect(cluster):
    return raftlog.Client(cluster.addresses(17400))


def put(client, partition, value):
    client.append(f"wide#{partition}", [Record(value)])


def take(consumer, count):
    """The next records, by partition, and in the order of arrival within each."""
    records = sorted(islice(consumer, count), key=lambda record: record.partition)
    return [(record.partition, record.value) for record in records]


def note_calls(monkeypatch, owner, name):
    """Returns a list that gets the first argument of each call of a method."""
    calls = []
    method = getattr(owner, name)

    def noting(self, first, *others, **keywords):
        calls.append(first)
        return method(self, first, *others, **keywords)

    monkeypatch.setattr(owner, name, noting)
    return calls


def test_a_thousand_partitions_take_two_streams_through_a_failover_and_growth(cluster, monkeypatch):
    streams = note_calls(monkeypatch, Follower, "run")
    with connect(cluster) as client:
        client.create_topic("wide", partitions=990)
        for partition in [0, 1, 989]:
            put(client, partition, b"a")
        with client.consumer("wide") as consumer:
            assert take(consumer, 3) == [(0, b"a"), (1, b"a"), (989, b"a")]
            put(client, 989, b"b")
            cluster.kill_the_leader()
            client.update_topic("wide", partitions=1000)
            put(client, 989, b"c")
            put(client, 999, b"d")
            assert take(consumer, 3) == [(989, b"b"), (989, b"c"), (999, b"d")]
    assert len(streams) == 2


def test_a_commit_touches_only_the_partitions_that_have_moved(cluster, monkeypatch):
    with connect(cluster) as client:
        client.create_topic("wide", partitions=200)
        put(client, 7, b"before the group")
        client.reset_group("g", "wide", Start.latest())
        calls = note_calls(monkeypatch, Nodes, "call")
        for value in [b"a", b"b"]:
            put(client, 7, value)
            with client.consumer("wide", group="g") as consumer:
                assert take(consumer, 1) == [(7, value)]
                consumer.commit()
                consumer.commit()
        assert calls.count("LogService/CommitOffset") == 2
        assert client.position("g", "wide#7") == 3


def test_a_trimmed_position_in_any_partition_is_an_error(cluster):
    with connect(cluster) as client:
        client.create_topic("wide", partitions=3)
        put(client, 2, b"gone")
        client.truncate_topic("wide", 1, partition=2)
        with (
            client.consumer("wide", start=Start(offset=0)) as consumer,
            pytest.raises(raftlog.Error) as raised,
        ):
            next(consumer)
        assert raised.value.reason == Reason.OFFSET_OUT_OF_RANGE


def test_nodes_without_the_shared_call_are_read_one_partition_to_a_stream(cluster, monkeypatch):
    monkeypatch.setattr(FollowPartitions, "method", "NoSuchCall")
    with connect(cluster) as client, client.consumer("wide") as consumer:
        client.create_topic("wide", partitions=3)
        for partition in range(3):
            put(client, partition, b"a")
        assert take(consumer, 3) == [(0, b"a"), (1, b"a"), (2, b"a")]
        client.update_topic("wide", partitions=4)
        put(client, 3, b"b")
        assert take(consumer, 1) == [(3, b"b")]


def test_both_clients_set_and_report_a_compression(cluster):
    async def update():
        async with raftlog.aio.Client(cluster.addresses(17400)) as client:
            await client.update_topic("packed", compression="zstd")
            await client.update_topic("packed", partitions=2)
            return (await client.topic("packed")).settings.compression

    with connect(cluster) as client:
        assert client.topic("t").settings.compression == topics_pb2.COMPRESSION_PRODUCER
        client.create_topic("packed", compression="lz4")
        assert client.topic("packed").settings.compression == topics_pb2.COMPRESSION_LZ4
        client.append("packed", [Record(b"again " * 1000)])
        assert cluster.run("read", "packed") == "again " * 1000 + "\n"
        with pytest.raises(ValueError, match="brotli"):
            client.update_topic("packed", compression="brotli")
    assert asyncio.run(update()) == topics_pb2.COMPRESSION_ZSTD


def test_a_topics_deadline_and_local_age_are_set_and_given_back(cluster):
    with connect(cluster) as client:
        client.create_topic("table", compact=True, compact_within=60, local_age=3600)
        settings = client.topic("table").settings
        assert (settings.compact_within_ms, settings.local_age_ms) == (60_000, 3_600_000)
        client.update_topic("table", compact_within=0, local_age=math.inf)
        settings = client.topic("table").settings
        assert (settings.HasField("compact_within_ms"), settings.local_age_ms) == (False, 2**63 - 1)


def test_a_topic_is_measured_on_the_disks_and_in_the_bucket(cluster):
    with connect(cluster) as client:
        client.create_topic("measured")
        client.append("measured", [Record(b"x" * 1000)])
        amount = client.measure_topic("measured")
        assert (amount.records, amount.bucket_bytes, amount.is_estimate) == (1, 0, False)
        assert amount.local_bytes > 1000
