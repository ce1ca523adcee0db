"""Makes a failing case smaller, for as long as it fails in the same way."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator
from dataclasses import fields, replace

from pantile.ir.schedule import Schedule
from pantile.tools.fuzz.cases import INDENT, Case

_VALUE = re.compile(r"\bv\d+\b")
_ASSIGNMENT = re.compile(r"\s*(v\d+) = ")


def shrink(case: Case, still_fails: Callable[[Case], bool], attempts: int) -> Case:
    """Tries at most `attempts` smaller cases."""
    tried, position, failures = {str(case)}, 0, 0
    candidates = list(_smaller(case))
    while len(tried) <= attempts and failures < len(candidates):
        smaller = _tidied(candidates[position % len(candidates)])
        is_new = str(smaller) not in tried
        tried.add(str(smaller))
        if is_new and still_fails(smaller):
            case, candidates, failures = smaller, list(_smaller(smaller)), 0
        else:
            position, failures = position + 1, failures + 1
    return case


def _depth(line: str) -> int:
    return (len(line) - len(line.lstrip())) // len(INDENT)


def _smaller(case: Case) -> Iterator[Case]:
    body = case.body
    for i in sorted(range(case.fixed, len(body)), key=lambda i: (_depth(body[i]), -i)):
        end = next((j for j in range(i + 1, len(body)) if _depth(body[j]) <= _depth(body[i])), len(body))
        if end < len(body) and body[end] == INDENT * _depth(body[i]) + "else:":
            opposite = f"{INDENT * _depth(body[i])}if not ({body[i].strip()[3:-1]}):"
            yield replace(case, body=(*body[:i], opposite, *body[end + 1 :]))
            continue
        is_needed = re.match(r"\s*([ik]\d+ \+?= |pass)", body[i]) or _ASSIGNMENT.match(body[i])
        is_update = (name := _ASSIGNMENT.match(body[i])) and any(f"{name[1]} = " in line for line in body[:i])
        if is_update or not is_needed:
            yield replace(case, body=(*body[:i], INDENT * _depth(body[i]) + "pass", *body[end:]))
        if body[i].lstrip().startswith("if "):
            yield replace(case, body=(*body[:i], *(line[len(INDENT) :] for line in body[i + 1 : end]), *body[end:]))
    plain = Schedule()
    for choice in (each.name for each in fields(Schedule) if each.name != "tile"):
        yield replace(case, schedule=replace(case.schedule, **{choice: getattr(plain, choice)}))
    for i in reversed(range(case.fixed, len(body))):
        if name := _ASSIGNMENT.match(body[i]):
            for other in _VALUE.findall(body[i][name.end() :]):
                yield replace(case, body=(*body[:i], name[0] + other, *body[i + 1 :]))
    yield replace(case, tensors=tuple(replace(x, layout="dense") for x in case.tensors))


def _tidied(case: Case) -> Case:
    """Without the statements and tensors that nothing uses any more."""
    body = list(case.body)
    for i in reversed(range(case.fixed, len(body))):
        name = _ASSIGNMENT.match(body[i])
        others = (line for j, line in enumerate(body) if j != i)
        reads = (line for line in others if name and not line.lstrip().startswith(f"{name[1]} = "))
        if name and "atomic" not in body[i] and not any(name[1] in _VALUE.findall(line) for line in reads):
            body[i] = INDENT * _depth(body[i]) + "pass"
        follows = i + 1 < len(body) and _depth(body[i + 1]) == _depth(body[i])
        if body[i].strip() == "pass" and (follows or not (i and body[i - 1].endswith(":"))) and len(body) > 1:
            del body[i]
    case = replace(case, body=tuple(body))
    kept = [x for x in case.tensors if case.mentions(x.name)]
    for x in case.tensors:
        given = [each for each in kept if each.role != "absent"]
        sizing = any(f'"{dim}"' in "".join(body) and not any(dim in each.dims for each in given) for dim in x.dims)
        batching = x.batch and all(x.batch) and not any(each.batch == x.batch for each in given if not each.is_written)
        if x not in kept and x.role != "absent" and (sizing or (batching and not x.is_written)):
            kept.append(x)
    return replace(case, tensors=tuple(x for x in case.tensors if x in kept)).without_spare_tiles()
