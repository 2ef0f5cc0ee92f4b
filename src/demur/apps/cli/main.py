"""The entry point: exit statuses, and errors as one message."""

import errno
import sys

from demur.apps.cli.commands import app
from demur.errors import DemurError, on_command_line

BAD_INPUT = 2


def spread_values(arguments: list[str]) -> list[str]:
    """Accept `--backbone A B C` and `--box 1 2 3 4`, which the parser can't express."""
    result: list[str] = []
    flag, taken = "", 0
    for word in arguments:
        if flag == "--backbone" and taken and not word.startswith("-"):
            result += [flag, word]
        elif flag == "--box" and 0 < taken < 4 and word.replace(".", "").isdigit():
            result[-1] += f",{word}"
        else:
            result.append(word)
        flag, taken = (word, 0) if word.startswith("--") else (flag, taken + 1)
    return result


def main(arguments: list[str] | None = None) -> None:
    on_command_line.set()
    try:
        app(spread_values(sys.argv[1:] if arguments is None else arguments), prog_name="demur")
    except (DemurError, OSError) as error:
        full = isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
        advice = " Free some space and run the same command again: finished work is kept." * full
        print(f"Error: {error}{'.' * full}{advice}", file=sys.stderr)
        sys.exit(BAD_INPUT)
    finally:
        on_command_line.clear()
