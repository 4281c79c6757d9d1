import sys

from tests.support import Processes

ENDS_WHILE_SAMPLED = """
import time
from ipubench.probe.sampler import StackSampler

class SlowToFree:
    def __del__(self, sleep=time.sleep):
        sleep(0.1)

kept_until_shutdown = SlowToFree()
StackSampler(int).start()
"""


def test_a_script_that_ends_while_it_is_sampled_exits_normally(tmp_path):
    with Processes(tmp_path) as processes:
        code, output = processes.run([sys.executable, "-c", ENDS_WHILE_SAMPLED])
    assert code == 0, output
