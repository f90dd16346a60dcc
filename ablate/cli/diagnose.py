import logging
from dataclasses import asdict

from ablate.cli.arguments import parser_for
from ablate.errors import UsageError
from ablate.inspect.examining import ExaminedRun
from ablate.records.files import staged, write_text
from ablate.records.run import RunFolder
from ablate.report.advice import line, meaning, trials
from ablate.report.run_plots import heat_maps
from ablate.terminal import console, print_json, printable

log = logging.getLogger(__name__)


def main(arguments: list[str]) -> None:
    parser = parser_for("diagnose", run=True)
    parser.add_argument("--against", metavar="RUN", help="a healthy run to compare it with")
    args = parser.parse_intermixed_args(arguments)
    folder = RunFolder.open(args.run)
    run = ExaminedRun(folder)
    rows = run.rows
    other = RunFolder.open(args.against).metrics() if args.against else None
    if not rows or other == []:
        raise UsageError(f"{args.against if rows else args.run} has no steps yet.")
    if "probe/log_z" not in rows[0]:
        log.warning("It ran with train.probe_every=null, so only its loss and gradient norm can be looked at.")
    diagnosis = run.diagnosis(other)
    first, spike = diagnosis.first, diagnosis.spike
    plot = folder.path / "diagnosis.png"
    with staged(plot) as draft:
        draft.write_bytes(heat_maps(rows, other, first.step if first else None))
    batch = run.batch_text(spike.step) if spike else []
    if batch:
        write_text(
            folder.path / "batch.txt", "".join(f"--- row {n}\n{printable(row)}\n" for n, row in enumerate(batch))
        )
    healthy_step = folder.last_checkpoint_before(diagnosis.unhealthy_from)
    result = {
        "finding": diagnosis.finding,
        **{key: getattr(first, key, None) for key in ("signal", "step", "layer")},
        "healthy_step": healthy_step,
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
        "Last healthy state": [f"step {healthy_step}, where a fork starts"] if first else [],
        "Try": trials(diagnosis, folder),
        f"The batch of step {spike and spike.step}, in full in batch.txt": [repr(row[:100]) for row in batch[:8]],
    }
    for title, lines in sections.items():
        if lines:
            console.print(title, *(f"  {text}" for text in lines), sep="\n")
    console.print(f"Heat maps: {printable(str(plot))}")
