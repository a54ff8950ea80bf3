"""Runs coroutines side by side. The first error cancels the others, and is raised as it is."""

import asyncio
from collections.abc import Awaitable, Callable, Collection, Coroutine, Iterable
from typing import Any, TypeVar

T = TypeVar("T")

_CONCURRENT_CALLS = 32


async def run_all(coroutines: Iterable[Coroutine[Any, Any, None]]) -> None:
    tasks = [asyncio.create_task(coroutine) for coroutine in coroutines]
    try:
        await asyncio.gather(*tasks)
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)


async def call_for_each(items: Collection[T], call: Callable[[T], Awaitable[None]]) -> None:
    """Only a few calls are on their way at a time."""
    remaining = iter(items)

    async def take_turns() -> None:
        for item in remaining:
            await call(item)

    await run_all(take_turns() for _ in range(min(len(items), _CONCURRENT_CALLS)))
