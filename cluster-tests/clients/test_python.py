"""Our own Python package."""

import asyncio
import re
import signal
import subprocess
import sys
import time
import tomllib
from datetime import datetime, timedelta
from itertools import islice
from pathlib import Path

import pytest
from kafka.partitioner import murmur2

import raftlog
import raftlog.aio
from raftlog import Batch, Outcome, Reason, Record, Start

ROOT = Path(__file__).parents[2]


def connect(cluster, **options):
    return raftlog.Client(cluster.addresses(17400), **options)


def refusal(call, *arguments, **keywords):
    with pytest.raises(raftlog.Error) as raised:
        call(*arguments, **keywords)
    return raised.value


def test_reasons_and_partitions_are_those_of_the_other_clients():
    names = re.findall(r'= "([A-Z_]+)", ', (ROOT / "proto/src/failure.rs").read_text())
    assert list(Reason) == names
    for key in (bytes(range(255 - length, 255)) for length in range(1, 20)):
        assert raftlog.partition_for_key(key, 997) == (murmur2(key) & 0x7FFFFFFF) % 997


def test_the_examples_in_the_readme_run(cluster):
    examples = re.findall(r"```python\n(.*?)```", (ROOT / "python/README.md").read_text(), re.DOTALL)
    assert len(examples) == 7
    subprocess.run([sys.executable, "-c", "\n".join(examples)], env=cluster.environment, check=True)
    assert "two apples" in cluster.run("read", "invoices")


@pytest.mark.parametrize("fault", [signal.SIGKILL, signal.SIGSTOP])
def test_each_record_is_stored_and_read_once_and_in_order_through_a_failover(cluster, fault):
    with connect(cluster, timeout=12) as client, client.consumer("t") as consumer:
        leader = cluster.nodes[client.status().leader]
        with client.producer("t") as producer:
            producer.send(b"0", key=b"0")
            records = [next(consumer)]
            receipts = []
            for number in range(1, 6000):
                receipts.append(producer.send(b"%d" % number, key=b"%d" % (number % 10)))
                if number == 3000:
                    receipts[1000].result()
                    leader.send_signal(fault)
        records += islice(consumer, 5999)
        assert sum(partition.end_offset for partition in client.topic("t").partitions) == 6000
    for key in range(10):
        assert [int(it.value) for it in records if it.key == b"%d" % key] == list(range(key, 6000, 10))
    places = {int(it.value): (it.partition, it.offset) for it in records}
    assert [(it.partition, it.result().offset) for it in receipts] == [places[it] for it in range(1, 6000)]


def test_a_group_resumes_after_what_it_was_given_and_never_in_a_new_topic_of_that_name(cluster):
    with connect(cluster) as client:
        with client.consumer("later", group="g", tags=["a"]) as consumer:
            assert consumer.poll(0.2) == []
            client.append("later", [Record(b"%d" % at, tag=tag) for at, tag in enumerate("abaab")])
            assert [next(consumer).value, next(consumer).value] == [b"0", b"2"]
            consumer.commit()
        assert client.position("g", "later") == 3
        with client.consumer("later", group="g") as consumer:
            assert [it.offset for it in consumer.poll()] == [3, 4]
            client.delete_topic("later")
            client.append("later", [Record(b"new")] * 9)
            assert refusal(consumer.commit).reason == Reason.TOPIC_NOT_FOUND
            assert refusal(next, consumer).reason == Reason.TOPIC_NOT_FOUND


