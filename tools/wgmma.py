"""Finds instructions that overwrite an operand of a matrix product that is still running.

On sm_90 a `wgmma` (HGMMA) goes on reading its left operand from registers after it is issued, until
a wait retires its group. Where Triton lets one run into the next turn of a loop, ptxas before 13.3
may copy the next operand into those registers (https://github.com/triton-lang/triton/issues/9433).
The result is then wrong now and then, and the interpreter cannot show it.
"""

import re
from collections.abc import Iterator
from typing import NamedTuple

_LINE = re.compile(r"^\s*/\*([0-9a-f]{4,})\*/\s+(@!?U?P\w+\s+)?(\S+?)(\s[^;]*)?;", re.MULTILINE)

# The age of each operand in flight: how many groups were closed since, its own included. An
# operand is four aligned registers, and is known by the first one's number over four.
Flight = dict[int, int]


class Instruction(NamedTuple):
    address: int
    conditional: bool
    name: str
    operands: list[str]

    def __str__(self) -> str:
        return f"{self.address:#x}: {self.name} {', '.join(self.operands)}"


def overwrites(sass: str) -> list[str]:
    """The instructions of one kernel's disassembly that, on some path, write to such an operand."""
    code = [
        Instruction(int(address, 16), bool(guard), name, [o.strip() for o in rest.split(",")])
        for address, guard, name, rest in _LINE.findall(sass)
    ]
    if not code:
        raise ValueError("the disassembly has no instructions that this check can read")
    place = {instruction.address: index for index, instruction in enumerate(code)}
    before: dict[int, Flight] = {0: {}}
    pending = [0]
    while pending:
        index = pending.pop()
        flight = _after(code[index], before[index])
        for target in _successors(code[index], index, place):
            known = before.get(target)
            merged = (known or {}) | {
                operand: min(age, (known or {}).get(operand, age))
                for operand, age in flight.items()
            }
            if merged != known:
                before[target] = merged
                pending.append(target)
    return [str(code[i]) for i in sorted(before) if any(o in before[i] for o in _written(code[i]))]


def _after(instruction: Instruction, flight: Flight) -> Flight:
    _, conditional, name, operands = instruction
    if name.startswith("HGMMA"):
        if (left := _register(operands[1])) is not None:
            flight = flight | {left // 4: 0}
        if operands[-1] == "gsb0":
            flight = {operand: age + 1 for operand, age in flight.items()}
    elif name.startswith("WARPGROUP.DEPBAR") and not conditional:
        flight = {operand: age for operand, age in flight.items() if age <= int(operands[1], 16)}
    return flight


def _successors(instruction: Instruction, index: int, place: dict[int, int]) -> Iterator[int]:
    _, conditional, name, operands = instruction
    kind = name.split(".")[0]
    if kind in ("BRA", "CALL"):
        yield place[int(operands[-1], 16)]
    # A branch may also take its condition as an operand.
    if kind not in ("BRA", "EXIT", "RET") or conditional or (kind == "BRA" and len(operands) > 1):
        yield index + 1


def _written(instruction: Instruction) -> range:
    """The fours of registers that are written. Only a product's result spans more than one."""
    _, _, name, operands = instruction
    # These may write a predicate first.
    skip = name.startswith(("SHFL", "LOP3", "ATOM")) and operands[0].startswith("P")
    if (first := _register(operands[skip])) is None:
        return range(0)
    shape = re.match(r"HGMMA\.64x(\d+)", name)
    return range(first // 4, first // 4 + (int(shape[1]) // 8 if shape else 1))


def _register(operand: str) -> int | None:
    match = re.match(r"R(\d+)", operand)
    return int(match[1]) if match else None
