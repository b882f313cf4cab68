import functools
import sys

import pytest

from tests.support import runs
from tests.trainer.interop import both

SCRIPT = """
import pathlib, sys
from tests.support import toy
from trainer import TrainingArguments

folder, args = pathlib.Path(sys.argv[1]), TrainingArguments()
with args.main_process_first():
    assert (folder / "prepared").exists() == (args.process_index > 0)
    (folder / "prepared").touch()
job = dict(model=dict(dropout=0.0, norm=False), data=dict(size=24, noise=0), masks=False, dataloader_shuffle=False)
trainer = toy.make_trainer(folder / "ours", **job, **{arguments}, sharding="stage1")
trainer.train(resume_from_checkpoint=folder / "theirs/checkpoint-20")
"""


def test_two_sharded_ranks_take_turns_to_prepare_and_continue_paddlenlps_run(tmp_path):
    reference = both.trained(both.theirs, tmp_path / "theirs", functools.partial(both.net, norm=False))
    command = [sys.executable, "-c", SCRIPT.format(arguments={**both.ARGUMENTS, "gradient_accumulation_steps": 1})]

    def start():
        from trainer.cli.launch import launch

        sys.exit(launch([*command, str(tmp_path)], nproc=2))

    runs.in_process(start)
    losses = {row["step"]: row["loss"] for row in runs.rows_of(tmp_path / "ours/metrics.jsonl")}
    assert losses == pytest.approx({step: reference.losses[step] for step in range(21, 41)}, abs=1e-5)
