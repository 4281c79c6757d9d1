"""glibc's allocator is changed only for the built-in model's tuned path, or on request."""

import json
import platform
import sys
from pathlib import Path

import pytest

from tests.support import TINY, Processes

pytestmark = pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="needs glibc")

# A block over glibc's highest threshold lies on the heap, below the program break, only if mmap is turned off.
SCRIPT = """
import ctypes, json, sys
import ipubench
from ipubench.jobs.config.assembly import assemble
from ipubench.jobs.config.observer import Observer

libc = ctypes.CDLL(None)
libc.malloc.restype = libc.sbrk.restype = ctypes.c_size_t

def on_heap(size):
    return libc.malloc(size) < libc.sbrk(0)

def keeps_memory(**settings):
    with assemble(ipubench.load_config(tiny, settings), Observer()):
        return on_heap(2**26)

tiny = json.loads(sys.argv[1])
assert "allocator alone" in ipubench.run(tiny).notes[-1]
assert not on_heap(30 * 2**20)
own = {"workload.model": "tests.user_code:MeanOfFeatures"}
assert not keeps_memory(**own) and not keeps_memory(**{"benchmark.path": "plain"})
assert keeps_memory(**own, **{"benchmark.keep_freed_memory": True})
assert all(keeps_memory(**{"benchmark.mode": mode}) for mode in ("train", "loader", "device"))
"""


HUGE_PAGES = """
import re, resource, sys
from ipubench.probe.speedups import keep_freed_memory

if sys.argv[1] == "limited":
    resource.setrlimit(resource.RLIMIT_AS, (2**40, 2**40))
keep_freed_memory.enable()
heap_flags = re.findall(r"(?s)\\[heap\\].*?VmFlags:([^\\n]*)", open("/proc/self/smaps").read())
print(" hg" in "".join(heap_flags))
"""


@pytest.mark.skipif(not Path("/sys/kernel/mm/transparent_hugepage").exists(), reason="needs huge pages")
@pytest.mark.parametrize("addresses", ["unlimited", "limited"])
def test_the_heap_gets_huge_pages_unless_addresses_are_limited(tmp_path, addresses):
    with Processes(tmp_path) as processes:
        _, output = processes.run([sys.executable, "-c", HUGE_PAGES, addresses])
    assert output.strip() == str(addresses == "unlimited")


@pytest.mark.slow
def test_which_runs_keep_freed_memory(tmp_path):
    with Processes(tmp_path) as processes:
        code, output = processes.run([sys.executable, "-c", SCRIPT, json.dumps(TINY)])
    assert code == 0, output
