"""A model of sentence-transformers: an encoder, then its pooling and whatever follows that."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from imkern.engine.spec import HeadSpec, ModelSpec, Normalize
from imkern.errors import ImkernError
from imkern.hf.checkpoint import Checkpoint
from imkern.hf.families import position_limit
from imkern.hf.sentence_folders import Settings
from imkern.predict.text_model import Batch, TextModel, Tokens, request_of


class Embedder(TextModel):
    def __init__(
        self,
        model: Any,
        tokenizer: Any,
        settings: Settings,
        after: HeadSpec | nn.Module,
        length: int | None = None,
    ) -> None:
        """`after` is a spec for a `Checkpoint`, and else the library's own modules."""
        saved = settings.max_length and min(settings.max_length, position_limit(model))
        super().__init__(model, tokenizer, length or saved)
        self.settings, self._after = settings, after

    def _spec(self, checkpoint: Checkpoint) -> ModelSpec:
        assert isinstance(self._after, HeadSpec)
        return checkpoint.spec.with_head(self._after)

    def prompt(self, name: str | None) -> tuple[str, int]:
        """By default the model's own, with its count of tokens, which some poolings leave out."""
        prompts = self.settings.prompts
        if (name := name or self.settings.default_prompt) is None:
            return "", 0
        if name not in prompts:
            raise ImkernError(f"`prompt_name` must be one of {[*prompts]}.")
        ids = self.tokenizer(prompts[name])["input_ids"] if prompts[name] else []
        return prompts[name], len(ids) - (bool(ids) and ids[-1] in self.tokenizer.all_special_ids)

    @torch.no_grad()
    def embed(self, tokens: Sequence[Tokens], prompt_lengths: Sequence[int]) -> Tensor:
        """The vectors of one batch."""
        if self.engine:
            vectors = torch.as_tensor(self.engine(request_of(tokens, prompt_lengths))[0])
            return vectors[:, : self.settings.kept_width]
        batch, found = self.collate(tokens), dict[int, Tensor]()
        h, mask = self.model(**batch)[0], batch["attention_mask"]
        for length in set(prompt_lengths):
            rows = [row for row, own in enumerate(prompt_lengths) if own == length]
            found |= zip(rows, self.pooled(h[rows], mask[rows], length), strict=True)
        return torch.stack([found[row] for row in range(len(tokens))])

    @torch.no_grad()
    def token_vectors(self, tokens: Sequence[Tokens]) -> Sequence[Tensor]:
        """The encoder's last hidden states for one batch: [tokens, width] for each text."""
        lengths = [len(one.ids) for one in tokens]
        if self.engine:
            h = torch.as_tensor(self.engine(request_of(tokens)._replace(every_token=True))[0])
            return list(h.split(lengths))
        h = self.model(**(batch := self.collate(tokens)))[0]
        return list(h[batch["attention_mask"].bool()].split(lengths))

    def unnormalized(self) -> "Embedder":
        """A copy without a last `Normalize`, for a caller that normalizes on request."""
        other, after = self.on(self.model), self._after
        if isinstance(after, HeadSpec) and after.steps and isinstance(after.steps[-1], Normalize):
            other._after = after._replace(steps=after.steps[:-1])
        elif isinstance(after, nn.Sequential) and type(after[-1]).__name__ == Normalize.__name__:
            other._after = after[:-1]
        return other

    def pooled(self, h: Tensor, mask: Tensor, prompt_length: int) -> Tensor:
        assert isinstance(self._after, nn.Module)
        features = {"token_embeddings": h, "attention_mask": mask}
        features |= {"prompt_length": torch.tensor([prompt_length])} if prompt_length else {}
        vectors: Tensor = self._after(features)["sentence_embedding"]
        return vectors[:, : self.settings.kept_width]


class WithPooling(nn.Module):
    """An embedder of torch's modules as one module, for texts with no prompt."""

    def __init__(self, embedder: Embedder) -> None:
        super().__init__()
        self.encoder, self.after, self._pooled = embedder.model, embedder._after, embedder.pooled

    def forward(self, batch: Batch) -> Tensor:
        return self._pooled(self.encoder(**batch)[0], batch["attention_mask"], 0)
