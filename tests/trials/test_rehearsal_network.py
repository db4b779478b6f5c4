"""A rehearsal reads over HTTP, and sends nothing. Every server here is the test's own, on loopback."""

import os
import signal
import socket
import subprocess

import pytest
from mock_server import WEIGHTS
from rehearsing import Job, fill, python, shell

WRITES = {
    "urllib": "import urllib.request; urllib.request.urlopen(url, b'x')",
    "requests": "import requests; requests.put(url, b'x')",
    "a connection that has read": "import requests; s = requests.Session(); s.get(url); s.delete(url)",
    "retries": "import urllib3; urllib3.request('PUT', url, retries=urllib3.Retry(9, backoff_factor=99))",
    "hub": "import huggingface_hub as h; h.upload_file(path_or_fileobj=b'x', path_in_repo='a', repo_id='me/model')",
    "async httpx": "import asyncio, httpx2; asyncio.run(httpx2.AsyncClient().post(url))",
    "aiohttp": "import aiohttp, asyncio\nasync def go(): await aiohttp.ClientSession().post(url)\nasyncio.run(go())",
    "socket": "import socket; socket.create_connection(('127.0.0.1', port)).sendall(b'PUT /a HTTP/1.0\\r\\n\\r\\n')",
    "curl": "import subprocess; subprocess.run(['curl', '-sd', 'x', url], check=True)",
    "child": "import subprocess, sys; subprocess.run([sys.executable, '-I', '-c', "
    "f'import urllib.request as r; r.urlopen({url!r}, bytes(1))'], env={}, check=True)",
    "mlflow": "import mlflow; mlflow.set_tracking_uri(url[:-2]); mlflow.MlflowClient().create_experiment('a')",
}
READS = {
    "urllib": "import urllib.request; print(len(urllib.request.urlopen(url).read()))",
    "requests": "import requests; print(len(requests.get(url).content))",
    "pip's own": "from pip._vendor import requests; print(len(requests.get(url).content))",
    "httpx": "import httpx2; print(len(httpx2.get(url).content))",
    "async httpx": "import asyncio, httpx2; print(len(asyncio.run(httpx2.AsyncClient().get(url)).content))",
    "aiohttp": "import aiohttp, asyncio\nasync def go():\n    async with aiohttp.ClientSession() as s:\n"
    "        print(len(await (await s.get(url)).read()))\nasyncio.run(go())",
}


@pytest.fixture
def run(tmp_path, mock_hub):
    def run(program, status=0, **guards):
        job = Job(fill(tmp_path / "work", {}), HF_ENDPOINT=mock_hub.url, **guards)
        job.out = job.run(python(f"url, port = '{mock_hub.url}/a', {mock_hub.server_port}\n{program}"), status)
        return job

    return run


@pytest.mark.parametrize("client", WRITES)
def test_no_write_arrives_and_each_is_named(run, mock_hub, client):
    (refused,) = run(WRITES[client], status=1).refused()
    assert f"127.0.0.1:{mock_hub.server_port}" in refused
    assert all(request.startswith("GET") for request in mock_hub.arrived)


@pytest.mark.parametrize("client", READS)
def test_reads_pass(run, client):
    job = run(READS[client])
    assert (job.out, job.refused()) == (f"{len(WEIGHTS)}\n", [])


def test_the_hubs_reads_by_post_pass(run, mock_hub):
    run("import huggingface_hub as h; h.get_paths_info('me/model', ['a'])")
    assert mock_hub.arrived == ["POST /api/models/me/model/paths-info/main"]


def test_files_and_network_are_guarded_apart(run, mock_hub, tmp_path):
    program = f"open('made', 'w')\n{WRITES['urllib']}"
    run(program, network=False)
    assert (mock_hub.arrived, os.listdir(tmp_path / "work")) == (["POST /a"], [])
    run(program, status=1, files=False)
    assert (mock_hub.arrived, os.listdir(tmp_path / "work")) == (["POST /a"], ["made"])


