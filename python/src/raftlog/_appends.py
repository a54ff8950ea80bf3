"""Appends that take effect once, however often they are sent.

Each batch borrows a producer id, by which the cluster recognises a retry. Ids are used again, because
the cluster remembers only so many.
"""

import time
import uuid
from collections import deque
from collections.abc import Sequence
from functools import partial

from ._errors import Error, Outcome, Reason
from ._node import Metadata
from ._nodes import Attempts, Nodes
from ._records import MAX_BATCH_BYTES, MAX_BATCH_RECORDS, Appended, appended, check_size
from .v1.log_pb2 import AppendRequest, AppendResponse
from .v1.subscription_pb2 import TransactRequest, TransactResponse

_MAX_IDLE_PRODUCERS = 1024


def _new_producer_id(after_ms: int = 0) -> str:
    """It carries its time of issue, so that the cluster never takes it for one that it has forgotten."""
    issued_ms = max(time.time_ns() // 1_000_000, after_ms + 1)
    return f"auto-{issued_ms}-{uuid.uuid4().hex}"


class Appends:
    def __init__(self, nodes: Nodes) -> None:
        self._nodes = nodes
        # The topic, id and next sequence of each, the longest idle first.
        self._idle: deque[tuple[str, str, int]] = deque(maxlen=_MAX_IDLE_PRODUCERS)

    async def write(
        self,
        batches: Sequence[AppendRequest],
        effects: TransactRequest | None = None,
        *,
        metadata: Metadata = (),
        first_metadata: Metadata = (),
        is_shielded: bool = False,
    ) -> list[Appended]:
        """Lends each batch an id, and writes it to the partition that it names."""
        check_size("records", sum(len(batch.records) for batch in batches), MAX_BATCH_RECORDS)
        for batch in batches:
            self._lend(batch)
        while True:
            attempts = Attempts(self._nodes, is_shielded=is_shielded)
            try:
                written = await self.send(
                    batches, effects, attempts=attempts, metadata=metadata, first_metadata=first_metadata
                )
            except Error as error:
                if error.reason == Reason.SEQUENCE_TOO_OLD and not attempts.failures:
                    # The cluster has forgotten an idle id, and so has taken nothing.
                    forgotten_until_ms = int(error.details.get("forgotten_until_ms", 0))
                    for batch in batches:
                        batch.producer.id, batch.producer.sequence = _new_producer_id(forgotten_until_ms), 0
                    continue
                # Otherwise an attempt may still be on its way, and the next sequences are unknown.
                if error.outcome is Outcome.NOT_WRITTEN:
                    self._idle.extend((it.topic, it.producer.id, it.producer.sequence) for it in batches)
                raise
            for batch in batches:
                sequence = batch.producer.sequence + len(batch.records)
                self._idle.append((batch.topic, batch.producer.id, sequence))
            return written

    async def send(
        self,
        batches: Sequence[AppendRequest],
        effects: TransactRequest | None = None,
        *,
        attempts: Attempts | None = None,
        metadata: Metadata = (),
        first_metadata: Metadata = (),
    ) -> list[Appended]:
        """Writes batches that have their producers, all or none, with any positions and acknowledgements."""
        call = partial(self._nodes.call, attempts=attempts, metadata=metadata, first_metadata=first_metadata)
        if effects is None and len(batches) == 1:
            check_size("request", batches[0].ByteSize(), MAX_BATCH_BYTES)
            answers = [await call("LogService/Append", batches[0], AppendResponse)]
        else:
            request = TransactRequest(appends=batches)
            request.MergeFrom(effects or TransactRequest())
            check_size("request", request.ByteSize(), MAX_BATCH_BYTES)
            answers = list((await call("SubscriptionService/Transact", request, TransactResponse)).appends)
        if answers:
            self._nodes.prefer(answers[0].leader)
        return [appended(answer, batch.topic) for answer, batch in zip(answers, batches, strict=True)]

    def _lend(self, batch: AppendRequest) -> None:
        idle = next((it for it in reversed(self._idle) if it[0] == batch.topic), None)
        if idle is None:
            batch.producer.id, batch.producer.sequence = _new_producer_id(), 0
        else:
            self._idle.remove(idle)
            _, batch.producer.id, batch.producer.sequence = idle
