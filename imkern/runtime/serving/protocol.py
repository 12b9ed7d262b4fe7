"""The bodies of requests and of errors, as text-embeddings-inference 1.9 and others define them."""

from collections.abc import Sequence
from functools import cache
from typing import Annotated, Any, ClassVar, Literal, Self, TypeVar

from pydantic import BaseModel, ConfigDict, Field, ValidationError, ValidationInfo, model_validator
from pydantic.fields import FieldInfo
from pydantic_core import from_json

from imkern.runtime.data.row import Text
from imkern.runtime.serving.limits import UNPOOLED_TOKENS, Limits

Item = TypeVar("Item")
# Or else a long list of the wrong kind gets a fault for each item, in each form that it may have.
_List = Annotated[list[Item], Field(fail_fast=True)]
Ids = list[int]
Source = Text | Ids  # what one answer is made from
_LONG_LIST = 2048  # a longer one is counted before its items are looked at

# By cause, which the metrics name: the status, and the protocol's type of error.
_CAUSES = {
    "empty": (400, "Empty"),
    "json": (400, "Validation"),
    "key": (401, "Validation"),
    "batch_size": (413, "Validation"),
    "payload": (413, "Validation"),
    "validation": (422, "Validation"),
    "tokenization": (422, "Tokenizer"),
    "model_type": (424, "Backend"),
    "inference": (424, "Backend"),
    "overloaded": (429, "Overloaded"),
    "dropped": (499, "Backend"),
    "unhealthy": (503, "Unhealthy"),
}


class RefusalError(Exception):
    def __init__(self, cause: str, message: str) -> None:
        super().__init__(message)
        self.cause, (self.status, self._kind) = cause, _CAUSES[cause]

    def body(self, as_openai: bool) -> dict[str, Any]:
        if as_openai:
            return {"message": str(self), "code": self.status, "type": self._kind}
        return {"error": str(self), "error_type": self._kind}


def check_count(texts: int, limits: Limits) -> None:
    if texts > (most := limits.max_client_batch_size):
        advice = f"The request has {texts} texts. Send at most {most} at a time."
        raise RefusalError("batch_size", advice)


def parsed(data: bytes | bytearray) -> object:
    """Apart from validating, since pydantic's own parsing copies the input into each fault."""
    try:
        return from_json(data)
    except ValueError as error:
        raise RefusalError("json", f"The body must be JSON: {error}.") from None


@cache
def _fields(kind: type[BaseModel]) -> dict[str, FieldInfo]:
    return {field.alias or name: field for name, field in kind.model_fields.items()}


class _Object(BaseModel):
    """Each field's description says what to send, and completes a sentence that ends "must be"."""

    # pydantic copies a default for each request, unless it is frozen.
    model_config = ConfigDict(strict=True, frozen=True)

    @model_validator(mode="before")
    @classmethod
    def _declared(cls, given: object, info: ValidationInfo) -> object:
        """It stops at the first fault. `info.context` is the server's `Limits`."""
        if not isinstance(given, dict):
            return given
        fields, kept = _fields(cls), {}
        for name, value in given.items():
            if value is None or (value == {} and name not in fields):  # it asks for nothing
                continue
            if name not in fields:
                raise RefusalError(
                    "validation",
                    f"`{name[:50]}` has no effect on this route with this model. Leave it out. "
                    f"The fields beside it may be {', '.join(sorted(fields))}.",
                )
            is_long = isinstance(value, list) and len(value) > _LONG_LIST
            if is_long and not isinstance(value[0], int) and info.context:
                check_count(len(value), info.context)
            kept[name] = value
        return kept

    @classmethod
    def advice(cls, place: tuple[int | str, ...], prefix: str = "") -> str:
        fields = _fields(cls)
        if not place:
            needed = ", ".join(f"`{name}`" for name, own in fields.items() if own.is_required())
            return f"The body must be a JSON object with {needed}."
        field = fields[str(place[0])]
        inner = field.annotation
        if len(place) > 1 and isinstance(inner, type) and issubclass(inner, _Object):
            return inner.advice(place[1:], f"{place[0]}.")
        return f"`{prefix}{place[0]}` must be {field.description}."


_Switch = Annotated[bool, Field(description="true or false")]
_Count = Annotated[int | None, Field(ge=1, description="a whole number from 1 up")]
_String = Annotated[str, Field(description="a string")]
_Strings = Annotated[_List[str], Field(description="a list of strings")]
_Texts = Annotated[str | _List[str], Field(description="a string, or a list of strings")]
_Name = Annotated[str | None, Field(description="the name of one of the model's prompts")]


