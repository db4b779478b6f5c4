"""Bytes become the text that was saved."""

import codecs

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from alloclab.traces.formats.readers import parse, sniff
from alloclab.traces.formats.text import ascii_part, log_text
from alloclab.trials.errors import BadInput
from alloclab.trials.text_files import decode

QUICK = settings(max_examples=150, deadline=None, derandomize=True, database=None)
MARKED = {
    "utf-8": codecs.BOM_UTF8,
    "utf-16-le": codecs.BOM_UTF16_LE,
    "utf-16-be": codecs.BOM_UTF16_BE,
    "utf-32-le": codecs.BOM_UTF32_LE,
    "utf-32-be": codecs.BOM_UTF32_BE,
}


@QUICK
@given(st.text(st.characters(codec="utf-8", exclude_characters="\0\r")), st.sampled_from([1, 1, 300]))
@example("# coding: cp1252\né", 1)
@example("+/v8 begins like UTF-7", 1)
@example("Ã©¤¶\x1b\x07§", 900)
def test_utf_8_is_never_misread(text, repeats):
    text, notes = "a " + text * repeats, []
    assert (decode(text.encode(), "it", notes), notes) == (text, [])


@QUICK
@given(st.text(st.characters(codec="utf-8", exclude_characters="\0")), st.sampled_from(list(MARKED)))
def test_a_byte_order_mark_decides(text, encoding):
    assert str(log_text(MARKED[encoding] + text.encode(encoding))) == text


@QUICK
@given(st.binary(max_size=40), st.binary(max_size=40))
def test_stray_bytes_leave_a_logs_words_alone(before, after):
    assert "out of memory" in ascii_part(str(log_text(b"log " + before + b"out of memory" + after)))


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        ("请用三句话总结下面这篇关于显存管理的文章。文章很长。", "gbk"),
        ("次の文章を三行で要約してください。", "shift_jis"),
        ("Кратко перескажи этот текст.", "cp1251"),
        ("Wie groß ist die Hauptstadt von Österreich?", "cp1252"),
    ],
)
def test_another_encoding_is_read_and_named(text, encoding):
    notes = []
    assert decode(text.encode(encoding), "it", notes) == text
    assert text.encode(encoding).decode(notes[0].split("read as ")[1].partition(",")[0]) == text


@pytest.mark.parametrize("data", [b"\x89PNG\r\n\x1a\n\0\0\0\rIHDR\0\0\0\1\0\0\0\1\x08\6\0\0\0", bytes(range(256))])
def test_what_is_not_text_is_refused(data):
    with pytest.raises(BadInput, match="save it as UTF-8"):
        decode(data, "it", [])


@pytest.mark.parametrize("encoding", MARKED)
@pytest.mark.parametrize("shift", range(4))
def test_a_head_that_is_cut_inside_a_character(tmp_path, encoding, shift):
    long_cell = "x" * shift + "😀" * 9000
    log = f"Action;Pointer;Size;Stream;Note\nallocate;0x10;5\u202f000;0;{long_cell}\nallocate;0x20;1\u00a0000;0;\n"
    (path := tmp_path / "file").write_bytes(MARKED[encoding] + log.encode(encoding))
    assert parse(path).peak_live_bytes == 6000
    path.write_bytes(MARKED[encoding] + f'{{"note": "{long_cell}"}}'.encode(encoding))
    assert sniff(path)[0] == "json"
