"""Reads and writes npgpt's own quantised folder, which is mapped as it is. docs/quantisation.md specifies it."""

import json
import math
from collections.abc import Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from npgpt.architectures.base import Architecture
from npgpt.backends.mapped import MappedFile, MappedWeights
from npgpt.backends.ops import Linear, Stage, Vector
from npgpt.backends.stages import weights_used
from npgpt.binding import digests
from npgpt.binding.roles import own_weights, roles
from npgpt.binding.spec import ModelSpec
from npgpt.checkpoints.identity import check_unchanged, digest, identify
from npgpt.checkpoints.readers.safetensors import read_table
from npgpt.checkpoints.store import HEADS, QUANTISED, list_files
from npgpt.checkpoints.tensor import FileTensor
from npgpt.errors import BadCheckpoint
from npgpt.system.files import atomic_write, read_json
from npgpt.system.topology import numa_nodes
from npgpt.weights.format import EVEN_INT4, FORMATS, PANEL, UNPAIRED_INT8, all_finite
from npgpt.weights.matrix import Matrix
from npgpt.weights.projection import Affine, CacheCheck, Projection, Weights

VERSION = 2
_HEADS_VERSION = 3  # of a folder with a file of heads, which a reader of version 2 would overlook
QUANTS = ("int8", "int4")
_VECTORS = {"bias": "bias", "shift": "shift", "scale": "scale", "common": "mean_row"}  # in the file -> in a Projection
_PUBLISHED_CODES = [name for name, format in FORMATS.items() if format.unrotated_codes]  # in which experts may stay
_ALIGNMENT = 64


class HeldOut(NamedTuple):
    """How a quantised model's predictions differ from its source's, on tokens that it was not calibrated on."""

    tokens: int
    kl: float
    top1_agreement: float

    @property
    def loss(self) -> float:
        return self.kl

    def __str__(self) -> str:
        return f"KL {self.kl:.4f}, top-1 agreement {self.top1_agreement:.1%}, on {self.tokens:,} held-out tokens"


class HeldOutVectors(NamedTuple):
    """The same for an encoder: the cosines between the two models' vectors for each text."""

    texts: int
    mean_cosine: float
    least_cosine: float

    @property
    def loss(self) -> float:
        """Scaled so that a cosine of 0.98 counts as a KL of 0.1, from which on `quantize` warns."""
        return 5 * (1 - self.mean_cosine)

    def __str__(self) -> str:
        return f"cosine {self.mean_cosine:.5f}, and at least {self.least_cosine:.5f}, on {self.texts} held-out texts"


def stage_file(stage: int) -> str:
    """The file of one of `smallest_stages`: 0 is the embedding, the blocks follow, and the last is the head."""
    return f"npgpt-{stage:05}.safetensors"


def partial_folder(folder: Path) -> Path:
    """Where a folder is written until it is whole."""
    return folder.with_name(f".{folder.name}.npgpt-draft")


def folder_bytes(folder: Path) -> int:
    return sum(file.stat().st_size for file in folder.rglob("*") if file.is_file())


def write_stage(path: Path, weights: Weights) -> None:
    """Write a stage's weights as safetensors. The library can't align its data to cache lines, and would copy it."""
    tensors = {
        f"{key}.part{number}.{part.format.name}": part.data
        for key, projection in weights.projections.items()
        for number, part in enumerate(projection.parts)
    }
    for key, projection in weights.projections.items():
        vectors = {name: getattr(projection, field) for name, field in _VECTORS.items()}
        tensors |= {f"{key}.{name}": vector for name, vector in vectors.items() if vector is not None}
    for key, affine in weights.norms.items():
        tensors |= {f"{key}.{name}": vector for name, vector in affine._asdict().items() if vector is not None}
    table, end = {}, 0
    for name, values in tensors.items():
        dtype = {"uint8": "U8", "float32": "F32"}[values.dtype.name]
        table[name] = {"dtype": dtype, "shape": values.shape, "data_offsets": [end, end := end + values.nbytes]}
    header = json.dumps(table, separators=(",", ":")).encode()
    header += b" " * (-(8 + len(header)) % _ALIGNMENT)
    with atomic_write(path) as file:
        file.write(len(header).to_bytes(8, "little") + header)
        for values in tensors.values():
            file.write(np.ascontiguousarray(values).data)


