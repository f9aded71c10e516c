"""How kernels are compiled and cached, and the types of what they take."""

import functools
import struct
import sys
from array import array
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Annotated, Any, TypeVar, cast, get_args

import numba
import numpy.typing as npt
import xxhash
from numba import types
from numba.core.caching import FunctionCache
from numba.core.registry import cpu_target
from numba.extending import register_jitable
from torch import Tensor

F = TypeVar("F", bound=Callable[..., Any])

# The fields of a struct, which is a NamedTuple. Each takes 8 bytes. On Python's side, a pointer is
# a tensor, an array or an address.
Floats = Annotated[Any, types.CPointer(types.float32)]
Integers = Annotated[Any, types.CPointer(types.int64)]

# The triple, the processor's name and its features. NUMBA_CPU_NAME and NUMBA_CPU_FEATURES set them.
TARGET: tuple[str, str, str] = cpu_target.target_context.codegen().magic_tuple()
FEATURES = {each[1:] for each in TARGET[2].split(",") if each.startswith("+")}
IS_X86 = TARGET[0].startswith("x86")
_NEEDED_ON_X86 = {"avx2", "fma", "f16c"}

# Without `fastmath`, LLVM neither reorders sums nor fuses them with products.
_OPTIONS = {"error_model": "numpy", "_nrt": False}


def check_processor() -> None:
    """Raises RuntimeError for one on which LLVM would call a function for each multiply-add."""
    if IS_X86 and (missing := _NEEDED_ON_X86 - FEATURES):
        raise RuntimeError(f"the processor lacks {', '.join(sorted(missing))}")


def compiled(function: F) -> F:
    """For a function that only compiled code calls."""
    # A dispatcher would compile it again for each constant that it is passed.
    return cast("F", register_jitable(no_cfunc_wrapper=True, **_OPTIONS)(function))


def compile_for_c(function: Callable[[Any], None], argument: types.Type) -> Any:
    """A C function of a pointer to `argument`. It is cached on disk where that can be done."""
    signature = types.void(types.CPointer(argument))
    # Numba names the cache's files so. By itself it would miss a change in a file that is called.
    function.__qualname__ += f"_{_digest()}"
    try:
        files = _CachedFiles(function)
        files.remove_if_damaged()
        code = numba.cfunc(signature, cache=True, **_OPTIONS)(function)
        if not code.cache_hits:
            files.write_checksum()
    except Exception:  # no folder can be written to, or the disk is full
        return numba.cfunc(signature, **_OPTIONS)(function)
    return code


class _CachedFiles:
    """Those of one function. Numba has no checksum, and would run whatever a crash left in them."""

    def __init__(self, function: Callable[[Any], None]) -> None:
        self._name = f"{function.__name__}_{_digest()}"
        self._folder = Path(FunctionCache(function).cache_path)
        self._checksum_file = self._folder / f"{self._name}.checksum"

    def remove_if_damaged(self) -> None:
        recorded = self._checksum_file.read_bytes() if self._checksum_file.exists() else None
        if recorded != self._checksum():
            for path in self._paths():
                path.unlink(missing_ok=True)

    def write_checksum(self) -> None:
        self._checksum_file.write_bytes(self._checksum())

    def _checksum(self) -> bytes:
        return xxhash.xxh3_64_digest(b"".join(path.read_bytes() for path in self._paths()))

    def _paths(self) -> list[Path]:
        return sorted(self._folder.glob(f"*.{self._name}-*.nb[ci]"))


@functools.cache
def _digest() -> str:
    sources = [path.read_bytes() for path in sorted(Path(__file__).parent.glob("*.py"))]
    versions = numba.__version__, sys.version
    return xxhash.xxh3_64_hexdigest(repr((sources, TARGET, versions)).encode())


def numba_type(annotation: Any) -> types.Type:
    if annotation is int:
        return types.int64
    if annotation is float:
        return types.float64
    if get_args(annotation):
        return get_args(annotation)[1]
    fields = [numba_type(each) for each in annotation.__annotations__.values()]
    return types.BaseTuple.from_types(fields, annotation)


def pointer_to(struct_class: type) -> types.Type:
    return types.CPointer(numba_type(struct_class))


def packed(structs: Iterable[tuple[Any, ...]]) -> bytes:
    """The structs as they lie in memory. It doesn't keep alive what they point to."""
    return b"".join(struct.pack(_format(type(each)), *_words(each)) for each in structs)


def table(structs: Iterable[tuple[Any, ...]]) -> "array[int]":
    """As `packed`, for a pointer in another struct."""
    return array("q", packed(structs))


@functools.cache
def _format(annotation: Any) -> str:
    if annotation is float:
        return "d"
    if annotation is int or get_args(annotation):
        return "q"
    return "".join(map(_format, annotation.__annotations__.values()))


def _words(fields: tuple[Any, ...]) -> list[int | float]:
    words: list[int | float] = []
    for field in fields:
        if isinstance(field, (int, float)):
            words.append(field)
        elif isinstance(field, tuple):
            words += _words(field)
        else:
            words.append(address_of(field))
    return words


def address_of(memory: "array[int] | npt.NDArray[Any] | Tensor") -> int:
    if isinstance(memory, array):
        return memory.buffer_info()[0]
    return memory.data_ptr() if isinstance(memory, Tensor) else memory.ctypes.data
