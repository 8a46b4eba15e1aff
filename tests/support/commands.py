"""The command line, run in this process."""

import json

from typer.testing import CliRunner

from offrl.cli.app import app


def said(*arguments):
    result = CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result.stdout


def lines(*arguments):
    return list(map(json.loads, said(*arguments).splitlines()))
