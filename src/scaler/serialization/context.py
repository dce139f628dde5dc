"""The user's code and data that a task can reach, as the client sends them to a worker."""

from msgspec import Struct, msgpack

from scaler.protocol.values import Id

type Token = str
"""Names a definition. A module's namespace has the module's name, and every other token contains a colon."""

type Key = tuple[Token, str]
"""A slot as (token, slot name). In place of the slot name, it can have one of the constants below."""

DEFINITION = ""  # the definition itself, with all the slots of a class or a function
ALL_GLOBALS = "*"  # every global of a namespace
ALL_CONSTANTS = "*constants"  # every number, string, date and the like among the globals of a namespace
ALL_CLASSES = "*classes"  # every class among the globals of a namespace
IMPORTED_GLOBALS = "*imported"  # the globals of other modules that a module uses, if the client has not imported it
SUBMODULE = "*submodule"  # a library's submodule, which must be imported before its package has it as an attribute

ITEMS_SUFFIX = "/items"  # of the token of a container that cannot be pickled, whose items are then slots
EMBEDDED_SUFFIX = ":embedded"  # of the token of a module's namespace in a self-contained payload

type Path = tuple[str, str, int]
"""Where a module has an object: (module name, qualified name, number of decorators around it)."""


class _Record(Struct, array_like=True, gc=False):
    pass


class Definition(_Record):
    token: Token
    constructor: bytes  # the pickle of (factory, arguments), which create the definition without its slots
    path: Path | None  # set if importing a module's source may already have created it
    dependencies: list[Key]  # its slots among them


class SlotVersion(_Record):
    key: Key
    digest: bytes  # of the value's pickle; empty if it cannot be pickled
    generation: int | None  # counts the changes that the client has seen; None if a task has changed it
    value_index: int  # equal for the slots of an entry that have the same object as their value


class Entry(_Record):
    """Slots whose values share a mutable object. They are pickled together, as a tuple."""

    slots: list[SlotVersion]
    payload: bytes | Id
    dependencies: list[Key]
    stream_origins: list[int] = []  # for each random generator in the values
    runs_user_code: bool = False  # unpickling may call the user's functions, so those are installed first
    is_generated: bool = False  # a library derives the value from the module's source
    is_optional: bool = False  # the task may not need it, so a failure to load it is ignored
    error: str = ""  # why the value cannot be pickled


class Source(_Record):
    path: str  # on the client's machine; a directory for a namespace package
    digest: str  # of the file; empty for a namespace package
    text: bytes | None  # None if the worker must have its own copy, as of a compiled module
    is_package: bool
    is_loaded: bool  # the client has imported the module
    is_verified: bool  # the file is known to be unchanged since that import


type Sources = dict[str, Source]


class Context(_Record):
    definitions: list[Definition] = []
    entries: list[Entry] = []
    wildcards: list[tuple[Key, list[Key]]] = []  # the keys that each of ALL_GLOBALS and its like stands for
    sources: bytes | Id = b""  # encoded `Sources`
    eager_imports: list[str] = []  # modules whose import changes the state of a library
    settings: bytes = b""  # pickled numeric settings that differ from their defaults
    script_texts: dict[str, str] = {}  # by file name, for code that reads the text of its functions
    seeds_generators: bool = False  # the code may seed a library's global random generator
    streams_output: bool = False


encode = msgpack.Encoder().encode
decode_context = msgpack.Decoder(Context).decode
decode_sources = msgpack.Decoder(Sources).decode
