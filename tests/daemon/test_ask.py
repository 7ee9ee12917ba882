import json


def test_a_model_that_is_not_there_is_refused(daemon):
    done = daemon.run("ask", "Well?", "--model", "coder")
    assert (done.returncode, done.stdout) == (1, "") and "Ask for one of these: talker" in done.stderr


def test_only_the_answer_goes_to_standard_output_and_it_cannot_drive_the_terminal(daemon):
    daemon.script(
        replies={"system:Be brief.<|turn|>user:Read \nthe lease": "<think>Hm</think>No\x1b[2J pets."}
    )
    done = daemon.run("ask", "--system", "Be brief.", "Read", "-", input="the lease")
    assert (done.returncode, done.stdout) == (0, "No[2J pets.\n")


def test_json_over_tcp(daemon):
    daemon.script(reply="Yes, quite.")
    done = daemon.run("ask", "Well?", "--json", "--max-tokens", "3", "--class", "voice", "--url", daemon.url)
    assert json.loads(done.stdout)["choices"][0]["message"]["content"] == "Yes"


def test_a_refusal_is_one_message(daemon):
    done = daemon.run("ask", "a" * 7000)
    assert (done.returncode, done.stdout) == (1, "")
    assert done.stderr.splitlines()[-1].startswith("homeserve: This conversation is 7,0")