def test_an_error_has_the_reason_the_outcome_and_the_stages(cluster):
    with connect(cluster) as client:
        producer = client.producer("t")
        error = refusal(producer.send, bytes((4 << 20) + 1))
        assert (error.reason, error.outcome, error.details["field"]) == ("TOO_LARGE", "not_written", "value")
        assert producer.send(bytes(4 << 20)).result().flushed
        assert refusal(client.append, "", [Record(b"x")]).reason == Reason.INVALID_REQUEST
        leader = client.status().leader

    address = cluster.addresses(17400).split(",")[list(cluster.nodes).index(leader)]
    with raftlog.Client(address, timeout=3) as client:
        producer = client.producer("u")
        for name in cluster.nodes.keys() - {leader}:
            cluster.nodes[name].send_signal(signal.SIGSTOP)
        receipt = producer.send(b"in doubt")
        error = refusal(producer.flush)
        assert (error.outcome, refusal(receipt.result)) == (Outcome.UNKNOWN, error)
        assert error.reason == Reason.QUORUM_TIMEOUT
        assert error.timings.queue_us == int(error.details["queue_us"])
        assert refusal(producer.send, b"too late").outcome == Outcome.NOT_WRITTEN


def test_a_worker_renews_retries_and_rejects(cluster):
    with connect(cluster) as client:
        client.put_subscription("jobs", "s", lease=1, backoff=[0.01], max_attempts=3)
        client.append("jobs", [Record(name) for name in [b"slow", b"flaky", b"bad", b"broken"]])
        worker, seen = client.worker("jobs", "s", concurrency=8), []

        def handle(job):
            seen.append((job.record.value, job.attempt))
            match seen[-1]:
                case b"slow", _:
                    time.sleep(2.5)
                    worker.stop()
                case b"flaky", 1:
                    raise raftlog.Retry(after=0)
                case b"bad", _:
                    raise raftlog.Reject("no good")
                case b"broken", _:
                    raise KeyError("oops")

        worker.run(handle)
        attempts = {b"bad": 1, b"broken": 3, b"flaky": 2, b"slow": 1}
        assert sorted(seen) == [(name, it + 1) for name, count in attempts.items() for it in range(count)]
        with client.consumer("jobs.s.dead") as dead:
            reasons = {it.value: dict(it.headers)["raftlog:dead-reason"] for it in islice(dead, 2)}
        assert reasons == {b"bad": b"no good", b"broken": b"KeyError: 'oops'"}
        assert (client.subscription("jobs", "s").in_flight, client.redrive("jobs", "s")) == (0, 2)


def test_the_worker_example_writes_each_result_once_through_a_failover(cluster):
    with connect(cluster) as client:
        client.put_subscription("numbers", "squarers", lease=2)
        client.append("numbers", [Record(b"%d" % it) for it in range(300)])
        # A shell's background job passes on that it ignores Ctrl-C.
        command = [
            "env",
            "--default-signal=INT",
            sys.executable,
            ROOT / "examples/python/worker.py",
            "numbers",
        ]
        with (
            subprocess.Popen(command, env=cluster.environment) as worker,
            client.consumer("numbers.squares") as out,
        ):
            try:
                squares = [next(out)]
                cluster.kill_the_leader()
                squares += islice(out, 299)
            finally:
                worker.send_signal(signal.SIGINT)
        assert (worker.returncode, client.topic("numbers.squares").partitions[0].end_offset) == (0, 300)
    assert sorted(int(it.value) for it in squares) == [it**2 for it in range(300)]


def test_asyncio_with_tls_and_a_token_and_more_than_the_outbox_holds(secured):
    async def main():
        addresses = secured.addresses(17400)
        async with raftlog.aio.Client(addresses, ca=secured.ca, token="wrong") as client:
            with pytest.raises(raftlog.Error) as raised:
                await client.topics()
            assert raised.value.reason == Reason.UNAUTHENTICATED
        async with raftlog.aio.Client(addresses, ca=secured.ca, token=secured.token) as client:
            async with await client.producer("large") as producer:
                receipts = [await producer.send(bytes(1 << 20)) for _ in range(34)]
                assert receipts[0].result(timeout=0).offset == 0
            assert (await receipts[-1]).offset == 33
            async with client.consumer("large", start=Start(last=1)) as consumer:
                assert (await anext(consumer)).offset == 33

    asyncio.run(main())


