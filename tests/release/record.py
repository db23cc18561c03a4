"""Records a release in fixtures/COMMIT: its surface, and a state and an output for each kind of job.

It must run on the release's own code, so copy it there:

    git worktree add ../release COMMIT && make -C ../release install
    cp -r tests/release ../release/tests/
    (cd ../release && .venv/bin/python -m tests.release.record [KIND ...])
    cp -r ../release/tests/release/fixtures tests/release/

A state that is already recorded stays, unless its kind is named. Every state belongs to the exact bytes of
fixtures/model, a random model that is therefore written only once.
"""

import json
import shutil
import subprocess
import sys
import tempfile
from contextlib import chdir
from pathlib import Path

import batchgen
from tests.release.kinds import FIXTURES, KINDS, copy_model, lasting_files
from tests.support.models import CHATML, write_model

THINKS = "{% if add_generation_prompt and enable_thinking %}{{ '<think>\n' }}{% endif %}"


def printed(*command, folder):
    return subprocess.check_output(command, cwd=folder, text=True).strip()


def write_json(file, value):
    """Whatever fits takes one line, so that a row or an argument reads at a glance."""

    def text(value, indent):
        line = json.dumps(value, ensure_ascii=False)
        if len(line) <= 160 or not isinstance(value, dict | list):
            return line
        inner = indent + " "
        if isinstance(value, list):
            return "[\n" + ",\n".join(inner + text(each, inner) for each in value) + f"\n{indent}]"
        items = (f"{inner}{json.dumps(key)}: {text(each, inner)}" for key, each in value.items())
        return "{\n" + ",\n".join(items) + f"\n{indent}}}"

    file.parent.mkdir(parents=True, exist_ok=True)
    file.write_text(text(value, "") + "\n", encoding="utf-8")


def record(kind, target):
    with tempfile.TemporaryDirectory() as folder, chdir(folder):
        copy_model()
        generated, output = KINDS[kind]()
        assert generated, f"{kind} generated nothing, so its state would prove nothing"
        shutil.rmtree(target, ignore_errors=True)
        write_json(target / "output.json", output)
        for file in lasting_files("state"):
            (target / "state" / file).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy("state" / file, target / "state" / file)


def main():
    package = Path(batchgen.__file__).parent
    if printed("git", "status", "--porcelain", ".", folder=package):
        sys.exit(f"{package} has changes, so it is not a release.")
    release = FIXTURES / printed("git", "rev-parse", "--short=7", "HEAD", folder=package)
    if not (FIXTURES / "model").exists():
        small = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1}
        heads = {"num_attention_heads": 2, "num_key_value_heads": 1}
        write_model(FIXTURES / "model", chat_template=CHATML + THINKS, **small, **heads)
    surface = printed(sys.executable, "-m", "tests.release.surface", folder=package.parent)
    write_json(release / "surface.json", json.loads(surface))
    for kind in sys.argv[1:] or [kind for kind in KINDS if not (release / kind).exists()]:
        record(kind, release / kind)


if __name__ == "__main__":
    main()
