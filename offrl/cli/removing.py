"""Commands that remove stored text."""

from typing import Annotated, Any

import typer

from offrl.core.errors import UserError


def prune(
    run: Annotated[str, typer.Argument(metavar="RUN", help="A finished run's folder or URI.")],
    dry_run: Annotated[bool, typer.Option("--dry-run", help="List what would be removed.")] = False,
) -> None:
    """Remove the chats, stages and models that the run's job no longer uses."""
    from offrl.cli.commands.prune import prune as prune_run
    from offrl.core.storage.folder import Folder

    found = prune_run(Folder.at(run), dry_run)
    for leftover in found:
        print(leftover.path)
    megabytes = sum(leftover.size for leftover in found) / 1e6
    print(f"{'Would remove' if dry_run else 'Removed'} {len(found):,} files and folders, {megabytes:,.0f} MB.")


def forget(
    names: Annotated[list[str], typer.Argument(metavar="ID...", help="Conversation ids, as `offrl convert` prints.")],
    places: Annotated[list[str], typer.Option("--from", metavar="PATH", help="A run, dataset or feedback log.")],
) -> None:
    """Remove conversations from runs, datasets and feedback logs, and say which models learnt from them."""
    from offrl.cli.commands.forget import forget as forget_all

    results = forget_all(set(names), places)
    for result in results:
        print(f"{result.place}: removed {len(result.found):,} conversation(s)")
    models = [model for result in results for model in result.models]
    if models:
        print("\n  ".join(["These models learnt from them, and may repeat them:", *models]))
        print("To replace them, run the job again and then `offrl prune`.")
        print("Copies of them elsewhere, and running servers, keep their old bank and guard until you replace them.")
    missing = set(names).difference(*(result.found for result in results))
    if missing:
        raise UserError(f"No conversation there has the id {', '.join(sorted(missing))}.")


COMMANDS: list[Any] = [prune, forget]
