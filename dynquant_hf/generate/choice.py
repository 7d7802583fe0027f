"""Opens the fastest stretch that a model and a call allow."""

from typing import Any

import torch

from dynquant_hf.blocks.paths import CAPTURED, FUSED, PLAIN, capturable, fused_decoder, raised, record_of
from dynquant_hf.blocks.structure import Decoder
from dynquant_hf.generate.captured import FEWEST_STEPS, CapturedStretch
from dynquant_hf.generate.fused import FusedStretch, compare
from dynquant_hf.generate.stretch import Call, Stretch
from dynquant_hf.kernels.step import Unsupported


class Choice:
    """Lives for one call of `generate`. A path that has been refused once is not tried again in that call."""

    def __init__(self, model: Any, device: torch.device) -> None:
        self.model, self.device, self.record = model, device, record_of(model)
        self.decoder: Decoder | None = None
        self.paths, self.reasons = [FUSED, CAPTURED, PLAIN], list[str]()

    def open(self, call: Call) -> Stretch | None:
        """None if this step is to be a plain one."""
        stretch = None
        while self.paths[0] != PLAIN and call.cache_name:
            try:
                stretch = self._fused(call) if self.paths[0] == FUSED else self._captured(call)
                break
            except Unsupported as reason:
                self.paths.pop(0)
                self.reasons.append(str(reason))
        path = self.paths[0] if call.cache_name else PLAIN
        self.record.last_call = path, ", and ".join(self.reasons if call.cache_name else ["it ran without a cache"])
        return stretch

    def _fused(self, call: Call) -> Stretch:
        if self.decoder is None:
            self.decoder, key = fused_decoder(self.model, self.device)
            if key not in self.record.verdicts:
                self._judge(key, self._compare(self.decoder, str(call.cache_name)))
        return FusedStretch.open(self.decoder, call)

    def _compare(self, decoder: Decoder, cache_name: str) -> str:
        try:
            return compare(self.model, decoder, cache_name, self.device)
        except Unsupported:  # no verdict, since it may depend on the weights
            raise
        except torch.OutOfMemoryError:
            raise Unsupported("the GPU had too little memory to check a fused step") from None
        except Exception as error:  # a model's own code can fail in any way on our inputs, and the report says how
            return raised("checking a fused step", error)

    def _captured(self, call: Call) -> Stretch | None:
        key = capturable(self.model, self.device)
        if call.remaining < FEWEST_STEPS:
            return None
        stretch = CapturedStretch(self.model, call, self.device)
        if stretch.steps < FEWEST_STEPS:
            return None
        try:
            verdict = "" if key in self.record.verdicts else stretch.compare()
            if stretch.graph is None:
                stretch.capture()
        except torch.OutOfMemoryError:
            stretch.release()
            raise Unsupported("the GPU had too little memory to capture it") from None
        except Exception as error:  # a model's own code can fail in any way in a capture, and the report says how
            verdict = raised("capturing its forward pass", error)
        if verdict:
            stretch.release()
        self._judge(key, verdict)
        return stretch

    def _judge(self, key: object, verdict: str) -> None:
        self.record.verdicts[key] = verdict
        if verdict:
            raise Unsupported(verdict)
