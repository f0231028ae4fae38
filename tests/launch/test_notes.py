import logging

from lorakit import notes


def test_each_line_of_a_note_is_marked_and_a_terminals_escapes_stay_text():
    record = logging.LogRecord("lorakit", logging.ERROR, "", 0, "The tool said:\n%s", ("\x1b[2J\rgone",), None)
    lines = notes._Marked().format(record).split("\n")
    assert list(map(notes.read, lines)) == [("ERROR", "The tool said:"), ("ERROR", r"\x1b[2J\rgone")]
