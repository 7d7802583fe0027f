"""`dynquant run`, in real processes."""

import json
import os
import signal
import socket
import subprocess
import sys
import time
import urllib.request
from contextlib import suppress
from pathlib import Path

import pytest
import torch
from transformers.utils.import_utils import is_serve_available

from tests.lora.adapters import adapt
from tests.models import load, logits, token_ids, word_tokenizer

ROOT = Path(__file__).parents[2]
RUN = [sys.executable, "-c", "from dynquant_hf_cli.app import main; main()", "run"]


def environment(*folders):
    path = [*map(str, folders), str(ROOT), *filter(None, [os.environ.get("PYTHONPATH")])]
    return os.environ | {"PYTHONPATH": os.pathsep.join(path), "HF_HUB_OFFLINE": "1"}


def run(*command, path=(), code=0, **options):
    result = subprocess.run(
        [*RUN, *map(str, command)], env=environment(*path), capture_output=True, text=True, **options
    )
    assert result.returncode == code, result.stderr
    return result


@pytest.mark.parametrize("separator", [["--"], []])
def test_arguments_streams_and_the_exit_code_are_passed_on(separator):
    words = ["--help", "--", "", "two words", "$HOME", "*", "--json", "é"]
    program = "import json, sys; print(json.dumps([sys.argv[1:], input(), 'torch' in sys.modules])); sys.exit(7)"
    result = run(*separator, sys.executable, "-c", program, *words, code=7, input="typed\n")
    assert json.loads(result.stdout) == [words, "typed", False]
    assert not result.stderr


def test_signals_reach_the_command():
    program = "import signal, sys; signal.signal(signal.SIGTERM, lambda *_: sys.exit(9)); print(flush=True); input()"
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([*RUN, "--", sys.executable, "-c", program], env=environment(), **pipes) as process:
        process.stdout.readline()
        process.terminate()
        assert process.wait(60) == 9
    run("--", "sh", "-c", "kill -PIPE $$", code=-signal.SIGPIPE)


def test_a_command_that_cannot_start(tmp_path):
    assert "No such file" in run("--", tmp_path / "absent", code=127).stderr
    (script := tmp_path / "script.py").write_text("print('ran')")
    assert f"`dynquant run -- python {script}`" in run("--", script, code=126).stderr
    assert run("--", sys.executable, script).stdout == "ran\n"
    run(code=2)


def test_the_users_own_sitecustomize_still_runs_once(tmp_path):
    (tmp_path / "sitecustomize.py").write_text("import sys; sys.starts = getattr(sys, 'starts', 0) + 1; mine = True")
    program = "import sitecustomize, sys; print(sitecustomize.mine, sys.starts)"
    assert run("--", *RUN, "--", sys.executable, "-c", program, path=[tmp_path]).stdout == "True 1\n"


def fake_libraries(folder, dynquant_hf):
    """They import each other as the real ones do, in a thousandth of the time."""
    files = {
        "transformers/__init__.py": "",
        "transformers/quantizers/__init__.py": "from . import auto",
        "transformers/quantizers/auto.py": "",
        "peft.py": "import transformers.quantizers; PeftModel = None",
        "dynquant_hf.py": dynquant_hf,
    }
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)
    return folder


def run_among(folder, program):
    """Without site-packages, where an editable install's finder would put the real package before the folder's."""
    return run("--", sys.executable, "-S", "-c", f"import sitecustomize; {program}", cwd=folder)


@pytest.mark.parametrize(
    ("module", "wanted"), [("transformers", 0), ("transformers.quantizers.auto", 1), ("peft", 1), ("dynquant_hf", 1)]
)
def test_we_are_imported_only_when_needed_and_never_inside_a_half_run_import(tmp_path, module, wanted):
    folder = fake_libraries(tmp_path, "from peft import PeftModel; print('imported')")
    result = run_among(folder, f"import {module}; print('done')")
    assert (result.stdout, result.stderr) == ("imported\n" * wanted + "done\n", "")


def test_a_python_that_cannot_import_us_says_so_and_goes_on(tmp_path):
    result = run_among(fake_libraries(tmp_path, "import absent_library"), "import peft")
    assert "cannot import dynquant_hf" in result.stderr and "absent_library" in result.stderr


SPAWNING = """
import multiprocessing, sys

def work(folder):
    import torch
    from transformers import AutoModelForCausalLM
    with torch.no_grad():
        logits = AutoModelForCausalLM.from_pretrained(folder, device_map="cpu")(torch.load("ids.pt")).logits
    torch.save(logits, "logits.pt")

if __name__ == "__main__":
    child = multiprocessing.get_context("spawn").Process(target=work, args=sys.argv[1:])
    child.start()
    child.join()
    assert "torch" not in sys.modules
    sys.exit(child.exitcode)
"""


def test_a_spawned_child_opens_an_adapter_on_its_packed_base(checkpoint, tmp_path):
    (model := adapt(load(checkpoint())).eval()).save_pretrained(tmp_path / "adapter")
    (tmp_path / "program.py").write_text(SPAWNING)
    torch.save(token_ids(), tmp_path / "ids.pt")
    assert "Warning" not in run("--", sys.executable, "program.py", "adapter", cwd=tmp_path).stderr
    torch.testing.assert_close(torch.load(tmp_path / "logits.pt"), logits(model))


@pytest.mark.skipif(not is_serve_available(), reason="needs transformers[serving]")
def test_transformers_serve_answers_on_loopback(checkpoint, tmp_path):
    folder, tokenizer = tmp_path / "model", word_tokenizer()
    (model := load(checkpoint(), options={"calibration": None})).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    messages = [{"role": "user", "content": "w5 w6 w7"}]
    ids = tokenizer.apply_chat_template(messages, return_tensors="pt")["input_ids"]
    expected = tokenizer.decode(model.generate(ids, max_new_tokens=6, do_sample=False)[0, ids.shape[1] :])
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    serve = [sys.executable, "-m", "transformers.cli.transformers", "serve", str(folder), "--device", "cpu"]
    body = json.dumps({"model": str(folder), "messages": messages, "max_tokens": 6, "temperature": 0}).encode()
    url = f"http://127.0.0.1:{port}/v1/chat/completions"
    request = urllib.request.Request(url, body, {"Content-Type": "application/json"})
    with subprocess.Popen(
        [*RUN, "--", *serve, "--host", "127.0.0.1", "--port", str(port)], env=environment()
    ) as server:
        try:
            while server.poll() is None:
                with suppress(ConnectionRefusedError), socket.create_connection(("127.0.0.1", port)):
                    break
                time.sleep(0.2)
            with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request, timeout=300) as response:
                answer = json.load(response)
        finally:
            server.terminate()
    assert answer["choices"][0]["message"]["content"].split() == expected.split()
