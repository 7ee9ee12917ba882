families:
  homeserve:num_requests_running: [gauge, model_name]
  homeserve:num_requests_waiting: [gauge, model_name]
  homeserve:num_requests_paused: [gauge, model_name]
  homeserve:slots: [gauge, model_name]
  homeserve:kv_cache_usage_perc: [gauge, model_name]
  homeserve:kv_cache_cached_tokens: [gauge, model_name]
  homeserve:kv_cache_size_tokens: [gauge, model_name]
  homeserve:host_cache_bytes: [gauge, model_name]
  homeserve:generation_tokens: [counter, model_name]
  homeserve:prompt_tokens_computed: [counter, model_name]
  homeserve:num_preemptions: [counter, model_name]
  homeserve:engine_steps: [counter, model_name]
  homeserve:engine_steps_over_target: [counter, model_name]
  homeserve:engine_busy_seconds: [counter, model_name]
  homeserve:engine_restarts: [counter, model_name]
  homeserve:engine_state: [gauge, model_name, state]
  homeserve:time_to_first_token_seconds: [histogram, le, model_name, request_class]
  homeserve:request_time_per_output_token_seconds: [histogram, le, model_name, request_class]
  homeserve:request_longest_pause_seconds: [histogram, le, model_name, request_class]
  homeserve:e2e_request_latency_seconds: [histogram, le, model_name, request_class]
  homeserve:request_queue_time_seconds: [histogram, le, model_name, request_class]
  homeserve:request_prefill_time_seconds: [histogram, le, model_name, request_class]
  homeserve:request_decode_time_seconds: [histogram, le, model_name, request_class]
  homeserve:request_inference_time_seconds: [histogram, le, model_name, request_class]
  homeserve:request_prompt_tokens: [histogram, le, model_name, request_class]
  homeserve:request_generation_tokens: [histogram, le, model_name, request_class]
  homeserve:request_success: [counter, finished_reason, model_name, request_class]
  homeserve:request_rejected: [counter, model_name, reason, request_class]
  homeserve:request_failed: [counter, model_name, reason, request_class]
  homeserve:request_cancelled: [counter, model_name, request_class]
  homeserve:prompt_tokens: [counter, model_name, request_class]
  homeserve:prefix_cache_queries: [counter, model_name, request_class]
  homeserve:prefix_cache_hits: [counter, model_name, request_class]
values:
  homeserve:time_to_first_token_seconds: &id001
  - le
  - ['0.025', '0.05', '0.1', '0.25', '0.5', '1.0', '2.0', '3.0', '5.0', '10.0', '20.0', '30.0', '60.0', '120.0',
    '300.0', '600.0', +Inf]
  homeserve:request_time_per_output_token_seconds:
  - le
  - ['0.005', '0.01', '0.02', '0.03', '0.05', '0.075', '0.1', '0.15', '0.2', '0.3', '0.5', '1.0', '2.5', +Inf]
  homeserve:request_longest_pause_seconds: *id001
  homeserve:e2e_request_latency_seconds: *id001
  homeserve:request_queue_time_seconds: *id001
  homeserve:request_prefill_time_seconds: *id001
  homeserve:request_decode_time_seconds: *id001
  homeserve:request_inference_time_seconds: *id001
  homeserve:request_prompt_tokens: &id002
  - le
  - ['8.0', '16.0', '32.0', '64.0', '128.0', '256.0', '512.0', '1024.0', '2048.0', '4096.0', '8192.0', '16384.0',
    '32768.0', '65536.0', '131072.0', +Inf]
  homeserve:request_generation_tokens: *id002
  homeserve:engine_state:
  - state
  - [loading, ready, sleeping, restarting, draining]
  homeserve:request_success:
  - finished_reason
  - [length]
  homeserve:request_rejected:
  - reason
  - [context_length_exceeded]
  homeserve:request_failed:
  - reason
  - [engine_failed]
