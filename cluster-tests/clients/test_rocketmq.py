"""The official RocketMQ client, with each kind of message and of consumer, and through a leader kill."""

import asyncio
import socket
import ssl
import time

import pytest

# At its start the client opens a socket toward a public address, to learn its own.
assert [name for _, name in socket.if_nameindex()] == ["lo"], "run this in a network namespace of its own"

import rocketmq  # noqa: E402
from rocketmq import ConsumeResult, FilterExpression, TransactionResolution  # noqa: E402
from rocketmq.v5.client.connection import RpcClient  # noqa: E402
from rocketmq.v5.util import Misc  # noqa: E402

Misc._Misc__LOCAL_IP = "127.0.0.1"


@pytest.fixture
def start():
    """Starts a client, and shuts it down after the test."""
    clients = []
    # If a route arrives before the client has attached its callback, the client opens its telemetry stream
    # on this thread, and expects its own event loop here.
    asyncio.set_event_loop(RpcClient().get_channel_io_loop())

    def started(client):
        client.startup()
        clients.append(client)
        return client

    yield started
    for client in clients:
        client.shutdown()
    asyncio.set_event_loop(None)


def configured(cluster, namespace=""):
    endpoints = cluster.addresses(17800).replace(",", ";")
    return rocketmq.ClientConfiguration(endpoints, rocketmq.Credentials(), namespace)


def message(body, **fields):
    made = rocketmq.Message()
    made.topic, made.body = "t", body.encode()
    for name, value in fields.items():
        setattr(made, name, value)
    return made


def simple_consumer(configuration, group="g", topic="t", tags="*"):
    return rocketmq.SimpleConsumer(configuration, group, {topic: FilterExpression(tags)}, await_duration=1)


def take(consumer, count):
    """Receives and acknowledges so many messages."""
    taken = []
    while len(taken) < count:
        for each in consumer.receive(count - len(taken), 30):
            assert not each.corrupted
            consumer.ack(each)
            taken.append(each)
    return taken


def bodies(messages):
    return [each.body.decode() for each in messages]


def wait_until(condition):
    while not condition():
        time.sleep(0.05)


class Listener(rocketmq.MessageListener):
    def __init__(self, fails):
        self.fails, self.seen = fails, []

    def consume(self, message):
        self.seen.append((message.body.decode(), message.delivery_attempt))
        return ConsumeResult.FAILURE if self.fails(*self.seen[-1]) else ConsumeResult.SUCCESS


class Checker(rocketmq.TransactionChecker):
    def check(self, message):
        return TransactionResolution.COMMIT if message.body == b"orphan" else TransactionResolution.ROLLBACK


def test_normal_and_delayed_messages_with_a_filter_and_a_recall(cluster, start):
    producer = start(rocketmq.Producer(configured(cluster), ("t",)))
    consumer = start(simple_consumer(configured(cluster), tags="red || blue"))
    due = int(time.time()) + 3
    recalled = producer.send(message("recalled", tag="red", delivery_timestamp=due))
    assert producer.recall_message("t", recalled.recall_handle) == recalled.message_id
    delayed = producer.send(message("delayed", tag="blue", delivery_timestamp=due))
    producer.send(message("unwanted", tag="green"))
    sent = message("normal", tag="red", keys="ann")
    sent.add_property("region", "north")
    producer.send(sent)

    first = consumer.receive(1, 60)[0]
    assert (first.message_id, first.keys, first.properties) == (sent.message_id, {"ann"}, {"region": "north"})
    consumer.change_invisible_duration(first, 1)
    assert sorted((each.body, each.delivery_attempt) for each in take(consumer, 2)) == [
        (b"delayed", 1),
        (b"normal", 2),
    ]
    assert time.time() >= due and consumer.receive(9, 30) == []
    with pytest.raises(Exception, match="may have been delivered"):
        producer.recall_message("t", delayed.recall_handle)
    assert cluster.run("find", "t", "ann") == "normal\n"


def test_transactions_and_the_check_back(cluster, start):
    producer = start(rocketmq.Producer(configured(cluster), ("t",), checker=Checker()))
    for body, end in [
        ("rolled back", "rollback"),
        ("committed", "commit"),
        ("bad orphan", ""),
        ("orphan", ""),
    ]:
        transaction = producer.begin_transaction()
        producer.send(message(body), transaction)
        if end:
            getattr(transaction, end)()
    assert cluster.run("read", "t") == "committed\n"
    assert bodies(take(start(simple_consumer(configured(cluster))), 2)) == ["committed", "orphan"]
    wait_until(lambda: cluster.json("delayed", "list") == [])
    assert sorted(cluster.run("read", "t").splitlines()) == ["committed", "orphan"]


