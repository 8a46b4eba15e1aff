"""`offrl rehearse`: the memory plan from a config alone, and whole GPU plans on logical GPUs."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import transformers
import yaml

from offrl.core.errors import UserError
from offrl.models.hardware import CPU
from offrl.models.language_model import LanguageModel
from offrl.models.network import tree_forward
from offrl.models.tokens.prompt_format import PromptFormat
from offrl.models.tokens.tree import grow
from offrl.pipeline.job_file import load_job
from offrl.pipeline.rehearsal.fit import check_memory, describe_memory
from offrl.pipeline.rehearsal.memory_plan import GB, MemoryPlan, ModelShape
from offrl.pipeline.rehearsal.tiny_models import write_tiny
from tests.pipeline.ray.test_gpu_faults import QWEN_7B
from tests.support.commands import said
from tests.support.steps import build, scored_shard

ROOT = Path(__file__).parents[2]
ADAPTED = {"lora": {"rank": 4}, "lr": 1e-3}
ZERO_3 = {"dpo": ADAPTED, "ppo": ADAPTED, "grpo": ADAPTED}


def planned(job, gigabytes=80, model=None):
    return MemoryPlan(job, model or ModelShape(QWEN_7B), 270_000_000, 2112, gigabytes * GB, 8)


def check_fit(job, **sizes):
    check_memory(planned(job, **sizes))


def rehearsed(*words, status=0, **variables):
    command = [sys.executable, "-m", "offrl", "rehearse", *map(str, words)]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, env=os.environ | variables)
    assert done.returncode == status, done.stdout + done.stderr
    assert ("The rehearsal passed" in done.stdout) == (status == 0)
    return done.stdout + done.stderr


def test_a_7b_models_plan_has_its_real_size():
    job, shape = load_job(ROOT / "jobs/qwen-7b.yaml"), ModelShape(QWEN_7B)
    assert (shape.weights, shape.trained(job.base)) == (7_615_616_512, 40_370_176)  # as on its card, and as peft counts
    plan = planned(job)
    assert 25 * GB < plan.gpus[0].total < 40 * GB
    assert plan.host_memory_and_disk()[0] > 8 * 4 * shape.weights
    check_fit(job)


@pytest.mark.parametrize(
    "changes",
    [["base.lora=null"], ["methods={grpo: {}}"], ["methods={grpo: {lora: {}}}", "compute.vllm_memory=0.1"]],
    ids=["whole", "online", "small-share"],
)
def test_a_job_that_cannot_fit_is_told_settings_that_make_it_fit(changes):
    changes = [*changes, "compute.zero=1", "compute.gpus=4", "compute.recompute=false"]
    with pytest.raises(UserError, match=r"above --gpu-memory=80\. It would fit with") as caught:
        check_fit(load_job(ROOT / "jobs/qwen-7b.yaml", changes))
    check_fit(load_job(ROOT / "jobs/qwen-7b.yaml", changes + re.findall(r"\S+\.\w+=\S+", str(caught.value))))


def test_a_70b_model_with_lora_and_a_7b_one_trained_whole_each_fit_16_gpus():
    sizes = {"hidden_size": 8192, "intermediate_size": 28672, "num_attention_heads": 64, "num_key_value_heads": 8}
    llama = ModelShape(transformers.LlamaConfig(num_hidden_layers=80, vocab_size=128256, **sizes))
    assert llama.weights == 70_553_706_496
    job = load_job(ROOT / "jobs/llama-70b.yaml")
    check_fit(job, model=llama)
    for change in ("compute.zero=2", "suggest.models=null"):
        with pytest.raises(UserError, match="above --gpu-memory=80"):
            check_fit(load_job(ROOT / "jobs/llama-70b.yaml", [change]), model=llama)
    whole = load_job(ROOT / "jobs/qwen-7b.yaml", ["compute.gpus=16", "base.lora=null", "methods={dt: {}, grpo: {}}"])
    check_fit(whole)
    print(describe_memory(planned(job, model=llama)), describe_memory(planned(whole)), sep="\n")


def test_the_value_model_must_fit_too():
    job = ROOT / "jobs/qwen-7b.yaml"
    check_fit(load_job(job, ["compute.zero=0"]))
    with pytest.raises(UserError, match="`train value` needs"):
        check_fit(load_job(job, ["compute.zero=0", "reward.outcome=csat"]))
    check_fit(load_job(job, ["compute.zero=0", "reward.outcome=csat", "value.lora={}"]))


def test_a_model_that_no_setting_fits_is_called_too_large():
    with pytest.raises(UserError, match="choose a smaller `model`"):
        check_fit(load_job(ROOT / "jobs/qwen-7b.yaml"), gigabytes=12)


def test_the_planned_state_is_what_a_learner_holds(tiny_model, tmp_path):
    model = LanguageModel.load(tiny_model("llama"), PromptFormat(), CPU)
    learner, dataset = build(tiny_model("llama"), "tf_all", scored_shard(tmp_path, model.renderer))
    learner.step(learner.share(dataset, list(dataset.indices())), 0, 0)
    moments = [each for state in learner.backend._optimiser.state.values() for each in state.values() if each.ndim]
    held = 2 * sum(each.nbytes for each in learner.network.parameters()) + sum(each.nbytes for each in moments)
    job = load_job({"out": "a", "data": {"path": "b"}, "compute": {"gpus": 1, "precision": "fp32"}})
    planner = MemoryPlan(job, ModelShape(model.lm.config), 0, 0, GB, 1)
    assert planner.learner_state(job.base, 1) == held


@pytest.mark.parametrize("family", ["GPT2", "Llama", "Qwen3", "Gemma2", "Mixtral", "Qwen3Moe", "OPT"])
def test_a_tiny_model_keeps_the_architecture_vocabulary_and_template(family, tiny_model, tmp_path):
    source = shutil.copytree(tiny_model("llama", template="plain"), tmp_path / "real")
    (real := getattr(transformers, f"{family}Config")(vocab_size=500)).save_pretrained(source)
    path = write_tiny(str(source), transformers.AutoModelForCausalLM, tmp_path / "tiny")
    tiny = LanguageModel.load(path, PromptFormat(), CPU)
    assert (tiny.lm.config.model_type, tiny.vocabulary, tiny.renderer.prompt_format.template) == (
        real.model_type,
        500,
        True,
    )
    assert tiny.lm.num_parameters() < 500_000
    assert tree_forward(tiny.lm, grow([(1, 2)]), torch.arange(2)).isfinite().all()


def test_a_refusal_comes_before_any_work_and_leaves_nothing(toy_job, tmp_path):
    (path := tmp_path / "job.yaml").write_text(yaml.safe_dump(toy_job(tmp_path / "runs/a", compute={"gpus": 1})))
    for words, message in [
        (["--gpu-memory=2"], "above --gpu-memory=2"),
        ([f"out={path}/run"], "cannot write|Not a directory"),
        (["compute.gpus=0"], "no GPU plan"),
    ]:
        with pytest.raises((UserError, OSError), match=message):
            said("rehearse", path, *words)
    assert list(tmp_path.iterdir()) == [path]


@pytest.mark.vllm
def test_a_rehearsal_runs_vllm_and_a_two_worker_actor_loop(toy_job, tiny_model, tmp_path):
    """With ZeRO-3 and LoRA, in bf16, and with three roles on each GPU."""
    compute = {"runner": "ray", "gpus": 16, "zero": 3, "precision": "auto"}
    job = toy_job(tmp_path / "runs/a", methods={"dpo": ADAPTED, "grpo": ADAPTED}, compute=compute)
    job |= {"model": str(tiny_model("qwen3", template="plain")), "candidates": {"search": "sample"}}
    job["reward"]["kind"] = "bertclick"
    (tmp_path / "job.yaml").write_text(yaml.safe_dump(job))
    text = rehearsed(tmp_path / "job.yaml")
    for expected in (
        "16 GPUs, to 2",
        "Generating with vLLM",
        "the engine is vLLM",
        "train grpo, 2 of 2",
        "host memory",
    ):
        assert expected in text
    assert not (tmp_path / "runs").exists()


@pytest.mark.rehearsal
@pytest.mark.parametrize("layout", ["shared", "separate"])
def test_zero_3_with_lora_is_rehearsed_in_both_layouts(layout, real_data, downloaded, tmp_path):
    changes = [f"data.path={real_data / 'abcd'}", f"model={downloaded('HuggingFaceTB/SmolLM2-135M-Instruct')}"]
    changes += [f"methods={ZERO_3}", "compute.zero=3", f"compute.layout={layout}", f"out={tmp_path}"]
    text = rehearsed("jobs/qwen-7b.yaml", *changes, f"compute.sync={'store' if layout == 'shared' else 'broadcast'}")
    assert all(f"train {label}, " in text for label in ZERO_3)
    assert f"8 GPUs, to {2 if layout == 'shared' else 4}" in text


@pytest.mark.rehearsal
@pytest.mark.parametrize("name", ["smoke", "regenerate-large", "qwen-7b", "paper/abcd-80"])
def test_the_shipped_gpu_jobs_are_rehearsed(name, real_data, downloaded, toy_run, tmp_path):
    changes = [f"out={tmp_path}", *([] if name == "smoke" else [f"data.path={real_data / 'abcd'}"])]
    models = {"regenerate-large": toy_run / "models/tf", "qwen-7b": downloaded("HuggingFaceTB/SmolLM2-135M-Instruct")}
    text = rehearsed(f"jobs/{name}.yaml", *changes, *([f"model={models[name]}"] if name in models else []))
    assert ("with vLLM" in text or "engine is vLLM" in text) == (name != "regenerate-large")
