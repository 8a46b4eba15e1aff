"""Commands that talk to a cluster."""

import logging
import shlex
import sys
import uuid
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from offrl.cli.arguments import JobFile, Overrides
from offrl.cli.output import printable
from offrl.core.errors import UserError
from offrl.core.redaction import redacted

if TYPE_CHECKING:
    from offrl.pipeline.ray.jobs_api import Submitted
    from offrl.pipeline.ray.packaging import Package

log = logging.getLogger(__name__)
_ADDRESS = typer.Option(metavar="URL", envvar="RAY_API_SERVER_ADDRESS", help="The dashboard, such as http://head:8265.")
Address = Annotated[str, _ADDRESS]
Name = Annotated[str, typer.Argument(metavar="ID", help="The id that `submit` printed.")]
Passed = Annotated[list[str] | None, typer.Option("--env", metavar="NAME", help="A variable to pass on to the job.")]
Extras = Annotated[list[Path] | None, typer.Option("--with", help="A further file or folder to ship.")]


def _api(address: str) -> Any:
    from offrl.pipeline.ray.startup import require_training_extra

    require_training_extra(["ray"])
    from offrl.pipeline.ray.jobs_api import JobsApi

    return JobsApi(address)


def _send(
    source: str, overrides: Sequence[str], address: str, words: list[str], shipped: tuple[Any, Any], detach: bool
) -> None:
    """Runs `offrl WORDS` on the cluster, with the job file after the first word."""
    from offrl.pipeline.job_file import read_job
    from offrl.pipeline.ray.packaging import JOB_FILE, package

    job = read_job(source, overrides)
    if words[0] == "estimate" and job.compute.gpus is None:
        raise UserError("Say how many GPUs the job will have, as in compute.gpus=16, so that one of them is timed.")
    with package(job, source, shipped[0] or (), shipped[1] or ()) as ready:
        timed_gpus = int(words[0] == "estimate" and bool(job.compute.gpus))
        _run_there(address, [words[0], JOB_FILE, *words[1:]], ready, timed_gpus, detach)


def _run_there(address: str, words: list[str], ready: "Package", gpus: int = 0, detach: bool = False) -> None:
    from offrl.pipeline.ray.startup import ACCEPTED

    api = _api(address)
    name = f"offrl-{uuid.uuid4().hex[:8]}"
    api.submit(name, shlex.join(["python", "-m", "offrl", *words]), ready.archive, ready.variables, ready.out, gpus)
    log.info("Submitted %s", name)
    try:
        ended = api.follow(name, lambda line: not (line == ACCEPTED and detach) and _show(line, detach))
    except KeyboardInterrupt:
        log.info("The job goes on. To end it: offrl stop %s --address %s", name, address)
        raise
    if detach and not (ended.ended and ended.exit_status):
        print(name)
    else:
        _exit_as(ended)


def _exit_as(job: "Submitted") -> None:
    if job.cause:
        _show(f"offrl: {job.id} failed: {job.cause}")
    if job.exit_status:
        raise typer.Exit(job.exit_status)


def _show(line: str, aside: bool = False) -> bool:
    """Prints a log line. Errors go to standard error, and with `aside` so does everything."""
    print(redacted(line), file=sys.stderr if aside or line.startswith("offrl: ") else sys.stdout, flush=True)
    return True


def submit(
    job: JobFile,
    address: Address,
    overrides: Overrides = None,
    detach: Annotated[bool, typer.Option("--detach", help="Print the id once the cluster accepts the job.")] = False,
    passed: Passed = None,
    extras: Extras = None,
) -> None:
    """Run a job on a cluster, stream its log, and exit with its status."""
    _send(job, overrides or (), address, ["run"], (extras, passed), detach)


def estimate(
    job: JobFile,
    overrides: Overrides = None,
    price: Annotated[float | None, typer.Option(min=0, help="The cost of one device for one hour.")] = None,
    sample: Annotated[int, typer.Option(min=2, help="Dialogues to time each stage on.")] = 8,
    address: Annotated[str | None, typer.Option(metavar="URL", help="Time one of this cluster's GPUs.")] = None,
    passed: Passed = None,
    extras: Extras = None,
) -> None:
    """Time a small sample of a job, and predict the hours and cost of the whole."""
    if address:
        words = ["estimate", f"--sample={sample}", *([] if price is None else [f"--price={price}"])]
        _send(job, overrides or (), address, words, (extras, passed), False)
        return
    from offrl.cli.commands.estimate import estimate as predict

    print(predict(job, overrides or (), sample).describe(price))