def test_the_admin_calls(cluster):
    with connect(cluster) as client:
        assert refusal(client.create_topic, "t").reason == Reason.TOPIC_EXISTS
        client.create_topic("u", max_age=60)
        client.update_topic("u", partitions=2)
        assert (client.topic("u").settings.max_age_ms, client.partition_count("u")) == (60_000, 2)
        assert client.append("u", [Record(b"x")], deliver_at=datetime.now() + timedelta(1)).offset is None
        client.append("u#1", [Record(b"x", key) for key in [b"a", b"b", b"a", b"a"]], expected_offset=0)
        client.truncate_topic("u", 1, partition=1)
        assert [(it.partition, it.offset) for it in client.find("u", b"a")] == [(1, 3), (1, 2)]
        client.erase_key("u", b"a")
        client.start_cleaning()
        assert client.find("u", b"a") == []

        client.reset_group("g", "u", Start.latest())
        assert [(it.topic, it.offset) for it in client.groups()] == [("u", 0), ("u#1", 4)]
        client.delete_group("g")
        client.put_subscription("u", "s")
        client.reset_subscription("u", "s", Start.latest())
        assert [(it.settings.name, it.backlog) for it in client.subscriptions()] == [("s", 0)]
        client.delete_subscription("u", "s")
        client.delete_topic("u")
        assert (client.groups(), client.subscriptions(), len(client.topics())) == ([], [], 4)

        successor, leaving = cluster.nodes.keys() - {client.status().leader}
        client.transfer_leader(successor)
        client.remove_member(leaving)
        assert (client.status().leader, len(client.members())) == (successor, 2)


def test_easy_slips_lose_no_record(cluster):
    with connect(cluster) as client:
        producer = client.producer("unflushed")
        for _ in range(20_000):
            producer.send(b"x" * 100, key=None, tag="paid")
    assert "is closed" in str(refusal(client.topics))

    async def handle(job):
        pass

    with connect(cluster) as client, client.consumer("unflushed", tags="paid") as consumer:
        assert len(list(islice(consumer, 20_000))) == 20_000
        with pytest.raises(TypeError, match="needs the worker of"):
            client.worker("unflushed", "s").run(handle)


def test_a_producer_never_writes_to_a_topic_that_was_made_again(cluster):
    with connect(cluster) as client:
        client.create_topic("remade", partitions=4)
        producers = [client.producer("remade") for _ in range(4)]
        client.delete_topic("remade")
        client.create_topic("remade", partitions=2)
        for producer, key in zip(producers, [b"a", b"b", b"c", b"d"], strict=True):
            with pytest.raises(raftlog.Error) as refused, producer:
                producer.send(b"meant for the old topic", key=key)
            assert refused.value.reason == Reason.TOPIC_NOT_FOUND
    assert cluster.run("read", "remade") == ""
    assert "remade#2" not in cluster.run("topics") and "remade#3" not in cluster.run("topics")


def test_a_producer_that_created_its_topic_does_not_create_it_again(cluster):
    with connect(cluster) as client:
        producer = client.producer("remade")
        producer.send(b"first").result()
        client.delete_topic("remade")
        with pytest.raises(raftlog.Error) as refused, producer:
            producer.send(b"second")
        assert refused.value.reason == Reason.TOPIC_NOT_FOUND
        assert refusal(client.topic, "remade").reason == Reason.TOPIC_NOT_FOUND


def test_the_package_has_the_version_of_the_crates():
    assert (
        raftlog.__version__
        == tomllib.loads((ROOT / "Cargo.toml").read_text())["workspace"]["package"]["version"]
    )


