"""The C API as a list of promises, each of which every later version must keep.

python -m scripts.abi    adds what is new in the header to the record
"""

import re
import subprocess
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from pycparser import CParser, c_ast, c_generator

ROOT = Path(__file__).parents[1]
HEADER = ROOT / "include" / "kvattn" / "kvattn.h"
RECORD = ROOT / "tests" / "install" / "abi.txt"

_STANDARD_TYPES = ("size_t", "int32_t", "uint32_t", "int64_t", "uint64_t")
_UNPROMISED_MACROS = ("KVA_API", "KVA_VERSION_MINOR", "KVA_VERSION_PATCH")


def _nodes(node: Any) -> Iterator[Any]:
    yield node
    for child in node:
        yield from _nodes(child)


def _text(node: Any) -> str:
    """C source, without the names of parameters, which callers never see."""
    lists = (inner for inner in _nodes(node) if isinstance(inner, c_ast.ParamList))
    for parameters in lists:
        for inner in _nodes(parameters):
            if isinstance(inner, c_ast.TypeDecl):
                inner.declname = None
    return str(c_generator.CGenerator().visit(node))


def _struct_promises(struct: Any) -> Iterator[str]:
    """The fields' order and types settle the layout. Only a struct that has its size may grow."""
    for number, field in enumerate(struct.decls):
        yield f"struct {struct.name} field {number}: {_text(field)}"
    if struct.decls[0].name != "struct_size":
        yield f"struct {struct.name} has {len(struct.decls)} fields"


def promises(header: str) -> list[str]:
    source = re.sub(r"#include <.*>", "", header)
    command = ["cc", "-E", "-P", "-dD", "-undef", "-nostdinc", "-x", "c", "-"]
    lines = subprocess.check_output(command, input=source, text=True).splitlines()
    macros = [line.strip() for line in lines if line.startswith("#define KVA_")]
    found = [macro for macro in macros if macro.split()[1] not in _UNPROMISED_MACROS]

    # The parser refuses any other directive, such as one that packs structs.
    code = [f"typedef int {name};" for name in _STANDARD_TYPES]
    code += [line for line in lines if not line.startswith("#define")]
    for node in CParser().parse("\n".join(code)).ext[len(_STANDARD_TYPES) :]:
        defined = getattr(node, "type", None)
        if isinstance(defined, c_ast.Enum):
            found += (f"{one.name} = {_text(one.value)}" for one in defined.values.enumerators)
        elif getattr(getattr(defined, "type", None), "decls", None):
            found += (
                f"typedef struct {node.type.type.name} {node.name}",
                *_struct_promises(node.type.type),
            )
        else:
            found.append(_text(node))
    return found


def recorded() -> list[str]:
    return RECORD.read_text().splitlines()


if __name__ == "__main__":
    known = set(recorded())
    with RECORD.open("a") as record:
        record.writelines(f"{line}\n" for line in promises(HEADER.read_text()) if line not in known)
