"""The server's figures in Prometheus' text format."""

from fullpipe.serving.http.engine_client import EngineClient

CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"


def prometheus_metrics(engine: EngineClient) -> str:
    load, totals = engine.stats, engine.totals
    figures = {
        "num_requests_running": (load.num_running, "Requests that have pages."),
        "num_requests_waiting": (max(0, engine.num_open_requests - load.num_running), "Requests that wait."),
        "kv_cache_usage_perc": (load.cached_tokens / engine.info.cache_tokens, "The share of the cache in use."),
        "last_step_seconds": (engine.step_seconds, "The last step's time through all stages."),
        "num_preemptions_total": (load.num_preemptions, "Times that a request was preempted."),
        "prefix_cache_hits_total": (load.prefix_hit_tokens, "Tokens that were found in the cache, and not prefilled."),
        "prompt_tokens_total": (totals["prompt"], "Tokens in prompts."),
        "generation_tokens_total": (totals["answer"], "Tokens in answers."),
        "request_success_total": (totals["ended"], "Answers that were finished."),
    }
    return "".join(
        f"# HELP fullpipe:{name} {text}\n"
        f"# TYPE fullpipe:{name} {'counter' if name.endswith('_total') else 'gauge'}\n"
        f"fullpipe:{name} {value}\n"
        for name, (value, text) in figures.items()
    )
