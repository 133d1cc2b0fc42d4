"""Turns a report of `top` into table cells, and fits them to the width of a terminal."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from rich.cells import cell_len
from rich.text import Text

from vm_iopolicy.engine.settings.disk_controllers import THROTTLE
from vm_iopolicy.monitor import activity_report, number_format
from vm_iopolicy.monitor.number_format import ABSENT
from vm_iopolicy.monitor.sample import GUEST, HOST, OF_DISK

GUESTS = ["GUEST", "DISK", "ON", "IOPS", "R-IOPS", "W-IOPS", "BYTES/S", "READ/S", "WRITE/S"]
GUESTS += ["LATENCY", "SHARE", "WANTED", "THROTTLED", "CAP", "STALLED", "WEIGHT", "GROUP", "LIMIT"]
GROUPS = ["GROUP", "GUESTS", "IOPS", "BYTES/S", "READ/S", "WRITE/S", "LATENCY", "THROTTLED"]
GROUPS += ["BUSIEST"]
DISKS = ["PHYSICAL", "IOPS", "READ/S", "WRITE/S", "LATENCY", "BUSY", "CONTROLLER"]
DATASTORES = ["DATASTORE", "KIND", "IOPS", "BYTES/S", "LATENCY", "THRESHOLD", "CONGESTED"]
DATASTORES += ["CONTROLLER"]
# These columns are left out unless a row has such a cell.
OPTIONAL = {"CAP"}
# In a narrow terminal, columns are dropped in this order.
DROP_ORDER = ["R-IOPS W-IOPS", "LIMIT", "GROUP", "STALLED", "WEIGHT", "READ/S WRITE/S", "ON"]
DROP_ORDER += ["BUSIEST"]
DROP_ORDER += ["KIND", "THRESHOLD", "CONTROLLER", "DISK", "WANTED", "CAP", "LATENCY", "BYTES/S"]
DROP_ORDER += ["THROTTLED", "BUSY CONGESTED"]
LEFT_ALIGNED = {"GUEST", "DISK", "ON", "GROUP", "LIMIT", "PHYSICAL", "CONTROLLER"}
LEFT_ALIGNED |= {"DATASTORE", "KIND", "CONGESTED", "BUSIEST"}
SHORT_TITLES = {"THROTTLED": "THR", "LATENCY": "LAT", "BYTES/S": "B/S", "WANTED": "WANT"}
NARROW = 70
# A name is shortened to this width before any column is dropped.
NAME_WIDTH, NARROW_NAME_WIDTH = 18, 11
# The first guest is shown in red if it has at least this percentage of a busy disk.
NOISY = 40


class TableRow(NamedTuple):
    cells: dict[str, str]
    style: str = ""


class Tables(NamedTuple):
    disks: list[TableRow]
    datastores: list[TableRow]
    guests: list[TableRow]
    notes: list[str]
    titles: Sequence[str] = GUESTS  # Of the last table, which can also list groups.


def tables(report: dict[str, Any], printable: Callable[[str], str]) -> Tables:
    def safe(text: str) -> str:
        return printable(text).replace("\n", "\\n")

    is_steered = any(each["controller"] == THROTTLE for each in report["datastores"])
    beneath = {each["name"]: each["disks"] for each in report["datastores"]}
    consumers = sorted(report["guests"] + report["others"], key=activity_report.rank)
    rows = [
        TableRow(
            {title: safe(cell) for title, cell in cells.items()},
            _style(consumer, consumer is consumers[0]),
        )
        for consumer in consumers
        for cells in _rows_of(consumer, beneath, is_steered)
    ]
    disks = [
        TableRow(
            {
                "PHYSICAL": each["name"],
                **_rates(each),
                "BUSY": number_format.percent(each["busy_percent"]),
            }
            | {"CONTROLLER": each["controller"] or "none"}
        )
        for each in report["disks"]
    ]
    datastores = [
        TableRow({title: safe(cell) for title, cell in _datastore(each).items()})
        for each in report["datastores"]
    ]
    notes = [error.replace("\n", "; ") for error in report["errors"]]
    notes += [
        f"{each['name']}: {each['trouble']}"
        for each in report["datastores"] + consumers
        if each["trouble"]
    ]
    notes += [f"no running guest is {glob}" for glob in report.get("unmatched", ())]
    if not (report["guests"] or report["errors"] or "unmatched" in report):
        notes.append("no guest is running")
    if "groups" in report:
        rows = [
            TableRow({t: safe(cell) for t, cell in _group(g).items()}) for g in report["groups"]
        ]
        return Tables(disks, datastores, rows, list(map(safe, notes)), GROUPS)
    return Tables(disks, datastores, rows, list(map(safe, notes)))


def plain(titles: Sequence[str], rows: list[TableRow]) -> list[list[str]]:
    titles = _present(titles, rows)
    cells = [[row.cells.get(title, ABSENT) for title in titles] for row in rows]
    return [list(titles), *cells] if rows else []


def fitted(titles: Sequence[str], rows: list[TableRow], width: int) -> list[Text]:
    """Return a heading and one line for each row, none of them wider than `width`."""
    if not rows:
        return []
    titles = _present(titles, rows)
    is_narrow = width < NARROW
    gap = 1 if width < 100 else 2
    heading = TableRow(
        {each: SHORT_TITLES.get(each, each) if is_narrow else each for each in titles}, "reverse"
    )
    if is_narrow:
        rows = [row._replace(cells=_terse(row.cells)) for row in rows]
    lines = [heading, *rows]
    widths = {t: max(cell_len(row.cells.get(t, ABSENT)) for row in lines) for t in titles}
    first = widths.pop(titles[0])
    least = min(first, NARROW_NAME_WIDTH if is_narrow else NAME_WIDTH)

    def room() -> int:
        return width - sum(each + gap for each in widths.values())

    for names in DROP_ORDER:
        if room() < least:
            widths = {title: each for title, each in widths.items() if title not in names.split()}
    widths = {titles[0]: max(1, min(first, room()))} | widths
    return [_line(row, widths, gap, width) for row in lines]


def _present(titles: Sequence[str], rows: list[TableRow]) -> list[str]:
    return [t for t in titles if t not in OPTIONAL or any(t in row.cells for row in rows)]


def _line(row: TableRow, widths: dict[str, int], gap: int, width: int) -> Text:
    cells = []
    for title, room in widths.items():
        cell = _cut(row.cells.get(title, ABSENT), room)
        padding = " " * (room - cell_len(cell))
        is_held = title == "THROTTLED" and cell[:1] in "123456789"
        cells.append(
            Text.assemble(
                ("" if title in LEFT_ALIGNED else padding),
                (cell, "yellow" if is_held else ""),
                (padding if title in LEFT_ALIGNED else ""),
            )
        )
    line = Text(" " * gap, style=row.style).join(cells)
    line.truncate(width)
    return line


def _cut(text: str, room: int) -> str:
    """Shorten the text in its middle, because guests' names often differ only at the end."""
    if cell_len(text) <= room:
        return text
    for kept in range(min(room, len(text)) - 1, 0, -1):
        shorter = f"{text[: kept // 2]}~{text[kept // 2 - kept :]}"
        if cell_len(shorter) <= room:
            return shorter
    return "~"


