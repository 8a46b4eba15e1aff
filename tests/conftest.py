import functools
import os
import shutil
import socket
import uuid
from pathlib import Path

os.environ["HF_HUB_OFFLINE"] = "1"  # `make test` downloads the real models beforehand

import pytest
import torch
from huggingface_hub import try_to_load_from_cache

from tests.support import tiny, toy


@pytest.fixture(scope="session", autouse=True)
def same_precision_on_every_processor():
    """`auto` would be bf16 on some, where replies differ from batch to batch. Tests of bf16 ask for it."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(torch.cpu, "_is_avx512_bf16_supported", lambda: False)
        yield


@pytest.fixture(autouse=True)
def own_cache_of_replies(monkeypatch, tmp_path_factory):
    monkeypatch.setenv("OFFRL_CACHE", str(tmp_path_factory.getbasetemp() / "caches" / uuid.uuid4().hex))


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("no GPU")


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory):
    made = {}

    def get(family="gpt2", **options):
        key = (family, *options.items())
        if key not in made:
            made[key] = tiny.language_model(tmp_path_factory.mktemp(family), family, **options)
        return made[key]

    return get


@pytest.fixture(scope="session")
def tiny_encoder(tmp_path_factory):
    return tiny.encoder(tmp_path_factory.mktemp("encoder"))


@pytest.fixture(scope="session")
def tiny_cross_encoder(tmp_path_factory):
    return functools.cache(lambda family="bert": str(tiny.cross_encoder(tmp_path_factory.mktemp(family), family)))


@pytest.fixture(scope="session")
def downloaded():
    def get(name):
        if not isinstance(try_to_load_from_cache(name, "model.safetensors"), str):
            pytest.skip(f"{name} is not downloaded; run `make models`")
        return name

    return get


@pytest.fixture(scope="session")
def real_data():
    folder = Path(os.environ.get("OFFRL_TEST_DATA", "../shared/data")).resolve()
    if not folder.is_dir():
        (pytest.fail if os.environ.get("CI") == "true" else pytest.skip)(f"no test data in {folder}")
    return folder


@pytest.fixture(scope="session")
def toy_job(tmp_path_factory, tiny_model, tiny_encoder):
    """A function from changed keys to a job on the toy task."""
    corpus = toy.write_corpus(tmp_path_factory.mktemp("toy"))
    scale = {"encoder": str(tiny_encoder), "layer": 2, "baseline": 0.5, "threshold": 0.6}

    def job(out, **changes):
        return {
            "out": str(out),
            "data": {"path": str(corpus), "shard_size": 11},
            "model": str(tiny_model()),
            "context": {"max_new_tokens": 6},
            "base": {"epochs": 12, "lr": 5e-3, "batch": 22, "validate_every": 12},
            "candidates": {"count": 3},
            "reward": {"kind": "tests.support.toy:helpful", **scale},
            "methods": {},
            "suggest": {"models": []},
            "evaluate": {"top_k": 4, "ranked": 4, "resamples": 1000, "perplexity": str(tiny_model())},
            **changes,
            "compute": {"runner": "in-process", "precision": "fp32", "gpus": 0, **changes.get("compute", {})},
        }

    return job


@pytest.fixture(scope="session")
def toy_run(tmp_path_factory, toy_job):
    """A finished run with TF-Top and DT. Tests read it or reuse its stages, and never change it."""
    import offrl

    out = tmp_path_factory.mktemp("toy-run")
    offrl.run(
        toy_job(out, methods={"tf_top": {"lr": 2e-3}, "dt": {"lr": 3e-3, "epochs": 4}}, suggest={"models": ["tf"]})
    )
    return out


@pytest.fixture
def toy_copy(toy_run, tmp_path):
    return Path(shutil.copytree(toy_run, tmp_path / "run"))


@pytest.fixture(scope="session")
def s3(tmp_path_factory):
    """A server with the bucket s3://bucket, for this process and those that it starts."""
    from tests.support.cluster import S3_SETTINGS, S3Server

    if [name for _, name in socket.if_nameindex()] != ["lo"]:
        pytest.skip("needs a network namespace: run `make test-cluster`")
    with pytest.MonkeyPatch.context() as patch:
        for name, value in S3_SETTINGS.items():
            patch.setenv(name, value)
        server = S3Server(tmp_path_factory.mktemp("s3"))
        server.start()
        yield server
        server.stop()


@pytest.fixture(scope="session")
def stored_job(s3, toy_job, tiny_model, tiny_encoder):
    """The toy job with its models on S3."""
    from offrl.core.storage.folder import Folder

    Folder.at(tiny_model()).copy_to(Folder("s3://bucket/model"))
    Folder.at(tiny_encoder).copy_to(Folder("s3://bucket/encoder"))

    def job(out, **changes):
        found = toy_job(out, model="s3://bucket/model", **changes)
        found["reward"]["encoder"] = "s3://bucket/encoder"
        return found

    return job


@pytest.fixture(scope="session")
def support_run(tmp_path_factory, toy_job):
    """A tiny model that has learnt the synthetic support chats, with its suggestions calibrated and evaluated."""
    import offrl

    out = tmp_path_factory.mktemp("support-run")
    base = {"epochs": 14, "lr": 5e-3, "batch": 8, "validate_every": 14}
    job = toy_job(out, data={"name": "synthetic"}, base=base, context={}, suggest={"evaluate": True})
    offrl.run(job, ["reward.kind=bertclick", "reward.threshold=0.8", "data.dev_share=0.2"])
    return out