def test_a_push_consumer_keeps_order_through_retries_and_gives_up_in_the_end(cluster, start):
    settings = ["--max-attempts", "2", "--backoff", "1s", "--dead-letter-topic", "%DLQ%g"]
    cluster.run("subscription", "create", "t", "g", *settings)
    producer = start(rocketmq.Producer(configured(cluster), ("t",)))
    for body in ["a1", "a2", "b1", "b2"]:
        producer.send(message(body, message_group=body[0]))
    listener = Listener(fails=lambda body, attempt: body == "b1" or (body, attempt) == ("a1", 1))
    start(rocketmq.PushConsumer(configured(cluster), "g", listener, {"t": FilterExpression()}))
    wait_until(lambda: len(listener.seen) == 6)
    for group in "ab":
        expected = [(group + "1", 1), (group + "1", 2), (group + "2", 1)]
        assert [each for each in listener.seen if each[0][0] == group] == expected
    assert bodies(take(start(simple_consumer(configured(cluster), "undertaker", "%DLQ%g")), 1)) == ["b1"]


def test_a_push_consumers_lease_is_renewed_for_as_long_as_it_works(cluster, start):
    cluster.run("append", "t", text="slow")
    listener = Listener(fails=lambda *_: time.sleep(24))
    start(rocketmq.PushConsumer(configured(cluster), "g", listener, {"t": FilterExpression()}))
    wait_until(lambda: listener.seen)
    wait_until(lambda: cluster.json("subscription", "describe", "t", "g")["in_flight"] == 0)
    assert listener.seen == [("slow", 1)]
    assert cluster.json("subscription", "describe", "t", "g")["retrying"] == 0


@pytest.mark.parametrize("calls_the_leader", [False, True])
def test_a_leader_kill_costs_a_producer_nothing(cluster, start, calls_the_leader):
    # The client keeps to the first address that answers.
    cluster.run("leader", "transfer", "n1" if calls_the_leader else "n2")
    producer = start(rocketmq.Producer(configured(cluster), ("t",)))
    values = [str(number) for number in range(100)]
    for value in values:
        if value == "50":
            cluster.kill_the_leader()
        producer.send(message(value, message_group="g"))
    assert bodies(take(start(simple_consumer(configured(cluster))), 100)) == values


def test_a_namespace_goes_in_front_of_names(cluster, start):
    configuration = configured(cluster, namespace="shop")
    start(rocketmq.Producer(configuration, ("t",))).send(message("one"))
    assert bodies(take(start(simple_consumer(configuration)), 1)) == ["one"]
    assert [(each["topic"], each["name"]) for each in cluster.json("subscription", "list")] == [
        ("shop%t", "shop%g")
    ]


def test_an_unsecured_node_takes_tls_too(cluster):
    context = ssl.create_default_context()
    context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
    context.set_alpn_protocols(["h2"])
    with context.wrap_socket(socket.create_connection((cluster.host, 17800))) as connection:
        assert connection.selected_alpn_protocol() == "h2"


def test_access_keys_and_tls(secured, start, monkeypatch, caplog):
    monkeypatch.setenv("GRPC_DEFAULT_SSL_ROOTS_FILE_PATH", str(secured.ca))

    def send(key, secret, tls=True):
        # This client checks the certificate against all that it was given, so that must be one address.
        configuration = rocketmq.ClientConfiguration(
            f"{secured.host}:17801", rocketmq.Credentials(key, secret)
        )
        start(rocketmq.Producer(configuration, ("t",), tls_enable=tls)).send(message("one"))

    send("admin", secured.token)
    for key, secret in [("admin", "a wrong secret"), ("nobody", secured.token), ("", "")]:
        caplog.clear()
        with pytest.raises(Exception, match="failed to fetch"):
            send(key, secret)
        assert "must be a token's name" in caplog.text
    with pytest.raises(Exception, match="failed to fetch"):
        send("admin", secured.token, tls=False)
    assert secured.run("read", "t") == "one\n"
