"""In a rehearsal, aiohttp may connect only for requests that read."""

from __future__ import annotations

from typing import Any

from ...devices.patching import Original, wrap
from ..in_rehearsal import Guards, check_request, opening_http

RELEASES = ("aiohttp 3.14.5",)


def install(guards: Guards) -> None:
    if guards.network:
        wrap("aiohttp.client:BaseConnector.connect", lazily=True)(_check_then_connect)


async def _check_then_connect(connect: Original, connector: Any, request: Any, *args: Any, **kwargs: Any) -> Any:
    """It is asked for each request, also one that reuses a connection."""
    method = "WebSocket" if "upgrade" in request.headers else request.method
    check_request(method, request.url.host, request.url.port, request.url.path)
    with opening_http():
        return await connect(connector, request, *args, **kwargs)
