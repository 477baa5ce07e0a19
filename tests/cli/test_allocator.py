import platform
import subprocess
import sys

import pytest

PROGRAM = """
import resource, sys
from eagle3_mla.cli.allocator import keep_freed_memory
if sys.argv[1] == "keep":
    keep_freed_memory()
for _ in range(3):
    before = resource.getrusage(resource.RUSAGE_SELF).ru_minflt
    blocks = [bytearray(4 << 20) for _ in range(16)]
    del blocks
print(resource.getrusage(resource.RUSAGE_SELF).ru_minflt - before)
"""


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="only glibc has these settings")
def test_memory_that_is_asked_for_again_costs_no_page_faults():
    kept, plain = (int(subprocess.check_output([sys.executable, "-c", PROGRAM, way])) for way in ("keep", ""))
    assert 10 * kept < plain
