import pytest

from batchgen.errors import JobError
from batchgen.text.yamlfile import read_yaml

TEXT = "model:\n  name: m\nchoices:\n  - a\nprompt: |\n  Prix\xa0: {{ text }}\n  ```\n"
VALUE = {"model": {"name": "m"}, "choices": ["a"], "prompt": "Prix\xa0: {{ text }}\n```\n"}


def load(folder, text):
    (folder / "job.yaml").write_text(text, encoding="utf-8")
    return read_yaml(folder / "job.yaml")


@pytest.mark.parametrize(
    ("text", "line"),
    [
        (f"\n```yaml\n{TEXT}```\n", 5),
        (TEXT.replace("\n  ", "\n\xa0\xa0"), 3),
        (TEXT.replace("\n  ", "\n \xa0").replace("e: ", "e:\xa0").replace("- ", "-\xa0"), 3),
    ],
)
def test_a_file_that_was_pasted_from_a_page(tmp_path, text, line):
    file = load(tmp_path, text)
    assert (file.value, file.line(["choices"])) == (VALUE, line)


def test_a_no_break_space_in_a_prompt_stays(tmp_path):
    assert load(tmp_path, "prompt: |\n  a\n  \xa0b\n").value == {"prompt": "a\n\xa0b\n"}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (f"Here it is:\n```yaml\n{TEXT}```\n", "line 2: .*Markdown code fence"),
        ("model:\n  a: 1\n  \xa0b: 2\n", "line 3: .*no-break space"),
    ],
)
def test_what_cannot_be_put_back_is_named(tmp_path, text, message):
    with pytest.raises(JobError, match=message):
        load(tmp_path, text)