class Cutting(_Object):
    truncate: bool | None = Field(None, description="true or false")
    # By default it is the model's own side.
    truncation_direction: Literal["Left", "Right", "left", "right"] | None = Field(
        None, description='"Left" or "Right"'
    )


_AS_SAVED = Cutting.model_validate({})


class _HubOptions(_Object):
    wait_for_model: _Switch = True
    use_cache: _Switch = True


class Body(_Object):
    every_token: ClassVar[bool] = False  # whether it asks for an embedder's vectors unpooled
    # Clients send these as a matter of course, and they ask for no other answer.
    model: _String = ""
    user: _String = ""
    hub_options: _HubOptions = Field(_HubOptions(), alias="options", description="an object")

    @classmethod
    def read(cls, fields: object, limits: Limits) -> Self:
        try:
            return cls.model_validate(fields, context=limits)
        except ValidationError as error:
            place = error.errors(include_input=False)[0]["loc"]
            raise RefusalError("validation", cls.advice(place)) from None

    def sources(self) -> list[Source]:
        raise NotImplementedError

    def work(self, sources: list[Source], limits: Limits) -> list[Source]:
        """The sequences that its sources make the model read, which the limits count."""
        return sources

    @property
    def is_batch(self) -> bool:
        return True

    @property
    def options(self) -> Cutting:
        """The object that says how to cut the texts, and may name a prompt."""
        return _AS_SAVED

    @property
    def activation(self) -> str | None:
        """What turns logits into scores, if not the model's own."""
        return None

    def check(self, lengths: Sequence[int]) -> None:
        """Refuses what cannot be done for inputs with these numbers of tokens."""


class _CutBody(Body, Cutting):
    @property
    def options(self) -> Cutting:
        return self


_TextOrPair = Annotated[_List[str], Field(min_length=1, max_length=2)]


class _Classifying(_Object):
    top_k: _Count = None
    function_to_apply: Literal["sigmoid", "softmax", "none"] | None = Field(
        None, description='"sigmoid", "softmax" or "none"'
    )
    candidate_labels: str | _List[str] | None = Field(None, description="a list of strings")
    hypothesis_template: str | None = Field(None, description="a string with {} for the label")
    multi_label: _Switch = False


class Predict(_CutBody):
    """TEI's, and what `InferenceClient` posts to classify. Candidate labels take no pairs."""

    inputs: str | _List[str] | _List[_TextOrPair] = Field(
        description='a text "a", a pair ["a", "b"], or a batch of lists: [["a"], ["b"], ["c"]]'
    )
    raw_scores: _Switch = False
    parameters: _Classifying = Field(_Classifying.model_validate({}), description="an object")

    @property
    def is_zero_shot(self) -> bool:
        return self.parameters.candidate_labels is not None

    @property
    def is_batch(self) -> bool:
        if isinstance(inputs := self.inputs, str):
            return False
        return self.is_zero_shot or not inputs or isinstance(inputs[0], list)

    @property
    def activation(self) -> str | None:
        return "none" if self.raw_scores else self.parameters.function_to_apply

    def sources(self) -> list[Source]:
        each: Any = self.inputs if self.is_batch else [self.inputs]
        return [(text,) if isinstance(text, str) else tuple(text) for text in each]

    def work(self, sources: list[Source], limits: Limits) -> list[Source]:
        given = self.parameters
        if sources and len(sources[0]) > 2:  # in a batch, the field's type sees to that
            raise RefusalError("validation", self.advice(("inputs",)))
        if not (labels := given.candidate_labels):
            return sources
        labels = labels.split(",") if isinstance(labels, str) else labels
        check_count(len(sources) * len(labels), limits)
        template = given.hypothesis_template or ""
        texts = (text for text in sources if isinstance(text, tuple))
        return [(*text, template, label) for text in texts for label in labels]

    def check(self, lengths: Sequence[int]) -> None:
        if self.raw_scores and self.parameters.function_to_apply not in (None, "none"):
            raise RefusalError("validation", "Send `raw_scores` or `function_to_apply`, not both.")
        if self.is_zero_shot and self.activation:
            advice = "Leave out `raw_scores` and `function_to_apply` with `candidate_labels`."
            raise RefusalError("validation", advice)