def rehearse(
    job: JobFile,
    overrides: Overrides = None,
    gpu_memory: Annotated[float, typer.Option(min=1, metavar="GB", help="The memory of one GPU.")] = 80,
    gpus_per_node: Annotated[int, typer.Option(min=1, help="For the host memory and disk of a node.")] = 8,
) -> None:
    """Before renting GPUs: work out a job's memory, and run its whole plan here on tiny models."""
    from offrl.pipeline.rehearsal.run import rehearse as run_small

    run_small(job, overrides or (), gpu_memory, gpus_per_node, partial(print, flush=True))


def doctor(
    overrides: Annotated[list[str] | None, typer.Argument(metavar="[compute.KEY=VALUE]...")] = None,
    address: Annotated[str | None, typer.Option(metavar="URL", help="Check each node of this cluster.")] = None,
    out: Annotated[str | None, typer.Option(metavar="URI", help="Where runs will go. A cluster needs it.")] = None,
    passed: Passed = None,
) -> None:
    """Check the driver, the kernels, vLLM, a collective and the store, and time each stage on small random models."""
    from offrl.core.config.loading import load_compute

    compute = load_compute(overrides or ())
    if address:
        from offrl.pipeline.ray.packaging import Package, passed_on

        if not out or not ("://" in out or Path(out).is_absolute()):
            raise UserError("--address needs --out: a URI, or an absolute path that every node has.")
        _run_there(address, ["doctor", f"--out={out}", *(overrides or ())], Package(None, passed_on(passed or ()), out))
        return
    from offrl.cli.commands.doctor import doctor as check

    if not check(out, compute, partial(print, flush=True)):
        raise typer.Exit(1)


def status(
    name: Annotated[str | None, typer.Argument(metavar="[RUN|ID]")] = None,
    address: Annotated[str | None, _ADDRESS] = None,
) -> None:
    """Print the progress of a run or a dataset, local or on S3. With --address, the state of submitted jobs."""
    from offrl.cli.commands.status import describe_status, is_run

    if name and is_run(name):
        print(printable(describe_status(name)))
        return
    if not address:
        raise UserError("Name a run folder or a dataset, or give --address for a cluster's jobs.")
    api = _api(address)
    for job in [api.job(name)] if name else api.jobs():
        print(f"{job.id}  {job.status:<9}  {job.started}  {job.out}")


def logs(
    name: Name, address: Address, follow: Annotated[bool, typer.Option("--follow", help="Until it ends.")] = False
) -> None:
    """Print a submitted job's log. With --follow, exit with its status."""
    if follow:
        _exit_as(_api(address).follow(name, _show))
    else:
        print(redacted(_api(address).logs(name)), end="")


def stop(name: Name, address: Address) -> None:
    """Stop a submitted job. Submitting it again resumes it."""
    print(f"{name}  {_api(address).stop(name).status}")


def fetch(
    run: Annotated[str, typer.Argument(metavar="RUN", help="A run folder's path or URI; with --address, a job's id.")],
    to: Annotated[Path, typer.Option(help="The folder to copy into.")],
    model: Annotated[list[str] | None, typer.Option(metavar="LABEL", help="Only this model.")] = None,
    models: Annotated[bool, typer.Option(help="Whether to copy models at all.")] = True,
    address: Annotated[str | None, typer.Option(metavar="URL", help="The cluster that ran it.")] = None,
) -> None:
    """Copy a finished run's report, results and models."""
    from offrl.cli.commands.fetch import fetch as copy
    from offrl.core.storage.folder import Folder

    if address and not (run := _api(address).job(run).out):
        raise UserError("That job was not submitted by offrl.")
    labels = copy(Folder.at(run), Folder.at(to), model if models else [])
    log.info("Copied the report and %d model(s) to %s", len(labels), to)


COMMANDS: list[Any] = [submit, status, logs, stop, fetch, estimate, rehearse, doctor]
