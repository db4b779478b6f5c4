"""A server is stopped once it listens and nothing more happens, and no sooner."""

import pytest

from alloclab.devices.units import MIB

pytestmark = pytest.mark.slow

SERVER = """
import http.server, threading, time, torch, urllib.request
held = [torch.empty(100 << 20, dtype=torch.uint8, device="cuda")]

class Handler(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        held.append(torch.empty(50 << 20, dtype=torch.uint8, device="cuda"))
        self.send_response(200), self.end_headers()

server = http.server.HTTPServer(("127.0.0.1", 0), Handler)
threading.Thread(target=server.serve_forever).start()
time.sleep(11)
urllib.request.build_opener(urllib.request.ProxyHandler({})).open(f"http://127.0.0.1:{server.server_port}")
while True:
    time.sleep(0.5)
"""


def test_a_client_that_sleeps_is_waited_for_and_a_loop_of_sleeps_is_not(job):
    result = job(SERVER, "timeout_s=60")
    assert (result["status"], result["doubt_codes"], result["peak_live_bytes"]) == ("ok", ["no_request"], 150 * MIB)
    assert "sent itself" in result["doubts"][0] and "job.py & until curl" in result["asking_command"]
