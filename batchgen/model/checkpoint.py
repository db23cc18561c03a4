"""Finds a model's files, in a folder or on the Hugging Face Hub. Weights are fetched only when asked for."""

import hashlib
import json
import logging
import os
import sys
import time
from collections.abc import Callable, Sequence
from contextlib import nullcontext, suppress
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

from batchgen.errors import BatchgenError, JobError, Unfinished
from batchgen.io.disk import replacing
from batchgen.job.locations import user_cache
from batchgen.job.sections import ModelSpec
from batchgen.model.stamps import Stamps

log = logging.getLogger(__name__)

TOKENIZER_FILES = (
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "chat_template.jinja",
    "chat_template.json",
)
OLDER_TOKENIZER_FILES = ("tokenizer.model", "vocab.json", "merges.txt", "added_tokens.json", "tekken.json")
CODE_FILES = ("*.py",)
ADAPTER_CONFIG, ADAPTER_WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
WEIGHTS_INDEX = "model.safetensors.index.json"
QUANTIZATION_CONFIG = "hf_quant_config.json"  # where ModelOpt says what config.json may not
SMALL_FILES = ("config.json", "generation_config.json", WEIGHTS_INDEX, ADAPTER_CONFIG, *TOKENIZER_FILES)
PICTURE_FILES = ("preprocessor_config.json", "processor_config.json")
_MODEL_FILES = (
    *(*SMALL_FILES, QUANTIZATION_CONFIG, *OLDER_TOKENIZER_FILES, *PICTURE_FILES),
    *(*CODE_FILES, "*.safetensors"),
)
HUB_CHECK_SECONDS = 1.5
HUB_WAITS = (1.0, 3.0, 9.0)
_HUB_IS_BUSY = (429, 500, 502, 503, 504)
_Fetched = TypeVar("_Fetched")

_FORMAT_ADVICE = (
    "Name a model with safetensors weights, or a GGUF file: `model: PATH.gguf`, or `{name, file}` on the Hub."
)


class Note:
    """Text in the user's cache. Where that cannot be written, it is just worked out again."""

    def __init__(self, kind: str, subject: str) -> None:
        self._path = user_cache() / kind / hashlib.sha256(os.fsencode(subject)).hexdigest()

    def read(self) -> str:
        with suppress(OSError, UnicodeDecodeError):
            return self._path.read_text("utf-8")
        return ""

    def write(self, text: str) -> None:
        with suppress(OSError), replacing(self._path) as draft:
            draft.write_text(text, "utf-8")


@dataclass(frozen=True)
class Checkpoint:
    name: str
    folder: Path
    commit: str | None  # None for a folder of the user's
    is_adapter: bool = False
    stamps: Stamps = field(default_factory=Stamps)  # none for a commit, whose files never change
    _texts: dict[str, str | None] = field(default_factory=dict, compare=False, repr=False)

    def text(self, file: str) -> str | None:
        """Each file is read once, so that the text in use is the text in the identity."""
        if file not in self._texts:
            try:
                self._texts[file] = (self.folder / file).read_text(encoding="utf-8-sig")
            except FileNotFoundError:
                self._texts[file] = None
            except (OSError, UnicodeDecodeError) as error:
                raise JobError(f"cannot read {self.folder / file}: {error}") from error
        return self._texts[file]

    def json(self, file: str) -> dict[str, Any]:
        try:
            return dict(json.loads(self.text(file) or "{}"))
        except (ValueError, TypeError) as error:
            raise JobError(f"{self.folder / file} is not a valid JSON object: {error}") from error

    def has(self, file: str) -> bool:
        return (self.folder / file).exists()

    def identity(self) -> str:
        """Changes whenever the weights, tokenizer, chat template or code do, and not when a folder moves."""
        if self.commit:
            return f"{self.name}@{self.commit}"
        with self.stamps.unchanged():
            small = [self.text(file) for file in SMALL_FILES]
            # Beside a tokenizer.json the older files are not read, and another program may download them.
            older = () if self.text("tokenizer.json") else OLDER_TOKENIZER_FILES
            others = [file for name in (*older, *CODE_FILES) for file in sorted(self.folder.glob(name))]
            digests = [cached_digest(file) for file in (*self.weight_files(), *others)]
        return hashlib.sha256(json.dumps([small, digests]).encode()).hexdigest()

    def fetch(self, patterns: Sequence[str]) -> None:
        """Make sure that the folder has whichever of the model's files match."""
        if self.commit:
            _snapshot(self.name, self.commit, patterns)

    def weight_files(self) -> list[Path]:
        shards = self.json(WEIGHTS_INDEX).get("weight_map", {}).values()
        names = [ADAPTER_WEIGHTS] if self.is_adapter else sorted(set(shards)) or ["model.safetensors"]
        if self.commit and not all(map(self.has, names)):
            self.download_weights(names)
        if missing := [name for name in names if not self.has(name)]:
            advice = "Copy all of its files." if shards else "Only safetensors weights can be loaded."
            raise JobError(f"{self.name} has no {missing[0]}. {advice}")
        return [self.folder / name for name in names]

    def download_weights(self, patterns: Sequence[str]) -> None:
        log.info("Downloading the weights of %s.", self.name)
        progress = sys.stderr.isatty() and log.isEnabledFor(logging.INFO)
        _snapshot(self.name, self.commit, patterns, progress=progress)


