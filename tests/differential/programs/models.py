"""attrs, pydantic and msgspec."""

import enum
import typing

import attrs
import msgspec
import pydantic

VARIANTS = "script/callable", "script/future", "script/nested", "module/callable", "unimportable/callable"
LIMIT = 10


@attrs.define
class Order:
    quantity: int = attrs.field(converter=int)
    notes: list = attrs.Factory(list)

    @quantity.validator
    def check_quantity(self, attribute, value):
        if value > LIMIT:
            raise ValueError(f"{attribute.name} exceeds {LIMIT}")


@attrs.frozen(cache_hash=True)
class Key:
    name: str = "a"


def describe_error(function, *arguments):
    try:
        return function(*arguments)
    except ValueError as error:
        return type(error).__name__


def case_attrs(call):
    global LIMIT
    yield (
        call(Order, "3") == Order(3),
        call(attrs.asdict, Order(1)),
        call(lambda: {Key(): attrs.evolve(Key(), name="b")}),
    )
    yield call(describe_error, Order, 11)
    LIMIT = 20
    yield call(describe_error, Order, 11), call(describe_error, setattr, Order(1), "quantity", 21)


class Side(enum.Enum):
    BUY = "buy"


class Leg(pydantic.BaseModel):
    side: Side = Side.BUY
    size: typing.Annotated[int, pydantic.Field(gt=0, alias="Size")]
    children: list[Leg] = []
    _cache: dict = pydantic.PrivateAttr(default_factory=dict)

    @pydantic.field_validator("size")
    @classmethod
    def clip_size(cls, size):
        return min(size, LIMIT)

    @pydantic.computed_field
    @property
    def doubled(self) -> int:
        return 2 * self.size


def case_pydantic_model(call):
    global LIMIT
    LIMIT = 7
    yield call(Leg.model_validate, {"Size": "99", "children": [{"Size": 1}]})
    yield call(Leg(Size=2).model_dump_json), call(Leg.model_json_schema), call(lambda: Leg(Size=1)) == Leg(Size=1)


def case_pydantic_error(call):
    try:
        call(Leg.model_validate, {"Size": 0})
    except pydantic.ValidationError as error:
        return [each["type"] for each in error.errors()]


def case_pydantic_subclass_in_task():
    return pydantic.create_model("Child", __base__=Leg, extra=(int, 1))(Size=3)


class Page[T](pydantic.BaseModel):
    items: list[T]


def case_pydantic_generic_model(call):
    yield call(lambda: Page[int](items=["1"])) == Page[int](items=[1])
    yield call(lambda page: (page, isinstance(page, Page[float])), Page[float](items=[1]))


@pydantic.dataclasses.dataclass
class Quote:
    price: float


@pydantic.validate_call
def add_one(value: int):
    return value + 1


ADAPTER = pydantic.TypeAdapter(list[Quote])


def case_pydantic_adapters():
    return Quote("1.5"), add_one("2"), ADAPTER.validate_python([{"price": "2"}])


class Event(msgspec.Struct, tag=True, rename="camel", frozen=True):
    event_id: int
    labels: list[str] = []


class Fill(Event, kw_only=True):
    price: typing.Annotated[float, msgspec.Meta(gt=0)]


def case_msgspec_round_trip(call):
    return call(lambda event: msgspec.json.decode(msgspec.json.encode(event), type=Event), Event(1)) == Event(1)


def case_msgspec_validation():
    return describe_error(msgspec.convert, {"eventId": "text"}, Event)


def case_msgspec_keyword_only_subclass():
    return msgspec.json.encode(Fill(1, price=2.0))
