"""`save` and `load`: encode results in a zip archive that is written atomically."""

import contextlib
import io
import json
import os
import secrets
import shutil
import tempfile
import zipfile
import zlib
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, BinaryIO

import jax
import jax.numpy as jnp
import numpy as np

from pkjax._src.core.precision import TripleFloat32, get_working_dtype
from pkjax._src.core.pytree import Pytree
from pkjax._src.core.validation import AnyArray, is_traced
from pkjax._src.design.minimax_certificate import Certificate
from pkjax._src.io.schema import (
    FORMAT_VERSION,
    SAVED_TYPE_BY_CLASS,
    SAVED_TYPE_BY_NAME,
    get_saved_fields,
    is_saved_type,
)
from pkjax._src.io.user_code import (
    UserCodeResolver,
    bind_and_check_probe,
    compute_probe,
    has_user_code,
    is_user_code,
)
from pkjax._src.kernels.base import BoundFunction, Function, Kernel
from pkjax._src.kernels.traced import TracedKernel
from pkjax._src.mdp.networks import UserNetwork
from pkjax._src.offline.coverage_problem import CoverageProblem
from pkjax._src.search.policy_search import Policies

_MANIFEST_NAME = "pkjax.json"
# The exceptions that zipfile and NumPy raise for a corrupt or truncated file.
_CORRUPT_FILE_ERRORS = (
    zipfile.BadZipFile,
    zlib.error,
    EOFError,
    KeyError,
    ValueError,
    RuntimeError,
    OSError,
    TypeError,
)


def _open_unnamed_file(directory: Path) -> int | None:
    """Return the descriptor of an `O_TMPFILE` file in `directory`, or None if that is unsupported."""
    with contextlib.suppress(AttributeError, OSError):
        if os.path.isdir("/proc/self/fd"):
            return os.open(directory, os.O_TMPFILE | os.O_WRONLY, 0o666)
    return None


@contextlib.contextmanager
def _write_atomically(path: Path) -> Iterator[BinaryIO]:
    """Yield a file that replaces `path` if the block finishes. On Linux it has no name until then."""
    temporary_path = path.with_name(f".pkjax-{secrets.token_hex(8)}")
    descriptor = _open_unnamed_file(path.parent)
    try:
        with open(temporary_path if descriptor is None else descriptor, "wb") as file:
            if path.exists():
                # Replacing a private file must not make it readable.
                os.chmod(temporary_path if descriptor is None else descriptor, path.stat().st_mode & 0o7777)
            yield file
            file.flush()
            os.fsync(file.fileno())
            if descriptor is not None:
                # `src_dir_fd` is unused, but makes Python call linkat, which follows the link in /proc.
                os.link(f"/proc/self/fd/{descriptor}", temporary_path, src_dir_fd=descriptor)
        temporary_path.replace(path)
    finally:
        temporary_path.unlink(missing_ok=True)


@contextlib.contextmanager
def stage_output_directory(output_directory: Path) -> Iterator[Path]:
    """Yield a temporary directory, whose files are copied to `output_directory` if the block finishes."""
    with tempfile.TemporaryDirectory(prefix="pkjax-") as name:
        yield Path(name)
        for path in Path(name).iterdir():
            with path.open("rb") as source, _write_atomically(output_directory / path.name) as target:
                shutil.copyfileobj(source, target)


