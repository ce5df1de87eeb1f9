"""Structures that kernels take by reference.

Numba passes a NamedTuple by value, counting a reference to each of its arrays at every use. For a whole
layer that made compiling take over a minute, and each call from Python would unpack every field.
"""

from collections import namedtuple
from collections.abc import Sequence
from typing import Any, ClassVar, dataclass_transform

from numba import types
from numba.experimental import structref
from numba.extending import intrinsic, overload
from numba.typed import List

from ckv_kernels.cpu.simd import jit


@structref.register
class _RecordType(types.StructRef):
    pass


@dataclass_transform()
class Record(structref.StructRefProxy):
    """Subclasses list fields as a dataclass does. They are given in order, and only kernels read them."""

    _values: ClassVar[Any]

    def __new__(cls, *fields: Any) -> Any:
        return _by_reference(cls._values(*fields))

    def __init_subclass__(cls) -> None:
        # Numba's disk cache finds a type by its module and qualified name.
        define: Any = namedtuple
        cls._values = define("_values", cls.__annotations__, module=cls.__module__)
        cls._values.__qualname__ = f"{cls.__qualname__}._values"


structref.define_boxing(_RecordType, Record)


def _copy_fields(values: Any) -> Any:
    raise NotImplementedError("only kernels can call this")


@overload(_copy_fields)
def _choose_copy(values: Any) -> Any:
    kind = _RecordType(list(zip(values.fields, values.types, strict=True)))

    @intrinsic
    def fill(_: Any, record: Any, values: Any) -> Any:
        def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
            for position, (name, field) in enumerate(kind.field_dict.items()):
                assignment = types.void(kind, field)
                context.get_setattr(name, assignment)(
                    builder, (args[0], builder.extract_value(args[1], position))
                )

        return types.void(record, values), emit

    def copy(values: Any) -> Any:
        record = structref.new(kind)
        fill(record, values)
        return record

    return copy


@jit
def _by_reference(values: Any) -> Any:
    return _copy_fields(values)


def record_list(records: Sequence[Record]) -> Any:
    """A Numba list, built by kernels because their code, unlike that of its methods, is cached on disk."""
    joined = _start_list(records[0])
    for record in records[1:]:
        _extend_list(joined, record)
    return joined


@jit
def _start_list(record: Any) -> Any:
    records = List()
    records.append(record)
    return records


@jit
def _extend_list(records: Any, record: Any) -> None:
    records.append(record)