def _terse(cells: dict[str, str]) -> dict[str, str]:
    return cells | {"THROTTLED": cells.get("THROTTLED", ABSENT).partition(":")[0]}


def _datastore(datastore: dict[str, Any]) -> dict[str, str]:
    return {
        "DATASTORE": datastore["name"],
        "KIND": datastore["kind"],
        "IOPS": number_format.amount(datastore["iops"]),
        "BYTES/S": number_format.amount(datastore["bandwidth"], "B"),
        "LATENCY": number_format.duration(datastore["latency_ms"]),
        "THRESHOLD": number_format.duration(datastore["threshold_ms"]),
        "CONGESTED": {True: "yes", False: "no", None: ABSENT}[datastore["congested"]],
        "CONTROLLER": datastore["controller"] or "none",
    }


def _group(group: dict[str, Any]) -> dict[str, str]:
    return {
        "GROUP": group["name"] or "(none)",
        "GUESTS": str(group["guests"]),
        **_rates(group),
        "THROTTLED": _throttled(group),
        "BUSIEST": group["busiest"],
    }


def _places(disk: dict[str, Any], beneath: dict[str, list[str]]) -> list[str]:
    """Return the physical disks beneath a guest's disk, and the datastores that hide theirs.

    `beneath` has the physical disks of each datastore.
    """
    hiding = [name for name in disk["datastores"] if set(beneath[name]).isdisjoint(disk["on"])]
    return [*disk["on"], *hiding]


