"""The two clients. They add only a way to wait, and so a way to run calls side by side."""

from __future__ import annotations

import asyncio
import contextlib
from collections import deque
from collections.abc import (
    AsyncGenerator,
    AsyncIterable,
    AsyncIterator,
    Awaitable,
    Callable,
    Coroutine,
    Generator,
    Iterable,
    Iterator,
    Mapping,
    Sized,
)
from concurrent.futures import Future, ThreadPoolExecutor
from itertools import islice
from typing import Any, Self, TypeVar, Unpack

from ._core import Core
from ._generation import Sampling, call_of, stream
from ._models import Model, pinned
from ._operands import Operand
from ._results import Result
from ._waits import iterate_async, iterate_blocking, run_async, run_blocking

Item = TypeVar("Item")
T = TypeVar("T")


class Client(Core[Result]):
    """Calls a kernelserve server. It can be shared between threads, forked and pickled."""

    _drive = staticmethod(run_blocking)

    def close(self) -> None:
        """Releases connections and buffers. A later call opens new ones."""
        self._transport.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def stream(
        self,
        model: Model | str,
        inputs: Mapping[str, Operand],
        *,
        version: int | str | None = None,
        **options: Unpack[Sampling],
    ) -> Generator[int, None, None]:
        """As `generate`, but yields each token as it comes. Closing it stops the server's work.

        The client's `timeout` bounds the wait for each token.
        """
        return iterate_blocking(
            stream(self._transport, call_of(pinned(model, version), inputs, options))
        )

    def map(
        self,
        function: Callable[[Item], T],
        items: Iterable[Item],
        *,
        concurrency: int = 4,
        progress: bool = False,
    ) -> Generator[T, None, None]:
        """Yields `function(item)` in order, never more than `concurrency` items ahead."""
        _check_concurrency(concurrency)
        remaining = iter(items)
        with ThreadPoolExecutor(concurrency) as pool, _progress(items, progress) as advance:
            window: deque[Future[T]] = deque()
            while True:
                for item in islice(remaining, concurrency - len(window)):
                    window.append(pool.submit(function, item))
                if not window:
                    return
                result = window.popleft().result()
                advance()
                yield result


class AsyncClient(Core[Coroutine[Any, Any, Result]]):
    """`Client` for asyncio: the same methods, awaited."""

    _drive = staticmethod(run_async)

    async def close(self) -> None:
        """Releases connections and buffers. A later call opens new ones."""
        self._transport.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self.close()

    def stream(
        self,
        model: Model | str,
        inputs: Mapping[str, Operand],
        *,
        version: int | str | None = None,
        **options: Unpack[Sampling],
    ) -> AsyncGenerator[int, None]:
        """As `Client.stream`, for `async for`."""
        return iterate_async(
            stream(self._transport, call_of(pinned(model, version), inputs, options))
        )

    async def map(
        self,
        function: Callable[[Item], Awaitable[T]],
        items: Iterable[Item] | AsyncIterable[Item],
        *,
        concurrency: int = 4,
        progress: bool = False,
    ) -> AsyncGenerator[T, None]:
        """Yields `await function(item)` in order, never more than `concurrency` items ahead."""
        _check_concurrency(concurrency)
        window: deque[asyncio.Future[T]] = deque()
        with _progress(items, progress) as advance:

            async def oldest() -> T:
                result = await window.popleft()
                advance()
                return result

            try:
                async for item in _asynchronously(items):
                    window.append(asyncio.ensure_future(function(item)))
                    if len(window) == concurrency:
                        yield await oldest()
                while window:
                    yield await oldest()
            finally:
                for task in window:
                    task.cancel()
                await asyncio.gather(*window, return_exceptions=True)


def _check_concurrency(concurrency: int) -> None:
    if concurrency < 1:
        raise ValueError(f"concurrency must be at least 1, but is {concurrency}")


async def _asynchronously(items: Iterable[Item] | AsyncIterable[Item]) -> AsyncIterator[Item]:
    if isinstance(items, AsyncIterable):
        async for item in items:
            yield item
    else:
        for item in items:
            yield item


@contextlib.contextmanager
def _progress(items: object, shown: bool) -> Iterator[Callable[[], object]]:
    if not shown:
        yield lambda: None
        return
    from tqdm.auto import tqdm  # Slow to import, and seldom needed.

    with tqdm(total=len(items) if isinstance(items, Sized) else None, unit="batch") as bar:
        yield bar.update
