import pytest

from homeserve.cli.main import main
from tests.support.hub import Handler, serving

SAID = 'data: {"choices": [{"delta": {"content": "One\u2028two"}}]}\r\n\r\n:\n\n'


class Reciting(Handler):
    def do_POST(self):
        self.rfile.read(int(self.headers["Content-Length"]))
        self.reply(200, {"Content-Length": len(self.server.stream)})
        self.wfile.write(self.server.stream)


@pytest.mark.parametrize(
    ("ending", "code", "words"),
    [
        ("data: [DONE]\n\n", 0, ""),
        ("", 1, "broke off"),
        ('data: {"error": {"message": "Out\\u001bof memory."}}\n\n', 1, "homeserve: Out of memory.\n"),
        ("data: <html>\n\n", 1, "no chat chunk: <html>"),
    ],
)
def test_ask_prints_what_arrived_and_says_how_the_stream_ended(capsys, ending, code, words):
    with serving(Reciting, stream=(SAID + ending).encode()) as url:
        assert main(["ask", "Well?", "--url", url]) == code
    printed = capsys.readouterr()
    assert printed.out == "One\u2028two\n" and words in printed.err