def find_repository(spec: ModelSpec, base: Path, pinned: str | None = None) -> Checkpoint:
    """`pinned` is the commit of the job's first run, used when the job names no revision."""
    checkpoint = _find(spec.name, spec.revision or pinned, base)
    if checkpoint.commit and pinned and not spec.revision:
        _mention_newer_revision(spec.name, pinned, "model.revision to ")
    return checkpoint


def find_checkpoint(spec: ModelSpec, base: Path, pinned: str | None = None) -> Checkpoint:
    checkpoint = find_repository(spec, base, pinned)
    if checkpoint.has("config.json"):
        return checkpoint
    if checkpoint.has(ADAPTER_CONFIG):
        trained_on = checkpoint.json(ADAPTER_CONFIG).get("base_model_name_or_path") or "ITS_BASE_MODEL"
        raise JobError(
            f"{spec.name} is an adapter. Write `model: {{name: {trained_on}, adapter: {spec.name}}}`."
        )
    raise JobError(f"{spec.name} has no config.json. {_FORMAT_ADVICE}")


def find_named(name: str, base: Path, pinned: str | None, key: str) -> Checkpoint:
    """`name` is a folder, or a name on the Hub with an optional `@revision`. `key` is the job's for it."""
    name, _, revision = (name, "", "") if (base / Path(name).expanduser()).is_dir() else name.partition("@")
    checkpoint = _find(name, revision or pinned, base)
    if checkpoint.commit and pinned and not revision:
        _mention_newer_revision(name, pinned, f"{key} to {name}@")
    return checkpoint


def find_adapter(name: str, base: Path, pinned: str | None = None) -> Checkpoint:
    checkpoint = replace(find_named(name, base, pinned, "model.adapter"), is_adapter=True)
    if not checkpoint.has(ADAPTER_CONFIG):
        raise JobError(f"the adapter {name} has no {ADAPTER_CONFIG}. Name a LoRA adapter as PEFT saves it.")
    return checkpoint


def _find(name: str, revision: str | None, base: Path) -> Checkpoint:
    folder = base / Path(name).expanduser()
    if folder.is_dir():
        return Checkpoint(name, folder, None, stamps=Stamps.of(folder, _MODEL_FILES))
    if folder.is_file():
        raise JobError(f"{folder} is a file, and not a GGUF one. {_FORMAT_ADVICE}")
    if name.startswith((".", "/", "~")) or name.count("/") > 1:
        raise JobError(f"there is no model folder {folder}.")
    folder = _snapshot(name, revision, (*SMALL_FILES, QUANTIZATION_CONFIG))
    return Checkpoint(name, folder, folder.name)