def test_keys_follow_a_count_of_partitions_that_has_just_changed(cluster):
    ann = [Record(b"x", b"ann")]
    with connect(cluster) as client, connect(cluster) as other:
        early = client.producer("u")
        other.create_topic("u", partitions=3)
        assert early.send(b"x", key=b"ann").result().partition == raftlog.partition_for_key(b"ann", 3)
        for count in (3, 4, 7):
            other.update_topic("u", partitions=count)
            client.topic("u")  # the node in use has heard of it
            written = client.append("u", ann) if count == 4 else client.transact({"u": ann})[0]
            assert written.partition == raftlog.partition_for_key(b"ann", count)
        assert client.append("u", ann, partition=0).partition == 0
        assert client.append("u#0", ann, partition=0).offset == client.topic("u").partitions[0].end_offset - 1
        for topic, partition in [("u", 7), ("u#0", 1), ("missing", 2)]:
            assert refusal(client.append, topic, ann, partition=partition).reason == Reason.TOPIC_NOT_FOUND
            assert refusal(client.producer, topic, partition=partition).reason == Reason.TOPIC_NOT_FOUND
        assert len(client.topics()) == 4 + 7


def test_a_batch_whose_keys_span_partitions_is_all_or_nothing(cluster):
    spanning = [Record(b"x", b"%d" % key) for key in range(20)]
    with connect(cluster) as client:
        assert refusal(client.append, "t", spanning, expected_offset=0).reason == Reason.INVALID_REQUEST
        late = Batch([Record(b"x")], expected_offset=5)
        assert refusal(client.transact, {"t": spanning, "u": late}).reason == Reason.OFFSET_MISMATCH
        assert [it.end_offset for it in client.topic("t").partitions] == [0] * 4


def test_every_new_client_can_delay_a_record(cluster):
    for _ in range(100):
        with raftlog.Client(cluster.addresses(17400)) as client:
            client.append("later", [Record(b"x")], delay=timedelta(hours=1))
    assert len(cluster.json("delayed", "list")) == 100


def test_a_transaction_takes_conditions_positions_and_delays(cluster):
    with connect(cluster, timeout=timedelta(seconds=20)) as client:
        client.create_topic("u", max_age=timedelta(days=1))
        assert client.topic("u").settings.max_age_ms == 86_400_000
        client.append("t", (Record(b"in") for _ in range(3)), partition=2)
        with client.consumer("t", group="g") as consumer:
            assert len(consumer.poll(timedelta(minutes=1))) == 3
            appends = {
                "u": Batch([Record(b"out")], expected_offset=0),
                "later": Batch([Record(b"out")], delay=timedelta(hours=1)),
            }
            began_ms = time.time() * 1000
            assert [it.offset for it in client.transact(appends, positions=consumer.positions())] == [0, None]
        assert client.position("g", "t#2") == 3
        (pending,) = cluster.json("delayed", "list")
        assert began_ms - 2 <= pending["deliver_at_ms"] - 3_600_000 <= time.time() * 1000 + 20_000

        again = refusal(client.transact, appends, positions=[raftlog.Position("g", "t", 0, partition=2)])
        assert (again.reason, client.position("g", "t#2")) == (Reason.OFFSET_MISMATCH, 3)


def test_a_named_producer_resumes_exactly_after_any_crash_in_all_partitions(cluster):
    relay = """
import os, raftlog
client = raftlog.Client()
first = client.describe_producer("t", "relay").next_sequence
with client.producer("t", name="relay", sequence=first) as producer:
    for number in range(first, 30_000):
        receipt = producer.send(b"%d" % number, key=b"%d" % (number % 50) if number % 3 else None)
        if number == first + 3000:
            receipt.result()
        if number == first + 7000:
            os._exit(9)
"""
    runs = []
    while not runs or runs[-1][0]:
        runs.append(cluster.run_program(relay))
        assert runs[-1][0] in (0, 9) or "has stored" in runs[-1][2] or "sequence" in runs[-1][2], runs[-1]
    assert len(runs) > 3
    assert sorted(map(int, cluster.run("read", "t").split())) == list(range(30_000))
    with connect(cluster) as client:
        assert refusal(client.producer, "t", name="relay").details == {"next_sequence": "30000"}
        one, other = (client.producer("t", name="relay", sequence=30_000) for _ in range(2))
        one.send(b"one", key=b"k").result()
        assert refusal(other.send(b"other", key=b"k").result).reason == Reason.SEQUENCE_MISMATCH
