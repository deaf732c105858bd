"""One decoder serves every task, with the head that each request's adapter brings."""

import asyncio
import base64
import json
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from peft import LoraConfig
from sentence_transformers import CrossEncoder, SentenceTransformer
from sentence_transformers.cross_encoder.modules import LogitScore
from sentence_transformers.sentence_transformer.modules import Dense, Normalize, Pooling, Transformer
from tokenizers import processors

from harness.checkpoints import byte_tokenizer, load_model, write_adapter, write_model
from harness.heads import MedusaHeads, last_hidden_states, write_task_adapter
from harness.replies import metric
from harness.server import serve
from lorax import AsyncClient, Client, errors

TEXTS = ["The parcel came late, and its box was torn open.", "Thanks!", "Über 🦀 café"]
CHAT = [{"role": "user", "content": "Is it late?"}, {"role": "assistant", "content": "Yes."}]
LABELS = ["billing", "delivery", "other"]
PROMPTS = {"query": "Find this", "document": "A passage"}
SCORE_TEMPLATE = (
    '{% set task = messages | selectattr("role", "eq", "system") | map(attribute="content") | first '
    '| default("Judge it") %}{{ task }}\n'
    'Query: {{ messages | selectattr("role", "eq", "query") | map(attribute="content") | first }}\n'
    'Document: {{ messages | selectattr("role", "eq", "document") | map(attribute="content") | first }}'
    "</s>Answer:\n\n"
)
LENGTH = {"max_new_tokens": 40, "ignore_eos_token": True, "details": True}


def close(expected):
    return pytest.approx(np.asarray(expected), abs=1e-4)


def with_lora(model, folder):
    model.add_adapter(LoraConfig(r=4, target_modules=["q_proj", "up_proj"], init_lora_weights=False))
    model.save(str(folder), create_model_card=False)
    return type(model)(str(folder), device="cpu")


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    root = tmp_path_factory.mktemp("tasks")
    model, tokenizer = write_model(root / "model", "qwen3"), byte_tokenizer()
    # A text to pool ends in EOS then, and a prompt to continue must not.
    tokenizer.backend_tokenizer.post_processor = processors.TemplateProcessing(
        "<s> $A </s>", "<s> $A </s> $B </s>", [("<s>", 0), ("</s>", 2)]
    )
    tokenizer.save_pretrained(model)
    tasks = {
        "topics": ("classify", 3),
        "reward": ("classify", 1),
        "tags": ("token_classify", 3),
        "plain": ("embed", 2),
    }
    adapters = {name: write_task_adapter(root / name, model, *task) for name, task in tasks.items()}
    (root / "topics/config.json").write_text(json.dumps({"id2label": dict(enumerate(LABELS))}))
    (root / "tags/config.json").write_text(json.dumps({"id2label": {0: "O", 1: "B-X", 2: "I-X"}}))

    base, prompt = load_model(model), tokenizer.encode(TEXTS[1])[:-1]
    tokens = base.generate(torch.tensor([prompt]), max_new_tokens=40, eos_token_id=-1)[0].tolist()
    heads = {
        v: MedusaHeads(base.lm_head, v, 2 * v).learn(last_hidden_states(base, tokens), tokens) for v in (1, 2)
    }
    heads[1].save(root / "default")
    heads[2].save(root / "medusa")
    write_adapter(root / "chat", model, spread=0.01)
    heads[2].save(write_adapter(root / "both", model, spread=0.01))
    return SimpleNamespace(
        root=root, model=model, tokenizer=tokenizer, greedy=tokens[len(prompt) :], **adapters
    )


@pytest.fixture(scope="module")
def server(files):
    flags = ["--adapter-id", "default", "--adapter-source", "local", "--max-step-tokens", 32]
    with serve(files.model, *flags, "--max-total-tokens", 200, cwd=files.root) as server:
        yield server


@pytest.fixture
def client(server):
    return Client(server.url)


