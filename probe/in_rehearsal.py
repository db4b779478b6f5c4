"""What every Python in a rehearsal needs: HTTP that only reads, a record of finished downloads, and bytecode.

The preloaded library refuses any connection but those that are opened here, by a client whose requests are checked.
"""

from __future__ import annotations

import contextvars
import errno
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

from ..devices.on_import import on_import
from ..devices.patching import Original, patch, wrap, wrapped
from .integrations import INTEGRATIONS

_READS = ("GET", "HEAD")
_HUBS_READ_BY_POST = re.compile(r"/api/(models|datasets|spaces|buckets)/[^/]+(/[^/]+)?/paths-info(/[^/]+)?$")
_LONG_PART = re.compile(r"[^/]{20,}")  # of a path: a webhook's is its secret

_opens_http = contextvars.ContextVar("opens_http", default=False)  # a client may connect in a task of its own


class Guards(NamedTuple):
    files: bool
    network: bool


def prepare_process(bytecode_folder: str | None) -> None:
    if not (layer := os.environ.get("ALLOCLAB_REHEARSAL")):
        return
    guards = Guards(os.path.exists(f"{layer}/guards-files"), os.path.exists(f"{layer}/guards-network"))
    if guards.files:
        if bytecode_folder:
            _keep_bytecode_in(bytecode_folder)
        wrap("torch.hub:download_url_to_file", lazily=True)(_download_then_record)
    if guards.network:
        wrap("socket:socket.connect", lazily=True)(_connect_if_checked)
        on_import("http.client", _check_http_client)
    for integration in INTEGRATIONS:
        if integration.is_a_guard:
            integration.install(guards)


def with_causes(error: BaseException | None) -> list[BaseException]:
    """An error can be its own cause."""
    chain: list[BaseException] = []
    while error is not None and not any(error is each for each in chain):
        chain.append(error)
        error = error.__cause__ or error.__context__
    return chain


def comes_of_refusal(error: BaseException | None) -> bool:
    return any(getattr(each, "errno", None) == errno.ENONET for each in with_causes(error))


def _add_to_list(name: str, entry: str) -> None:
    with open(os.path.join(os.environ["ALLOCLAB_REHEARSAL"], name), "ab") as file:
        file.write(os.fsencode(entry))


def _keep_bytecode_in(folder: str) -> None:
    """For installed modules that have none beside them, which every trial would otherwise compile again."""

    @wrap("_frozen_importlib_external:cache_from_source")
    def place(beside_source: Original, source: str, *args: Any, **kwargs: Any) -> str:
        path = beside_source(source, *args, **kwargs)
        return folder + path if "-packages/" in path and os.path.isabs(path) and not os.path.exists(path) else path


def record_download(path: Any) -> None:
    if isinstance(path, str | os.PathLike) and os.path.isfile(path):
        _add_to_list("downloads", f"{os.stat(path).st_mtime_ns} {os.path.realpath(path)}\0")


def _download_then_record(download: Original, url: str, dst: str, *args: Any, **kwargs: Any) -> None:
    download(url, dst, *args, **kwargs)
    record_download(dst)


def check_request(method: str, host: str, port: int | None, path: str) -> None:
    path = re.sub(r"^\w+://[^/]*|[?#].*", "", path)  # a proxy is given the whole URL
    if method in _READS or (method == "POST" and _HUBS_READ_BY_POST.search(path)):
        return
    request = " ".join(f"{method} {host}{f':{port}' if port else ''}{_LONG_PART.sub('...', path)}".split())
    _add_to_list("refused", f"\t{request}\n")
    raise OSError(errno.ENONET, f"alloclab's rehearsal sends nothing, so it refused {request}")


@contextmanager
def opening_http() -> Iterator[None]:
    token = _opens_http.set(True)
    try:
        yield
    finally:
        _opens_http.reset(token)


def _as_http_client(connect: Original, *args: Any, **kwargs: Any) -> Any:
    with opening_http():
        return connect(*args, **kwargs)


def _connect_if_checked(connect: Original, *args: Any) -> Any:
    import ctypes

    opens_http = ctypes.CDLL(None).alloclab_rehearsal_opens_http
    opens_http(_opens_http.get())
    try:
        return connect(*args)
    finally:
        opens_http(False)


def _check_http_client() -> None:
    """urllib, requests and botocore send through it. Its subclasses connect in their own ways."""

    @wrap("http.client:HTTPConnection.putrequest")
    def check_then_put(put: Original, connection: Any, method: str, url: str, *args: Any, **kwargs: Any) -> None:
        host, port = connection._tunnel_host or connection.host, connection._tunnel_port or connection.port
        check_request(method, host, port, url)
        put(connection, method, url, *args, **kwargs)

    def let_connect(kind: Any) -> None:
        kind.connect = wrapped(_as_http_client, kind.connect)

    wrap("http.client:HTTPConnection.connect")(_as_http_client)
    patch("http.client:HTTPConnection.__init_subclass__", classmethod(let_connect))
