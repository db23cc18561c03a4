"""What each option of a request does."""

import json

import pytest

from batchgen.job.sections import ModelSpec
from batchgen.model.language_model import find_model
from tests.integrations.openai_batch.batches import Batch, request, schema_format
from tests.support.jobs import ROOT, obj
from tests.support.models import CHATML, write_model

SAID = schema_format(obj(said={"type": "string"}))


def all_texts(result):
    return [choice.message.content for choice in result.choices]


def test_each_request_has_its_own_format(batch):
    wanted = '{"said": "é 😀"}'
    summary = batch.write(
        request("schema", wanted, response_format=SAID),
        request("other schema", wanted, response_format=schema_format(obj(n={"const": 1}))),
        request("object", '{"a": [1, {"b": null}]}', response_format={"type": "json_object"}),
        request("text", "not\u2028JSON\n", response_format={"type": "text"}),
        request("none", wanted),
        request("choice", "green", guided_choice=["red", "green"]),
        request("regex", "12345", structured_outputs={"regex": r"\d{3}", "json_object": False}),
        request("json as text", "true", guided_json='{"type": "boolean"}'),
    ).run()
    assert batch.texts() == [
        *(wanted, '{"n": 1}', '{"a": [1, {"b": null}]}', "not\u2028JSON\n", wanted, "green", "123", "true")
    ]
    assert {result.choices[0].finish_reason for result in batch.results()} == {"stop"}
    assert (summary.rows, summary.ok, summary.truncated, summary.exit_code) == (8, 7, 1, 0)


def test_messages_reach_the_model_as_written(batch):
    messages = [
        {"role": "developer", "content": "Be brief."},
        {"role": "user", "name": "a", "content": [{"type": "text", "text": t} for t in ("one", "two")]},
        {"role": "assistant", "content": "three", "refusal": None, "tool_calls": None},
        {"role": "user", "content": "{{ four }}"},
    ]
    batch.write(request("a", messages=messages, response_format=SAID)).run(reply=lambda _: '{"said": ""}')
    turns = ["system\nBe brief.", "user\none\ntwo", "assistant\nthree", "user\n{{ four }}"]
    assert list(batch.engine.prompts) == [
        "".join(f"<|im_start|>{turn}<|im_end|>\n" for turn in turns) + "<|im_start|>assistant\n"
    ]


def test_a_schema_is_described_on_request(batch):
    described = schema_format(obj(ok={"type": "boolean", "description": "Whether it is a pub"}))
    own = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "b"}]
    batch.write(
        request("a", "a", response_format=described),
        request("b", messages=own, response_format=described),
        request("c", "c"),
    ).run(describe_schemas=True)
    prompts = {prompt.rpartition("user\n")[2][0]: prompt for prompt in batch.engine.prompts}
    assert [prompts[name].count("Whether it is a pub") for name in "abc"] == [1, 1, 0]
    assert [prompts[name].count("<|im_start|>system") for name in "abc"] == [1, 1, 0]
    assert "system\nBe brief.\n\n" in prompts["b"]


def test_a_budget_ends_text_and_closes_json(batch):
    summary = batch.write(
        request("old name", "ZZZZZZZZ", max_tokens=3),
        request("both names", "ZZZZZZZZ", max_tokens=3, max_completion_tokens=5.0),
        request("json", json.dumps({"said": "Z" * 50}), max_tokens=20, response_format=SAID),
        request("no budget", "Z" * 600),
    ).run()
    three, five, closed, long = batch.texts()
    assert (three, five, long) == ("ZZZ", "ZZZZZ", "Z" * 600)
    assert set(json.loads(closed)["said"]) == {"Z"}
    assert [result.choices[0].finish_reason for result in batch.results()] == [*["length"] * 3, "stop"]
    assert (summary.truncated, summary.error_rate, summary.exit_code) == (3, 1 / 4, 3)


@pytest.mark.parametrize(
    ("text", "stop", "expected"),
    [
        ("the quick brown fox", "ck br", "the qui"),  # it starts and ends inside tokens
        ("one\n\ntwo END", ["END", "\n\n"], "one"),
        ("the heron", ["ron", "hero"], "the "),
        ("aé😀b", ["😀"], "aé"),
        ("END", "END", ""),
        ("no such EN", ["END", "", "<|im_end|>"], "no such EN"),
    ],
)
def test_stop(batch, text, stop, expected):
    batch.write(request("a", text, stop=stop), request("b", text)).run()
    assert batch.texts() == [expected, text]
    assert batch.results()[0].choices[0].finish_reason == "stop"


def test_stop_saves_the_rest_of_the_work_and_counts_on_the_last_token(batch):
    batch.write(
        request("a", "ZZ." + "Z" * 99, stop="."),
        request("b", "ZZ.Z", stop=".", max_tokens=3),
        request("c", "ZZ.Z", stop=".", max_tokens=2),
    ).run()
    endings = [(each.choices[0].finish_reason, each.usage.completion_tokens) for each in batch.results()]
    assert endings == [("stop", 3), ("stop", 3), ("length", 2)]