def test_requests_of_every_task_at_once_agree_with_peft(files, client):
    calls = [
        lambda: client.classify_texts(TEXTS, adapter_id="topics"),
        lambda: client.pool(TEXTS, adapter_id="tags", use_activation=False),
        lambda: client.embed_batch(TEXTS, adapter_id="plain"),
        lambda: client.pool(TEXTS, adapter_id="plain", task="token_embed"),
        lambda: client.generate(TEXTS[1], **LENGTH),
    ]
    with ThreadPoolExecutor(len(calls)) as pool:
        classes, tags, vectors, states, generated = pool.map(lambda call: call(), calls)
    assert [token.id for token in generated.details.tokens] == files.greedy
    for index, tokens in enumerate(files.tokenizer(TEXTS)["input_ids"]):
        probabilities = files.topics.expected(tokens).softmax(-1)
        assert (classes[index].label, classes[index].probs) == (
            LABELS[probabilities.argmax()],
            close(probabilities),
        )
        assert np.array(tags[index]) == close(files.tags.expected(tokens))
        assert np.array(states[index]) == close(files.plain.expected(tokens))
        assert vectors[index].embeddings == close(states[index][-1])


def test_a_reward_adapter_scores_a_chat_and_a_pair(files, server, client):
    tokens = files.tokenizer.apply_chat_template(CHAT)["input_ids"]
    reply = server.post("/classify", {"model": "reward", "messages": CHAT, "use_activation": False}).json()
    logit = close(files.reward.expected(tokens))
    assert reply["data"] == [{"index": 0, "label": "LABEL_0", "probs": logit, "num_classes": 1}]
    assert (reply["model"], reply["usage"]["prompt_tokens"]) == ("reward", len(tokens))
    packed = server.post(
        "/pooling", {"model": "reward", "messages": CHAT, "encoding_format": "base64"}
    ).json()
    assert np.frombuffer(base64.b64decode(packed["data"][0]["data"]), "<f4") == close(
        files.reward.expected(tokens).sigmoid()
    )
    expected = files.reward.expected(files.tokenizer.encode(*TEXTS[:2])).sigmoid()
    assert asyncio.run(AsyncClient(server.url).score(*TEXTS[:2], adapter_id="reward")) == close(expected)
    assert client.predict(*TEXTS[:2], adapter_id="reward")[0].score == close(expected[0])


def test_a_classifier_reads_the_last_token_that_is_no_padding_and_reuses_prefixes(files, server):
    def logits(tokens, **fields):
        body = {"model": "topics", "input": tokens, "use_activation": False} | fields
        return server.post("/classify", body).json()["data"][0]["probs"]

    tokens = list(range(3, 70))
    first, hits = logits(tokens), metric(server, "graft_prefix_cache_hit_tokens")
    assert logits(tokens + [1] * 20) == logits(tokens, cache_salt="apart") == first
    assert first == close(files.topics.expected(tokens + [1] * 20))
    assert metric(server, "graft_prefix_cache_hit_tokens") == hits + 64


def test_a_long_text_is_refused_unless_truncation_is_asked_for(files, server):
    body = {"model": "topics", "input": "x" * 150 + TEXTS[0] * 3, "use_activation": False}
    assert server.post("/classify", body).json()["error"]["code"] == "context_length_exceeded"
    tokens = files.tokenizer.encode(body["input"])
    for fields, kept in (
        ({"truncate": True}, [*tokens[:198], 2]),
        ({"truncate_prompt_tokens": 9, "truncation_side": "left"}, [0, *tokens[-8:]]),
    ):
        assert server.post("/classify", body | fields).json()["data"][0]["probs"] == close(
            files.topics.expected(kept)
        )


def test_a_token_classifier_adapter_finds_entities(files, client):
    best = files.tags.expected(files.tokenizer.encode(TEXTS[0]))[1:-1].argmax(-1).tolist()
    entities = client.classify(TEXTS[0], adapter_id="tags").entities
    covered = {at for entity in entities for at in range(entity["start"], entity["end"])}
    assert covered == {at for at, label in enumerate(best) if label} != set()


def test_an_embedder_saved_by_sentence_transformers_has_its_template_prompts_and_dimensions(files, client):
    modules = [
        Transformer(str(files.model), max_seq_length=60),
        Pooling(72, "lasttoken"),
        Dense(72, 24),
        Normalize(),
    ]
    model = with_lora(
        SentenceTransformer(modules=modules, prompts=PROMPTS, device="cpu"), files.root / "search"
    )

    def embed(**options):
        return np.array(
            [each.embeddings for each in client.embed_batch(TEXTS, adapter_id="search", **options)]
        )

    assert embed() == close(model.encode(TEXTS))
    assert embed(prompt_name="query") == close(model.encode_query(TEXTS))
    assert embed(instruction="Sort") == close(model.encode(TEXTS, prompt="Sort"))
    assert embed(dimensions=7) == close(model.encode(TEXTS, truncate_dim=7, normalize_embeddings=True))
    similarities = model.similarity(model.encode_query(TEXTS[:1]), model.encode_document(TEXTS))[0]
    assert client.score(TEXTS[0], TEXTS, adapter_id="search") == close(similarities)
    with pytest.raises(errors.ValidationError, match="document, query"):
        embed(prompt_name="passage")


