"""Records, groups, administration and security, through librdkafka."""

import subprocess

import kafka
import pytest
from confluent_kafka import Consumer, KafkaError, KafkaException, Producer, TopicPartition
from confluent_kafka.admin import (
    AdminClient,
    AlterConfigOpType,
    ConfigEntry,
    ConfigResource,
    NewPartitions,
    NewTopic,
)


def member(cluster, **settings):
    usual = {"bootstrap.servers": cluster.servers, "group.id": "g", "heartbeat.interval.ms": 100}
    consumer = Consumer(usual | {key.replace("_", "."): value for key, value in settings.items()})
    consumer.subscribe(["t"])
    return consumer


def owned(consumer):
    return {partition.partition for partition in consumer.assignment()}


def share_out(*members):
    while sorted(len(owned(it)) for it in members) != [4 // len(members)] * len(members):
        for consumer in members:
            consumer.poll(0.05)


def code_of(future):
    return future.exception(30).args[0].code()


def test_records_come_back_unchanged_in_every_codec(cluster):
    records = [
        (None, b"x" * 1000, [("twice", b"a"), ("null", None), ("twice", b""), ("raftlog:time", b"1")], 2000),
        (b"", None, None, 1000),
        (b"k", b"", None, 3000),
    ]
    codecs = ["none", "gzip", "snappy", "lz4", "zstd"]
    for codec, acks in zip(codecs, [1, 1, -1, -1, 0], strict=True):
        producer = Producer({"bootstrap.servers": cluster.servers, "compression.type": codec, "acks": acks})
        for key, value, headers, time_ms in records:
            producer.produce("t", value, key, partition=3, headers=headers, timestamp=time_ms)
        assert producer.flush(30) == 0
    consumer = Consumer({"bootstrap.servers": cluster.servers, "group.id": "g", "check.crcs": True})
    consumer.assign([TopicPartition("t", 3, 0)])
    read = consumer.consume(len(records) * len(codecs), 30)
    assert [(it.key(), it.value(), it.headers(), it.timestamp()[1]) for it in read] == records * len(codecs)
    assert consumer.offsets_for_times([TopicPartition("t", 3, 2001)], 30)[0].offset == 2


def test_a_compacted_topic_is_read_to_its_end_across_gaps(cluster):
    cluster.run("topic", "create", "c", "--compact")
    kcat = ["kcat", "-b", cluster.servers, "-t", "c", "-K", ":", "-Z"]
    subprocess.run([*kcat, "-P"], input=b"a:1\nb:1\na:2\nb:\nerased:1\n", check=True)
    cluster.run("topic", "erase", "c", "--key", "erased", "--yes")
    cluster.run("clean")
    assert subprocess.check_output([*kcat, "-C", "-e", "-q", "-f", "%o %k %s,"]) == b"2 a 2,3 b NULL,"
    assert subprocess.check_output([*kcat, "-C", "-e", "-q", "-o", "4"]) == b""


def test_a_cooperative_member_keeps_half_of_its_partitions_and_gets_the_rest_back(cluster):
    first = member(cluster, partition_assignment_strategy="cooperative-sticky")
    share_out(first)
    second = member(cluster, partition_assignment_strategy="cooperative-sticky")
    share_out(first, second)
    assert owned(first) | owned(second) == {0, 1, 2, 3}
    second.close()
    share_out(first)
    first.close()


def test_a_static_member_comes_back_to_its_partitions_with_no_rebalance(cluster):
    staying, leaving = member(cluster, group_instance_id="a"), member(cluster, group_instance_id="b")
    share_out(staying, leaving)
    before = owned(leaving)
    leaving.close()
    back = member(cluster, group_instance_id="b")
    # The other member is not polled, so a rebalance could not end.
    while not owned(back):
        back.poll(0.05)
    assert owned(back) == before
    back.close()
    staying.close()


def test_topics_and_their_settings(cluster):
    admin = AdminClient({"bootstrap.servers": cluster.servers})

    def create(name, **options):
        return admin.create_topics([NewTopic(name, 2, **options)])[name]

    def alter(name, value):
        entry = ConfigEntry(name, value, incremental_operation=AlterConfigOpType.SET)
        resource = ConfigResource("topic", "new", incremental_configs=[entry])
        admin.incremental_alter_configs([resource])[resource].result(30)

    create("new", config={"retention.ms": "60000", "segment.ms": "1"}).result(30)
    assert code_of(create("new")) == KafkaError.TOPIC_ALREADY_EXISTS
    assert code_of(create("other", config={"retention.ms": "soon"})) == KafkaError.INVALID_CONFIG
    assert code_of(create("other", replication_factor=4)) == KafkaError.INVALID_REPLICATION_FACTOR
    admin.create_partitions([NewPartitions("new", 3)])["new"].result(30)
    assert len(admin.list_topics(timeout=30).topics["new"].partitions) == 3

    for policy, max_age_ms in [("compact", None), ("compact,delete", 60000)]:
        alter("cleanup.policy", policy)
        ours = cluster.json("topic", "describe", "new")
        assert (ours["compact"], ours["max_age_ms"]) == (True, max_age_ms)
    cluster.run("topic", "update", "new", "--max-age", "1h")
    resource = ConfigResource("topic", "new")
    theirs = admin.describe_configs([resource])[resource].result(30)
    assert (theirs["retention.ms"].value, theirs["cleanup.policy"].value) == ("3600000", "compact,delete")

    admin.delete_topics(["new"])["new"].result(30)
    assert list(admin.list_topics(timeout=30).topics) == ["t"]


def test_groups_are_listed_described_and_deleted_once_empty(cluster):
    admin, consumer = AdminClient({"bootstrap.servers": cluster.servers}), member(cluster)
    share_out(consumer)
    consumer.commit(offsets=[TopicPartition("t", 1, 0)], asynchronous=False)
    assert [group.group_id for group in admin.list_consumer_groups().result(30).valid] == ["g"]
    (described,) = admin.describe_consumer_groups(["g"])["g"].result(30).members
    assert len(described.assignment.topic_partitions) == 4
    assert code_of(admin.delete_consumer_groups(["g"])["g"]) == KafkaError.NON_EMPTY_GROUP
    consumer.close()
    admin.delete_consumer_groups(["g"])["g"].result(30)
    assert (admin.list_consumer_groups().result(30).valid, cluster.json("groups")) == ([], [])


def test_a_transactional_producer_stops_at_once(cluster):
    producer = Producer({"bootstrap.servers": cluster.servers, "transactional.id": "x"})
    with pytest.raises(KafkaException) as refusal:
        producer.init_transactions(30)
    assert refusal.value.args[0].fatal()


def test_a_secured_cluster_takes_only_tls_with_a_token(secured):
    def write(protocol, password):
        settings = {"security.protocol": protocol, "ssl.ca.location": secured.ca, "sasl.mechanisms": "PLAIN"}
        settings |= {"sasl.username": "anyone", "sasl.password": password, "message.timeout.ms": 3000}
        flags = [word for key, value in settings.items() for word in ("-X", f"{key}={value}")]
        command = ["kcat", "-b", secured.servers, "-P", "-t", "t", "-p", "0", *flags]
        return subprocess.run(command, input=protocol.encode()).returncode

    assert write("SASL_SSL", secured.token) == 0
    assert write("SASL_SSL", "wrong") and write("SSL", "none") and write("SASL_PLAINTEXT", secured.token)
    consumer = kafka.KafkaConsumer(
        "t",
        bootstrap_servers=secured.servers.split(","),
        auto_offset_reset="earliest",
        security_protocol="SASL_SSL",
        ssl_cafile=str(secured.ca),
        sasl_mechanism="PLAIN",
        sasl_plain_username="anyone",
        sasl_plain_password=secured.token,
    )
    assert next(consumer).value == b"SASL_SSL"
    consumer.close()
    assert secured.run("read", "t") == "SASL_SSL\n"
