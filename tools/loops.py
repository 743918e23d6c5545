"""Finds the innermost loops of disassembled code, for the checks that count their instructions."""

import re
from collections.abc import Iterator

# A line of code, and the target of a branch, as cuobjdump and as objdump for Arm print them.
SASS = r"^\s*/\*([0-9a-f]{4,})\*/\s+([^;]*);", r"\bBRA\b.*0x([0-9a-f]+)"
ARM = r"^ *([0-9a-f]+):\t(.*)$", r"^(?:b|b\.\w+|[ct]bn?z)\t.*?([0-9a-f]+) <"


def innermost(function: str, notation: tuple[str, str]) -> Iterator[list[str]]:
    """The instructions from each backward branch's target to the branch, if they hold no other."""
    line, branch = notation
    code = {int(address, 16): text for address, text in re.findall(line, function, re.MULTILINE)}
    last = -1
    for end, text in code.items():
        if (found := re.search(branch, text)) and (start := int(found[1], 16)) <= end:
            if start > last:
                yield [text for address, text in code.items() if start <= address <= end]
            last = end


def count(loop: list[str], pattern: str) -> int:
    return sum(bool(re.search(pattern, text)) for text in loop)
