"""The Python package on thin links, and beside nodes that are frozen or cut off."""

import contextlib
import os
import signal
import socket
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from itertools import islice

import pytest

import raftlog
from raftlog import Record


class Link:
    """Relays to each node. All its connections share one rate in each direction."""

    def __init__(self, cluster, bytes_per_s):
        self.bytes_per_s = bytes_per_s
        self.carried = {"up": 0, "down": 0}
        self.turns = {"up": threading.Lock(), "down": threading.Lock()}
        self.sockets = [socket.create_server(("127.0.0.1", 0)) for _ in cluster.nodes]
        self.addresses = [f"127.0.0.1:{listener.getsockname()[1]}" for listener in self.sockets]
        for place, listener in enumerate(self.sockets):
            listener.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 32 << 10)
            self.start(self.accept, listener, (cluster.host, 17400 + place))

    def start(self, work, *arguments):
        def until_closed():
            with contextlib.suppress(OSError):
                work(*arguments)

        threading.Thread(target=until_closed, daemon=True).start()

    def accept(self, listener, node):
        while True:
            near, far = listener.accept()[0], socket.socket()
            far.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 32 << 10)
            far.connect(node)
            self.sockets += [near, far]
            self.start(self.pump, near, far, "up")
            self.start(self.pump, far, near, "down")

    def pump(self, source, sink, direction):
        while data := source.recv(4096):
            with self.turns[direction]:
                time.sleep(len(data) / self.bytes_per_s)
                self.carried[direction] += len(data)
            sink.sendall(data)
        sink.shutdown(socket.SHUT_WR)

    def close(self):
        for each in self.sockets:
            each.close()


def test_transfers_that_outlast_the_timeout_cross_the_thinnest_link_once(cluster):
    """Each has a link of its own, and takes about four times the client's timeout."""
    size = 1 << 20
    with raftlog.Client(cluster.addresses(17400)) as client:
        client.create_topic("wide", partitions=16)
        client.append("wide", [Record(bytes(size // 256), os.urandom(4)) for _ in range(256)])
        client.append("large", [Record(bytes(size))])

    def consume(client, topic, count):
        with client.consumer(topic, group="g") as consumer:
            next(consumer)
            consumer.commit()
            assert len(list(islice(consumer, count - 1))) == count - 1

    def produce(client):
        with client.producer("t") as producer:
            for _ in range(16):
                producer.send(bytes(size // 16))

    def work(client):
        worker = client.worker("large", "s")
        worker.run(lambda _: worker.stop())

    def crossings(direction, transfer):
        with (
            contextlib.closing(Link(cluster, 65_000)) as link,
            raftlog.Client(link.addresses, timeout=4) as client,
        ):
            transfer(client)
            return link.carried[direction] / size

    transfers = [
        ("down", lambda client: consume(client, "wide", 256)),
        ("down", lambda client: consume(client, "large", 1)),
        ("down", lambda client: client.read("large")),
        ("down", work),
        ("up", lambda client: client.append("up", [Record(bytes(size))])),
        ("up", produce),
    ]
    with ThreadPoolExecutor(len(transfers)) as threads:
        times = list(threads.map(crossings, *zip(*transfers, strict=True)))
    assert all(1 <= each < 1.3 for each in times), times


def test_an_upload_that_fills_the_link_is_not_taken_for_a_frozen_leader(cluster):
    """The leader has changed since the client last asked any node for it."""
    size = 1 << 19
    with (
        contextlib.closing(Link(cluster, 65_000)) as link,
        raftlog.Client(link.addresses, timeout=4) as client,
    ):
        client.append("t", [Record(b"first")])
        leader = cluster.json("status")["leader"]
        cluster.run("leader", "transfer", next(name for name in cluster.nodes if name != leader))
        client.append("t", [Record(bytes(size))])
        assert link.carried["up"] < 1.3 * size


def test_every_kind_of_call_leaves_a_frozen_leader_on_the_other_nodes_word(cluster, monkeypatch):
    """With these options, no ping and no deadline ends within the test's own timeout."""
    options = raftlog._node._channel_options(0)
    monkeypatch.setattr(
        raftlog._node, "_channel_options", lambda _: [it for it in options if "keepalive" not in it[0]]
    )
    names, leader = list(cluster.nodes), cluster.json("status")["leader"]
    addresses = cluster.addresses(17400).split(",")
    addresses.insert(0, addresses.pop(names.index(leader)))
    with contextlib.ExitStack() as stack:
        sender, reader, caller, working, unused = (
            stack.enter_context(raftlog.Client(addresses, timeout=3600)) for _ in range(5)
        )
        producer, consumer = sender.producer("u"), stack.enter_context(reader.consumer("u"))
        producer.send(b"before").result()
        assert next(consumer).value == b"before" and caller.topics() and working.topics()
        cluster.nodes[leader].send_signal(signal.SIGSTOP)

        worker = working.worker("u", "s")
        calls = [
            lambda: producer.send(b"after").result().offset,
            lambda: next(consumer).offset,
            lambda: caller.partition_count("u"),
            lambda: worker.run(lambda _: worker.stop()) or 1,
        ]
        with ThreadPoolExecutor(len(calls)) as threads:
            assert list(threads.map(lambda call: call(), calls)) == [1] * len(calls)
        assert unused.read("u")[1].value == b"after"


def test_every_call_gives_up_on_a_cluster_that_is_frozen_whole(cluster):
    with raftlog.Client(cluster.addresses(17400), timeout=1) as client:
        producer = client.producer("t")
        for node in cluster.nodes.values():
            node.send_signal(signal.SIGSTOP)
        for _ in range(20):
            producer.send(bytes(1 << 20))
        with pytest.raises(TimeoutError):
            producer.flush(timeout=0)
        calls = [
            producer.flush,
            lambda: client.read("t"),
            lambda: client.append("t", [Record(b"x")], delay=1),
            lambda: next(client.consumer("t")),
            lambda: client.worker("t", "s").run(print),
        ]
        with ThreadPoolExecutor(len(calls)) as threads:
            for failure in [threads.submit(call) for call in calls]:
                assert isinstance(failure.exception(), raftlog.Error)
