"""Whole jobs on the kinds of tokenizer and chat template that models come with."""

import json
from base64 import b64encode
from datetime import date
from types import SimpleNamespace

import pytest
from tokenizers import Tokenizer, decoders, models, normalizers

from batchgen.job.sections import ModelSpec
from batchgen.model import language_model
from batchgen.model.language_model import find_model
from tests.engine.models.running import edit_config
from tests.support.models import CHATML, CONTROLS, tokenizer_json, write_model
from tests.support.scripted import Replier


def test_sentencepiece_with_byte_fallback(project, tmp_path):
    pieces = [*CONTROLS, *(f"<0x{n:02X}>" for n in range(256)), *'▁abcdeht{}":', "▁t", "he", "▁the"]
    merges = [("▁", "t"), ("h", "e"), ("▁t", "he")]
    tokenizer = Tokenizer(models.BPE({x: n for n, x in enumerate(pieces)}, merges, byte_fallback=True))
    tokenizer.add_special_tokens(CONTROLS)
    tokenizer.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    tokenizer.decoder = decoders.Sequence(steps)
    folder = write_model(tmp_path / "model")
    tokenizer.save(str(folder / "tokenizer.json"))
    labels = ["the café", " the 🦆"]
    summary = project.job(model=str(folder), schema=None, choices=labels, temperature=50, samples=12).rows(
        ["é"]
    )
    assert summary.run(None).ok == 12
    assert set(project.column("result")) == set(labels)


@pytest.mark.parametrize("width", [320, 512])
def test_logits_narrower_or_wider_than_the_vocabulary(project, tmp_path, width):
    folder = write_model(tmp_path / "model", vocab_size=width)
    project.job(model=str(folder), system="", chat=False, temperature=2, samples=20).rows(["zq"])
    summary = project.run(None)
    assert summary.ok + summary.truncated == 20


def test_every_end_token_counts(tmp_path):
    folder = write_model(tmp_path)
    (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": [1, 0]}))
    assert find_model(ModelSpec(name=folder), folder).end_tokens == [2, 1, 0]


def test_the_token_that_ends_the_templates_turn_counts_though_no_config_names_it(tmp_path):
    folder = write_model(tmp_path, eos_token_id=0)
    edit_config(folder, "tokenizer_config.json", eos_token="<s>")
    assert find_model(ModelSpec(name=folder), folder).end_tokens == [0, 2]


@pytest.mark.parametrize(
    "template",
    [
        "{% if messages[0].role == 'system' %}{{ raise_exception('no system role') }}{% endif %}" + CHATML,
        CHATML.replace("in messages", "in messages if message.role != 'system'"),
    ],
    ids=["refuses", "drops"],
)
def test_without_a_system_role_the_message_opens_the_first_turn(project, tmp_path, template):
    project.job(model=str(write_model(tmp_path / "model", chat_template=template))).rows(["moss"]).run()
    assert list(project.engine.prompts) == [
        "<|im_start|>user\nAnswer.\n\nmoss<|im_end|>\n<|im_start|>assistant\n"
    ]


def test_a_template_that_prints_the_date_keeps_that_of_the_first_run(project, tmp_path, monkeypatch):
    folder, today = (
        write_model(tmp_path / "model", chat_template="{{ strftime_now('%F') }}" + CHATML),
        [date(2026, 1, 31)],
    )
    monkeypatch.setattr(language_model, "date", SimpleNamespace(today=lambda: today[0]))
    project.job(model=str(folder)).rows(["a"]).run()
    today[0] = date(2026, 2, 1)
    for fresh, printed in ((False, "2026-01-31"), (True, "2026-02-01")):
        project.rows(["a", "b"]).run(fresh=fresh)
        assert {prompt[:10] for prompt in project.engine.prompts} == {printed}


@pytest.mark.parametrize("width", [400, 512])
def test_a_draft_model_may_pad_its_head_otherwise(project, tmp_path, width):
    project.job(model=str(write_model(tmp_path / "model", vocab_size=448))).rows(["moss", "a heron"]).run(
        None
    )
    expected, draft = project.table(), write_model(tmp_path / "draft", vocab_size=width)
    assert project.job(engine={"speculate": str(draft)}).run(None, fresh=True).drafted_tokens
    assert project.table() == expected


def test_html_tags_that_are_added_tokens_can_be_answered(tmp_path):
    folder, tags = write_model(tmp_path, vocab_size=448), ["<table>", "</b>", "<unused0>"]
    definition = json.loads(tokenizer_json())
    known = definition["model"]["vocab"]
    known |= {tag: len(known) + number for number, tag in enumerate(tags)}
    tokenizer = Tokenizer.from_str(json.dumps(definition))
    tokenizer.add_tokens([*tags, "<div>"])  # the last is not in the vocabulary proper
    tokenizer.save(str(folder / "tokenizer.json"))
    model = find_model(ModelSpec(name=folder), folder)
    vocabulary = model.vocabulary
    allowed = vocabulary.tokens_in(vocabulary.allowed(vocabulary.matcher("start: /.+/")))
    assert [known[tag] in allowed for tag in tags] == [True, True, False]
    assert vocabulary.decode([known["<table>"], known["</b>"]]) == b"<table></b>"
    assert model.tokenizer.encode(["<table>"]) == [[known["<table>"]]]


def write_tekken(folder, version):
    controls = ["<unk>", "<s>", "</s>", "[INST]", "[/INST]", "[SYSTEM_PROMPT]", "[/SYSTEM_PROMPT]", "<pad>"]
    sizes = {"num_vocab_tokens": 256, "default_vocab_size": 264, "default_num_special_tokens": 8}
    tekken = {
        "config": {"pattern": r"\S+|\s+", "version": version, **sizes},
        "vocab": [
            {"rank": n, "token_bytes": b64encode(bytes([n])).decode(), "token_str": None} for n in range(256)
        ],
        "special_tokens": [{"rank": n, "token_str": x, "is_control": True} for n, x in enumerate(controls)],
    }
    write_model(folder, model_type="mistral", architectures=["MistralForCausalLM"])
    (folder / "tokenizer.json").unlink()
    (folder / "tokenizer_config.json").unlink()
    (folder / "tekken.json").write_text(json.dumps(tekken))
    return folder


@pytest.mark.parametrize(
    ("version", "prompt"),
    [
        ("v3", "<s>[INST]Answer.\n\nmoss[/INST]"),
        ("v7", "<s>[SYSTEM_PROMPT]Answer.[/SYSTEM_PROMPT][INST]moss[/INST]"),
    ],
)
def test_a_model_with_only_tekken_json_is_asked_in_mistrals_format(project, tmp_path, version, prompt):
    folder = write_tekken(tmp_path / "model", version)
    project.job(model=str(folder)).rows(["moss"]).run(Replier(lambda _: "{}", opener="[/INST]"))
    assert list(project.engine.prompts) == [prompt]
    assert find_model(ModelSpec(name=folder), folder).tokenizer.encode(["<s>[INST]a"]) == [
        [1, 3, 8 + ord("a")]
    ]
