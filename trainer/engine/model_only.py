"""Save the model alone, for inference or a warm start."""

import contextlib
import os
from pathlib import Path

from checkpoint import fs
from checkpoint.commit import STAGING, check_replaceable, save_as
from checkpoint.errors import SaveFailed
from checkpoint.manifest import MANIFEST
from checkpoint.snapshot import Snapshot
from trainer.state.capture import Capture
from trainer.state.pretrained import PretrainedFiles


def save_model_checkpoint(files: PretrainedFiles, snapshot: Snapshot, path: Path) -> None:
    """A folder of its own, published whole, with a manifest."""
    check_replaceable(path, by_resumable=False)
    try:
        files.add_to(snapshot, Capture(), path.absolute().parent, refresh=True)
        save_as(snapshot, path)
    finally:
        files.clean_up()


def save_model_into(files: PretrainedFiles, snapshot: Snapshot, folder: Path) -> None:
    """Among other files, such as in the run folder. Each file arrives whole, and the weights arrive last."""
    if (folder / MANIFEST).exists():
        save_model_checkpoint(files, snapshot, folder)
        return
    staging = folder / fs.unique_name(STAGING)
    try:
        save_model_checkpoint(files, snapshot, staging)
        names = {*snapshot.files, *snapshot.tensor_files}
        for name in sorted(names, key=lambda name: (".safetensors" in name, name.endswith(".index.json"))):
            fs.make_folder((folder / name).parent)
            os.replace(staging / name, folder / name)
        # from_pretrained might prefer what an earlier save left in another layout.
        for pattern in ("model.safetensors", "model.safetensors.index.json", "model-?????-of-?????.safetensors"):
            for stale in folder.glob(pattern):
                if stale.name not in names and any(name.startswith("model") for name in snapshot.tensor_files):
                    fs.remove(stale)
        fs.sync(folder)
    except OSError as error:
        raise SaveFailed(f"could not save the model into {folder}: {error}") from error
    finally:
        with contextlib.suppress(OSError):
            fs.remove(staging)
