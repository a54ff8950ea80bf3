"""Usage: consumer.py TOPIC GROUP. Prints a topic from the group's position on, until Ctrl-C."""

import contextlib
import sys
from collections.abc import Iterator

import grpc

from cluster import TRANSIENT, Cluster
from raftlog.v1.log_pb2 import CommitOffsetRequest, FetchOffsetRequest, ReadRequest, ReadResponse
from raftlog.v1.log_pb2_grpc import LogServiceStub


def follow(cluster: Cluster, request: ReadRequest) -> Iterator[ReadResponse]:
    """Offsets are the same on every node, so after a failure any of them can go on."""

    def begin(node: LogServiceStub) -> tuple[ReadResponse, Iterator[ReadResponse]]:
        pages = node.Follow(request, metadata=cluster.metadata)
        return next(pages), pages

    while True:
        page, pages = cluster.retry(begin)
        try:
            while True:
                request.offset = page.next_offset
                yield page
                page = next(pages)
        except grpc.RpcError as error:
            if error.code() not in TRANSIENT:
                raise


def commit(cluster: Cluster, request: CommitOffsetRequest) -> None:
    cluster.retry(lambda node: node.CommitOffset(request, timeout=10, metadata=cluster.metadata))


def main(topic: str, group: str) -> None:
    cluster, fetch = Cluster(), FetchOffsetRequest(group=group, topic=topic)
    stored = cluster.retry(lambda node: node.FetchOffset(fetch, timeout=10, metadata=cluster.metadata))
    start = ReadRequest(topic=topic)
    if stored.HasField("offset"):
        start.offset = stored.offset
    for page in follow(cluster, start):
        if page.records:
            sys.stdout.buffer.writelines(it.record.value + b"\n" for it in page.records)
            sys.stdout.buffer.flush()
            # Only now, so that a crash repeats records and skips none.
            commit(cluster, CommitOffsetRequest(group=group, topic=topic, offset=page.next_offset))


if __name__ == "__main__":
    if len(sys.argv) != 3:
        sys.exit(__doc__)
    with contextlib.suppress(KeyboardInterrupt):
        main(sys.argv[1], sys.argv[2])
