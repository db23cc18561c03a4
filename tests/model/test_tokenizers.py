"""Whole jobs on the kinds of tokenizer and chat template that models come with."""

import json
from datetime import date
from types import SimpleNamespace

import pytest
from tokenizers import Tokenizer, decoders, models, normalizers

from batchgen.job.spec import ModelSpec
from batchgen.model import language_model
from batchgen.model.language_model import find_model
from tests.engine.models.running import edit_config
from tests.support.models import CHATML, CONTROLS, write_model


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
