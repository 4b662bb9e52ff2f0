import os

# Before NumPy is imported: OpenBLAS's idle threads then sleep at once, and don't spin on another worker's core.
os.environ.setdefault("OPENBLAS_THREAD_TIMEOUT", "4")

import gc
import shutil
from pathlib import Path

import pytest

from npgpt.kernels.sets import chosen_set
from npgpt.system.files import cache_home
from tests.support.tiny import TINY, edit_config

os.environ.setdefault("NUMBA_CACHE_DIR", str(cache_home()))  # compiled kernels are kept from run to run

# Tests by how their ids begin, below tests/. One worker runs a whole group, or else a whole file. Groups start first,
# so that no core is left to wait for one at the end.
GROUPS = {
    "ray and timing": ("cluster/test_on_ray", "backends/test_team", "test_in_an_app", "server/test_connections"),
    "browser": ("server/test_playground",),
}
SLOW = (  # what `scripts/test --quick` leaves out, beside `other_kernels`
    "architectures/test_real_weights",
    "binding/test_memory.py::test_quantising_takes",
    "bulk/test_job.py::test_killed",
    "cli/test_bench",
    "cli/test_quantize",
    "cluster/test_on_ray",
    "engine/test_scheduler.py::test_ctrl_c",
    "engine/test_speculation.py::test_ctrl_c",
    "engine/test_windows",
    "fuzz/test_damage",
    "kernels/test_library",
    "kernels/test_registers",
    "quantisation/test_cache",
    "quantisation/test_encoders",
    "quantisation/test_hybrids",
    "quantisation/test_inputs",
    "quantisation/test_quality",
    "quantisation/test_validation",
    "release/test_interface",
    "server/test_connections",
    "server/test_failures",
    "server/test_memory_figure",
    "server/test_operation",
    "server/test_playground",
    "server/test_published_models",
    "server/test_speech",
    "server/test_uploads",
    "test_for_apps.py::test_a_program",
    "speech/test_model",
    "speech/test_reference",
    "test_docs",
    "test_in_an_app",
    "test_load_options",
    "test_speculation",
    "text/test_schemas",
)

COMPILER = (  # each spends its time compiling kernels anew, and runs only with `scripts/test -m compiler`
    "kernels/test_library.py::test_a_copy_with_other_times",
    "kernels/test_registers",
    "server/test_memory_figure",
)


@pytest.hookimpl(tryfirst=True)  # xdist and `-m` read these marks
def pytest_collection_modifyitems(items):
    grouped, best = set(), chosen_set().name
    for item in items:
        file = item.path.relative_to(Path(__file__).parent).as_posix()
        group = next((group for group, starts in GROUPS.items() if file.startswith(starts)), None)
        item.add_marker(pytest.mark.xdist_group(group or file))
        if group:
            grouped.add(item)
        kernel_set = item.callspec.params.get("kernel_set", best) if hasattr(item, "callspec") else best
        if kernel_set != best or item.name == "test_the_x86_sets_with_fma_agree":
            item.add_marker(pytest.mark.other_kernels)
        if f"{file}::{item.name}".startswith(SLOW):
            item.add_marker(pytest.mark.slow)
        if f"{file}::{item.name}".startswith(COMPILER):
            item.add_marker(pytest.mark.compiler)
    items.sort(key=lambda item: item not in grouped)


def pytest_collection_finish():
    gc.collect()
    gc.freeze()  # or each full collection would walk pytest's objects, and all that the tests import


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    """Quantised models go to a folder of this run's own."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("NPGPT_CACHE", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture(params=["numpy", "native"])
def backend(request):
    return request.param


@pytest.fixture
def tiny_copy(tmp_path):
    """Copies a tiny checkpoint, for a test that changes its files."""
    return lambda name: shutil.copytree(TINY / name, tmp_path / name)


@pytest.fixture
def large(tiny_copy):
    """The config of CodeGen-16B, and no weights: whatever is refused is refused before they are looked for."""
    folder = edit_config(tiny_copy("gptj"), n_layer=34, n_embd=6144, n_head=24, n_inner=None, vocab_size=51200)
    (folder / "model.safetensors").unlink()
    return folder
