"""An argument parser that rejects abbreviated and repeated options, and suggests corrections for misspellings."""

from argparse import Action, ArgumentError, ArgumentParser, Namespace, RawDescriptionHelpFormatter
from collections.abc import Iterable, Mapping
from functools import partial
from typing import Any, NoReturn
lazy from textwrap import fill

from scaler.spelling import format_unknown_name

HELP_COLUMNS = 80  # descriptions are wrapped manually to this width, which keeps examples intact


class Parser(ArgumentParser):
    """The parser for `command`. Its help shows `usage` after the command's name, and then `description`."""

    def __init__(self, command: str, usage: str, description: str) -> None:
        super().__init__(
            prog=command,
            usage=f"{command} {usage}",
            description=description,
            formatter_class=partial(RawDescriptionHelpFormatter, width=HELP_COLUMNS),
            allow_abbrev=False,
            add_help=False,
        )
        self.register("action", None, _StoreOnceAction)
        self.add_argument("-h", "--help", action="help", help="Show this help.")

    def parse_arguments(self, arguments: list[str]) -> dict[str, Any]:
        """Parse `arguments` into keyword arguments for the command's function."""
        namespace, unrecognized_arguments = self.parse_known_args(arguments)
        for argument in unrecognized_arguments:
            if argument.startswith("-") and (name := argument.partition("=")[0]) not in self._option_string_actions:
                self.reject_unknown_name("option", name, self._option_string_actions)
        if unrecognized_arguments:
            self.error(f"unexpected argument `{unrecognized_arguments[0]}`")
        return vars(namespace)

    def reject_unknown_name(self, category: str, name: str, valid_names: Iterable[str]) -> NoReturn:
        """Exit with a usage error for `name`, an unknown `category`, suggesting the closest of `valid_names`."""
        self.error(format_unknown_name(category, name, valid_names))


class _StoreOnceAction(Action):
    """Stores a value and rejects a second one. By default `--tags a --tags b` would silently discard `a`."""

    _has_value = False

    def __call__(self, parser: ArgumentParser, namespace: Namespace, values: object, option: str | None = None) -> None:
        if self._has_value:
            raise ArgumentError(self, "may be specified only once")
        self._has_value = True
        setattr(namespace, self.dest, values)


def format_command_list(summaries: Mapping[str, str]) -> str:
    """Return the "commands:" section of a help text. `summaries` maps each command to its description."""
    rows = (
        fill(summary, HELP_COLUMNS, initial_indent=f"  {name:<11}", subsequent_indent=" " * 13)
        for name, summary in summaries.items()
    )
    return "\n".join(["commands:", *rows])
