"""Each client writes and reads in a group while the leader is killed, with no loss, repeat or reordering."""

import asyncio
import subprocess
import time

import aiokafka
import confluent_kafka
import kafka

COUNT = 2000
VALUES = [b"%d" % number for number in range(COUNT)]


def assert_whole(cluster, seen):
    """`seen` has the partition and value of each record that the group read."""
    for partition in range(4):
        assert [value for at, value in seen if at == partition] == VALUES[partition::4]
    assert [(group["offset"], group["lag"]) for group in cluster.json("groups")] == [(COUNT // 4, 0)] * 4


def test_confluent_kafka(cluster):
    servers, seen, errors = {"bootstrap.servers": cluster.servers}, [], []
    producer = confluent_kafka.Producer(servers | {"enable.idempotence": True, "batch.num.messages": 20})
    consumer = confluent_kafka.Consumer(servers | {"group.id": "g", "auto.offset.reset": "earliest"})
    consumer.subscribe(["t"])

    def read_up_to(count):
        while len(seen) < count:
            seen.extend((record.partition(), record.value()) for record in consumer.consume(100, 0.1))

    for number, value in enumerate(VALUES):
        producer.produce("t", value, partition=number % 4, on_delivery=lambda error, _: errors.append(error))
        if number == COUNT // 4:
            read_up_to(number)
        elif number == COUNT // 2:
            cluster.kill_the_leader()
        time.sleep(0.0005)
    assert (producer.flush(30), errors) == (0, [None] * COUNT)
    read_up_to(COUNT)
    consumer.close()
    assert_whole(cluster, seen)


def test_kafka_python(cluster):
    servers, seen, sent = cluster.servers.split(","), [], []
    producer = kafka.KafkaProducer(bootstrap_servers=servers, compression_type="gzip")
    consumer = kafka.KafkaConsumer("t", bootstrap_servers=servers, group_id="g", auto_offset_reset="earliest")

    def read_up_to(count):
        while len(seen) < count:
            for records in consumer.poll(100).values():
                seen.extend((record.partition, record.value) for record in records)

    for number, value in enumerate(VALUES):
        sent.append(producer.send("t", value, partition=number % 4))
        if number == COUNT // 4:
            read_up_to(number)
        elif number == COUNT // 2:
            cluster.kill_the_leader()
        time.sleep(0.0005)
    assert [future.get(30).offset for future in sent] == [number // 4 for number in range(COUNT)]
    read_up_to(COUNT)
    consumer.close()
    producer.close()
    assert_whole(cluster, seen)


def test_aiokafka(cluster):
    async def run():
        seen, sent = [], []
        servers = {"bootstrap_servers": cluster.servers}
        producer = aiokafka.AIOKafkaProducer(**servers, enable_idempotence=True, compression_type="snappy")
        consumer = aiokafka.AIOKafkaConsumer("t", **servers, group_id="g", auto_offset_reset="earliest")

        async def read_up_to(count):
            while len(seen) < count:
                record = await consumer.getone()
                seen.append((record.partition, record.value))

        async with producer, consumer:
            for number, value in enumerate(VALUES):
                sent.append(await producer.send("t", value, partition=number % 4))
                if number == COUNT // 4:
                    await read_up_to(number)
                elif number == COUNT // 2:
                    await asyncio.to_thread(cluster.kill_the_leader)
                await asyncio.sleep(0.0005)
            await asyncio.gather(*sent)
            await read_up_to(COUNT)
            # Once it is closing, aiokafka no longer looks for a new coordinator.
            await consumer.commit()
        return seen

    assert_whole(cluster, asyncio.run(run()))


def test_kcat(cluster):
    kcat = ["kcat", "-b", cluster.servers]
    lines = b"".join(value + b"\n" for value in VALUES * 10)
    flags = ["-P", "-t", "t", "-p", "0", "-z", "lz4", "-X", "enable.idempotence=true", "-E"]
    with subprocess.Popen([*kcat, *flags], stdin=subprocess.PIPE) as producer:
        producer.stdin.write(lines[: len(lines) // 2])
        producer.stdin.flush()
        cluster.run("read", "t", "--partition", "0", "--follow", "--count", "1")
        cluster.kill_the_leader()
        producer.stdin.write(lines[len(lines) // 2 :])
    assert producer.returncode == 0
    read = [*kcat, "-G", "g", "-X", "auto.offset.reset=earliest", "-e", "-q", "t"]
    assert subprocess.check_output(read) == lines
    assert subprocess.check_output(read) == b""