def write_manifest(folder: Path, threads: int = 1, **fields: Any) -> None:
    """Write the file that makes a folder load. It must come last."""
    files = sorted(name for name in list_files(folder) if not name.startswith((".", QUANTISED)))
    manifest = {"version": _HEADS_VERSION if HEADS in files else VERSION, "paired": True, **fields, "files": files}
    manifest["sizes"] = {name: (folder / name).stat().st_size for name in files}
    with ThreadPoolExecutor(threads, "npgpt-hash") as pool:
        manifest["digests"] = dict(zip(files, pool.map(digest, (folder / name for name in files)), strict=True))
    with atomic_write(folder / QUANTISED) as file:
        file.write(json.dumps(manifest, indent=1).encode() + b"\n")
    digests.seal(folder, files)


def read_manifest(folder: Path) -> Mapping[str, Any]:
    """Its `files`, `sizes` and `digests` may be empty."""
    path = folder / QUANTISED
    manifest = read_json(path)
    version = manifest.get("version") if isinstance(manifest, dict) else None
    if type(version) is int and version > _HEADS_VERSION:
        raise BadCheckpoint(f"{path} has format version {version}; this npgpt reads up to {_HEADS_VERSION}: upgrade it")
    if version not in (1, VERSION, _HEADS_VERSION) or manifest.get("precision") not in QUANTS:
        raise BadCheckpoint(f"{path} is damaged: it needs a version, and a precision of {' or '.join(QUANTS)}")
    files, stated = manifest.get("files"), manifest.get("digests", {})
    if not isinstance(stated, dict):
        raise BadCheckpoint(f"{path} is damaged: its digests must be an object")
    names = [name for name in files if isinstance(name, str)] if isinstance(files, list) else []
    sizes = manifest["sizes"] if isinstance(manifest.get("sizes"), dict) else {}
    stated = {name: each for name, each in stated.items() if each is not None}
    return {**manifest, "files": names, "sizes": sizes, "digests": stated}


def read_held_out(folder: Path) -> HeldOut | HeldOutVectors | None:
    """What `npgpt quantize` measured, if it could."""
    match read_manifest(folder).get("held_out"):
        case {"tokens": int(tokens), "kl": float(kl), "top1_agreement": float(same)} if math.isfinite(kl + same):
            return HeldOut(tokens, kl, same)
        case {"texts": int(n), "mean_cosine": float(mean), "least_cosine": float(least)} if math.isfinite(mean + least):
            return HeldOutVectors(n, mean, least)
    return None


def cache_check(manifest: Mapping[str, Any]) -> CacheCheck | None:
    """What the quantiser measured of the int8 KV cache, if it did."""
    match manifest.get("int8_cache"):
        case {"tokens": int(tokens), "kl": float(kl), "harmless": bool(harmless)} if math.isfinite(kl):
            return CacheCheck(tokens, kl, harmless)
    return None


def map_weights(spec: ModelSpec, stage: Stage | None = None, progress: bool = False, threads: int = 1) -> Weights:
    """Map a quantised folder, downloading it first if it is on the Hub."""
    read_manifest(spec.source.folder)
    if spec.source.download_bytes():
        spec.source.tensors(progress)
    weights = map_folder(spec.source.folder, spec.architecture, stage, threads=threads)
    spec.source.check_unchanged()
    return weights


def map_folder(
    folder: Path, architecture: Architecture, stage: Stage | None = None, verify: bool = True, threads: int = 1
) -> Weights:
    """Check every tensor's name and shape, and map those of `stage`. Matrices are read only to verify new files."""
    files = [folder / stage_file(number) for number in range(architecture.dims.layers + 2)]
    identities = {file: identify(file) for file in files}
    manifest = read_manifest(folder)
    if verify:
        digests.verify_on_load(folder, manifest, threads)
    weights = map_files(files, manifest["precision"], architecture, stage, manifest)
    weights.cache_check = cache_check(manifest)
    for file, identity in identities.items():
        check_unchanged(file, identity)
    return weights


def map_files(
    files: list[Path],
    precision: str,
    architecture: Architecture,
    stage: Stage | None,
    manifest: Mapping[str, Any] | None = None,
) -> Weights:
    """The same for some of a folder's files, which must hold that stage."""
    weights = MappedWeights(precision, quantised=True, mapped=True)
    tensors, folder = _Tensors(files, manifest or {}), files[0].parent
    wanted, uses = weights_used(architecture, stage), roles(architecture)
    optional = own_weights(drafter) if (drafter := architecture.multi_token_head()) else []
    if (stage is None or stage.head) and any(f"{each.key}.weight" in tensors.left for each in optional):
        wanted += optional
    tensors.skip({each.key for each in weights_used(architecture) + optional} - {each.key for each in wanted})
    for weight in wanted:
        if isinstance(weight, Vector):
            bias = tensors.vector(f"{weight.key}.bias", weight.biases) if weight.biases else None
            weights.norms[weight.key] = Affine(tensors.vector(f"{weight.key}.weight", weight.width), bias)
        else:
            multiplied = weight in uses.multiplied or weight in optional
            weights.projections[weight.key] = tensors.projection(weight, multiplied, weight in uses.side_tables)
    if tensors.left:
        raise BadCheckpoint(
            f"{folder} holds tensor {min(tensors.left)!r:.200}, which its config.json doesn't account for"
        )
    weights.files = list(tensors.maps.values())
    return weights


