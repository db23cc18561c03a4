"""A GGUF file as a checkpoint. Its header stands for the small files of a model's folder."""

import glob
import json
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import gguf

from batchgen.engine.models.quantized.gguf_config import gguf_config, unsupported_gguf
from batchgen.errors import JobError
from batchgen.job.sections import ModelSpec
from batchgen.model.checkpoint import Checkpoint, Note, cached_digest, find_repository, from_hub
from batchgen.model.gguf_tokenizer import gguf_tokenizer
from batchgen.model.stamps import Stamps
from batchgen.version import __version__

HEADER_BYTES = 32 << 20  # most of a header is the vocabulary


@dataclass(frozen=True, kw_only=True)
class GgufCheckpoint(Checkpoint):
    file: str  # within the folder

    def text(self, file: str) -> str | None:
        return self._small_files.get(file)

    def has(self, file: str) -> bool:
        return file in self._small_files

    def identity(self) -> str:
        if self.commit:
            return f"{self.name}@{self.commit}/{self.file}"
        with self.stamps.unchanged():
            return cached_digest(self._path)

    def fetch(self, patterns: Sequence[str]) -> None:
        """It has no other files."""

    def weight_files(self) -> list[Path]:
        if not self._path.exists():
            self.download_weights([glob.escape(self.file)])
        return [self._path]

    @property
    def _path(self) -> Path:
        return self.folder / self.file

    @cached_property
    def _small_files(self) -> dict[str, str]:
        """The library takes many seconds over a real vocabulary, so the result is kept."""
        if self.commit:
            subject = self.identity()
        else:
            stat = self._path.stat()
            subject = f"{self._path.resolve()} {stat.st_size} {stat.st_ctime_ns} {stat.st_ino}"
        note = Note("gguf-headers", f"{__version__} {subject}")
        if not (text := note.read()):
            with self.stamps.unchanged(), self._header() as header:
                text = json.dumps(_converted(header, self.file))
            note.write(text)
        return dict(json.loads(text))

    @contextmanager
    def _header(self) -> Iterator[Path]:
        """The file, or before it is downloaded, its start followed by a hole of the right length."""
        if self._path.exists():
            yield self._path
            return
        start, size = from_hub(self.name, self.commit, self._start_on_hub)
        with tempfile.NamedTemporaryFile(suffix=".gguf") as sparse:
            sparse.write(start)
            sparse.truncate(size)
            yield Path(sparse.name)

    def _start_on_hub(self) -> tuple[bytes, int]:
        """Its first bytes, and its size."""
        from huggingface_hub import HfFileSystem

        try:
            with HfFileSystem().open(f"{self.name}@{self.commit}/{self.file}", "rb") as remote:
                return remote.read(HEADER_BYTES), remote.size
        except FileNotFoundError as error:
            raise JobError(f"{self.name} has no file {self.file}. Check `model.file`.") from error


def find_gguf(spec: ModelSpec, base: Path, pinned: str | None) -> GgufCheckpoint:
    if spec.file:
        found = find_repository(spec, base, pinned)
        folder, file, commit = found.folder, spec.file, found.commit
    else:
        path = base / Path(spec.name).expanduser()
        folder, file, commit = path.parent, path.name, None
    if not commit and not (folder / file).is_file():
        raise JobError(
            f"there is no file {folder / file}. For one on the Hub, write `model: {{name, file}}`."
        )
    stamps = Stamps() if commit else Stamps.of(folder, (glob.escape(file),))
    return GgufCheckpoint(spec.name, folder, commit, stamps=stamps, file=file)


def _converted(path: Path, name: str) -> dict[str, str]:
    try:
        reader = gguf.GGUFReader(path)
        if reader.byte_order != "I":
            raise unsupported_gguf("it is for machines of another byte order")
        metadata = {key: field.contents() for key, field in reader.fields.items()}
        config = gguf_config(metadata, reader.tensors)
        definition, settings = gguf_tokenizer(metadata)
    except JobError:
        raise
    except KeyError as error:
        raise JobError(
            f"the header of {name} has no {error}. Name the GGUF file of a language model."
        ) from error
    except Exception as error:  # the tokenizers library raises plain Exception
        raise JobError(f"cannot read {name} as GGUF: {error}. Download it again.") from error
    return {
        "config.json": json.dumps(config),
        "tokenizer.json": definition,
        "tokenizer_config.json": json.dumps(settings),
    }
