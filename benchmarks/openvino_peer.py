"""OpenVINO GenAI in a process of its own, since it may need another Python. versus_llama.py starts it."""

import contextlib
import json
import subprocess
import sys

# Its prompt lookup's draft tokens, and the longest n-gram that it matches.
MODES = {"plain": None, "lookup-short": (2, 3), "lookup": (5, 3)}


def work(folder, threads, mode):
    import numpy as np
    import openvino
    import openvino_genai

    options = {"prompt_lookup": True} if MODES[mode] else {}
    pipeline = openvino_genai.LLMPipeline(folder, "CPU", INFERENCE_NUM_THREADS=int(threads), **options)
    config = pipeline.get_generation_config()
    config.do_sample = False
    if MODES[mode]:
        config.num_assistant_tokens, config.max_ngram_size = MODES[mode]
    for line in sys.stdin:
        prompt, config.max_new_tokens = json.loads(line)
        result = pipeline.generate(openvino.Tensor(np.array([prompt], np.int64)), config)
        first, whole = result.perf_metrics.get_ttft().mean, result.perf_metrics.get_generate_duration().mean
        timings = {"prompt_n": len(prompt), "prompt_ms": first}
        timings |= {"predicted_n": len(result.tokens[0]), "predicted_ms": whole - first}
        print(json.dumps([result.tokens[0], timings]), flush=True)


@contextlib.contextmanager
def openvino_peer(python, folder, threads, mode):
    """Yields a function from a prompt's token ids and a limit to the answer's, with timings as llama-server's."""
    command = [python, __file__, folder, str(threads), mode]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as process:

        def answer(prompt, max_tokens):
            print(json.dumps([prompt, max_tokens]), file=process.stdin, flush=True)
            return json.loads(process.stdout.readline() or sys.exit("OpenVINO failed"))

        answer([1] * 8, 4)  # waits for the model to be compiled
        yield answer


if __name__ == "__main__":
    work(*sys.argv[1:])
