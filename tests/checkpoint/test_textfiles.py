import codecs

import pytest

from headrace.checkpoint.textfiles import decode_text, read_json, read_json_object, read_text
from headrace.errors import ModelError, RequestError

TEXT = '{\n  "name": "Zoë 你好 🙂"\n}\n'
# Each starts with a zero byte, and in the other byte order with a Latin character.
CHINESE = "一二三", "一开始", "最好的 GPU", "\u3000\u3000从前"


@pytest.mark.parametrize("ending", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize(
    ("mark", "encoding"),
    [
        (b"", "utf-8"),
        (codecs.BOM_UTF8, "utf-8"),
        (codecs.BOM_UTF16_LE, "utf-16-le"),
        (codecs.BOM_UTF16_BE, "utf-16-be"),
        (b"", "utf-16-le"),
        (b"", "utf-16-be"),
        (codecs.BOM_UTF32_LE, "utf-32-le"),
    ],
)
def test_saved_any_way(tmp_path, mark, encoding, ending):
    path = tmp_path / "mon modèle.json"
    path.write_bytes(mark + TEXT.replace("\n", ending).encode(encoding))
    assert read_text(path) == TEXT
    assert read_json(path) == {"name": "Zoë 你好 🙂"}


@pytest.mark.parametrize(
    ("data", "phrase"),
    [
        ('{"a": "é"}'.encode("cp1252"), "not UTF-8.* Save it as UTF-8"),
        (b'{\n"a": 1,\n}', "not valid JSON: .* at line [23]"),
        (b"", "not valid JSON"),
        (b"[" * 100_000, "nested too deeply"),
        (b"1" * 10_000, "too long"),
        (b"[" + b"{}," * 400_000 + b"{}]", "too large"),
        (b'"' + b"x" * 17_000_000 + rb'\ud83d\ude42"', "too large"),
        (b"[]", "not hold a JSON object"),
        (b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
    ],
    ids=range(9),
)
def test_faults_are_named(tmp_path, data, phrase):
    (tmp_path / "config.json").write_bytes(data)
    with pytest.raises(ModelError, match=rf"config\.json .*{phrase}"):
        read_json_object(tmp_path / "config.json")


@pytest.mark.parametrize("encoding", ["utf-16-le", "utf-16-be"])
def test_utf16_without_a_mark_is_read_right_or_refused(encoding):
    for text in "a", "hi", "2+2=?\n", "{}", "Ça va?", "a一\n", "A: 你好", "\x1b[31mred":
        assert decode_text(text.encode(encoding), "it") == text
    for text in "“Hi”", "你好\n", "Привет, мир", "一二三\n", "开始吗\uff1f", "🙂", *CHINESE:
        with pytest.raises(ModelError, match="UTF-16 with a byte-order mark"):
            decode_text(text.encode(encoding), "it")


def test_caller_chooses_the_error(tmp_path):
    with pytest.raises(RequestError, match="No such file"):
        read_text(tmp_path / "prompt.txt", RequestError)


@pytest.mark.parametrize(
    "text",
    [
        "",
        "hi",
        "\x1b[31mred\x1b[0m \x01\x02 log\n",
        "ĠĊâĢĶÃ©ĠĠ" * 40,
        "# coding: latin-1\né",
        "a +AGE- b",
    ],
    ids=range(6),
)
def test_valid_utf8_is_never_taken_for_something_else(tmp_path, text):
    (tmp_path / "prompt.txt").write_bytes(text.encode())
    assert read_text(tmp_path / "prompt.txt") == text


@pytest.mark.parametrize("encoding", ["cp1252", "gbk"])
def test_a_code_page_is_refused_and_not_guessed(tmp_path, encoding):
    (tmp_path / "prompt.txt").write_bytes("Un café, déjà?".encode(encoding))
    with pytest.raises(ModelError, match="Save it as UTF-8"):
        read_text(tmp_path / "prompt.txt")
