import json
import subprocess
import sys

import pytest

from tests.support.tiny import edit_config, golden

PROGRAM = """
import resource, sys
import npgpt

npgpt.load(sys.argv[1], kv_memory="1MB").close()  # with the libraries loaded, the cap is on the model alone
used = next(int(line.split()[1]) for line in open("/proc/self/status") if line.startswith(sys.argv[3])) << 10
resource.setrlimit(getattr(resource, sys.argv[2]), (used + (1 << 30),) * 2)
print(npgpt.load(sys.argv[1], threads=12).generate([*map(int, sys.argv[4:])], max_tokens=3, temperature=0).tokens)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="the caps are read from /proc")
@pytest.mark.parametrize("cap", [("RLIMIT_AS", "VmSize"), ("RLIMIT_DATA", "VmData")])
def test_a_config_that_claims_a_huge_context_runs_under_a_cap(tiny_copy, cap):
    folder, expected = edit_config(tiny_copy("falcon_7b"), max_position_embeddings=1 << 24), golden("falcon_7b")
    command = [sys.executable, "-c", PROGRAM, folder, *cap, *map(str, expected.prompt)]
    assert json.loads(subprocess.check_output(command)) == expected.greedy[:3]