def test_a_reranker_in_the_form_of_qwen3s_scores_through_its_template(files, client):
    body = Transformer(str(files.model), transformer_task="text-generation", max_seq_length=70)
    body.processor.chat_template = SCORE_TEMPLATE
    model = with_lora(CrossEncoder(modules=[body, LogitScore(70, 80)], device="cpu"), files.root / "reranker")
    ranked = client.rerank("Was it late?", TEXTS, adapter_id="reranker")
    expected = [(each["corpus_id"], close(each["score"])) for each in model.rank("Was it late?", TEXTS)]
    assert [(each.index, each.relevance_score) for each in ranked] == expected
    scores = client.score(TEXTS[1:], TEXTS[:2], adapter_id="reranker", instruction="Be strict")
    assert scores == close(model.predict(list(zip(TEXTS[1:], TEXTS, strict=False)), prompt="Be strict"))
    with pytest.raises(errors.BadRequestError, match="leaves out a message of the role user"):
        client.classify_texts(TEXTS, adapter_id="reranker")


@pytest.mark.parametrize(
    ("path", "body", "status", "words"),
    [
        (
            "/generate",
            {"inputs": "a", "parameters": {"adapter_id": "topics"}},
            424,
            "'topics' has no head to generate",
        ),
        ("/v1/chat/completions", {"model": "plain", "messages": CHAT}, 400, "can embed texts with /embed"),
        ("/classify", {"model": "chat", "input": "a"}, 400, "'chat' has no head to classify texts"),
        ("/classify", {"model": "topics", "inputs": "a"}, 424, "no head to classify tokens"),
        ("/v1/embeddings", {"model": "tags", "input": "a"}, 400, "no head to embed texts"),
        ("/v2/rerank", {"model": "topics", "query": "a", "documents": ["b"]}, 400, "this one has 3"),
        ("/rerank", {"query": "a", "texts": ["b"]}, 424, "no head to classify texts or embed texts"),
        ("/rerank", {"model": "absent", "query": "a", "documents": ["b"]}, 404, "absent"),
        ("/rerank", {"query": "a", "documents": []}, 400, "`documents` must have from 1 to 2048"),
        ("/v1/rerank", {"query": "a", "documents": ["b"], "topn": 1}, 400, "Is it `top_n`?"),
        ("/rerank", {"query": "a" * 9000, "documents": ["b"] * 2048}, 400, "at most 8192 bytes"),
        ("/score", {"queries": ["a", "b"], "documents": ["c"] * 3}, 400, "one for each of the 3"),
        ("/score", {"text_1": "a", "queries": "a", "text_2": "b"}, 400, "must be null when"),
        ("/predict", {"inputs": ["a", "b", "c"]}, 422, "one or two texts"),
        ("/pooling", {"input": "a", "task": "generate"}, 400, "must be one of embed"),
        ("/pooling", {"model": "topics", "input": "a", "dimensions": 2}, 400, "embeddings only"),
        (
            "/pooling",
            {"model": "plain", "input": ["a" * 150] * 2048, "task": "token_embed"},
            400,
            "at most 16777216",
        ),
        ("/classify", {"model": "tags", "inputs": "a", "truncate": True}, 422, "is read whole"),
    ],
)
def test_refusals_name_the_cause_and_the_way_out(server, path, body, status, words):
    response = server.post(path, body)
    assert (response.status_code, words in response.text) == (status, True), response.text


def test_medusa_heads_save_steps_and_never_change_a_token(files, server):
    def generate(adapter, **fields):
        details = server.generate(TEXTS[1], adapter_id=adapter, **LENGTH | fields)["details"]
        return [(token["id"], token["logprob"]) for token in details["tokens"]], details["skipped_tokens"]

    (by_default, won_by_two), (by_own, won_by_four) = generate(None), generate("medusa")
    assert [token for token, _ in by_default] == files.greedy and by_own == by_default
    assert 20 <= won_by_two <= 26 < won_by_four
    for fields in ({}, {"do_sample": True, "seed": 1, "temperature": 0.2, "repetition_penalty": 1.1}):
        (on_default, won), (on_own, won_too) = generate("chat", **fields), generate("both", **fields)
        assert on_default == on_own != by_default and min(won, won_too) > 0
