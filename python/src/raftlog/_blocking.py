"""The blocking forms. Each wraps its asyncio form, which runs in an event loop on a background thread."""

import functools
import inspect
import os
import sys
import time
from collections.abc import Callable, Coroutine, Iterator, Mapping, Sequence
from typing import Any, Concatenate, ParamSpec, Self, TypeVar

from . import _exit, _process, aio
from ._client import OLDEST
from ._durations import Duration, optional_seconds
from ._job_threads import NEEDS_ASYNCIO, JobThreads
from ._loop import Call, run
from ._outbox import Outbox, Receipt
from ._records import Headers, Position, Start, StoredRecord
from ._worker import Job, check_handler

P = ParamSpec("P")
T = TypeVar("T")


def _gathered(argument: object) -> object:
    """A generator or a database's cursor must run on the caller's thread."""
    if isinstance(argument, Mapping):
        return {key: _gathered(value) for key, value in argument.items()}
    return list(argument) if isinstance(argument, Iterator) else argument


def _blocking(
    method: Callable[Concatenate[aio.Client, P], Coroutine[Any, Any, T]],
) -> Callable[Concatenate["Client", P], T]:
    @functools.wraps(method)
    def call(client: "Client", /, *arguments: P.args, **keywords: P.kwargs) -> T:
        untyped: Callable[..., Coroutine[Any, Any, T]] = method
        gathered = {name: _gathered(value) for name, value in keywords.items()}
        return run(untyped(client._client, *map(_gathered, arguments), **gathered))

    return call


def _has_nothing_to_close() -> bool:
    """A forked child holds only its parent's things, and at shutdown all has been finished."""
    return _process.is_forked() or sys.is_finalizing()


class Producer:
    """Appends records to a topic exactly once, in order within each partition. Threads may share it.

    After a batch has failed, the producer refuses all further records. Make a new producer then.
    """

    def __init__(self, outbox: Outbox) -> None:
        self._outbox = outbox

    def send(
        self, value: bytes, *, key: bytes | None = None, tag: str = "", headers: Headers = ()
    ) -> Receipt:
        """Queues a record. It blocks only while 32 MiB are unacknowledged."""
        outbox = self._outbox
        if key and outbox.needs_look_up:
            run(outbox.look_up())
        while blocker := outbox.blocker():
            outbox.wait_for(blocker)
        receipt = outbox.add(value, b"" if key is None else key, tag, headers)
        if _exit.is_exiting:
            # Nothing else will wait for it.
            receipt.result()
        return receipt

    def flush(self, timeout: Duration | None = None) -> None:
        """Blocks until all records sent so far are acknowledged. Raises `Error` if any has failed."""
        began, timeout_s = time.monotonic(), optional_seconds(timeout)
        for receipt in self._outbox.latest():
            self._outbox.wait_for(
                receipt, None if timeout_s is None else began + timeout_s - time.monotonic()
            )
        self._outbox.raise_failure()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if not _has_nothing_to_close():
            self.flush()


class Consumer:
    """Yields a topic's committed records, each once, and those of each partition in order."""

    def __init__(self, consumer: aio.Consumer) -> None:
        self._consumer = consumer

    def poll(self, timeout: Duration | None = None) -> list[StoredRecord]:
        """Waits for records, and returns those that have come together. After `timeout` seconds, none."""
        # The records are taken on this thread, so that Ctrl-C cannot move the position past them.
        run(self._consumer._fill_within(timeout))
        return self._consumer._take_all()

    def commit(self) -> None:
        """Stores the group's position, just after the records that have been yielded."""
        run(self._consumer.commit())

    def positions(self) -> list[Position]:
        """What `commit` would store. Give them to `transact` to store them along with the results."""
        return self._consumer.positions()

    def close(self) -> None:
        """It does not commit."""
        if not _has_nothing_to_close():
            run(self._consumer.close())

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> StoredRecord:
        if not self._consumer._buffered:
            run(self._consumer._fill())
        return self._consumer._take()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


