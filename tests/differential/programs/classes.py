"""Classes, metaclasses, descriptors and exceptions."""

import abc
import collections
import copy
import ctypes
import functools
import weakref


class Slotted:
    __slots__ = ("__private", "__weakref__", "x")

    def __init__(self, x):
        self.x, self.__private = x, -x

    def get_private(self):
        return self.__private


def case_slots(call):
    returned = call(lambda each: copy.deepcopy(each), Slotted(2))
    return type(returned) is Slotted, returned.get_private(), call(hasattr, returned, "__dict__")


class Registering(type):
    classes = {}  # noqa: RUF012

    def __new__(cls, name, bases, namespace, *, label):
        created = super().__new__(cls, name, bases, namespace | {"label": label})
        if label in cls.classes:
            raise ValueError(f"duplicate label {label}")
        cls.classes[label] = created
        return created

    def __len__(cls):
        return len(cls.label)


class Bond(metaclass=Registering, label="bond"):
    pass


class Swap(Bond, label="swaps"):
    pass


def case_metaclass(call):
    return call(lambda cls: (list(Registering.classes), len(cls), Registering.classes["swaps"] is cls), Swap)


class Plugin:
    plugins = []  # noqa: RUF012

    def __init_subclass__(cls, *, priority):
        cls.priority = priority
        Plugin.plugins.append(cls)


class CsvPlugin(Plugin, priority=1):
    pass


def list_plugins():
    return [cls.priority for cls in Plugin.plugins], [cls.__name__ for cls in Plugin.__subclasses__()]


def case_subclass_registry(call):
    yield call(list_plugins)

    class JsonPlugin(Plugin, priority=2):
        pass

    yield call(list_plugins)


class Positive:
    def __set_name__(self, owner, name):
        self.name = f"_{name}"

    def __get__(self, instance, owner):
        return self if instance is None else getattr(instance, self.name)

    def __set__(self, instance, value):
        setattr(instance, self.name, abs(value))


class Account:
    balance = Positive()
    fee = 1

    def __init__(self, balance):
        self.balance = balance

    @property
    def net(self):
        return self.balance - self.fee

    @functools.cached_property
    def doubled(self):
        return 2 * self.net

    @classmethod
    def create_empty(cls):
        return cls(0)

    @staticmethod
    def get_currency():
        return "EUR"

    def add(self, amount):
        return self.net + amount

    add_ten = functools.partialmethod(add, 10)

    @functools.singledispatchmethod
    def parse(self, value):
        return "object"

    @parse.register
    def _(self, value: int):
        return "int"


def case_descriptors(call):
    yield call(lambda each: (each.net, each.doubled, each.add_ten(), each.parse(1), each.parse("")), Account(-5))
    yield call(Account.create_empty).net, call(Account.get_currency), call(Account(3).add_ten)


def case_bound_single_dispatch_method(call):
    return call(Account(1).parse, 1)


def case_changed_class(call):
    account = Account(10)
    yield call(account.add, 1)
    Account.fee = 4
    yield call(account.add, 1)
    Account.add = lambda self, amount: self.net * amount
    yield call(account.add, 2)
    del Account.get_currency
    yield call(hasattr, account, "get_currency")


class Base:
    def list_names(self):
        return ["base"]


class Left(Base):
    def list_names(self):
        return [__class__.__name__, *super().list_names()]


class Right(Base):
    class Options:
        name = "right"

    def list_names(self):
        return [self.Options.name, *super().list_names()]


class Diamond(Left, Right):
    pass


def case_multiple_inheritance(call):
    return (
        call(Diamond().list_names),
        call(super(Left, Diamond()).list_names),
        call(lambda: Right.Options) is Right.Options,
    )


class Shape(abc.ABC):
    @abc.abstractmethod
    def get_area(self): ...


@Shape.register
class Blob:
    pass


def case_abstract_class():
    try:
        Shape()
    except TypeError as error:
        return str(error), isinstance(Blob(), Shape)


class Celsius(float):
    def __repr__(self):
        return f"{float(self)} C"


class Tally(collections.Counter):
    pass


def case_builtin_subclasses(call):
    return call(lambda *values: values, Celsius(3), Tally("aab"))


class Node:
    def __init__(self, name):
        self.name, self.neighbours = name, []

    def __getstate__(self):
        return {"name": self.name, "neighbours": self.neighbours}


def case_cycles_and_weak_references(call):
    node = Node("a")
    node.neighbours += [node, weakref.ref(node)]
    return call(lambda each: (each.neighbours[0] is each, each.neighbours[1]() is each), node)


class Singleton:
    instance = None

    def __new__(cls):
        if cls.instance is None:
            cls.instance = super().__new__(cls)
            cls.instance.level = 0
        return cls.instance


def case_singleton(call):
    Singleton().level = 3
    yield call(lambda: Singleton().level)
    Singleton().level = 4
    yield call(lambda each: each.level, Singleton())


class Header(ctypes.Structure):
    _fields_ = (("kind", ctypes.c_uint8, 3), ("size", ctypes.c_int32))


class Packet(ctypes.Structure):
    _layout_ = "ms"
    _pack_ = 1
    _fields_ = (("flag", ctypes.c_char), ("header", Header), ("values", ctypes.c_double * 2))


class Word(ctypes.BigEndianStructure):
    _fields_ = (("value", ctypes.c_uint16),)


def case_ctypes_structure(call):
    return call(lambda header: (header.size, ctypes.sizeof(Header)), Header(1, 7)), call(Header, 2, 3).size


def case_ctypes_packed_structure():
    return ctypes.sizeof(Packet), Packet.values.offset, bytes(Packet(b"a", Header(1, 2), (1.0, 2.0)))


def case_ctypes_byte_order():
    return bytes(Word(1))


class PricingError(ValueError):
    def __init__(self, symbol, *, code):
        super().__init__(f"{symbol} failed")
        self.code = code


def raise_group():
    error = PricingError("A", code=7)
    error.add_note("note")
    raise ExceptionGroup("batch", [error, KeyError("k")])


def case_exceptions(call):
    try:
        call(raise_group)
    except* PricingError as group:
        yield [(str(error), error.code, error.__notes__) for error in group.exceptions]
    except* KeyError as group:
        yield group.exceptions


def case_local_class(call):
    class Local:
        __match_args__ = ("x",)

        def __init__(self, x):
            self.x = x

    def match_value(value):
        match value:
            case Local(x):
                return Local(x + 1)

    return type(call(match_value, Local(1))) is Local


def create_class(value):
    return type("Created", (Base,), {"value": value})


def case_classes_made_by_tasks(call):
    first, second = call(create_class, 1), call(create_class, 2)
    return first.value, second.value, issubclass(first, Base), call(lambda a, b: (a.value, b.value), first, second)
