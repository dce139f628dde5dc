"""The messages of the built-in store. The server responds to each request before it reads the next.

Values are sent the same way in both directions: a `Header` and its chunks for each value, and then `Finished`, which
the receiver acknowledges with its own `Finished`.
"""

from typing import Annotated

from msgspec import Meta

from scaler.protocol.messages import Message

CHUNK_BYTES = 2**18

Size = Annotated[int, Meta(ge=0)]


class Put(Message):
    """A request to store the values that follow it."""


class Get(Message):
    """A request for the value of each of `keys` that exists, sent with `compression`."""

    keys: list[str]
    compression: str = "off"


class Delete(Message):
    """A request to delete `keys`. The response is `Finished`."""

    keys: list[str]


class List(Message):
    """A request for the keys that start with `prefix`. The response is any number of `Keys`, and then `Finished`."""

    prefix: str


class Header(Message):
    key: str
    size: Size


class Chunk(Message):
    """Up to `CHUNK_BYTES` of a value."""

    data: bytes
    decompressed_size: Size = 0  # if nonzero, `data` is a Zstandard frame


class Echo(Message):
    """Sent between chunks. The receiver sends it back, so that the sender can measure the bandwidth."""


class Keys(Message):
    keys: list[str]


class Finished(Message):
    error: str = ""


class StoreWelcome(Message):
    directory_name: str


ToStore = Put | Get | Delete | List | Header | Chunk | Echo | Finished
FromStore = StoreWelcome | Keys | Header | Chunk | Echo | Finished
