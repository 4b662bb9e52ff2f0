"""A target for the files under `prefix_dir`."""

import npgpt
from npgpt.engine.cache.disk import PrefixStore
from tests.engine.toy import alone, toy_engine, toy_request
from tests.fuzz.target import Target


def prefix_folder(folder, _):
    """The input is the record of the folder's size, a new line, and the first page's entry."""
    request = toy_request(70, 1)
    expected, files = alone(request), folder / "npgpt-prefixes"

    def cached_tokens():
        engine, _ = toy_engine(store=PrefixStore(folder, 10 * 4096, b"model"))
        (out,) = engine.run([request])
        engine.close()
        assert out == expected
        return out.cached_tokens

    cached_tokens()
    second, first = sorted(files.glob("?" * 40), key=lambda path: path.stat().st_mtime_ns)

    def write(data):
        size, _, entry = data.partition(b"\n")
        (files / "size").write_bytes(size)
        first.write_bytes(entry)
        second.unlink(missing_ok=True)  # so that a page is written, and the record is read

    def use():
        cached = cached_tokens()
        assert second.exists()
        if not cached:
            raise npgpt.NpgptError("the entry was passed over")

    return Target((files / "size").read_bytes() + b"\n" + first.read_bytes(), write, use)


PREFIXES = {"prefix-folder": prefix_folder}
