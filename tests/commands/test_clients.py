"""What other projects' clients send, and the refusal of what the server would not act on."""

import openai
import pytest
import tiktoken
from huggingface_hub import InferenceClient

from tests.commands.serving import embedder, near, serving
from tests.support import save, sentences, tiny_classifier
from tests.warp.cases import TOKENIZER

TEXTS = sentences(100)
BYTES = {bytes([number]): number for number in range(256)}


@pytest.fixture(scope="module")
def sites(tmp_path_factory):
    root = tmp_path_factory.mktemp("models")
    with (
        serving(save(tiny_classifier(), root / "classifier")) as classifier,
        serving(save(tiny_classifier(labels=1), root / "reranker")) as reranker,
        serving(embedder(root, "mean")[1]) as embedding,
    ):
        yield {"classifier": classifier, "reranker": reranker, "embedder": embedding}


@pytest.fixture
def embed(sites, monkeypatch):
    """Posts as LangChain's `OpenAIEmbeddings` does. A vocabulary of bytes stands for OpenAI's."""
    vocabulary = tiktoken.Encoding("bytes", pat_str=".", mergeable_ranks=BYTES, special_tokens={})
    monkeypatch.setattr(tiktoken, "get_encoding", {"cl100k_base": vocabulary}.get)
    client = openai.OpenAI(base_url=f"{sites['embedder'].url}/v1", api_key="none", max_retries=0)

    def post(given, model="text-embedding-ada-002"):
        answer = client.embeddings.create(input=given, model=model, user="someone")
        return [entry.embedding for entry in answer.data]

    return post


def test_a_hundred_texts_as_openais_ids_get_the_vectors_of_the_texts(sites, embed):
    expected = [pytest.approx(row) for row in sites["embedder"].ok("/embed", inputs=TEXTS)]
    assert embed([[*text.encode()] for text in TEXTS]) == expected == embed(TEXTS)


def test_ids_of_an_unknown_vocabulary_are_refused(embed, monkeypatch):
    def refusal(*given):
        with pytest.raises(openai.UnprocessableEntityError, match="ctx_length=False") as caught:
            embed(*given)
        return caught.value.message

    def offline(name):
        raise ConnectionError

    own = TOKENIZER("a film")["input_ids"]
    assert "not clear" in refusal([*b"a film"], "my-model")
    assert "not clear" in refusal([own, own[1:-1]], "my-model")
    assert "not clear" in refusal(own)
    assert all("not in cl100k_base" in refusal([number]) for number in (-1, 256, 10**30))
    monkeypatch.setattr(tiktoken, "get_encoding", offline)
    assert "could not fetch" in refusal([*b"a film"])


def test_documents_are_ranked_for_cohere_and_jina(sites):
    site, texts = sites["reranker"], TEXTS[:40]
    ranks = site.ok("/rerank", query="a", texts=texts, top_n=3)
    bare = [{"index": rank["index"], "relevance_score": rank["score"]} for rank in ranks]
    asked = {"model": "rerank-v3.5", "query": "a", "top_n": 3, "documents": texts}
    assert site.ok("/v2/rerank", **asked, max_tokens_per_doc=4096, priority=0)["results"] == bare
    assert site.ok("/v1/rerank", **asked, return_documents=False)["results"] == bare
    objects = [{"text": text, "id": number} for number, text in enumerate(texts)]
    for given, returned in (texts, [{"text": text} for text in texts]), (objects, objects):
        answer = site.ok("/v1/rerank", **asked | {"documents": given})
        assert answer["results"] == [rank | {"document": returned[rank["index"]]} for rank in bare]
    assert answer["usage"]["total_tokens"] == sum(len(TOKENIZER("a", t).input_ids) for t in texts)


TEXT, RANKING = {"inputs": "a"}, {"query": "a", "documents": ["a fine film"]}
PAIRS = {"source_sentence": "a", "sentences": ["a"]}


@pytest.mark.parametrize(
    ("kind", "path", "body", "named"),
    [
        ("classifier", "/predict", TEXT | {"candidate_labels": ["a"]}, "candidate_labels"),
        ("classifier", "/predict", TEXT | {"parameters": {"stride": 1}}, "stride"),
        ("classifier", "/", TEXT | {"options": {"use_gpu": True}}, "use_gpu"),
        (
            "classifier",
            "/",
            TEXT | {"raw_scores": True, "parameters": {"function_to_apply": "sigmoid"}},
            "raw_scores",
        ),
        ("classifier", "/tokenize", TEXT | {"truncate": True}, "truncate"),
        ("classifier", "/decode", {"ids": [5], "truncate": True}, "truncate"),
        ("embedder", "/embed", TEXT | {"encoding_format": "base64"}, "encoding_format"),
        ("embedder", "/embed_all", TEXT | {"normalize": True}, "normalize"),
        ("embedder", "/similarity", {"inputs": PAIRS, "truncate": False}, "truncate"),
        ("embedder", "/similarity", {"inputs": PAIRS | {"top_n": 1}}, "top_n"),
        ("embedder", "/v1/embeddings", {"input": "a", "input_type": "query"}, "input_type"),
        ("reranker", "/v1/rerank", RANKING | {"rank_fields": ["title"]}, "rank_fields"),
        ("reranker", "/v1/rerank", RANKING | {"documents": [{"image": "a"}]}, "documents"),
        ("reranker", "/v2/rerank", RANKING | {"max_tokens_per_doc": 2}, "max_tokens_per_doc"),
    ],
)
def test_a_field_that_would_be_ignored_is_refused(sites, kind, path, body, named):
    status, said = sites[kind](path, body)
    assert (status, f"`{named}`" in said.get("error", said.get("message"))) == (422, True)


def test_fields_that_ask_for_nothing_are_accepted(sites):
    site = sites["embedder"]
    usual = {"model": "any", "parameters": {}, "other": None, "options": {"wait_for_model": True}}
    expected = site.ok("/embed", **TEXT)
    assert site.ok("/embed", **TEXT, **usual) == expected
    hub = InferenceClient(site.url, token="none")
    assert expected == [near(hub.feature_extraction("a", truncate=True, encoding_format="float"))]
