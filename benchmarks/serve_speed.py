"""Times one chat answer from `vllm serve` on the software GPU, and from transformers on the same CPU.

vllm-harness exec -- python benchmarks/serve_speed.py
"""

import json
import socket
import subprocess
import sys
import time
import urllib.request

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
MESSAGES = [{"role": "user", "content": "What is the capital of France? Then tell me about that city."}]
TOKENS = 64


def ask(port):
    body = {"model": MODEL, "messages": MESSAGES, "max_tokens": TOKENS, "temperature": 0, "ignore_eos": True}
    request = urllib.request.Request(
        f"http://127.0.0.1:{port}/v1/chat/completions",
        json.dumps(body).encode(),
        {"Content-Type": "application/json"},
    )
    with urllib.request.urlopen(request) as reply:
        return json.load(reply)["choices"][0]["message"]["content"]


def timed(name, job):
    job()  # which compiles what start-up has not
    began = time.monotonic()
    text = job()
    print(f"{name}: {TOKENS / (time.monotonic() - began):.1f} tokens a second: {text!r}", flush=True)
    return text


def from_vllm():
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    began = time.monotonic()
    with subprocess.Popen(
        ["vllm", "serve", MODEL, "--host", "127.0.0.1", "--port", str(port)], stdout=sys.stderr
    ) as server:
        try:
            while server.poll() is None:
                try:
                    urllib.request.urlopen(f"http://127.0.0.1:{port}/health").close()
                    break
                except OSError:
                    time.sleep(0.5)
            print(f"vLLM is up after {time.monotonic() - began:.0f} s", flush=True)
            return timed("vLLM", lambda: ask(port))
        finally:
            server.terminate()


def from_transformers(dtype):
    from transformers import AutoModelForCausalLM, AutoTokenizer

    tokenizer, model = (
        AutoTokenizer.from_pretrained(MODEL),
        AutoModelForCausalLM.from_pretrained(MODEL, dtype=dtype),
    )
    prompt = tokenizer.apply_chat_template(MESSAGES, add_generation_prompt=True, return_tensors="pt")

    def generate():
        tokens = model.generate(**prompt, max_new_tokens=TOKENS, do_sample=False, eos_token_id=None)
        return tokenizer.decode(tokens[0, -TOKENS:], skip_special_tokens=True)

    return timed(f"transformers in {dtype}", generate)


if __name__ == "__main__":
    answers = [from_vllm(), *map(from_transformers, ("bfloat16", "float32"))]
    sys.exit(0 if all("Paris" in answer for answer in answers) else 1)
