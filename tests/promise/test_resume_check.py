"""A resume finds state that nothing saves, and raises no false alarm."""

import multiprocessing
import os
import random
import shutil
import signal

import numpy as np
import paddle
import pytest

from checkpoint.tools.compare import compare
from tests.support import plain, toy
from tests.support.plain import Net, Points
from tests.support.runs import KILLED, events_of, in_process, steps_saved
from trainer import TrainerCallback
from trainer.cli import main
from trainer.data.collate import stack_samples


def counting():
    """A counter in a closure."""
    count = 0

    def advance():
        nonlocal count
        return (count := count + 1)

    return advance


def in_the_data():
    count = counting()
    return {"data_collator": lambda samples: tuple(each + np.float32(count() / 50) for each in stack_samples(samples))}


def in_the_rate():
    count, net, callback = counting(), Net(), TrainerCallback()
    callback.on_step_begin = lambda *args, optimizer, **kwargs: optimizer.set_lr(0.1 / count())
    return {"model": net, "optimizers": (paddle.optimizer.SGD(0.1, net.parameters()), None), "callbacks": [callback]}


def in_the_loss():
    count = counting()
    return {"criterion": lambda output, y: ((output - y) ** 2).mean() * min(1, count() / 9)}


def in_the_gradient():
    count, net = counting(), Net()
    net.head.weight.register_hook(lambda gradient: gradient / count())
    return {"model": net}


FAULTS = {"batch": in_the_data, "learning rate": in_the_rate, "loss": in_the_loss, "gradient norm": in_the_gradient}


def verdicts(folder):
    return [(event["event"], event["step"]) for event in events_of(folder, "resume_verified", "resume_diverged")]


def status(folder):
    return in_process(lambda: (setattr(os.sys, "argv", ["pdtrain", "status", str(folder)]), main())).log


@pytest.mark.parametrize("part", FAULTS)
def test_lost_state_stops_every_restart_until_the_user_goes_on(tmp_path, part):
    plain.run(tmp_path, FAULTS[part], kill_at=7)
    for _ in range(2):
        log = plain.run(tmp_path, FAULTS[part], expect=1, save_steps=1)
        assert f"step 5, the {part}" in log and "Likely cause" in log and "check_resume: warn" in log
    assert steps_saved(tmp_path) == [4] and verdicts(tmp_path) == [("resume_diverged", 5)] * 2
    assert plain.run(tmp_path, FAULTS[part], check_resume="warn").count("First difference") == 1
    assert steps_saved(tmp_path) == [4, 8, 12]


def test_status_shows_the_verdict(tmp_path):
    plain.run(tmp_path, kill_at=7)
    plain.run(tmp_path, kill_at=11)
    assert "verified through step 7" in status(tmp_path)
    plain.run(tmp_path, in_the_gradient, expect=1)
    assert "diverged at step 10" in status(tmp_path)


def test_off_compares_nothing(tmp_path):
    plain.run(tmp_path, in_the_loss, kill_at=7)
    plain.run(tmp_path, in_the_loss, check_resume="off")
    assert verdicts(tmp_path) == []


@pytest.mark.parametrize("async_save", [True, False])
def test_a_checkpoint_alone_knows_the_batch_to_come(tmp_path, async_save):
    def preempted():
        return {**in_the_data(), "callbacks": [toy.SignalAt(6, "SIGTERM")]}

    plain.run(tmp_path / "run", preempted, expect=75, async_save=async_save)
    shutil.copytree(tmp_path / "run/checkpoint-6", tmp_path / "elsewhere/checkpoint-6")
    assert "step 7, the batch" in plain.run(tmp_path / "elsewhere", in_the_data, expect=1)


def test_no_sample_is_read_twice_for_it(tmp_path):
    reads = []

    class Counted(Points):
        def __getitem__(self, index):
            reads.append(index)
            return super().__getitem__(index)

    plain.make_trainer(tmp_path, lambda: {"train_dataset": Counted()}, save_steps=1).train()
    assert len(reads) == 12 * 4


def another_processor():
    os.environ["MKL_CBWR"] = "COMPATIBLE"
    return in_the_loss()


@pytest.mark.parametrize(
    ("first", "second", "options"),
    [
        (dict, dict, {"learning_rate": 0.02, "allow_changes": ["learning_rate"]}),
        (dict, lambda: {"train_dataset": Points(shift=1)}, {"allow_changes": ["data"]}),
        (dict, dict, {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 2}),
        (in_the_loss, another_processor, {}),
    ],
    ids=["an allowed rate", "allowed data", "another split", "another processor"],
)
def test_a_change_narrows_what_is_compared(tmp_path, first, second, options):
    plain.run(tmp_path, first, kill_at=7)
    plain.run(tmp_path, second, kill_at=7, **options)
    # Back to the first job, from the same checkpoint, over the second one's record.
    plain.run(tmp_path, dict if first is dict else another_processor)
    assert "resume_diverged" not in dict(verdicts(tmp_path)) and steps_saved(tmp_path)[-1] == 12


