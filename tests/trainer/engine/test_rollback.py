import math

import numpy as np
import paddle
import pytest
from safetensors.numpy import load_file

from tests.support import toy
from tests.support.runs import KILLED, assert_same_run, events_of, rows_of, run_toy, steps_saved
from trainer import TrainerCallback


class Poisoned(toy.Rows):
    def __init__(self, bad, value):
        super().__init__(size=200, noise=0)
        self.x[:, -1] = 0
        self.x[bad, -1] = value


class Brittle(toy.Net):
    """The last feature is added to the loss; an infinite one spoils only the gradient."""

    def forward(self, x, labels):
        loss, logits = super().forward(paddle.concat([x[:, :-1], x[:, :1]], axis=1), labels)
        if x.isinf().any():
            logits.register_hook(lambda gradient: gradient * math.nan)
            return loss, logits
        return loss + x[:, -1].max(), logits


def job(bad, value, **options):
    parts = {"data": Poisoned(bad, value), "dataloader_shuffle": False, "masks": False, "max_steps": 30}
    return {**parts, "model": {"kind": Brittle}, **options}


def weights(folder, step=30):
    return load_file(folder / f"checkpoint-{step}/model.safetensors")


@pytest.mark.parametrize(("value", "save_steps"), [(math.nan, 5), (math.inf, 5), (math.inf, 1)])
def test_a_nan_stops_the_run_and_names_the_step_and_samples(tmp_path, value, save_steps):
    log = run_toy(tmp_path / "run", expect=1, **job([49], value, save_steps=save_steps)).log
    assert "diverged at step 13" in log and "samples 48, 49, 50, 51" in log
    assert steps_saved(tmp_path / "run")[-1] == 12 // save_steps * save_steps


@pytest.mark.parametrize(
    ("bad", "value", "skipped"),
    [([49], math.nan, [13]), ([49], math.inf, [13]), ([1], math.nan, [1]), (range(48, 68), 50, range(13, 18))],
    ids=["loss", "gradient", "first step", "spike"],
)
def test_a_rollback_equals_a_run_without_those_samples(tmp_path, bad, value, skipped):
    clean = job([], 0)
    clean["data"].x = np.delete(clean["data"].x, [4 * (step - 1) + n for step in skipped for n in range(4)], axis=0)
    run_toy(tmp_path / "clean", **clean)
    for name, save_steps in [("often", 1), ("seldom", 7)]:
        run_toy(tmp_path / name, **job(list(bad), value, max_rollbacks=1, save_steps=save_steps, save_total_limit=1))
        np.testing.assert_equal(weights(tmp_path / name), weights(tmp_path / "clean"))
        rows = rows_of(tmp_path / name / "metrics.jsonl")
        assert [row["loss"] for row in rows] == [row["loss"] for row in rows_of(tmp_path / "clean/metrics.jsonl")]
        assert [row["step"] for row in rows if row.get("skipped_samples") == 4 * len(skipped)][0] == skipped[0]
        assert len(events_of(tmp_path / name, "rollback")) == 1


@pytest.mark.parametrize("killed", [15, 22], ids=["during the spike", "after the rollback"])
def test_a_kill_near_a_rollback(tmp_path, killed):
    options = job(list(range(48, 68)), 50, max_rollbacks=2, save_steps=2, save_total_limit=1)
    run_toy(tmp_path / "straight", **options)
    run_toy(tmp_path / "run", expect=KILLED, kill={"step": killed}, async_save=False, **options)
    assert "Resuming" in run_toy(tmp_path / "run", **options).log
    assert_same_run(tmp_path / "run", tmp_path / "straight")


def test_spikes_are_left_alone_without_max_rollbacks_or_when_brief(tmp_path):
    run_toy(tmp_path / "off", **job(list(range(48, 68)), 50))
    run_toy(tmp_path / "brief", **job([48, 52], 50, max_rollbacks=1))
    assert events_of(tmp_path / "off", "rollback") == events_of(tmp_path / "brief", "rollback") == []


def test_rollbacks_run_out(tmp_path):
    log = run_toy(tmp_path / "run", expect=1, **job([20, 90], math.nan, max_rollbacks=1)).log
    assert "All 1 of max_rollbacks are used" in log and "samples 88, 89, 90, 91" in log


def test_a_nan_at_the_last_step_is_caught_by_the_save(tmp_path):
    class Spoil(TrainerCallback):
        done = False

        def on_step_end(self, args, state, control, model, **kwargs):
            if state.global_step == 20 and not self.done:
                self.done = True
                model.head.bias.set_value(np.full(3, np.nan, "float32"))

    run_toy(tmp_path / "run", callbacks=[Spoil()], max_rollbacks=1)
    assert np.isfinite(weights(tmp_path / "run", 20)["head.bias"]).all()
    assert [(event["step"], event["to_step"]) for event in events_of(tmp_path / "run", "rollback")] == [(20, 15)]
