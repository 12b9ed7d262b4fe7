"""Which of a model's saved settings go into its export. One that cannot is refused.

A graph starts at one text's token ids, so it cannot do what comes before them.
"""

from collections.abc import Collection, Iterator
from typing import cast

import torch
from torch import Tensor, nn
from transformers import PreTrainedTokenizerBase, PreTrainedTokenizerFast

from imkern.errors import ImkernError
from imkern.folders.folder import Folder
from imkern.hf.spelling import spelling_of, without_spelling
from imkern.predict.classifier import Classifier
from imkern.predict.embedder import Embedder, WithPooling
from imkern.predict.heads import MultiLabel
from imkern.predict.text_model import cutting_at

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


def _before_tokens(model: Classifier | Embedder) -> Iterator[str]:
    if spelling_of(model.tokenizer) is not None:
        yield "spelling"
    if isinstance(model, Embedder):
        pools_prompts = next(cast(nn.Module, WithPooling(model).after).children()).include_prompt
        if model.prompt(None)[0] or (prompts_of(model) and not pools_prompts):
            yield "prompt"
    elif model.window:
        yield "windows"


def lost_settings(
    folder: Folder, model: Classifier | Embedder, waived: Collection[str]
) -> list[str]:
    """The keys of `LOST` that the model has. Raises unless the user has waived them all."""
    lost = list(_before_tokens(model))
    if refused := [setting for setting in lost if setting not in waived]:
        raise ImkernError(
            f"{folder} {' and '.join(LOST[setting][0] for setting in refused)}, which an ONNX "
            "graph cannot. Serve it with `imkern serve`, or add "
            f"{' '.join(f'--no-{setting}' for setting in refused)} to export it without that."
        )
    return lost


def prompts_of(model: Classifier | Embedder) -> dict[str, str]:
    prompts = model.settings.prompts if isinstance(model, Embedder) else {}
    return {name: prompt for name, prompt in prompts.items() if prompt}


def thresholds_of(model: Classifier) -> Tensor:
    """[outputs]: as logits. Less these, the largest logit wins, or each label that is above 0."""
    head = model.head
    return head.thresholds.float() if isinstance(head, MultiLabel) else torch.tensor(head.offsets)


def plain_tokenizer(folder: Folder, model: Classifier | Embedder) -> PreTrainedTokenizerBase:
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
