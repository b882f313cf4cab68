"""Any text file as Unicode with `\\n` line ends, in bounded memory: compressed or not, in the encodings people use."""

import bz2
import codecs
import gzip
import io
import itertools
import lzma
import re
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from trainer.errors import ConfigError
from trainer.logs import logger

OnProgress = Callable[[int], None]

_CHUNK = 1 << 18
_DECOMPRESSORS: dict[bytes, Callable[[Any], Any]] = {
    rb"\x1f\x8b": gzip.open,
    rb"BZh[1-9]1AY&SY": bz2.open,
    rb"\xfd7zXZ\x00": lzma.open,
}
_NOT_TEXT = {
    b"PK\x03\x04": "a ZIP archive or an Excel workbook; unpack it, or save the sheet as CSV",
    b"\xd0\xcf\x11\xe0": "an old Office file; save it as CSV or text",
    b"%PDF-": "a PDF; extract its text",
    b"\x28\xb5\x2f\xfd": "compressed with zstd; unpack it, or use gzip",
    b"\x93NUMPY": "a NumPy array, not text",
    b"PAR1\x15": "a Parquet file; give it the extension .parquet",
    b"version https://git-lfs": "a Git LFS pointer; fetch the file with `git lfs pull`",
}
# UTF-32's mark begins with UTF-16's, so it comes first.
_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
    codecs.BOM_UTF8: "utf-8-sig",
    "\ufeff".encode("gb18030"): "gb18030",
}
_GB_CHARACTER = re.compile(rb"[\x81-\xfe](?:[0-9][\x81-\xfe][0-9]|[\x40-\xfe])")
_GB_COMMON = re.compile(rb"[\xa1-\xa3\xa8\xb0-\xd7][\xa1-\xfe]|....", re.DOTALL)


def read_bytes(path: Path, on_progress: OnProgress | None = None) -> Iterator[bytes]:
    """The file's content in chunks, decompressed. `on_progress` gets the position in the file as stored."""
    try:
        with path.open("rb") as raw:
            start = raw.peek(10)
            opener = next((opener for magic, opener in _DECOMPRESSORS.items() if re.match(magic, start)), None)
            stream = opener(raw) if opener else raw
            while chunk := stream.read(_CHUNK):
                yield chunk
                if on_progress:
                    on_progress(raw.tell())
    except (OSError, EOFError, zlib.error, lzma.LZMAError) as error:
        if reason := getattr(error, "strerror", None):
            raise ConfigError(f"{path}: cannot be read: {reason}") from None
        raise ConfigError(f"{path}: the compressed data is damaged or cut short ({error}); copy it again") from None


def read_text(path: Path, on_progress: OnProgress | None = None) -> Iterator[str]:
    """The file's text in chunks. A byte that does not fit the encoding is an error, never a replacement mark."""
    chunks = read_bytes(path, on_progress)
    head = next(chunks, b"")
    _refuse_binary(path, head)
    encoding = _declared_encoding(head)
    if encoding == "gb18030":
        # Python has no codec that drops this mark.
        head = head[4:]
    decoder = codecs.getincrementaldecoder(encoding or "ascii")()
    newlines = io.IncrementalNewlineDecoder(None, translate=True)
    line = 1
    for chunk in itertools.chain([head], chunks, [b""]):
        # Nothing can be told from ASCII, so the choice waits for the first other byte.
        if encoding is None and not chunk.isascii():
            chunk += next(chunks, b"")
            encoding = _guess_encoding(path, chunk, line)
            decoder = codecs.getincrementaldecoder(encoding)()
        try:
            text = newlines.decode(decoder.decode(chunk, final=not chunk), final=not chunk)
        except UnicodeDecodeError as error:
            line += error.object[: error.start].decode(error.encoding, "replace").count("\n")
            raise ConfigError(
                f"{path}:{line}: byte 0x{error.object[error.start]:02x} is not valid {error.encoding.upper()}. "
                "The file is damaged or in another encoding; save it as UTF-8"
            ) from None
        line += text.count("\n")
        if text:
            yield text


def _refuse_binary(path: Path, head: bytes) -> None:
    for magic, what in _NOT_TEXT.items():
        if head.startswith(magic):
            raise ConfigError(f"{path}: this is {what}")
    if head[257:262] == b"ustar" and b"\0" in head[:257]:
        raise ConfigError(f"{path}: this is a tar archive; unpack it")


def _declared_encoding(head: bytes) -> str | None:
    """By the byte-order mark, or by the zero bytes that UTF-16 has on one side of its pairs."""
    for mark, encoding in _MARKS.items():
        if head.startswith(mark):
            return encoding
    even, odd = head[::2].count(0), head[1::2].count(0)
    one_sided = max(even, odd) > 4 * min(even, odd)
    if one_sided and (5 * max(even, odd) > len(head) or _decoded(head, "utf-8") is None):
        encoding = "utf-16-le" if odd > even else "utf-16-be"
        text = _decoded(head, encoding) or ""
        if "\n" in text or 5 * max(even, odd) > len(head):
            return encoding
    return None


def _decoded(sample: bytes, encoding: str) -> str | None:
    try:
        return codecs.getincrementaldecoder(encoding)().decode(sample)
    except UnicodeDecodeError:
        return None


def _guess_encoding(path: Path, sample: bytes, line: int) -> str:
    """UTF-8, unless the sample is plainly Chinese or Western text in the local encoding of Windows."""
    foreign = re.sub(rb"[\x00-\x7f]+", b" ", sample)
    lenient = foreign.decode("utf-8", "replace").replace(" ", "")
    if _decoded(sample, "utf-8") is not None or 4 * lenient.count("\ufffd") < len(lenient):
        return "utf-8"
    if _looks_chinese(sample):
        encoding, name = "gb18030", "GB18030"
    elif _looks_western(sample, foreign.split()):
        encoding, name = "cp1252", "Windows-1252"
    else:
        return "utf-8"
    lines = enumerate((_decoded(sample, encoding) or "").split("\n"), line)
    line, text = next(((number, text) for number, text in lines if not text.isascii()), (line, ""))
    first = next((index for index, character in enumerate(text) if not character.isascii()), 0)
    excerpt = text[max(0, first - 15) : first + 15].strip()
    logger.warning('%s:%d: not UTF-8; read as %s ("%s"). If that is wrong, save it as UTF-8', path, line, name, excerpt)
    return encoding


def _looks_chinese(sample: bytes) -> bool:
    """Most other encodings pass for GB18030 too, but then as rare characters."""
    characters = _GB_CHARACTER.findall(sample)
    common = sum(1 for character in characters if _GB_COMMON.fullmatch(character))
    # Korean fills the lower part of the same range, and nothing above it.
    letters = {character for character in characters if character >= b"\xb0"}
    korean = len(letters) >= 12 and max(letters) < b"\xc9"
    return _decoded(sample, "gb18030") is not None and 2 * common >= len(characters) > 0 and not korean


def _looks_western(sample: bytes, runs: list[bytes]) -> bool:
    """Accents and punctuation stand alone among ASCII letters; other scripts come in runs."""
    foreign = sum(map(len, runs))
    sparse = foreign < 1.5 * len(runs) and 4 * foreign < len(sample) and b"\0" not in sample
    return sparse and _decoded(sample, "cp1252") is not None
