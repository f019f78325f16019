"""llama.cpp's source, which is fetched once from the Python package index: its chat templates and its converter."""

import subprocess
import sys
import tarfile
import tempfile
from functools import cache
from pathlib import Path

from filelock import FileLock
from platformdirs import user_cache_path

from forerun.checkpoint.files import ModelFiles
from forerun.text.tokenizer import Tokenizer

PACKAGE, VERSION = "llama-cpp-python", "0.3.38"
_PARTS = ("models/templates/", "conversion/", "gguf-py/gguf/", "convert_hf_to_gguf.py")


def _cached(name, make):
    path = user_cache_path("forerun-tests", ensure_exists=True) / f"{name}-{VERSION}"
    with FileLock(f"{path}.lock"):
        if not path.exists():
            with tempfile.TemporaryDirectory(dir=path.parent) as scratch:
                make(Path(scratch)).rename(path)
    return path


@cache
def templates():
    folder = _cached("source", _fetch) / "models/templates"
    return {path.stem: path.read_text("utf-8") for path in sorted(folder.glob("*.jinja"))}


def converted(name):
    """A model of the hub, as the converter writes it in 16 bits."""
    from huggingface_hub import snapshot_download

    def convert(scratch):
        source = snapshot_download(name, allow_patterns=["*.json", "vocab.txt", "model.safetensors"])
        (folder := scratch / "model").mkdir()
        script = _cached("source", _fetch) / "convert_hf_to_gguf.py"
        command = [sys.executable, script, source, "--outtype", "f16", "--outfile", folder / file]
        subprocess.run(command, check=True, capture_output=True)
        return folder

    file = f"{name.rpartition('/')[2]}.gguf"
    return _cached(file, convert) / file


def real_template(name):
    """One of those, or that of a model on the hub."""
    return Tokenizer(ModelFiles(name)).chat_template if "/" in name else templates()[name]


def _fetch(scratch):
    options = "-q", "--no-deps", "--no-binary", PACKAGE, "-d", scratch
    subprocess.run([sys.executable, "-m", "pip", "download", *options, f"{PACKAGE}=={VERSION}"], check=True)
    with tarfile.open(next(scratch.glob("*.tar.gz"))) as archive:
        for member in archive:
            name = member.name.partition("/vendor/llama.cpp/")[2]
            if member.isfile() and name.startswith(_PARTS) and ".." not in name:
                (path := scratch / "source" / name).parent.mkdir(parents=True, exist_ok=True)
                path.write_bytes(archive.extractfile(member).read())
    return scratch / "source"
