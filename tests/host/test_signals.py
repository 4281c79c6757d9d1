import signal
import subprocess
import sys

import pytest

from ipubench.host.signals import how_it_ended


@pytest.mark.parametrize(
    ("code", "words"),
    [
        (3, "exited with status 3"),
        (-signal.SIGSEGV, "was killed by signal 11 (SIGSEGV)"),
        (-signal.SIGKILL, "was killed by signal 9 (SIGKILL), as happens when memory runs out"),
    ],
)
def test_the_wording(code, words):
    assert how_it_ended(code) == words


@pytest.mark.skipif(sys.platform != "linux", reason="needs real-time signals")
def test_a_signal_without_a_name():
    assert how_it_ended(subprocess.run(["sh", "-c", "kill -35 $$"]).returncode) == "was killed by signal 35"
