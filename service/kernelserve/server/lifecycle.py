"""From settings to a server that starts, warms up, serves, drains and exits."""

from __future__ import annotations

import asyncio
import contextlib
import functools
import gc
import logging
import signal
import socket
import ssl
from collections.abc import Iterator

import uvicorn
import uvloop

from kernelserve import __version__
from kernelserve.api.app import App
from kernelserve.api.service import Phase, Service
from kernelserve.errors import ServiceError, StartupError
from kernelserve.formats import hub
from kernelserve.formats.layout import Root
from kernelserve.formats.requests import Warmup, read_warmup_file
from kernelserve.runtime.engine import Engine
from kernelserve.settings import Settings

from . import sockets
from .acceptor import Acceptor
from .connection import Connection
from .logs import logging_to_stderr

_log = logging.getLogger(__name__)


def serve(settings: Settings) -> None:
    """Serves until SIGTERM or SIGINT."""
    with logging_to_stderr(settings), _noting_hangups() as hangup, contextlib.ExitStack() as stack:
        tls = sockets.tls_context(settings)
        plans = read_warmup_file(settings, settings.warmup) if settings.warmup else []
        tcp = stack.enter_context(sockets.bind_tcp(settings))
        unix = stack.enter_context(sockets.bind_unix(settings.uds)) if settings.uds else None
        # Before the event loop takes the signals, so that Ctrl-C stops a download.
        root = hub.root_of(settings.models) if settings.models else None
        uvloop.run(_run(settings, root, plans, tcp, unix, tls, hangup))


@contextlib.contextmanager
def _noting_hangups() -> Iterator[asyncio.Event]:
    """An event that SIGHUP sets. The event loop's own handler would not do: on closing, the loop
    restores the default, which kills the process."""
    hangup = asyncio.Event()

    def note(*_: object) -> None:
        try:
            asyncio.get_running_loop().call_soon_threadsafe(hangup.set)
        except RuntimeError:  # no loop runs, so nothing waits yet
            hangup.set()

    previous = signal.signal(signal.SIGHUP, note)
    try:
        yield hangup
    finally:
        signal.signal(signal.SIGHUP, previous)


async def _run(
    settings: Settings,
    root: Root | None,
    plans: list[Warmup],
    tcp: socket.socket,
    unix: socket.socket | None,
    tls: ssl.SSLContext | None,
    hangup: asyncio.Event,
) -> None:
    stop = asyncio.Event()
    for number in (signal.SIGTERM, signal.SIGINT):
        asyncio.get_running_loop().add_signal_handler(number, stop.set)

    service = Service(Engine(settings, root))
    app = App(service, loopback=sockets.is_loopback(tcp.getsockname()[0]))
    listeners = {tcp: tls}
    if unix:
        listeners[unix] = None  # never TLS: the file's permissions protect it
    server = _Server(app, settings, listeners)
    gc.freeze()  # a full collection would otherwise walk every module, in the middle of a request
    fields = {"version": __version__, **service.engine.info}
    _log.info("listening on %s", sockets.url_of(tcp, tls is not None), extra={"fields": fields})
    if unix:
        _log.info("listening on unix://%s", settings.uds)
    if fields["reference_kernels"]:
        _log.warning(
            "on this CPU (%s), many matmuls run oneDNN's slow reference kernel, gemm:ref. "
            "Only x86-64 has fast kernels for all of them.",
            fields["isa"],
        )

    warming = asyncio.create_task(_warm_up(service, plans, stop))
    await asyncio.wait([warming], timeout=0.05)  # with little to warm, no caller sees "starting"
    serving = asyncio.create_task(server.serve(sockets=[]))
    serving.add_done_callback(lambda _: stop.set())
    reloading = asyncio.create_task(_reload_on(hangup, service, warming))

    await stop.wait()
    reloading.cancel()
    warming.cancel()
    try:
        await _drain(service, stop)
        for connection in server.server_state.connections if service.active else ():
            connection.transport.abort()  # the engine drops work whose caller has gone
        await service.engine.close()
    except ServiceError as error:
        raise StartupError(f"at shutdown: {error.message}") from error
    finally:
        server.should_exit = True
        await serving
    with contextlib.suppress(asyncio.CancelledError):
        await warming
    _log.info("stopped")


async def _warm_up(service: Service, plans: list[Warmup], stop: asyncio.Event) -> None:
    try:
        await service.engine.start(plans)
    except ServiceError as error:
        stop.set()
        raise StartupError(f"warm-up failed: {error.message}") from error
    except Exception:
        stop.set()
        raise
    service.phase = Phase.READY
    _log.info("ready to serve")


async def _reload_on(hangup: asyncio.Event, service: Service, warming: asyncio.Task[None]) -> None:
    await asyncio.wait([warming])
    while await hangup.wait():
        hangup.clear()
        try:
            changes = await service.engine.repository.reload()
            _log.info("reloaded on SIGHUP", extra={"fields": changes})
        except ServiceError as error:
            _log.error("the reload on SIGHUP failed", extra={"fields": {"error": error.message}})
        except Exception:
            _log.exception("the reload on SIGHUP failed")


async def _drain(service: Service, hurry: asyncio.Event) -> None:
    """Fails readiness, refuses new work, and waits for the rest. A second signal ends the waits."""
    settings = service.settings
    hurry.clear()
    _log.info("draining", extra={"fields": {"requests": service.active}})
    if service.phase is Phase.READY and settings.drain_delay:
        service.phase = Phase.LEAVING
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(hurry.wait(), settings.drain_delay)
    service.phase = Phase.DRAINING
    with contextlib.suppress(TimeoutError):
        async with asyncio.timeout(settings.drain_timeout):
            while service.active and not hurry.is_set():
                await asyncio.sleep(0.01)
    if service.active:
        _log.warning("dropping unfinished requests", extra={"fields": {"requests": service.active}})


class _Server(uvicorn.Server):
    """uvicorn with our protocol, and with accepting and the signals left to us."""

    def __init__(
        self, app: App, settings: Settings, listeners: dict[socket.socket, ssl.SSLContext | None]
    ) -> None:
        config = uvicorn.Config(
            app,
            http=functools.partial(Connection, settings),  # type: ignore[arg-type]
            ws="none",
            lifespan="off",
            interface="asgi3",
            log_config=None,
            proxy_headers=False,
            server_header=False,
        )
        config.load()
        super().__init__(config)
        connect = functools.partial(Connection, settings, config, self.server_state)
        self._acceptor = Acceptor(listeners, connect)

    @contextlib.contextmanager
    def capture_signals(self) -> Iterator[None]:
        yield

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        await super().startup(sockets)
        self._acceptor.start()

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        await self._acceptor.close()
        await super().shutdown(sockets)