def _snapshot(name: str, revision: str | None, patterns: Sequence[str], *, progress: bool = False) -> Path:
    """Once a commit's files are in the Hub's cache, this needs no network."""
    import huggingface_hub as hub
    from huggingface_hub.utils.tqdm import disable_progress_bars

    logging.getLogger(hub.snapshot_download.__module__).addFilter(_is_news)
    as_set = progress or "HF_HUB_DISABLE_PROGRESS_BARS" in os.environ
    with nullcontext() if as_set else disable_progress_bars():
        download = partial(hub.snapshot_download, name, revision=revision, allow_patterns=list(patterns))
        return Path(str(from_hub(name, revision, download)))


def _is_news(record: logging.LogRecord) -> bool:
    """A repository need not have any of the files asked for, and one of GGUF files seldom does."""
    return not record.getMessage().startswith("No files matched")


def from_hub(name: str, revision: str | None, download: Callable[[], _Fetched]) -> _Fetched:
    """Tries again while the Hub is busy, and turns the library's errors into ours."""
    import huggingface_hub as hub
    from huggingface_hub import errors

    try:
        return _patiently(download)
    except BatchgenError:
        raise
    except errors.GatedRepoError as error:
        raise JobError(f"{name} is gated. Accept its terms on the Hub and set HF_TOKEN.") from error
    except errors.RevisionNotFoundError as error:
        raise JobError(f"{name} has no revision `{revision}`.") from error
    except Exception as error:
        if isinstance(error, errors.HFValidationError) or _status_of(error) in (401, 403, 404):
            raise JobError(
                f"`{name}`{f' at revision `{revision}`' if revision else ''} is neither a folder nor a model "
                "on the Hugging Face Hub. Check the spelling, and set HF_TOKEN if it is private."
            ) from error
        if (status := _status_of(error)) in _HUB_IS_BUSY:
            raise Unfinished(
                f"The Hugging Face Hub is busy (HTTP {status}), so {name} is not downloaded yet. "
                "Finished files are kept: run again later."
            ) from error
        if hub.constants.HF_HUB_OFFLINE:
            raise JobError(
                f"`{name}` is not a folder or wholly in the cache, and HF_HUB_OFFLINE is set. "
                "Run once without it, to download the model."
            ) from error
        raise BatchgenError(f"cannot download {name}: {str(error).partition(chr(10))[0]}") from error


def _patiently(download: Callable[[], _Fetched]) -> _Fetched:
    """The library tries a file again by itself, but not the listing that comes first."""
    for seconds in HUB_WAITS:
        try:
            return download()
        except Exception as error:
            if _status_of(error) not in _HUB_IS_BUSY:
                raise
        log.info("The Hugging Face Hub is busy. Trying again in %g s.", seconds)
        time.sleep(seconds)
    return download()


def _status_of(error: BaseException | None) -> int | None:
    while error is not None:
        if (response := getattr(error, "response", None)) is not None:
            return int(response.status_code)
        error = error.__cause__
    return None


def _mention_newer_revision(name: str, pinned: str, setting: str) -> None:
    from huggingface_hub import model_info

    with suppress(Exception):  # a courtesy, which an unreachable Hub must not turn into a failure
        latest = model_info(name, timeout=HUB_CHECK_SECONDS).sha
        if latest and latest != pinned:
            log.warning(
                "%s has a newer revision. This job stays on %s, from its first run. "
                "To move on and redo every row, set %s.",
                *(name, pinned, setting + latest),
            )


def cached_digest(file: Path) -> str:
    stat = file.stat()
    stamp = f"{file.resolve()} {stat.st_size} {stat.st_mtime_ns} {stat.st_ctime_ns} {stat.st_ino}"
    note = Note("digests", stamp)
    if len(digest := note.read()) != 64:
        with file.open("rb") as stream:
            note.write(digest := hashlib.file_digest(stream, "sha256").hexdigest())
    return digest
