"""Holds the Python package to the table of cases that the Rust crate is held to."""

import contextlib
import tomllib
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import grpc
import pytest
from conftest import wait_until
from google.rpc.error_details_pb2 import ErrorInfo
from google.rpc.status_pb2 import Status

import raftlog
from raftlog import Batch, Record
from raftlog.v1.log_pb2 import AppendResponse

CASES = tomllib.loads((Path(__file__).parents[2] / "client/tests/cases.toml").read_text())


@contextlib.contextmanager
def nodes_that_answer(answers):
    """Three addresses, which together give these answers to appends."""

    def append(_, call):
        answer = answers.pop(0)
        if answer == "OK":
            return AppendResponse(first_offset=7).SerializeToString()
        if answer.startswith("code:"):
            call.abort(grpc.StatusCode[answer.removeprefix("code:")], "")
        reason, outcome = answer.split()
        status = Status()
        status.details.add().Pack(ErrorInfo(reason=reason, domain="raftlog", metadata={"outcome": outcome}))
        call.set_trailing_metadata([("grpc-status-details-bin", status.SerializeToString())])
        call.abort(grpc.StatusCode.ABORTED, "")

    methods = {"Append": grpc.unary_unary_rpc_method_handler(append)}
    server = grpc.server(
        ThreadPoolExecutor(2), [grpc.method_handlers_generic_handler("raftlog.v1.LogService", methods)]
    )
    addresses = [f"127.0.0.1:{server.add_insecure_port('127.0.0.1:0')}" for _ in range(3)]
    server.start()
    try:
        yield addresses
    finally:
        server.stop(None)


@pytest.mark.parametrize("case", CASES["retries"], ids=lambda case: ", ".join(case["answers"]))
def test_calls_are_retried_as_the_table_says(case):
    left, last = [*case["answers"], "OK"], case["answers"][-1]
    with nodes_that_answer(left) as addresses, raftlog.Client(addresses) as client:
        if last == "OK":
            assert client.append("t", [Record(b"x")]).offset == 7
        else:
            with pytest.raises(raftlog.Error) as raised:
                client.append("t", [Record(b"x")])
            assert raised.value.reason == (None if last.startswith("code:") else last.split()[0])
            assert raised.value.outcome == case.get("outcome", "unknown")
    assert left == ["OK"]


def places(client, topic, partitions):
    stored = [record for partition in range(partitions) for record in client.read(topic, partition=partition)]
    return [record.partition for record in sorted(stored, key=lambda record: record.value)]


def test_every_call_shares_records_out_as_the_table_says(cluster):
    with raftlog.Client(cluster.addresses(17400)) as client:
        calls = {
            "append": client.append,
            "delayed": lambda name, records: client.append(name, records, delay=0),
            "transact": lambda name, records: client.transact({name: records})[0],
            "batch": lambda name, records: client.transact({name: Batch(records, delay=0)})[0],
        }
        for number, case in enumerate(CASES["partitioning"]):
            records = [Record(bytes([place]), key.encode()) for place, key in enumerate(case["keys"])]
            for label, call in calls.items():
                topic, count, expected = f"{label}-{number}", case["partitions"], case["to"]
                client.create_topic(topic, partitions=count)
                assert call(topic + case.get("suffix", ""), records).partition == expected[0], (label, case)
                wait_until(lambda where=(topic, count), to=expected: len(places(client, *where)) >= len(to))
                assert places(client, topic, count) == expected, (label, case)

            with client.producer(topic + case.get("suffix", "")) as producer:
                keyed = [(record, to) for record, to in zip(records, expected, strict=True) if record.key]
                receipts = [producer.send(record.value, key=record.key) for record, _ in keyed]
            assert [receipt.result().partition for receipt in receipts] == [to for _, to in keyed], case