class Worker:
    """Shares the records of a subscription with any number of other workers."""

    def __init__(self, worker: aio.Worker, concurrency: int) -> None:
        self._worker = worker
        self._concurrency = concurrency

    def stop(self) -> None:
        """Makes `run` take no more jobs, and return once it has settled those that it has."""
        self._worker.stop()

    def run(self, handler: Callable[[Job], object]) -> None:
        """Runs the handler for each job on a pool of threads, and renews the job's lease meanwhile.

        A job is acknowledged when its handler returns, and retried if that raises anything but `Reject`.
        If the cluster refuses the worker or is out of reach, it finishes its jobs and raises. So it does
        after Ctrl-C, or any exception from a signal handler. A second one ends it without its running jobs.
        """
        check_handler(handler)
        if inspect.iscoroutinefunction(handler):
            raise TypeError(NEEDS_ASYNCIO)
        with JobThreads(handler, self._concurrency, self._worker._fail) as threads:
            work = Call(self._worker._run(threads.run))
            try:
                work.start()
                work.wait()
            except BaseException:
                self._finish(work)
                raise
        work.result()

    def _finish(self, work: Call[None]) -> None:
        try:
            self.stop()
            work.start()
            work.wait()
        except BaseException:
            work.cancel()
            work.wait()
            raise


class Client:
    """A connection to a cluster. Threads may share it. It connects on first use.

    A call goes on through elections and dead nodes for `timeout` seconds, and then raises `Error`.
    `endpoints`, `ca` and `token` default to the environment variables of the `raftlog` command.
    """

    def __init__(
        self,
        endpoints: str | Sequence[str] | None = None,
        *,
        ca: str | os.PathLike[str] | None = None,
        token: str | None = None,
        timeout: Duration = 30,
    ) -> None:
        self._client = aio.Client(endpoints, ca=ca, token=token, timeout=timeout)

    def producer(
        self, topic: str, *, partition: int | None = None, name: str | None = None, sequence: int = 0
    ) -> Producer:
        """A producer for the partitions that a topic has now. Its first record creates a missing topic.

        With a `name`, it goes on after the `sequence` records that have been stored under that name, as
        `describe_producer` tells. If that is no longer so, it fails with `SEQUENCE_MISMATCH`.
        """
        return Producer(run(self._client._outbox(topic, partition, name, sequence)))

    def consumer(
        self, topic: str, *, group: str | None = None, start: Start = OLDEST, tags: Sequence[str] = ()
    ) -> Consumer:
        """Its first read begins at the group's position, or else at `start`. It waits for a missing topic."""
        return Consumer(self._client.consumer(topic, group=group, start=start, tags=tags))

    def worker(self, topic: str, subscription: str, *, concurrency: int = 1) -> Worker:
        """A worker for a subscription, which is created with the defaults if it has never existed."""
        return Worker(self._client.worker(topic, subscription, concurrency=concurrency), concurrency)

    def close(self) -> None:
        """Stops its workers, waits for queued records, and ends all calls. Raises if a record has failed."""
        if self._client._nodes.is_used and not _has_nothing_to_close():
            run(self._client.close())
        self._client._nodes.is_closed = True

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    append = _blocking(aio.Client.append)
    transact = _blocking(aio.Client.transact)
    read = _blocking(aio.Client.read)
    find = _blocking(aio.Client.find)
    describe_producer = _blocking(aio.Client.describe_producer)
    status = _blocking(aio.Client.status)
    members = _blocking(aio.Client.members)
    remove_member = _blocking(aio.Client.remove_member)
    transfer_leader = _blocking(aio.Client.transfer_leader)
    start_cleaning = _blocking(aio.Client.start_cleaning)
    topics = _blocking(aio.Client.topics)
    topic = _blocking(aio.Client.topic)
    measure_topic = _blocking(aio.Client.measure_topic)
    partition_count = _blocking(aio.Client.partition_count)
    create_topic = _blocking(aio.Client.create_topic)
    update_topic = _blocking(aio.Client.update_topic)
    truncate_topic = _blocking(aio.Client.truncate_topic)
    erase_key = _blocking(aio.Client.erase_key)
    delete_topic = _blocking(aio.Client.delete_topic)
    groups = _blocking(aio.Client.groups)
    position = _blocking(aio.Client.position)
    reset_group = _blocking(aio.Client.reset_group)
    delete_group = _blocking(aio.Client.delete_group)
    put_subscription = _blocking(aio.Client.put_subscription)
    subscription = _blocking(aio.Client.subscription)
    subscriptions = _blocking(aio.Client.subscriptions)
    reset_subscription = _blocking(aio.Client.reset_subscription)
    redrive = _blocking(aio.Client.redrive)
    delete_subscription = _blocking(aio.Client.delete_subscription)
