"""Recipes of earlier loads, in the user's cache. Whatever is wrong with that folder costs only time.

An entry is called `<setting>-<weights>-<options>`. The first two digests cover all that the probe's findings depend on,
so entries that share them differ only in their budgets.
"""

import hashlib
import inspect
import json
import os
import shutil
import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import transformers
from transformers import PreTrainedModel

from dynquant_hf.checkpoint.identity import arm_stamp, content_digest, has_reliable_stamp, stamp
from dynquant_hf.checkpoint.origin import origin_of
from dynquant_hf.checkpoint.staging import staged
from dynquant_hf.kernels import native, registry
from dynquant_hf.plan.recipe import Recipe, from_bytes
from dynquant_hf.plan.request import Request

VARIABLE = "DYNQUANT_CACHE"
MAX_BYTES, MAX_FILES = 500 * 10**6, 2000
# A writer that has taken this many seconds was killed.
_ABANDONED = 3600
# These say where a config came from, and not what the model computes.
_INCIDENTAL = ("_name_or_path", "_commit_hash", "quantization_config", "transformers_version")


def _digest(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, default=repr).encode()).hexdigest()[:32]


# The version number stays the same between releases. The sources are read now, before an upgrade can replace them.
_CODE = _digest(
    [hashlib.sha256(path.read_bytes()).hexdigest() for path in sorted(Path(__file__).parents[1].rglob("[!.]*.py"))]
)


@dataclass
class Cache:
    """The entries for one load."""

    folder: Path
    setting: str
    options: str
    #: Of the checkpoint's files, from before they were read.
    stamps: dict[str, str]
    _weights: Future[str] | None = None

    @classmethod
    def open(
        cls, skeleton: PreTrainedModel, files: list[str], request: Request, device: torch.device, probed: object
    ) -> "Cache | None":
        """`probed` says which layers are measured, and on what. None if there is no cache to use."""
        if not files or os.environ.get(VARIABLE, "").strip().lower() in ("0", "false", "no", "off"):
            return None
        folder = native.user_cache() / "plans"
        try:
            folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            stamps = {file: stamp(file) for file in map(str, files)}
            setting = _digest([_model(skeleton), _software(request.backend, device), probed])
        except OSError:
            return None
        _in_background(lambda: [arm_stamp(file) for file in stamps])  # now, since new files take long
        return cls(folder, setting, _digest(request.options()), stamps)

    def read_weights(self) -> Future[str]:
        """Starts on the files' digest. If no entry has this setting, only `keep` waits for it."""
        if self._weights is None:
            files, folder = self.stamps.items(), self.folder
            self._weights = _in_background(lambda: _digest([_file_digest(*each, folder) for each in files]))
        return self._weights

    def find(self) -> Recipe | None:
        """The recipe for these options, or else any from the same probe."""
        try:
            if not any(self.folder.glob(f"{self.setting}-*")):
                return None
            own = self._path()
            others = sorted(set(self.folder.glob(self._path("*").name)) - {own})
        except OSError:
            return None
        for path in (own, *others):
            with suppress(OSError, ValueError):
                if path.is_file() and path.stat().st_size <= MAX_BYTES:
                    recipe = from_bytes(path.read_bytes(), seal=path.name)
                    _touch(own)
                    return recipe
        return None

    def keep(self, recipe: Recipe) -> None:
        with suppress(OSError):
            path = self._path()
            if all(stamp(file) == each for file, each in self.stamps.items()):
                _write(path, recipe.to_bytes(seal=path.name))

    def _path(self, options: str | None = None) -> Path:
        return self.folder / f"{self.setting}-{self.read_weights().result()}-{options or self.options}.safetensors"


def _in_background(work: Callable[[], Any]) -> Future[Any]:
    worker = ThreadPoolExecutor(1)
    result = worker.submit(work)
    worker.shutdown(wait=False)
    return result


def _file_digest(file: str, stamped: str, folder: Path) -> str:
    """A file that cannot have changed is not read again, which on a slow disk would double the time of a load."""
    if not has_reliable_stamp(file):
        return content_digest(file)
    note = folder / f"{_digest(stamped)}.digest"
    with suppress(OSError, ValueError):
        digest, check = note.read_text("ascii").split()
        if check == _digest([stamped, digest]):
            _touch(note)
            return digest
    digest = content_digest(file)
    with suppress(OSError):
        if stamp(file) == stamped:  # a link may lead to another file by now
            _write(note, f"{digest} {_digest([stamped, digest])}".encode())
    return digest


def _model(skeleton: PreTrainedModel) -> object:
    """All but the weights: the config as this load has changed it, and the model's code, which may be the user's."""

    def essential(config: Any) -> Any:
        if not isinstance(config, dict):
            return config
        return {str(key): essential(config[key]) for key in sorted(config, key=str) if key not in _INCIDENTAL}

    kinds = {type(module) for module in skeleton.modules()}
    sources = set()
    for kind in (each for each in kinds if not each.__module__.startswith("torch.")):
        with suppress(OSError, TypeError):  # a class from a notebook's cell has no file
            sources.add(inspect.getfile(kind))
    return [
        essential(skeleton.config.to_dict()),
        [type(skeleton).__name__, skeleton.dtype, skeleton.config._attn_implementation],
        [origin_of(skeleton).key_mapping, origin_of(skeleton).rounding],
        sorted(kind.__qualname__ for kind in kinds),
        sorted(hashlib.sha256(Path(file).read_bytes()).hexdigest() for file in sources if os.path.isfile(file)),
    ]


def _software(backend: str, device: torch.device) -> object:
    """What decides how sums are rounded, and so the probe's last bits."""
    kernels, compiled = registry.resolve(backend, device), native.load(f"_{device.type}")
    build = None if isinstance(compiled, str) else os.stat(str(compiled.__file__))
    if device.type == "cuda":
        processor: object = torch.cuda.get_device_name(device)
    else:
        processor = [torch.backends.cpu.get_cpu_capability(), getattr(kernels, "isa", None), torch.get_num_threads()]
    versions = [_CODE, torch.__version__, transformers.__version__]
    return [versions, kernels.name, build and (build.st_size, build.st_mtime_ns), processor]


def _touch(path: Path) -> None:
    with suppress(OSError):
        os.utime(path)


def _write(path: Path, data: bytes) -> None:
    """Then remove what was used least recently, until the folder is within its limits."""
    if len(data) > MAX_BYTES:
        return
    with staged(path) as new:
        new.write_bytes(data)
    entries = []
    for each in path.parent.iterdir():
        with suppress(OSError):  # another process may be doing the same
            status = each.stat()
            if each.suffix in (".safetensors", ".digest"):
                entries.append((each == path, status.st_mtime_ns, status.st_size, each))
            elif ".partial-" in each.name and status.st_mtime < time.time() - _ABANDONED:
                shutil.rmtree(each)
    total = 0
    for count, (_, _, size, each) in enumerate(sorted(entries, reverse=True)):
        if (total := total + size) > MAX_BYTES or count >= MAX_FILES:
            with suppress(OSError):
                each.unlink()
