"""Embeddings and entities on real models, against sentence-transformers and transformers."""

import openai
import pytest
import torch
from peft import LoraConfig
from sentence_transformers import SentenceTransformer
from sentence_transformers.sentence_transformer.modules import Dense, Pooling
from transformers import AutoTokenizer, pipeline

from harness.checkpoints import write_adapter
from harness.expected import TOLERANCE
from harness.server import serve

EMBEDDER = "sentence-transformers/all-MiniLM-L6-v2"
TAGGER = "dslim/bert-base-NER"
TEXTS = [
    "Ada Lovelace wrote to Charles Babbage from London.",
    "Über 🦀 café: Zürich Insurance hired Nakamura",
    "no",
]


@pytest.fixture(scope="module")
def embedder():
    with serve(EMBEDDER, "--dtype", "float32", "--default-adapter-source", "local") as server:
        yield server


@pytest.fixture(scope="module")
def client(embedder):
    with openai.OpenAI(base_url=f"{embedder.url}/v1", api_key="EMPTY", max_retries=0) as client:
        yield client


def expected_embeddings(adapter=None, texts=TEXTS):
    model = SentenceTransformer(EMBEDDER, device="cpu")
    if adapter:
        model.load_adapter(adapter)
    return [pytest.approx(each, abs=1e-4) for each in model.encode(texts).tolist()]


def test_every_route_and_encoding_gives_sentence_transformers_embeddings(embedder, client):
    expected = expected_embeddings()
    assert [embedder.post("/embed", {"inputs": text}).json()["embeddings"] for text in TEXTS] == expected
    tokens = AutoTokenizer.from_pretrained(EMBEDDER)(TEXTS)["input_ids"]
    for inputs in (TEXTS, tokens):
        reply = client.embeddings.create(model=EMBEDDER, input=inputs)  # The package asks for base64.
        assert [item.embedding for item in reply.data] == expected
        assert (reply.model, reply.usage.total_tokens) == (EMBEDDER, sum(map(len, tokens)))
    plain = embedder.post("/v1/embeddings", {"model": "", "input": TEXTS[0]}).json()
    assert (
        plain["data"]
        == plain["embeddings"]
        == [{"object": "embedding", "index": 0, "embedding": expected[0]}]
    )
    assert embedder.get("/startup").status_code == 200


def test_a_long_text_is_cut_at_the_models_max_seq_length(client):
    """That is 256 tokens, though the model has 512 positions."""
    texts = ["The cat sat on the mat. " * 37 + "Markets fell as rates rose. " * count for count in (33, 900)]
    reply = client.embeddings.create(model=EMBEDDER, input=texts)
    assert [item.embedding for item in reply.data] == expected_embeddings(texts=texts)
    assert reply.usage.total_tokens == 2 * 256


def test_an_adapter_changes_its_own_embeddings(embedder, client, tmp_path):
    adapter = str(write_adapter(tmp_path, EMBEDDER, target_modules=["query", "value"]))
    expected = expected_embeddings(adapter)
    reply = client.embeddings.create(model=adapter, input=TEXTS)
    assert (reply.model, [item.embedding for item in reply.data]) == (adapter, expected)
    adapted = embedder.post("/embed", {"inputs": TEXTS[0], "parameters": {"adapter_id": adapter}})
    assert adapted.json()["embeddings"] == expected[0]
    assert embedder.post("/embed", {"inputs": TEXTS[0]}).json()["embeddings"] != expected[0]


def test_an_adapter_saved_by_sentence_transformers_brings_its_modules_and_prompt(client, tmp_path):
    modules = [SentenceTransformer(EMBEDDER)[0], Pooling(384, "max", include_prompt=False), Dense(384, 16)]
    model = SentenceTransformer(modules=modules, prompts={"query": "Find: "}, default_prompt_name="query")
    model.max_seq_length = 9
    model.add_adapter(LoraConfig(target_modules=["query"], init_lora_weights=False))
    model.save(str(tmp_path), create_model_card=False)
    expected = SentenceTransformer(str(tmp_path), device="cpu").encode(TEXTS).tolist()
    reply = client.embeddings.create(model=str(tmp_path), input=TEXTS)
    assert [item.embedding for item in reply.data] == [pytest.approx(each, abs=1e-4) for each in expected]


def test_model_names_an_adapter_unless_it_stands_for_the_base(embedder, tmp_path):
    def answered_by(**fields):
        return embedder.post("/v1/embeddings", {"input": "a"} | fields).json().get("model")

    adapter = str(write_adapter(tmp_path, EMBEDDER, target_modules=["query"]))
    assert answered_by(model="text-embedding-ada-002", adapter_source="hub") == EMBEDDER
    assert answered_by(model="all-MiniLM-L6-v2") == EMBEDDER
    assert answered_by(model=adapter, parameters={}) == adapter
    assert answered_by(model="any/thing", parameters={"adapter_id": adapter}) == adapter
    assert answered_by(model="", adapter_id=adapter, parameters={}) == adapter
    assert answered_by(model=adapter, adapter_id="") == adapter
    assert answered_by(model="a-missing-folder") is None


@pytest.mark.parametrize(
    ("path", "body", "status", "words"),
    [
        ("/v1/embeddings", {"model": "", "input": [5] * 600}, 400, "512"),
        ("/v1/embeddings", {"model": "", "input": []}, 400, "`input` must have from 1 to 2048"),
        ("/v1/embeddings", {"model": "", "input": "a", "dimensions": 385}, 400, "384"),
        ("/generate", {"inputs": "a"}, 424, "/embed"),
    ],
)
def test_refusals_give_the_way_out(embedder, path, body, status, words):
    response = embedder.post(path, body)
    assert response.status_code == status and words in response.text


def test_entities_are_those_of_transformers_pipeline():
    tagger = pipeline("token-classification", TAGGER, aggregation_strategy="simple", dtype=torch.float32)
    expected = [
        [
            found
            | {
                "score": pytest.approx(found["score"], abs=TOLERANCE),
                "word": text[found["start"] : found["end"]].lower(),
            }
            for found in tagger(text)
        ]
        for text in TEXTS
    ]
    assert [entity["word"] for entity in expected[0]] == ["ada lovelace", "charles babbage", "london"]
    with serve(TAGGER, "--dtype", "float32") as server:
        assert server.post("/classify_batch", {"inputs": TEXTS}).json() == expected
        response = server.post("/classify", {"inputs": TEXTS[0], "parameters": None})
        assert response.json() == expected[0] and "x-inference-time" in response.headers
