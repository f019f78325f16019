"""The heads that a model gets with nothing to pass: those that `forerun train` has installed, or those that ship."""

import json
import os
from contextlib import suppress
from pathlib import Path

from safetensors.numpy import load, save

from forerun import storage
from forerun.core.protocols import ModelIdentity
from forerun.errors import ModelError
from forerun.heads.files import CONFIG, FILES, WEIGHTS, TrainedHeads
from forerun.ownership import CHECKPOINT, FEATURES, FEATURES_ORIGIN, JOURNAL, LOCK, writable_target

SHIPPED = Path(__file__).with_name("shipped")  # its folders are named LAYERSxWIDTH-FINGERPRINT
STORE_NAME = r"[0-9a-f]{16}(\.key-[0-9a-f]{16}|\.private)?"
# Folders within a folder of heads.
WORK = "unfinished-training"
NOT_INSTALLED = "not-installed"  # the latest that were trained and did not pay


def store_name(fingerprint: str, tenant: str | None) -> str:
    """`tenant` stands for one of a server's API keys."""
    return fingerprint + (f".key-{tenant[:16]}" if tenant else "")


def installed_folder(fingerprint: str, tenant: str | None, *, private: bool = False) -> Path:
    """Without a key, heads that have learned from records lie apart from those that every key gets."""
    return storage.home() / "heads" / (store_name(fingerprint, tenant) + ".private" * (private and not tenant))


def _places(model: ModelIdentity, tenant: str | None) -> list[Path]:
    """Best first. The fingerprint is computed only if some heads could be this model's."""
    folders = _shipped(model)
    if os.path.isdir(storage.home() / "heads"):
        folders[:0] = (
            installed_folder(model.fingerprint(), tenant, private=True),
            installed_folder(model.fingerprint(), None),
        )
    return [folder for folder in folders if os.path.isfile(folder / WEIGHTS)]


def _shipped(model: ModelIdentity) -> list[Path]:
    alike = SHIPPED.glob(f"{len(model.config.layers)}x{model.config.hidden}-*")
    return [folder for folder in alike if folder.name.partition("-")[2] == model.fingerprint()]


def stamp(model: ModelIdentity, tenant: str | None) -> object:
    """It changes when the tenant's heads may have."""
    stats = {folder: os.stat(folder / WEIGHTS) for folder in _places(model, tenant)}
    return tuple((folder, stat.st_ino, stat.st_mtime_ns) for folder, stat in stats.items())


def find_heads(model: ModelIdentity, tenant: str | None, *, private: bool = True) -> TrainedHeads | None:
    """Heads that have learned from one user's records draft for nobody else: their speed would tell of that text.

    Without `private`, they are those of every key that has none of its own.
    """
    for folder in _places(model, tenant):
        heads = TrainedHeads(folder)
        if not heads.private or (private and not (tenant and folder == installed_folder(model.fingerprint(), None))):
            return heads
    return None


def shipped_heads(model: ModelIdentity) -> TrainedHeads | None:
    return next(map(TrainedHeads, _shipped(model)), None)


def check_writable(folder: Path) -> None:
    for name, kind in FILES.items():
        writable_target(folder / name, kind)


def install(trained: Path, fingerprint: str, tenant: str | None) -> Path:
    """Returns their folder."""
    folder, apart = (
        installed_folder(fingerprint, tenant, private=one) for one in (TrainedHeads(trained).private, True)
    )
    with suppress(ModelError):
        # Format 2 allows private heads in the shared folder.
        if folder != apart and not os.path.exists(apart / WEIGHTS) and TrainedHeads(folder).private:
            copy_heads(folder, apart)
    copy_heads(trained, folder)
    return folder


def copy_heads(source: Path, folder: Path) -> None:
    """The weights carry the config and come first, so a kill leaves the old heads or the new."""
    contents = {name: (source / name).read_bytes() for name in FILES if (source / name).is_file()}
    contents[WEIGHTS] = save(load(contents[WEIGHTS]), {CONFIG: json.dumps(TrainedHeads(source).config)})
    with storage.locked(folder / WEIGHTS):
        check_writable(folder)
        for name, content in contents.items():
            storage.publish(folder / name, FILES[name], content, private=True)


def remove_work(work: Path) -> None:
    if not work.is_symlink():
        storage.clear_folder(work / "features", FEATURES, FEATURES_ORIGIN, LOCK)
        storage.clear_folder(work / "heads", *FILES.values())
        storage.clear_folder(work, JOURNAL, CHECKPOINT, LOCK)


def remove_heads(folder: Path) -> None:
    if not folder.is_symlink():
        remove_work(folder / WORK)
        for place in folder / NOT_INSTALLED, folder:
            storage.clear_folder(place, *FILES.values(), LOCK)
