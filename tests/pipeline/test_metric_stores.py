"""A job's curves in TensorBoard, and in the real offline stores of W&B and MLflow."""

import json
import struct

import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import offrl
from offrl.pipeline.metric_stores import _mlflow_name


def wandb_history(folder):
    """Its file is a LevelDB log of protobuf records, after a header of seven bytes."""
    from wandb.proto.wandb_internal_pb2 import Record

    (file,) = folder.glob("wandb/offline-run-*/*.wandb")
    content, place, parts, records = file.read_bytes(), 7, b"", []
    while place < len(content):
        _, size, kind = struct.unpack_from("<IHB", content, place)
        parts += content[place + 7 : place + 7 + size]
        place += 7 + size
        place += padding if (padding := -place % 32768) < 7 else 0
        if kind in (1, 4):  # a whole record, or its last part
            records.append(Record.FromString(parts))
            parts = b""
    return [
        {item.key or "/".join(item.nested_key): json.loads(item.value_json) for item in record.history.item}
        for record in records
    ]


def test_mlflow_takes_any_title():
    from mlflow.utils.validation import _validate_metric_name

    for title in ("tf's suggestions, on dev", "a//b/../c", "/größe@3 (x)"):
        _validate_metric_name(_mlflow_name(f"{title}/loss"))


def test_every_store_gets_the_same_curve(toy_job, toy_run, tmp_path, monkeypatch):
    uri = f"sqlite:///{tmp_path}/mlflow.db"
    variables = {"WANDB_MODE": "offline", "MLFLOW_TRACKING_URI": uri, "MLFLOW_DISABLE_TELEMETRY": "true"}
    for name, value in (variables | {"WANDB_CACHE_DIR": tmp_path, "WANDB_CONFIG_DIR": tmp_path}).items():
        monkeypatch.setenv(name, str(value))
    monkeypatch.chdir(tmp_path)
    job = toy_job(tmp_path / "run", reuse=[str(toy_run)], methods={"tf_all": {"epochs": 1}})
    offrl.run(job, ["compute.metrics=[wandb, mlflow]"])

    events = EventAccumulator(str(tmp_path / "run/tensorboard/tf_all")).Reload().Scalars("loss")
    curve = pytest.approx({event.step: event.value for event in events})
    assert len(events) > 3
    rows = wandb_history(tmp_path / "run")
    assert {row["tf_all/step"]: row["tf_all/loss"] for row in rows if "tf_all/loss" in row} == curve

    from mlflow import MlflowClient

    client = MlflowClient(uri)
    (run,) = client.search_runs([client.get_experiment_by_name("offrl").experiment_id])
    assert (run.info.run_name, run.info.status) == ("run", "FINISHED")
    assert {each.step: each.value for each in client.get_metric_history(run.info.run_id, "tf_all/loss")} == curve
    assert {"tf_all/tokens_per_second", "tf_all/share_of_peak", "tf_all/memory_gb"} <= run.data.metrics.keys()

    monkeypatch.setenv("MLFLOW_TRACKING_URI", "nowhere://at-all")
    with pytest.raises(offrl.UserError, match="mlflow cannot start"):
        offrl.run(job, ["compute.metrics=mlflow", "methods.tf_all.lr=0.01"])
