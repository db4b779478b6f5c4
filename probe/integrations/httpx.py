"""In a rehearsal, the transports of httpx and httpx2 send only requests that read."""

from __future__ import annotations

import sys
from typing import Any

from ...devices.patching import Original, wrap
from ..in_rehearsal import Guards, check_request, opening_http

RELEASES = ("httpx2 2.18.4",)


def install(guards: Guards) -> None:
    if guards.network:
        _guard("httpx")
        _guard("httpx2")


def _guard(package: str) -> None:
    def check(request: Any) -> None:
        method = "WebSocket" if "upgrade" in request.headers else request.method
        try:
            check_request(method, request.url.host, request.url.port, request.url.path)
        except OSError as error:  # scripts catch this kind, and the hub's client does not retry it
            raise sys.modules[package].TransportError(error.strerror) from error

    @wrap(f"{package}:HTTPTransport.handle_request", lazily=True)
    def check_then_send(send: Original, transport: Any, request: Any) -> Any:
        check(request)
        with opening_http():
            return send(transport, request)

    @wrap(f"{package}:AsyncHTTPTransport.handle_async_request", lazily=True)
    async def check_then_await(send: Original, transport: Any, request: Any) -> Any:
        check(request)
        with opening_http():
            return await send(transport, request)
