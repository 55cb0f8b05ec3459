"""The `dogear` program as people run it: from a pipe, and on a terminal."""

import os
import pty
import re
import select
import subprocess
import termios

from support.servers import PATIENCE_S, SANITIZER_REPORT, program, wait_for

CONTROL_C, CONTROL_D, UP, LEFT = "\x03", "\x04", "\x1b[A", "\x1b[D"


def environment(**variables):
    return os.environ | {"DOGEAR_API_KEY": "", "NO_COLOR": "", "TERM": "xterm"} | variables


def run(*words, given=b"", status=0, name="gateway/dogear", **variables):
    """What it printed to standard output and to standard error."""
    done = subprocess.run(
        [program(name), *words],
        input=given.encode() if isinstance(given, str) else given,
        env=environment(**variables),
        capture_output=True,
        timeout=PATIENCE_S,
    )
    out, err = done.stdout.decode(), done.stderr.decode()
    assert done.returncode == status and not SANITIZER_REPORT.search(err), err
    return out, err


class Terminal:
    """Runs a command on a terminal of its own, where Ctrl-C is a signal."""

    def __init__(self, *command, **variables):
        self.screen, line = pty.openpty()
        termios.tcsetwinsize(line, (24, 200))
        self.process = subprocess.Popen(
            ["setsid", "--ctty", *command],
            stdin=line,
            stdout=line,
            stderr=line,
            env=environment(**variables),
        )
        os.close(line)
        self.shown = b""
        self.seen = 0

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.process.terminate()
        self.wait()
        os.close(self.screen)

    def receive(self):
        """False once nothing more can come."""
        try:
            while select.select([self.screen], [], [], 0)[0]:
                self.shown += os.read(self.screen, 65536)
        except OSError:
            return False
        return True

    def expect(self, pattern):
        """Waits until it shows after what was last expected. Returns all up to its end."""

        def search():
            is_open = self.receive()
            match = re.compile(pattern.encode()).search(self.shown, self.seen)
            assert match or is_open, f"ended before showing {pattern!r}: {self.shown!r}"
            return match

        start, self.seen = self.seen, wait_for(search, pattern).end()
        return self.shown[start : self.seen].decode()

    def is_editing(self):
        return not termios.tcgetattr(self.screen)[3] & termios.ICANON

    def press(self, keys):
        os.write(self.screen, keys.encode())

    def wait(self):
        wait_for(lambda: not self.receive(), "the terminal to close")
        assert not SANITIZER_REPORT.search(self.shown.decode(errors="replace")), self.shown
        return self.process.wait(PATIENCE_S)