def test_sampling_is_on_by_default_and_follows_the_seed_or_else_the_id(batch):
    def sampled(name, **options):
        return request(name, **{"temperature": None, "max_tokens": 12} | options)

    requests = [
        *(sampled("a"), sampled("b")),
        *(sampled("c", seed=1), sampled("d", seed=1, n=3), sampled("e", seed=2)),
        *(sampled("f", temperature=0, n=2), sampled("g", top_p=0), sampled("h", top_k=1)),
    ]
    batch.write(*requests).run(reply=None)
    a, b, c, d, e, f, g, h = first = [all_texts(result) for result in batch.results()]
    assert len({*a, *b, *d, *e, *f}) == 7
    assert c == d[:1]
    assert f == g + h

    batch.write(*reversed(requests)).run(reply=None, fresh=True)
    assert [all_texts(result) for result in batch.results()] == first[::-1]

    batch.write(*requests).run("temperature=0", reply=None)
    assert batch.texts() == f[:1] * 8


def test_usage_is_the_same_for_new_repeated_and_stored_answers(batch):
    model = find_model(ModelSpec(name=batch.model), ROOT)
    (prompt,) = model.tokenizer.encode(["<|im_start|>user\nZZZZ<|im_end|>\n<|im_start|>assistant\n"])
    one = {"prompt_tokens": len(prompt), "completion_tokens": 5, "total_tokens": len(prompt) + 5}

    batch.write(request("a", "ZZZZ"), request("b", "ZZZZ")).run()
    assert [line["response"]["body"]["usage"] for line in batch.lines()] == [one, one]

    assert batch.write(request("c", "ZZZZ"), request("d", "ZZZZ", n=3)).run().generated == 0
    three = one | {"completion_tokens": 15, "total_tokens": len(prompt) + 15}
    assert [line["response"]["body"]["usage"] for line in batch.lines()] == [one, three]
    assert [choice.index for choice in batch.results()[1].choices] == [0, 1, 2]


def test_options_that_change_nothing_are_accepted(batch):
    harmless = {
        **{"frequency_penalty": 0.0, "presence_penalty": 0, "logit_bias": {}, "logprobs": False, "n": 1},
        **{"stream": False, "tools": [], "tool_choice": "none", "stop": None, "max_tokens": None, "top_p": 1},
        **{"user": "u", "metadata": {"k": "v"}, "store": True, "service_tier": "auto", "top_k": -1},
        **{"repetition_penalty": 1.0, "chat_template_kwargs": {"enable_thinking": False}, "audio": None},
    }
    summary = batch.write(
        request("plain"),
        request("spelled out", **harmless),
        request("azure") | {"url": "/chat/completions?api-version=1", "method": "post", "note": "mine"},
        {"custom_id": 7, "body": request("")["body"]},
        request("one-line JSON", '{"said": ""}', response_format=SAID, stop="\n\n"),
    ).run()
    assert batch.texts() == [*["hello"] * 4, '{"said": ""}']
    assert (summary.generated, batch.lines()[3]["custom_id"]) == (2, 7)


def test_vllms_own_options(batch):
    grammar = 'start: "yes" | "no"'
    spelled_out = {"add_special_tokens": False, "bad_words": [], "spaces_between_special_tokens": True}
    spaced = {"grammar": grammar, "disable_any_whitespace": True, "disable_additional_properties": False}
    batch.write(
        request("a", "no", guided_grammar=grammar, session_id="s", **spelled_out),
        request("b", "yes", structured_outputs=spaced),
        request("c", "one. two", stop=".", include_stop_str_in_output=True),
        request("d", "one. two", stop="."),
    ).run()
    assert batch.texts() == ["no", "yes", "one.", "one"]


