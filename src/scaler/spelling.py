"""Suggestions for misspelled names."""

from collections.abc import Iterable
lazy from difflib import get_close_matches


def find_closest_name(name: str, valid_names: Iterable[str]) -> str | None:
    """Return the item of `valid_names` that is most similar to `name`, or None if none is similar."""
    return next(iter(get_close_matches(name, sorted(valid_names), n=1)), None)


def format_unknown_name(category: str, name: str, valid_names: Iterable[str]) -> str:
    """Return the error message for `name`, an unknown `category`, with the closest of `valid_names` or all of them."""
    valid_names = sorted(valid_names)
    if suggestion := find_closest_name(name.lower(), valid_names):
        return f"unknown {category} `{name}`: did you mean `{suggestion}`?"
    return f"unknown {category} `{name}`: the choices are " + ", ".join(f"`{choice}`" for choice in valid_names)
