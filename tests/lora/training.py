"""A short Trainer run, shared by the single-process tests and by each rank of the distributed one."""

from transformers import Trainer, TrainingArguments

from tests.models import token_ids

ROWS = [{"input_ids": ids, "labels": ids} for ids in token_ids(4)]
ARGUMENTS = {
    "max_steps": 4,
    "learning_rate": 5e-3,
    "per_device_train_batch_size": 4,
    "logging_steps": 1,
    "save_steps": 2,
    "use_cpu": True,
    "report_to": [],
    "disable_tqdm": True,
}


def trainer_for(model, folder, **changes):
    return Trainer(model, TrainingArguments(str(folder), **ARGUMENTS | changes), train_dataset=ROWS)


def losses(trainer, **options):
    trainer.train(**options)
    return [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]
