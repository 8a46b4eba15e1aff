"""A threshold belongs to one encoder's scale, and to one reward's."""

import pytest

import offrl
from offrl.core.config.parts import Reward
from offrl.core.errors import UserError
from offrl.pipeline.job_file import load_job, varied
from offrl.rewards.encoders import missing_threshold


def test_the_default_is_for_rescaled_scores_alone():
    for reward in (Reward(), Reward(encoder="FacebookAI/roberta-base"), Reward(encoder="mine", threshold=0.6)):
        assert not missing_threshold(reward)
    for reward in (Reward(baseline=0.0), Reward(encoder="mine", layer=1, baseline=0.0)):
        assert "are raw" in missing_threshold(reward)
    swept = varied(load_job({"out": "a", "data": {"path": "b"}}), {"reward.baseline": 0.0}, "sweep")
    assert missing_threshold(swept.reward)


def test_raw_scores_of_a_known_encoder_get_the_same_clicks():
    job = {"out": "a", "data": {"path": "b"}, "reward": {"baseline": 0}}
    assert load_job(job).reward.threshold == pytest.approx(0.8312 + 0.6 * (1 - 0.8312), abs=1e-3)
    assert load_job(job, ["reward.threshold=0.9"]).reward.threshold == 0.9


def test_a_models_threshold_does_not_pass_to_another_encoder():
    saved = {"encoder": "mine", "layer": 2, "baseline": 0.5, "threshold": 0.9}
    assert [Reward(**given).over(saved).threshold for given in ({}, {"encoder": "mine"})] == [0.9, 0.9]
    assert not any(Reward(**given).over(saved).has_threshold for given in ({"encoder": "other"}, {"baseline": 0.0}))


def test_scores_come_without_clicks_where_there_is_no_threshold(tiny_encoder):
    found = offrl.score(["a"], ["a"], encoder=str(tiny_encoder), layer=1, baseline=0.0)
    assert found == [{"bertscore": 1, "click": None, "strict_click": None}]


def test_a_job_that_would_misread_its_reward_is_refused_before_any_work(toy_job, tiny_encoder, tmp_path):
    roberta = tmp_path / "distilroberta-base"
    roberta.symlink_to(tiny_encoder)
    own = toy_job(tmp_path)["reward"]
    del own["threshold"]
    usual = {"kind": own["kind"], "encoder": str(roberta)}
    for reward, method, message in [
        (own | {"kind": "bertclick", "baseline": 0.0}, "tf_all", "reward.threshold.*are raw"),
        (usual, "click", "would ignore the reward"),
    ]:
        with pytest.raises(UserError, match=message):
            offrl.run(toy_job(tmp_path / "run", reward=reward, methods=[method]))
    assert not (tmp_path / "run/stages").exists()


def test_a_threshold_below_every_reply_is_named(toy_job, toy_run, tmp_path, caplog):
    with pytest.raises(UserError, match=r"scores -1 or less.*`threshold`"):
        offrl.run(toy_job(tmp_path, reuse=[str(toy_run)], methods={"dpo": {"threshold": -1}}))
    assert "train dpo: every reply scores above its `threshold`, -1" in caplog.text
