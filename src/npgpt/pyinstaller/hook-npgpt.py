"""Ships what npgpt finds by name as it runs: its modules, the extras that are installed, and compiled kernels."""

import os

from PyInstaller.utils.hooks import can_import_module, collect_data_files, collect_submodules, copy_metadata

from npgpt.kernels import library
from npgpt.kernels.registry import VARIANTS
from npgpt.kernels.sets import chosen_set, machine_sets

_EXTRAS = "llguidance jsonschema referencing gguf soundfile num2words babel.dates babel.numbers babel.units"

hiddenimports = collect_submodules("npgpt", lambda name: not name.startswith("npgpt.pyinstaller"))
excludedimports = ["numba", "ray"]  # each works by starting a Python, which the app lacks
module_collection_mode = "pyz+py"  # kernels and saved prefixes are named by a hash of the source
datas = collect_data_files("npgpt") + copy_metadata("npgpt", recursive=True)

for module in filter(can_import_module, _EXTRAS.split()):
    hiddenimports.append(module)
    datas += copy_metadata(module.partition(".")[0])  # llguidance reads its own version there

for kernel_set in [chosen_set()] if os.environ.get("NPGPT_ISA") else machine_sets().values():
    library.machine_code(kernel_set, list(VARIANTS), progress=True)
    folder = library.cache_folder()
    datas.append((str(folder / f"{kernel_set.name}-*.bin"), f"npgpt/kernels/{library.SHIPPED.name}/{folder.name}"))
