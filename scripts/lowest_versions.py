"""Print the lowest version that pyproject.toml allows of each dependency, as pins for pip."""

import re
import tomllib
from pathlib import Path

PYPROJECT = Path(__file__).parents[1] / "pyproject.toml"
USERS_EXTRAS = ("slides", "cluster")


def lowest_pin(requirement: str) -> str:
    """`timm>=1.0.15,<2` gives `timm==1.0.15`."""
    bounded = re.fullmatch(r"([^<>=]+)>=([^,;]+)(,[^;]+)?", requirement)
    if bounded is None:
        raise SystemExit(f"{requirement!r} in pyproject.toml must have the form name>=version or name>=version,<limit.")
    return f"{bounded[1]}=={bounded[2]}"


def main() -> None:
    project = tomllib.loads(PYPROJECT.read_text(encoding="utf-8"))["project"]
    optional = [requirement for extra in USERS_EXTRAS for requirement in project["optional-dependencies"][extra]]
    for requirement in project["dependencies"] + optional:
        print(lowest_pin(requirement))


if __name__ == "__main__":
    main()
