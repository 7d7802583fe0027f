"""Every command and option. Values are checked where they are used, by the same code that serves Python callers."""

from importlib.metadata import version
from pathlib import Path
from typing import Annotated, Literal

import typer
from typer import Argument, Option

from dynquant_hf_cli.dispatch import dispatch
from dynquant_hf_cli.launch import launch

app = typer.Typer(
    help="Mixed-width quantization for Hugging Face models.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)

Saved = Annotated[str, Argument(metavar="DIR", help="A quantized model's folder or Hub name.")]
Output = Annotated[Path, Option("--output", "-o", metavar="DIR", help="The folder to write.")]
Overwrite = Annotated[bool, Option("--overwrite", help="Replace a model that is already in the output folder.")]
Json = Annotated[bool, Option("--json", help="Print the result as JSON.")]
Device = Annotated[str | None, Option(help="Such as cpu, cuda:1, or auto to spread. By default the GPU, if any.")]
Dtype = Annotated[Literal["auto", "float32", "float16", "bfloat16"], Option(help="The type of what stays float.")]
Remote = Annotated[bool, Option("--trust-remote-code", help="Run the Python code that comes with the model.")]


def _show_version(wanted: bool) -> None:
    if wanted:
        typer.echo(f"dynquant-hf {version('dynquant-hf')}")
        raise typer.Exit


@app.callback()
def options(
    _: Annotated[bool, Option("--version", callback=_show_version, is_eager=True, help="Print the version.")] = False,
) -> None:
    pass


@app.command()
def quantize(
    model: Annotated[str, Argument(metavar="MODEL", help="A model's folder or Hub name.")],
    output: Output,
    target_bits: Annotated[float | None, Option(help="Ceiling on stored bits per weight; 4.25 by default.")] = None,
    max_size: Annotated[str | None, Option(help="Instead, a ceiling on the whole model, such as 3.5GB.")] = None,
    bits: Annotated[int | None, Option(help="Instead, one width for every layer: 2, 3, 4, 5, 6 or 8.")] = None,
    group_size: Annotated[int | None, Option(help="32, 64, 128, or -1 for a row. By default chosen per layer.")] = None,
    calibration: Annotated[
        str, Option(help="auto, none, a .txt, .jsonl or .csv file, or a folder of statistics.")
    ] = "auto",
    effort: Annotated[Literal["fast", "best"], Option(help="best refits each layer, with error feedback.")] = "fast",
    quantize_embeddings: Annotated[
        bool, Option("--quantize-embeddings", help="Also pack the embedding table and the output head.")
    ] = False,
    modules_to_not_convert: Annotated[
        list[str] | None,
        Option("--modules-to-not-convert", "--skip", metavar="PATTERN", help="Leave these modules float. Repeatable."),
    ] = None,
    overrides: Annotated[
        list[str] | None,
        Option("--override", "--overrides", metavar="PATTERN=BITS", help="Fix these modules' width. Repeatable."),
    ] = None,
    portable: Annotated[bool, Option("--portable", help="Use only what `export` can write exactly.")] = False,
    encoding: Annotated[
        Literal["affine", "trellis"], Option(help="trellis halves the KL divergence, and takes longer.")
    ] = "affine",
    backend: Annotated[str, Option(help="auto, or a backend that `doctor` lists.")] = "auto",
    revision: Annotated[str | None, Option(help="A branch, tag or commit on the Hub.")] = None,
    device: Device = None,
    dtype: Dtype = "auto",
    trust_remote_code: Remote = False,
    overwrite: Overwrite = False,
    as_json: Json = False,
) -> None:
    """Quantize a model and save it, ready to share."""
    dispatch("quantize", locals())


@app.command()
def inspect(
    model: Saved,
    plot: Annotated[Path | None, Option(metavar="FILE", help="Also draw the widths, as PNG, SVG or PDF.")] = None,
    trust_remote_code: Remote = False,
    as_json: Json = False,
) -> None:
    """List each layer's width, size and error."""
    dispatch("inspect", locals())


@app.command("eval")
def evaluate(
    model: Saved,
    reference: Annotated[str, Option(metavar="MODEL", help="The model to compare with, usually the float one.")],
    text: Annotated[Path, Option(exists=True, dir_okay=False, metavar="FILE", help="A .txt, .jsonl or .csv file.")],
    max_tokens: Annotated[int, Option(min=2, help="How many tokens to draw from the file.")] = 4096,
    device: Device = None,
    dtype: Dtype = "auto",
    trust_remote_code: Remote = False,
    as_json: Json = False,
) -> None:
    """Measure KL and perplexity against a reference model."""
    dispatch("evaluate", locals())


@app.command()
def bench(
    model: Annotated[
        str | None, Argument(metavar="[MODEL]", help="A causal language model. Without one, time single layers.")
    ] = None,
    tokens: Annotated[
        list[int] | None,
        Option(min=1, help="Tokens in a layer call (1, 16 and 256) or in the prompt (256). Repeatable."),
    ] = None,
    new_tokens: Annotated[int, Option(min=2, help="Tokens that the model generates.")] = 32,
    bits: Annotated[list[int] | None, Option(help="Widths of the single layers; by default all. Repeatable.")] = None,
    features: Annotated[int, Option(min=1, help="Inputs and outputs of the single layers.")] = 4096,
    device: Device = None,
    dtype: Dtype = "auto",
    trust_remote_code: Remote = False,
    as_json: Json = False,
) -> None:
    """Time a model, or single layers, on this machine."""
    dispatch("bench", locals())


@app.command()
def merge(
    adapter: Annotated[str, Argument(metavar="ADAPTER", help="An adapter's folder or Hub name.")],
    output: Output,
    model: Annotated[
        str | None,
        Option("--model", metavar="MODEL", help="The model that it was trained on; by default the one that it names."),
    ] = None,
    base: Annotated[
        str | None,
        Option(metavar="MODEL", help="The float original, or none to do without; by default the recorded one."),
    ] = None,
    calibration: Annotated[str, Option(help="auto, none, or a .txt, .jsonl or .csv file.")] = "auto",
    revision: Annotated[str | None, Option(help="The adapter's branch, tag or commit on the Hub.")] = None,
    subfolder: Annotated[str, Option(metavar="NAME", help="The subfolder that holds a named adapter.")] = "",
    device: Device = None,
    dtype: Dtype = "auto",
    trust_remote_code: Remote = False,
    overwrite: Overwrite = False,
    as_json: Json = False,
) -> None:
    """Merge an adapter into its quantized base and save the result."""
    dispatch("merge", locals())


@app.command(context_settings={"allow_interspersed_args": False})
def run(
    command: Annotated[
        list[str], Argument(metavar="-- COMMAND [ARGUMENTS]...", help="Such as transformers serve DIR.")
    ],
) -> None:
    """Run a program so that it, and its child processes, can load our models."""
    launch(command)


@app.command()
def export(
    folder: Annotated[str, Argument(metavar="DIR", help="The folder or Hub name of a quantized model or an adapter.")],
    output: Annotated[Path, Option("--output", "-o", metavar="PATH", help="The folder, or the GGUF file, to write.")],
    format: Annotated[
        str | None, Option(help="compressed-tensors or gguf. By default gguf only if PATH ends in .gguf.")
    ] = None,
    bits: Annotated[int | None, Option(help="The width; every engine runs 4 and 8. By default the model's.")] = None,
    max_size: Annotated[str | None, Option(help="Instead, for GGUF, a ceiling on the file, such as 3.5GB.")] = None,
    model: Annotated[
        str | None,
        Option("--model", metavar="MODEL", help="The model that an adapter was trained on, if it has moved."),
    ] = None,
    base: Annotated[
        str | None,
        Option(metavar="MODEL", help="The float original, or none to do without; by default the recorded one."),
    ] = None,
    calibration: Annotated[str, Option(help="auto, none, or a .txt, .jsonl or .csv file.")] = "auto",
    device: Annotated[str, Option(help="Where weights are fitted again, such as cuda:0.")] = "cpu",
    trust_remote_code: Remote = False,
    overwrite: Overwrite = False,
    as_json: Json = False,
) -> None:
    """Write a quantized model or an adapter for vLLM, SGLang, llama.cpp or Ollama."""
    dispatch("export", locals())


@app.command()
def doctor(
    strict: Annotated[bool, Option("--strict", help="Also fail if a device is left with a slower backend.")] = False,
    as_json: Json = False,
) -> None:
    """Show what runs where and why, and test the kernels."""
    dispatch("doctor", locals())


@app.command()
def install_cuda(
    prefix: Annotated[
        Path | None, Option(metavar="DIR", help="Where the compiler and the module go; by default a user cache.")
    ] = None,
    cuda: Annotated[str | None, Option(metavar="X.Y", help="The CUDA version; by default the driver's.")] = None,
    architectures: Annotated[
        list[str] | None,
        Option("--arch", metavar="SM", help="Such as 86, 9.0+PTX or release; by default this machine's. Repeatable."),
    ] = None,
    nvcc: Annotated[
        Path | None, Option(exists=True, dir_okay=False, metavar="FILE", help="Use this nvcc; download none.")
    ] = None,
    dump: Annotated[bool, Option("--dump", help="Print the plan as JSON and change nothing.")] = False,
    as_json: Json = False,
) -> None:
    """Build the CUDA kernels on a machine without a CUDA toolkit."""
    dispatch("install_cuda", locals())


def main() -> None:
    app(prog_name="dynquant")
