"""`runs`, `exporter` and `gc`: the commands for many users' runs. Only `gc` writes."""

import os
import sys
import time
from enum import StrEnum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, BadParameter, Exit, Option

from hpc_rl.cli.arguments import AsJson
from hpc_rl.cli.output import aligned, note, result, result_json
from hpc_rl.errors import BadInput
from hpc_rl.monitor.formatting import duration, number, one_line, summary_line

if TYPE_CHECKING:
    from hpc_rl.monitor.listing import RunListing, RunSummary


StateName = StrEnum(
    "StateName", "pending running interrupted completed failed cancelled unreadable"
)


def _seconds(text: str) -> float:
    from hpc_rl.spec.parsing import scalars

    try:
        return scalars.duration(str(text))
    except ValueError as error:
        raise BadParameter(f"It must be {error}.") from None


Roots = Annotated[
    list[Path] | None, Argument(metavar="ROOT...", help="Folders to search.", show_default=False)
]
Depth = Annotated[int, Option(min=0, max=32, help="How many folders below a root a run may be.")]
Queued = Annotated[bool, Option("--queue", help="Also the runs that have jobs in Slurm's queue.")]
_DEPTH = 4


def runs(
    roots: Roots = None,
    queued: Queued = False,
    depth: Depth = _DEPTH,
    state: Annotated[list[StateName] | None, Option(help="Only in this state. Repeatable.")] = None,
    stalled: Annotated[
        float | None,
        Option(parser=_seconds, metavar="TIME", help="Only runs with no progress for this long."),
    ] = None,
    idle: Annotated[
        float | None,
        Option(
            min=0, max=1, metavar="SHARE", help="Only live runs with this share of idle GPU time."
        ),
    ] = None,
    why: Annotated[bool, Option("--why", help="Add each run's reason and advice.")] = False,
    as_json: AsJson = False,
    print0: Annotated[bool, Option("--print0", help="Print only paths, for xargs -0.")] = False,
) -> None:
    """List runs, with the GPU-hours that each has used, idled and lost."""
    chosen = {
        path: run
        for path, run in _list_runs(_checked_roots(roots, queued), depth, queued).runs.items()
        if (not state or run.state in state)
        and (stalled is None or (run.quiet_s is not None and run.quiet_s >= stalled))
        and (idle is None or _is_idle(run, idle))
    }
    if print0:
        sys.stdout.buffer.writelines(os.fsencode(path) + b"\0" for path in chosen)
    elif as_json:
        result_json(list(chosen.values()))
    elif chosen:
        _print_runs(list(chosen.values()), why)
    elif not state and stalled is None and idle is None:
        note("No run was found." + (f" The search went {depth} folders deep." if roots else ""))


def exporter(
    roots: Roots = None,
    queued: Queued = False,
    depth: Depth = _DEPTH,
    textfile: Annotated[
        Path | None, Option(metavar="FILE", help="Write this once, for node_exporter, and exit.")
    ] = None,
    address: Annotated[
        str, Option(help="Where to listen. Anybody who can reach it sees all runs.")
    ] = "127.0.0.1",
    port: Annotated[int, Option(min=0, max=65535, help="0 takes a free one.")] = 9868,
    interval: Annotated[
        float, Option(parser=_seconds, metavar="TIME", help="How often to read the runs.")
    ] = 60,
) -> None:
    """Serve the runs' metrics to Prometheus."""
    from prometheus_client import CollectorRegistry, start_http_server, write_to_textfile

    from hpc_rl.monitor.prometheus import RunCollector

    roots, registry, collector = _checked_roots(roots, queued), CollectorRegistry(), RunCollector()
    registry.register(collector)
    collector.update(_list_runs(roots, depth, queued))
    try:
        if textfile:
            write_to_textfile(str(textfile), registry)
            return
        server, _ = start_http_server(port, address, registry)
    except OSError as error:
        failure = f"write {textfile}" if textfile else f"listen on {address}:{port}"
        raise BadInput(f"Can't {failure}: {error.strerror}. Name another.") from None
    note(f"Serving http://{address}:{server.server_port}/metrics")
    while True:
        time.sleep(max(1, interval))
        collector.update(_list_runs(roots, depth, queued))


