import os
from pathlib import Path

import pytest

from npgpt.system.files import cache_home


@pytest.mark.skipif(os.name != "posix", reason="Windows always has a folder for a user")
def test_a_user_with_no_home_has_no_cache_in_the_working_directory(monkeypatch):
    for name in ("NPGPT_CACHE", "XDG_CACHE_HOME", "HOME"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setattr("pwd.getpwuid", {}.__getitem__)
    assert cache_home() == Path("/.cache/npgpt")
