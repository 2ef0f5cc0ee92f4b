"""The command line: one command for each record in `demur.options`, which calls the Python function of its name."""

import errno
import inspect
import sys
from collections.abc import Callable, Sequence
from typing import Annotated, Any

import typer

import demur
from demur import options
from demur.arguments import Declared, declared
from demur.errors import DemurError, InputError, flag, on_command_line
from demur.progress import say, working
from demur.workers import keep_freed_memory, never_collected

BAD_INPUT = 2
ALARM = 3

_GROUPS = (
    ("Names", options.NameOptions),
    ("Reading the input", options.CaseOptions),
    ("Running", options.ClusterOptions),
    ("Running", options.DeviceOptions),
    ("DICOM node", options.DicomOptions),
)
_PANELS = {name: title for title, group in _GROUPS for name in declared(group)}

app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False)


def _show_version(asked: bool) -> None:
    if asked:
        typer.echo(f"demur {demur.__version__}")
        raise typer.Exit


@app.callback()
def _overview(
    version: Annotated[
        bool, typer.Option("--version", callback=_show_version, is_eager=True, help="Show the version.")
    ] = False,
) -> None:
    """Turn labelled medical images into a calibrated classifier that knows when to hand a case to a person."""


def _pairs(name: str, texts: Sequence[str]) -> dict[str, str]:
    pairs: dict[str, str] = {}
    for text in texts:
        left, _, right = (part.strip() for part in text.partition("="))
        if not (left and right) or pairs.setdefault(left, right) != right:
            raise InputError(f"{flag(name)} takes two names joined by =, and each first name once. It got {text!r}.")
    return pairs


def _numbers(name: str, text: str) -> list[float]:
    try:
        return [float(number) for number in text.replace(",", " ").split()]
    except ValueError:
        raise InputError(f"{flag(name)} takes numbers with commas between them. It got {text!r}.") from None


_CONVERTED: dict[object, tuple[object, Callable[[str, Any], object]]] = {
    dict[str, str]: (list[str], _pairs),
    list[float]: (str, _numbers),
}
"""For the types that Typer can't parse: the type to parse first, and the conversion from it."""


def _parameter(name: str, option: Declared) -> inspect.Parameter:
    """An option as Typer declares one."""
    (text, metavar, envvar), default = option.help, option.parameter.default
    kind = _CONVERTED[option.takes.parsed_as][0] if option.takes.parsed_as in _CONVERTED else option.takes.parsed_as
    if default is inspect.Parameter.empty and not metavar:
        details = typer.Argument(help=text)
    else:
        details = typer.Option(
            f"--{name}/{flag(name)}" if default is True else flag(name),
            help=f"{text} Repeatable." if kind == list[str] else text,
            metavar=metavar or option.takes.metavar,
            envvar=envvar,
            rich_help_panel=_PANELS.get(name),
        )
    return inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=default, annotation=Annotated[kind, details])


def _add_command(name: str, record: type) -> None:
    wanted = declared(record)

    def run(**given: Any) -> None:
        for keyword, value in given.items():
            if value is not None and (parsed_as := wanted[keyword].takes.parsed_as) in _CONVERTED:
                given[keyword] = _CONVERTED[parsed_as][1](keyword, value)
        leading = [given.pop("model"), *given.pop("inputs")] if name == "predict" else []
        if trains := issubclass(record, options.ClusterOptions):
            keep_freed_memory()
        with working("Loading libraries"), never_collected():
            function = getattr(demur, name)
        try:
            result = function(*leading, **given)
        except KeyboardInterrupt:
            if trains:
                say("Stopping, once the work in hand ends. Run the same command again to carry on.")
            raise
        if result is not None:
            typer.echo("\n".join(result.summary))
            if result.alarm:
                raise typer.Exit(ALARM)

    parameters = [_parameter(keyword, option) for keyword, option in wanted.items()]
    run.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    app.command(name, help=record.__doc__)(run)


for _name, _record in options.COMMANDS.items():
    _add_command(_name, _record)


def _repeat_backbone(words: Sequence[str]) -> list[str]:
    """`--backbone A B` as `--backbone A --backbone B`, since the parser can't express the first."""
    result: list[str] = []
    for word in words:
        if result[-2:-1] == ["--backbone"] and not word.startswith("-"):
            result.append("--backbone")
        result.append(word)
    return result


def main(arguments: list[str] | None = None) -> None:
    on_command_line.set()
    try:
        app(_repeat_backbone(sys.argv[1:] if arguments is None else arguments), prog_name="demur")
    except (DemurError, OSError) as error:
        full = isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
        advice = " Free some space and run the same command again: finished work is kept." * full
        print(f"Error: {error}{'.' * full}{advice}", file=sys.stderr)
        sys.exit(BAD_INPUT)
    finally:
        on_command_line.clear()
