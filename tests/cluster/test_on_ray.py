"""Runs inside_namespace.py in a pytest of its own, where there is only loopback, and reports each of its tests."""

import importlib.util
import re
import subprocess
import sys
from pathlib import Path
from xml.etree import ElementTree

import pytest

from tests.support import loopback

INSIDE = Path(__file__).with_name("inside_namespace.py")
NAMES = re.findall(r"^def (test_\w+)", INSIDE.read_text(), re.MULTILINE)


@pytest.fixture(scope="module")
def cases(request, tmp_path_factory):
    if importlib.util.find_spec("ray") is None:
        pytest.skip("the cluster extra is not installed")
    if reason := loopback.why_not():
        pytest.skip(f"Ray is started only in a network namespace with loopback alone, and none can be made: {reason}")
    folder = tmp_path_factory.mktemp("ray")
    chosen = [f"{INSIDE}::{item.callspec.id}" for item in request.session.items if item.module is request.module]
    pytest_flags = ["-p", "no:cacheprovider", f"--basetemp={folder / 'tmp'}", f"--junitxml={folder / 'report.xml'}"]
    command = loopback.isolated(sys.executable, "-m", "pytest", *pytest_flags, *chosen)
    inner = subprocess.run(command, cwd=request.config.rootpath, capture_output=True, text=True, timeout=1200)
    assert inner.returncode in (0, 1), inner.stdout + inner.stderr
    return list(ElementTree.parse(folder / "report.xml").iter("testcase"))


@pytest.mark.parametrize("name", NAMES)
def test_on_ray(cases, name):
    ours = [case for case in cases if case.get("name").partition("[")[0] == name]
    assert ours
    for outcome in (outcome for case in ours for outcome in case):
        if outcome.tag in ("failure", "error"):
            pytest.fail(outcome.text, pytrace=False)
        if outcome.tag == "skipped":
            pytest.skip(outcome.get("message"))