class _Encoder:
    """Converts a result to a JSON tree, and collects the arrays that the tree refers to by name."""

    def __init__(self) -> None:
        self.arrays: dict[str, np.ndarray] = {}
        self._names: dict[int, tuple[str, object]] = {}
        # The number of references to user code that have been encoded.
        self._user_code_count = 0

    def _encode_array(self, value: AnyArray | np.generic) -> dict[str, Any]:
        if is_traced(value):
            raise TypeError("result must be concrete to be saved: call save outside jit, vmap and grad")
        if (array := np.asarray(value)).dtype.kind not in "biuf":
            raise TypeError(f"result holds an array of {array.dtype}, and only real numbers can be saved")
        # The reference to `value` prevents reuse of its id.
        name, _ = self._names.setdefault(id(value), (f"a{len(self._names)}", value))
        self.arrays[name] = array
        return {"jax" if isinstance(value, jax.Array) else "numpy": name}

    def _encode_float64(self, value: TripleFloat32) -> dict[str, Any]:
        total = np.asarray(value)
        rounded = total.astype(np.float32)
        is_exact = np.array_equal(rounded, total, equal_nan=True)
        return {"wide": self._encode_array(rounded if is_exact else total)}

    def _encode_object(self, value: Any) -> dict[str, Any]:
        previous_count = self._user_code_count
        node = {
            "type": SAVED_TYPE_BY_CLASS[type(value)].name,
            "fields": {name: self.encode(field) for name, field in get_saved_fields(value).items()},
        }
        if self._user_code_count > previous_count and (probe := compute_probe(value)) is not None:
            node["probe_rows"] = self._encode_array(probe)
        return node

    def _encode_user_code(self, value: Any) -> dict[str, Any]:
        self._user_code_count += 1
        if isinstance(value, UserNetwork):
            return {"network": [value.feature_count, value.output_count]}
        if isinstance(value, Function | BoundFunction):
            return {"pairwise": getattr(value, "width", None)}
        if isinstance(value, Kernel):
            return {"kernel": type(value).__name__, "leaves": list(map(self.encode, jax.tree.leaves(value)))}
        return {"function": None}

    def encode(self, value: Any) -> Any:
        if type(value) is TripleFloat32:
            return self._encode_float64(value)
        if type(value) is TracedKernel:
            value = value.get_original()
        if type(value) is CoverageProblem and isinstance(value.family, Policies):
            value = value._replace(family=None)
        if type(value) is Certificate and has_user_code(value.functions):
            # Only `verify` needs the kernel, so `load` must not require it.
            value = value._replace(functions=value.functions._replace(kernel=None))  # type: ignore[union-attr]
        if is_saved_type(value):
            return self._encode_object(value)
        if isinstance(value, np.ndarray | np.generic | jax.Array):
            return self._encode_array(value)
        if value is None or isinstance(value, bool | int | float | str):
            return value
        if type(value) in (tuple, list):
            return {type(value).__name__: [self.encode(item) for item in value]}
        if isinstance(value, Mapping) and all(isinstance(key, str | int) for key in value):
            return {"dict": [[key, self.encode(item)] for key, item in value.items()]}
        if is_user_code(value):
            return self._encode_user_code(value)
        raise TypeError(
            f"result holds a {type(value).__name__}, which can't be saved. Fits, policies, results, "
            "measures, kernels, logs, finite MDPs and arrays can, alone or in lists and dicts"
        )


class _Decoder:
    """Rebuilds a result from the JSON tree and the arrays of `_Encoder`."""

    def __init__(self, arrays: Mapping[str, np.ndarray], like: Any, version: int) -> None:
        self.arrays = arrays
        self.resolver = UserCodeResolver(like)
        self._version = version

    def _decode_object(self, node: dict[str, Any]) -> Any:
        saved_type = SAVED_TYPE_BY_NAME[node["type"]]
        cls = saved_type.cls
        saved_names = saved_type.get_attributes(self._version)
        fields = {
            attribute: self.decode(node["fields"][name]) if name in saved_names else getattr(cls, attribute)
            for name, attribute in saved_type.get_attributes().items()
        }
        value = cls._create_unchecked(**fields) if issubclass(cls, Pytree) else cls(**fields)
        if probe := node.get("probe_rows", node.get("probe")):
            return bind_and_check_probe(value, self.decode(probe), is_legacy="probe" in node)
        return value

    def decode(self, node: Any) -> Any:
        match node:
            case {"type": _}:
                return self._decode_object(node)
            case {"numpy": name}:
                return self.arrays[name]
            case {"jax": name}:
                # A float64 array stays in NumPy if JAX's default precision would round it.
                array = self.arrays[name]
                return jnp.asarray(array) if get_working_dtype(array) == array.dtype else array
            case {"wide": part}:
                return TripleFloat32.from_array(self.decode(part))
            case {"tuple": items}:
                return tuple(map(self.decode, items))
            case {"list": items}:
                return list(map(self.decode, items))
            case {"dict": items}:
                return {key: self.decode(item) for key, item in items}
            case {"function": _}:
                return self.resolver.resolve_function()
            case {"network": [features, outputs]}:
                return self.resolver.resolve_network(features, outputs)
            case {"pairwise": width}:
                return self.resolver.resolve_function_kernel(width)
            case {"kernel": name, "leaves": leaves}:
                return self.resolver.resolve_kernel(name, list(map(self.decode, leaves)))
            case dict() | list():
                raise KeyError(node)
        return node


