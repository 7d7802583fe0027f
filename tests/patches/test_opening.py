"""Adapters and their bases on the Hub, for which an offline cache stands in. Uploads land in that cache."""

import copy
import inspect
import shutil
from concurrent.futures import Future
from types import SimpleNamespace

import huggingface_hub.constants
import peft.auto
import pytest
import transformers
from huggingface_hub import HfApi
from peft import AutoPeftModelForCausalLM, PeftModel
from peft.utils import save_and_load

from dynquant_hf.lora.record import FILES
from dynquant_hf.patches import opening
from tests.interop import writers
from tests.lora.adapters import adapt, lora, nudge
from tests.lora.test_record import OPENERS, SMALL, assert_same, silent
from tests.lora.training import trainer_for
from tests.models import load, reload

BASE, ADAPTER, TOKEN = "example/base", "example/adapter", "hf_madeUpForThisTest"
pytestmark = pytest.mark.filterwarnings("ignore:Could not find a config file", "ignore:Unable to fetch remote file")


@pytest.fixture
def publish(tmp_path, monkeypatch):
    """`publish(repo, branch)` moves the branch to a new commit, and gives the folder of its files."""
    commits = iter("abcdef123456")

    def publish(repo, branch="main"):
        root, commit = tmp_path / "hub" / f"models--{repo.replace('/', '--')}", next(commits) * 40
        (root / "refs").mkdir(parents=True, exist_ok=True)
        (root / "refs" / branch).write_text(commit)
        return root / "snapshots" / commit

    def create_commit(api, repo_id, operations, revision=None, **options):
        folder = publish(repo_id, revision or "main")
        for each in operations:
            (folder / each.path_in_repo).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(each.path_or_fileobj, folder / each.path_in_repo)

    def upload_folder(api, repo_id, folder_path, **options):
        shutil.copytree(folder_path, publish(repo_id), ignore=shutil.ignore_patterns("checkpoint-*"))
        (job := Future()).set_result(None)
        return job

    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr(HfApi, "create_repo", lambda api, repo_id, **options: SimpleNamespace(repo_id=repo_id))
    monkeypatch.setattr(HfApi, "create_branch", lambda *args, **options: None)
    monkeypatch.setattr(HfApi, "create_commit", create_commit)
    monkeypatch.setattr(HfApi, "upload_folder", upload_folder)
    return publish


@pytest.fixture
def base(checkpoint, publish):
    """Its repository has moved on to other weights."""
    shutil.copytree(checkpoint(**SMALL), publish(BASE))
    model = load(BASE, options={"calibration": None, "target_bits": 5}, token=TOKEN)
    shutil.copytree(checkpoint(seed=1, **SMALL), publish(BASE))
    return model


@pytest.mark.parametrize("saver", ["peft", "transformers", "save_pretrained", "trainer"])
def test_a_pushed_adapter_gets_the_commit_that_it_was_trained_on(base, tmp_path, saver):
    if saver in ("peft", "trainer"):
        model = adapt(base)
    else:
        base.add_adapter(lora())
        model = nudge(base)
    if saver == "trainer":  # it pushes each checkpoint, through a fixed list of files
        trainer = trainer_for(model, tmp_path / "run", push_to_hub=True, hub_model_id=ADAPTER)
        trainer.train()
    elif saver == "save_pretrained":
        model.save_pretrained(tmp_path / "out", push_to_hub=True, repo_id=ADAPTER, token=TOKEN)
    else:
        model.push_to_hub(ADAPTER, token=TOKEN)
    with silent():
        for opener in OPENERS.values():
            assert_same(opener(ADAPTER), model)
    ours = [file.read_bytes() for name in FILES for file in (tmp_path / "hub").rglob(name)]
    assert ours and not [data for data in ours if TOKEN.encode() in data or str(tmp_path).encode() in data]


def test_a_named_adapter_on_a_branch(base, monkeypatch):
    # Offline, PEFT puts the subfolder into the path twice.
    download = huggingface_hub.hf_hub_download
    monkeypatch.setattr(save_and_load, "hf_hub_download", lambda *a, **k: download(*a, **k | {"subfolder": None}))
    model = adapt(copy.deepcopy(base))
    model.add_adapter("other", lora(r=2))
    nudge(model, adapter="other").set_adapter("other")
    model.push_to_hub(ADAPTER, revision="v2")
    where = {"revision": "v2", "subfolder": "other"}
    with silent():
        assert_same(reload(ADAPTER, AutoPeftModelForCausalLM, **where), model)
        assert_same(reload(ADAPTER, adapter_kwargs=where), model)
        assert_same(PeftModel.from_pretrained(base, ADAPTER, **where), model)
    with pytest.warns(UserWarning, match="not the packed base"):
        PeftModel.from_pretrained(load(BASE, options={"calibration": None}), ADAPTER, **where)


def test_a_base_in_a_subfolder_whose_commit_is_gone(checkpoint, publish, tmp_path):
    shutil.copytree(checkpoint(**SMALL), (first := publish(BASE)) / "sub")
    model = adapt(load(BASE, options={"calibration": None}, subfolder="sub"))
    model.save_pretrained(tmp_path / "adapter", save_embedding_layers=False)
    first.rename(publish(BASE))
    with silent():
        for way in ("AutoPeftModel", "AutoModel"):
            assert_same(OPENERS[way](tmp_path / "adapter"), model)


def test_a_gptq_base_from_a_branch_with_other_widths(checkpoint, publish, tmp_path):
    for branch, bits in {"main": 4, "wide": 8}.items():
        settings, write = writers.gptq_config(bits), writers.by_grid(writers.gptq, bits=bits)
        writers.write_model(checkpoint(**SMALL), tmp_path / branch, settings, write)
        shutil.copytree(tmp_path / branch / "foreign", publish(BASE, branch))
    (model := adapt(load(BASE, revision="wide"))).save_pretrained(tmp_path / "adapter")
    with silent():
        for opener in OPENERS.values():
            assert_same(opener(tmp_path / "adapter"), model)


def test_a_revision_that_is_meant_for_the_base_wins(base, checkpoint, publish, tmp_path):
    adapt(base).save_pretrained(tmp_path / "adapter")
    shutil.copytree(checkpoint(seed=1, **SMALL), publish(BASE, "other"))
    with pytest.raises(ValueError, match="has other weights"):
        reload(tmp_path / "adapter", revision="other")


def test_a_model_that_is_known_to_be_no_adapter_costs_no_request(checkpoint, publish, monkeypatch):
    shutil.copytree(checkpoint(**SMALL), folder := publish(BASE))
    (absent := folder.parents[1] / ".no_exist" / folder.name).mkdir(parents=True)
    (absent / "adapter_config.json").touch()
    monkeypatch.setattr(opening, "read_record", None)
    assert reload(BASE).name_or_path == BASE


def test_the_patched_functions_keep_their_arguments():
    leading = {
        peft.auto.AutoPeftModel.from_pretrained: ["cls", "pretrained_model_name_or_path"],
        transformers.AutoModelForImageTextToText.from_pretrained: ["pretrained_model_name_or_path"],
        PeftModel.load_adapter: ["self", "model_id", "adapter_name"],
        transformers.PreTrainedModel.load_adapter: ["self", "peft_model_id", "adapter_name"],
    }
    for function, names in leading.items():
        assert list(inspect.signature(function.__wrapped__).parameters)[: len(names)] == names
