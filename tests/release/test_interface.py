from tests.release.interface import SNAPSHOT, interface


def test_the_public_interface_equals_its_snapshot():
    then, now = set(SNAPSHOT.read_text().splitlines()), set(interface())
    changes = sorted(f"{line} ({'new' if line in now else 'gone'})" for line in then ^ now)
    assert not changes, "\n".join([*changes, "If that is meant, run: python -m tests.release.interface"])
