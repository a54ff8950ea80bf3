"""The blocking forms. Each wraps its asyncio form, which runs in an event loop on a background thread."""

import asyncio
import concurrent.futures
import functools
import inspect
import os
import threading
from collections.abc import Callable, Coroutine, Sequence
from typing import Any, Concatenate, ParamSpec, Self, TypeVar

from . import aio
from ._client import OLDEST
from ._outbox import Outbox, Receipt
from ._records import Headers, Start, StoredRecord
from ._worker import Job

P = ParamSpec("P")
T = TypeVar("T")

_loop_lock = threading.Lock()


@functools.cache
def _start_loop() -> tuple[asyncio.AbstractEventLoop, int]:
    """Returns the loop, and the id of the process whose thread runs it."""
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, name="raftlog", daemon=True).start()
    return loop, os.getpid()


def _submit(work: Coroutine[Any, Any, T]) -> concurrent.futures.Future[T]:
    with _loop_lock:
        loop, process = _start_loop()
    if process != os.getpid():
        work.close()
        raise RuntimeError("a forked process cannot use raftlog after its parent: start it with spawn")
    return asyncio.run_coroutine_threadsafe(work, loop)


def _run(work: Coroutine[Any, Any, T]) -> T:
    future = _submit(work)
    try:
        return future.result()
    finally:
        # After Ctrl-C, the work must not go on unseen.
        future.cancel()


def _blocking(
    method: Callable[Concatenate[aio.Client, P], Coroutine[Any, Any, T]],
) -> Callable[Concatenate["Client", P], T]:
    @functools.wraps(method)
    def call(client: "Client", /, *arguments: P.args, **keywords: P.kwargs) -> T:
        return _run(method(client._client, *arguments, **keywords))

    return call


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
        while blocker := self._outbox.blocker():
            concurrent.futures.wait([blocker])
        return self._outbox.add(value, b"" if key is None else key, tag, headers)

    def flush(self) -> None:
        """Blocks until all records sent so far are acknowledged. Raises `Error` if any has failed."""
        concurrent.futures.wait(self._outbox.unanswered())
        self._outbox.raise_failure()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.flush()


class Consumer:
    """Yields a topic's committed records, each once, and those of each partition in order."""

    def __init__(self, consumer: aio.Consumer) -> None:
        self._consumer = consumer

    def poll(self, timeout: float | None = None) -> list[StoredRecord]:
        """Waits for records, and returns those that have come together. After `timeout` seconds, none."""
        # The records are taken on this thread, so that Ctrl-C cannot move the position past them.
        _run(self._consumer._fill_within(timeout))
        return self._consumer._take_all()

    def commit(self) -> None:
        """Stores the group's position, just after the records that have been yielded."""
        _run(self._consumer.commit())

    def close(self) -> None:
        """It does not commit."""
        _run(self._consumer.close())

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> StoredRecord:
        if not self._consumer._buffered:
            _run(self._consumer._fill())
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
        On Ctrl-C, or if the cluster refuses the worker or is out of reach, it finishes its jobs and raises.
        """
        mistake = TypeError("a coroutine function needs the worker of raftlog.aio")
        if inspect.iscoroutinefunction(handler):
            raise mistake

        def handle(job: Job) -> None:
            try:
                if inspect.isawaitable(handler(job)):
                    self.stop()
                    raise mistake
            except (SystemExit, StopIteration) as error:
                # The first would end the event loop, and a future cannot carry the second.
                if isinstance(error, SystemExit):
                    self.stop()
                raise RuntimeError(f"the handler raised {error!r}") from error

        with concurrent.futures.ThreadPoolExecutor(self._concurrency, "raftlog-job") as pool:
            running = _submit(self._worker.run(lambda job: asyncio.wrap_future(pool.submit(handle, job))))
            try:
                running.result()
            except KeyboardInterrupt:
                self.stop()
                running.result()
                raise


class Client:
    """A connection to a cluster. Threads may share it, but a forked child cannot use this module.

    A call goes on through elections and dead nodes for `timeout` seconds, and then raises `Error`.
    `endpoints`, `ca` and `token` default to the environment variables of the `raftlog` command.
    """

    def __init__(
        self,
        endpoints: str | Sequence[str] | None = None,
        *,
        ca: str | os.PathLike[str] | None = None,
        token: str | None = None,
        timeout: float = 30,
    ) -> None:
        async def connect() -> aio.Client:
            return aio.Client(endpoints, ca=ca, token=token, timeout=timeout)

        self._client = _run(connect())

    def producer(self, topic: str) -> Producer:
        """A producer for the partitions that a topic has now. Its first record creates a missing topic."""
        return Producer(_run(self._client._outbox(topic)))

    def consumer(
        self, topic: str, *, group: str | None = None, start: Start = OLDEST, tags: Sequence[str] = ()
    ) -> Consumer:
        """Its first read begins at the group's position, or else at `start`. It waits for a missing topic."""
        return Consumer(self._client.consumer(topic, group=group, start=start, tags=tags))

    def worker(self, topic: str, subscription: str, *, concurrency: int = 1) -> Worker:
        """A worker for a subscription, which is created with the defaults if it has never existed."""
        return Worker(self._client.worker(topic, subscription, concurrency=concurrency), concurrency)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    append = _blocking(aio.Client.append)
    transact = _blocking(aio.Client.transact)
    read = _blocking(aio.Client.read)
    find = _blocking(aio.Client.find)
    close = _blocking(aio.Client.close)
    status = _blocking(aio.Client.status)
    members = _blocking(aio.Client.members)
    remove_member = _blocking(aio.Client.remove_member)
    transfer_leader = _blocking(aio.Client.transfer_leader)
    start_cleaning = _blocking(aio.Client.start_cleaning)
    topics = _blocking(aio.Client.topics)
    topic = _blocking(aio.Client.topic)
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