def gc(
    roots: Annotated[list[Path], Argument(metavar="ROOT...", help="Folders to search.")],
    delete: Annotated[bool, Option("--delete", help="Without this, it only lists.")] = False,
    older_than: Annotated[
        float,
        Option(
            parser=_seconds, metavar="TIME", show_default="7d", help="Least time since a run ended."
        ),
    ] = 7 * 86400,
    depth: Depth = _DEPTH,
) -> None:
    """Reclaim the space of ended runs. Each keeps its results and its last checkpoint."""
    from hpc_rl.cluster.resources import format_bytes
    from hpc_rl.host.owner import OwnerCallFailed
    from hpc_rl.monitor.listing import RunSearch
    from hpc_rl.monitor.reclaim import delete_reclaimable, find_reclaimable

    search, total, complete = RunSearch(_checked_roots(roots, queued=False), depth), 0, True
    for problem in search.errors:
        note(problem)
    for path in dict.fromkeys(search.runs):
        try:
            found = find_reclaimable(path, older_than)
            for name, size in found.items():
                result(f"{format_bytes(size):>10}  {one_line(path / name)}")
            if delete and found:
                deleted = delete_reclaimable(path, found, older_than)
                if deleted != found:
                    raise OwnerCallFailed("It was just resumed, or some files can't be deleted.")
            total += sum(found.values())
        except OwnerCallFailed as error:
            complete = False
            note(f"{one_line(path)} was skipped. {summary_line(str(error))}")
    if delete:
        note(f"Freed {format_bytes(total)}.")
    elif total:
        note(f"Nothing was deleted. --delete frees these {format_bytes(total)}.")
    else:
        note(f"No run that ended over {duration(older_than)} ago has anything to delete.")
    raise Exit(0 if complete else 1)


def _checked_roots(roots: list[Path] | None, queued: bool) -> list[Path]:
    if not (roots or queued):
        raise BadInput("Name a folder to search, such as runs, or add --queue.")
    for root in roots or ():
        if not os.path.isdir(root):
            raise BadInput(f"{root} is not a folder. Name one that holds run directories.")
    return roots or []


def _list_runs(roots: list[Path], depth: int, queued: bool) -> "RunListing":
    from hpc_rl.monitor.listing import RunListing

    listing = RunListing(roots, depth, queued)
    for error in listing.errors:
        note(error)
    return listing


def _is_idle(run: "RunSummary", share: float) -> bool:
    """Every run begins with a wait, so under an hour does not count."""
    is_live = run.state in ("pending", "running")
    return is_live and run.idle_gpu_hours >= max(1, share * run.gpu_hours)


def _print_runs(found: list["RunSummary"], why: bool) -> None:
    hours = [(run.gpu_hours, run.idle_gpu_hours, run.lost_gpu_hours) for run in found]
    rows = [["USER", "STATE", "STEP", "REWARD", "LEFT", "GPUS", "GPU-H", "IDLE", "LOST", "RUN"]]
    for run, own in zip(found, hours, strict=True):
        left = "-" if run.time_left is None else duration(run.time_left)
        cells = [f"{run.step}/{run.steps}", number(run.reward), left, f"{run.gpus:g}"]
        cells += [f"{each:.1f}" for each in own]
        shown = ["-"] * len(cells) if run.state == "unreadable" else cells
        rows.append([run.user, run.state, *shown, run.path])
    if len(found) > 1:
        sums = [f"{sum(column):.1f}" for column in zip(*hours, strict=True)]
        rows.append(["total", "", "", "", "", f"{sum(run.gpus for run in found):g}", *sums, ""])
    result("\n".join(aligned(rows, numbers=range(2, 9))))
    for run in found:
        if why or run.state == "unreadable":
            remarks = filter(None, map(summary_line, [run.reason, *run.warnings, run.advice]))
            result("\n  ".join([f"\n{run.path}", *remarks]))
