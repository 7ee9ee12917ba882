import re
from pathlib import Path

from prometheus_client.parser import text_string_to_metric_families

from homeserve.api.metrics import Metrics
from homeserve.values.status import EngineTotals
from tests.support.boxes import box, card
from tests.support.readings import make_status, make_view
from tests.support.records import make_record, make_rejection

MODEL = 'odd "model"\\\n'


def scrape(records, status):
    metrics = Metrics([MODEL])
    for record in records:
        metrics.observe(MODEL, record)
    families = text_string_to_metric_families(
        metrics.render(status.model_copy(update={"model": MODEL})).decode()
    )
    return [sample for family in families for sample in family.samples]


def value(samples, name, **labels):
    found = [s for s in samples if s.name == f"homeserve:{name}" and labels.items() <= s.labels.items()]
    assert found, name
    return sum(sample.value for sample in found)


def test_a_request_is_counted_under_vllm_s_names():
    samples = scrape([make_record(queue_s=1.0, prefill_s=0.5, cached_tokens=60)], make_status())
    expected = {
        "time_to_first_token_seconds_sum": 1.5,
        "request_queue_time_seconds_sum": 1.0,
        "request_prefill_time_seconds_sum": 0.5,
        "request_decode_time_seconds_sum": 1.0,
        "request_time_per_output_token_seconds_sum": 0.05,
        "e2e_request_latency_seconds_sum": 2.5,
        "request_generation_tokens_sum": 21,
        "prompt_tokens_total": 100,
        "prefix_cache_queries_total": 100,
        "prefix_cache_hits_total": 60,
    }
    assert {name: value(samples, name, request_class="chat") for name in expected} == expected
    assert value(samples, "request_success_total", finished_reason="stop") == 1
    assert [value(samples, "time_to_first_token_seconds_bucket", le=le) for le in ("1.0", "2.0")] == [0, 1]
    assert all(sample.labels.get("model_name", MODEL) == MODEL for sample in samples)
    assert not any("kitchen" in str(sample.labels) for sample in samples)


def test_requests_that_got_no_token_add_no_latency():
    unanswered = [make_record(outcome=end, reason="x", output_tokens=0) for end in ("failed", "cancelled")]
    samples = scrape([make_rejection("queue_full"), *unanswered], make_status())
    assert value(samples, "request_rejected_total", reason="queue_full") == 1
    assert value(samples, "request_failed_total") == value(samples, "request_cancelled_total") == 1
    assert not any(sample.name.endswith("_bucket") and sample.value for sample in samples)


def test_series_start_at_zero_and_the_box_is_read():
    samples = scrape([], make_status(hardware=box(card(12, used_bytes=7))))
    assert value(samples, "request_failed_total", request_class="voice", reason="engine_failed") == 0
    assert value(samples, "time_to_first_token_seconds_count", request_class="code") == 0
    assert (value(samples, "gpu_memory_used_bytes"), value(samples, "build_info", engine="CUDA")) == (7, 1)


def test_the_engine_is_read_at_the_scrape():
    views = [make_view(phase=phase) for phase in ("decode", "waiting", "paused")]
    samples = scrape([], make_status(views, totals=EngineTotals(output_tokens=77, pauses=3)))
    assert (value(samples, "num_requests_running"), value(samples, "num_requests_waiting")) == (1, 2)
    assert value(samples, "kv_cache_usage_perc") == 1200 / 32768
    assert (value(samples, "generation_tokens_total"), value(samples, "num_preemptions_total")) == (77, 3)
    assert [value(samples, "engine_state", state=state) for state in ("ready", "loading")] == [1, 0]


def test_the_manual_lists_every_metric():
    metrics = Metrics([MODEL])
    declared = re.findall(r"# TYPE homeserve:(\w+)", metrics.render(make_status()).decode())
    manual = (Path(__file__).parents[2] / "docs/reference/dashboard.md").read_text()
    assert declared and [name for name in declared if f"`{name}`" not in manual] == []
