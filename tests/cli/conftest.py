import json
import shutil
import sys
import warnings

import pytest
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast
from transformers.utils.logging import set_tqdm_hook
from typer.testing import CliRunner

from dynquant_hf_cli.app import app
from tests.models import VOCABULARY


def show_warning(message, category, filename, lineno, file=None, line=None):
    """As Python does outside pytest."""
    sys.stderr.write(warnings.formatwarning(message, category, filename, lineno))


class Command:
    """Runs `dynquant` in this process."""

    def __call__(self, *arguments, code=0):
        with warnings.catch_warnings():
            warnings.showwarning = show_warning
            result = CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)
        set_tqdm_hook(None)
        assert result.exit_code == code, result.output
        return result

    def json(self, *arguments, code=0):
        return json.loads(self(*arguments, "--json", code=code).stdout)

    def error(self, *arguments):
        result = self(*arguments, code=1)
        assert not result.stdout
        assert "Traceback" not in result.stderr
        return result.stderr


@pytest.fixture(scope="session")
def dynquant():
    return Command()


@pytest.fixture(scope="session")
def source(checkpoint, tmp_path_factory):
    """A float model with a tokenizer and a card."""
    folder = shutil.copytree(checkpoint(), tmp_path_factory.mktemp("cli") / "tiny")
    tokenizer = Tokenizer(models.WordLevel({f"w{index}": index for index in range(VOCABULARY)}, unk_token="w0"))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    PreTrainedTokenizerFast(tokenizer_object=tokenizer).save_pretrained(folder)
    (folder / "README.md").write_text("---\nlicense: mit\n---\n")
    return folder


@pytest.fixture(scope="session")
def packed(dynquant, source):
    folder = source.with_name("packed")
    dynquant("quantize", source, "-o", folder, "--target-bits", 5, "--portable", "--device", "cpu")
    return folder
