"""The package as users get it, in clean environments outside the checkout. `git+file` takes the last commit."""

import json
import os
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

from tests.support import toy

pytestmark = pytest.mark.install
ROOT = Path(__file__).parents[1]


def run(*command, cwd, status=0):
    variables = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    done = subprocess.run(list(map(str, command)), cwd=cwd, env=variables, capture_output=True, text=True)
    assert done.returncode == status, done.stderr[-3000:]
    return done.stdout + done.stderr


def test_the_wheel_and_a_git_url_install_and_run_the_main_job(toy_job, toy_run, tmp_path):
    run("git", "clone", "--quiet", ROOT, "source", cwd=tmp_path)
    run(sys.executable, "-m", "pip", "wheel", "--no-deps", "./source", cwd=tmp_path)
    (wheel,) = tmp_path.glob("offrl-*.whl")
    names = zipfile.ZipFile(wheel).namelist()
    assert {"py.typed", "LICENSE", "job.schema.json", "demo.yaml"} <= {Path(name).name for name in names}
    run(sys.executable, "-m", "venv", "clean", cwd=tmp_path)
    install, offrl = [tmp_path / "clean/bin/pip", "install", "--quiet", "--no-compile"], tmp_path / "clean/bin/offrl"
    run(*install, "torch==2.13.0", cwd=tmp_path)
    run(*install, wheel, cwd=tmp_path)

    job = toy_job("run", methods={"mrt": {"lr": 1e-3, "lora": {}}}, compute={"runner": "ray"})
    job["reward"]["kind"] = "bertclick"
    (tmp_path / "job.yaml").write_text(json.dumps(job))
    (tmp_path / "chat.jsonl").write_text(json.dumps({"messages": [{"role": "user", "content": toy.QUESTIONS[0]}]}))
    assert not list(tmp_path.glob("clean/lib/*/site-packages/ray"))
    assert toy.GOOD in run(offrl, "suggest", toy_run / "models/dt", "chat.jsonl", cwd=tmp_path)
    assert "pip install 'offrl[train]'" in run(offrl, "run", "job.yaml", cwd=tmp_path, status=2)

    # The pip that comes with Python 3.11 refuses a named requirement whose URL has no host.
    for number, source in enumerate([f"{wheel}[train]", f"offrl[train] @ git+file://localhost{ROOT}"]):
        run(install[0], "uninstall", "--yes", "offrl", cwd=tmp_path)
        run(*install, source, cwd=tmp_path)
        assert "Difference from tf" in run(offrl, "run", "job.yaml", f"out=run{number}", cwd=tmp_path)
        assert (tmp_path / f"run{number}/models/mrt/README.md").is_file()
    assert "run   train tf" in run(
        offrl, "run", next(tmp_path.glob("clean/**/offrl/cli/demo.yaml")), "--dry-run", cwd=tmp_path
    )
