import pytest
from click.testing import CliRunner

from npgpt.cli import main
from npgpt.kernels import library
from npgpt.kernels.registry import VARIANTS


@pytest.fixture
def compiled(monkeypatch, tmp_path):
    """The sets that reach the compiler, which is a stand-in."""
    asked = []

    def compile_quickly(kernel_set, names, kills):
        asked.append(kernel_set.name)
        return [(name, b"code") for name in names]

    monkeypatch.setattr(library, "_compile", compile_quickly)
    monkeypatch.setenv("NUMBA_CACHE_DIR", str(tmp_path / "cache"))
    return asked


def compile_sets(*names):
    return CliRunner().invoke(main, ["compile", *(f"--isa={name}" for name in names)])


def test_a_set_is_compiled_once(compiled):
    result = compile_sets("portable")
    assert result.exit_code == 0 and str(library.cache_folder()) in result.stdout
    assert set(compiled) == {"portable"} and len(list(library.cache_folder().iterdir())) == len(VARIANTS)
    lines = result.stderr.splitlines()
    assert [lines[0], lines[-1]] == [f"Compiling portable kernels: {n} of {len(VARIANTS)}" for n in (0, len(VARIANTS))]
    compiled.clear()
    assert compile_sets("portable").exit_code == 0 and not compiled


def test_an_unknown_set_is_refused_before_any_work(compiled):
    result = compile_sets("portable", "sse9")
    assert result.exit_code == 1 and "'sse9'" in result.stderr and "portable" in result.stderr
    assert not compiled


def test_a_folder_that_cannot_be_made_is_named_before_any_work(compiled, tmp_path):
    (tmp_path / "cache").touch()
    result = compile_sets()
    assert result.exit_code == 1 and "NUMBA_CACHE_DIR" in result.stderr and str(tmp_path) in result.stderr
    assert not compiled


def test_code_that_could_not_be_kept_is_a_failure(compiled):
    (library.cache_folder() / "portable-lead.bin").mkdir(parents=True)
    result = compile_sets("portable")
    assert result.exit_code == 1 and "error: can't write to" in result.stderr
