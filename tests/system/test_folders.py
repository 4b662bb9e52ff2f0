import os
from pathlib import Path

from npgpt.system.files import cache_home


def test_a_user_with_no_home_has_no_cache_in_the_working_directory(monkeypatch):
    for name in ("NPGPT_CACHE", "XDG_CACHE_HOME", "LOCALAPPDATA", "HOME", "USERPROFILE", "HOMEPATH"):
        monkeypatch.delenv(name, raising=False)
    if os.name == "posix":
        monkeypatch.setattr("pwd.getpwuid", {}.__getitem__)
    assert cache_home() == Path("/.cache/npgpt")
