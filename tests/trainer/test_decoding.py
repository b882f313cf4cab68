import bz2
import codecs
import gzip
import lzma

import pytest

from tests.trainer.notices import notices
from trainer import decoding
from trainer.decoding import read_text
from trainer.errors import ConfigError

CHINESE = "text,label\n秦川雄帝宅，函谷壯皇居。,唐\n这家酒店的房间很干净，服务也好。,好评\n"
WESTERN = "text,label\nthe café wasn’t open – a naïve plan,bad\n"


@pytest.fixture
def decode(tmp_path):
    def decode(data):
        (tmp_path / "f").write_bytes(data)
        return "".join(read_text(tmp_path / "f"))

    return decode


@pytest.mark.parametrize("text", [CHINESE, WESTERN])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "gb18030"])
def test_encodings(decode, text, encoding):
    assert decode(text.replace("\n", "\r\n").encode(encoding)) == text


@pytest.mark.parametrize("compress", [gzip.compress, bz2.compress, lzma.compress])
def test_compression_is_known_by_content(decode, compress):
    assert decode(compress(codecs.BOM_UTF16_BE + CHINESE.encode("utf-16-be"))) == CHINESE


@pytest.mark.parametrize(("text", "encoding", "name"), [(CHINESE, "gbk", "GB18030"), (WESTERN, "cp1252", "1252")])
def test_a_guess_is_announced_even_far_into_the_file(decode, text, encoding, name):
    text = "plain ascii\n" * 50_000 + text
    with notices() as messages:
        assert decode(text.encode(encoding)) == text
    assert len(messages) == 1 and name in messages[0] and "f:50002:" in messages[0]


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        ("Этот отель очень чистый и удобный", "cp1251"),
        ("このホテルはとても清潔で快適でした。", "shift_jis"),
        ("這家飯店的房間很乾淨，服務也很好，下次還會再來。", "big5"),
        ("이 호텔은 매우 깨끗하고 편안했습니다", "euc_kr"),
    ],
)
def test_other_legacy_encodings_are_not_taken_for_chinese(decode, text, encoding):
    with pytest.raises(ConfigError, match="f:2: .*save it as UTF-8"):
        decode(f"text\n{text}\n".encode(encoding))


def test_gb18030_with_a_mark_or_with_few_distinct_characters(decode):
    assert decode(f"\ufeff{CHINESE}".encode("gb18030")) == CHINESE
    assert decode(("fine,好评\nbad,差评\n" * 20).encode("gb18030")) == "fine,好评\nbad,差评\n" * 20


def test_a_damaged_byte_in_utf8_names_its_line(decode):
    with pytest.raises(ConfigError, match="f:4: byte 0xff is not valid UTF-8"):
        decode(CHINESE.encode() + b"\xff\n")


def test_characters_and_line_ends_may_span_chunks(decode, monkeypatch):
    monkeypatch.setattr(decoding, "_CHUNK", 7)
    assert decode((CHINESE * 5).replace("\n", "\r\n").encode() + b"a\rb\r") == CHINESE * 5 + "a\nb\n"


def test_a_stray_nul_does_not_make_utf16(decode):
    assert decode(b"text\nab\0\nmore\n") == "text\nab\0\nmore\n"


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (gzip.compress(CHINESE.encode())[:-12], "cut short"),
        (CHINESE.encode()[:-3], "f:3: byte"),
        (b"PK\x03\x04....", "Excel workbook"),
        (b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
    ],
)
def test_what_is_not_whole_text(decode, data, cause):
    with pytest.raises(ConfigError, match=cause):
        decode(data)
