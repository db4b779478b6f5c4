"""What every Python in a rehearsal needs: HTTP that only reads, a record of finished downloads, and bytecode.

The preloaded library refuses any connection but those that are opened here, by a client whose requests are checked.
"""

from __future__ import annotations

import contextvars
import errno
import functools
import os
import re
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from .torch_import import on_import

_READS = ("GET", "HEAD")
_HUBS_READ_BY_POST = re.compile(r"/api/(models|datasets|spaces|buckets)/[^/]+(/[^/]+)?/paths-info(/[^/]+)?$")
_LONG_PART = re.compile(r"[^/]{20,}")  # of a path: a webhook's is its secret

_opens_http = contextvars.ContextVar("opens_http", default=False)  # a client may connect in a task of its own


def prepare_process(bytecode_folder: str | None) -> None:
    if not (layer := os.environ.get("ALLOCLAB_REHEARSAL")):
        return
    if os.path.exists(f"{layer}/guards-files"):
        if bytecode_folder:
            _keep_bytecode_in(bytecode_folder)
        _adapt("huggingface_hub.file_download", _record_hubs_downloads)
        _adapt("torch.hub", _record_torchs_downloads)
    if os.path.exists(f"{layer}/guards-network"):
        _adapt("socket", _let_clients_connect)
        _adapt("http.client", _check_http_client)
        _adapt("urllib3.util.retry", _never_retry_refusals)
        _adapt("httpx", _check_httpx)
        _adapt("httpx2", _check_httpx)
        _adapt("aiohttp.client", _check_aiohttp)


def with_causes(error: BaseException | None) -> list[BaseException]:
    """An error can be its own cause."""
    chain: list[BaseException] = []
    while error is not None and not any(error is each for each in chain):
        chain.append(error)
        error = error.__cause__ or error.__context__
    return chain


def comes_of_refusal(error: BaseException | None) -> bool:
    return any(getattr(each, "errno", None) == errno.ENONET for each in with_causes(error))


def _adapt(module: str, adapt: Callable[[Any], None]) -> None:
    on_import(module, lambda: adapt(sys.modules[module]))


def _wrap(owner: Any, name: str, wrapper: Callable[..., Any]) -> None:
    """`wrapper` takes the original, and then its arguments."""
    original = getattr(owner, name)
    setattr(owner, name, functools.wraps(original)(lambda *args, **kwargs: wrapper(original, *args, **kwargs)))


def _add_to_list(name: str, entry: str) -> None:
    with open(os.path.join(os.environ["ALLOCLAB_REHEARSAL"], name), "ab") as file:
        file.write(os.fsencode(entry))


def _keep_bytecode_in(folder: str) -> None:
    """For installed modules that have none beside them, which every trial would otherwise compile again."""

    def place(beside_source: Callable[..., str], source: str, *args: Any, **kwargs: Any) -> str:
        path = beside_source(source, *args, **kwargs)
        return folder + path if "-packages/" in path and os.path.isabs(path) and not os.path.exists(path) else path

    _wrap(sys.modules["_frozen_importlib_external"], "cache_from_source", place)


def _record_download(path: Any) -> None:
    if isinstance(path, str | os.PathLike) and os.path.isfile(path):
        _add_to_list("downloads", f"{os.stat(path).st_mtime_ns} {os.path.realpath(path)}\0")


def _record_hubs_downloads(module: Any) -> None:
    def download(original: Any, *args: Any, **kwargs: Any) -> Any:
        path = original(*args, **kwargs)
        _record_download(path)
        return path

    _wrap(module, "hf_hub_download", download)


def _record_torchs_downloads(module: Any) -> None:
    def download(original: Any, url: str, dst: str, *args: Any, **kwargs: Any) -> None:
        original(url, dst, *args, **kwargs)
        _record_download(dst)

    _wrap(module, "download_url_to_file", download)


def _check(method: str, host: str, port: int | None, path: str) -> None:
    path = re.sub(r"^\w+://[^/]*|[?#].*", "", path)  # a proxy is given the whole URL
    if method in _READS or (method == "POST" and _HUBS_READ_BY_POST.search(path)):
        return
    request = " ".join(f"{method} {host}{f':{port}' if port else ''}{_LONG_PART.sub('...', path)}".split())
    _add_to_list("refused", f"\t{request}\n")
    raise OSError(errno.ENONET, f"alloclab's rehearsal sends nothing, so it refused {request}")


@contextmanager
def _opening_http() -> Iterator[None]:
    token = _opens_http.set(True)
    try:
        yield
    finally:
        _opens_http.reset(token)


def _as_http_client(original: Any, *args: Any, **kwargs: Any) -> Any:
    with _opening_http():
        return original(*args, **kwargs)


def _let_clients_connect(socket: Any) -> None:
    def connect(original: Any, *args: Any) -> Any:
        import ctypes

        opens_http = ctypes.CDLL(None).alloclab_rehearsal_opens_http
        opens_http(_opens_http.get())
        try:
            return original(*args)
        finally:
            opens_http(False)

    _wrap(socket.socket, "connect", connect)


def _check_http_client(client: Any) -> None:
    """urllib, requests and botocore send through it. Its subclasses connect in their own ways."""

    def put_request(original: Any, connection: Any, method: str, url: str, *args: Any, **kwargs: Any) -> None:
        _check(method, connection._tunnel_host or connection.host, connection._tunnel_port or connection.port, url)
        original(connection, method, url, *args, **kwargs)

    _wrap(client.HTTPConnection, "putrequest", put_request)
    _wrap(client.HTTPConnection, "connect", _as_http_client)
    client.HTTPConnection.__init_subclass__ = classmethod(lambda kind: _wrap(kind, "connect", _as_http_client))


def _never_retry_refusals(retry: Any) -> None:
    def increment(original: Any, *args: Any, **kwargs: Any) -> Any:
        if comes_of_refusal(sys.exc_info()[1]) and kwargs.get("error"):
            raise kwargs["error"]
        return original(*args, **kwargs)

    _wrap(retry.Retry, "increment", increment)


def _check_httpx(httpx: Any) -> None:
    def check(request: Any) -> None:
        method = "WebSocket" if "upgrade" in request.headers else request.method
        try:
            _check(method, request.url.host, request.url.port, request.url.path)
        except OSError as error:  # scripts catch this kind, and the hub's client does not retry it
            raise httpx.TransportError(error.strerror) from error

    def send(original: Any, transport: Any, request: Any) -> Any:
        check(request)
        return _as_http_client(original, transport, request)

    async def send_async(original: Any, transport: Any, request: Any) -> Any:
        check(request)
        with _opening_http():
            return await original(transport, request)

    _wrap(httpx.HTTPTransport, "handle_request", send)
    _wrap(httpx.AsyncHTTPTransport, "handle_async_request", send_async)


def _check_aiohttp(client: Any) -> None:
    async def connect(original: Any, connector: Any, request: Any, *args: Any, **kwargs: Any) -> Any:
        """It is asked for each request, also one that reuses a connection."""
        method = "WebSocket" if "upgrade" in request.headers else request.method
        _check(method, request.url.host, request.url.port, request.url.path)
        with _opening_http():
            return await original(connector, request, *args, **kwargs)

    _wrap(client.BaseConnector, "connect", connect)