def _rows_of(
    consumer: dict[str, Any], beneath: dict[str, list[str]], is_steered: bool
) -> Iterator[dict[str, str]]:
    name = {GUEST: consumer["name"], HOST: "(host)"}.get(
        consumer["kind"], f"(jobs:{consumer['name']})"
    )
    own = {"GUEST": name, "GROUP": consumer["group"] or ABSENT}
    own |= {"STALLED": number_format.percent(consumer["stalled_percent"])}
    disks = [each for each in consumer["disks"] if each["iops"] or not each["removable"]]
    if not disks:
        yield own
    every_share = consumer["shares"] + [
        each | {"disk": each["datastore"]}
        for each in consumer["datastore_shares"]
        if each["datastore"] not in (share["disk"] for share in consumer["shares"])
    ]
    not_shown = sorted(every_share, key=lambda each: -(each["percent"] or 0))
    for disk in sorted(disks, key=lambda each: -(each["iops"] or 0)):
        on = _places(disk, beneath)
        cells = own | _rates(disk) | {"ON": "+".join(on) or ABSENT}
        cells |= {"CAP": _cap(disk["cap"])} if is_steered else {}
        cells |= {"DISK": disk["name"] if consumer["kind"] == GUEST else ABSENT}
        cells |= {"THROTTLED": _throttled(disk), "LIMIT": _limit(disk["lowest_limits"])}
        # A guest has one share of a disk or datastore. Its other disks there get a ditto mark.
        if shares := [each for each in not_shown if each["disk"] in on]:
            not_shown = [each for each in not_shown if each not in shares]
            cells |= {"SHARE": number_format.percent(shares[0]["percent"])}
            cells |= {"WANTED": number_format.percent(shares[0]["wanted_percent"])}
            cells |= {"WEIGHT": str(shares[0]["weight"] or ABSENT)}
        elif any(each["disk"] in on for each in every_share):
            cells |= dict.fromkeys(("SHARE", "WANTED", "WEIGHT"), '"')
        yield cells
    if job := consumer["job"]:
        rates = _rates({"read_iops": None, "write_iops": None, "latency_ms": None, **job})
        limit = job["bandwidth_limit"] and _rate("bandwidth", job["bandwidth_limit"])
        named = {"GUEST": f"({job['kind'].replace(' ', '-')}:{name})", "GROUP": own["GROUP"]}
        yield named | rates | {"DISK": "+".join(job["disks"]), "LIMIT": limit or ABSENT}


def _style(consumer: dict[str, Any], is_first: bool) -> str:
    if is_first and consumer["noise"] >= NOISY:
        return "bold red"
    return "" if consumer["noise"] or any(each["iops"] for each in consumer["disks"]) else "dim"


def _rates(rates: dict[str, Any]) -> dict[str, str]:
    read, written = rates["read_bandwidth"], rates["write_bandwidth"]
    return {
        "IOPS": number_format.amount(rates["iops"]),
        "R-IOPS": number_format.amount(rates["read_iops"]),
        "W-IOPS": number_format.amount(rates["write_iops"]),
        "BYTES/S": number_format.amount(None if read is None else read + written, "B"),
        "READ/S": number_format.amount(read, "B"),
        "WRITE/S": number_format.amount(written, "B"),
        "LATENCY": number_format.duration(rates["latency_ms"]),
    }


def _throttled(disk: dict[str, Any]) -> str:
    causes = {"limit": disk["at_limit_percent"], "cap": disk["at_cap_percent"]}
    causes |= {"weight": disk["weight_wait_percent"]}
    known = {why: percent for why, percent in causes.items() if percent is not None}
    if not known:
        return ABSENT
    why = max(known, key=known.__getitem__)
    return number_format.percent(known[why]) + (f":{why}" if round(known[why]) else "")


def _limit(limits: list[dict[str, Any]]) -> str:
    rates = (
        _rate(each["key"], each["rate"]) + ("" if each["of"] == OF_DISK else f"({each['of']})")
        for each in limits
    )
    return ",".join(rates) or ABSENT


def _cap(cap: dict[str, int]) -> str:
    """Give the bandwidth only for a cap without IOPS, so that the column stays narrow."""
    iops, bandwidth = number_format.highest_rates(cap)
    return str(iops) if iops else number_format.amount(bandwidth, "B")


def _rate(key: str, rate: int) -> str:
    return f"{key}={rate if 'iops' in key else number_format.amount(rate, 'B')}"
