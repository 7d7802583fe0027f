"""The commands that report, and the ways to start them."""

import json
import re
import shlex
import shutil
import subprocess
import sys
from dataclasses import asdict
from pathlib import Path

import pytest

from dynquant_hf import __version__, evaluate, report
from dynquant_hf.kernels import native, registry
from dynquant_hf.kernels.cpu import CpuBackend
from dynquant_hf_cli.wording import for_command
from tests.interop.test_loading import FORMATS
from tests.interop.writers import edit_config, write_model
from tests.models import reload

ROOT = Path(__file__).parents[2]


def python(*arguments):
    return subprocess.run([sys.executable, *map(str, arguments)], cwd=ROOT, capture_output=True, text=True, check=True)


def test_help_imports_no_torch():
    result = python("-X", "importtime", "-c", "from dynquant_hf_cli.app import main; main()", "quantize", "--help")
    assert "--target-bits" in result.stdout
    assert "typer" in result.stderr
    assert "torch" not in result.stderr


def test_the_module_runs_a_command_without_compiled_modules(monkeypatch):
    monkeypatch.delenv("DYNQUANT_NATIVE_PATH", raising=False)
    hidden = "import sys, runpy; sys.modules['dynquant_hf_native'] = None; sys.argv[1:] = ['doctor', '--json']; "
    found = json.loads(python("-c", hidden + "runpy.run_module('dynquant_hf', run_name='__main__')").stdout)
    cpu = found["devices"][0]
    assert (cpu["backend"], cpu["slower"], cpu["problems"]) == ("reference", True, [])
    assert "pip install" in cpu["rejected"]["cpu"]


def test_inspect(dynquant, source, packed, tmp_path):
    expected = report(reload(packed))
    found = json.loads(python("-m", "dynquant_hf", "inspect", packed, "--json").stdout)
    assert found == json.loads(json.dumps(asdict(expected)))
    assert repr(expected) in dynquant("inspect", packed).stdout
    spaced = shutil.copytree(source, tmp_path / "my model")
    advice = re.search("is not quantized; run `dynquant (.*) DIR`", dynquant.error("inspect", spaced))[1]
    dynquant(*shlex.split(advice), tmp_path / "new", "--calibration", "none", "--device", "cpu")
    dynquant("inspect", tmp_path / "new")
    damaged = shutil.copytree(packed, tmp_path / "damaged")
    (damaged / "model.safetensors").write_bytes((packed / "model.safetensors").read_bytes()[:5000])
    assert "model.safetensors" in dynquant.error("inspect", damaged)


def test_another_tools_model_is_sent_to_quantize_only_if_that_reads_it(dynquant, checkpoint, tmp_path):
    foreign, _ = write_model(checkpoint(), tmp_path, *FORMATS["gptq"])
    advice = re.search("quantized by gptq; run `dynquant (.*) DIR`", dynquant.error("inspect", foreign))[1]
    dynquant(*shlex.split(advice), tmp_path / "new", "--device", "cpu")
    assert [layer["bits"] for layer in dynquant.json("inspect", tmp_path / "new")["layers"]] == [4] * 14
    edit_config(foreign, quantization_config={"quant_method": "exl2"})
    assert "cannot read; run `dynquant quantize` on the float model" in dynquant.error("inspect", foreign)


def test_inspect_draws(dynquant, packed, tmp_path):
    pytest.importorskip("matplotlib")
    dynquant("inspect", packed, "--plot", tmp_path / "widths.svg")
    assert "<svg" in (tmp_path / "widths.svg").read_text()


def test_eval(dynquant, source, packed, tmp_path):
    (text := tmp_path / "text.txt").write_text(" ".join(f"w{index * 7 % 250 + 3}" for index in range(200)))
    arguments = ("eval", packed, "--reference", source, "--text", text, "--device", "cpu")
    expected = evaluate(reload(packed), reload(source), str(text))
    assert dynquant.json(*arguments) == pytest.approx(asdict(expected))
    assert f"{expected.kl:.4f} nats" in dynquant(*arguments).stdout
    dynquant("eval", packed, "--reference", source, "--text", tmp_path / "absent.txt", code=2)


def test_bench(dynquant, packed):
    layers = dynquant.json("bench", "--features", 64, "--bits", 3, "--tokens", 1, "--tokens", 5, "--device", "cpu")
    assert {name: len(times) for name, times in layers["microseconds"].items()} == {"float32": 2, "3-bit": 2}
    model = dynquant.json("bench", packed, "--tokens", 8, "--new-tokens", 4, "--device", "cpu")
    assert model["backends"] == ["cpu"]
    assert model["runs"][0]["decode_tokens_per_second"] > 0
    assert "32 tokens at most" in dynquant.error("bench", packed)
    assert "lower --tokens or --new-tokens" in dynquant.error("bench", packed, "--tokens", 29, "--new-tokens", 4)
    for tokens, new in ((28, 4), (29, 3)):
        (run,) = dynquant.json("bench", packed, "--tokens", tokens, "--new-tokens", new, "--device", "cpu")["runs"]
        assert run["prompt_tokens"] == tokens


