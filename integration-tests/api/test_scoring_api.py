"""Whole models that score, against sentence-transformers and transformers."""

import pytest
import torch
from safetensors.torch import save_file
from sentence_transformers import CrossEncoder
from transformers import pipeline

from harness.checkpoints import byte_tokenizer, load_model, write_model
from harness.expected import TOLERANCE
from harness.heads import last_hidden_states
from harness.server import serve

RERANKER = "cross-encoder/ms-marco-MiniLM-L6-v2"
SENTIMENT = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
QUERY = "How many people live in Berlin?"
DOCUMENTS = ["Berlin is known for its museums.", "Berlin has 3.7 million inhabitants.", "Über 🦀 café"]


def close(expected):
    return pytest.approx(expected, abs=TOLERANCE)


def test_a_cross_encoder_on_every_route_that_scores():
    model = CrossEncoder(RERANKER, device="cpu")
    logits = model.predict([(QUERY, each) for each in DOCUMENTS]).tolist()
    order = [1, 0, 2]
    with serve(RERANKER, "--dtype", "float32") as server:
        assert server.get("/info").json()["tasks"] == ["classify"]
        # This model's config turns the sigmoid off, which TEI's form applies all the same.
        body = {
            "model": RERANKER,
            "query": QUERY,
            "documents": [DOCUMENTS[0], {"text": DOCUMENTS[1]}],
            "top_n": 1,
        }
        best = {"index": 1, "document": {"text": DOCUMENTS[1]}, "relevance_score": close(logits[1])}
        for path in ("/rerank", "/v1/rerank", "/v2/rerank"):
            assert server.post(path, body).json()["results"] == [best]
        sigmoids = torch.tensor(logits).sigmoid().tolist()
        ranks = server.post("/rerank", {"query": QUERY, "texts": DOCUMENTS}).json()
        assert ranks == [{"index": index, "score": close(sigmoids[index])} for index in order]
        raw = server.post("/predict", {"inputs": [[QUERY, each] for each in DOCUMENTS], "raw_scores": True})
        assert raw.json() == [[{"label": "LABEL_0", "score": close(logit)}] for logit in logits]

        # The longer text loses tokens first, and of two long ones the longer keeps the odd token.
        long, longer = DOCUMENTS[0] * 200, DOCUMENTS[1] * 300
        pairs = [(QUERY, long), (long, QUERY), (long, longer), (longer, long)]
        queries, documents = zip(*pairs, strict=True)
        reply = server.post("/score", {"text_1": queries, "text_2": documents}).json()
        assert [item["score"] for item in reply["data"]] == close(model.predict(pairs).tolist())
        cut = server.post("/v2/rerank", {"query": QUERY, "documents": [long], "max_tokens_per_doc": 7}).json()
        assert cut["results"][0]["relevance_score"] == close(logits[0])


def test_a_sequence_classifier_gives_the_pipelines_labels():
    texts = ["I loved every minute.", "The plot is thin, though the cast is fine."]
    expected = pipeline("text-classification", SENTIMENT, top_k=None, dtype=torch.float32)(texts)
    expected = [[each | {"score": close(each["score"])} for each in labels] for labels in expected]
    with serve(SENTIMENT, "--dtype", "float32") as server:
        assert server.post("/predict", {"inputs": texts[0]}).json() == expected[0]
        assert server.post("/predict", {"inputs": [[text] for text in texts]}).json() == expected
        data = server.post("/classify", {"input": texts}).json()["data"]
    assert [{"label": item["label"], "score": max(item["probs"])} for item in data] == [
        each[0] for each in expected
    ]


def test_embedding_dim_applies_that_dense_layer_to_the_mean_state(tmp_path):
    model, layer = write_model(tmp_path, "qwen2"), torch.nn.Linear(72, 16)
    (model / "2_Dense_16").mkdir()
    save_file(layer.state_dict(prefix="linear."), model / "2_Dense_16/model.safetensors")
    expected = layer(last_hidden_states(load_model(model), byte_tokenizer().encode(QUERY)).mean(0)).tolist()
    with serve(model, "--embedding-dim", 16, "--max-step-tokens", 8) as server:
        assert server.post("/embed", {"inputs": QUERY}).json()["embeddings"] == close(expected)
