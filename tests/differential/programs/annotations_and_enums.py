"""Typing constructs, annotations, enumerations and dataclasses."""

import annotationlib
import collections
import copy
import dataclasses
import datetime
import enum
import typing

if typing.TYPE_CHECKING:
    from decimal import Decimal

type Tree[T] = T | list[Tree[T]]
type Vector = list[float]
UserId = typing.NewType("UserId", int)
Number = typing.TypeVar("Number", int, float)


class Box[T: (int, str), *Rest, **P]:
    item: T


class Pair(typing.Generic[Number]):  # noqa: UP046
    first: Number


def get_first[T: Box = Box](items: list[T], price: Decimal | None = None) -> T:
    return items[0]


def case_type_parameters():
    (parameter,) = get_first.__type_params__
    is_shared = Box.__annotations__["item"] is Box.__type_params__[0], Pair.__parameters__[0] is Number
    return Box.__type_params__, parameter.__bound__ is Box, parameter.__default__ is Box, is_shared, Pair[int]


def case_type_aliases(call):
    return call(lambda: (Tree.__value__, Vector.__value__, Tree[int], UserId(3))), call(lambda: Vector) is Vector


def case_unresolvable_annotation():
    return annotationlib.get_annotations(get_first, format=annotationlib.Format.STRING)


@typing.runtime_checkable
class Named(typing.Protocol):
    name: str


class Movie(typing.TypedDict, total=False):
    title: typing.Required[str]
    year: typing.ReadOnly[int]


class Sequel(Movie, closed=True):
    original: Movie


class Point(typing.NamedTuple):
    x: int
    name: str = "origin"

    def shift(self):
        return self._replace(x=self.x + 1)


Row = collections.namedtuple("Row", "a b", defaults=[0])


def case_protocol():
    return isinstance(Point(1), Named), isinstance(1, Named), typing.get_protocol_members(Named)


def case_typed_dict():
    return Sequel(title="a"), sorted(Sequel.__required_keys__), typing.get_type_hints(Sequel), Sequel.__closed__


def case_named_tuples(call):
    return call(Point(1).shift), call(Row, 1), call(lambda: typing.get_type_hints(Point)), type(call(Row, 1)) is Row


class Color(enum.Enum):
    RED = 1
    CRIMSON = RED
    GREEN = enum.auto()

    @classmethod
    def _missing_(cls, value):
        return cls.GREEN


class Planet(enum.Enum):
    EARTH = 5.9, 6.3

    def __init__(self, mass, radius):
        self.mass, self.radius = mass, radius


class Side(enum.StrEnum):
    BUY = enum.auto()


class Level(enum.IntEnum):
    LOW = 1


class Access(enum.Flag):
    READ = 1
    WRITE = 2
    ALL = 3
    RUN = 4


class Mode(enum.IntFlag, boundary=enum.KEEP):
    FAST = 1


class Holiday(datetime.date, enum.Enum):
    NEW_YEAR = 2027, 1, 1


class Operation(enum.Enum):
    NEGATE = enum.member(lambda x: -x)
    limit = enum.nonmember(3)


Animal = enum.Enum("Animal", "CAT DOG")


def case_enum_members(call):
    members = [Color.CRIMSON, Planet.EARTH, Side.BUY, Level.LOW, Holiday.NEW_YEAR, Animal.DOG, Operation.NEGATE]
    return [each is member for each, member in zip(call(list, members), members, strict=True)]


def case_enum_behaviour():
    operation_values = Operation.NEGATE.value(2), Operation.limit
    return list(Color), Color(9), Color["CRIMSON"], Planet.EARTH.mass, f"{Side.BUY}", Level(1) + 1, operation_values


def case_flags(call):
    yield call(lambda access: (~access, list(access), access is Access.READ | Access.RUN), Access.READ | Access.RUN)
    yield call(lambda: Access.WRITE | Access.RUN) is Access.WRITE | Access.RUN, call(Mode, 9)


@dataclasses.dataclass(frozen=True, slots=True, order=True)
class Trade:
    quantity: int
    side: Side = Side.BUY
    tags: tuple = dataclasses.field(default_factory=tuple, metadata={"unit": "none"})
    currency: typing.ClassVar[str] = "EUR"


@dataclasses.dataclass
class Book[T]:
    trades: list[T]
    scale: dataclasses.InitVar[int] = 1
    _: dataclasses.KW_ONLY
    parent: Book | None = None
    price: Decimal | None = None

    def __post_init__(self, scale):
        self.size = len(self.trades) * scale


def case_dataclasses(call):
    yield call(dataclasses.asdict, Book([Trade(1)])), call(Book, [1], 3).size
    yield call(lambda trade: copy.replace(trade, quantity=2), Trade(1)) == Trade(2)
    yield call(lambda: [(field.name, dict(field.metadata)) for field in dataclasses.fields(Trade)])


def case_dataclass_subclassed_in_task():
    child = dataclasses.make_dataclass("Child", [("extra", int, 0)], bases=(Trade,), frozen=True)
    return child(1), Trade(1) < Trade(2), hash(Trade(1)) == hash(Trade(1))


@dataclasses.dataclass(frozen=True)
class Tenor:
    months: int
    known: typing.ClassVar[dict] = {}


Tenor.known[Tenor(3)] = "3M"


def case_instances_as_keys_of_class_attribute():
    return Tenor.known[Tenor(3)]
