"""Reads from a code object which globals, attributes and modules it can use."""

import dis
import marshal
import re
import weakref
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property, lru_cache, partial
from types import CodeType

from xxhash import xxh3_64_hexdigest

MAX_EXPRESSION_LENGTH = 1000  # a longer string constant is not searched for names

_GLOBAL_LOADS = frozenset({"LOAD_GLOBAL", "LOAD_NAME", "LOAD_FROM_DICT_OR_GLOBALS"})
_GLOBAL_STORES = frozenset({"STORE_GLOBAL", "DELETE_GLOBAL"})
_ATTRIBUTE_ACCESSES = frozenset({"LOAD_ATTR", "STORE_ATTR", "DELETE_ATTR"})
_IMPORT_FUNCTIONS = frozenset({"import_module", "__import__"})
_IDENTIFIER = re.compile(r"[^\W\d]\w*")
_FORMULA = re.compile(r"[^~\n]+~[^/~\n]")  # as in `ols("price ~ scale(size)", frame)`
_QUERY_VARIABLE = re.compile(r"@([^\W\d]\w*)")  # as in `DataFrame.query("price > @LIMIT")`


@dataclass
class CodeUsage:
    """What a code object and the code nested in it refer to."""

    marshalled: bytes
    # Each global with the attributes that follow it: ("np", "linalg", "norm") for `np.linalg.norm`.
    global_chains: dict[tuple[str, ...], None] = field(default_factory=dict)
    imports: list[tuple[str, tuple[str, ...]]] = field(default_factory=list)  # (module, members); may be relative
    names: set[str] = field(default_factory=set)  # of all globals and attributes
    stores_globals: bool = False
    imports_any_module: bool = False  # it passes a computed name to `import_module`
    string_names: set[str] = field(default_factory=set)  # globals that string constants may name

    @cached_property
    def digest(self) -> str:
        return xxh3_64_hexdigest(self.marshalled)

    @cached_property
    def reads_any_global(self) -> bool:
        """Whether the code can compute the name of a global at run time."""
        global_names = {chain[0] for chain in self.global_chains}
        reads_modules = any(chain[:2] == ("sys", "modules") for chain in self.global_chains)
        reads_frames = not self.names.isdisjoint({"f_globals", "__globals__", "getmodule"})
        return reads_modules or reads_frames or not global_names.isdisjoint({"globals", "eval", "exec"})

    @cached_property
    def unpickles(self) -> bool:
        """Whether the code may unpickle a file, which can name any class of the script."""
        return not self.names.isdisjoint({"load", "loads", "read_pickle", "Unpickler"})

    @cached_property
    def reads_source(self) -> bool:
        """Whether the code may read the text of a function, as `torch.jit.script` does."""
        return not self.names.isdisjoint({"getsource", "getsourcelines", "script"})

    @cached_property
    def seeds_generators(self) -> bool:
        return any("seed" in name or name in ("setstate", "set_state", "set_rng_state") for name in self.names)


_usages: dict[int, tuple[weakref.ref[CodeType], CodeUsage]] = {}  # by id, since equal code can differ in its file


def get_usage(code: CodeType) -> CodeUsage:
    if (cached := _usages.get(id(code))) is None:
        # marshal's output depends on reference counts, which a round trip makes the same in every process.
        usage = CodeUsage(marshal.dumps(marshal.loads(marshal.dumps(code))))
        _scan_code(code, usage)
        cached = _usages[id(code)] = weakref.ref(code, partial(_usages.pop, id(code))), usage
    return cached[1]


@lru_cache(256)
def load_code(marshalled: bytes) -> CodeType:
    code: CodeType = marshal.loads(marshalled)
    return code


def find_identifiers(text: str) -> list[str]:
    return _IDENTIFIER.findall(text)


def list_imported_names(module: str, members: tuple[str, ...] | list[str], package: str) -> list[str]:
    """Return the modules that `from module import members` may load when it is written in `package`."""
    if level := len(module) - len(module.lstrip(".")):
        module = f"{package.rsplit('.', level - 1)[0]}.{module[level:]}".rstrip(".")
    return [module, *(f"{module}.{member}" for member in members)]


def _scan_code(code: CodeType, usage: CodeUsage) -> None:
    instructions = [each for each in dis.get_instructions(code) if each.opcode != dis.EXTENDED_ARG]
    usage.names.update(code.co_names)
    for index, instruction in enumerate(instructions):
        if instruction.opname in _GLOBAL_LOADS:
            usage.global_chains[instruction.argval, *_read_attributes(instructions, index + 1)] = None
        elif instruction.opname in _GLOBAL_STORES:
            usage.global_chains[instruction.argval,] = None
            usage.stores_globals = True
        if instruction.opname in ("LOAD_GLOBAL", "LOAD_ATTR") and instruction.argval in _IMPORT_FUNCTIONS:
            argument, call, *_ = [
                each for each in instructions[index + 1 : index + 4] if each.opname != "PUSH_NULL"
            ] * 2
            usage.imports_any_module |= argument.opname != "LOAD_CONST" or call.opname not in ("CALL", "LOAD_CONST")
        elif instruction.opname == "IMPORT_NAME":
            level, members = instructions[index - 2].argval, instructions[index - 1].argval
            usage.imports.append(("." * level + instruction.argval, members or ()))
    strings = [
        constant for constant in code.co_consts if type(constant) is str and len(constant) <= MAX_EXPRESSION_LENGTH
    ]
    if not _IMPORT_FUNCTIONS.isdisjoint(code.co_names):
        usage.imports += [(string, ()) for string in strings]
    if code.co_name == "__annotate__":
        usage.string_names.update(*map(find_identifiers, strings))
    usage.string_names.update(*[find_identifiers(string) for string in strings if _FORMULA.match(string)])
    if "query" in code.co_names or "eval" in code.co_names:
        usage.string_names.update(*map(_QUERY_VARIABLE.findall, strings))
    for constant in code.co_consts:
        if type(constant) is CodeType:
            _scan_code(constant, usage)


def _read_attributes(instructions: list[dis.Instruction], start_index: int) -> Iterator[str]:
    for index in range(start_index, len(instructions)):
        if instructions[index].opname not in _ATTRIBUTE_ACCESSES:
            return
        yield instructions[index].argval
