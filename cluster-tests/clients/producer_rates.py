"""Usage: RAFTLOG=BINARY python producer_rates.py. Compares our Python producer with kafka-python's."""

import statistics
import tempfile
import time
from contextlib import closing, contextmanager
from pathlib import Path

from conftest import running
from kafka import KafkaProducer

import raftlog

ROUNDS = 3
RECORDS = 100_000


def rate(send, flush):
    send()
    flush()
    began = time.perf_counter()
    for _ in range(RECORDS):
        send()
    flush()
    return RECORDS / (time.perf_counter() - began)


def ours(cluster, value):
    with raftlog.Client(cluster.addresses(17400)) as client:
        producer = client.producer("ours")
        return rate(lambda: producer.send(value), producer.flush)


def kafka_python(cluster, value):
    settings = {"acks": "all", "batch_size": 1_000_000, "linger_ms": 5}
    with closing(KafkaProducer(bootstrap_servers=cluster.servers, **settings)) as producer:
        return rate(lambda: producer.send("theirs", value), producer.flush)


with tempfile.TemporaryDirectory() as root, contextmanager(running)(Path(root), is_secured=False) as cluster:
    for size in (128, 1024):
        rounds = [(ours(cluster, bytes(size)), kafka_python(cluster, bytes(size))) for _ in range(ROUNDS)]
        own, other = map(statistics.median, zip(*rounds, strict=True))
        print(f"{size} B: raftlog {own:.0f}/s, kafka-python {other:.0f}/s ({own / other:.1f} times)")
