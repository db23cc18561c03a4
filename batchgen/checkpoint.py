"""Finds a model's files, in a folder or on the Hugging Face Hub. Weights are fetched only when asked for."""

import hashlib
import json
import logging
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from batchgen.errors import BatchgenError, JobError
from batchgen.job import ModelSpec
from batchgen.locations import user_cache

log = logging.getLogger(__name__)

NEEDED_FILES = ("config.json", "tokenizer.json")
SMALL_FILES = (
    *NEEDED_FILES,
    "generation_config.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "chat_template.jinja",
    "model.safetensors.index.json",
)
HUB_CHECK_SECONDS = 1.5


@dataclass(frozen=True)
class Checkpoint:
    name: str
    folder: Path
    commit: str | None  # None for a folder of the user's

    def text(self, file: str) -> str | None:
        try:
            return (self.folder / file).read_text(encoding="utf-8-sig")
        except FileNotFoundError:
            return None
        except (OSError, UnicodeDecodeError) as error:
            raise JobError(f"cannot read {self.folder / file}: {error}") from error

    def json(self, file: str) -> dict[str, Any]:
        try:
            return dict(json.loads(self.text(file) or "{}"))
        except (ValueError, TypeError) as error:
            raise JobError(f"{self.folder / file} is not a valid JSON object: {error}") from error

    def identity(self) -> str:
        """Changes whenever the weights, tokenizer or chat template do, and not when a folder moves."""
        if self.commit:
            return f"{self.name}@{self.commit}"
        small = [self.text(file) for file in SMALL_FILES]
        weights = [_cached_digest(file) for file in self.weight_files()]
        return hashlib.sha256(json.dumps([small, weights]).encode()).hexdigest()

    def weight_files(self) -> list[Path]:
        shards = self.json("model.safetensors.index.json").get("weight_map", {}).values()
        names = sorted(set(shards)) or ["model.safetensors"]
        files = [self.folder / name for name in names]
        if self.commit and not all(file.exists() for file in files):
            log.info("Downloading the weights of %s.", self.name)
            _snapshot(self.name, self.commit, names)
        if missing := [file.name for file in files if not file.exists()]:
            raise JobError(f"{self.name} has no {missing[0]}. Only safetensors weights can be loaded.")
        return files


def find_checkpoint(spec: ModelSpec, base: Path, pinned: str | None = None) -> Checkpoint:
    """`pinned` is the commit of the job's first run, used when the job names no revision."""
    folder = base / Path(spec.name).expanduser()
    if folder.is_dir():
        checkpoint = Checkpoint(spec.name, folder, None)
    elif spec.name.startswith((".", "/", "~")) or spec.name.count("/") > 1:
        raise JobError(f"there is no model folder {folder}.")
    else:
        folder = _snapshot(spec.name, spec.revision or pinned, SMALL_FILES)
        checkpoint = Checkpoint(spec.name, folder, folder.name)
        if pinned and not spec.revision:
            _mention_newer_revision(spec.name, pinned)
    for needed in NEEDED_FILES:
        if not (folder / needed).exists():
            raise JobError(f"{spec.name} has no {needed}. Name a model in the transformers format.")
    return checkpoint


def _snapshot(name: str, revision: str | None, files: Sequence[str]) -> Path:
    import huggingface_hub as hub
    from huggingface_hub import errors

    try:
        # A commit never changes, so once its files are here the network has nothing to add.
        if files is SMALL_FILES and revision and _fetched_note(name, revision).exists():
            found = [hub.try_to_load_from_cache(name, file, revision=revision) for file in NEEDED_FILES]
            if all(isinstance(path, str) for path in found):
                return Path(str(found[0])).parent
        with _progress_bars(shown=files is not SMALL_FILES and os.isatty(2)):
            folder = Path(str(hub.snapshot_download(name, revision=revision, allow_patterns=list(files))))
        with suppress(OSError):
            _fetched_note(name, folder.name).parent.mkdir(parents=True, exist_ok=True)
            _fetched_note(name, folder.name).touch()
        return folder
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
        if hub.constants.HF_HUB_OFFLINE:
            raise JobError(f"`{name}` is not a folder or in the cache, and HF_HUB_OFFLINE is set.") from error
        raise BatchgenError(f"cannot download {name}: {str(error).partition(chr(10))[0]}") from error


def _fetched_note(name: str, commit: str) -> Path:
    """Marks a commit whose small files all arrived. The Hub's cache cannot tell absent from unfetched."""
    return user_cache() / "fetched" / hashlib.sha256(f"{name}@{commit}".encode()).hexdigest()


def _status_of(error: BaseException | None) -> int | None:
    while error is not None:
        if (response := getattr(error, "response", None)) is not None:
            return int(response.status_code)
        error = error.__cause__
    return None


@contextmanager
def _progress_bars(*, shown: bool) -> Iterator[None]:
    from huggingface_hub.utils.tqdm import (
        are_progress_bars_disabled,
        disable_progress_bars,
        enable_progress_bars,
    )

    hide = not shown and not are_progress_bars_disabled() and "HF_HUB_DISABLE_PROGRESS_BARS" not in os.environ
    if hide:
        disable_progress_bars()
    try:
        yield
    finally:
        if hide:
            enable_progress_bars()


def _mention_newer_revision(name: str, pinned: str) -> None:
    from huggingface_hub import model_info

    with suppress(Exception):  # a courtesy, which an unreachable Hub must not turn into a failure
        latest = model_info(name, timeout=HUB_CHECK_SECONDS).sha
        if latest and latest != pinned:
            log.warning(
                "%s has a newer revision. This job stays on %s, from its first run. "
                "To move on and redo every row, set model.revision to %s.",
                *(name, pinned, latest),
            )


def _cached_digest(file: Path) -> str:
    stat = file.stat()
    stamp = f"{file.resolve()} {stat.st_size} {stat.st_mtime_ns} {stat.st_ctime_ns} {stat.st_ino}"
    note = user_cache() / "digests" / hashlib.sha256(os.fsencode(stamp)).hexdigest()
    with suppress(OSError):
        if len(known := note.read_text()) == 64:
            return known
    with file.open("rb") as stream:
        digest = hashlib.file_digest(stream, "sha256").hexdigest()
    with suppress(OSError):  # with no writable cache, the digest is just computed again
        note.parent.mkdir(parents=True, exist_ok=True)
        note.write_text(digest)
    return digest
