"""Usage: producer.py TOPIC. Appends each line of standard input, exactly once."""

import sys
import uuid

from cluster import Cluster
from raftlog.v1.log_pb2 import AppendRequest, Producer, Record


class Appender:
    """After an exception its last batch may or may not be in, so make a new one."""

    def __init__(self, cluster: Cluster, topic: str) -> None:
        self.cluster, self.topic = cluster, topic
        self.producer = Producer(id=uuid.uuid4().hex, sequence=0)

    def append(self, values: list[bytes]) -> int:
        """Returns the first offset. The id and sequence make a retry recognisable."""
        records = [Record(value=value) for value in values]
        request = AppendRequest(topic=self.topic, records=records, producer=self.producer)
        metadata = self.cluster.metadata
        answer = self.cluster.retry(lambda node: node.Append(request, timeout=10, metadata=metadata))
        self.producer.sequence += len(records)
        return answer.first_offset


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    appender = Appender(Cluster(), sys.argv[1])
    for line in sys.stdin.buffer:
        print("offset", appender.append([line.removesuffix(b"\n")]), file=sys.stderr)