def test_datagrams_unix_sockets_and_pipes_of_other_programs_get_nothing(run, tmp_path, monkeypatch):
    monkeypatch.chdir(fill(tmp_path / "work", {}))
    with socket.socket(type=socket.SOCK_DGRAM) as metrics, socket.socket(socket.AF_UNIX) as database:
        metrics.bind(("127.0.0.1", 0))
        database.bind("db.sock"), database.listen(), os.mkfifo("pipe")
        reader = os.open("pipe", os.O_RDONLY | os.O_NONBLOCK)
        job = run(f"""
import socket
to, udp = {metrics.getsockname()}, lambda: socket.socket(type=socket.SOCK_DGRAM)
(connected := udp()).connect(to)
assert connected.getsockname()[0] == "127.0.0.1"
for send in (lambda: udp().sendto(b"x", to), lambda: udp().sendmsg([b"x"], [], 0, to), lambda: connected.send(b"x"),
             lambda: socket.socket(socket.AF_UNIX).connect("db.sock"), lambda: open("pipe", "w").write("x")):
    try: send()
    except OSError as error: print(error.errno)
""")
        assert job.out == "64\n" * 5
        assert [line.split(",")[0].rpartition("/")[2] for line in job.refused()] == [
            f"a datagram to 127.0.0.1:{metrics.getsockname()[1]}",
            "a connection to db.sock",
            "pipe",
        ]
        for waiting, take in ((metrics, lambda: metrics.recv(1)), (database, database.accept)):
            waiting.setblocking(False)
            with pytest.raises(BlockingIOError):
                take()
        assert os.read(reader, 1) == b""


@pytest.mark.parametrize("files", [True, False])
def test_a_jobs_processes_reach_each_other(run, files):
    program = """
import multiprocessing, os, socket
for family, address in (socket.AF_INET, ("", 0)), (socket.AF_UNIX, f"\\0own-{os.getpid()}"), (socket.AF_UNIX, "own"):
    server = socket.socket(family)
    server.bind(address), server.listen()
    to = ("localhost", server.getsockname()[1]) if family == socket.AF_INET else address
    if not os.fork():
        (client := socket.socket(family)).connect(to), client.send(b"x"), os._exit(0)
    assert server.accept()[0].recv(1) == b"x"
with multiprocessing.Manager() as manager:
    assert manager.list([1])[0] == 1
"""
    assert run(program, files=files).refused() == []


def test_a_static_program_is_stopped_before_it_connects(tmp_path, mock_hub):
    source = f"""#include <arpa/inet.h>
    int main() {{
      struct sockaddr_in to = {{AF_INET, htons({mock_hub.server_port}), {{htonl(INADDR_LOOPBACK)}}}};
      return connect(socket(AF_INET, SOCK_STREAM, 0), (struct sockaddr*)&to, sizeof to);
    }}"""
    work = fill(tmp_path / "work", {"send.c": source})
    subprocess.run(shell("cc -static -o send send.c; ./send"), cwd=work, check=True)
    Job(work, files=False).run(shell("exec ./send"), status=-signal.SIGSYS)


def test_a_refusal_is_the_cause_only_of_the_end_that_it_caused(job, mock_hub):
    hook = f"{mock_hub.url}/hook/{'s' * 30}?key=1"
    program = f"import requests, torch\nx = torch.empty(1 << 20, device=0)\nsend = lambda: requests.post({hook!r})\n"
    ended = job(program + "send()")
    line = f"POST 127.0.0.1:{mock_hub.server_port}/hook/..."
    assert (ended["status"], ended["peak_live_bytes"], ended["refused_connections"]) == ("failed", 4 << 20, [line])
    assert line in ended["reason"] and "workload.network=direct" in ended["reason"]
    went_on = job(program + "try: send()\nexcept requests.ConnectionError: pass\n1 / 0")
    assert (went_on["reason"], went_on["refused_connections"]) == ("ZeroDivisionError: division by zero", [line])
    assert mock_hub.arrived == []
    assert job(program + "send()", "workload.network=direct")["status"] == "ok"
    assert len(mock_hub.arrived) == 1