def test_doctor_reports_the_build_and_every_backend(dynquant):
    found = dynquant.json("doctor")
    cpu = found["devices"][0]
    assert found["modules"]["cpu"]["abi"] == native.ABI
    assert (cpu["backend"], cpu["slower"]) == ("cpu", False)
    assert {"cpu", *cpu["rejected"]} == set(registry.backends())
    assert [check["passed"] for check in cpu["self_check"]] == [True] * 6
    assert [check["passed"] for check in cpu["trellis_check"]] == [True] * 5


@pytest.mark.parametrize("factor", [1.05, float("nan")])
def test_doctor_catches_a_wrong_kernel(dynquant, monkeypatch, factor):
    bind = CpuBackend.bind
    monkeypatch.setattr(CpuBackend, "bind", lambda self, weight: lambda x, bias: bind(self, weight)(x, bias) * factor)
    said = dynquant("doctor", code=1).stdout
    assert "Wrong numbers at 2, 3, 4, 5, 6, 8 bits. Wrong numbers at 2, 3, 4, 5, 6 bits of the trellis" in said
    monkeypatch.setenv(*re.search(r"Set (\w+)=(\w+) for now", said).groups())
    dynquant("doctor")


def test_doctor_catches_a_search_whose_windows_are_no_stream(dynquant, monkeypatch):
    search = CpuBackend.search_trellis
    monkeypatch.setattr(CpuBackend, "search_trellis", lambda self, aim, first, *rest: search(self, aim, ~first, *rest))
    assert "Wrong numbers at 2, 3, 4, 5, 6 bits of the trellis" in dynquant("doctor", code=1).stdout


def test_doctor_fails_for_a_bad_choice_and_if_strict_for_a_slow_one(dynquant, monkeypatch):
    monkeypatch.setenv("DYNQUANT_BACKEND", "cuda")
    assert "DYNQUANT_BACKEND=cuda" in dynquant("doctor", code=1).stdout
    monkeypatch.setenv("DYNQUANT_BACKEND", "reference")
    assert "slower" in dynquant("doctor").stdout
    dynquant("doctor", "--strict", code=1)


def test_optimum_cli(source, tmp_path, monkeypatch):
    main = pytest.importorskip("optimum.commands.optimum_cli").main
    options = ["-o", str(tmp_path / "out"), "--bits", "3", "--calibration", "none", "--device", "cpu"]
    monkeypatch.setattr(sys, "argv", ["optimum-cli", "dynquant", "quantize", str(source), *options])
    with pytest.raises(SystemExit, match="0"):
        main()
    assert {layer.bits for layer in report(reload(tmp_path / "out")).layers} == {3}


def test_export(dynquant, source, tmp_path):
    packed, out = tmp_path / "packed", tmp_path / "out"
    dynquant("quantize", source, "-o", packed, "--bits", 4, "--portable", "--calibration", "none", "--device", "cpu")
    assert "gguf" in dynquant.error("export", packed, "-o", out, "--format", "onnx")
    assert list(tmp_path.iterdir()) == [packed]
    assert "original is --base" in dynquant.error("export", packed, "-o", out, "--model", source)
    dynquant("export", packed, "-o", out, "--base", source)
    assert json.loads((out / "config.json").read_text())["quantization_config"]["quant_method"] == "compressed-tensors"
    assert (out / "tokenizer.json").is_file()
    assert "--overwrite" in dynquant.error("export", packed, "-o", out)
    dynquant("export", packed, "-o", out, "--overwrite")


def test_an_unexpected_error_can_show_its_traceback(dynquant, monkeypatch):
    monkeypatch.setattr("dynquant_hf.cli.doctor.run", lambda strict: 1 / 0)
    monkeypatch.setenv(*re.search(r"Set (\w+)=(\w+) to see", dynquant.error("doctor")).groups())
    with pytest.raises(ZeroDivisionError):
        dynquant("doctor")


@pytest.mark.parametrize(
    ("written", "shown"),
    [
        ("Name it with base=, or pass base=False to merge_lora.", "Name it with --base, or pass --base none."),
        ("Pass calibration='auto', or texts as calibration=.", "Pass --calibration auto, or texts as --calibration."),
        ("try dtype=torch.bfloat16 or torch.float32", "try --dtype bfloat16 or float32"),
        ("pass overrides={'a.0': 4, 'b': 6}.", "pass --override a.0=4 --override b=6."),
        ("raise max_size to 9, or pass portable=False.", "raise --max-size to 9, or leave out --portable."),
        ("again with modules_to_not_convert=['a.b', 'c'].", "again with --skip a.b --skip c."),
        ('try encoding="trellis", not this encoding', "try --encoding trellis, not this encoding"),
        ("bits=4 cannot apply. Leave bits out.", "--bits 4 cannot apply. Leave --bits out."),
        ("effort='best' cannot apply. Leave effort out.", "--effort best cannot apply. Leave --effort out."),
        ("The base in runs/dtype=half has bits=3 and max_tokens=1.",) * 2,
    ],
)
def test_advice_is_given_in_the_commands_options(written, shown):
    options = {"base", "bits", "calibration", "dtype", "encoding", "max_size", "overrides", "portable"}
    assert for_command(written, options) == shown


def test_version(dynquant):
    pytest.importorskip("dynquant_hf_native", reason="needs an installed package")
    assert dynquant("--version").stdout == f"dynquant-hf {__version__}\n"
