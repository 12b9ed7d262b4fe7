"""Which of a model's saved settings go into its export. One that cannot is refused.

A graph starts at one text's token ids, so it cannot do what comes before them.
"""

from collections.abc import Collection, Iterator

import torch
from torch import Tensor, nn
from transformers import PreTrainedTokenizerBase, PreTrainedTokenizerFast

from imkern.errors import ImkernError
from imkern.on_transformers.live import LiveModel, ModuleRunner, cutting_at
from imkern.on_transformers.spelling import without_spelling
from imkern.runtime.folders.folder import Folder
from imkern.runtime.predict.heads import Flagged, Labels, MultiLabel

# What the model does, and what follows in a graph without it.
LOST = {
    "spelling": (
        "corrects spelling",
        "The folder's tokenizer is a plain one, so typos reach the model.",
    ),
    "windows": (
        "reads a long text in windows",
        "It reads a text once, so filler can hide a flagged one.",
    ),
    "prompt": (
        "adds a prompt, or leaves one out of its pooling",
        "Put one of export.json's before each text. Its tokens count like the others.",
    ),
}


def later_modules(model: LiveModel) -> nn.Sequential | None:
    """An embedder's, from its pooling on."""
    return model.runner.after if isinstance(model.runner, ModuleRunner) else None


def _before_tokens(model: LiveModel) -> Iterator[str]:
    if model.encoder.tokenizer.spelling is not None:
        yield "spelling"
    pools_prompts = (after := later_modules(model)) is None or after[0].include_prompt
    if model.encoder.prompt or (prompts_of(model) and not pools_prompts):
        yield "prompt"
    if isinstance(model.head, Flagged):
        yield "windows"


def lost_settings(folder: Folder, model: LiveModel, waived: Collection[str]) -> list[str]:
    """The keys of `LOST` that the model has. Raises unless the user has waived them all."""
    lost = list(_before_tokens(model))
    if refused := [setting for setting in lost if setting not in waived]:
        raise ImkernError(
            f"{folder} {' and '.join(LOST[setting][0] for setting in refused)}, which an ONNX "
            "graph cannot. Serve it with `imkern serve`, or add "
            f"{' '.join(f'--no-{setting}' for setting in refused)} to export it without that."
        )
    return lost


def prompts_of(model: LiveModel) -> dict[str, str]:
    return {name: prompt for name, prompt in model.encoder.prompts.items() if prompt}


def thresholds_of(head: Labels) -> Tensor:
    """[outputs]: as logits. Less these, the largest logit wins, or each label that is above 0."""
    return torch.tensor(head.thresholds if isinstance(head, MultiLabel) else head.offsets).float()


def plain_tokenizer(folder: Folder, model: LiveModel) -> PreTrainedTokenizerBase:
    """One that, once saved, gives the model's tokens in any runtime, but corrects no spelling."""
    tokenizer = without_spelling(model.tokenizer)
    if (folder.json("sentence_bert_config.json") or {}).get("do_lower_case"):
        # Its own class would rebuild the normaliser on loading, without the lower-casing.
        tokenizer = PreTrainedTokenizerFast(
            tokenizer_object=tokenizer.backend_tokenizer,
            model_input_names=tokenizer.model_input_names,
            truncation_side=tokenizer.truncation_side,
            **tokenizer.special_tokens_map,
        )
    plain: PreTrainedTokenizerBase = cutting_at(tokenizer, model.max_length)
    return plain
