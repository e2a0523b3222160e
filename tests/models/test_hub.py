"""Models by their Hub id, from a mock on loopback. Each in a process, since settings are read on import."""

import hashlib
import http.server
import json
import os
import subprocess
import sys
import threading

import pytest

from .test_model_files import CARRIED, FILES, OUTLINES

TOKEN = "hf_" + "b" * 34
PROGRAM = """
import sys
from vllm_harness.cli.try_command import serve_case
from vllm_harness.errors import HarnessError
try:
    print(serve_case(sys.argv[1:]).key())
except HarnessError as error:
    sys.exit(str(error))
"""


class Hub(http.server.BaseHTTPRequestHandler):
    """`org/own` is open, `org/gated` wants the token, and `org/busy` will not list its files."""

    def do_HEAD(self):
        path = self.path.partition("?")[0]
        status, body = 200, FILES.get(path.partition("/resolve/main/")[2], "").encode()
        if "org/gated" in path and self.headers["Authorization"] != f"Bearer {TOKEN}":
            status = 401
        elif "org/other" in path:
            status = 404
        elif path.startswith("/api/"):
            status = 429 if "org/busy" in path else 200
            body = json.dumps({"id": "org/own", "siblings": [{"rfilename": name} for name in FILES]}).encode()
        self.send_response(status)
        self.send_header("ETag", hashlib.sha1(body).hexdigest())
        self.send_header("X-Repo-Commit", "1" * 40)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        return body

    def do_GET(self):
        self.wfile.write(self.do_HEAD())

    def log_message(self, *_):
        pass


@pytest.fixture
def ask(tmp_path):
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        own = {name: value for name, value in os.environ.items() if not name.startswith(("HF_", "HUGGING"))}
        own |= {"HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}", "HF_HOME": str(tmp_path)}

        def run(*words, **env):
            command = [sys.executable, "-P", "-c", PROGRAM, *words]
            done = subprocess.run(
                command, env=own | {"no_proxy": "127.0.0.1"} | env, capture_output=True, text=True
            )
            assert not {TOKEN, "Traceback"} & {*done.stderr.split(), *done.stdout.split('"')}, done.stderr
            return done.stderr if done.returncode else set(json.loads(done.stdout)["model_files"])

        yield run
        server.shutdown()


def test_the_small_files_are_fetched_and_then_found_in_the_local_cache(ask):
    assert "is no local folder" in ask("org/own", HF_HUB_OFFLINE="1")
    assert ask("org/own") == CARRIED | OUTLINES
    assert ask("org/own", HF_HUB_OFFLINE="1") == CARRIED


def test_a_token_is_taken_from_wherever_vllm_takes_it(ask, tmp_path):
    assert "HTTP 401; check its name, and if it is gated" in ask("org/gated")
    assert ask("org/gated", HF_TOKEN=f"{TOKEN}\n") == CARRIED | OUTLINES
    assert ask("org/gated", "--hf-token", TOKEN) == CARRIED | OUTLINES
    (tmp_path / "token").write_text(TOKEN)
    assert ask("org/gated") == CARRIED | OUTLINES


def test_a_token_that_cannot_be_sent_is_not_shown(ask):
    assert "a character that no token has" in ask("org/gated", "--hf-token", f"{TOKEN} \x7f")


@pytest.mark.parametrize(("name", "words"), [("org/busy", "HTTP 429; try again"), ("org/other", "HTTP 404")])
def test_with_no_listing_nothing_is_judged(ask, name, words):
    assert f"its list of files cannot be downloaded: {words}" in ask(name)