class _SideTable(Projection):
    nbytes = 0  # a step reads a few rows, so the system need not keep the rest in memory


class _Tensors:
    """A folder's tensors. Taking one checks it, and strikes it off."""

    def __init__(self, files: list[Path], manifest: Mapping[str, Any]) -> None:
        self._folder, self._digests = files[0].parent, manifest.get("digests", {})
        self.maps: dict[Path, MappedFile] = {}
        self._formats = FORMATS | {"int4": EVEN_INT4} if manifest.get("version") == 1 else FORMATS
        if manifest and not manifest.get("paired"):
            self._formats = self._formats | {"int8": UNPAIRED_INT8}
        self.left = {name: tensor for file in files for name, tensor in read_table(file).items()}

    def skip(self, keys: Iterable[str]) -> None:
        prefixes = tuple(f"{key}." for key in keys)
        self.left = {name: tensor for name, tensor in self.left.items() if not name.startswith(prefixes)}

    def vector(self, name: str, size: int) -> np.ndarray:
        values = self._take(name, "float32", (size,)).read()
        if not all_finite(values):
            raise BadCheckpoint(f"{self._folder}: tensor {name} holds NaN or infinite values")
        return values

    def projection(self, linear: Linear, multiplied: bool, is_side_table: bool) -> Projection:
        key, parts, missing = linear.key, list[Matrix](), linear.rows
        formats = (*QUANTS, *_PUBLISHED_CODES) if linear.experts else (*QUANTS, "float16")
        while missing:
            names = {f"{key}.part{len(parts)}.{format}": self._formats[format] for format in formats}
            name = next((name for name in names if name in self.left), None)
            if name is None:
                raise BadCheckpoint(f"{self._folder} lacks {missing} of the {linear.rows} rows of {key}")
            rows = min(missing, PANEL * max((1, *self.left[name].shape[:1])))
            data = self._mapped(self._take(name, "uint8", names[name].shape(rows, linear.inputs)))
            if numa_nodes() and not is_side_table:  # a file's pages lie on the node that first read them
                parts.append(Matrix.empty(names[name], rows, linear.inputs))
                parts[-1].data[:] = data
            else:
                parts.append(Matrix(names[name], rows, linear.inputs, data))
            missing -= rows
        integer = all(part.format.rotated for part in parts)
        if linear.experts and len(parts) > 1:
            raise BadCheckpoint(f"{self._folder}: {key} holds experts, so it must have one part")
        if not integer and len(parts) > 1:
            raise BadCheckpoint(f"{self._folder}: {key} has several parts, so they must be int4 or int8")
        needed = {"bias": linear.bias or (integer and multiplied), "shift": integer and multiplied, "scale": integer}
        needed["common"] = integer and not linear.experts and f"{key}.common" in self.left
        sizes = dict.fromkeys(_VECTORS, linear.inputs * (linear.experts or 1)) | {"bias": linear.rows}
        vectors: dict[str, Any] = {
            _VECTORS[name]: self.vector(f"{key}.{name}", sizes[name]) for name in needed if needed[name]
        }
        return (_SideTable if is_side_table else Projection)(tuple(parts), **vectors)

    def _take(self, name: str, dtype: str, shape: tuple[int, ...]) -> FileTensor:
        tensor = self.left.pop(name, None)
        if tensor is None or (tensor.dtype, tensor.shape) != (dtype, shape):
            found = "missing" if tensor is None else f"{tensor.dtype} {list(tensor.shape)}"
            raise BadCheckpoint(
                f"{self._folder}: tensor {name} is {found}; its config.json needs {dtype} {list(shape)}"
            )
        return tensor

    def _mapped(self, tensor: FileTensor) -> np.ndarray:
        if tensor.file not in self.maps:
            self.maps[tensor.file] = MappedFile(tensor.file, self._digests.get(tensor.file.name))
            check_unchanged(tensor.file, tensor.identity)
        return self.maps[tensor.file].bytes[tensor.offset :][: tensor.nbytes].reshape(tensor.shape)
