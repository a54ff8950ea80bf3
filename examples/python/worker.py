"""Usage: worker.py TOPIC. Writes the square of each number in TOPIC to TOPIC.squares, once, until Ctrl-C."""

import asyncio
import contextlib
import sys

import raftlog
import raftlog.aio


async def main(topic: str) -> None:
    async with raftlog.aio.Client() as client:

        async def square(job: raftlog.Job) -> None:
            if not job.record.value.isdigit():
                raise raftlog.Reject("not a number")
            result = raftlog.Record(b"%d" % int(job.record.value) ** 2)
            await client.transact({f"{topic}.squares": [result]}, acknowledge=[job])

        await client.worker(topic, "squarers", concurrency=8).run(square)


if len(sys.argv) != 2:
    sys.exit(__doc__)
with contextlib.suppress(KeyboardInterrupt):
    asyncio.run(main(sys.argv[1]))
