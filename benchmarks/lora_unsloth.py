"""The checkpointed cases of lora_gpu.py on Unsloth's 4-bit path, with its own checkpointing and loss.

    python benchmarks/lora_gpu.py --keep FOLDER && python benchmarks/lora_unsloth.py FOLDER

Unsloth pins other versions of TRL and datasets, so it may need an environment of its own.
"""

import argparse
import os

os.environ["UNSLOTH_DISABLE_STATISTICS"] = "1"

from unsloth import FastLanguageModel  # isort: skip

from lora_gpu import CASES, print_rows


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder")
    parser.add_argument("--tokenizer", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="it needs one; any will do")
    parser.add_argument("--cases", nargs="+", default=["checkpointed", "long", "batch", "batch-padded", "longest"])
    arguments = parser.parse_args()
    longest = max(CASES[name].length for name in arguments.cases)
    model, _ = FastLanguageModel.from_pretrained(
        arguments.folder, max_seq_length=longest, load_in_4bit=True, tokenizer_name=arguments.tokenizer
    )
    model = FastLanguageModel.get_peft_model(model, r=16, lora_alpha=32, use_gradient_checkpointing="unsloth")
    for name in arguments.cases:
        CASES[name] = CASES[name]._replace(checkpointed=None, chunked_loss=False)
    print_rows("unsloth", model.train(), arguments.cases)


if __name__ == "__main__":
    main()