def test_the_batch_is_still_compared_after_an_allowed_change(tmp_path):
    options = {"allow_changes": ["learning_rate"]}
    plain.run(tmp_path, in_the_data, kill_at=7)
    assert "step 5, the batch" in plain.run(tmp_path, in_the_data, expect=1, learning_rate=0.02, **options)


@pytest.mark.parametrize(("noise", "options"), [(1e-2, {"deterministic": False}), (2e-7, {})], ids=["said", "found"])
def test_kernels_that_are_not_deterministic(tmp_path, noise, options):
    def parts():
        return {"criterion": lambda output, y: ((output - y) ** 2).mean() * (1 + noise * (1 + os.getpid() % 7))}

    plain.run(tmp_path, parts, kill_at=7, **options)
    plain.run(tmp_path, parts, **options)
    assert "resume_diverged" not in dict(verdicts(tmp_path))


@pytest.mark.parametrize("where", ["each sample", "a closure"])
def test_fresh_entropy_is_said_once(tmp_path, where):
    def parts():
        generators = [np.random.default_rng()] * (where == "a closure")

        class Fresh(Points):
            def __getitem__(self, index):
                x, y = self.items[index]
                return x + (generators or [np.random.default_rng()])[0].standard_normal(3, np.float32), y

        return {"train_dataset": Fresh()}

    plain.run(tmp_path, parts, kill_at=7)
    assert plain.run(tmp_path, parts).count("fresh entropy") == 1
    assert verdicts(tmp_path) == [] and steps_saved(tmp_path)[-1] == 12


def with_pythons_entropy():
    unseeded = random.Random()
    return {
        "data_collator": lambda samples: stack_samples([(x + np.float32(unseeded.random()), y) for x, y in samples])
    }


def test_so_is_that_of_pythons_unseeded_generator(tmp_path):
    plain.run(tmp_path, with_pythons_entropy, kill_at=7)
    assert plain.run(tmp_path, with_pythons_entropy).count("fresh entropy") == 1


def test_a_lost_counter_in_shared_memory_is_no_entropy(tmp_path):
    def parts():
        calls = multiprocessing.Value("i", 0)

        def collate(samples):
            with calls.get_lock():
                calls.value += 1
                return stack_samples([(x + np.float32(calls.value), y) for x, y in samples])

        return {"data_collator": collate}

    plain.run(tmp_path, parts, kill_at=7)
    with pytest.raises(AssertionError, match="First difference: step 5, the batch"):
        plain.run(tmp_path, parts)


def test_going_back_with_edited_code_is_no_alarm(tmp_path):
    plain.run(tmp_path)
    back = {"resume_from_checkpoint": str(tmp_path / "checkpoint-4")}

    def edited():
        net = Net()
        net.head.weight.register_hook(lambda gradient: gradient * 3)
        return {"model": net}

    plain.run(tmp_path, edited, kill_at=6, **back)
    plain.run(tmp_path, edited, **back)
    assert verdicts(tmp_path) == [("resume_verified", 6)]


def test_a_torn_or_foreign_log_is_no_alarm(tmp_path):
    plain.run(tmp_path / "straight")
    plain.run(tmp_path / "run", kill_at=7)
    with open(tmp_path / "run/fingerprints.jsonl", "ab") as log:
        log.write(b'[1]\n{"parent": 3, "scopes": 4}\n\0\0{"step": 8, "par')
    plain.run(tmp_path / "run")
    assert verdicts(tmp_path / "run") == [("resume_verified", 7)]
    assert compare(tmp_path / "run", tmp_path / "straight") == []


def test_a_running_mean_in_a_loop_of_your_own_is_no_alarm(tmp_path):
    def loop(kill_at):
        trainer, losses = plain.make_trainer(tmp_path, async_save=False), []
        for step in trainer.steps():
            x = paddle.randn([4, 3])
            losses.append(float(trainer.train_step((x, x.sum(axis=1, keepdim=True)))))
            trainer.log({"mean_loss": sum(losses) / len(losses)})
            if step == kill_at:
                os.kill(os.getpid(), signal.SIGKILL)

    in_process(loop, 8, expect=KILLED)
    assert "steps 5 to 7 repeat" in in_process(loop, None).log
