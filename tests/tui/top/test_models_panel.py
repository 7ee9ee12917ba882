from homeserve.tui.top.header import draw_models
from homeserve.tui.top.status_lines import draw_report
from tests.support.readings import make_model, make_status, make_view


def test_each_model_and_each_requests_model_is_shown():
    models = [
        make_model("tiny", running=1),
        make_model("coder", running=1),
        make_model("search", kind="embedding", waiting=1200),
        make_model("broken", state="sleeping", failed=True, detail="Its file has changed."),
    ]
    requests = [make_view("a", model="coder", owner="laptop"), make_view("b", model="tiny", slot=1)]
    lines = [line.plain for line in draw_report(make_status(requests, models=models, running=1), 76)]
    assert all(len(line) <= 76 for line in lines)
    assert sum("100%" in line for line in lines) == 2
    words = [line.split() for line in lines]
    assert ["search", "embeds", "loaded", "1,200"] in [each[:4] for each in words]
    assert "broken: Its file has changed." in lines and any("2 running" in line for line in lines)
    slots = [" ".join(each[:3]) for each in words if each and each[0].isdigit()][:5]
    assert slots == ["1 free", "2 kitchen tiny", "3 free", "4 free", "1 laptop coder"]

    cramped = [line.plain.split()[0] for line in draw_models(models[::-1], 78, 4)]
    assert cramped == ["MODEL", "search", "coder", "2"]
