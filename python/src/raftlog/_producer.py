"""The producer for asyncio."""

import asyncio
from typing import Self

from ._durations import Duration, optional_seconds
from ._outbox import Outbox, Receipt
from ._records import Headers


class Producer:
    """Appends records to a topic exactly once, in order within each partition.

    After a batch has failed, the producer refuses all further records. Make a new producer then.
    """

    def __init__(self, outbox: Outbox) -> None:
        self._outbox = outbox

    async def send(
        self, value: bytes, *, key: bytes | None = None, tag: str = "", headers: Headers = ()
    ) -> Receipt:
        """Queues a record. It waits only while 32 MiB are unacknowledged."""
        if key and self._outbox.needs_look_up:
            await self._outbox.look_up()
        while blocker := self._outbox.blocker():
            await self._outbox.answered(blocker)
        return self._outbox.add(value, b"" if key is None else key, tag, headers)

    async def flush(self, timeout: Duration | None = None) -> None:
        """Waits until all records sent so far are acknowledged. Raises `Error` if any has failed."""
        async with asyncio.timeout(optional_seconds(timeout)):
            for receipt in self._outbox.latest():
                await self._outbox.answered(receipt)
        self._outbox.raise_failure()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.flush()
