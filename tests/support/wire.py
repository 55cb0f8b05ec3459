"""For tests that speak to a gateway over a bare socket, or that expect it not to start."""

import os
import subprocess
from contextlib import suppress
from http.client import HTTPResponse

from support.servers import PATIENCE_S, program


def read_response(client):
    response = HTTPResponse(client)
    response.begin()
    return response.status, response.read()


def read_to_end(client):
    received = b""
    with suppress(ConnectionResetError):
        while more := client.recv(2**20):
            received += more
    return received


def failed_start(directory, *options):
    """The one line with which a gateway refuses to start, and asks not to be restarted."""
    command = [program("gateway/dogear"), "gateway", "--port", "0"]
    command += ["--runtime-dir", directory, "--state-dir", directory, *options]
    result = subprocess.run(command, capture_output=True, text=True, timeout=PATIENCE_S)
    assert result.returncode == os.EX_CONFIG
    (line,) = result.stderr.splitlines()
    return line
