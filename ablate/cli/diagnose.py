import functools
import logging
from dataclasses import asdict
from typing import TYPE_CHECKING

from ablate.analysis.diagnosis import diagnose
from ablate.cli.arguments import parser_for
from ablate.errors import UsageError
from ablate.records.files import staged, write_text
from ablate.records.run import RunFolder
from ablate.report.advice import line, meaning, trials
from ablate.report.run_plots import heat_maps
from ablate.terminal import console, print_json, printable

if TYPE_CHECKING:
    from ablate.jobs.reopening import Batches

log = logging.getLogger(__name__)


def main(arguments: list[str]) -> None:
    parser = parser_for("diagnose", run=True)
    parser.add_argument("--against", metavar="RUN", help="a healthy run to compare it with")
    args = parser.parse_intermixed_args(arguments)
    folder = RunFolder.open(args.run)
    rows, other = folder.metrics(), RunFolder.open(args.against).metrics() if args.against else None
    if not rows or other == []:
        raise UsageError(f"{args.against if rows else args.run} has no steps yet.")
    if "probe/log_z" not in rows[0]:
        log.warning("It ran with train.probe_every=null, so only its loss and gradient norm can be looked at.")
    batches = functools.cache(lambda: _batches(folder))  # only a spike needs the data
    diagnosis = diagnose(folder.record(), rows, other, lambda at: data.is_unusual(at) if (data := batches()) else None)
    first, spike = diagnosis.first, diagnosis.spike
    with staged(plot := folder.path / "diagnosis.png") as draft:
        draft.write_bytes(heat_maps(rows, other, first.step if first else None))
    batch = found.text(spike.step) if spike and (found := batches()) else []
    if batch:
        write_text(
            folder.path / "batch.txt", "".join(f"--- row {n}\n{printable(row)}\n" for n, row in enumerate(batch))
        )
    result = {
        "finding": diagnosis.finding,
        **{key: getattr(first, key, None) for key in ("signal", "step", "layer")},
        "meaning": meaning(diagnosis, folder.config()),
        "try": trials(diagnosis, folder),
        **asdict(diagnosis),
        "batch": batch,
        "plot": str(plot),
    }
    if args.json:
        print_json(result)
        return
    sections = {
        "Moved first": [line(first)] if first else [],
        "Points to" if first else "Finding": [str(result["meaning"])],
        "Also": [line(event) for event in diagnosis.events if event is not first][:8],
        "Apart from the other run": list(map(line, diagnosis.departures)) or (["nowhere"] if other else []),
        "Try": trials(diagnosis, folder),
        f"The batch of step {spike and spike.step}, in full in batch.txt": [repr(row[:100]) for row in batch[:8]],
    }
    for title, lines in sections.items():
        if lines:
            console.print(title, *(f"  {text}" for text in lines), sep="\n")
    console.print(f"Heat maps: {printable(str(plot))}")


def _batches(folder: RunFolder) -> "Batches | None":
    from ablate.jobs.reopening import Batches

    try:
        return Batches(folder)
    except UsageError as error:
        log.warning(f"Its batches cannot be looked at: {error}")
        return None
