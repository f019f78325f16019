"""`forerun pull`, `list` and `rm`."""

import argparse

from forerun.checkpoint.files import ModelFiles
from forerun.cli.terminal import note, visible
from forerun.config import LoadConfig
from forerun.errors import InputError, ModelError
from forerun.heads.published.base import PublishedDrafter
from forerun.heads.published.finding import drafter_in, find_published, is_downloaded, known_pair, pair_advice
from forerun.models.encoders import EncoderError
from forerun.runtime.library import drafter_for, models_here, remove_model
from forerun.runtime.model import Model
from forerun.runtime.networks import load_network


def pull(options: argparse.Namespace) -> None:
    try:
        model = Model(config := LoadConfig.among(vars(options)), refresh=True)
    except EncoderError as error:
        _pull_encoder(error.files, config)
        return
    files, identity = model.checkpoint.files, model.backend.identity
    if files.trouble:
        raise ModelError(f"{files.name} is on this machine, but may have a newer revision: {files.trouble}")
    print(visible(f"{files.name} is ready"))
    if not (identity and identity.files):
        if options.with_drafter:
            raise InputError("on this back end the model takes no drafter; add --backend native")
    elif drafter := _drafter(files, asked=options.with_drafter):
        try:
            print(visible(f"its {load_network(model.backend, drafter, config.progress).name} is ready: {drafter.name}"))
        except ModelError as error:
            raise ModelError(f"{error}; the model runs without it") from None


def _pull_encoder(files: ModelFiles, config: LoadConfig) -> None:
    from forerun.backends.llama.encoder import Encoder  # slow to import

    Encoder(files, config)
    files.remember()
    print(visible(f"{files.name} is ready"))


def _drafter(files: ModelFiles, *, asked: bool) -> PublishedDrafter | None:
    if files.companion:
        return find_published(files)
    if not (pair := known_pair(files)):
        if asked:
            raise ModelError(f"no published drafter is known for {files.name}; if you know one, give it with --heads")
    elif asked:
        return drafter_in(ModelFiles(pair, "drafter", refresh=True))
    elif not is_downloaded(pair):
        note(visible(pair_advice(files, pair)))
    return None


def list_models(options: argparse.Namespace) -> None:
    rows = [
        (visible(one.name), _size(one.size), one.owner, _size(one.stored), drafter_for(one) or "-")
        for one in models_here()
    ]
    if not rows:
        note("There are no models yet. `forerun pull MODEL` fetches one.")
        return
    rows.insert(0, ("NAME", "SIZE", "FILES OF", "CONVERTED AND LEARNED", "DRAFTER"))
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        print("  ".join(map(str.ljust, row, widths)).rstrip())


def remove(options: argparse.Namespace) -> None:
    for model in options.models:
        freed, left = remove_model(model)
        print(visible(f"{model}: {_size(freed)} freed" + (f"; {left}" if left else "")))


def _size(size: int) -> str:
    return f"{size / 1e9:.1f} GB" if size >= 1e9 else f"{size / 1e6:.1f} MB"