def resolve_output_path(path: str | os.PathLike[str]) -> Path:
    """Return the absolute path, or raise if no file can be there."""
    if not isinstance(path, str | os.PathLike):
        raise TypeError(
            f"path must be a file name, and comes first: save(path, result); got {type(path).__name__}"
        )
    if (target := Path(path).resolve()).is_dir():
        raise IsADirectoryError(f"{path} is a directory; give a file name such as policy.pkjax")
    if not target.parent.is_dir():
        raise FileNotFoundError(f"the directory {target.parent} doesn't exist; create it first")
    return target


def save(path: str | os.PathLike[str], result: Any) -> None:
    """Write a result to a file, which contains arrays and no code.

    An existing file is replaced atomically, once the new one is complete.

    Args:
        path: The file name. No suffix is added.
        result: A fit, policy, result, measure, kernel, log, finite MDP or array, or lists and dicts of them.

    Raises:
        TypeError: If `result` is traced, or contains a value that can't be saved.
        IsADirectoryError: If `path` is a directory.
        FileNotFoundError: If the parent directory of `path` doesn't exist.

    Example:
        >>> save("design.pkjax", pk.Measure([0, 1]))
    """
    target = resolve_output_path(path)
    encoder = _Encoder()
    manifest = {"version": FORMAT_VERSION, "result": encoder.encode(result)}
    with (
        _write_atomically(target) as file,
        zipfile.ZipFile(file, "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive,
    ):
        archive.writestr(_MANIFEST_NAME, json.dumps(manifest))
        for name, array in encoder.arrays.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                np.save(member, array, allow_pickle=False)


def _read_archive(path: str | os.PathLike[str]) -> tuple[dict[str, Any], dict[str, np.ndarray]]:
    with open(path, "rb") as file:
        try:
            with zipfile.ZipFile(file) as archive:
                manifest = json.loads(archive.read(_MANIFEST_NAME))
                if manifest["version"] > FORMAT_VERSION:
                    return manifest, {}
                # Reading a whole member verifies its checksum before NumPy parses it.
                members = (name for name in archive.namelist() if name != _MANIFEST_NAME)
                return manifest, {
                    name.removesuffix(".npy"): np.load(io.BytesIO(archive.read(name))) for name in members
                }
        except _CORRUPT_FILE_ERRORS as error:
            raise ValueError(f"{path} is damaged, or was not written by pk.save ({error})") from None


def load(path: str | os.PathLike[str], *, like: Any = None) -> Any:
    """Read a file that `save` wrote.

    Args:
        path: The file name.
        like: The user-defined kernel or policy network that the saved result uses, if any, or a result
            that contains it.

    Returns:
        The saved result.

    Raises:
        ValueError: If the file is corrupt or has a newer format, or `like` doesn't supply the same code.

    Example:
        >>> pk.save("design.pkjax", pk.Measure([0, 1]))
        >>> load("design.pkjax").weights
        array([0.5, 0.5])
    """
    manifest, arrays = _read_archive(path)
    if manifest["version"] > FORMAT_VERSION:
        raise ValueError(
            f"{path} has format version {manifest['version']}, newer than the {FORMAT_VERSION} that this "
            "pkjax reads; upgrade pkjax"
        )
    try:
        return _Decoder(arrays, like, manifest["version"]).decode(manifest["result"])
    except KeyError as error:
        raise ValueError(f"{path} is damaged, or from a newer pkjax: {error} is missing or unknown") from None
