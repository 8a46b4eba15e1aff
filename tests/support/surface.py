"""The public surface as lines of text. `python -m tests.support.surface` prints them."""

import inspect
import re
from pathlib import Path

import typer

import offrl
from offrl.cli.app import app
from offrl.core.config.suggesting import SuggestOptions
from offrl.pipeline.job_schema import job_schema
from offrl.serving.pages import PAGES, SCRIPT
from offrl.suggest.suggester import Suggester


def surface():
    calls = {name: getattr(offrl, name) for name in offrl.__all__ if name != "UserError"} | {
        "suggest": Suggester.suggest,
        "complete": Suggester.complete,
    }
    lines = [f"python {name}: {' '.join(inspect.signature(call).parameters)}" for name, call in calls.items()]
    lines.append(f"load options: {' '.join(SuggestOptions.model_fields)}")
    for name, command in typer.main.get_command(app).commands.items():
        lines.append(f"offrl {name}: {' '.join(spelt for each in command.params for spelt in each.opts)}")
    lines += [f"job {name}: {' '.join(sorted(each['properties']))}" for name, each in job_schema()["$defs"].items()]
    routes = re.findall(
        r'@app\.(get|post)\("([^"]+)"', Path(offrl.__file__).with_name("serving").joinpath("app.py").read_text()
    )
    routes += [("get", path) for path in (SCRIPT, *PAGES)]
    openai = Path(offrl.__file__).with_name("serving").joinpath("openai_routes.py").read_text()
    routes += [(verb, f"/v1{path}") for verb, path in re.findall(r'@router\.(get|post)\("([^"]+)"', openai)]
    return [*lines, f"routes: {' '.join(f'{verb}:{path}' for verb, path in routes)}"]


if __name__ == "__main__":
    print(*surface(), sep="\n")
