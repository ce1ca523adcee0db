"""The tables that give errors."""

from itertools import groupby

from manual.families import OPERATORS, Family, family_of
from manual.markdown import joined, paragraph, table
from manual.results import Results


def _kind(record: dict) -> tuple[str, ...]:
    what = "gradients" if record["result"].startswith("gradient") else "outputs"
    return record["operator"], record["case"], record["dtype"], what


def _figure(x: float, measure: str) -> str:
    if not x or measure != "ulps":
        return f"{x:.1e}" if x else "0"
    return "<0.01" if x < 0.01 else f"{x:.2f}" if x < 10 else f"{x:.0f}"


def errors(results: Results, family: Family) -> str:
    """A table for each place where some were measured."""
    whole = results.errors["place"]
    records = [{"place": whole, **each} for each in results.errors["rows"] if family_of(each["operator"]) == family]
    records.sort(key=lambda each: (each["place"] != whole, str(each["place"])))
    return joined(*(_table(list(own), place) for place, own in groupby(records, lambda each: each["place"])))


def _table(records: list[dict], place: dict) -> str:
    """A row has the worst of a call's outputs, or of its gradients, by each measure."""
    rows, last = [], None
    for (operator, case, dtype, what), own in groupby(
        sorted(records, key=lambda each: list(OPERATORS).index(each["operator"])), _kind
    ):
        own = list(own)
        figures = [
            _figure(max(each[who][measure] for each in own), measure)
            for measure in ("absolute", "relative", "ulps")
            for who in ("pantile", "pytorch")
        ]
        rows.append(("" if (operator, case) == last else f"`{operator}` {case}", dtype, what, *figures))
        last = operator, case
    where = f"on an {place['gpu']}, beside" if place["gpu"] else f"in the simulator of `{place['target']}`, beside"
    source = f"Measured {where} plain PyTorch {place['torch']} on {'that card' if place['gpu'] else 'the CPU'}."
    headings = [heading for measure in ("Absolute", "Relative", "ULPs") for heading in (f">{measure}", ">PyTorch's")]
    return joined(
        paragraph(source, "[The measures](operators.md#error-measures) are against float64."),
        table(("Call", "Inputs", "Worst of", *headings), rows),
    )
