"""Trains real models under the watcher: a healthy run must be quiet, and a planted fault named.

It downloads three models.
"""

import logging
import sys
import tempfile

import torch

import gpudebug

STEPS, BAD_STEP = 10, 2
TEXT = [
    "The river rose slowly through the night, and by morning the lower fields were under water.",
    "She opened the letter twice before she understood that it was not meant for her at all.",
    "A good loaf needs only flour, water, salt and more time than most people will give it.",
    "When the engine failed, the crew rigged a sail from tarpaulins and made port in a week.",
]


def language_model(name):
    import transformers as hf

    is_t5 = "t5" in name
    kind = hf.AutoModelForSeq2SeqLM if is_t5 else hf.AutoModelForCausalLM
    ids = torch.tensor(
        [each[:12] for each in hf.AutoTokenizer.from_pretrained(name)(TEXT).input_ids]
    )

    def batch(step):
        return {"input_ids": ids[step % 4, None], "labels": ids[step % 4, None].clone()}

    return kind.from_pretrained(name), batch


def resnet(name):
    from transformers import AutoModelForImageClassification

    def batch(step):
        return {"pixel_values": torch.randn(4, 3, 64, 64), "labels": torch.arange(4)}

    return AutoModelForImageClassification.from_pretrained(name), batch


def plain(model, batches):
    optimizer = torch.optim.AdamW(model.parameters(), 5e-5, fused=True)
    for batch in batches:
        model(**batch).loss.backward()
        optimizer.step()
        optimizer.zero_grad()


def trainer(model, batches):
    from transformers import Trainer, TrainingArguments

    with tempfile.TemporaryDirectory() as folder:
        arguments = TrainingArguments(
            folder,
            num_train_epochs=1,
            per_device_train_batch_size=1,
            use_cpu=True,
            save_strategy="no",
            logging_strategy="no",
            disable_tqdm=True,
        )
        made = Trainer(model, arguments, lambda rows: rows[0], batches)
        made._get_train_sampler = lambda *_: range(len(batches))
        made.train()


def lightning(model, batches):
    import lightning

    class Task(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.net = model

        def training_step(self, batch):
            return self.net(**batch).loss

        def configure_optimizers(self):
            return torch.optim.AdamW(self.parameters(), 5e-5, fused=True)

    logging.getLogger("lightning.pytorch").setLevel(logging.ERROR)
    quiet = ("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary")
    made = lightning.Trainer(max_epochs=1, accelerator="cpu", **dict.fromkeys(quiet, False))
    made.fit(Task(), torch.utils.data.DataLoader(batches, batch_size=None))


def trial(name, load, loop, layer, fault):
    torch.manual_seed(0)
    model, batch = load(name)
    batches = [batch(step) for step in range(STEPS if fault == "none" else BAD_STEP + 1)]
    marked, now = batches[BAD_STEP], {}
    marked["labels"].view(-1)[-1] = 7  # by which the hook knows the step, in the rerun too
    change = {
        "forward": lambda out: (out - out.max() - 1).log(),
        "backward": lambda out: out + (out * 0).sqrt(),
    }.get(fault)
    if fault == "batch":
        marked["pixel_values"][1, 0, 3, 3] = torch.nan
    if fault == "ignored labels":
        marked["labels"][:] = -100
    model.register_forward_pre_hook(
        lambda _, args, given: now.update(is_bad=given["labels"].view(-1)[-1] == 7),
        with_kwargs=True,
    )
    model.get_submodule(layer).register_forward_hook(
        lambda _, args, out: change(out) if change and now["is_bad"] else None
    )
    with gpudebug.record(training=True) as rec:
        loop(model.train(), batches)
    alarms, bad = rec.findings.query("severity != 'note'"), rec.bad_step
    if fault == "none":
        is_right = alarms.empty and rec.steps["step"].max() == STEPS - 1
    else:
        phase, named = ("forward", "") if fault == "ignored labels" else (fault, layer)
        is_right = bad is not None and (bad.step, bad.phase) == (BAD_STEP, phase)
        is_right = is_right and (fault == "batch" or (named in bad.name and alarms["op"].iloc[0]))
    said = alarms["message"].iloc[0].partition("\n")[0] if len(alarms) else "quiet"
    print(f"{name}, {loop.__name__}, fault {fault}: {'right' if is_right else 'WRONG'}. {said}")
    if not is_right or "-v" in sys.argv:
        print(rec.report())
    return bool(is_right)


TRIALS = [
    ("distilbert/distilgpt2", language_model, trainer, "transformer.h.3.mlp", "ignored labels"),
    ("google-t5/t5-small", language_model, lightning, "decoder.block.2.layer.2", "ignored labels"),
    ("microsoft/resnet-50", resnet, plain, "resnet.encoder.stages.2.layers.1", "batch"),
]

if __name__ == "__main__":
    for name, load, loop, layer, own_fault in TRIALS:
        for fault in ("none", "forward", "backward", own_fault):
            trial(name, load, loop, layer, fault)
