"""llama.cpp's and Ollama's own converters, for models of random weights."""

import contextlib
import os
import socket
import subprocess
import sys
import time

# The converter knows only published vocabularies, and the server refuses an answer that is not UTF-8.
_CONVERT = """import json, runpy, sys
sys.path[:0] = sys.argv[1], sys.argv[1] + "/gguf-py"
from conversion import base, gemma, gpt_oss, granite, llama, qwen

def set_vocab(self):
    writer = self.gguf_writer
    writer.add_tokenizer_model("gpt2"), writer.add_tokenizer_pre("gpt-2"), writer.add_token_merges(["a b"])
    writer.add_token_list(["a", "b", "ab", *(f"t{token}" for token in range(3, self.hparams["vocab_size"]))])
    writer.add_bos_token_id(256), writer.add_eos_token_id(257)

for model in (
    *(base.TextModel, gemma.Gemma3Model, gemma.Gemma4Model, gpt_oss.GptOssModel, granite.GraniteHybridModel),
    *(llama.LlamaModel, qwen.Qwen3Model, qwen.Qwen3MoeModel, qwen.Qwen3_5TextModel),
):
    model.set_vocab = set_vocab
base.ModelBase.load_hparams = staticmethod(lambda folder, *_, **__: json.loads((folder / "config.json").read_text()))
sys.argv = [sys.argv[1] + "/convert_hf_to_gguf.py", *sys.argv[2:]]
runpy.run_path(sys.argv[0], run_name="__main__")"""


def _run(command, **options):
    if (done := subprocess.run(command, capture_output=True, text=True, check=False, **options)).returncode:
        raise SystemExit(done.stderr[-3000:])


def convert(source, folder, out, *options):
    _run([sys.executable, "-c", _CONVERT, source, folder, "--outtype", "f32", "--outfile", out, *options])
    return out


@contextlib.contextmanager
def ollama(program, home):
    """Starts its server on loopback, and yields a function that imports a folder into the store under `home`."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        host = f"127.0.0.1:{free.getsockname()[1]}"
    own = {"HOME": str(home), "OLLAMA_HOST": host, "OLLAMA_MODELS": str(home / "models"), "OLLAMA_NO_CLOUD": "1"}
    own["PATH"] = os.environ["PATH"]

    def create(folder, name):
        (folder / "Modelfile").write_text("FROM .\n")
        _run([program, "create", name], cwd=folder, env=own)
        return f"{name}:latest"

    with subprocess.Popen([program, "serve"], env=own, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as process:
        try:
            while (
                process.poll() is None
                and subprocess.run([program, "list"], env=own, capture_output=True, check=False).returncode
            ):
                time.sleep(0.3)
            yield create
        finally:
            process.terminate()