IMAGE = [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": "data:,"}}]}]
BAD = [
    ('{"custom_id": "cut", "body": {', "invalid_json_line", None, "not valid JSON"),
    ("[1, 2]", "invalid_json_line", None, "not a JSON object"),
    ("[" * 100_000, "invalid_json_line", None, "nested too deeply"),
    (request(None), "missing_required_parameter", "custom_id", "custom_id"),
    (request("first"), "duplicate_custom_id", "custom_id", "Line 1 has the same"),
    (request("a") | {"url": "/v1/embeddings"}, "invalid_url", "url", "/v1/embeddings"),
    (request("b") | {"method": "GET"}, "invalid_method", "method", "POST"),
    (request("c") | {"body": "text"}, "missing_required_parameter", "body", "object"),
    (request("\ud800", **{"\ud800": 1}), "unknown_parameter", "\ud800", "Unknown option"),
]
BAD_BODIES = [
    ({"messages": None}, "missing_required_parameter", "messages", "missing"),
    ({"messages": []}, "invalid_value", "messages", "at least one"),
    ({"messages": IMAGE}, "invalid_value", "messages", "other than text"),
    ({"messages": [{"role": "tool", "content": "1"}]}, "invalid_value", "messages", "role `tool`"),
    ({"text": "Z" * 3000}, "context_length_exceeded", "messages", "a context of 2,048"),
    ({"tools": [{"type": "function"}]}, "unsupported_parameter", "tools", "not supported"),
    ({"logprobs": True}, "unsupported_parameter", "logprobs", "set it to false"),
    ({"frequency_penalty": 0.5}, "unsupported_parameter", "frequency_penalty", "set it to 0"),
    ({"temprature": 1}, "unknown_parameter", "temprature", "Did you mean `temperature`"),
    ({"temperature": -1}, "invalid_value", "temperature", "greater than or equal to 0"),
    ({"temperature": float("nan")}, "invalid_value", "temperature", "finite"),
    ({"max_tokens": 0}, "invalid_value", "max_tokens", "greater than 0"),
    ({"n": 10**9}, "invalid_value", "n", "128"),
    ({"stop": [1]}, "invalid_value", "stop", "string"),
    ({"stop": "}", "response_format": SAID}, "unsupported_parameter", "stop", "format"),
    ({"max_tokens": 2, "response_format": SAID}, "invalid_value", "max_tokens", "shortest answer"),
    ({"response_format": {"type": "xml"}}, "invalid_value", "response_format", "json_schema"),
    ({"response_format": {"type": "json_schema"}}, "invalid_value", "response_format", "json_schema.schema"),
    ({"response_format": schema_format({"type": "text"})}, "invalid_value", "response_format", "text"),
    ({"response_format": schema_format({"$ref": "a.json"})}, "invalid_value", "response_format", "a.json"),
    ({"response_format": SAID, "guided_regex": "a"}, "invalid_value", "guided_regex", "excludes"),
    ({"guided_json": "module:Name"}, "invalid_value", "guided_json", "JSON Schema"),
    ({"guided_grammar": "secret.lark"}, "invalid_value", "response_format", "grammar"),
    ({"bad_words": ["a"]}, "unsupported_parameter", "bad_words", "set it to []"),
    ({"guided_regex": "("}, "invalid_value", "response_format", "regular expression"),
]


def test_a_bad_line_is_that_lines_error(batch):
    cases = BAD + [(request(f"body {n}", **body), *rest) for n, (body, *rest) in enumerate(BAD_BODIES)]
    summary = batch.write(request("first", "1"), "", *(case[0] for case in cases), request("last", "2")).run()

    first, *errors, last = batch.results()
    assert (all_texts(first), all_texts(last)) == (["1"], ["2"])
    for number, (error, (_, code, param, words)) in enumerate(zip(errors, cases, strict=True), 3):
        assert (error.line, error.code, error.param) == (number, code, param)
        assert words in error.message
    ids = [case[0]["custom_id"] if isinstance(case[0], dict) else None for case in cases]
    assert [line["custom_id"] for line in batch.lines()] == ["first", *ids, "last"]
    assert len({line["id"] for line in batch.lines()}) == summary.rows == len(cases) + 2
    assert (summary.errors, summary.exit_code) == (len(cases), 3)


def test_a_conversation_that_the_chat_template_refuses(tmp_path):
    strict = "{% if messages[-1].role != 'user' %}{{ raise_exception('end with the user') }}{% endif %}"
    batch = Batch(tmp_path, write_model(tmp_path / "model", chat_template=strict + CHATML))
    batch.write(request("a", messages=[{"role": "assistant", "content": "hi"}]), request("b")).run()
    refused, answered = batch.results()
    assert "end with the user" in refused.message
    assert all_texts(answered) == ["hello"]


def test_a_request_that_the_engine_cannot_hold_is_tried_again_by_the_next_run(batch):
    batch.write(request("a", "Z" * 1000, max_tokens=2), request("b", max_tokens=2))
    batch.run("engine.kv_cache=64KiB", reply=None)
    assert [line["response"]["status_code"] for line in batch.lines()] == [500, 200]
    assert "KV cache" in batch.results()[0].message
    assert batch.run(reply=None).generated == 1
    assert [line["response"]["status_code"] for line in batch.lines()] == [200, 200]


def test_a_last_turn_of_the_assistant_is_continued_only_when_asked(batch):
    begun = [{"role": "user", "content": "Capital?"}, {"role": "assistant", "content": "It is"}]
    asked = {"continue_final_message": True, "add_generation_prompt": False}
    summary = batch.write(
        request("new turn", messages=begun, max_tokens=1),
        request("continued", messages=begun, max_tokens=1, **asked),
        request("the user's", **asked),
        request("both", messages=begun, **asked | {"add_generation_prompt": True}),
        request("ShareGPT", messages=[{"from": "human", "value": "Capital?"}]),
    ).run(reply=None)
    new, continued, *refused = batch.results()
    assert summary.generated == 2 and new.usage.prompt_tokens > continued.usage.prompt_tokens
    assert [each.param for each in refused] == ["continue_final_message", "add_generation_prompt", "messages"]