class _OfTexts(Body):
    inputs: _Texts

    @property
    def is_batch(self) -> bool:
        return not isinstance(self.inputs, str)

    def sources(self) -> list[Source]:
        return [(text,) for text in (self.inputs if self.is_batch else [str(self.inputs)])]


class _Tagging(_Object):
    aggregation_strategy: Literal["first"] = Field("first", description='"first", or left out')
    ignore_labels: _Strings = []
    stride: None = Field(None, description="left out, since each window overlaps half of the next")


class Tag(_OfTexts):
    """What `InferenceClient.token_classification` posts."""

    parameters: _Tagging = Field(_Tagging.model_validate({}), description="an object")


class Tokenize(_OfTexts):
    add_special_tokens: _Switch = True
    prompt_name: _Name = None


class Decode(Body):
    ids: _List[int] | _List[_List[int]] = Field(description="a list of token ids, or of such lists")
    skip_special_tokens: _Switch = True

    def sources(self) -> list[Source]:
        lists: list[Source] = [ids for ids in self.ids if isinstance(ids, list)]
        return lists or [[number for number in self.ids if isinstance(number, int)]]


class Rerank(_CutBody):
    query: _String
    texts: _Strings
    raw_scores: _Switch = False
    return_text: _Switch = False
    top_n: _Count = None

    def sources(self) -> list[Source]:
        return [(self.query, text) for text in self.texts]


class _Document(BaseModel, strict=True, extra="allow"):
    """Its other fields are the caller's own data, which comes back with it."""

    text: str


class RerankDocuments(_CutBody):
    """What the clients of Cohere's first version and of Jina post."""

    query: _String
    documents: _List[str | _Document] = Field(
        description="a list of strings, or of objects with `text`"
    )
    top_n: _Count = None
    return_documents: _Switch = True
    max_tokens_per_doc: _Count = None
    priority: int = Field(0, description="a whole number")  # it asks for no other answer

    def sources(self) -> list[Source]:
        texts = (given if isinstance(given, str) else given.text for given in self.documents)
        return [(self.query, text) for text in texts]

    def check(self, lengths: Sequence[int]) -> None:
        if self.max_tokens_per_doc and self.max_tokens_per_doc < max(lengths):
            raise RefusalError(
                "validation",
                f"`max_tokens_per_doc` must be at least {max(lengths)} for these documents, or "
                "left out: they are cut only at the model's own length.",
            )


class RerankDocumentsV2(RerankDocuments):
    return_documents: _Switch = False


_Inputs = Annotated[
    str | _List[str | _List[int]] | _List[int],
    Field(description="a string, a list of token ids, or a list of either"),
]


class _OfInputs(_CutBody):
    inputs: _Inputs
    prompt_name: _Name = None

    @property
    def is_batch(self) -> bool:
        inputs = self.inputs
        return not isinstance(inputs, str) and not (inputs and isinstance(inputs[0], int))

    def sources(self) -> list[Source]:
        each: Any = self.inputs if self.is_batch else [self.inputs]
        return [(given,) if isinstance(given, str) else given for given in each]


class EmbedAll(_OfInputs):
    every_token = True

    def check(self, lengths: Sequence[int]) -> None:
        if sum(lengths) > UNPOOLED_TOKENS:
            raise RefusalError(
                "batch_size",
                f"The texts have {sum(lengths)} tokens, and each would get a vector. Send at most "
                f"{UNPOOLED_TOKENS} at a time.",
            )


class Embed(_OfInputs):
    normalize: bool | None = Field(None, description="true or false")  # by default, as saved
    dimensions: _Count = None
    encoding_format: str = Field("float", pattern="^float$", description='"float" on this route')


class OpenAIEmbed(Embed):
    inputs: _Inputs = Field(alias="input")
    encoding_format: Literal["float", "base64"] = Field("float", description='"float" or "base64"')


class _Sentences(_Object):
    source_sentence: _String
    sentences: _Strings


class _Comparing(Cutting):
    prompt_name: _Name = None


class Similarity(Body):
    inputs: _Sentences = Field(description="an object with `source_sentence` and `sentences`")
    parameters: _Comparing = Field(_Comparing.model_validate({}), description="an object")

    @property
    def options(self) -> Cutting:
        return self.parameters

    def sources(self) -> list[Source]:
        others = self.inputs.sentences
        return [(text,) for text in (self.inputs.source_sentence, *others) if others]
